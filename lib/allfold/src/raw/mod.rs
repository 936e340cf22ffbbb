//! Untyped calls on raw pointers, for bindings to other languages.
//!
//! Everything here checks its arguments as the safe API does, apart from what a pointer cannot
//! tell: how long its buffer is, and how long it lives.

mod gpu;
mod memory;
mod probe;

use std::time::Duration;

pub use allfold_cuda::{Stream, allocation_around, is_stream_ordered};
pub use allfold_fold::{Operator, reference};
pub use allfold_os::Process;
pub use allfold_plan::{Block, Call, Kind, Scalar};

pub use self::{
    gpu::{attach_gpu, is_capturing, reaches_pageable, record_event, visit_gpu, wait_for_stream},
    memory::{allocate, allocate_host, deregister, free, register},
    probe::{Probed, cancel_probe, probe, probe_gpu},
};
use crate::{Communicator, Result, UniqueId, log};
pub use crate::{
    backend::Memory,
    calls::{Request, estimate, run, run_group, run_valid_group, start, validate},
    join::{Pending, join_job, join_through_store, recover},
    one_sided::{
        OneSidedCall, Put, SIGNALS, Signals, WindowId, deregister_window, has_host_windows_only,
        register_window, run_one_sided, validate_one_sided, window_address,
    },
    uneven::UnevenCall,
};

/// Whether every GPU call that was queued has ended. It does not wait.
pub fn is_idle(communicator: &Communicator) -> bool {
    communicator.state.is_idle()
}

/// [`Communicator::wait`], which calls `meanwhile` about ten times a second.
pub fn wait(communicator: &Communicator, meanwhile: &mut dyn FnMut()) -> Result<()> {
    communicator.state.poll(meanwhile, &|| Ok(is_idle(communicator)))
}

/// Waits until the other hosts have the data of every call that has ended, so that this host may
/// vanish. It needs no other rank to make a call, and fails only if such data is lost.
pub fn settle(communicator: &Communicator) -> Result<()> {
    communicator.state.settle()
}

/// An id with a random secret, whatever `NCCL_COMM_ID` says: for callers that pass it on
/// themselves.
pub fn fresh_id() -> Result<UniqueId> {
    UniqueId::listen(&log::load_settings()?.values)
}

/// Replaces the timeout of this rank's waits, those under way among them. `None` is no limit.
pub fn set_timeout(communicator: &Communicator, timeout: Option<Duration>) {
    communicator.state.set_call_timeout(timeout);
}

/// Puts a binding's own warning in allfold's log.
pub fn warn(text: &str) {
    // With a bad setting there is no log yet, and the next call will say why.
    let _ = log::load_settings();
    log::scoped(|| tracing::warn!("{text}"));
}

/// Prints a line that the program has asked for, whatever the log's level.
pub fn print(text: &str) {
    log::print_always(tracing::Level::INFO, text);
}

/// The name of a rank's host, and a number that just the ranks of that host have.
pub fn host_of(communicator: &Communicator, rank: usize) -> (&str, usize) {
    let peer = communicator.state.bootstrap().peer(rank as u32);
    (&peer.host_name, peer.host as usize)
}
