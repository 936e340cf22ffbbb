//! The thread that mirrors mailboxes between hosts.
//!
//! Whatever a kernel posts in its outbox for a remote peer appears in that peer's inbox. The
//! mailboxes are registered with the transport, so a payload is put from the one slot to the other,
//! and the receiving kernel's credits are all that governs it. The proxy knows nothing of calls, so
//! it serves graph replays too.

mod mailboxes;
mod overflow;
mod receiver;
mod sender;
mod signal;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allfold_bootstrap::{Bootstrap, Cause, TrafficClass, wire};
use allfold_os::spawn_background;
use allfold_transport::{Message, Outcome, Region, Traffic, Waiter, Worker};

use self::mailboxes::Mailboxes;
use self::overflow::{BUFFER_BYTES, OverflowBuffer};
use self::receiver::Receiver;
use self::sender::Sender;
use self::signal::Signal;
use crate::Result;
use crate::geometry::Geometry;
use crate::layout::Endpoint;
use crate::mapper::Mapper;
use crate::memory::{Pages, Pinned};

/// Kernels cannot wake a thread, so it polls: at full speed for this long, then ever more slowly.
const EAGER: Duration = Duration::from_millis(2);
const NAP_BETWEEN_CALLS: Duration = Duration::from_millis(1);
const LONGEST_NAP: Duration = Duration::from_millis(16);

/// How long a thread that polls for kernels sleeps when nothing has moved for this long.
pub fn nap(idle: Duration) -> Duration {
    let longest = (idle / 128).clamp(NAP_BETWEEN_CALLS, LONGEST_NAP);
    (idle.saturating_sub(EAGER) / 16).min(longest)
}

/// Starts to pin the overflow buffer for a peer, and does not wait for the driver.
type Pin = Box<dyn Fn(u32, Arc<OverflowBuffer>) + Send>;

/// What the thread shares with its owner.
#[derive(Default)]
struct Shared {
    closing: AtomicBool,
    /// The payload bytes that the CPU has copied outside the kernel. It is set as the thread ends.
    copied_bytes: AtomicU64,
}

/// Both directions between this rank and one remote peer.
struct Peer {
    sender: Sender,
    receiver: Receiver,
}

impl Peer {
    /// Takes a put or a message from this peer, which is `rank`. `None` if it breaks the protocol.
    fn take(&mut self, mailboxes: &Mailboxes, rank: u32, message: Message<'_>) -> Option<()> {
        match message.header.into() {
            Signal::Data { queue, call } => {
                self.receiver.arrive(mailboxes, queue, call, message.payload)
            }
            Signal::Credit { queue, consumed } => self.sender.credit(queue, consumed),
            Signal::Request => {
                (!std::mem::replace(&mut self.receiver.is_asked, true)).then_some(())
            }
            Signal::Grant => {
                let region = wire::decode(message.payload).filter(|it: &Region| it.owner() == rank);
                self.sender.overflow.grant(region?)
            }
        }
    }
}

struct Mirror {
    mailboxes: Arc<Mailboxes>,
    bootstrap: Bootstrap,
    worker: Worker,
    /// In the order of the mailboxes.
    peers: Vec<Peer>,
    pin: Pin,
}

impl Mirror {
    /// Collective.
    fn open(bootstrap: &Bootstrap, mailboxes: Arc<Mailboxes>, pin: Pin) -> Result<Self> {
        let mut worker = Worker::open(bootstrap, TrafficClass::Device)?;
        let ours = worker.register(mailboxes.memory.mapping())?;
        let regions = bootstrap.all_gather(&ours)?;
        // A peer has a mailbox for each rank outside its host, in the order of those ranks.
        let (rank, host) = (bootstrap.rank(), |rank| bootstrap.peer(rank).host as usize);
        let mut lower_ranks = vec![0; bootstrap.size() as usize];
        (0..rank).for_each(|lower| lower_ranks[host(lower)] += 1);
        let peers = mailboxes.peers.iter().enumerate().map(|(position, &peer)| {
            let inbox = mailboxes.start(rank as usize - lower_ranks[host(peer)], false);
            Peer {
                sender: Sender::new(&mailboxes, position, ours, (regions[peer as usize], inbox)),
                receiver: Receiver::new(&mailboxes, position),
            }
        });
        Ok(Self { peers: peers.collect(), mailboxes, bootstrap: bootstrap.clone(), worker, pin })
    }

    fn run(&mut self, closing: &AtomicBool) -> Outcome<()> {
        let (mut waiter, mut last_moved) = (Waiter::new(), Instant::now());
        while !self.bootstrap.has_failed() {
            let closing = closing.load(Acquire);
            let mut moved = self.receive()?;
            for Peer { sender, receiver } in &mut self.peers {
                moved |= receiver.advance(&self.mailboxes, &mut self.worker, &self.pin)?;
                moved |= sender.advance(&self.mailboxes, &mut self.worker)?;
            }
            let flushed = self.worker.flush()?;
            if moved {
                waiter.reset();
                last_moved = Instant::now();
            } else if closing && flushed {
                break;
            } else {
                waiter.watch(&mut self.worker)?;
                waiter.pause(nap(last_moved.elapsed()));
            }
        }
        Ok(())
    }

    fn receive(&mut self) -> Outcome<bool> {
        let Self { mailboxes, bootstrap, worker, peers, .. } = self;
        worker.poll(|rank, message| {
            let position = mailboxes.peers.binary_search(&rank).ok();
            position.and_then(|it| peers[it].take(mailboxes, rank, message)).ok_or_else(|| {
                let text =
                    format!("{} sent a GPU message that fits no slot", bootstrap.describe(rank));
                bootstrap.blame(Cause::Disagreement, rank, text)
            })
        })
    }

    fn copied_bytes(&mut self) -> u64 {
        let by_proxy: u64 = self.peers.iter().map(|peer| peer.receiver.copied_bytes).sum();
        by_proxy + self.worker.copied_bytes()
    }
}

pub(crate) struct Proxy {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    pub pinned: Option<Pinned>,
    pub traffic: Arc<Traffic>,
}

impl Proxy {
    /// Collective. Fills in the endpoints of `peers`, which are the ranks of all other hosts, in
    /// ascending order.
    pub(crate) fn start(
        mapper: &Arc<Mapper>,
        geometry: Geometry,
        peers: &[u32],
        endpoints: &mut [Endpoint],
    ) -> Result<Self> {
        let pinned = Pinned::new(&mapper.gpu, Mailboxes::bytes(&geometry, peers.len()))?;
        let mailboxes = Mailboxes::new(Pages::clone(&pinned), geometry, peers.to_vec());
        for (position, &peer) in peers.iter().enumerate() {
            let address = |outgoing| pinned.address + mailboxes.start(position, outgoing) as u64;
            endpoints[peer as usize] = Endpoint { inbox: address(false), outbox: address(true) };
        }
        let mirror = Mirror::open(&mapper.bootstrap, Arc::new(mailboxes), pin_through(mapper))?;
        Self::spawn(mirror, Some(pinned))
    }

    fn spawn(mut mirror: Mirror, pinned: Option<Pinned>) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let (theirs, traffic) = (Arc::clone(&shared), Arc::clone(mirror.worker.traffic()));
        let thread = spawn_background("allfold-proxy", move || {
            // The worker has given any failure to the bootstrap.
            let _ = mirror.run(&theirs.closing);
            theirs.copied_bytes.store(mirror.copied_bytes(), Relaxed);
        })?;
        Ok(Self { shared, thread: Some(thread), pinned, traffic })
    }
}

/// The proxy must never wait for the driver's locks, so the mapper's thread pins. It also keeps the
/// memory pinned until no kernel runs, even if the proxy has ended at a failure.
fn pin_through(mapper: &Arc<Mapper>) -> Pin {
    let mapper = Arc::clone(mapper);
    Box::new(move |peer, buffer| {
        let gpu = mapper.gpu.clone();
        mapper.run(move |mapped| {
            match Pinned::of_shared(&gpu, buffer.pages.mapping(), 0, BUFFER_BYTES) {
                Ok(pinned) => {
                    let address = *buffer.address.get_or_init(|| pinned.address);
                    mapped.insert((peer, address), pinned.into());
                }
                Err(error) => tracing::info!("early sends from rank {peer} are copied: {error}"),
            }
        });
    })
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.closing.store(true, Release);
        self.thread.take().map(JoinHandle::join);
        tracing::debug!("the proxy has copied {} bytes", self.shared.copied_bytes.load(Relaxed));
    }
}
