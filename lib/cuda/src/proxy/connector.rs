//! The launcher's side of the proxy: it gives each end of a queue its buffers when a launch first
//! needs them, and larger ones when a launch needs those.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use allfold_bootstrap::Bootstrap;

use super::Shared;
use super::arena::{Arena, Arenas, Buffer};
use super::mailboxes::Mailboxes;
use super::stripe::Order;
use crate::geometry::{PAGE, network_buffer_bytes};
use crate::{Error, Result, lock};

/// Each arena is twice as large as the last, up to this size.
const LARGEST_ARENA: usize = 4 << 20;
/// Shorter messages stay in host memory, where they need no flush and a launch waits for no handshake.
const LEAST_ON_GPU: usize = (16 << 10) + 1;
/// How long a launch waits for a stripe. A handshake needs no call of the peer's, and takes
/// milliseconds unless a path is down.
const PATIENCE: Duration = Duration::from_secs(2);

/// A launch is about to send or receive messages of up to so many bytes on a queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub peer: u32,
    pub queue: u32,
    pub channel: u32,
    pub sends: bool,
    pub bytes: usize,
}

struct Connected {
    mailboxes: Mailboxes,
    /// By queue, the size of the buffers for receiving and of those for sending.
    sizes: Vec<[usize; 2]>,
}

pub(crate) struct Connector {
    bootstrap: Bootstrap,
    shared: Arc<Shared>,
    has_graphs: Arc<AtomicBool>,
    /// By rank.
    peers: Vec<Option<Box<Connected>>>,
    /// What is left of the latest arena in host memory, and of that on the GPU.
    room: Buffer,
    room_on_gpu: Option<Buffer>,
}

impl Connector {
    pub(super) fn new(
        bootstrap: &Bootstrap,
        shared: &Arc<Shared>,
        has_graphs: &Arc<AtomicBool>,
    ) -> Self {
        Self {
            peers: (0..bootstrap.size()).map(|_| None).collect(),
            room: shared.first_room.clone(),
            room_on_gpu: shared.on_gpu.as_ref().map(|it| it.1.clone()),
            bootstrap: bootstrap.clone(),
            shared: Arc::clone(shared),
            has_graphs: Arc::clone(has_graphs),
        }
    }

    #[inline]
    pub(crate) fn is_remote(&self, peer: u32) -> bool {
        self.bootstrap.peer(peer).host != self.bootstrap.peer(self.bootstrap.rank()).host
    }

    /// The stripe that serves a need, as the kernels' `Queue::open` has it.
    fn stripe(&self, peer: u32, channel: u32) -> usize {
        (channel + (self.bootstrap.rank() ^ peer)) as usize % self.shared.desks.len()
    }

    /// Wakes the stripes of this mask, for a kernel that is about to be launched.
    #[inline]
    pub(crate) fn summon(&self, stripes: u32, is_captured: bool) {
        if is_captured {
            self.has_graphs.store(true, Relaxed);
        }
        let desks = self.shared.desks.iter().enumerate();
        desks.filter(|(stripe, _)| stripes >> stripe & 1 != 0).for_each(|(_, desk)| desk.summon());
    }

    /// Meets the needs that concern other hosts, and gives the mask of their stripes. It does not
    /// wait for any kernel.
    pub(crate) fn provide(&mut self, needs: &[Need]) -> Result<u32> {
        let (mut stripes, mut has_waited) = (0, false);
        for need in needs {
            if !self.is_remote(need.peer) {
                continue;
            }
            if self.is_unmet(need) {
                if !std::mem::replace(&mut has_waited, true) {
                    self.await_handshakes(needs);
                }
                self.enlarge(*need)?;
            }
            stripes |= 1 << self.stripe(need.peer, need.channel);
        }
        Ok(stripes)
    }

    #[inline]
    fn is_unmet(&self, need: &Need) -> bool {
        let size = |it: &Connected| it.sizes[need.queue as usize][usize::from(need.sends)];
        self.peers[need.peer as usize].as_deref().map_or(0, size) < need.bytes.max(1)
    }

    /// Whether a need's buffers belong on the GPU, if that is known yet. Only RDMA can reach them there.
    fn is_for_gpu(&self, need: &Need) -> Option<bool> {
        let both_can = self.room_on_gpu.is_some() && self.shared.has_gpu_direct[need.peer as usize];
        if !both_can || need.bytes < LEAST_ON_GPU || !self.is_remote(need.peer) {
            return Some(false);
        }
        self.shared.desks[self.stripe(need.peer, need.channel)].traffic.is_rdma(need.peer)
    }

    #[cold]
    fn await_handshakes(&self, needs: &[Need]) {
        let unknown =
            || needs.iter().filter(|need| self.is_unmet(need) && self.is_for_gpu(need).is_none());
        for &Need { peer, channel, .. } in unknown() {
            self.shared.desks[self.stripe(peer, channel)].order(Order::Connect { peer });
        }
        let start = Instant::now();
        while unknown().next().is_some()
            && start.elapsed() < PATIENCE
            && !self.bootstrap.has_failed()
        {
            thread::sleep(Duration::from_micros(200));
        }
    }

    #[cold]
    fn enlarge(&mut self, need: Need) -> Result<()> {
        let Need { peer, queue, channel, sends, bytes } = need;
        let (mailboxes, bytes) =
            (self.connect(peer)?.mailboxes.clone(), network_buffer_bytes(bytes));
        let on_gpu =
            (self.is_for_gpu(&need) == Some(true)).then(|| self.cut_on_gpu(2 * bytes)).flatten();
        let pair = on_gpu.map_or_else(|| self.cut(2 * bytes), Ok)?;
        if sends && pair.arena.is_on_gpu() {
            tracing::debug!(peer, queue, bytes, "the proxy sends from its GPU's memory");
        }
        let order = if sends {
            mailboxes.queues(queue)[0].set_slots(pair.address().expect("it is pinned"), bytes);
            Order::Send { peer, queue, mailboxes }
        } else {
            let may_overflow = queue >= self.shared.first_point_to_point_queue;
            let bounce = may_overflow.then(|| self.cut(bytes)).transpose()?;
            Order::Receive { peer, queue, mailboxes, pair, bounce }
        };
        self.shared.desks[self.stripe(peer, channel)].order(order);
        self.connect(peer)?.sizes[queue as usize][usize::from(sends)] = bytes;
        Ok(())
    }

    fn connect(&mut self, peer: u32) -> Result<&mut Connected> {
        if self.peers[peer as usize].is_none() {
            let memory = self.cut(Mailboxes::bytes(self.shared.queues))?;
            let entry = self.shared.directory.long_word(8 * peer as usize);
            entry.store(memory.address().expect("it is pinned"), Release);
            self.peers[peer as usize] = Some(Box::new(Connected {
                mailboxes: Mailboxes(memory.arena.pages().part(memory.offset, memory.bytes)),
                sizes: vec![[0; 2]; self.shared.queues as usize],
            }));
        }
        Ok(self.peers[peer as usize].as_mut().expect("it was just made"))
    }

    /// Once the GPU or the adapters have refused an arena, no further one is tried.
    fn cut_on_gpu(&mut self, bytes: usize) -> Option<Buffer> {
        let Shared { desks, arenas, on_gpu, .. } = &*self.shared;
        let make = |bytes| {
            let arena = Arc::new(on_gpu.as_ref().expect("there is room on it").0(bytes)?);
            let (reply, replies) = mpsc::channel();
            desks.iter().for_each(|it| {
                it.order(Order::Register { arena: Arc::clone(&arena), reply: reply.clone() })
            });
            let silent = || Err(Error::Refused("the proxy does not answer".into()));
            desks
                .iter()
                .try_for_each(|_| replies.recv_timeout(PATIENCE).unwrap_or_else(|_| silent()))?;
            Ok(arena)
        };
        let buffer = cut(self.room_on_gpu.as_mut()?, bytes, make, arenas);
        if let Err(why) = &buffer {
            tracing::warn!(
                "rank {} puts its further network buffers in pinned host memory: {why}",
                self.bootstrap.rank()
            );
            self.room_on_gpu = None;
        }
        buffer.ok()
    }

    /// Zeroed, pinned memory.
    fn cut(&mut self, bytes: usize) -> Result<Buffer> {
        cut(
            &mut self.room,
            bytes,
            |bytes| (self.shared.make_arena)(bytes).map(Arc::new),
            &self.shared.arenas,
        )
    }
}

fn cut(
    room: &mut Buffer,
    bytes: usize,
    make: impl FnOnce(usize) -> Result<Arc<Arena>>,
    all: &Arenas,
) -> Result<Buffer> {
    if room.bytes < bytes {
        let size = (2 * room.arena.len()).next_power_of_two().min(LARGEST_ARENA);
        let arena = make(size.max(bytes.next_multiple_of(PAGE as usize)))?;
        lock(all).push(Arc::clone(&arena));
        *room = Buffer { offset: 0, bytes: arena.len(), arena };
    }
    let buffer = Buffer { bytes, ..room.clone() };
    room.offset += bytes;
    room.bytes -= bytes;
    Ok(buffer)
}
