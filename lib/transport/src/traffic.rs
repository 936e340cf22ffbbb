//! A worker's counts by peer, which any thread may read while the worker runs.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

/// What carries a worker's messages to one peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Link {
    Shm,
    Tcp,
    Rdma,
    Plugin,
    /// RDMA or TCP, as a handshake has yet to decide.
    UnprovedRdma,
}

#[derive(Default)]
struct Counts {
    sent: AtomicU64,
    waited: AtomicU64,
    link: AtomicU8,
}

/// By rank. Only the worker writes, so a count costs no locked instruction.
pub struct Traffic(Box<[Counts]>);

#[inline(always)]
fn add(count: &AtomicU64, more: u64) {
    count.store(count.load(Relaxed).wrapping_add(more), Relaxed);
}

impl Traffic {
    pub(crate) fn new(ranks: u32) -> Self {
        Self((0..ranks).map(|_| Counts::default()).collect())
    }

    pub(crate) fn set_link(&self, peer: u32, link: Link) {
        self.0[peer as usize].link.store(link as u8, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn count_sent(&self, peer: u32, bytes: usize) {
        add(&self.0[peer as usize].sent, bytes as u64);
    }

    pub(crate) fn count_wait(&self, peer: u32, nanoseconds: u64) {
        add(&self.0[peer as usize].waited, nanoseconds);
    }

    /// The name of the transport that leads to `peer`.
    pub fn link(&self, peer: u32) -> &'static str {
        ["shm", "tcp", "rdma", "plugin", "rdma"]
            [usize::from(self.0[peer as usize].link.load(Relaxed))]
    }

    /// Whether RDMA leads to `peer`, once a handshake has decided that.
    pub fn is_rdma(&self, peer: u32) -> Option<bool> {
        let link = self.0[peer as usize].link.load(Relaxed);
        (link != Link::UnprovedRdma as u8).then_some(link == Link::Rdma as u8)
    }

    /// The bytes of payload that were sent to `peer`.
    pub fn sent(&self, peer: u32) -> u64 {
        self.0[peer as usize].sent.load(Relaxed)
    }

    /// The nanoseconds that calls have waited for `peer`.
    pub fn waited(&self, peer: u32) -> u64 {
        self.0[peer as usize].waited.load(Relaxed)
    }
}
