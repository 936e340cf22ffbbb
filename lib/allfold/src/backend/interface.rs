//! What a communicator asks of a backend.

use std::time::Instant;

use allfold_cuda::{Mismatch, Stream};
use allfold_host::Ticket;
use allfold_plan::{Call, Fingerprint, Record, Wait};

use crate::Result;

/// Where a call's buffers live.
#[derive(Clone, Copy, Debug)]
pub enum Memory {
    /// In host memory. The CPU moves them.
    Host,
    /// Where the communicator's GPU can reach them. The call is queued on this stream.
    Device(Stream),
}

/// Why a backend is to stop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    /// The job has failed, and the program may not know yet.
    Failed,
    /// The program has been handed the error, so nothing need be held back for its sake.
    Reported,
    /// The communicator has been aborted or has left, and its links are to be freed.
    Closed,
}

/// Carries out the calls on one kind of memory. Any number of threads may use it at once.
pub(crate) trait Backend {
    /// Takes a call, and returns when that needs the caller's thread no more: at its end on the
    /// host, and once it is queued on a GPU.
    ///
    /// # Safety
    /// The call is valid, `memory` is this backend's, and the buffers outlive the call's work.
    unsafe fn submit(&self, call: &Call, memory: Memory) -> Result<()>;

    /// Takes calls that must advance together, on any backends of this kind, and waits for none.
    /// Each call that will need a thread to advance it is given to `started`, with its `T`.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit), for each call.
    unsafe fn submit_group<'a, T>(
        calls: impl Iterator<Item = (T, &'a Self, &'a Call, Memory)>,
        started: impl FnMut(T, Result<Ticket>),
    ) -> Result<()>
    where
        Self: Sized + 'a;

    /// Lets peers read a buffer in place, if it is this backend's and needs registering for that.
    ///
    /// # Safety
    /// The buffer stays allocated until it is deregistered or the backend is dropped.
    unsafe fn register(&self, _start: *mut u8, _bytes: usize) {}

    /// Undoes [`register`](Self::register), without waiting for any peer.
    fn deregister(&self, _start: *mut u8) {}

    /// Whether all work that goes on after its call has returned is over. It does not wait.
    fn is_idle(&self) -> bool {
        true
    }

    /// What the calls are waiting for, each with when it last moved, where that is known.
    fn waits(&self) -> Vec<(Wait, Option<Instant>)>;

    /// A message from another call, if the backend has met one and cannot fail the job by itself.
    fn mismatch(&self) -> Option<Mismatch> {
        None
    }

    /// The collective with this number, if it is recent.
    fn recorded(&self, number: u32) -> Option<Fingerprint>;

    /// The latest collective that has started.
    fn last(&self) -> Option<Fingerprint>;

    /// Moves the records of timed calls to `records`, and says how many others were lost.
    fn take_records(&self, records: &mut Vec<Record>) -> u64;

    /// Does what no call's own thread does. The watcher calls it several times a second.
    fn tend(&self) {}

    /// Ends the work under way. There is no way back.
    fn quiesce(&self, why: Stop);
}
