//! A status as its JSON has it.

use serde::Serialize;

use crate::{
    report::{Call, Counters, Recent, Report, Waiting},
    text,
};

#[derive(Serialize)]
pub(super) struct Communicator {
    pub(super) id: String,
    pub(super) name: Option<String>,
    pub(super) size: u32,
    pub(super) straggler: Option<u32>,
    pub(super) late_seconds: Option<f32>,
    pub(super) ranks: Vec<Rank>,
}

#[derive(Serialize)]
pub(super) struct Rank {
    pub(super) rank: u32,
    pub(super) host: Option<String>,
    pub(super) pid: Option<u32>,
    pub(super) state: State,
    /// The ranks that have yet to make their side of its calls, or else those that these need next.
    pub(super) waits_for: Vec<u32>,
    #[serde(flatten, serialize_with = "shown")]
    pub(super) report: Option<Report>,
    /// Its process and thread.
    #[serde(skip)]
    pub(super) actor: (u64, u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum State {
    Running,
    Waiting,
    Idle,
    Suspended,
    Failed,
    /// It is alive, and does not answer.
    Stopped,
    Gone,
    /// No rank that could tell has answered.
    Unknown,
}

#[derive(Serialize)]
pub(super) struct Finding {
    pub(super) kind: FindingKind,
    /// The ranks at fault.
    pub(super) ranks: Vec<Seat>,
    pub(super) text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum FindingKind {
    Deadlock,
    Hang,
    Stall,
    Stopped,
    Failure,
    Straggler,
}

#[derive(PartialEq, Eq, Serialize)]
pub(super) struct Seat {
    pub(super) communicator: String,
    pub(super) rank: u32,
}

/// The part of a report that is promised to readers of the JSON.
fn shown<S: serde::Serializer>(report: &Option<Report>, serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Shown<'a> {
        gpu: Option<u32>,
        error: Option<&'a str>,
        idle_seconds: f64,
        collectives_per_second: f64,
        sent_bytes_per_second: f64,
        waits: &'a [Waiting],
        counters: &'a Counters,
        recent: &'a [Recent],
    }
    let shown = report.as_ref().map(|it| Shown {
        gpu: it.gpu,
        error: it.error.as_deref(),
        idle_seconds: it.idle_seconds,
        collectives_per_second: it.collectives_per_second,
        sent_bytes_per_second: it.sent_bytes_per_second,
        waits: &it.waits,
        counters: &it.counters,
        recent: &it.recent,
    });
    shown.serialize(serializer)
}

pub(super) fn words(call: &Call) -> String {
    if call.scope.is_collective() {
        format!("call {} ({})", call.number, call.text)
    } else {
        format!("a {}", call.text)
    }
}

impl State {
    pub(super) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Communicator {
    pub(super) fn title(&self) -> String {
        format!("communicator {}", text::title(&self.id, self.name.as_deref()))
    }

    pub(super) fn seat(&self, rank: u32) -> Seat {
        Seat { communicator: self.id.clone(), rank }
    }
}

impl Rank {
    pub(super) fn describe(&self) -> String {
        match (&self.host, self.pid) {
            (Some(host), Some(pid)) => format!("rank {} (host {host}, process {pid})", self.rank),
            _ => format!("rank {}", self.rank),
        }
    }
}
