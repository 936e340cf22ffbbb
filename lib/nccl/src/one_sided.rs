//! Puts, signals and waits for signals.
//!
//! A signal or a wait has no buffer to tell its memory by. So all are on the GPU if the communicator has
//! one, unless all its windows so far were in host memory.

#![allow(clippy::too_many_arguments)]

use std::{
    ffi::{c_int, c_uint, c_void},
    ptr,
};

use allfold::{
    Error,
    raw::{self, Memory, OneSidedCall, Put, Signals, Stream},
};

use crate::{
    Result,
    abi::*,
    argument::{self, invalid, list, natural, present},
    group,
    handle::{self, Held},
    window,
};

pub(crate) unsafe fn put(
    source: *const c_void,
    count: usize,
    data_type: ncclDataType_t,
    peer: c_int,
    window: ncclWindow_t,
    offset: usize,
    index: c_int,
    context: c_int,
    flags: c_uint,
    comm: ncclComm_t,
    stream: cudaStream_t,
) -> Result {
    let member = handle::find(comm)?;
    let put = Put {
        source: source.cast(),
        bytes: count.saturating_mul(argument::data_type(data_type)?.size()),
        window: Some(window::id_of(present("window", window)?.as_ptr())?),
        offset,
        ..signal_alone(&member, peer, index, context, flags)?
    };
    let memory = memory_of(&member, stream)?;
    if count > 0
        && !source.is_null()
        && raw::is_stream_ordered(put.source) == matches!(memory, Memory::Host)
    {
        return Err(Error::InvalidArgument(match memory {
            Memory::Host => "the source is in GPU or pinned memory, and the communicator's windows are not",
            Memory::Device(_) => "the source is in pageable host memory, and the communicator has windows on the GPU",
        }.into()));
    }
    // SAFETY: the caller's contract.
    unsafe { group::one_sided(member, OneSidedCall::Put(put), memory) }
}

pub(crate) unsafe fn signal(
    peer: c_int,
    index: c_int,
    context: c_int,
    flags: c_uint,
    comm: ncclComm_t,
    stream: cudaStream_t,
) -> Result {
    let member = handle::find(comm)?;
    let (put, memory) =
        (signal_alone(&member, peer, index, context, flags)?, memory_of(&member, stream)?);
    // SAFETY: the caller's contract.
    unsafe { group::one_sided(member, OneSidedCall::Put(put), memory) }
}

pub(crate) unsafe fn wait(
    count: c_int,
    awaited: *const ncclWaitSignalDesc_t,
    comm: ncclComm_t,
    stream: cudaStream_t,
) -> Result {
    let member = handle::find(comm)?;
    let translate = |it: &ncclWaitSignalDesc_t| {
        Ok(Signals {
            peer: natural("peer", it.peer)?,
            signal: member.config.signal(it.sigIdx, it.ctx)?,
            count: natural("opCnt", it.opCnt)?,
        })
    };
    // SAFETY: the caller's contract.
    unsafe {
        let awaited = list("the descriptors", awaited, count)?
            .iter()
            .map(translate)
            .collect::<Result<_>>()?;
        let memory = memory_of(&member, stream)?;
        group::one_sided(member, OneSidedCall::Wait(awaited), memory)
    }
}

fn signal_alone(
    member: &Held,
    peer: c_int,
    index: c_int,
    context: c_int,
    flags: c_uint,
) -> Result<Put> {
    if flags != 0 {
        return Err(invalid(format_args!("flags is {flags}, and must be 0")));
    }
    let (peer, signal) = (natural("peer", peer)?, member.config.signal(index, context)?);
    Ok(Put { source: ptr::null(), bytes: 0, peer, window: None, offset: 0, signal })
}

fn memory_of(member: &Held, stream: cudaStream_t) -> Result<Memory> {
    let communicator = member.communicator()?;
    let on_host = communicator.gpu().is_none() || raw::has_host_windows_only(communicator);
    Ok(if on_host { Memory::Host } else { Memory::Device(Stream(stream.cast())) })
}
