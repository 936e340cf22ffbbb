//! What the ranks' watchers say to each other.

use allfold_bootstrap::{Topic, wire::Text};
use allfold_plan::{Fingerprint, Wait};
use serde::{Deserialize, Serialize};

use crate::state::State;

/// A report becomes the text of a failure, which has this limit too.
const MAX_REPORT: usize = 8 << 10;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Notice {
    /// The sender is waiting for the receiver in this call.
    Compare(Fingerprint),
    /// The sender wants to know where every rank is.
    CallRoll,
    /// The answer to that.
    Present(Presence),
    /// What the sender made of all the answers.
    Report(Report),
}

/// One rank's answer to a roll call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Presence {
    /// Its latest collective on the host, and on the GPU.
    pub(super) last: [Option<Fingerprint>; 2],
    pub(super) wait: Option<Wait>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) culprit: u32,
    #[serde(with = "Text::<MAX_REPORT>")]
    pub(super) text: String,
}

/// A notice that cannot be sent is for a rank that is gone, which the bootstrap itself reports.
pub(super) fn send(state: &State, peer: u32, notice: &Notice) {
    let _ = state.bootstrap().notify(peer, Topic::Watch, notice);
}

impl Notice {
    pub(super) fn names_only_ranks_below(&self, size: u32) -> bool {
        match self {
            Self::Compare(_) | Self::CallRoll => true,
            Self::Present(presence) => presence.wait.is_none_or(|wait| wait.peer < size),
            Self::Report(report) => report.culprit < size,
        }
    }
}

#[cfg(test)]
mod tests {
    use allfold_bootstrap::wire::{decode, encode};
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn notices_survive_the_wire() {
        let call = Fingerprint([8, 3]);
        for notice in [
            Notice::Compare(call),
            Notice::CallRoll,
            Notice::Present(Presence { last: [None, Some(call)], wait: None }),
            Notice::Present(Presence {
                last: [Some(call), None],
                wait: Some(Wait { call, peer: 3, sends: true }),
            }),
            Notice::Report(Report { culprit: 2, text: "rank 2 does not answer".into() }),
        ] {
            assert!(notice.names_only_ranks_below(4));
            assert_eq!(decode(&encode(&notice)), Some(notice));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn junk_names_no_rank_out_of_range(
            tag in 0..5u8,
            rest in vec(prop_oneof![4 => 0..2u8, 1 => any::<u8>()], 0..9),
        ) {
            let notice = decode::<Notice>(&[&[tag], &rest[..]].concat());
            let named = match notice.filter(|notice| notice.names_only_ranks_below(4)) {
                Some(Notice::Present(presence)) => presence.wait.map(|wait| wait.peer),
                Some(Notice::Report(report)) => Some(report.culprit),
                _ => None,
            };
            prop_assert!(named < Some(4));
        }
    }
}
