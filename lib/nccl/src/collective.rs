//! Collectives, sends and receives: each becomes one [`Call`], which runs now or joins the group.
#![allow(clippy::too_many_arguments)]

use std::{
    ffi::{c_int, c_void},
    mem::offset_of,
    ptr,
};

use allfold::raw::{self, Call, Kind, Stream};

use crate::{
    Result,
    abi::*,
    argument::{self, natural},
    group,
    handle::{self, Held},
    member::Member,
    placement::Placement,
    versioned::Versioned,
};

/// What a call without an operator, or without a root, passes for it.
const NO_OP: ncclRedOp_t = 0;
const NO_RANK: c_int = 0;

/// Defines functions that take the C arguments named on the left, and mean the call on the right.
/// A second name is that of the variant with a trailing `ncclCollConfig_t`.
macro_rules! calls {
    ($($name:ident $(| $configured:ident)? ($($arguments:tt)*) = $kind:ident $meaning:tt;)*) => {$(
        calls!(@define $name ($($arguments)*) = $kind $meaning);
        calls!(@configured $($configured)? ($($arguments)*) = $kind $meaning);
    )*};
    (@define $name:ident($($argument:ident),*) = $kind:ident($($meaning:expr),*)) => {
        #[inline]
        pub(crate) unsafe fn $name(
            $($argument: type_of!($argument),)*
            comm: ncclComm_t,
            stream: cudaStream_t,
        ) -> Result {
            // SAFETY: the caller's contract.
            unsafe { submit(Kind::$kind, $($meaning,)* comm, stream, ptr::null()) }
        }
    };
    (@configured $name:ident($($argument:ident),*) = $kind:ident($($meaning:expr),*)) => {
        pub(crate) unsafe fn $name(
            $($argument: type_of!($argument),)*
            comm: ncclComm_t,
            stream: cudaStream_t,
            config: *const ncclCollConfig_t,
        ) -> Result {
            // SAFETY: the caller's contract.
            unsafe { submit(Kind::$kind, $($meaning,)* comm, stream, config) }
        }
    };
    (@configured ($($argument:ident),*) = $kind:ident $meaning:tt) => {};
}

macro_rules! type_of {
    (input) => { *const c_void };
    (output) => { *mut c_void };
    (count) => { usize };
    (element) => { ncclDataType_t };
    (op) => { ncclRedOp_t };
    (rank) => { c_int };
}

calls! {
    all_reduce | all_reduce_with(input, output, count, element, op)
        = AllReduce(input, output, count, element, op, NO_RANK);
    reduce | reduce_with(input, output, count, element, op, rank)
        = Reduce(input, output, count, element, op, rank);
    reduce_scatter | reduce_scatter_with(input, output, count, element, op)
        = ReduceScatter(input, output, count, element, op, NO_RANK);
    all_gather | all_gather_with(input, output, count, element)
        = AllGather(input, output, count, element, NO_OP, NO_RANK);
    all_to_all | all_to_all_with(input, output, count, element)
        = AllToAll(input, output, count, element, NO_OP, NO_RANK);
    broadcast | broadcast_with(input, output, count, element, rank)
        = Broadcast(input, output, count, element, NO_OP, rank);
    broadcast_in_place(output, count, element, rank) = Broadcast(output, output, count, element, NO_OP, rank);
    gather | gather_with(input, output, count, element, rank)
        = Gather(input, output, count, element, NO_OP, rank);
    scatter | scatter_with(input, output, count, element, rank)
        = Scatter(input, output, count, element, NO_OP, rank);
    send(input, count, element, rank) = Send(input, ptr::null_mut(), count, element, NO_OP, rank);
    receive(output, count, element, rank) = Receive(ptr::null(), output, count, element, NO_OP, rank);
}

pub(crate) fn barrier(comm: ncclComm_t) -> Result {
    // SAFETY: a barrier has no buffers.
    unsafe { dispatch(handle::find(comm)?, Call::BARRIER, Placement::HOST) }
}

/// Each function has its own copy, in which most of the checks fold away with its `kind`.
#[inline(always)]
unsafe fn submit(
    kind: Kind,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: ncclDataType_t,
    op: ncclRedOp_t,
    rank: c_int,
    comm: ncclComm_t,
    stream: cudaStream_t,
    config: *const ncclCollConfig_t,
) -> Result {
    let member = handle::find(comm)?;
    let data_type = argument::data_type(data_type)?;
    let (operator, scalar) = member.operators.get(op, data_type)?;
    let rank = natural(if kind.is_point_to_point() { "peer" } else { "root" }, rank)? as u32;
    let (input, output) = (input.cast(), output.cast());
    let call = Call { kind, input, output, count, data_type, operator, scalar, rank };
    let stream = Stream(stream.cast());
    // SAFETY: the caller's contract.
    unsafe {
        let placement = Placement::of(member.communicator()?, &call, stream, group::is_open())?;
        if !config.is_null() {
            configure(&member, &call, config, stream)?;
        }
        dispatch(member, call, placement)
    }
}

/// Acts on a call's own configuration. Its other fields tune NVIDIA's algorithms, and change no result.
///
/// The event is recorded before the launch, as NVIDIA's library does on drivers older than 12.3.
unsafe fn configure(
    member: &Member,
    call: &Call,
    config: *const ncclCollConfig_t,
    stream: Stream,
) -> Result {
    // SAFETY: the caller's contract.
    let config = unsafe { Versioned::new("config", config)? };
    let Some(event) = config.pointer(offset_of!(ncclCollConfig_t, launchCompletionEvent)) else {
        return Ok(());
    };
    // A call that is refused must leave the event alone.

    raw::validate(member.communicator()?, call)?;
    // SAFETY: the caller's contract.
    unsafe { raw::record_event(member.communicator()?, event, stream) }
}

#[inline(always)]
pub(crate) unsafe fn dispatch(member: Held, call: Call, placement: Placement) -> Result {
    // SAFETY: the C caller keeps the buffers and the stream until the call, or its group, is complete.
    unsafe {
        if group::is_open() {
            return group::add_call(member, call, placement);
        }
        let communicator = member.communicator()?;
        placement.after.map_or(Ok(()), |stream| raw::wait_for_stream(communicator, stream))?;
        raw::run(communicator, &call, placement.memory)
    }
}
