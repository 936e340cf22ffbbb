//! Ending communicators. None of it needs another rank, so it is the same inside a group.
//!
//! A forked child that ends an inherited handle gets success and changes nothing: destructors do
//! that in data loaders' workers.

use std::ffi::c_int;

use crate::{
    Result,
    abi::{NCCL_REVOKE_DEFAULT, ncclComm_t},
    argument::invalid,
    handle::{self, Held},
    progress::Progress,
};

pub(crate) fn finalize(comm: ncclComm_t) -> Result<Progress> {
    own(comm)?.map_or(Ok(Progress::Done), |member| member.finalize())
}

pub(crate) fn destroy(comm: ncclComm_t) -> Result {
    let Some(member) = own(comm)? else { return Ok(()) };
    let settled = member.cancel().map_or(Ok(()), |communicator| {
        // The handle stays live meanwhile, so that a watchdog can abort work that is stuck. Its
        // failure has been printed already, and is no reason for a destructor to throw.
        let _ = communicator.wait();
        allfold::raw::settle(communicator)
    });
    member.retire();
    settled
}

pub(crate) fn abort(comm: ncclComm_t) -> Result {
    let Some(member) = own(comm)? else { return Ok(()) };
    member.retire();
    if let Some(communicator) = member.cancel() {
        communicator.abort();
    }
    Ok(())
}

/// Stops the communicator as an abort does, and keeps its handle for a split, a shrink or a grow.
pub(crate) fn revoke(comm: ncclComm_t, flags: c_int) -> Result {
    if flags != NCCL_REVOKE_DEFAULT {
        return Err(invalid(format_args!("flags is {flags}, not NCCL_REVOKE_DEFAULT")));
    }
    let Some(member) = own(comm)? else { return Ok(()) };
    let Some(communicator) = member.cancel() else { return Ok(()) };
    member.abandon().map(|()| communicator.revoke())
}

fn own(comm: ncclComm_t) -> Result<Option<Held>> {
    if comm.is_null() { Ok(None) } else { handle::find_unless_inherited(comm) }
}
