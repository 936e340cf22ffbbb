//! One rank's memory of its calls. The watcher fills it from the backends, so no call waits for it.

use std::{collections::VecDeque, ops::Range, sync::Mutex, time::Duration};

use allfold_bootstrap::Bootstrap;
use allfold_inspect::{
    report::{Progress, Recent, Report, Waiting},
    trace::{Line, Span},
};
use allfold_os::{lock, now};
use allfold_plan::{Fingerprint, Memory, Record, Tally, Wait};

use super::{
    describe::{self, seconds},
    slow_calls::SlowCalls,
    tracer::Tracer,
};
use crate::{Result, backend::Backends, recipe::Recipe};

const SECOND: u64 = 1_000_000_000;
/// Rates are over at least this long, if the communicator is as old.
const RATE_TIME: u64 = 10 * SECOND;
/// With these, a report fits a notice.
const MOST_WAITS: usize = 64;
const MOST_PEERS: usize = 512;

pub(crate) struct Recorder {
    pub(crate) name: Option<String>,
    pub(crate) is_tracing: bool,
    thread: u32,
    ranks: u32,
    kept: Mutex<Kept>,
}

struct Kept {
    tracer: Option<Tracer>,
    by_memory: [OfMemory; 2],
    /// As the watcher last saw them, each with when it last moved.
    waits: Vec<(Wait, u64)>,
    waits_traced: u64,
    /// A count that grows with all that the host's calls do, and when it was seen to.
    host_activity: (u64, u64),
}

#[derive(Default)]
struct OfMemory {
    timed: VecDeque<(Fingerprint, Range<u64>)>,
    slow: SlowCalls,
    /// A time, and the collectives and bytes until then.
    samples: VecDeque<[u64; 3]>,
}

impl OfMemory {
    /// Gives the collectives and bytes a second.
    fn sample(&mut self, time: u64, tally: &Tally) -> [f64; 2] {
        let new = [time, tally.collectives, tally.peers.iter().map(|it| it.sent).sum()];
        while self.samples.get(1).is_some_and(|it| time.saturating_sub(it[0]) >= RATE_TIME) {
            self.samples.pop_front();
        }
        if self.samples.back().is_none_or(|it| time.saturating_sub(it[0]) >= SECOND) {
            self.samples.push_back(new);
        }
        let since = |at: usize| new[at].saturating_sub(self.samples[0][at]);
        [1, 2].map(|at| since(at) as f64 / seconds(since(0).max(1)))
    }
}

impl Recorder {
    pub(crate) fn new(bootstrap: &Bootstrap, recipe: &Recipe) -> Result<Self> {
        let (name, thread, time) = (recipe.name.as_deref(), recipe.thread.unwrap_or(0), now());
        let name = name.map(|name| allfold_bootstrap::wire::shortened(name, 255).to_owned());
        let open = |folder| Tracer::open(folder, bootstrap, name.clone(), thread);
        let tracer = recipe.values.trace.as_deref().map(open).transpose()?;
        let by_memory =
            [(); 2].map(|()| OfMemory { samples: [[time, 0, 0]].into(), ..OfMemory::default() });
        let is_tracing = tracer.is_some();
        let kept = Kept {
            tracer,
            by_memory,
            waits: Vec::new(),
            waits_traced: time,
            host_activity: (0, time),
        };
        Ok(Self { name, is_tracing, thread, ranks: bootstrap.size(), kept: kept.into() })
    }

    /// For each of the watcher's looks. Each of `waits` has the time since it last moved.
    pub(crate) fn look(
        &self,
        backends: &Backends,
        host: &Tally,
        waits: impl Iterator<Item = (Wait, Duration)>,
    ) {
        let (kept, time) = (&mut *lock(&self.kept), now());
        self.collect(kept, backends);
        kept.waits =
            waits.map(|(wait, age)| (wait, time.saturating_sub(age.as_nanos() as u64))).collect();
        kept.waits.sort_by_key(|&(_, since)| since);
        kept.by_memory[Memory::Host as usize].sample(time, host);
        let activity = host
            .peers
            .iter()
            .fold(backends.host.finished_calls(), |sum, it| sum.wrapping_add(it.sent));
        if activity != kept.host_activity.0 {
            kept.host_activity = (activity, time);
        }
        // A job that hangs is often killed, and can then write nothing.
        let oldest = kept.waits.first().map_or(0, |it| time - it.1);
        if oldest >= SECOND && time - kept.waits_traced >= SECOND.max(oldest / 8) {
            self.trace_waits(kept, None);
        }
    }

    /// Brings the trace up to date, with the communicator's error or else with the rank's end.
    pub(crate) fn conclude(&self, backends: &Backends, error: Option<String>) {
        if self.is_tracing {
            let kept = &mut *lock(&self.kept);
            self.collect(kept, backends);
            self.trace_waits(
                kept,
                Some(error.map_or(Line::End(now()), |it| Line::Failure(now(), it))),
            );
            kept.waits.clear();
        }
    }

    fn collect(&self, kept: &mut Kept, backends: &Backends) {
        for (memory, own) in Memory::ALL.into_iter().zip(&mut kept.by_memory) {
            let mut records = Vec::new();
            let lost = backends.of(memory).map_or(0, |backend| backend.take_records(&mut records));
            let collectives = || records.iter().filter(|it| it.call.is_collective());
            collectives().next().filter(|_| lost > 0).inspect(|next| own.slow.miss(next));
            collectives().for_each(|record| own.slow.add(record));
            let latest: Vec<_> = collectives().rev().take(Tally::RECENT).collect();
            own.timed.extend(latest.into_iter().rev().map(|it| (it.call, it.time.clone())));
            own.timed.drain(..own.timed.len().saturating_sub(Tally::RECENT));
            let calls = records.iter().map(|record| Line::Call(self.span(record)));
            let lines = (lost > 0).then_some(Line::Lost(lost)).into_iter().chain(calls);
            kept.tracer = kept.tracer.take().and_then(|tracer| tracer.write(lines));
        }
    }

    fn span(&self, Record { call, time, peer, sends, waited }: &Record) -> Span {
        Span {
            call: describe::call(*call, *sends, self.ranks),
            start: time.start,
            end: time.end,
            peer: *peer,
            waited: *waited,
        }
    }

    fn trace_waits(&self, kept: &mut Kept, last: Option<Line>) {
        kept.waits_traced = now();
        let waits = kept.waits.iter().map(|&(Wait { call, peer, sends }, since)| {
            let time = since..kept.waits_traced;
            Line::Waiting(self.span(&Record {
                call,
                peer: Some(peer),
                sends,
                waited: time.end - since,
                time,
            }))
        });
        kept.tracer = kept.tracer.take().and_then(|tracer| tracer.write(waits.chain(last)));
    }

    /// All of a report that is about calls. The tallies are read first, so that every call which they
    /// count has its record.
    pub(crate) fn report(&self, backends: &Backends, tallies: &[(Memory, Tally)]) -> Report {
        let (kept, time) = (&mut *lock(&self.kept), now());
        self.collect(kept, backends);
        let ago = |then: u64| seconds(time.saturating_sub(then));
        let active = tallies
            .iter()
            .filter_map(|(_, tally)| tally.active)
            .fold(kept.host_activity.1, u64::max);
        let waits =
            kept.waits.iter().take(MOST_WAITS).map(|&(Wait { call, peer, sends }, since)| {
                Waiting { call: describe::call(call, sends, self.ranks), peer, seconds: ago(since) }
            });
        let mut report = Report {
            thread: self.thread,
            name: self.name.clone(),
            idle_seconds: ago(active),
            counters: describe::counters(tallies),
            waits: waits.collect(),
            ..Report::default()
        };
        if report.counters.peers.len() > MOST_PEERS {
            report.counters.peers.sort_by_key(|it| std::cmp::Reverse(it.sent_bytes));
            report.counters.peers.truncate(MOST_PEERS);
        }
        for (memory, tally) in tallies {
            let own = &mut kept.by_memory[*memory as usize];
            let [collectives, bytes] = own.sample(time, tally);
            report.collectives_per_second += collectives;
            report.sent_bytes_per_second += bytes;
            report.recent.extend(tally.recent.iter().map(|(call, known)| {
                let known =
                    known.as_ref().or(own.timed.iter().find(|it| it.0 == *call).map(|it| &it.1));
                let (seconds, seconds_ago) =
                    known.map(|it| (seconds(it.end.saturating_sub(it.start)), ago(it.end))).unzip();
                Recent { call: describe::call(*call, false, self.ranks), seconds, seconds_ago }
            }));
            let finished = tally.collectives as u32;
            let next =
                backends.of(*memory).and_then(|it| it.last()).map(|it| it.number().wrapping_add(1));
            let started =
                next.filter(|next| next.wrapping_sub(finished) as i32 > 0).unwrap_or(finished);
            report.progress.push(Progress {
                memory: describe::memory(*memory),
                started,
                finished,
                ..own.slow.describe(time)
            });
        }
        report
    }
}
