//! The board: an anonymous file in each process with communicators, which the `allfold` command
//! opens through `/proc/PID/fd`. The kernel lets only the process's own user do that.
//!
//! The command locks the file and writes a question at its start. The process's watchers look there
//! ten times a second. From [`LINES`] on, the process writes a [`Line`] for each of its ranks, and
//! then those that answer the latest question.

use serde::{Deserialize, Serialize};

use crate::report::Survey;

/// The file's name. Another layout gets another.
pub const NAME: &str = "allfold-status-1";
/// Where the lines start.
pub const LINES: u64 = 16 << 10;

/// One rank of one communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Seat {
    /// The communicator's id.
    pub communicator: u64,
    /// The rank.
    pub rank: u32,
}

/// Asks some of a process's ranks to survey their communicators.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Question {
    /// Tells it from all other questions.
    pub serial: u64,
    /// At most [`Question::MOST_SEATS`].
    pub seats: Vec<Seat>,
}

impl Question {
    /// As many as fit before [`LINES`].
    pub const MOST_SEATS: usize = 256;

    /// What is written at the board's start. Its first eight bytes change with every question.
    pub fn encode(&self) -> Vec<u8> {
        [&self.serial.to_le_bytes()[..], &line(self)].concat()
    }

    /// `None` for one that is still being written.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (serial, rest) = bytes.split_first_chunk()?;
        let question: Self =
            serde_json::from_slice(rest.split(|&byte| byte == b'\n').next()?).ok()?;
        (question.serial == u64::from_le_bytes(*serial)).then_some(question)
    }
}

/// What a process writes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Line {
    /// One of its ranks, with the size of the communicator.
    Member(Seat, u32),
    /// It has begun to survey this communicator for the question with this serial.
    Taken(u64, u64),
    /// The answer to the question with this serial, and what the ranks' processes told of their other
    /// communicators.
    Answer(u64, Survey, Vec<Survey>),
}

impl Line {
    /// With its newline.
    pub fn encode(&self) -> Vec<u8> {
        line(self)
    }

    /// The whole lines among `bytes`.
    pub fn decode_all(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok())
    }
}

pub(crate) fn line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("its keys are strings");
    line.push(b'\n');
    line
}
