//! The executor for calls on host memory. `docs/host-path.md` has the tour.
//!
//! There is no thread here: an operation moves only while some caller runs, starts, tests or waits
//! on its communicator. Once any of those has returned a failure, no buffer is touched again.

mod collectives;
mod inbound;
mod ledger;
mod point_to_point;
mod probe;
mod profile;
mod queue;
mod run;
mod short_cut;
mod tally;
#[cfg(test)]
mod tests;
mod timer;
mod waiting;

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Instant,
};

use allfold_bootstrap::{Bootstrap, Cause, Failure};
use allfold_plan::{Call, Fingerprint, Memory, Wait};
use allfold_transport::{Outcome, Traffic, Waiter, Worker};
use collectives::Collectives;
use ledger::Ledger;
use point_to_point::PointToPointCalls;
pub use probe::Probed;
use queue::{Finished, OperationQueue, Work};
use smallvec::SmallVec;
use timer::Journal;
pub use waiting::Awaited;

/// A group of this many host calls allocates nothing.
pub type Few<T> = SmallVec<[T; 4]>;

/// A queue that has emptied keeps room for this many calls, so that one huge group holds no memory.
const QUEUE_ROOM: usize = 1024;

/// Names an operation that has been started.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    stream: usize,
    number: u64,
}

/// How an operation's turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    Done,
    /// It could go on, but has had its turn.
    Paused,
    /// It needs a message from `peer`, or for `peer` to take one.
    Stuck {
        moved: bool,
        peer: u32,
    },
}

impl Progress {
    fn moved(self) -> bool {
        !matches!(self, Self::Stuck { moved: false, .. })
    }

    fn holdout(self) -> Option<u32> {
        if let Self::Stuck { peer, .. } = self { Some(peer) } else { None }
    }
}

/// One communicator's host operations. Any number of threads may use it at once.
pub struct Executor {
    bootstrap: Bootstrap,
    collectives: OperationQueue<Collectives>,
    point_to_point: OperationQueue<PointToPointCalls>,
    finished: Finished,
    ledger: Ledger,
    journal: Arc<Journal>,
    traffic: [Arc<Traffic>; 2],
    probe_cancelled: AtomicBool,
}

impl AsRef<Self> for Executor {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl Executor {
    /// Collective. An output of `cache_bytes` would push itself out of the cache, so it is written
    /// around it. Unless it `times_every_call`, it times only those that take long.
    pub fn open(
        bootstrap: &Bootstrap,
        cache_bytes: Option<usize>,
        times_every_call: bool,
    ) -> allfold_bootstrap::Result<Self> {
        let collectives = Worker::open(bootstrap, allfold_bootstrap::TrafficClass::Collective)?;
        let point_to_point =
            Worker::open(bootstrap, allfold_bootstrap::TrafficClass::PointToPoint)?;
        let is_near =
            |&peer: &u32| bootstrap.peer(peer).host == bootstrap.peer(bootstrap.rank()).host;
        let neighbours = (0..bootstrap.size()).filter(is_near).count();
        let cache_bytes =
            cache_bytes.unwrap_or(profile::cache_bytes(collectives.is_crowded(), neighbours));
        let journal = Journal::new(times_every_call, &collectives);
        Ok(Self {
            bootstrap: bootstrap.clone(),
            traffic: [&collectives, &point_to_point].map(|worker| Arc::clone(worker.traffic())),
            collectives: OperationQueue::new(Collectives::new(
                collectives,
                cache_bytes,
                Arc::clone(&journal),
            )),
            point_to_point: OperationQueue::new(PointToPointCalls::new(
                point_to_point,
                cache_bytes,
                Arc::clone(&journal),
            )),
            finished: Finished::new(point_to_point::streams(bootstrap.size())),
            ledger: Ledger::new(),
            journal,
            probe_cancelled: AtomicBool::new(false),
        })
    }

    /// Runs a call to its end.
    ///
    /// # Safety
    /// The call is valid, its buffers are in host memory, and this is not a forked child.
    #[inline]
    pub unsafe fn run(&self, call: &Call) -> Outcome<()> {
        if call.kind.is_point_to_point() {
            // SAFETY: the caller's promise.
            return unsafe { self.run_point_to_point([call].into_iter()) };
        }
        // SAFETY: the caller's promise, which holds until the wait has ended.
        let ticket = unsafe { self.submit(call, true) }?;
        if self.finished.includes(ticket) {
            return Ok(());
        }
        self.finish(&[ticket])
    }

    /// Runs sends and receives together to their end. While nothing else is pending, each gets its
    /// first turn under one lock, and is queued only if that is not enough.
    ///
    /// # Safety
    /// As for [`run`](Self::run), for each call.
    #[inline]
    pub unsafe fn run_point_to_point<'a>(
        &self,
        calls: impl Iterator<Item = &'a Call> + Clone,
    ) -> Outcome<()> {
        let mut unfinished = Few::new();
        let submit = || -> Option<()> {
            if self.bootstrap.has_failed() {
                return None;
            }
            let mut guard = self.point_to_point.lock();
            // Otherwise the wait moves everything, and wakes the threads that sleep on any of it.
            let alone = !self.point_to_point.is_busy() && !self.collectives.is_busy();
            // SAFETY: the caller's promise, which holds until the wait has ended.
            match unsafe { guard.as_mut()?.begin(calls, alone, &self.finished, &mut unfinished) } {
                Ok(()) if unfinished.is_empty() => {}
                Ok(()) => self.point_to_point.set_busy(),
                Err(_) => *guard = None,
            }
            guard.as_ref().map(drop)
        };
        submit().ok_or_else(|| self.give_up())?;
        if unfinished.is_empty() { Ok(()) } else { self.finish(&unfinished) }
    }

    fn finish(&self, tickets: &[Ticket]) -> Outcome<()> {
        let mut awaited = Awaited::new(tickets.iter().map(|&ticket| (self, ticket)).collect());
        let mut outcome = Ok(());
        awaited.wait(&mut || false, &mut |_, failure| outcome = Err(failure));
        outcome
    }

    /// Queues a call, which moves at the next test or wait.
    ///
    /// # Safety
    /// As for [`run`](Self::run). The buffers stay valid until the call is seen to have finished or
    /// failed, or the executor is closed.
    pub unsafe fn start(&self, call: &Call) -> Outcome<Ticket> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(call, false) }
    }

    /// Drops what is pending and frees the workers. Later calls fail.
    pub fn close(&self) {
        // In a forked child a lock may be held by a thread that is not there.
        if self.bootstrap.check_process().is_ok() {
            self.collectives.halt();
            self.point_to_point.halt();
        }
    }

    /// The operations that are stuck, each with when this first saw it so. It never blocks.
    pub fn waits(&self) -> Vec<(Wait, Instant)> {
        let mut waits = Vec::new();
        self.collectives.waits(&mut waits);
        self.point_to_point.waits(&mut waits);
        waits
    }

    /// The nanoseconds that a valid even call should take. `None` once the executor is closed.
    pub fn estimate(&self, call: &Call) -> Option<f64> {
        Some(self.collectives.lock().as_mut()?.planner.estimate(call))
    }

    /// The collective of this number, if it is among the latest that were started.
    pub fn recorded(&self, number: u32) -> Option<Fingerprint> {
        self.ledger.recorded(number)
    }

    /// The latest collective that was started.
    pub fn last(&self) -> Option<Fingerprint> {
        self.recorded(self.ledger.started().checked_sub(1)? as u32)
    }

    /// Numbers a call and queues it. A `blocking` collective that has nothing to keep moving
    /// besides itself runs here, under one lock, until it has finished or must sleep.
    #[inline(always)]
    unsafe fn submit(&self, call: &Call, blocking: bool) -> Outcome<Ticket> {
        let submit = || -> Option<Ticket> {
            if self.bootstrap.has_failed() {
                return None;
            }
            if call.kind.is_point_to_point() {
                let mut guard = self.point_to_point.lock();
                // SAFETY: the caller's promise.
                let ticket = unsafe { guard.as_mut()?.push(call) };
                self.point_to_point.set_busy();
                return Some(ticket);
            }
            let mut guard = self.collectives.lock();
            let collectives = guard.as_mut()?;
            let ticket = Ticket { stream: collectives::STREAM, number: self.ledger.started() };
            let fingerprint = Fingerprint::of(call, ticket.number as u32, Memory::Host);
            self.ledger.record(fingerprint);
            if !blocking || !collectives.is_idle() || self.point_to_point.is_busy() {
                // SAFETY: the caller's promise.
                unsafe { collectives.push(call, fingerprint) };
                self.collectives.set_busy();
                return Some(ticket);
            }
            // SAFETY: the caller's promise.
            match unsafe { collectives.run_briefly(call, fingerprint) } {
                Ok(true) => self.finished.count(collectives::STREAM),
                Ok(false) => self.collectives.set_busy(),
                Err(_) => *guard = None,
            }
            guard.as_ref().map(|_| ticket)
        };
        submit().ok_or_else(|| self.give_up())
    }

    /// Gives every pending operation a turn, and says whether any moved.
    fn advance(&self, mut waiter: Option<&mut Waiter>) -> Outcome<bool> {
        let mut advance = || {
            if self.bootstrap.has_failed() {
                return None;
            }
            let moved = self.collectives.advance(&self.finished, waiter.as_deref_mut())?;
            Some(self.point_to_point.advance(&self.finished, waiter.as_deref_mut())? | moved)
        };
        advance().ok_or_else(|| self.give_up())
    }

    /// Stops everything, and returns the reason. Every error below has been given to the bootstrap.
    #[cold]
    fn give_up(&self) -> Box<Failure> {
        self.close();
        let rank = self.bootstrap.rank();
        let message =
            format!("{} used its communicator after closing it", self.bootstrap.describe(rank));
        self.bootstrap.blame(Cause::Aborted, rank, message)
    }
}
