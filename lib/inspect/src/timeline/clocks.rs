//! Aligning clocks by cause and effect.
//!
//! Each process has a clock, and so has its GPU. No collective that needs every rank ends before it
//! has started everywhere, and no receive ends before its send has started. Each such pair of times
//! bounds the difference between two clocks. A clock keeps to its host's time of day while that is
//! within the bounds, and otherwise takes their middle. Clocks drift, so this is done in windows.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::reading::Trace;
use crate::{
    report::{Memory, Scope},
    trace::Span,
};

const WINDOW: i64 = 10_000_000_000;

type Clock<'a> = (&'a str, Memory);
/// By window of the second clock: the least and the most that it can need more than the first.
type Bounds = BTreeMap<i64, (Option<i64>, Option<i64>)>;

/// What to add to each clock's time of day, by window.
#[derive(Default)]
pub(super) struct Clocks<'a>(HashMap<Clock<'a>, BTreeMap<i64, i64>>);

/// A call on some clock, in nanoseconds since 1970.
#[derive(Clone, Copy)]
struct Seen<'a> {
    clock: Clock<'a>,
    start: i64,
    end: i64,
}

fn seen<'a>(trace: &'a Trace, span: &Span) -> Seen<'a> {
    // Any two such times have a difference, whatever a file says.
    let time = |it: u64| (it as i64).saturating_add(trace.header.epoch).clamp(0, i64::MAX / 4);
    Seen {
        clock: (&trace.header.process, span.call.memory),
        start: time(span.start),
        end: time(span.end),
    }
}

impl<'a> Clocks<'a> {
    pub(super) fn align(traces: impl Iterator<Item = &'a Trace>) -> Self {
        let mut pairs = BTreeMap::<Clock, BTreeMap<Clock, Bounds>>::new();
        let mut follows = |effect: Seen<'a>, cause: Seen<'a>| {
            if effect.clock != cause.clock {
                let gap = cause.start - effect.end;
                let (least, _) = pairs
                    .entry(cause.clock)
                    .or_default()
                    .entry(effect.clock)
                    .or_default()
                    .entry(effect.end / WINDOW)
                    .or_default();
                *least = (*least).max(Some(gap));
                let (_, most) = pairs
                    .entry(effect.clock)
                    .or_default()
                    .entry(cause.clock)
                    .or_default()
                    .entry(cause.start / WINDOW)
                    .or_default();
                *most = Some(most.map_or(-gap, |most| most.min(-gap)));
            }
        };
        let mut first_seen = HashMap::new();
        for trace in traces {
            let rank = Some(trace.header.rank);
            for (span, _) in trace.spans.iter().filter(|(_, has_ended)| *has_ended) {
                let route = match span.call.scope {
                    Scope::EveryRank => [None; 2],
                    Scope::Send => [rank, span.peer],
                    Scope::Receive => [span.peer, rank],
                    _ => continue,
                };
                let ours = seen(trace, span);
                let key = (&trace.header.communicator, span.call.memory, span.call.number, route);
                let theirs = *first_seen.entry(key).or_insert(ours);
                if span.call.scope != Scope::Send {
                    follows(ours, theirs);
                }
                if span.call.scope != Scope::Receive {
                    follows(theirs, ours);
                }
            }
        }
        let mut clocks = Self::default();
        // Clocks with many neighbours come first, so that errors add up over few steps.
        let mut order: Vec<_> = pairs.keys().copied().collect();
        order.sort_by_key(|clock| std::cmp::Reverse(pairs[clock].len()));
        for root in order {
            let mut queue = VecDeque::from([root]);
            clocks.0.entry(root).or_default();
            while let Some(known) = queue.pop_front() {
                for (&clock, bounds) in &pairs[&known] {
                    if !clocks.0.contains_key(&clock) {
                        clocks.0.insert(clock, clocks.relative_to(known, bounds));
                        queue.push_back(clock);
                    }
                }
            }
        }
        clocks
    }

    fn relative_to(&self, known: Clock, bounds: &Bounds) -> BTreeMap<i64, i64> {
        let mut shift = 0;
        let windows = bounds.iter().map(|(&window, &(least, most))| {
            if least.is_some_and(|it| shift < it) || most.is_some_and(|it| shift > it) {
                shift = i64::midpoint(least.or(most).unwrap_or(0), most.or(least).unwrap_or(0));
            }
            (
                window,
                shift.saturating_add(
                    self.correction(known, (window * WINDOW).saturating_add(shift)),
                ),
            )
        });
        windows.collect()
    }

    fn correction(&self, clock: Clock, time: i64) -> i64 {
        let Some(windows) = self.0.get(&clock) else { return 0 };
        windows
            .range(..=time / WINDOW)
            .next_back()
            .or(windows.first_key_value())
            .map_or(0, |it| *it.1)
    }

    /// When a call began, on the common clock.
    pub(super) fn start(&self, trace: &Trace, span: &Span) -> i64 {
        let Seen { clock, start, .. } = seen(trace, span);
        start.saturating_add(self.correction(clock, start)).clamp(0, i64::MAX / 4)
    }
}
