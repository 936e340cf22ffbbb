//! `ncclSetEncryption`: the process's key, which communicators that are made afterwards use.

use std::{
    ffi::{CStr, c_char},
    mem::offset_of,
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

use allfold::{Builder, Error};

use crate::{Result, abi::*, argument::invalid, versioned::Versioned};

/// As in NCCL.
const SHORTEST_KEY: usize = 32;

/// The key that was asked for, or why the request was refused. A forked child keeps it. One that is
/// replaced is never freed, since a thread may be reading it.
static REQUEST: AtomicPtr<Result<Vec<u8>>> = AtomicPtr::new(ptr::null_mut());

pub(crate) unsafe fn set(config: *const ncclEncryptionConfig_t) -> Result {
    // SAFETY: the caller's contract.
    let request = if config.is_null() { None } else { unsafe { read(config) }.transpose() };
    let boxed = request.clone().map_or(ptr::null_mut(), |it| Box::into_raw(Box::new(it)));
    // Release pairs with `apply`.
    REQUEST.store(boxed, Ordering::Release);
    request.transpose().map(drop)
}

unsafe fn read(config: *const ncclEncryptionConfig_t) -> Result<Option<Vec<u8>>> {
    // SAFETY: the caller's contract.
    let config = unsafe { Versioned::new("config", config)? };
    match config.int(offset_of!(ncclEncryptionConfig_t, mode)) {
        Some(NCCL_ENCRYPTION_MODE_NONE) => return Ok(None),
        Some(NCCL_ENCRYPTION_MODE_PSK) => {}
        _ => return Err(invalid(format_args!("config.mode is no NCCL_ENCRYPTION_MODE_ value"))),
    }
    let key = config.pointer::<c_char>(offset_of!(ncclEncryptionConfig_t, psk));
    // SAFETY: the caller's contract.
    match key.map(|key| unsafe { CStr::from_ptr(key) }.to_bytes()) {
        Some(key) if key.len() >= SHORTEST_KEY => Ok(Some(key.into())),
        _ => Err(invalid(format_args!("config.psk needs at least {SHORTEST_KEY} characters"))),
    }
}

/// `builder`, which encrypts if this process has asked for that. A caller that ignores a refusal
/// must not send in the clear, so it gets no communicator.
pub(crate) fn apply(builder: Builder) -> Result<Builder> {
    // SAFETY: a request that has been stored is never freed or changed.
    match unsafe { REQUEST.load(Ordering::Acquire).as_ref() } {
        None => Ok(builder),
        Some(Ok(key)) => Ok(builder.encrypt(key)),
        Some(Err(why)) => Err(Error::InvalidUsage(format!("ncclSetEncryption was refused: {why}"))),
    }
}
