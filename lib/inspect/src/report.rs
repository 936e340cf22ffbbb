//! What one rank says of itself when it is asked.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Where a call's buffers are. The calls on each kind are numbered apart.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    /// Host memory.
    #[default]
    Host,
    /// A GPU's.
    Gpu,
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Host { "host" } else { "gpu" })
    }
}

/// Whom a call depends on.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    /// A collective that no rank can finish before all have started it.
    #[default]
    EveryRank,
    /// Another collective, such as a broadcast.
    SomeRanks,
    /// A send.
    Send,
    /// A receive.
    Receive,
    /// A put, or a wait for signals.
    OneSided,
}

impl Scope {
    pub(crate) fn is_collective(self) -> bool {
        matches!(self, Self::EveryRank | Self::SomeRanks)
    }
}

/// One call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// Its number among the collectives, or among the sends from one rank to another. It wraps.
    pub number: u32,
    /// Where its buffers are.
    pub memory: Memory,
    /// Whom it depends on.
    pub scope: Scope,
    /// Such as "all-reduce".
    pub kind: String,
    /// The size of its largest buffer. 0 for an uneven call.
    pub bytes: u64,
    /// Its arguments in words.
    pub text: String,
}

/// A call that cannot go on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Waiting {
    /// The call.
    pub call: Call,
    /// The rank whose message or room it needs next.
    pub peer: u32,
    /// How long ago it last moved.
    pub seconds: f64,
}

/// One of a rank's latest collectives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recent {
    /// The call.
    pub call: Call,
    /// How long it took, if it has ended and was timed.
    pub seconds: Option<f64>,
    /// How long ago that was.
    pub seconds_ago: Option<f64>,
}

/// A rank's totals since it joined.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// The collectives that it has finished.
    pub collectives: u64,
    /// The bytes of payload that it has sent.
    pub sent_bytes: u64,
    /// How long its calls have waited for peers.
    pub waited_seconds: f64,
    /// The last two for each peer that it has sent to or waited for.
    pub peers: Vec<PeerCounters>,
}

/// The totals for one peer and kind of memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerCounters {
    /// The peer's rank.
    pub peer: u32,
    /// Whose calls these are.
    pub memory: Memory,
    /// `shm`, `tcp`, `rdma`, or `p2p` for a GPU that writes to another's memory.
    pub link: String,
    /// The bytes of payload that were sent to the peer.
    pub sent_bytes: u64,
    /// How long calls have waited for the peer.
    pub waited_seconds: f64,
}

/// A collective of [`Scope::EveryRank`] that took at least [`Slow::FROM_SECONDS`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Slow {
    /// Its number.
    pub number: u32,
    /// How long it took.
    pub seconds: f32,
    /// How long ago it ended.
    pub seconds_ago: f32,
}

impl Slow {
    /// Shorter calls count as taking no time.
    pub const FROM_SECONDS: f32 = 1e-3;
    /// How long a rank remembers one.
    pub const KEPT_SECONDS: f32 = 300.0;
}

/// How far a rank's collectives on one kind of memory have come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    /// The kind.
    pub memory: Memory,
    /// The number of the first that it has not started.
    pub started: u32,
    /// The number of the first that it has not finished.
    pub finished: u32,
    /// The number from which on `slow` is complete.
    pub known_from: u32,
    /// No earlier call that `slow` lacks took longer than this.
    pub longest_forgotten: f32,
    /// Those of the last [`Slow::KEPT_SECONDS`].
    pub slow: Vec<Slow>,
}

/// One rank's answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Its rank.
    pub rank: u32,
    /// Tells it from the other ranks of its process, in all communicators of one descent.
    pub thread: u32,
    /// The ordinal of its GPU.
    pub gpu: Option<u32>,
    /// What its program calls the communicator.
    pub name: Option<String>,
    /// The error that ended it.
    pub error: Option<String>,
    /// Whether it is suspended.
    pub is_suspended: bool,
    /// How long ago it last moved data or finished a call.
    pub idle_seconds: f64,
    /// Over the last ten seconds or more.
    pub collectives_per_second: f64,
    /// Likewise.
    pub sent_bytes_per_second: f64,
    /// Its totals.
    pub counters: Counters,
    /// The oldest first.
    pub waits: Vec<Waiting>,
    /// For each kind of memory, oldest first.
    pub recent: Vec<Recent>,
    /// For each kind of memory.
    pub progress: Vec<Progress>,
}

/// What every rank knows of another.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Place {
    /// The name of its host.
    pub host: String,
    /// Its process id there.
    pub pid: u32,
    /// Tells its process from all others.
    pub process: u64,
    /// Whether it has died or left for good.
    pub is_gone: bool,
}

/// All that one rank could learn of its communicator.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// The communicator's id.
    pub communicator: u64,
    /// By rank.
    pub places: Vec<Place>,
    /// Of the ranks that answered.
    pub reports: Vec<Report>,
}

impl Survey {
    /// One that knows only the number of ranks.
    pub fn blank(communicator: u64, size: u32) -> Self {
        Self { communicator, places: vec![Place::default(); size as usize], reports: Vec::new() }
    }

    /// Adds what another survey of the communicator knows.
    pub fn absorb(&mut self, other: Self) {
        self.communicator = other.communicator;
        self.places.resize(self.places.len().max(other.places.len()), Place::default());
        let known = self.places.iter_mut().zip(other.places).filter(|(_, theirs)| theirs.pid != 0);
        known.for_each(|(ours, theirs)| *ours = theirs);
        self.reports.extend(other.reports);
        self.reports.sort_by_key(|report| report.rank);
        self.reports.dedup_by_key(|report| report.rank);
    }
}
