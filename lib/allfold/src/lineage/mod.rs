//! What a communicator keeps for the sake of those that are made from it, by split, shrink or
//! grow.

mod grows;
mod letters;
mod messages;
mod quorum;

use std::sync::{Arc, atomic::AtomicU64};

use allfold_bootstrap::Topic;

pub(crate) use self::messages::{Colours, Invitation};
use self::{grows::Grows, letters::Letters, quorum::Quorum};
use crate::{Error, Result, recipe::Recipe, state::State};

/// A communicator, as its children see it.
pub(crate) struct Parent {
    pub(crate) state: Arc<State>,
    /// What it was made with, which its children inherit.
    pub(crate) recipe: Recipe,
    pub(crate) invitations: Letters<Invitation>,
    pub(crate) colours: Letters<Colours>,
    pub(crate) grows: Grows,
    pub(crate) quorum: Quorum,
    /// How many splits have begun before it was aborted, and after.
    pub(crate) splits: [AtomicU64; 2],
}

impl Parent {
    pub(crate) fn new(state: Arc<State>, recipe: Recipe) -> Self {
        Self {
            invitations: Letters::listen(state.bootstrap(), Topic::Invitation),
            colours: Letters::listen(state.bootstrap(), Topic::Colours),
            grows: Grows::default(),
            quorum: Quorum::new(&recipe.values),
            splits: Default::default(),
            state,
            recipe,
        }
    }

    /// Fails if one of the other `members` is lost. One that has left may have done so because another
    /// died, so a death comes first.
    pub(crate) fn check_present(&self, members: impl Iterator<Item = u32>) -> Result<()> {
        let bootstrap = self.state.bootstrap();
        let lost =
            members.filter(|&member| member != bootstrap.rank() && bootstrap.is_lost(member));
        let Some(lost) = lost.min_by_key(|&member| bootstrap.said_goodbye(member)) else {
            return Ok(());
        };
        let message =
            format!("{} is gone, and cannot join a new communicator", bootstrap.describe(lost));
        Err(Error::Remote { rank: lost as usize, message })
    }
}
