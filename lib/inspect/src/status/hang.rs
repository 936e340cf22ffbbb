//! Following waits, across communicators, to the root of a hang.
//!
//! An *actor* is a thread of control, which may be a rank of many communicators. It is blocked if
//! it waits and none of its ranks has moved for a while. A wait leads to the ranks that have yet to
//! make their side of the call. Where there are none, the link itself is stalled.

use std::collections::{BTreeMap, BTreeSet};

use super::model::{Communicator, Finding, FindingKind, Rank, State};
use crate::{
    report::{Scope, Waiting},
    text,
};

/// A shorter wait is no hang.
const HANG_SECONDS: f64 = 1.0;
/// Findings of one kind beyond this many would fill the screen.
const MOST_FINDINGS: usize = 8;

type Actor = (u64, u32);

/// One actor's wait for a rank of a communicator.
#[derive(Clone, Copy)]
struct Edge<'a> {
    communicator: &'a Communicator,
    from: &'a Rank,
    wait: &'a Waiting,
    to: &'a Rank,
}

fn waits(rank: &Rank) -> &[Waiting] {
    rank.report.as_ref().map_or(&[], |report| &report.waits)
}

/// The ranks that keep `wait` of `rank` from ending by not making their side of it.
pub(super) fn absent(ranks: &[Rank], rank: u32, wait: &Waiting) -> Vec<u32> {
    let (call, peer) = (&wait.call, wait.peer);
    let Some(theirs) = ranks.get(peer as usize).map(waits) else { return Vec::new() };
    let has_started = |other: &Rank| {
        let mut progress = other.report.iter().flat_map(|report| &report.progress);
        progress
            .any(|it| it.memory == call.memory && it.started.wrapping_sub(call.number) as i32 > 0)
    };
    let is_answered = |scope| {
        theirs
            .iter()
            .any(|it| it.peer == rank && it.call.scope == scope && it.call.memory == call.memory)
    };
    match call.scope {
        Scope::EveryRank => ranks.iter().filter(|it| !has_started(it)).map(|it| it.rank).collect(),
        Scope::SomeRanks => {
            let same_call = |it: &&Waiting| {
                it.call.scope == call.scope
                    && (it.call.memory, it.call.number) == (call.memory, call.number)
            };
            let next = |it: &&Rank| ranks.get(waits(it).iter().find(same_call)?.peer as usize);
            let chain = std::iter::successors(ranks.get(peer as usize), next).take(ranks.len());
            chain.filter(|it| !has_started(it)).take(1).map(|it| it.rank).collect()
        }
        Scope::Send if is_answered(Scope::Receive) => Vec::new(),
        Scope::Receive if is_answered(Scope::Send) => Vec::new(),
        _ => vec![peer],
    }
}

pub(super) fn find(communicators: &[Communicator]) -> Vec<Finding> {
    let all = || communicators.iter().flat_map(|it| it.ranks.iter().map(move |rank| (it, rank)));
    let moves = |rank: &Rank| rank.report.as_ref().is_some_and(|it| it.idle_seconds < HANG_SECONDS);
    let moving: BTreeSet<_> =
        all().filter(|(_, rank)| moves(rank)).map(|(_, rank)| rank.actor).collect();
    let (mut edges, mut stalls) = (BTreeMap::<Actor, Vec<Edge>>::new(), Vec::new());
    for (communicator, from) in all().filter(|(_, rank)| !moving.contains(&rank.actor)) {
        for wait in waits(from).iter().filter(|wait| wait.seconds >= HANG_SECONDS) {
            let edge = |to: u32| {
                Some(Edge { communicator, from, wait, to: communicator.ranks.get(to as usize)? })
            };
            let absent = absent(&communicator.ranks, from.rank, wait);
            stalls.extend(edge(wait.peer).filter(|_| absent.is_empty()));
            edges.entry(from.actor).or_default().extend(absent.into_iter().filter_map(edge));
        }
    }
    let mut roots = BTreeMap::<Actor, Vec<Edge>>::new();
    for &edge in edges.values().flatten().filter(|edge| !edges.contains_key(&edge.to.actor)) {
        roots.entry(edge.to.actor).or_default().push(edge);
    }
    let mut findings: Vec<_> = cycles(&edges).iter().map(|it| deadlock(it)).collect();
    findings.extend(
        roots
            .iter()
            .take(MOST_FINDINGS)
            .map(|(&actor, direct)| root(direct, held_up(&edges, actor))),
    );
    // One stalled link holds up a whole collective, so each communicator gets one finding.
    stalls.sort_by(|a, b| {
        a.communicator.id.cmp(&b.communicator.id).then(b.wait.seconds.total_cmp(&a.wait.seconds))
    });
    stalls.dedup_by_key(|edge| &edge.communicator.id);
    findings.extend(stalls.iter().take(MOST_FINDINGS).map(stall));
    findings
}

/// How many actors wait for `root`, directly or not.
fn held_up(edges: &BTreeMap<Actor, Vec<Edge>>, root: Actor) -> usize {
    let mut reached = BTreeSet::from([root]);
    loop {
        let before = reached.len();
        for (&actor, theirs) in edges {
            if theirs.iter().any(|edge| reached.contains(&edge.to.actor)) {
                reached.insert(actor);
            }
        }
        if reached.len() == before {
            return before - 1;
        }
    }
}

/// One cycle for each set of actors that lead to one.
fn cycles<'a>(edges: &BTreeMap<Actor, Vec<Edge<'a>>>) -> Vec<Vec<Edge<'a>>> {
    // Actors that lead to no cycle are peeled off, so that any walk among the rest ends in one.
    let mut stuck: BTreeSet<_> = edges.keys().copied().collect();
    let onward = |stuck: &BTreeSet<Actor>, actor: &Actor| {
        edges[actor].iter().find(|edge| stuck.contains(&edge.to.actor)).copied()
    };
    loop {
        let free: Vec<_> =
            stuck.iter().filter(|it| onward(&stuck, it).is_none()).copied().collect();
        if free.is_empty() {
            break;
        }
        free.iter().for_each(|actor| _ = stuck.remove(actor));
    }
    let (mut seen, mut found) = (BTreeSet::new(), Vec::new());
    for &start in &stuck {
        let (mut path, mut actor) = (Vec::<Edge>::new(), start);
        while seen.insert(actor) {
            path.extend(onward(&stuck, &actor));
            actor = path.last().map_or(actor, |edge| edge.to.actor);
        }
        found.extend(
            path.iter().position(|edge| edge.from.actor == actor).map(|at| path.split_off(at)),
        );
    }
    found.truncate(MOST_FINDINGS);
    found
}

fn waiting(Edge { communicator, wait, .. }: &Edge) -> String {
    format!(
        "{} in {} of {}",
        text::duration(wait.seconds),
        super::model::words(&wait.call),
        communicator.title()
    )
}

fn deadlock(cycle: &[Edge]) -> Finding {
    let steps = cycle.iter().take(MOST_FINDINGS).map(|edge| {
        format!("{} has waited {} for rank {}", edge.from.describe(), waiting(edge), edge.to.rank)
    });
    let more = cycle
        .len()
        .checked_sub(MOST_FINDINGS + 1)
        .map(|rest| format!("and so on, for {} more", rest + 1));
    Finding {
        kind: FindingKind::Deadlock,
        ranks: cycle.iter().map(|edge| edge.communicator.seat(edge.from.rank)).collect(),
        text: steps.chain(more).collect::<Vec<_>>().join("; "),
    }
}

fn root(direct: &[Edge], held_up: usize) -> Finding {
    let Edge { communicator, to, .. } = direct[0];
    let why = match (to.state, to.report.as_ref().and_then(|it| it.error.as_ref())) {
        (State::Stopped, _) => "is stopped".into(),
        (State::Unknown, _) => "could not be asked".into(),
        (State::Gone, _) => "has gone".into(),
        (State::Suspended, _) => "is suspended".into(),
        (_, Some(error)) => format!("has failed ({error})"),
        _ => "is running, but has not made the call".into(),
    };
    let mut waiters: Vec<_> = direct
        .iter()
        .filter(|it| it.communicator.id == communicator.id)
        .map(|it| it.from.rank)
        .collect();
    waiters.sort_unstable();
    waiters.dedup();
    let others = match held_up.saturating_sub(waiters.len()) {
        0 => String::new(),
        more => format!(", and {more} more wait in other calls"),
    };
    let (who, have) = if waiters.len() == 1 { ("rank", "has") } else { ("ranks", "have") };
    Finding {
        kind: FindingKind::Hang,
        ranks: vec![communicator.seat(to.rank)],
        text: format!(
            "{} {why}; {who} {} {have} waited {} for it{others}",
            to.describe(),
            text::ranks(&waiters),
            waiting(&direct[0])
        ),
    }
}

fn stall(edge: &Edge) -> Finding {
    let Edge { communicator, from, to, .. } = edge;
    Finding {
        kind: FindingKind::Stall,
        ranks: vec![communicator.seat(from.rank), communicator.seat(to.rank)],
        text: format!(
            "{} has waited {} for {}, which has started the call too, but no data moves",
            from.describe(),
            waiting(edge),
            to.describe()
        ),
    }
}
