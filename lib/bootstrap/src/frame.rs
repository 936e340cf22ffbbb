//! The messages of the rendezvous and the control plane, with their limits.
//!
//! Any change to these messages, to a notice, or to what a transport sends raises
//! [`WIRE_VERSION`](crate::connection::WIRE_VERSION).

use serde::{Deserialize, Serialize, Serializer};

use crate::{
    Cause, Failure, Topic,
    card::{Card, Identity},
    wire::{self, Bytes, List, Text},
};

/// The most ranks in a job.
pub const MAX_RANKS: u32 = 1 << 16;
/// The most bytes in an encoded notice.
pub const MAX_NOTICE: usize = 64 << 10;
/// The most bytes in one rank's encoded part of an [all-gather](crate::Bootstrap::all_gather).
pub const MAX_GATHERED: usize = 4 << 10;
/// The most bytes in an encoded farewell.
pub const MAX_FAREWELL: usize = 1 << 10;

/// One is kept for encryption.
pub(crate) const MAX_SETTINGS: usize = 32;
pub(crate) const MAX_SETTING: usize = 512;
pub(crate) const MAX_FAILURE_TEXT: usize = 8 << 10;
/// Shorter than a failure's text, since one frame may report the loss of every rank.
const MAX_LOSS_TEXT: usize = 2 << 10;
const MAX_NEIGHBOURS: usize = 32;

/// The longest frame that a job of `size` ranks has any use for.
pub(crate) fn longest_frame(size: u32) -> usize {
    MAX_NOTICE + 64 + size as usize * (MAX_GATHERED + 4)
}

/// What is known of a rank that has left or been lost. Facts are only ever added.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Departure {
    pub(crate) rank: u32,
    /// Whether messages no longer reach the rank.
    pub(crate) lost: bool,
    /// How another rank lost it, if one did.
    #[serde(serialize_with = "serialize_loss")]
    pub(crate) loss: Option<Failure>,
    /// Its last message, if it said goodbye.
    pub(crate) farewell: Option<Farewell>,
    /// Whether the rank belongs to a job that has taken this job's place.
    pub(crate) moved_on: bool,
}

impl Departure {
    /// Whether the rank stopped answering, and so may still be alive.
    pub(crate) fn is_silent(&self) -> bool {
        self.loss.as_ref().is_some_and(|loss| matches!(loss.cause, Cause::Silent | Cause::Timeout))
    }
}

fn serialize_loss<S: Serializer>(loss: &Option<Failure>, serializer: S) -> Result<S::Ok, S::Error> {
    let shorten = |loss: &Failure| Failure {
        message: wire::shortened(&loss.message, MAX_LOSS_TEXT).to_owned(),
        ..*loss
    };
    loss.as_ref().map(shorten).serialize(serializer)
}

/// The encoded last message of a rank that leaves. It is empty if the rank had none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Farewell(#[serde(with = "Bytes::<MAX_FAREWELL>")] pub(crate) Vec<u8>);

/// One rank's encoded part of an all-gather.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Part(#[serde(with = "Bytes::<MAX_GATHERED>")] pub(crate) Vec<u8>);

/// A setting that must have the same value on all ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Setting {
    #[serde(with = "Text::<MAX_SETTING>")]
    pub(crate) name: String,
    #[serde(with = "Text::<MAX_SETTING>")]
    pub(crate) value: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Frame {
    /// From a rank to the root: the rank asks to join.
    Join {
        size: u32,
        card: Card,
        #[serde(with = "List::<MAX_SETTINGS>")]
        agree: Vec<Setting>,
    },
    /// From the root to a rank: the process to blame if the root vanishes.
    Welcome { identity: Identity, rank: Option<u32> },
    /// The sender has waited past its timeout. The root answers with the ranks that are missing.
    Overdue { seconds: u32 },
    /// From the root to a rank: all ranks have joined.
    Start {
        session: [u8; 16],
        #[serde(with = "List::<MAX_NEIGHBOURS>")]
        neighbours: Vec<(u32, Card)>,
    },
    /// From a rank to the root: the rank's neighbours watch it now, so the root need not.
    Joined,
    /// From the root to a rank: this job takes no more ranks.
    TooLate,
    /// The job has failed.
    Failure(Failure),
    /// News of departures. It is also the greeting on a new connection, and may then be empty.
    Departures(#[serde(with = "List::<{ MAX_RANKS as usize }>")] Vec<Departure>),
    /// An encoded message for the handler of a topic.
    Notice {
        topic: Topic,
        #[serde(with = "Bytes::<MAX_NOTICE>")]
        bytes: Vec<u8>,
    },
    /// One step of a set-up collective, for the thread that is in that collective.
    Step(#[serde(with = "List::<{ MAX_RANKS as usize }>")] Vec<Part>),
}

impl Frame {
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        wire::decode(bytes).filter(|frame| match frame {
            Self::Join { size, .. } => (1..=MAX_RANKS).contains(size),
            _ => true,
        })
    }
}
