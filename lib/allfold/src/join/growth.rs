//! A new communicator of all of an old one's ranks and some new ones.
//!
//! The new ranks join as any do. The rank that made the id passes it to the old ones, under the
//! grow's number. Whoever gives up says so under that number too, so that every rank's grow with
//! that number ends, however late it begins.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    attempt::{Attempt, POLL},
    set_up,
};
use crate::{
    Communicator, Error, Result, UniqueId,
    lineage::{Invitation, Parent},
    ranks::check_size,
    recipe::{Recipe, net_config},
};

/// How long a rank that has failed waits to hear of an earlier cause.
const NEWS_TIME: Duration = Duration::from_millis(500);

pub(crate) struct Growth {
    parent: Arc<Parent>,
    size: u32,
    id: Option<UniqueId>,
    ticket: u64,
    /// Whether this rank speaks to all the others. Rank 0 does, in case none of them made the id.
    leads: bool,
}

impl Growth {
    pub(crate) fn new(parent: Arc<Parent>, size: usize, id: Option<&UniqueId>) -> Result<Self> {
        let (rank, old) = (parent.state.rank(), parent.state.size() as usize);
        check_size(0, size)?;
        if size <= old {
            return Err(Error::InvalidArgument(format!("grow: {old} ranks cannot grow to {size}")));
        }
        if old == 1 && id.is_none() {
            return Err(Error::InvalidArgument("grow: the only rank must give the id".into()));
        }
        let (number, is_maker) = parent.grows.begin(id)?;
        let (ticket, leads) = (number | 1 << 61, is_maker || rank == 0);
        Ok(Self { parent, size: size as u32, id: id.cloned(), ticket, leads })
    }

    pub(crate) fn join(&self, caller: &Attempt, recipe: &Recipe) -> Result<Communicator> {
        let attempt = Attempt::default();
        let made = attempt.supervise(
            caller,
            || self.check(),
            || {
                let id = self.id(&attempt, recipe)?;
                self.parent.grows.spend(&id);
                let bootstrap = attempt.join(&id, self.parent.state.rank(), self.size, recipe)?;
                set_up::finish(bootstrap, recipe.clone())
                    .inspect(|grown| grown.as_parent.grows.spend(&id))
            },
        );
        let made = made.map_err(|error| self.first_cause(error, caller, attempt.found_no_root()));
        self.parent.invitations.discard(self.ticket);
        made.inspect_err(|error| self.withdraw(error))
    }

    fn id(&self, attempt: &Attempt, recipe: &Recipe) -> Result<UniqueId> {
        if let Some(id) = &self.id {
            if self.leads {
                self.tell(&Invitation::Open(id.0.clone()))?;
            }
            return Ok(id.clone());
        }
        let (start, limit) = (Instant::now(), net_config(&recipe.values).join_timeout);
        loop {
            let id = self.parent.invitations.read(self.ticket, POLL, |all| {
                all.values().find_map(|it| {
                    if let Invitation::Open(id) = it { Some(id.clone()) } else { None }
                })
            });
            if let Some(id) = id {
                return Ok(UniqueId(id));
            }
            attempt.check()?;
            if let Some(limit) = limit.filter(|&limit| start.elapsed() > limit) {
                let message =
                    format!("no rank has begun to grow with an id of its own in {limit:?}");
                return Err(Error::Timeout { rank: None, message });
            }
        }
    }

    /// Fails if an old rank is lost or has given up.
    fn check(&self) -> Result<()> {
        self.parent.check_present(0..self.parent.state.size())?;
        let withdrawn = self.parent.invitations.read(self.ticket, Duration::ZERO, |all| {
            all.values().find_map(|letter| match letter {
                Invitation::Withdrawn { culprit, why } => {
                    Some(Error::Remote { rank: *culprit as usize, message: why.clone() })
                }
                Invitation::Open(_) => None,
            })
        });
        withdrawn.map_or(Ok(()), Err)
    }

    /// Ranks give up one by one, and each may see that before the cause.
    fn first_cause(&self, error: Error, caller: &Attempt, found_no_root: bool) -> Error {
        let blames_old =
            matches!(error, Error::Remote { rank, .. } if rank < self.parent.state.size() as usize);
        let start = Instant::now();
        while (blames_old || found_no_root)
            && start.elapsed() < NEWS_TIME
            && caller.check().and(self.check()).is_ok()
        {
            std::thread::sleep(POLL / 5);
        }
        match caller.check().and(self.check()) {
            Err(cause) if error.rank().is_none() || blames_old => cause,
            _ => error,
        }
    }

    pub(crate) fn withdraw(&self, error: &Error) {
        let (bootstrap, rank) = (self.parent.state.bootstrap(), self.parent.state.rank());
        let (culprit, why) = match error.rank() {
            Some(culprit) => (culprit as u32, error.to_string()),
            None => (rank, format!("{} gave up growing: {error}", bootstrap.describe(rank))),
        };
        let _ = self.tell(&Invitation::Withdrawn { culprit, why });
        self.id.as_ref().inspect(|id| id.0.withdraw());
    }

    /// Rank 0 passes a withdrawal on, by giving up too.
    fn tell(&self, letter: &Invitation) -> Result<()> {
        let bootstrap = self.parent.state.bootstrap();
        let ranks = 0..if self.leads { bootstrap.size() } else { 1 };
        let others: Vec<_> = ranks.filter(|&rank| rank != bootstrap.rank()).collect();
        self.parent.invitations.send(bootstrap, &others, self.ticket, letter)
    }
}
