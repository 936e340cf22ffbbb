//! What an executor has done so far. Asking takes no lock that a call waits with.

use allfold_plan::{PeerTally, Record, Tally};

use crate::{Executor, collectives};

impl Executor {
    /// Moves the records of timed calls to `records`, and says how many others were lost.
    pub fn take_records(&self, records: &mut Vec<Record>) -> u64 {
        self.journal.take(records)
    }

    /// How many collectives, sends and receives have finished.
    pub fn finished_calls(&self) -> u64 {
        self.finished.total()
    }

    /// The name of the transport that leads to `peer`.
    pub fn link(&self, peer: u32) -> &'static str {
        self.traffic[0].link(peer)
    }

    /// Its totals.
    pub fn tally(&self) -> Tally {
        let started = self.ledger.started();
        let numbers = started.saturating_sub(Tally::RECENT as u64)..started;
        let peers = (0..self.bootstrap.size()).map(|peer| PeerTally {
            peer,
            link: self.link(peer),
            sent: self.traffic.iter().map(|it| it.sent(peer)).sum(),
            waited: self.traffic.iter().map(|it| it.waited(peer)).sum(),
        });
        Tally {
            collectives: self.finished.of(collectives::STREAM),
            recent: numbers.filter_map(|it| Some((self.recorded(it as u32)?, None))).collect(),
            peers: peers.filter(|it| it.sent > 0 || it.waited > 0).collect(),
            active: None,
        }
    }
}
