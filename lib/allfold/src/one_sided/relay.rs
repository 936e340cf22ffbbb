//! The relay, which carries puts and signals between ranks whatever their programs are doing.
//!
//! Its worker is opened with the first window that needs one, since that takes all ranks. Before that
//! there are only signals, which go as notices. A thread keeps everything moving, and stands back while
//! a caller does so, which is quicker than being woken by it.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use allfold_bootstrap::{Bootstrap, Cause, Failure, Topic, TrafficClass};
use allfold_cuda::{Part, RelayRings, nap};
use allfold_os::{lock, spawn_background};
use allfold_plan::Memory;
use allfold_transport::{Header, Outcome, Payload, Waiter, Worker};

use super::inbox::{Inbox, header};
use crate::Result;

/// How long the thread stands back at a time, and how often a caller without a worker looks.
const TURN: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

pub(super) struct Relay {
    bootstrap: Bootstrap,
    link: Mutex<Link>,
    /// It is taken after `link`, and the control thread takes it alone.
    pub(super) inbox: Mutex<Inbox>,
    rings: OnceLock<Arc<RelayRings>>,
    /// Whether a caller has taken a turn since the thread last looked.
    is_driven: AtomicBool,
    is_closed: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
pub(super) struct Link {
    worker: Option<Worker>,
    /// How many of the kernels' parts have been sent.
    forwarded: u32,
}

impl Link {
    /// False if there is no room.
    pub(super) fn send(
        &mut self,
        bootstrap: &Bootstrap,
        part: Part,
        memory: Memory,
        bytes: &[u8],
    ) -> Outcome<bool> {
        let header = header(part, memory);
        let Some(worker) = &mut self.worker else {
            // It is lost only if the peer is, which then waits for nothing.
            let _ = bootstrap.notify(part.peer, Topic::Windows, &(header.fingerprint, header.tag));
            return Ok(true);
        };
        Ok(worker.send(&[part.peer], &header, Payload::transient(bytes))?.is_some())
    }

    /// Whether all that was sent no longer needs this process.
    pub(super) fn flush(&mut self) -> Outcome<bool> {
        self.worker.as_mut().map_or(Ok(true), Worker::flush)
    }
}

impl Relay {
    pub(super) fn new(bootstrap: &Bootstrap) -> Arc<Self> {
        let (link, inbox, rings, is_driven, is_closed, thread) = Default::default();
        let relay = Arc::new(Self {
            bootstrap: bootstrap.clone(),
            link,
            inbox,
            rings,
            is_driven,
            is_closed,
            thread,
        });
        let weak = Arc::downgrade(&relay);
        bootstrap.on_notice(Topic::Windows, move |peer, (fingerprint, tag)| {
            weak.upgrade().map(|relay| relay.take(peer, Header { fingerprint, tag }, &[]));
        });
        relay
    }

    /// Collective, the first time.
    pub(super) fn open(self: &Arc<Self>) -> Result<()> {
        if lock(&self.link).worker.is_none() {
            let worker = Worker::open(&self.bootstrap, TrafficClass::OneSided)?;
            let link = &mut *lock(&self.link);
            link.worker = Some(worker).filter(|_| !self.is_closed.load(Acquire));
        }
        self.start()
    }

    /// Has it serve kernels too.
    pub(super) fn attach(self: &Arc<Self>, rings: &Arc<RelayRings>) -> Result<()> {
        if self.rings.get().is_some() {
            return Ok(());
        }
        self.start()?;
        self.rings.get_or_init(|| Arc::clone(rings));
        lock(&self.link).worker.as_ref().inspect(|worker| worker.wake_waiters());
        Ok(())
    }

    pub(super) fn rings(&self) -> Option<&RelayRings> {
        self.rings.get().map(Arc::as_ref)
    }

    fn start(self: &Arc<Self>) -> Result<()> {
        let thread = &mut *lock(&self.thread);
        if thread.is_none() {
            let relay = Arc::clone(self);
            // The worker has given any failure to the bootstrap.
            *thread = Some(spawn_background("allfold-relay", move || drop(relay.serve()))?);
        }
        Ok(())
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, Release);
        lock(&self.link).worker = None;
        lock(&self.thread).take().map(JoinHandle::join);
    }

    fn serve(&self) -> Outcome<()> {
        let (mut waiter, mut last_moved) = (Waiter::new(), Instant::now());
        while !self.is_closed.load(Acquire) {
            let limit = self.rings().map_or(LONGEST_SLEEP, |_| nap(last_moved.elapsed()));
            if self.is_driven.swap(false, Relaxed) {
                thread::sleep(TURN);
            } else if !self.turn(&mut waiter, limit, |_| Ok(false))? {
                continue;
            }
            waiter.reset();
            last_moved = Instant::now();
        }
        Ok(())
    }

    /// A caller's [`turn`](Self::turn).
    pub(super) fn drive(
        &self,
        waiter: &mut Waiter,
        attempt: impl FnOnce(&mut Link) -> Outcome<bool>,
    ) -> Outcome<()> {
        self.is_driven.store(true, Relaxed);
        self.turn(waiter, LONGEST_SLEEP, attempt).map(drop)
    }

    /// Moves what can be moved, and makes `attempt`. If neither got anywhere, it lets some time pass, and
    /// says false.
    fn turn(
        &self,
        waiter: &mut Waiter,
        limit: Duration,
        attempt: impl FnOnce(&mut Link) -> Outcome<bool>,
    ) -> Outcome<bool> {
        let mut link = lock(&self.link);
        // Under the lock, since an abort takes the worker away, and a signal would then go without its data.
        if let Some(failure) = self.bootstrap.failure() {
            return Err(failure.into());
        }
        let receive =
            |worker: &mut Worker| worker.poll(|peer, it| self.take(peer, it.header, it.payload));
        let mut moved = link.worker.as_mut().map_or(Ok(false), receive)?;
        if let Some(rings) = self.rings() {
            moved |= self.forward(&mut link, rings)? | lock(&self.inbox).deliver(rings);
        }
        if moved {
            link.worker.as_ref().inspect(|worker| worker.wake_waiters());
        }
        moved |= attempt(&mut link)?;
        link.worker.as_mut().map(Worker::wake_peers);
        match &mut link.worker {
            _ if moved => waiter.reset(),
            Some(worker) => {
                waiter.watch(worker)?;
                drop(link);
                waiter.pause(limit);
            }
            None => {
                drop(link);
                thread::sleep(if limit < LONGEST_SLEEP { limit } else { TURN });
            }
        }
        Ok(moved)
    }

    fn take(&self, peer: u32, header: Header, bytes: &[u8]) -> Result<(), Box<Failure>> {
        let taken = lock(&self.inbox).take(peer, header, bytes, self.rings());
        taken.ok_or_else(|| {
            let message = format!("{} put data outside a window", self.bootstrap.describe(peer));
            self.bootstrap.blame(Cause::Disagreement, peer, message)
        })
    }

    /// Sends what kernels have posted. True if there was any.
    fn forward(&self, link: &mut Link, rings: &RelayRings) -> Outcome<bool> {
        let before = link.forwarded;
        // SAFETY: parts are consumed only below, under the same lock, and only once they are sent.
        while let Some((part, bytes)) = unsafe { rings.outgoing(link.forwarded) }
            && link.send(&self.bootstrap, part, Memory::Device, bytes)?
        {
            link.forwarded = link.forwarded.wrapping_add(1);
        }
        if link.flush()? {
            rings.consume(link.forwarded);
        }
        Ok(link.forwarded != before)
    }

    /// Whether something that `peer` sent before it left may still reach a wait.
    pub(super) fn is_draining(&self, peer: u32, memory: Memory) -> bool {
        let is_held = || {
            lock(&self.inbox).holds_parts_of(peer)
                || self.rings().is_some_and(|rings| rings.holds_parts_of(peer))
        };
        self.bootstrap.is_draining(peer, TrafficClass::OneSided)
            || memory == Memory::Device && is_held()
    }
}
