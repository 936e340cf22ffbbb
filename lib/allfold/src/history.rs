//! This rank's recent calls, on every backend, and their comparison with a peer's.

use allfold_bootstrap::{Bootstrap, Cause, Failure, MAX_FAREWELL};
use allfold_plan::{Fingerprint, Memory};

use crate::backend::{Backend, Backends};

/// How many calls on each kind of memory a rank tells the others of when it leaves.
const FAREWELL_CALLS: u32 = 16;
// A fingerprint is encoded in at most 20 bytes.
const _: () = assert!(Memory::ALL.len() * FAREWELL_CALLS as usize * 20 < MAX_FAREWELL);

pub(crate) fn words(call: Fingerprint) -> String {
    if call.is_one_sided() {
        format!("a {call}")
    } else {
        format!("call {} ({call})", call.number())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct History<'a> {
    pub(crate) bootstrap: &'a Bootstrap,
    pub(crate) backends: &'a Backends,
}

impl History<'_> {
    /// The latest collective that was started on each kind of memory.
    pub(crate) fn last(self) -> [Option<Fingerprint>; 2] {
        Memory::ALL.map(|memory| self.backends.of(memory)?.last())
    }

    /// Our call with the number of `theirs`, if we have made it and it is another.
    fn differing(self, theirs: Fingerprint) -> Option<Fingerprint> {
        let ours = self.backends.of(theirs.memory())?.recorded(theirs.number());
        ours.filter(|&ours| ours != theirs && theirs.is_collective())
    }

    /// Fails the job if the call in which `peer` waits for this rank can never succeed.
    pub(crate) fn compare(self, peer: u32, theirs: Fingerprint) {
        let bootstrap = self.bootstrap;
        if let Some(ours) = self.differing(theirs) {
            bootstrap.fail(self.disagreement(peer, ours, theirs));
        } else if theirs.needs_every_rank() && self.is_ahead(theirs) {
            // The peer waits for us, and would only learn when we came that the call cannot
            // succeed.
            if let Some(gone) = (0..bootstrap.size()).find(|&rank| bootstrap.has_left(rank)) {
                self.blame_departure(gone, peer, theirs);
            }
        }
    }

    /// Whether this is a call on host memory that this rank has yet to start.
    fn is_ahead(self, call: Fingerprint) -> bool {
        let next = self.backends.host.last().map_or(0, |last| last.number().wrapping_add(1));
        call.memory() == Memory::Host && call.number().wrapping_sub(next) as i32 >= 0
    }

    /// Fails the job because `waiter` needs a rank that is `gone`.
    pub(crate) fn blame_departure(self, gone: u32, waiter: u32, call: Fingerprint) {
        let (who, call) = (self.bootstrap.describe(gone), words(call));
        let message = format!("{who} left while rank {waiter} needed it for {call}");
        self.bootstrap.blame(Cause::Left, gone, message);
    }

    /// Fails the job if a backend has met a message from another call.
    pub(crate) fn check_mismatches(self) {
        let mismatch = self.backends.all().find_map(Backend::mismatch);
        if let Some(it) = mismatch.filter(|_| !self.bootstrap.has_failed()) {
            self.bootstrap.fail(self.disagreement(it.peer, it.ours, it.theirs));
        }
    }

    /// What this rank says when it leaves: its last calls, the latest first.
    pub(crate) fn farewell(self) -> Vec<Fingerprint> {
        let calls = self.backends.all().flat_map(|backend| {
            let back_from = |last: Fingerprint| {
                (0..FAREWELL_CALLS).map(move |back| last.number().wrapping_sub(back))
            };
            backend.last().into_iter().flat_map(back_from).filter_map(|it| backend.recorded(it))
        });
        calls.collect()
    }

    /// The earliest of its last calls in which a rank that has left differs from this one.
    pub(crate) fn disagreement_at_farewell(self, peer: u32) -> Option<Failure> {
        let mut calls = self.bootstrap.farewell::<Vec<Fingerprint>>(peer)?.into_iter().rev();
        calls.find_map(|theirs| Some(self.disagreement(peer, self.differing(theirs)?, theirs)))
    }

    fn disagreement(self, peer: u32, ours: Fingerprint, theirs: Fingerprint) -> Failure {
        let (rank, number) = (self.bootstrap.rank(), ours.number());
        let (us, them) = (self.bootstrap.describe(rank), self.bootstrap.describe(peer));
        let theirs = if theirs.number() == number { theirs.to_string() } else { words(theirs) };
        let message = format!(
            "ranks disagree on call {number}: {us} called {ours}, but {them} called {theirs}"
        );
        Failure { cause: Cause::Disagreement, culprit: peer, reporter: rank, message }
    }
}
