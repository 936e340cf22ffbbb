//! A status as a table for each communicator, under its findings.

use std::fmt;

use super::{
    Status,
    model::{Communicator, Rank, State, words},
};
use crate::text::{self, printable};

/// Beyond this many ranks in all, those that are alike share a row.
const MOST_ROWS: usize = 40;
const HEADING: [&str; 8] = ["rank", "host", "pid", "state", "links", "calls/s", "sent/s", "call"];

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.communicators.is_empty() {
            return writeln!(f, "No job of yours is running on allfold on this machine.");
        }
        for finding in &self.findings {
            writeln!(f, "{:?}: {}.", finding.kind, printable(&finding.text))?;
        }
        if self.findings.is_empty() {
            writeln!(f, "No hang, and no straggler.")?;
        }
        let is_crowded =
            self.communicators.iter().map(|it| it.ranks.len()).sum::<usize>() > MOST_ROWS;
        self.communicators.iter().try_for_each(|communicator| table(f, communicator, is_crowded))
    }
}

fn table(f: &mut fmt::Formatter<'_>, communicator: &Communicator, is_crowded: bool) -> fmt::Result {
    let mut groups: Vec<(_, Vec<&Rank>)> = Vec::new();
    for rank in &communicator.ranks {
        // The ranks of a job that moves are in other calls from one moment to the next.
        let is_stuck = rank.report.as_ref().is_none_or(|it| it.idle_seconds >= super::IDLE_SECONDS);
        let alone = (!is_crowded || communicator.straggler == Some(rank.rank)).then_some(rank.rank);
        let key = (alone, is_stuck.then_some((rank.state, &rank.waits_for)));
        match groups.iter_mut().find(|group| group.0 == key) {
            Some(group) => group.1.push(rank),
            None => groups.push((key, vec![rank])),
        }
    }
    let rows =
        groups.iter().map(|(_, ranks)| row(communicator, ranks).map(|cell| printable(&cell)));
    let rows: Vec<_> = [HEADING.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; 7] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    writeln!(f, "\n{}, {} ranks", printable(&communicator.title()), communicator.size)?;
    for row in rows {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(f, "  {}", format!("{}  {}", cells.join("  "), row[7]).trim_end())?;
    }
    Ok(())
}

fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<&'a str> {
    names.map(|it| &**it).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// Rates are the ranks' mean, and the state and call are the first's.
fn row(communicator: &Communicator, ranks: &[&Rank]) -> [String; 8] {
    let (first, reports) = (ranks[0], || ranks.iter().flat_map(|it| &it.report));
    let hosts = distinct(ranks.iter().flat_map(|it| &it.host));
    let mean = |sum: f64, shown: fn(f64) -> String| {
        first.report.as_ref().map_or(String::new(), |_| shown(sum / ranks.len() as f64))
    };
    [
        text::ranks(&ranks.iter().map(|it| it.rank).collect::<Vec<_>>()),
        if hosts.len() > 1 { format!("{} hosts", hosts.len()) } else { hosts.concat() },
        first.pid.filter(|_| ranks.len() == 1).map_or(String::new(), |pid| pid.to_string()),
        match communicator.late_seconds.filter(|_| communicator.straggler == Some(first.rank)) {
            Some(seconds) => format!("{} late", text::duration(seconds.into())),
            None => first.state.name(),
        },
        distinct(reports().flat_map(|it| &it.counters.peers).map(|it| &it.link)).join(","),
        mean(reports().map(|it| it.collectives_per_second).sum(), |rate| format!("{rate:.1}")),
        mean(reports().map(|it| it.sent_bytes_per_second).sum(), text::bytes),
        doing(first),
    ]
}

fn doing(rank: &Rank) -> String {
    let Some(report) = &rank.report else { return String::new() };
    if let Some(wait) = report.waits.first() {
        let (call, time) = (words(&wait.call), text::duration(wait.seconds));
        return format!("in {call}, {time} for rank {}", text::ranks(&rank.waits_for));
    }
    // Those on the GPU come last.
    let last = report
        .recent
        .last()
        .map_or("no collective yet".into(), |it| format!("last: {}", words(&it.call)));
    if rank.state == State::Idle {
        format!("{last}; idle for {}", text::duration(report.idle_seconds))
    } else {
        last
    }
}
