//! What a worker asks of every transport.
//!
//! One value serves all the peers that the router has given to that transport. An *endpoint* is the
//! transport's state for one of them, and is named by a number that the router keeps: the peer's
//! rank, except in shared memory. A network endpoint connects when it is first sent on, and costs
//! nothing before.
//!
//! Messages and puts arrive whole, and in one order for each peer. No method blocks, except to
//! learn from the control plane whom to blame for a failure. A connection that ends is a failure
//! only if something is still to be sent on it, because a peer that has finished may leave.

use std::os::fd::RawFd;

use allfold_bootstrap::Result;
use allfold_topology::Distance;

use crate::{
    Envelope, Header, MAX_MESSAGE, Message, Outcome, Region, Slice, handshake::Connection,
    region::Memory, shm::Slot,
};

/// Plans count on a network endpoint to take this many messages, of this many bytes together,
/// whether or not the peer is calling its worker.
pub(crate) const HELD_MESSAGES: usize = 4;
pub(crate) const HELD_BYTES: usize = 2 * MAX_MESSAGE;

/// The parts that a long transfer is cut into on a network. Large ones save system calls.
pub(crate) const NETWORK_PART_BYTES: usize = 512 << 10;

/// A place in what an endpoint has sent, counted as its transport likes.
pub(crate) type Mark = u64;
/// The mark of an operation that is complete already.
pub(crate) const COMPLETE: Mark = 0;
/// The mark that stands for all that an endpoint has sent so far.
pub(crate) const EVERYTHING: Mark = Mark::MAX;

/// A payload that is ready to go to each of its peers.
#[derive(Clone, Copy)]
pub(crate) struct Staged {
    pub(crate) bytes: *const [u8],
    pub(crate) terms: Terms,
    /// Where peers in shared memory find the payload. One copy there serves all of them.
    pub(crate) slot: Slot,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Terms {
    /// The bytes may change once the send has returned.
    Transient,
    /// The bytes stay as they are for as long as the transport needs them.
    Stable,
    /// Like `Transient`, and the peer does not need the message if it has gone.
    Dispensable,
}

/// The oldest unreleased message from a peer, whose payload may still be on its way.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) envelope: Envelope,
    /// Where the payload is, or null if it has yet to be read from the network.
    pub(crate) start: *const u8,
}

impl From<Message<'_>> for Arrival {
    #[inline(always)]
    fn from(message: Message<'_>) -> Self {
        Self { envelope: message.envelope(), start: message.payload.as_ptr() }
    }
}

/// What can still come from a peer, besides the messages that have arrived.
pub(crate) enum Inflow<'a> {
    /// Only what the peer sends from now on.
    Idle,
    /// Also messages that are on their way, even if the peer has left.
    Draining,
    /// Nothing, for this reason.
    Ended(&'a str),
}

/// A descriptor to sleep on. It need only stay open until the transport is dropped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interest {
    pub(crate) descriptor: RawFd,
    pub(crate) writable: bool,
}

impl Interest {
    pub(crate) fn readable(descriptor: RawFd) -> Self {
        Self { descriptor, writable: false }
    }
}

pub(crate) trait Transport {
    /// Lets puts read and write `memory`, and adds to `region` what peers need to know for that.
    fn register(&mut self, memory: &Memory, region: &mut Region) -> Result<()>;

    /// Whether a message of `bytes` could be sent now.
    fn has_room(&mut self, endpoint: u32, bytes: usize) -> Outcome<bool>;

    /// How many of the `left` bytes of a long transfer to send next, or `None` if they had better
    /// wait where they are.
    fn part_bytes(&mut self, endpoint: u32, left: usize) -> Outcome<Option<usize>>;

    /// Takes a whole message, for which `has_room` has just said yes.
    ///
    /// # Safety
    /// The payload is readable for as long as its terms say. Its slot was taken for this message.
    unsafe fn send(&mut self, endpoint: u32, header: &Header, payload: Staged) -> Outcome<Mark>;

    /// Writes `from` to `to`, which is as long, and then shows the peer a message of that `signal`
    /// whose payload is `to`. `None` if there is no room now.
    ///
    /// # Safety
    /// As for [`Worker::put`](crate::Worker::put).
    unsafe fn put(
        &mut self,
        endpoint: u32,
        signal: &Header,
        from: Slice,
        to: Slice,
    ) -> Outcome<Option<Mark>>;

    /// Moves what it can, and says whether all that was sent up to `mark` is complete.
    fn is_complete(&mut self, endpoint: u32, mark: Mark) -> Outcome<bool>;

    /// Moves what it can for all peers, and gives the rank of one that has something incomplete.
    fn progress(&mut self) -> Outcome<Option<u32>>;

    /// Adds the ranks of the peers that may have a message, with at most one system call.
    fn ready_peers(&mut self, peers: &mut Vec<u32>) -> Outcome<()>;

    /// The oldest unreleased message, once all of it is here. Its payload must not move until it is
    /// released, whatever else is called.
    fn peek(&mut self, endpoint: u32) -> Outcome<Option<Message<'_>>>;

    /// Drops the message that `peek` gave.
    fn release(&mut self, endpoint: u32) -> Outcome<()>;

    /// Like `peek`, but may answer before the payload is here.
    #[inline(always)]
    fn probe(&mut self, endpoint: u32) -> Outcome<Option<Arrival>> {
        Ok(self.peek(endpoint)?.map(Arrival::from))
    }

    /// Moves the payload that `probe` has just announced, and releases the message. False if more
    /// of it is still to come. With `streaming`, the stores had better go around the cache.
    ///
    /// # Safety
    /// `destination` is writable for the payload, and is the same until this returns true.
    unsafe fn receive(
        &mut self,
        endpoint: u32,
        arrival: Arrival,
        destination: *mut u8,
        _streaming: bool,
    ) -> Outcome<bool> {
        // SAFETY: the caller's promise, and the default `probe` gives the whole payload.
        unsafe { destination.copy_from(arrival.start, arrival.envelope.bytes) };
        self.release(endpoint).map(|()| true)
    }

    #[inline(always)]
    fn inflow(&self, _endpoint: u32) -> Inflow<'_> {
        Inflow::Idle
    }

    /// Prepares for one sleep. The caller then tries everything again, and asks for `interests`.
    fn arm(&mut self) {}

    /// Adds descriptors of which one becomes ready when something that was refused may succeed.
    /// Shared memory and new connections wake the caller by its doorbell instead.
    ///
    /// False if a refusal may have lapsed since `arm` with no descriptor to show it, as when
    /// `progress` made the room that a send had just lacked. The caller must not sleep then.
    #[must_use]
    fn interests(&self, _interests: &mut Vec<Interest>) -> bool {
        true
    }

    /// The payload bytes that a network transport has copied, not counting the kernel's copies.
    fn copied_bytes(&self) -> u64 {
        0
    }
}

/// A transport through network adapters, whose peers it takes over after a
/// [handshake](crate::handshake).
pub(crate) trait Adapters: Transport + Send {
    /// Takes over a peer whose handshake has proved this connection.
    fn adopt(&mut self, peer: u32, connection: Connection);

    /// How far the rank's GPU is from its adapters, or why they cannot reach a GPU's memory.
    fn gpu_distance(&self) -> Result<Distance, String>;

    /// Has each adapter copy `from` to the next part of `to`, and says how many there were. Both
    /// are this worker's. It waits for the adapters, for some seconds at most.
    fn copy_within(&mut self, from: Slice, to: Slice) -> Result<usize, String>;
}
