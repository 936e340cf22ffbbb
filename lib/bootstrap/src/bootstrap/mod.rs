//! [`Bootstrap`]: one rank's view of a job, and its handle on the control plane.
//!
//! In a forked child no method touches a lock or a socket: methods that return a `Result` fail, and
//! the rest do nothing.

mod ballot;
mod collective;
mod commit;
mod join;
mod loopback;
mod notices;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    sync::{Arc, Mutex, Weak},
    time::Instant,
};

use allfold_os::{Descriptor, Process};

use crate::{
    Cause, Config, Error, Failure, Result, TrafficClass, Transports, card,
    cipher::Cipher,
    control::{Control, PeerStatus, Plane, overlay},
};

/// What is known about a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerInfo {
    /// The name of the rank's host, for messages only.
    pub host_name: String,
    /// The rank's process id, in its own PID namespace.
    pub pid: u32,
    /// The rank's shared-memory domain, counted from 0. Ranks of one host that allow the
    /// shared-memory transport have the same domain.
    pub domain: u32,
    /// The rank's host, counted from 0. Ranks have the same host if a handshake over a Unix socket
    /// has proved that they can share memory.
    pub host: u32,
    /// A random number that tells the rank's process from all others.
    pub process: u64,
    /// Whether the rank lives in this process.
    pub same_process: bool,
    /// The transports that the rank allows.
    pub transports: Transports,
}

/// One rank's handle on its job. Dropping the last clone calls [`Bootstrap::leave`].
#[derive(Clone)]
pub struct Bootstrap(Arc<Member>);

/// A handle that does not keep its [`Bootstrap`] in the job; callbacks should hold this kind.
#[derive(Clone, Debug)]
pub struct WeakBootstrap(Weak<Member>);

struct Member {
    rank: u32,
    id: u64,
    config: Config,
    peers: Vec<PeerInfo>,
    owner: Process,
    peer_status: Arc<PeerStatus>,
    plane: Arc<Plane>,
    /// Held during a set-up collective.
    turn: Mutex<()>,
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.owner.is_current() {
            self.plane.leave();
        } else {
            // The fork may have caught the control plane halfway through a change.
            std::mem::forget(Arc::clone(&self.plane));
        }
    }
}

impl WeakBootstrap {
    /// The [`Bootstrap`], unless its last clone has been dropped.
    pub fn upgrade(&self) -> Option<Bootstrap> {
        self.0.upgrade().map(Bootstrap)
    }
}

impl Bootstrap {
    /// This rank's number.
    #[inline]
    pub fn rank(&self) -> u32 {
        self.0.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> u32 {
        self.0.peers.len() as u32
    }

    /// A random number that names this job, the same on all its ranks. It is no secret.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The few ranks that this one keeps control connections to. A message that each rank passes to
    /// its own reaches all, even if one rank is stopped.
    pub fn neighbours(&self) -> Vec<u32> {
        let present = |rank: &u32| !self.is_lost(*rank);
        let following = (1..self.size()).map(|step| (self.rank() + step) % self.size());
        let mut all = overlay::neighbours(self.rank(), self.size());
        all.extend(
            following.clone().find(present).into_iter().chain(following.rev().find(present)),
        );
        all.retain(present);
        all.sort_unstable();
        all.dedup();
        all
    }

    /// The configuration that this rank joined with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// What is known about `rank`, which must be below [`Bootstrap::size`].
    #[inline]
    pub fn peer(&self, rank: u32) -> &PeerInfo {
        &self.0.peers[rank as usize]
    }

    /// A rank as errors name it: `rank 3 (host node7, process 4242)`.
    pub fn describe(&self, rank: u32) -> String {
        match self.0.peers.get(rank as usize) {
            Some(peer) => card::describe(rank, &peer.host_name, peer.pid),
            None => format!("rank {rank}"),
        }
    }

    /// A handle that does not keep this rank in the job.
    pub fn downgrade(&self) -> WeakBootstrap {
        WeakBootstrap(Arc::downgrade(&self.0))
    }

    /// Fails in a forked child. Makes no system call.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.0.owner.is_current() { Ok(()) } else { Err(Error::Forked) }
    }

    fn plane(&self) -> Result<&Plane> {
        self.check_process().map(|()| &*self.0.plane)
    }

    fn with<T: Default>(&self, act: impl FnOnce(&mut Control) -> T) -> T {
        self.plane().map(|plane| plane.with(act)).unwrap_or_default()
    }

    /// Records a failure, tells every rank and wakes every waiting thread. Only a job's first
    /// failure counts.
    pub fn fail(&self, failure: Failure) {
        self.with(|control| control.fail(failure));
    }

    /// Fails the job with this rank as the reporter. Returns the job's failure, which may be an
    /// earlier one.
    #[cold]
    pub fn blame(&self, cause: Cause, culprit: u32, message: String) -> Box<Failure> {
        let failure = Failure { cause, culprit, reporter: self.rank(), message };
        self.fail(failure.clone());
        Box::new(self.failure().unwrap_or(failure))
    }

    /// The first failure that this rank heard of. It costs one atomic load when there is none.
    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        self.0.peer_status.failure.get().cloned()
    }

    /// Whether there is a [`Bootstrap::failure`]. It costs one atomic load.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.0.peer_status.failure.get().is_some()
    }

    /// Whether `rank` has left, aborted, died or fallen silent. That is an error only for a caller
    /// that has read all that `rank` sent and needs more. [`Bootstrap::fail`] then adds how `rank`
    /// went.
    #[inline]
    pub fn has_left(&self, rank: u32) -> bool {
        self.0.peer_status.has_left(rank)
    }

    /// Whether `rank` has died or left for good, so that notices no longer reach it. This rank
    /// itself also counts as lost once the others have given it up.
    #[inline]
    pub fn is_lost(&self, rank: u32) -> bool {
        self.0.peer_status.is_lost(rank)
    }

    /// Whether `rank` was lost because it stopped answering, so that it may be alive and its
    /// connections may never close.
    #[inline]
    pub fn is_silent(&self, rank: u32) -> bool {
        self.0.peer_status.is_silent(rank)
    }

    /// What has gone wrong in this process since `then` that may keep notices from getting through,
    /// such as a lack of descriptors. It is recorded even after the job's first failure.
    pub fn trouble_since(&self, then: Instant) -> Option<String> {
        self.with(|control| control.trouble.clone()).filter(|it| it.0 >= then).map(|it| it.1)
    }

    /// Whether `rank` has left or aborted of its own accord.
    pub fn said_goodbye(&self, rank: u32) -> bool {
        self.with(|control| control.farewell(rank).is_some())
    }

    /// Takes in the news that has reached this host. In a process that was stopped, any thread may
    /// run before the control thread has read it.
    pub fn catch_up(&self) {
        self.with(Control::catch_up);
    }

    /// Whether `rank` has [moved on](Self::move_on).
    pub fn has_moved_on(&self, rank: u32) -> bool {
        self.with(|control| control.has_moved_on(rank))
    }

    /// Tells every rank that this one now belongs to a job that has taken this failed one's place.
    pub fn move_on(&self) {
        self.with(Control::move_on);
    }

    /// Marks a rank that may be alive as [silent](Self::is_silent) on all ranks, and tells that
    /// rank so.
    pub fn give_up_on(&self, rank: u32, why: &str) {
        if rank != self.rank() && !self.is_lost(rank) {
            self.with(|control| control.lose(control.accuse(Cause::Silent, rank, why)));
        }
    }

    /// Whether bytes from `rank`, which has left, may still reach the worker of `class` over TCP.
    pub fn is_draining(&self, rank: u32, class: TrafficClass) -> bool {
        !self.is_silent(rank) && self.with(|control| control.is_draining(rank, class))
    }

    /// Waits until the peers' kernels have acknowledged what this rank's workers have sent over
    /// TCP, after which this host may vanish. No peer has to make a call. Fails if such data is
    /// lost.
    pub fn settle(&self) -> Result<()> {
        Ok(self.plane()?.settle()?)
    }

    /// Says goodbye, closes the control connections, drops the callbacks and ends the control
    /// thread. It needs no peer's help, and waits at most half a second for earlier notices to get
    /// through.
    pub fn leave(&self) {
        if let Ok(plane) = self.plane() {
            plane.leave();
        }
    }

    /// Fails this rank alone, at once; its peers see it as having left. Notices go on working until
    /// [`Bootstrap::leave`], so that survivors can still agree on a new job.
    pub fn abort(&self) {
        if let Ok(plane) = self.plane() {
            let farewell = plane.compose_farewell();
            plane.with(|control| control.abort(farewell));
        }
    }

    /// Starts to make the TCP data connection to `peer` for `class`, unless either end already has.
    /// If that proves impossible the job fails, unless the peer has left.
    pub fn dial(&self, peer: u32, class: u8) {
        self.with(|control| control.dial(peer, class));
    }

    /// Hands over the data connection to `peer` for `class`, once. The socket is non-blocking, and
    /// no data has been read from it. Its cipher is for jobs that [encrypt](Config::encryption). This
    /// costs one atomic load when there is no connection.
    #[inline]
    pub fn take_connection(&self, peer: u32, class: u8) -> Option<(Descriptor, Cipher)> {
        if !self.0.peer_status.connection_waits(peer, class) {
            return None;
        }
        self.with(|control| control.take_connection(peer, class))
    }

    /// Fails the job if this data connection to `peer` dies while the caller holds the returned
    /// value.
    pub fn watch_connection(
        &self,
        peer: u32,
        class: TrafficClass,
        socket: Descriptor,
    ) -> Arc<Descriptor> {
        let socket = Arc::new(socket);
        self.with(|control| control.watch_data_socket(peer, class, &socket));
        socket
    }
}

impl fmt::Debug for Bootstrap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Bootstrap");
        fields.field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
