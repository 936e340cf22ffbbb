//! The two versions: NCCL's that we implement, and allfold's own.

use std::ffi::{c_char, c_int};

use allfold::Error;

use crate::{Result, argument::store, level};

/// `allfold check` finds this in the file, without running it. Being a function's answer keeps it
/// from the linker's garbage collection.
const MARKER: &str =
    concat!("\0allfold ", env!("CARGO_PKG_VERSION"), " implements NCCL ", env!("NCCL_LEVEL"), "\0");

const CODE: c_int = number(env!("CARGO_PKG_VERSION_MAJOR")) * 1_000_000
    + number(env!("CARGO_PKG_VERSION_MINOR")) * 1000
    + number(env!("CARGO_PKG_VERSION_PATCH"));

const fn number(digits: &str) -> c_int {
    match c_int::from_str_radix(digits, 10) {
        Ok(number @ 0..1000) => number,
        _ => panic!("ALLFOLD_VERSION_CODE has three digits for each part of the version"),
    }
}

pub(crate) unsafe fn nccl(version: *mut c_int) -> Result {
    // SAFETY: the caller's contract.
    unsafe { store("version", version, level::NCCL_VERSION_CODE as c_int) }
}

pub(crate) unsafe fn allfold(version: *mut c_int) -> Result {
    // SAFETY: the caller's contract.
    unsafe { store("version", version, CODE) }
}

pub(crate) fn marker() -> Result<*const c_char> {
    // The leading NUL parts the text from whichever Rust string the linker puts before it.
    Ok(MARKER[1..].as_ptr().cast())
}

pub(crate) fn check_header(version: c_int) -> Result {
    if version == CODE {
        return Ok(());
    }
    let dotted = |code| format!("{}.{}.{}", code / 1_000_000, code / 1000 % 1000, code % 1000);
    Err(Error::InvalidUsage(format!(
        "this program was compiled with allfold.h {}, but has loaded the library of allfold {}: \
         rebuild it, or put the matching library first on its path",
        dotted(version),
        dotted(CODE)
    )))
}
