//! What a backend says of its calls and its traffic. Times are nanoseconds of the monotonic clock.

use std::ops::Range;

use crate::Fingerprint;

/// A call that has ended, and was timed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The call.
    pub call: Fingerprint,
    /// When it began and ended.
    pub time: Range<u64>,
    /// The peer of a send or receive. In a collective, the rank that it waited for most.
    pub peer: Option<u32>,
    /// Whether it is a send, and not a receive.
    pub sends: bool,
    /// How much of its time it waited.
    pub waited: u64,
}

impl Record {
    /// A call that lasts this long is timed even if not all are.
    pub const TIMED_FROM: u64 = 64_000;
}

/// A backend's totals since it was made.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// The collectives that it has finished.
    pub collectives: u64,
    /// The latest that it has started, oldest first, each with its time if that is at hand.
    pub recent: Vec<(Fingerprint, Option<Range<u64>>)>,
    /// Its peers that it has sent to or waited for.
    pub peers: Vec<PeerTally>,
    /// When it last did anything, if it can tell.
    pub active: Option<u64>,
}

impl Tally {
    /// The most collectives in [`recent`](Self::recent).
    pub const RECENT: usize = 16;
}

/// The totals for one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerTally {
    /// Its rank.
    pub peer: u32,
    /// What carries the data, such as "tcp".
    pub link: &'static str,
    /// The bytes of payload that were sent to it.
    pub sent: u64,
    /// How long calls have waited for it.
    pub waited: u64,
}
