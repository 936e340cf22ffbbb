//! The format of a trace: a file of JSON lines for each rank of each communicator.
//!
//! Times are nanoseconds of the writer's monotonic clock. Readers pass over fields and kinds of line
//! that they do not know, so those can be added without a new version.

use serde::{Deserialize, Serialize};

use crate::report::Call;

/// What [`Header::format`] says.
pub const FORMAT: &str = "allfold-trace";
/// What [`Header::version`] says.
pub const VERSION: u32 = 1;
/// How the files' names end.
pub const EXTENSION: &str = "jsonl";

/// A trace's first line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Header {
    /// [`FORMAT`].
    pub format: String,
    /// [`VERSION`].
    pub version: u32,
    /// The communicator's id, in hexadecimal.
    pub communicator: String,
    /// What the program calls it.
    pub name: Option<String>,
    /// The writer's rank.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
    /// The name of the writer's host.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// Tells its process from all others.
    pub process: String,
    /// As [`Report::thread`](crate::report::Report::thread).
    pub thread: u32,
    /// What to add to a time to get nanoseconds since 1970, by the host's own clock.
    pub epoch: i64,
}

/// A call and its time.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Span {
    /// The call.
    pub call: Call,
    /// When it began.
    pub start: u64,
    /// When it ended, or was last seen waiting.
    pub end: u64,
    /// The peer of a send or receive. In a collective, the rank that it waited for most.
    pub peer: Option<u32>,
    /// How much of its time it waited.
    pub waited: u64,
}

/// The lines of a trace.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Line {
    /// The first.
    Header(Header),
    /// A call that has ended.
    Call(Span),
    /// A call that had not ended when this was written. A later line may say more of it.
    Waiting(Span),
    /// So many calls came faster than they could be written.
    Lost(u64),
    /// The communicator's error, and its time.
    Failure(u64, String),
    /// The rank left or aborted at this time.
    End(u64),
}

impl Line {
    /// With its newline.
    pub fn encode(&self) -> Vec<u8> {
        crate::board::line(self)
    }
}
