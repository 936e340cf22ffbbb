//! The launcher's side of the proxy: it gives each end of a queue its buffers when a launch first
//! needs them, and larger ones when a launch needs those.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};

use allfold_bootstrap::Bootstrap;

use super::Shared;
use super::arena::Buffer;
use super::mailboxes::Mailboxes;
use super::stripe::Order;
use crate::geometry::{PAGE, network_buffer_bytes};
use crate::{Result, lock};

/// Each arena is twice as large as the last, up to this size.
const LARGEST_ARENA: usize = 4 << 20;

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
    /// What is left of the latest arena.
    room: Buffer,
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
            bootstrap: bootstrap.clone(),
            shared: Arc::clone(shared),
            has_graphs: Arc::clone(has_graphs),
        }
    }

    #[inline]
    pub(crate) fn is_remote(&self, peer: u32) -> bool {
        self.bootstrap.peer(peer).host != self.bootstrap.peer(self.bootstrap.rank()).host
    }

    /// Wakes the stripes that serve so many channels, for a kernel that is about to be launched.
    #[inline]
    pub(crate) fn summon(&self, channels: u32, is_captured: bool) {
        if is_captured {
            self.has_graphs.store(true, Relaxed);
        }
        self.shared.desks.iter().take(channels as usize).for_each(|desk| desk.summon());
    }

    /// Meets the needs that concern other hosts. It does not wait for any kernel.
    pub(crate) fn provide(&mut self, needs: &[Need]) -> Result<()> {
        for need in needs {
            let size = |it: &Connected| it.sizes[need.queue as usize][usize::from(need.sends)];
            let size = self.peers[need.peer as usize].as_deref().map_or(0, size);
            if size < need.bytes.max(1) && self.is_remote(need.peer) {
                self.enlarge(*need)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn enlarge(&mut self, Need { peer, queue, channel, sends, bytes }: Need) -> Result<()> {
        let (mailboxes, bytes) =
            (self.connect(peer)?.mailboxes.clone(), network_buffer_bytes(bytes));
        let pair = self.cut(2 * bytes)?;
        let order = if sends {
            mailboxes.queues(queue)[0].set_slots(pair.address().expect("it is pinned"), bytes);
            Order::Send { peer, queue, mailboxes }
        } else {
            let may_overflow = queue >= self.shared.first_point_to_point_queue;
            let bounce = may_overflow.then(|| self.cut(bytes)).transpose()?;
            Order::Receive { peer, queue, mailboxes, pair, bounce }
        };
        self.shared.desks[channel as usize % self.shared.desks.len()].order(order);
        self.connect(peer)?.sizes[queue as usize][usize::from(sends)] = bytes;
        Ok(())
    }

    fn connect(&mut self, peer: u32) -> Result<&mut Connected> {
        if self.peers[peer as usize].is_none() {
            let memory = self.cut(Mailboxes::bytes(self.shared.queues))?;
            let entry = self.shared.directory.long_word(8 * peer as usize);
            entry.store(memory.address().expect("it is pinned"), Release);
            self.peers[peer as usize] = Some(Box::new(Connected {
                mailboxes: Mailboxes(memory.arena.pages.part(memory.offset, memory.bytes)),
                sizes: vec![[0; 2]; self.shared.queues as usize],
            }));
        }
        Ok(self.peers[peer as usize].as_mut().expect("it was just made"))
    }

    /// Zeroed, pinned memory.
    fn cut(&mut self, bytes: usize) -> Result<Buffer> {
        if self.room.bytes < bytes {
            let size = (2 * self.room.arena.pages.len()).next_power_of_two().min(LARGEST_ARENA);
            let size = size.max(bytes.next_multiple_of(PAGE as usize));
            let arena = Arc::new((self.shared.make_arena)(size)?);
            lock(&self.shared.arenas).push(Arc::clone(&arena));
            self.room = Buffer { arena, offset: 0, bytes: size };
        }
        let buffer = Buffer { bytes, ..self.room.clone() };
        self.room.offset += bytes;
        self.room.bytes -= bytes;
        Ok(buffer)
    }
}
