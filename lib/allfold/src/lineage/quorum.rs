//! Whether some of a communicator's ranks may go on without the rest, who might be doing the same.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use allfold_bootstrap::{Bootstrap, Cause};

use crate::{Error, Result, settings::Values};

pub(crate) struct Quorum {
    is_overruled: AtomicBool,
    /// Whether this rank has shrunk the failed communicator, so that those who have moved on may be
    /// its own fellows.
    has_shrunk: AtomicBool,
}

impl Quorum {
    pub(super) fn new(values: &Values) -> Self {
        Self { is_overruled: (values.quorum == Some(false)).into(), has_shrunk: false.into() }
    }

    pub(crate) fn overrule(&self) {
        self.is_overruled.store(true, Relaxed);
    }

    /// Notes a shrink. Several may share a healthy parent, but a failed one has one successor.
    pub(crate) fn note_shrink(&self, bootstrap: &Bootstrap) {
        if bootstrap.has_failed() {
            self.has_shrunk.store(true, Relaxed);
            bootstrap.move_on();
        }
    }

    /// `members` are ascending.
    pub(crate) fn check(&self, bootstrap: &Bootstrap, members: &[u32]) -> Result<()> {
        bootstrap.catch_up();
        match self.objection(bootstrap, members).filter(|_| !self.is_overruled.load(Relaxed)) {
            None => Ok(()),
            Some(why) => Err(Error::NoQuorum(format!(
                "rank {} must not go on: {why}. End it, or if the job has a coordinator of its own, \
                 overrule the quorum (ALLFOLD_QUORUM=0)",
                bootstrap.rank()
            ))),
        }
    }

    fn objection(&self, bootstrap: &Bootstrap, members: &[u32]) -> Option<String> {
        let (size, mut ranks) = (bootstrap.size() as usize, 0..bootstrap.size());
        let has_shrunk = self.has_shrunk.load(Relaxed);
        if let Some(rank) = ranks.clone().find(|&rank| !has_shrunk && bootstrap.has_moved_on(rank))
        {
            return Some(format!("{} has gone on without it", bootstrap.describe(rank)));
        }
        if bootstrap.is_lost(bootstrap.rank()) {
            return Some("the other ranks take it for lost".into());
        }
        // When a data link dies between two living ranks, each blames the other.
        let cut_off = bootstrap.failure().filter(|failure| failure.cause == Cause::Silent);
        let mut ends = cut_off.into_iter().flat_map(|failure| [failure.culprit, failure.reporter]);
        let cut_off = ends.find(|rank| members.binary_search(rank).is_err());
        // Ranks that only seem dead count against a majority too: one that has gone on refuses
        // connections.
        let silent = ranks.find(|&rank| bootstrap.is_silent(rank)).or(cut_off)?;
        let living = members.iter().filter(|&&member| !bootstrap.is_lost(member)).count();
        (2 * living <= size).then(|| {
            let who = bootstrap.describe(silent);
            format!("{who} was lost to silence and may be alive, and {living} of {size} ranks are no majority")
        })
    }
}
