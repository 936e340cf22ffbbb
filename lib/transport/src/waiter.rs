//! Waiting for any number of workers: spin, then yield, then sleep.
//!
//! The caller owns the loop and tries all its work between any two pauses. That retry is the "look
//! once more" of the [doorbell](crate::shm::doorbell)'s protocol, so the waiter need not know what
//! is awaited.

use std::{
    cell::Cell,
    hint,
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    thread,
    time::Duration,
};

use allfold_os::{Descriptor, now};
use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll},
    thread::futex,
};

use crate::{Outcome, Worker, alarm::Alarm, shm::doorbell::Sleep, transport::Interest};

/// Reading the clock costs about as much as a few tries.
const TRIES_PER_CLOCK: u32 = 32;
/// Long enough for a peer that is running to answer.
const SPIN: Duration = Duration::from_micros(20);
/// A yield is nearly free if nobody else wants the core, and a wake-up takes tens of microseconds.
const YIELD: Duration = Duration::from_millis(1);
/// A yield that lasts this long gave a whole time slice to a busy thread. A sleeper would have got
/// the core back when woken, so after two such yields in a short time a thread goes straight to
/// sleep.
const COSTLY_YIELD: Duration = Duration::from_micros(500);
const SHUN_YIELDS: Duration = Duration::from_millis(50);
/// Where ranks outnumber cores, a long yield is most likely the peers' turn, which is what the
/// waiter waits for. So this stands for both [`YIELD`] and [`COSTLY_YIELD`] there.
const YIELD_IF_CROWDED: Duration = Duration::from_millis(5);
/// Callers get to look around this often.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// How long to sleep when the process has no descriptor left to be woken by.
const NAP: Duration = Duration::from_millis(1);

thread_local! {
    /// When the thread's last two costly yields ended, the older first.
    static COSTLY_YIELDS: Cell<[Option<u64>; 2]> = const { Cell::new([None; 2]) };
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Spinning,
    Yielding,
    /// The next pause announces the sleep.
    Announcing,
    /// The next pause sleeps: on the one doorbell while it has this value, or else in `poll`.
    Sleeping(Option<u32>),
}

/// One thread's state in a wait. It allocates nothing until it sleeps.
///
/// ```no_run
/// # use std::time::Duration;
/// # fn wait(worker: &mut allfold_transport::Worker) -> Result<(), Box<allfold_bootstrap::Failure>> {
/// let mut waiter = allfold_transport::Waiter::new();
/// while worker.peek(1)?.is_none() {
///     waiter.watch(worker)?;
///     waiter.pause(Duration::MAX);
/// }
/// # Ok(()) }
/// ```
#[derive(Default)]
pub struct Waiter {
    stage: Stage,
    tries: u32,
    /// Its first and its latest look at the clock.
    span: Option<Range<u64>>,
    crowded: bool,
    /// Whether a watched worker has network peers, whom a futex cannot wait for.
    polls: bool,
    alarms: Vec<Arc<Alarm>>,
    interests: Vec<Interest>,
    event: Option<Arc<Descriptor>>,
}

impl Waiter {
    /// A wait that has just begun.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts over, after progress.
    #[inline]
    pub fn reset(&mut self) {
        (self.stage, self.tries, self.span, self.polls) = (Stage::Spinning, 0, None, false);
        self.alarms.clear();
        self.interests.clear();
    }

    /// Goes straight to sleeping, for a wait that is known to be long.
    pub fn stop_spinning(&mut self) {
        if self.is_brief() {
            self.stage = Stage::Announcing;
        }
    }

    /// Whether the wait is still so young that the caller may keep a lock over it.
    #[inline]
    pub fn is_brief(&self) -> bool {
        matches!(self.stage, Stage::Spinning | Stage::Yielding)
    }

    /// When the wait's spinning and yielding began and ended, in the time of [`now`] and to about a
    /// microsecond. `None` if it was shorter than that.
    #[inline]
    pub fn span(&self) -> Option<Range<u64>> {
        self.span.clone()
    }

    /// Makes the next [`pause`](Self::pause) end when anything that `worker` has refused may
    /// succeed, or its bootstrap fails. Call it for each worker before every pause.
    #[inline]
    pub fn watch(&mut self, worker: &mut Worker) -> Outcome<()> {
        self.crowded |= worker.is_crowded();
        if self.stage == Stage::Spinning { Ok(()) } else { self.watch_closely(worker) }
    }

    fn watch_closely(&mut self, worker: &mut Worker) -> Outcome<()> {
        worker.wake_peers();
        let known = self.alarms.iter().any(|alarm| Arc::ptr_eq(alarm, worker.router.shm.alarm()));
        match self.stage {
            Stage::Announcing if !known => {
                self.polls |= worker.router.has_network;
                self.alarms.push(Arc::clone(worker.router.shm.alarm()));
                worker.router.arm()?;
            }
            Stage::Sleeping(_) => {
                // A worker that missed the announcement would not wake us.
                let may_sleep = known && worker.router.interests(&mut self.interests);
                if !may_sleep {
                    self.reset();
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Lets some time pass, at most `limit` and never over 100 ms. It may return for no reason.
    #[inline]
    pub fn pause(&mut self, limit: Duration) {
        self.tries = self.tries.wrapping_add(1);
        if self.stage == Stage::Spinning
            && !self.crowded
            && !self.tries.is_multiple_of(TRIES_PER_CLOCK)
        {
            hint::spin_loop();
        } else {
            self.pause_longer(limit);
        }
    }

    fn pause_longer(&mut self, limit: Duration) {
        let before = now();
        let span = self.span.get_or_insert(before..before);
        span.end = before;
        let between = |earlier: u64, later: u64| Duration::from_nanos(later - earlier);
        let waited = between(span.start, before);
        self.stage = match self.stage {
            Stage::Spinning if !self.crowded && waited < SPIN => Stage::Spinning,
            Stage::Spinning | Stage::Yielding => {
                let [older, newer] = COSTLY_YIELDS.get();
                let shunned = older.is_some_and(|then| between(then, before) < SHUN_YIELDS);
                let (longest, costly) = match self.crowded {
                    true => (YIELD_IF_CROWDED, YIELD_IF_CROWDED),
                    false => (YIELD, COSTLY_YIELD),
                };
                if (shunned || waited >= longest) && !limit.is_zero() {
                    Stage::Announcing
                } else {
                    thread::yield_now();
                    span.end = now();
                    if between(before, span.end) >= costly {
                        COSTLY_YIELDS.set([newer, Some(span.end)]);
                    }
                    Stage::Yielding
                }
            }
            Stage::Announcing => Stage::Sleeping(self.announce()),
            Stage::Sleeping(word) => {
                self.sleep(word, limit.min(LONGEST_SLEEP));
                self.alarms.clear();
                self.interests.clear();
                Stage::Announcing
            }
        };
    }

    fn announce(&mut self) -> Option<u32> {
        if let ([alarm], false) = (&self.alarms[..], self.polls) {
            return Some(alarm.doorbell().announce(Sleep::Futex));
        }
        if self.event.is_none() {
            let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
            self.event = Descriptor::open(|| eventfd(0, flags)).ok().map(Arc::new);
        }
        for alarm in &self.alarms {
            alarm.enlist(self.event.as_ref()?);
            alarm.doorbell().announce(Sleep::Poll);
        }
        None
    }

    /// Errors are of no interest: after a signal or a timeout, as after a ring, the caller retries.
    fn sleep(&self, word: Option<u32>, limit: Duration) {
        let limit = if word.is_none() && self.event.is_none() { limit.min(NAP) } else { limit };
        let timeout = Timespec { tv_sec: 0, tv_nsec: limit.subsec_nanos().into() };
        if let Some(word) = word {
            let _ = futex::wait(
                self.alarms[0].doorbell().word(),
                futex::Flags::empty(),
                word,
                Some(&timeout),
            );
            return;
        }
        let socket = |interest: &Interest| {
            let flags = if interest.writable { PollFlags::OUT } else { PollFlags::IN };
            // SAFETY: if another thread has closed the worker meanwhile, it has rung too, and
            // polling whatever has the number now changes nothing.
            PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(interest.descriptor) }, flags)
        };
        let event =
            self.event.iter().map(|event| PollFd::from_borrowed_fd(event.as_fd(), PollFlags::IN));
        let mut descriptors: Vec<_> = event.chain(self.interests.iter().map(socket)).collect();
        let _ = poll(&mut descriptors, Some(&timeout));
        if let Some(event) = self.event.as_ref().filter(|_| !descriptors[0].revents().is_empty()) {
            let _ = rustix::io::read(event, &mut [0; 8]);
        }
    }
}
