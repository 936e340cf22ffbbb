//! Learning which ranks gave this rank's colour in a split.
//!
//! That is an all-gather, which takes its place among the parent's calls. A parent that has been
//! aborted carries none, so there rank 0 collects the choices over the control plane.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use allfold_plan::{Call, Kind};

use super::{
    attempt::{Attempt, POLL},
    subset::{Purpose, Subset},
};
use crate::{
    Communicator, DataType, Error, Result,
    backend::Memory,
    calls::{self, Request},
    lineage::{Colours, Parent},
    recipe::{Recipe, net_config},
};

/// A colour, or -1 for none, and a key.
type Choice = [i64; 2];

pub(crate) struct Split {
    /// It is dropped before the choices that it writes.
    all_gather: Option<Request>,
    choices: Vec<Choice>,
    parent: Arc<Parent>,
    ticket: u64,
}

/// The ranks of each colour, in their new order.
fn members_by_colour(choices: &[Choice]) -> BTreeMap<i64, Vec<u32>> {
    let mut ranks: Vec<_> = (0..choices.len() as u32).collect();
    ranks.sort_by_key(|&rank| choices[rank as usize]);
    let colour = |rank: &u32| choices[*rank as usize][0];
    let runs = ranks.chunk_by(|a, b| colour(a) == colour(b));
    runs.filter(|run| colour(&run[0]) >= 0).map(|run| (colour(&run[0]), run.into())).collect()
}

impl Split {
    pub(crate) fn begin(parent: &Communicator, color: Option<u32>, key: i32) -> Result<Self> {
        let (mut choices, is_aborted) = (vec![[0; 2]; parent.size()], parent.state.is_aborted());
        choices[parent.rank()] = [color.map_or(-1, i64::from), key.into()];
        let output = choices.as_mut_ptr();
        let call = Call {
            kind: Kind::AllGather,
            input: output.wrapping_add(parent.rank()).cast(),
            output: output.cast(),
            count: 2,
            data_type: DataType::Int64,
            ..Call::BARRIER
        };
        // SAFETY: `choices` has one block for each rank, and outlives the request.
        let start = || unsafe { calls::start(&[(parent, call, Memory::Host)]) };
        let all_gather = (!is_aborted).then(start).transpose()?;
        let number = parent.as_parent.splits[usize::from(is_aborted)].fetch_add(1, Relaxed);
        let ticket = number | u64::from(is_aborted) << 62;
        Ok(Self { all_gather, choices, parent: Arc::clone(&parent.as_parent), ticket })
    }

    /// `None` if this rank gave no colour.
    pub(crate) fn finish(mut self, attempt: &Attempt, recipe: &Recipe) -> Result<Option<Subset>> {
        let (members, purpose) = match &mut self.all_gather {
            Some(request) => {
                let gathered = request.wait(&mut || attempt.check().is_err());
                attempt.check().and(gathered)?;
                let [colour, _] = self.choices[self.parent.state.rank() as usize];
                (
                    members_by_colour(&self.choices).remove(&colour).unwrap_or_default(),
                    Purpose::Split,
                )
            }
            None => (self.ask_rank_0(attempt, recipe)?, Purpose::SplitAfterAbort),
        };
        let is_member = members.contains(&self.parent.state.rank());
        Ok(is_member.then(|| Subset::new(self.parent, members, self.ticket, purpose)))
    }

    fn ask_rank_0(&mut self, attempt: &Attempt, recipe: &Recipe) -> Result<Vec<u32>> {
        let (parent, ticket) = (Arc::clone(&self.parent), self.ticket);
        let (bootstrap, start) = (parent.state.bootstrap(), Instant::now());
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        let limit = net_config(&recipe.values).join_timeout;
        let letter_of = |sender: u32| loop {
            // Rank 0 answers all or none, so the others need only it. Read first: it may leave then.
            let presence = parent.check_present(0..if rank == 0 { size } else { 1 });
            if let Some(letter) = parent.colours.read(ticket, POLL, |all| all.remove(&sender)) {
                return Ok(letter);
            }
            attempt.check().and(presence)?;
            if let Some(limit) = limit.filter(|&limit| start.elapsed() > limit) {
                let who = bootstrap.describe(sender);
                let message = format!("{who} has not split the revoked communicator in {limit:?}");
                return Err(Error::Timeout { rank: Some(sender as usize), message });
            }
        };
        let send = |to: &[u32], letter| parent.colours.send(bootstrap, to, ticket, &letter);
        let senseless =
            |rank: u32| Error::Internal(format!("rank {rank} is out of step in a split"));
        if rank != 0 {
            send(&[0], Colours::Choice(self.choices[rank as usize]))?;
            return match letter_of(0)? {
                Colours::Members(members) if members.iter().all(|&it| it < size) => Ok(members),
                Colours::Withdrawn { culprit, why } => {
                    Err(Error::Remote { rank: culprit as usize, message: why })
                }
                _ => Err(senseless(0)),
            };
        }
        let others = Vec::from_iter(1..size);
        let collected = others.iter().try_for_each(|&other| match letter_of(other)? {
            Colours::Choice(choice) => {
                self.choices[other as usize] = choice;
                Ok(())
            }
            _ => Err(senseless(other)),
        });
        collected.inspect_err(|error| {
            let culprit = error.rank().unwrap_or(0) as u32;
            let _ = send(&others, Colours::Withdrawn { culprit, why: error.to_string() });
        })?;
        let all = members_by_colour(&self.choices);
        let members =
            |rank: u32| all.get(&self.choices[rank as usize][0]).cloned().unwrap_or_default();
        others.iter().try_for_each(|&other| send(&[other], Colours::Members(members(other))))?;
        Ok(members(0))
    }
}
