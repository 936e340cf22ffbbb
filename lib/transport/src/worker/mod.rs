//! A rank's way to all its peers in one traffic class, whichever transports carry them.
//!
//! Messages and puts arrive whole and in order for each peer. Nothing here blocks, except to learn
//! why a connection broke: an operation that cannot go on is refused, and the caller tries again
//! after a pause of its [`Waiter`](crate::Waiter).

mod receiving;
mod sending;
#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use allfold_bootstrap::{Bootstrap, Result, TrafficClass};
use allfold_os::SharedMemory;
use allfold_topology::Distance;
pub use sending::SendBuffer;

use crate::{
    DeviceMemory, Outcome, Region, Slice, Token, Traffic, Waker,
    region::Memory,
    router::{Route, Router, dispatch},
    transport::{COMPLETE, EVERYTHING, Mark, Transport},
    verdict,
};

/// A goodbye takes another path than a connection's last acknowledgement, and may overtake it.
const ACKNOWLEDGEMENT_GRACE: Duration = Duration::from_millis(100);

/// One rank's endpoints in one traffic class. No method takes the rank itself for a peer.
///
/// A worker must not be used in a forked child, but may be dropped there.
pub struct Worker {
    bootstrap: Bootstrap,
    class: TrafficClass,
    pub(crate) router: Router,
    /// Holds a payload that is made outside shared memory. Only its capacity is used.
    staging: Vec<u8>,
    /// The peers that one [`poll`](Self::poll) looks at.
    ready: Vec<u32>,
    holdout: u32,
}

impl Worker {
    /// Opens a traffic class. Collective, and at most once for each traffic class of a bootstrap.
    pub fn open(bootstrap: &Bootstrap, class: TrafficClass) -> Result<Self> {
        bootstrap.check_process()?;
        // The other ranks would wait for this one in their next collective step.
        let router = Router::open(bootstrap, class)
            .inspect_err(|error| drop(verdict::local(bootstrap, error)))?;
        let (bootstrap, holdout) = (bootstrap.clone(), bootstrap.rank());
        Ok(Self { bootstrap, class, router, staging: Vec::new(), ready: Vec::new(), holdout })
    }

    /// The bootstrap that the worker was opened on.
    #[inline]
    pub fn bootstrap(&self) -> &Bootstrap {
        &self.bootstrap
    }

    /// Whether this host's ranks outnumber their cores, so that spinning keeps a peer waiting.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.router.shm.is_crowded()
    }

    /// The peer that held up the last operation that was refused.
    pub fn holdout(&self) -> u32 {
        self.holdout
    }

    /// Its counts by peer.
    pub fn traffic(&self) -> &Arc<Traffic> {
        &self.router.traffic
    }

    /// Adds to the time that the caller has waited for `peer`.
    pub fn count_wait(&mut self, peer: u32, nanoseconds: u64) {
        self.router.traffic.count_wait(peer, nanoseconds);
    }

    /// How many payload bytes the network transports have copied, not counting the kernel's own copies.
    pub fn copied_bytes(&mut self) -> u64 {
        self.router.copied_bytes()
    }

    /// Lets puts read and write `memory` for as long as the worker lives. It needs nothing of the
    /// peers. If any of them shares memory with this rank, `memory` must have its descriptor.
    pub fn register(&mut self, memory: &Arc<SharedMemory>) -> Result<Region> {
        self.router.register(&Memory::Host(Arc::clone(memory)))
    }

    /// The same for a GPU's memory, which only puts over RDMA can read and write.
    pub fn register_device(&mut self, memory: &Arc<DeviceMemory>) -> Result<Region> {
        self.router.register(&Memory::Device(Arc::clone(memory)))
    }

    /// How far the rank's GPU is from its adapters, or why they cannot reach a GPU's memory.
    pub fn gpu_distance(&mut self) -> Result<Distance, String> {
        self.router.adapters()?.gpu_distance()
    }

    /// Has each of its adapters copy `from` to the next part of `to`, and says how many there were.
    /// It waits for them, for some seconds at most.
    ///
    /// # Safety
    /// Both are this worker's, and nothing else uses them meanwhile.
    pub unsafe fn copy_by_adapters(&mut self, from: Slice, to: Slice) -> Result<usize, String> {
        self.router.adapters()?.copy_within(from, to)
    }

    /// Starts the handshake with `peer`, if that is still to come.
    pub fn connect(&mut self, peer: u32) -> Outcome<()> {
        dispatch!(self.router, peer, |transport, endpoint| transport.has_room(endpoint, 0))
            .map(drop)
    }

    /// Moves what it can, and says whether the operation of `token` is complete. That needs no peer
    /// to call its worker, unless the peer reads the payload in place, or has left more unread than
    /// its endpoint holds.
    #[inline]
    pub fn is_complete(&mut self, token: Token) -> Outcome<bool> {
        let Some(peer) = token.peer else { return self.flush() };
        if token.mark == COMPLETE || self.has_reached(peer, token.mark)? {
            return Ok(true);
        }
        self.held_up_by(peer, |worker| worker.has_reached(peer, token.mark)).map(|()| false)
    }

    /// Moves what it can, and says whether every send and put so far is complete.
    #[inline]
    pub fn flush(&mut self) -> Outcome<bool> {
        if !self.router.has_network && !self.router.shm.has_zero_copy_sends() {
            return Ok(true);
        }
        self.flush_transports()
    }

    fn flush_transports(&mut self) -> Outcome<bool> {
        let Some(peer) = self.router.progress()? else { return Ok(true) };
        self.held_up_by(peer, |worker| worker.has_reached(peer, EVERYTHING)).map(|()| false)
    }

    fn has_reached(&mut self, peer: u32, mark: Mark) -> Outcome<bool> {
        dispatch!(self.router, peer, |transport, endpoint| transport.is_complete(endpoint, mark))
    }

    /// Wakes the threads of this process that wait on this worker.
    #[inline]
    pub fn wake_waiters(&self) {
        self.router.shm.alarm().ring();
    }

    /// Lets any thread do that.
    pub fn waker(&self) -> Waker {
        self.router.shm.alarm().waker()
    }

    /// Whether it has nothing but TCP to some peer.
    pub fn uses_tcp(&self) -> bool {
        self.router.routes.contains(&Route::Tcp)
    }

    /// Makes sure that no peer sleeps through what was sent to it or released. Call it before
    /// turning to something else; a [`Waiter`](crate::Waiter) does so for the workers it watches.
    #[inline]
    pub fn wake_peers(&mut self) {
        self.router.shm.wake_peers();
    }

    /// Notes that `peer` holds the caller up, and fails if that peer has left for good. `cleared`
    /// tests whether the obstacle has gone.
    #[inline]
    fn held_up_by(
        &mut self,
        peer: u32,
        cleared: impl FnMut(&mut Self) -> Outcome<bool>,
    ) -> Outcome<()> {
        self.holdout = peer;
        if self.bootstrap.has_left(peer) { self.last_look(peer, cleared) } else { Ok(()) }
    }

    /// A peer may have done what was needed between our look and its goodbye.
    #[cold]
    fn last_look(
        &mut self,
        peer: u32,
        mut cleared: impl FnMut(&mut Self) -> Outcome<bool>,
    ) -> Outcome<()> {
        let (start, shares_memory) = (Instant::now(), self.router.shm_endpoint(peer).is_some());
        while !cleared(self)? {
            if shares_memory || start.elapsed() >= ACKNOWLEDGEMENT_GRACE {
                return Err(verdict::left(&self.bootstrap, peer));
            }
            thread::sleep(ACKNOWLEDGEMENT_GRACE / 100);
        }
        // The caller has been refused and may be about to sleep.
        self.wake_waiters();
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A forked child has none of the mappings.
        if self.bootstrap.check_process().is_ok() {
            self.router.shm.revoke();
            self.wake_peers();
            self.wake_waiters();
        }
    }
}
