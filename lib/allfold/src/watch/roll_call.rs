//! A roll call: which call each rank has reached, and which rank holds the others up.
//!
//! Whoever calls the roll sends everyone its report, and ranks that hear a call wait for that. So a
//! stall costs a few messages for each rank, and not one for each pair.

use std::time::{Duration, Instant};

use super::notice::{self, Notice, Presence, Report};
use crate::{history, state::State};

/// A rank that has not answered in this time is taken to be stopped.
const ANSWER_TIME: Duration = Duration::from_secs(1);
/// A report stays short, however many ranks there are.
const MAX_LISTED: usize = 8;

#[derive(Default)]
pub(super) struct RollCall {
    /// When this rank called the roll, and the answers so far.
    called: Option<(Instant, Vec<Option<Presence>>)>,
    heard: Option<Instant>,
    latest: Option<(Instant, Report)>,
}

impl RollCall {
    pub(super) fn heard_call(&mut self) {
        self.heard = Some(Instant::now());
    }

    pub(super) fn mark(&mut self, rank: u32, presence: Presence) {
        if let Some((_, answers)) = &mut self.called {
            answers[rank as usize] = Some(presence);
        }
    }

    pub(super) fn adopt(&mut self, report: Report) {
        *self = Self { latest: Some((Instant::now(), report)), ..Self::default() };
    }

    /// A fresh report, or `None` while one is being made: ask again.
    pub(super) fn report(&mut self, state: &State, ours: Presence) -> Option<Report> {
        if let Some((_, report)) = self.latest.as_ref().filter(|it| it.0.elapsed() < ANSWER_TIME) {
            return Some(report.clone());
        }
        let others = || (0..state.size()).filter(|&rank| rank != state.rank());
        // The wait that an old call was for has ended.
        self.called.take_if(|called| called.0.elapsed() > 3 * ANSWER_TIME);
        let Some((start, answers)) = &mut self.called else {
            if self.heard.is_none_or(|heard| heard.elapsed() > 2 * ANSWER_TIME) {
                self.called = Some((Instant::now(), vec![None; state.size() as usize]));
                others().for_each(|rank| notice::send(state, rank, &Notice::CallRoll));
            }
            return None;
        };
        let is_awaited =
            |rank: u32| answers[rank as usize].is_none() && !state.bootstrap().is_lost(rank);
        if start.elapsed() < ANSWER_TIME && others().any(is_awaited) {
            return None;
        }
        answers[state.rank() as usize] = Some(ours);
        let culprit = culprit(answers, state.rank());
        let places =
            answers.iter().zip(0..).map(|(it, rank)| place(*it, state.bootstrap().has_left(rank)));
        let text =
            summary(&state.bootstrap().describe(culprit), culprit, &places.collect::<Vec<_>>());
        let report = Report { culprit, text };
        others().for_each(|rank| notice::send(state, rank, &Notice::Report(report.clone())));
        self.adopt(report.clone());
        Some(report)
    }
}

/// Follows the waits from `rank` to one that is not waiting, or to where they close in a circle.
fn culprit(answers: &[Option<Presence>], mut rank: u32) -> u32 {
    let mut seen = vec![false; answers.len()];
    while let Some(wait) = answers[rank as usize].and_then(|presence| presence.wait) {
        seen[rank as usize] = true;
        if seen[wait.peer as usize] {
            break;
        }
        rank = wait.peer;
    }
    rank
}

fn place(answer: Option<Presence>, has_left: bool) -> String {
    match answer {
        _ if has_left => "has left".into(),
        None => "does not answer, and may be stopped".into(),
        Some(Presence { wait: Some(wait), .. }) => {
            format!("waits in {}", history::words(wait.call))
        }
        Some(Presence { last: [None, None], .. }) => "has made no collective call".into(),
        Some(Presence { last, .. }) => {
            let calls: Vec<_> = last.into_iter().flatten().map(history::words).collect();
            format!("last reached {}", calls.join(" and "))
        }
    }
}

/// The culprit's place, then those of the other ranks, each place once.
fn summary(name: &str, culprit: u32, places: &[String]) -> String {
    let mut groups: Vec<(&String, Vec<u32>)> = Vec::new();
    let mut unlisted = 0;
    for (place, rank) in places.iter().zip(0..).filter(|&(_, rank)| rank != culprit) {
        match groups.iter().position(|group| group.0 == place) {
            Some(at) => groups[at].1.push(rank),
            None if groups.len() < MAX_LISTED => groups.push((place, vec![rank])),
            None => unlisted += 1,
        }
    }
    let mut parts = vec![format!("{name} {}", places[culprit as usize])];
    parts.extend(groups.iter().map(|(place, ranks)| format!("{} {place}", list(ranks))));
    parts.extend((unlisted > 0).then(|| format!("{unlisted} more are elsewhere")));
    parts.join("; ")
}

fn list(ranks: &[u32]) -> String {
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let mut runs: Vec<_> = runs.take(MAX_LISTED + 1).collect();
    if let Some(more) = runs.get_mut(MAX_LISTED) {
        *more = format!("... ({} in all)", ranks.len());
    }
    format!("{} {}", if ranks.len() == 1 { "rank" } else { "each of ranks" }, runs.join(", "))
}

#[cfg(test)]
mod tests {
    use allfold_plan::{Fingerprint, Wait};

    use super::*;

    fn waiting_for(peer: u32) -> Option<Presence> {
        Some(Presence {
            last: [None; 2],
            wait: Some(Wait { call: Fingerprint::default(), peer, sends: false }),
        })
    }

    #[test]
    fn the_culprit_is_at_the_end_of_the_waits() {
        assert_eq!(culprit(&[waiting_for(2), None, waiting_for(1)], 0), 1);
        assert_eq!(culprit(&[waiting_for(1), waiting_for(0)], 0), 1);
    }

    #[test]
    fn a_report_on_many_ranks_is_short() {
        let places: Vec<_> = (0..1024).map(|rank| ["waits", "is late"][rank % 2].into()).collect();
        assert_eq!(
            summary("rank 1 (here)", 1, &places),
            "rank 1 (here) is late; each of ranks 0, 2, 4, 6, 8, 10, 12, 14, ... (512 in all) waits; \
             each of ranks 3, 5, 7, 9, 11, 13, 15, 17, ... (511 in all) is late"
        );
        assert_eq!(list(&[0, 1, 2, 5]), "each of ranks 0-2, 5");
    }
}
