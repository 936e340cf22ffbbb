//! What ranks tell each other of a new communicator, over the old one's control plane, which
//! outlives failures.

use allfold_bootstrap::{
    MAX_RANKS,
    wire::{List, Text},
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Invitation {
    Open(allfold_bootstrap::UniqueId),
    /// The sender has given up. This takes the place of its id.
    Withdrawn {
        culprit: u32,
        #[serde(with = "Text::<4096>")]
        why: String,
    },
}

/// The exchange of a split whose parent carries no calls any more.
#[derive(Serialize, Deserialize)]
pub(crate) enum Colours {
    /// To rank 0: a colour, or -1 for none, and a key.
    Choice([i64; 2]),
    /// From rank 0: the ranks of the receiver's colour, in their new order.
    Members(#[serde(with = "List::<{ MAX_RANKS as usize }>")] Vec<u32>),
    /// From rank 0, which has given up.
    Withdrawn {
        culprit: u32,
        #[serde(with = "Text::<4096>")]
        why: String,
    },
}
