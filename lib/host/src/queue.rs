//! A worker and its pending operations, behind a lock that nobody sleeps on a peer with.
//!
//! Any thread that holds the lock advances everybody's operations, and counts those that finish.

use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use allfold_transport::{Outcome, Waiter, Worker};

use crate::{Ticket, timer::Stalled};

/// How many operations of each stream have finished. They finish in order.
pub(crate) struct Finished(Box<[AtomicU64]>);

impl Finished {
    pub(crate) fn new(streams: usize) -> Self {
        Self((0..streams).map(|_| AtomicU64::new(0)).collect())
    }

    /// Only for the holder of the lock of the stream's operation queue.
    #[inline]
    pub(crate) fn count(&self, stream: usize) {
        // Release pairs with `includes`, for the operation's buffers.
        self.0[stream].store(self.0[stream].load(Ordering::Relaxed) + 1, Ordering::Release);
    }

    pub(crate) fn of(&self, stream: usize) -> u64 {
        self.0[stream].load(Ordering::Relaxed)
    }

    pub(crate) fn total(&self) -> u64 {
        (0..self.0.len()).map(|stream| self.of(stream)).sum()
    }

    #[inline]
    pub(crate) fn includes(&self, ticket: Ticket) -> bool {
        self.0[ticket.stream].load(Ordering::Acquire) > ticket.number
    }
}

/// The operations of one operation queue.
pub(crate) trait Work {
    fn worker(&mut self) -> &mut Worker;

    fn is_idle(&self) -> bool;

    /// Does a bounded amount of what can be done now, and says whether that was anything.
    fn advance(&mut self, finished: &Finished) -> Outcome<bool>;

    fn waits(&mut self, waits: &mut Vec<Stalled>);
}

pub(crate) struct OperationQueue<W> {
    /// `None` once halted.
    work: Mutex<Option<W>>,
    /// Whether anything is pending, or the operation queue was halted while something was.
    busy: AtomicBool,
}

impl<W: Work> OperationQueue<W> {
    pub(crate) fn new(work: W) -> Self {
        Self { work: Mutex::new(Some(work)), busy: AtomicBool::new(false) }
    }

    /// `None` inside if the operation queue was halted, or a panic left it in an unknown state.
    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, Option<W>> {
        self.work.lock().unwrap_or_else(|poisoned| {
            let mut work = PoisonError::into_inner(poisoned);
            *work = None;
            work
        })
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.busy.load(Ordering::Acquire)
    }

    /// Only for the holder of the lock, after adding an operation.
    pub(crate) fn set_busy(&self) {
        self.busy.store(true, Ordering::Relaxed);
    }

    /// Advances what is pending, and has `waiter` watch the worker if nothing moved. Returns
    /// whether anything did, or `None` if the operation queue is halted, as it is by an error.
    pub(crate) fn advance(&self, finished: &Finished, waiter: Option<&mut Waiter>) -> Option<bool> {
        if !self.is_busy() {
            return Some(false);
        }
        let mut guard = self.lock();
        let work = guard.as_mut()?;
        let turn = || -> Outcome<bool> {
            let moved = work.advance(finished)?;
            // Release pairs with `is_busy`: who finds nothing to do also finds it finished.
            self.busy.store(!work.is_idle(), Ordering::Release);
            work.worker().wake_peers();
            if moved {
                // Another thread may sleep on one of these operations, or on what it last waited
                // for.
                work.worker().wake_waiters();
            } else if let Some(waiter) = waiter {
                waiter.watch(work.worker())?;
            }
            Ok(moved)
        };
        let result = turn();
        if result.is_err() {
            // A step may be half taken, so no other thread must resume it.
            *guard = None;
        }
        result.ok()
    }

    /// Drops the operations and the worker, which revokes its zero-copy sends and wakes those who
    /// wait on it.
    pub(crate) fn halt(&self) {
        *self.lock() = None;
    }

    /// An operation queue whose lock is held is moving, or has not waited for long.
    pub(crate) fn waits(&self, waits: &mut Vec<Stalled>) {
        if self.is_busy()
            && let Ok(mut work) = self.work.try_lock()
            && let Some(work) = work.as_mut()
        {
            work.waits(waits);
        }
    }
}
