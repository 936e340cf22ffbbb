//! A new communicator from some of an old one's ranks, for split and shrink.
//!
//! The first member invites the others to a new id. No rank outside the subset takes part.
//!
//! When one member is lost, the others give up one by one, and each may see that before the loss.
//! So only the parent is believed on who is at fault, and a member that fails by itself tells the
//! parent.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use allfold_bootstrap::Cause;

use super::{
    attempt::{Attempt, POLL},
    set_up,
};
use crate::{
    Communicator, Error, Result, UniqueId,
    lineage::{Invitation, Parent},
    recipe::{Recipe, net_config},
};

/// How long the news of a loss may take to reach every rank of a busy machine.
const NEWS_TIME: Duration = Duration::from_secs(5);
/// How much later than a split's own timeout that of a call on the parent may be known.
const ROLL_CALL_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// It needs a healthy parent.
    Split,
    /// Every rank of the parent has taken part, so it needs no quorum.
    SplitAfterAbort,
    /// It needs a quorum.
    Shrink,
}

pub(crate) struct Subset {
    parent: Arc<Parent>,
    /// The old ranks in their new order. This rank is one.
    members: Vec<u32>,
    /// Tells this subset's id from others that its first member sends.
    ticket: u64,
    purpose: Purpose,
    began: Instant,
}

impl Subset {
    pub(crate) fn new(
        parent: Arc<Parent>,
        members: Vec<u32>,
        ticket: u64,
        purpose: Purpose,
    ) -> Self {
        Self { parent, members, ticket, purpose, began: Instant::now() }
    }

    pub(crate) fn without(parent: Arc<Parent>, excluded: &[usize]) -> Result<Self> {
        let (rank, size) = (parent.state.rank() as usize, parent.state.size() as usize);
        let mut stays = vec![true; size];
        for &gone in excluded {
            *stays.get_mut(gone).filter(|_| gone != rank).ok_or_else(|| {
                Error::InvalidArgument(format!(
                    "shrink: rank {rank} of {size} cannot exclude rank {gone}"
                ))
            })? = false;
        }
        let members: Vec<_> =
            (0..parent.state.size()).filter(|&rank| stays[rank as usize]).collect();
        // Ranks have not all seen the same shrinks, so the members name it, and not a count.
        let mix = |hash: u64, &rank| (hash ^ u64::from(rank)).wrapping_mul(0x100_0000_01B3);
        let ticket = members.iter().fold(0xCBF2_9CE4_8422_2325, mix) | 1 << 63;
        Ok(Self::new(parent, members, ticket, Purpose::Shrink))
    }

    pub(crate) fn join(&self, caller: &Attempt, recipe: &Recipe) -> Result<Communicator> {
        let attempt = Attempt::default();
        let made =
            attempt.supervise(caller, || self.check_members(), || self.make(&attempt, recipe));
        let child = made.map_err(|error| {
            let first = |()| self.first_cause(attempt.check().err().unwrap_or(error), caller);
            caller.check().map_or_else(|reason| reason, first)
        })?;
        if self.purpose == Purpose::Shrink {
            self.parent.quorum.note_shrink(self.parent.state.bootstrap());
        }
        Ok(child)
    }

    fn check_members(&self) -> Result<()> {
        let bootstrap = self.parent.state.bootstrap();
        // Read first: a rank that has gone on says so before it leaves.
        let presence = self.parent.check_present(self.members.iter().copied());
        match self.purpose {
            Purpose::Split => self.parent.state.status()?,
            Purpose::SplitAfterAbort => {}
            Purpose::Shrink => self.parent.quorum.check(bootstrap, &self.members)?,
        }
        bootstrap.trouble_since(self.began).map_or(presence, |trouble| Err(Error::System(trouble)))
    }

    fn make(&self, attempt: &Attempt, recipe: &Recipe) -> Result<Communicator> {
        let rank = self.members.iter().position(|&member| member == self.parent.state.rank());
        let rank = rank.expect("a subset holds the rank that makes it") as u32;
        let join = |id: &UniqueId| {
            let bootstrap = attempt.join(id, rank, self.members.len() as u32, recipe);
            let made = bootstrap.and_then(|bootstrap| set_up::finish(bootstrap, recipe.clone()));
            made.map_err(|error| self.renumber(error))
        };
        if rank == 0 { self.invite(recipe, join) } else { self.accept(attempt, recipe, join) }
    }

    fn invite(
        &self,
        recipe: &Recipe,
        join: impl Fn(&UniqueId) -> Result<Communicator>,
    ) -> Result<Communicator> {
        let (bootstrap, guests) = (self.parent.state.bootstrap(), &self.members[1..]);
        let send = |letter| self.parent.invitations.send(bootstrap, guests, self.ticket, &letter);
        let id = UniqueId::listen(&recipe.values)?;
        send(Invitation::Open(id.0.clone())).and_then(|()| join(&id)).inspect_err(|error| {
            id.0.withdraw();
            let _ =
                send(Invitation::Withdrawn { culprit: bootstrap.rank(), why: error.to_string() });
        })
    }

    fn accept(
        &self,
        attempt: &Attempt,
        recipe: &Recipe,
        join: impl Fn(&UniqueId) -> Result<Communicator>,
    ) -> Result<Communicator> {
        let (first, mut since) = (self.members[0], Instant::now());
        let who = self.parent.state.bootstrap().describe(first);
        let limit = net_config(&recipe.values).join_timeout;
        let mut give_up = limit.map(|limit| {
            let message =
                format!("{who} has not begun a new communicator of the same ranks in {limit:?}");
            (limit, Error::Timeout { rank: Some(first as usize), message })
        });
        loop {
            let id = self.parent.invitations.read(self.ticket, POLL, |all| {
                match all.remove(&first)? {
                    Invitation::Open(id) => Some(UniqueId(id)),
                    Invitation::Withdrawn { .. } => None,
                }
            });
            match id.map(|id| join(&id)) {
                // The first member may have withdrawn that id, for a reason that we have yet to
                // hear.
                Some(Err(error)) if attempt.found_no_root() => {
                    let message = format!(
                        "{who} cannot be reached from rank {}: {error}",
                        self.parent.state.rank()
                    );
                    let error = Error::Remote { rank: first as usize, message };
                    (since, give_up) = (Instant::now(), Some((NEWS_TIME, error)));
                }
                Some(outcome) => return outcome,
                None => {}
            }
            attempt.check()?;
            if let Some((_, error)) = give_up.take_if(|(limit, _)| since.elapsed() >= *limit) {
                // The others would wait for this rank.
                if let Error::Remote { message, .. } = &error {
                    self.parent.state.bootstrap().blame(Cause::Silent, first, message.clone());
                }
                return Err(error);
            }
        }
    }

    /// An error of the new communicator, with its ranks numbered as the parent's.
    fn renumber(&self, error: Error) -> Error {
        let old = |rank: usize| self.members.get(rank).map_or(rank, |&old| old as usize);
        let reword = |message: String| {
            let parts = message.split("rank ").enumerate().map(|(index, part)| {
                let rest = part.trim_start_matches(|digit: char| digit.is_ascii_digit());
                let rank = part[..part.len() - rest.len()].parse().ok().filter(|_| index > 0);
                rank.map_or(part.to_owned(), |rank| format!("{}{rest}", old(rank)))
            });
            parts.collect::<Vec<_>>().join("rank ")
        };
        match error {
            Error::Remote { rank, message } if old(rank) == self.parent.state.rank() as usize => {
                Error::System(reword(message))
            }
            Error::Remote { rank, message } => {
                Error::Remote { rank: old(rank), message: reword(message) }
            }
            Error::Disagreement { rank, message } => {
                Error::Disagreement { rank: old(rank), message: reword(message) }
            }
            Error::Timeout { rank: Some(rank), .. } => {
                let who = self.parent.state.bootstrap().describe(old(rank) as u32);
                let message =
                    format!("{who} has not joined a new communicator of the same ranks in time");
                Error::Timeout { rank: Some(old(rank)), message }
            }
            Error::System(message) => Error::System(reword(message)),
            other => other,
        }
    }

    fn first_cause(&self, error: Error, caller: &Attempt) -> Error {
        let (parent, start) = (&self.parent, Instant::now());
        let await_cause = |patience| loop {
            let cause = caller.check().and_then(|()| self.check_members()).err();
            if cause.is_some() || start.elapsed() > patience {
                return cause;
            }
            thread::sleep(POLL / 10);
        };
        match error {
            Error::Remote { rank, .. } => match await_cause(NEWS_TIME) {
                // The new communicator's words say more, where it blames the same rank.
                Some(cause) => {
                    if cause.rank() == Some(rank) {
                        error
                    } else {
                        cause
                    }
                }
                None => {
                    // So that the survivors of a failed job cannot each exclude another.
                    if parent.state.bootstrap().has_failed() {
                        parent
                            .state
                            .bootstrap()
                            .give_up_on(rank as u32, "did not join the survivors");
                    }
                    error
                }
            },
            // The late rank may still be waiting for another's colour.
            Error::Timeout { .. } if self.purpose == Purpose::Split => {
                await_cause(ROLL_CALL_TIME).unwrap_or(error)
            }
            Error::System(_) | Error::Cuda(_) | Error::Internal(_) => {
                self.drop_out(&error);
                error
            }
            _ => error,
        }
    }

    /// Tells the other members that this one has failed by itself. A shrink goes on in a parent
    /// that has failed, so there only leaving ends their wait.
    pub(crate) fn drop_out(&self, error: &Error) {
        self.parent.state.fail_here(error.clone());
        if self.purpose != Purpose::Split {
            self.parent.state.bootstrap().leave();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use allfold_bootstrap::MAX_GATHERED;

    use super::*;

    #[test]
    fn a_member_that_fails_before_it_looks_for_the_others_is_named_to_them() {
        let builder = Communicator::builder().timeout(Some(Duration::from_secs(20)));
        let world = builder.local(3).unwrap();
        let parent = &world[2].as_parent;
        let subset = Subset::without(Arc::clone(parent), &[0]).unwrap();
        parent.state.bootstrap().all_gather(&vec![0u8; MAX_GATHERED + 1]).unwrap_err();
        let own = subset.join(&Attempt::default(), &parent.recipe);
        assert!(matches!(own, Err(Error::System(_))));
        let error = world[1].shrink(&[0]).unwrap_err();
        assert!(matches!(error, Error::Remote { rank: 2, .. }), "{error}");
    }

    #[test]
    fn a_rank_whose_control_thread_lags_does_not_go_on_beside_the_others() {
        let builder = Communicator::builder().timeout(Some(Duration::from_secs(20)));
        let world = builder.local(3).unwrap();
        let (laggard, gate) = (world[2].as_parent.state.bootstrap(), Arc::new(Barrier::new(2)));
        let theirs = Arc::clone(&gate);
        laggard.on_failure(Box::new(move |_| _ = [theirs.wait(), theirs.wait()]));
        world[0].as_parent.state.bootstrap().blame(Cause::Local, 0, "it failed".into());
        gate.wait();
        thread::scope(|scope| {
            for survivor in &world[..2] {
                scope.spawn(|| survivor.shrink(&[2]).unwrap());
            }
        });
        let alone = world[2].shrink(&[0, 1]);
        gate.wait();
        assert!(matches!(alone, Err(Error::NoQuorum(_))), "{alone:?}");
    }
}
