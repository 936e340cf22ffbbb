//! The state of some communicators, and what is wrong with them.

mod hang;
mod model;
mod prometheus;
mod screen;
mod straggler;
#[cfg(test)]
mod tests;

use serde::Serialize;

use self::model::{Communicator, Finding, FindingKind, Rank, State};
use crate::{
    report::{Report, Survey},
    text,
};

/// A rank that has moved within this time is running.
const IDLE_SECONDS: f64 = 1.0;

/// All that `allfold status` shows. It serializes as the JSON, and displays as the screen.
#[derive(Serialize)]
pub struct Status {
    communicators: Vec<Communicator>,
    findings: Vec<Finding>,
}

impl Status {
    /// A survey has no report if none of the ranks that were asked answered. Its places then have a
    /// process id only where the rank is one of those.
    pub fn new(surveys: Vec<Survey>) -> Self {
        let mut communicators: Vec<_> = surveys.into_iter().map(communicator).collect();
        communicators.sort_by(|a, b| (b.size, &a.name, &a.id).cmp(&(a.size, &b.name, &b.id)));
        let mut findings = hang::find(&communicators);
        let unnamed = stopped(&communicators, &findings);
        findings.extend(unnamed.into_iter().chain(communicators.iter().filter_map(failure)));
        let mut status = Self { communicators, findings };
        status.find_stragglers();
        status
    }

    fn find_stragglers(&mut self) {
        let of = |it: &Communicator| {
            straggler::find(&it.ranks.iter().flat_map(|it| &it.report).collect::<Vec<_>>())
        };
        let found: Vec<_> = self.communicators.iter().map(of).collect();
        for (communicator, found) in self.communicators.iter_mut().zip(&found) {
            (communicator.straggler, communicator.late_seconds) =
                found.map(|it| (it.rank, it.seconds)).unzip();
        }
        let all = || {
            self.communicators.iter().zip(&found).filter_map(|(it, found)| Some((it, (*found)?)))
        };
        for (communicator, found) in all() {
            let rank = &communicator.ranks[found.rank as usize];
            let cause = all().find(|(other, theirs)| {
                theirs.seconds >= found.seconds / 2.0
                    && other.ranks.iter().any(|it| it.actor == rank.actor && it.rank != theirs.rank)
            });
            let because = cause.map_or(String::new(), |(other, theirs)| {
                format!(
                    "; it waits for {} in {}",
                    other.ranks[theirs.rank as usize].describe(),
                    other.title()
                )
            });
            let (who, late, title) =
                (rank.describe(), text::duration(found.seconds.into()), communicator.title());
            self.findings.push(Finding {
                kind: FindingKind::Straggler,
                ranks: vec![communicator.seat(found.rank)],
                text: format!(
                    "{who} is {late} late in {title}, in {} recent calls{because}",
                    found.calls
                ),
            });
        }
    }
}

fn state_of(report: &Report) -> State {
    match report {
        Report { error: Some(_), .. } => State::Failed,
        Report { is_suspended: true, .. } => State::Suspended,
        Report { waits, .. } if !waits.is_empty() => State::Waiting,
        Report { idle_seconds: ..IDLE_SECONDS, .. } => State::Running,
        _ => State::Idle,
    }
}

fn communicator(Survey { communicator: id, places, reports }: Survey) -> Communicator {
    let name = reports.iter().find_map(|report| report.name.clone());
    let rank = |(rank, place): (u32, crate::report::Place)| Rank {
        rank,
        pid: (place.pid != 0).then_some(place.pid),
        state: match place.pid {
            0 => State::Unknown,
            _ if place.is_gone => State::Gone,
            _ => State::Stopped,
        },
        host: (place.pid != 0).then_some(place.host),
        waits_for: Vec::new(),
        report: None,
        actor: (place.process, 0),
    };
    let mut ranks: Vec<_> = (0..).zip(places).map(rank).collect();
    for report in reports {
        if let Some(rank) = ranks.get_mut(report.rank as usize) {
            (rank.state, rank.actor.1) = (state_of(&report), report.thread);
            rank.report = Some(report);
        }
    }
    for index in 0..ranks.len() {
        let mut awaited = Vec::new();
        for wait in ranks[index].report.iter().flat_map(|report| &report.waits) {
            let absent = hang::absent(&ranks, index as u32, wait);
            awaited.extend(if absent.is_empty() { vec![wait.peer] } else { absent });
        }
        awaited.sort_unstable();
        awaited.dedup();
        ranks[index].waits_for = awaited;
    }
    Communicator {
        id: format!("{id:016x}"),
        name,
        size: ranks.len() as u32,
        straggler: None,
        late_seconds: None,
        ranks,
    }
}

/// The stopped ranks that are not at the root of a hang.
fn stopped(communicators: &[Communicator], hangs: &[Finding]) -> Vec<Finding> {
    let of = |communicator: &Communicator| {
        let is_named = |rank| hangs.iter().any(|it| it.ranks.contains(&communicator.seat(rank)));
        let stopped =
            communicator.ranks.iter().filter(|it| it.state == State::Stopped && !is_named(it.rank));
        let ranks: Vec<_> = stopped.map(|it| it.rank).collect();
        let who = match ranks[..] {
            [] => return None,
            [rank] => format!("{} is", communicator.ranks[rank as usize].describe()),
            _ => format!("ranks {} are", text::ranks(&ranks)),
        };
        let ranks = ranks.into_iter().map(|rank| communicator.seat(rank)).collect();
        Some(Finding {
            kind: FindingKind::Stopped,
            ranks,
            text: format!("{who} stopped in {}", communicator.title()),
        })
    };
    communicators.iter().filter_map(of).collect()
}

fn failure(communicator: &Communicator) -> Option<Finding> {
    let error = communicator.ranks.iter().find_map(|it| it.report.as_ref()?.error.as_ref())?;
    Some(Finding {
        kind: FindingKind::Failure,
        ranks: Vec::new(),
        text: format!("{}: {error}", communicator.title()),
    })
}
