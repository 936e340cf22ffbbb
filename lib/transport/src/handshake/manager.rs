//! The thread that makes a worker's connections, so that no send waits for its receiver to call.
//!
//! It takes each new socket from the bootstrap, runs the [handshake](super) on it, and
//! leaves the outcome for the router. It also spares the worker the calls that block, such as
//! resolving a peer's Ethernet address. With no handshake under way it sleeps.

use std::{
    io::{self, Read, Write},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread::JoinHandle,
};

use allfold_bootstrap::{Bootstrap, Result, TrafficClass};
use allfold_os::{Descriptor, Process, lock, spawn_background};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{RecvFlags, SendFlags, recv, send},
};

use super::{Attempt, Connection, Handshake, Refusal};
use crate::{event::Event, transport::Interest};

/// Starts the work for one peer.
pub(crate) type NewAttempt = Box<dyn Fn(u32) -> Box<dyn Attempt> + Send>;

/// How often to look for a probe's completion. The device's descriptor is the worker's to drain.
const PROBE_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// How a handshake ended.
pub(crate) enum Handshaken {
    /// The control plane tells of a death, so the connection does without its socket.
    Agreed(Connection),
    /// Nothing more of the handshake is to come on the socket.
    Refused {
        by: u32,
        reason: String,
        socket: Descriptor,
    },
    Lost(io::Error),
}

/// The flags are hints: the mutex and the events order everything else.
struct Shared {
    for_thread: Event,
    for_worker: Event,
    outcomes: Mutex<Vec<(u32, Handshaken)>>,
    has_outcomes: AtomicBool,
    /// By rank: whether its socket has been taken.
    met: Vec<AtomicBool>,
    closing: AtomicBool,
}

pub(crate) struct ConnectionManager {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    owner: Process,
}

impl ConnectionManager {
    /// `on_refusal` is told each peer whose handshake ends in a refusal, and why.
    ///
    /// With `rehearses`, this waits until the thread has prepared one connection, which is kept. A
    /// plug-in may call CUDA for a thread's first, and that could wait for a kernel that needs it.
    pub(crate) fn start(
        bootstrap: &Bootstrap,
        class: TrafficClass,
        peers: Vec<u32>,
        attempt: NewAttempt,
        rehearses: bool,
        on_refusal: impl FnMut(u32, &str) + Send + 'static,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            for_thread: Event::new()?,
            for_worker: Event::new()?,
            outcomes: Mutex::default(),
            has_outcomes: AtomicBool::new(false),
            met: (0..bootstrap.size()).map(|_| AtomicBool::new(false)).collect(),
            closing: AtomicBool::new(false),
        });
        let weak = Arc::downgrade(&shared);
        bootstrap
            .on_event(Box::new(move || weak.upgrade().iter().for_each(|it| it.for_thread.ring())));
        let (bootstrap, theirs) = (bootstrap.clone(), Arc::clone(&shared));
        let (ready, rehearsed) = mpsc::channel::<()>();
        let work = move || {
            let mut rehearsal = rehearses.then(|| attempt(bootstrap.rank()));
            // A failure shows again in the first handshake.
            rehearsal.iter_mut().for_each(|it| drop(it.prepare()));
            drop(ready);
            connect(&bootstrap, class, &peers, &attempt, &theirs, on_refusal);
        };
        let thread = Some(spawn_background("allfold-connect", work)?);
        let _ = rehearsed.recv();
        Ok(Self { shared, thread, owner: Process::current() })
    }

    #[inline]
    pub(crate) fn has_outcomes(&self) -> bool {
        self.shared.has_outcomes.load(Relaxed)
    }

    /// A peer whose handshake has ended, and how.
    pub(crate) fn take_outcome(&self) -> Option<(u32, Handshaken)> {
        let mut outcomes = lock(&self.shared.outcomes);
        self.shared.has_outcomes.store(outcomes.len() > 1, Relaxed);
        outcomes.pop()
    }

    /// Whether a handshake with `peer` has begun, so that an outcome is sure to come.
    pub(crate) fn has_met(&self, peer: u32) -> bool {
        self.shared.met[peer as usize].load(Relaxed)
    }

    /// Readable once an outcome has come since [`Self::clear_events`].
    pub(crate) fn interest(&self) -> Interest {
        self.shared.for_worker.interest()
    }

    pub(crate) fn clear_events(&self) {
        self.shared.for_worker.clear();
    }
}

impl Drop for ConnectionManager {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.owner.is_current() {
            self.shared.closing.store(true, Relaxed);
            self.shared.for_thread.ring();
            thread.map(JoinHandle::join);
        } else {
            // A forked child has no such thread, and may have reused its stack.
            std::mem::forget(thread);
        }
    }
}

/// A peer whose handshake is under way.
struct Candidate {
    peer: u32,
    socket: Socket,
    handshake: Handshake,
    setup: Box<dyn Attempt>,
}

fn connect(
    bootstrap: &Bootstrap,
    class: TrafficClass,
    peers: &[u32],
    attempt: &NewAttempt,
    shared: &Shared,
    mut on_refusal: impl FnMut(u32, &str),
) {
    let mut candidates = Vec::new();
    loop {
        shared.for_thread.clear();
        for &peer in peers {
            let Some(socket) =
                bootstrap.take_connection(peer, class as u8).map(|(it, _)| Socket(it))
            else {
                continue;
            };
            shared.met[peer as usize].store(true, Relaxed);
            let (handshake, setup) = (Handshake::default(), attempt(peer));
            candidates.push(Candidate { peer, socket, handshake, setup });
        }
        for index in (0..candidates.len()).rev() {
            if shared.closing.load(Relaxed) {
                return;
            }
            let Candidate { socket, handshake, setup, .. } = &mut candidates[index];
            let Some(verdict) = handshake.advance(socket, &mut **setup).transpose() else {
                continue;
            };
            // An unwanted connection is dropped first, so that its memory is free for others.
            let Candidate { peer, socket, setup, .. } = candidates.swap_remove(index);
            let setup = Some(setup).filter(|_| matches!(verdict, Ok(Ok(()))));
            let outcome = match verdict {
                Ok(Ok(())) => {
                    tracing::debug!(
                        rank = bootstrap.rank(),
                        peer,
                        ?class,
                        "connected through an adapter"
                    );
                    Handshaken::Agreed(setup.expect("it was kept").finish())
                }
                Ok(Err(refusal)) => {
                    let (by, reason) = match refusal {
                        Refusal::Ours(reason) => (bootstrap.rank(), reason),
                        Refusal::Theirs(reason) => (peer, reason),
                    };
                    let reason = format!("at rank {by}, {reason}");
                    on_refusal(peer, &reason);
                    Handshaken::Refused { by, reason, socket: socket.0 }
                }
                Err(error) => Handshaken::Lost(error),
            };
            let mut outcomes = lock(&shared.outcomes);
            outcomes.push((peer, outcome));
            shared.has_outcomes.store(true, Relaxed);
            shared.for_worker.ring();
        }
        if shared.closing.load(Relaxed) {
            return;
        }
        sleep(&shared.for_thread, &candidates);
    }
}

fn sleep(event: &Event, candidates: &[Candidate]) {
    let mut descriptors = vec![PollFd::new(event, PollFlags::IN)];
    for Candidate { socket, handshake, .. } in candidates {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, handshake.is_listening());
        flags.set(PollFlags::OUT, handshake.is_speaking());
        // A socket that has been reset is ready whatever is asked of it.
        descriptors.extend((!flags.is_empty()).then(|| PollFd::new(&socket.0, flags)));
    }
    let probing = candidates.iter().any(|candidate| candidate.handshake.is_probing());
    // After any error the caller looks again, as it would after an event.
    let _ = poll(&mut descriptors, probing.then_some(&PROBE_INTERVAL));
}

/// A socket that never blocks and raises no SIGPIPE.
struct Socket(Descriptor);

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(recv(&self.0, buffer, RecvFlags::DONTWAIT)?.0)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(send(&self.0, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
