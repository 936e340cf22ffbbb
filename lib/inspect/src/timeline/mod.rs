//! All ranks' traces on one clock.

mod clocks;
mod model;
mod page;
mod reading;
#[cfg(test)]
mod tests;
mod trace_events;

use std::collections::{BTreeMap, HashMap};

use self::{
    clocks::Clocks,
    model::{Actor, Bar, Mark, Track},
};
pub use self::{model::Timeline, reading::Traces};
use crate::{report::Scope, text, trace::Span};

impl Traces {
    /// Merges them.
    pub fn merge(mut self) -> Timeline {
        self.note_missing_ranks();
        let clocks = Clocks::align(self.all.values());
        let mut timeline = Timeline { notes: self.notes, ..Timeline::default() };
        // An actor is named for its rank in its largest communicator.
        let mut traces: Vec<_> = self.all.values().collect();
        traces.sort_by_key(|it| std::cmp::Reverse(it.header.size));
        let (mut actors, mut seats) = (HashMap::new(), HashMap::new());
        for header in traces.iter().map(|trace| &trace.header) {
            let actor = *actors.entry((&header.process, header.thread)).or_insert_with(|| {
                timeline.actors.push(Actor {
                    rank: header.rank,
                    host: header.host.clone(),
                    pid: header.pid,
                });
                timeline.actors.len() - 1
            });
            seats.insert((&header.communicator, header.rank), actor);
        }
        // The bars of each collective that needs every rank, and how many ranks that is.
        let mut meetings = HashMap::<_, (u32, Vec<usize>)>::new();
        for trace in traces {
            let header = &trace.header;
            let actor_of = |rank| seats.get(&(&header.communicator, rank)).copied();
            let actor = seats[&(&header.communicator, header.rank)];
            let title = text::title(&header.communicator, header.name.as_deref());
            let mut spans: Vec<_> = trace
                .spans
                .iter()
                .map(|(span, ended)| (clocks.start(trace, span), span, *ended))
                .collect();
            spans.sort_by_key(|it| it.0);
            // Calls that overlap get tracks of their own. Each track is listed with its end.
            let mut lanes = BTreeMap::<_, Vec<(usize, i64)>>::new();
            for (start, span, has_ended) in spans {
                let (call, duration) =
                    (&span.call, (span.end - span.start).min(i64::MAX as u64 / 4) as i64);
                let lanes = lanes.entry((call.memory, call.scope.is_collective())).or_default();
                let lane = lanes.iter().position(|&(_, end)| end <= start).unwrap_or_else(|| {
                    let sends = if call.scope.is_collective() { "" } else { " p2p" };
                    timeline.tracks.push(Track {
                        actor,
                        name: format!("{title}: rank {} {}{sends}", header.rank, call.memory),
                    });
                    lanes.push((timeline.tracks.len() - 1, 0));
                    lanes.len() - 1
                });
                lanes[lane].1 = start + duration;
                if call.scope == Scope::EveryRank && has_ended {
                    let key = (&header.communicator, call.memory, call.number);
                    meetings
                        .entry(key)
                        .or_insert((header.size, Vec::new()))
                        .1
                        .push(timeline.bars.len());
                }
                let awaited = span
                    .peer
                    .and_then(actor_of)
                    .map(|it| (it, (span.waited as i64).clamp(0, duration)));
                timeline.bars.push(Bar {
                    track: lanes[lane].0,
                    start,
                    duration,
                    own: duration,
                    has_ended,
                    awaited,
                    peer: span.peer,
                    call: call.clone(),
                });
            }
            timeline.marks.extend(trace.failure.iter().map(|(time, error)| {
                let time = clocks.start(trace, &Span { start: *time, ..Span::default() });
                Mark { actor, time, text: format!("{title}: {error}") }
            }));
        }
        meetings
            .into_values()
            .filter(|(size, bars)| bars.len() == *size as usize)
            .for_each(|(_, bars)| timeline.blame_the_last(&bars));
        timeline.start_at_zero();
        timeline
    }
}

impl Timeline {
    /// A rank sees only the neighbour that it waits for. But all waited for the last to arrive, which
    /// spent the least time.
    fn blame_the_last(&mut self, bars: &[usize]) {
        let Some(last) = bars.iter().map(|&it| &self.bars[it]).min_by_key(|it| it.duration) else {
            return;
        };
        let (actor, own) = (self.tracks[last.track].actor, last.duration);
        for &index in bars {
            let bar = &mut self.bars[index];
            (bar.awaited, bar.own) =
                ((bar.duration > own).then_some((actor, bar.duration - own)), own);
        }
    }

    fn start_at_zero(&mut self) {
        let first = self
            .bars
            .iter()
            .map(|it| it.start)
            .chain(self.marks.iter().map(|it| it.time))
            .min()
            .unwrap_or(0);
        self.bars.iter_mut().for_each(|bar| bar.start -= first);
        self.marks.iter_mut().for_each(|mark| mark.time -= first);
    }
}
