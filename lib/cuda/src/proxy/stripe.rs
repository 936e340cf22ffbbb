//! One of the proxy's threads. It has a worker of its own, and serves a share of the peers and channels.
//!
//! It looks only at the peers that are *hot*: those for which a kernel has just rung the doorbell,
//! or from which a message has just come. With none of those it sleeps, until a launch, the
//! network or the [lookout](super::lookout) wakes it.

use std::num::NonZeroU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use allfold_bootstrap::{Cause, wire};
use allfold_transport::{Message, Traffic, Waiter, Waker, Worker};

use super::arena::{Arena, Arenas, Buffer, Registered};
use super::mailboxes::Mailboxes;
use super::receiver::Receiver;
use super::sender::{OVERFLOW_AFTER, Sender};
use super::signal::{Grant, Signal};
use super::{Shared, lookout};
use crate::memory::Pages;
use crate::{Result, lock};

/// How long a peer stays hot. A doorbell may show before the header that it was rung for.
pub(super) const HOT: Duration = OVERFLOW_AFTER.saturating_mul(2);

/// While it is hot it spins and yields, unless a busy thread shares its core. A yield would then
/// cost it a time slice, so it takes naps of this length.
const HOT_NAP: Duration = Duration::from_micros(10);

/// How often it looks for kernels while a receiver makes it an overflow buffer. That may take
/// milliseconds for each, and a receiver so far behind has no use for a quicker sender.
const ASKING_NAP: Duration = Duration::from_micros(500);

/// Starts to pin an overflow buffer for a peer, and does not wait for the driver.
pub(super) type Pin = Box<dyn Fn(u32, Arc<Arena>) + Send>;

/// What a launch needs of a stripe before its kernel runs.
pub(super) enum Order {
    /// The launch waits to learn whether the adapters take this arena.
    Register {
        arena: Arc<Arena>,
        reply: mpsc::Sender<Result<()>>,
    },
    /// The launch waits to learn whether RDMA leads to the peer.
    Connect {
        peer: u32,
    },
    Send {
        peer: u32,
        queue: u32,
        mailboxes: Mailboxes,
    },
    Receive {
        peer: u32,
        queue: u32,
        mailboxes: Mailboxes,
        pair: Buffer,
        bounce: Option<Buffer>,
    },
}

/// What a stripe's thread shares with the others.
pub(super) struct Desk {
    orders: Mutex<Vec<Order>>,
    /// Set when it should look at its orders, and expect a kernel.
    summoned: AtomicBool,
    pub is_cold: AtomicBool,
    pub closing: AtomicBool,
    /// A byte for each rank, padded to whole words.
    doorbells: Pages,
    waker: Waker,
    pub traffic: Arc<Traffic>,
    /// The payload bytes that the CPU has copied outside the kernel. It is set as the thread ends.
    pub copied_bytes: AtomicU64,
}

impl Desk {
    pub(super) fn new(worker: &Worker, doorbells: Pages) -> Self {
        Self {
            orders: Mutex::default(),
            summoned: AtomicBool::new(false),
            is_cold: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            doorbells,
            waker: worker.waker(),
            traffic: Arc::clone(worker.traffic()),
            copied_bytes: AtomicU64::new(0),
        }
    }

    pub(super) fn order(&self, order: Order) {
        lock(&self.orders).push(order);
        self.summon();
    }

    /// Sequentially consistent, to pair with the stripe's look after it has said that it is cold.
    #[inline]
    pub(super) fn summon(&self) {
        self.summoned.store(true, SeqCst);
        if self.is_cold.load(SeqCst) {
            self.waker.wake();
        }
    }

    /// The first ranks of the words of doorbells in which one has been rung.
    fn rung_words(&self) -> impl Iterator<Item = usize> {
        let words = (0..self.doorbells.len()).step_by(8);
        words.filter(|&first| self.doorbells.long_word(first).load(Relaxed) != 0)
    }

    pub(super) fn is_rung(&self) -> bool {
        self.rung_words().next().is_some()
    }

    pub(super) fn doorbell(&self, peer: usize) -> &AtomicU8 {
        // SAFETY: the byte is in bounds. Kernels write single bytes, and no thread writes a word.
        unsafe { AtomicU8::from_ptr(self.doorbells.bytes(peer, 1)) }
    }
}

/// What the senders and receivers of a stripe share.
pub(super) struct Link {
    pub worker: Worker,
    pub registered: Registered,
    pub arenas: Arc<Arenas>,
    pub pin: Pin,
    pub queues: u32,
    pub first_point_to_point_queue: u32,
    /// When this pass began.
    pub now: Instant,
    /// Whether this pass found a send waiting for an overflow buffer that it has just asked for.
    pub is_asking: bool,
}

impl Link {
    pub(super) fn new(worker: Worker, shared: &Shared, pin: Pin) -> Self {
        Self {
            worker,
            registered: Registered::default(),
            arenas: Arc::clone(&shared.arenas),
            pin,
            queues: shared.queues,
            first_point_to_point_queue: shared.first_point_to_point_queue,
            now: Instant::now(),
            is_asking: false,
        }
    }
}

/// Both directions between this rank and one remote peer.
#[derive(Default)]
pub(super) struct Peer {
    /// There are none until a launch has named the peer.
    mailboxes: Option<Mailboxes>,
    sender: Sender,
    pub receiver: Receiver,
    /// Set while it is among the active peers.
    hot_until: Option<Instant>,
}

impl Peer {
    /// Takes a put or a message from this peer, which is `rank`. `None` if it breaks the protocol.
    /// `queues` are the first point-to-point queue and the number of all.
    pub(super) fn take(&mut self, rank: u32, message: Message<'_>, queues: [u32; 2]) -> Option<()> {
        let grant = || wire::decode(message.payload).filter(|it: &Grant| it.region.owner() == rank);
        match message.header.into() {
            Signal::Data { queue, .. } | Signal::Buffers { queue } if queue >= queues[1] => None,
            Signal::Data { queue, call, len } => {
                let start = message.payload.as_ptr();
                self.receiver.arrive(queue, (call, len), start, queue >= queues[0])?;
                if let Some(mailboxes) = &self.mailboxes {
                    self.receiver.show(mailboxes, Some(queue));
                }
                Some(())
            }
            Signal::Credit { queue, consumed } => self.sender.credit(queue, consumed),
            Signal::Buffers { queue } => grant().map(|pair| self.sender.grant_buffers(queue, pair)),
            Signal::Request { len } => self.receiver.request(len),
            Signal::Overflow => self.sender.grant_overflow(grant()?),
        }
    }

    fn advance(&mut self, rank: u32, link: &mut Link) -> Result<bool> {
        let mut moved = self.receiver.grant(rank, link)?;
        if let Some(mailboxes) = &self.mailboxes {
            moved |= self.receiver.show(mailboxes, None);
            moved |= self.receiver.credit(rank, mailboxes, link)?;
            moved |= self.sender.advance(rank, mailboxes, link)?;
        }
        Ok(moved)
    }
}

#[derive(Default)]
struct Peers {
    /// By rank, as far as any has been heard of.
    all: Vec<Option<Box<Peer>>>,
    /// Those that are hot, or have something unfinished.
    active: Vec<u32>,
}

impl Peers {
    fn heat(&mut self, rank: u32, now: Instant) -> &mut Peer {
        if self.all.len() <= rank as usize {
            self.all.resize_with(rank as usize + 1, || None);
        }
        let peer = self.all[rank as usize].get_or_insert_default();
        if peer.hot_until.replace(now + HOT).is_none() {
            self.active.push(rank);
        }
        peer
    }
}

pub(super) struct Stripe {
    desk: Arc<Desk>,
    link: Link,
    peers: Peers,
    hot_until: Instant,
}

impl Stripe {
    pub(super) fn new(desk: Arc<Desk>, link: Link) -> Self {
        Self { desk, hot_until: link.now, link, peers: Peers::default() }
    }

    /// Works until the job fails or the proxy closes.
    pub(super) fn run(mut self) {
        let bootstrap = self.link.worker.bootstrap().clone();
        // The kernel would add 50 µs to every nap.
        let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
        if let Err(error) = self.serve() {
            // A failure of the worker's is the job's already, and then this one does not count.
            let rank = bootstrap.rank();
            bootstrap.blame(Cause::Local, rank, format!("{}: {error}", bootstrap.describe(rank)));
        }
        let receivers = self.peers.all.iter().flatten().map(|peer| peer.receiver.copied_bytes);
        let copied = receivers.sum::<u64>() + self.link.worker.copied_bytes();
        self.desk.copied_bytes.store(copied, Relaxed);
    }

    fn serve(&mut self) -> Result<()> {
        let (mut waiter, mut was_cold) = (Waiter::new(), false);
        while !self.link.worker.bootstrap().has_failed() {
            let closing = self.desk.closing.load(Acquire);
            let moved = self.pass()?;
            let flushed = self.link.worker.flush()?;
            if closing && flushed && !moved {
                break;
            }
            let is_cold = !moved && self.link.now >= self.hot_until;
            if moved || is_cold != was_cold {
                self.desk.is_cold.store(is_cold, SeqCst);
                waiter.reset();
            } else {
                let mut nap = HOT_NAP;
                if self.link.is_asking {
                    nap = ASKING_NAP;
                    waiter.stop_spinning();
                }
                waiter.watch(&mut self.link.worker)?;
                waiter.pause(if is_cold { Duration::MAX } else { nap });
            }
            if is_cold && !was_cold {
                lookout::rouse();
            }
            was_cold = is_cold;
        }
        Ok(())
    }

    /// Does all that can be done once. True if anything moved.
    pub(super) fn pass(&mut self) -> Result<bool> {
        let Self { desk, link, peers, hot_until } = self;
        let now = Instant::now();
        (link.now, link.is_asking) = (now, false);
        if desk.summoned.load(SeqCst) && desk.summoned.swap(false, SeqCst) {
            *hot_until = now + HOT;
            for order in std::mem::take(&mut *lock(&desk.orders)) {
                obey(order, peers, link)?;
            }
        }
        for rank in desk.rung_words().flat_map(|first| first..first + 8) {
            if desk.doorbell(rank).load(Relaxed) != 0 {
                // A ring that this wipes out is for a header that the peer's heat outlasts.
                desk.doorbell(rank).store(0, SeqCst);
                peers.heat(rank as u32, Instant::now());
            }
        }
        let mut moved = false;
        for index in (0..peers.active.len()).rev() {
            let rank = peers.active[index];
            let peer = peers.all[rank as usize].as_mut().expect("it was heated");
            if peer.advance(rank, link)? {
                (moved, peer.hot_until) = (true, Some(Instant::now() + HOT));
            }
            *hot_until = peer.hot_until.map_or(*hot_until, |until| until.max(*hot_until));
            let is_settled = peer.sender.is_settled() && peer.receiver.is_settled();
            if peer.hot_until.take_if(|until| is_settled && *until <= now).is_some() {
                peers.active.swap_remove(index);
            }
        }
        let queues = [link.first_point_to_point_queue, link.queues];
        let mut offender = None;
        moved |= link.worker.poll(|rank, message| {
            if offender.is_none() && peers.heat(rank, now).take(rank, message, queues).is_none() {
                offender = Some(rank);
            }
            Ok(())
        })?;
        if let Some(rank) = offender {
            let bootstrap = link.worker.bootstrap();
            let text =
                format!("{} sent a GPU message that fits no buffer", bootstrap.describe(rank));
            return Err(bootstrap.blame(Cause::Disagreement, rank, text).into());
        }
        Ok(moved)
    }
}

fn obey(order: Order, peers: &mut Peers, link: &mut Link) -> Result<()> {
    match order {
        Order::Register { arena, reply } => {
            let _ = reply.send(link.registered.region(&arena, &mut link.worker).map(drop));
            Ok(())
        }
        Order::Connect { peer } => Ok(link.worker.connect(peer)?),
        Order::Send { peer, queue, mailboxes } => {
            let peer = peers.heat(peer, link.now);
            peer.mailboxes = Some(mailboxes);
            peer.sender.open(queue);
            Ok(())
        }
        Order::Receive { peer, queue, mailboxes, pair, bounce } => {
            let peer = peers.heat(peer, link.now);
            peer.mailboxes = Some(mailboxes);
            peer.receiver.open(queue, pair, bounce, link)
        }
    }
}
