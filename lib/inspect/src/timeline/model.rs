//! What a timeline holds. Times are nanoseconds from its start.

use serde::Serialize;

use crate::report::Call;

/// A job's calls, ready to be shown.
#[derive(Default)]
pub struct Timeline {
    pub(super) actors: Vec<Actor>,
    pub(super) tracks: Vec<Track>,
    /// Each track's are in order.
    pub(super) bars: Vec<Bar>,
    pub(super) marks: Vec<Mark>,
    /// What is missing or damaged.
    pub notes: Vec<String>,
}

/// A thread of control, which may be a rank of many communicators.
#[derive(Serialize)]
pub(super) struct Actor {
    pub(super) rank: u32,
    pub(super) host: String,
    pub(super) pid: u32,
}

/// A row of calls that do not overlap.
#[derive(Serialize)]
pub(super) struct Track {
    pub(super) actor: usize,
    pub(super) name: String,
}

pub(super) struct Bar {
    pub(super) track: usize,
    pub(super) call: Call,
    pub(super) peer: Option<u32>,
    pub(super) start: i64,
    pub(super) duration: i64,
    /// How long the call took once all its ranks were there, where that is known.
    pub(super) own: i64,
    pub(super) has_ended: bool,
    /// The actor that it waited for, and how long.
    pub(super) awaited: Option<(usize, i64)>,
}

/// A failure.
#[derive(Serialize)]
pub(super) struct Mark {
    pub(super) actor: usize,
    pub(super) time: i64,
    pub(super) text: String,
}

impl Timeline {
    /// How many calls it has, and of how many ranks.
    pub fn counts(&self) -> (usize, usize) {
        (self.bars.len(), self.actors.len())
    }
}
