//! Suspending a communicator, and its memory statistics.

use std::ffi::c_int;

use allfold::Communicator;

use crate::{
    Result,
    abi::*,
    argument::{invalid, store},
    group, handle,
};

pub(crate) fn suspend(comm: ncclComm_t, flags: c_int) -> Result {
    let member = handle::find(comm)?;
    if flags & NCCL_SUSPEND_MEM == 0 {
        return Ok(());
    }
    group::meet(member, Communicator::suspend)
}

pub(crate) fn resume(comm: ncclComm_t) -> Result {
    group::meet(handle::find(comm)?, Communicator::resume)
}

#[allow(non_upper_case_globals)]
pub(crate) unsafe fn statistic(
    comm: ncclComm_t,
    statistic: ncclCommMemStat_t,
    value: *mut u64,
) -> Result {
    let member = handle::find(comm)?;
    let communicator = member.communicator()?;
    let bytes = communicator.memory_use();
    let answer = match statistic {
        ncclStatGpuMemSuspend => bytes.suspendable,
        ncclStatGpuMemSuspended => communicator.is_suspended().into(),
        ncclStatGpuMemPersist => bytes.persistent,
        ncclStatGpuMemTotal => bytes.suspendable + bytes.persistent,
        other => {
            return Err(invalid(format_args!(
                "{} is not a statistic: they are 0 to 3",
                other as c_int
            )));
        }
    };
    // SAFETY: the caller's contract.
    unsafe { store("value", value, answer as u64) }
}
