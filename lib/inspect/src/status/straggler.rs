//! Finding the rank that is late, call after call.
//!
//! In a collective that needs every rank, the last to arrive spends the least time. So lateness is
//! read off the durations, and needs no common clock.

use std::collections::BTreeMap;

use crate::report::{Memory, Progress, Report, Slow};

/// Less than this is the noise of schedulers.
const LEAST_LATENESS: f32 = 5e-3;
/// It takes this many late calls to be a habit, or fewer that are very late.
const MANY_CALLS: usize = 10;
const FEW_CALLS: usize = 3;
const VERY_LATE: f32 = 20e-3;
/// The straggler's part in all late calls, and in all their lateness.
const SHARE: f32 = 0.7;
/// The least part of the job's time that it must cost.
const COST: f32 = 0.01;
/// The seconds that are looked at: few, for a habit that is new, and then many, for long steps.
const SPANS: [f32; 2] = [15.0, Slow::KEPT_SECONDS - 10.0];

#[derive(Clone, Copy, Debug)]
pub(super) struct Straggler {
    pub(super) rank: u32,
    /// The median over its late calls.
    pub(super) seconds: f32,
    pub(super) calls: usize,
}

/// One call in which some rank was late.
struct LateCall {
    seconds_ago: f32,
    /// By the ranks' places among those that answered.
    lateness: Vec<f32>,
}

pub(super) fn find(reports: &[&Report]) -> Option<Straggler> {
    let on = |memory| {
        let progress = reports.iter().map(|it| it.progress.iter().find(|it| it.memory == memory));
        let calls = late_calls(&progress.collect::<Option<Vec<_>>>()?)?;
        let within = |span: f32| habit(&calls[calls.partition_point(|it| it.seconds_ago > span)..]);
        let (place, found) = SPANS.into_iter().find_map(within)?;
        Some(Straggler { rank: reports[place].rank, ..found })
    };
    [Memory::Host, Memory::Gpu]
        .into_iter()
        .filter_map(on)
        .max_by(|a, b| a.seconds.total_cmp(&b.seconds))
}

/// Among the calls that every rank has finished, oldest first.
fn late_calls(ranks: &[&Progress]) -> Option<Vec<LateCall>> {
    let base = ranks.first().filter(|_| ranks.len() > 1)?.finished;
    let relative = |number: u32| number.wrapping_sub(base) as i32;

    let end = ranks.iter().map(|it| relative(it.finished)).min()?;
    let mut calls = BTreeMap::<i32, (f32, Vec<f32>)>::new();
    for (place, progress) in ranks.iter().enumerate() {
        for slow in progress.slow.iter().filter(|it| relative(it.number) < end) {
            let call = calls
                .entry(relative(slow.number))
                .or_insert((slow.seconds_ago, vec![0.0; ranks.len()]));
            call.1[place] = slow.seconds;
        }
    }
    let late = calls.into_iter().filter_map(|(number, (seconds_ago, durations))| {
        let mut sorted = durations.clone();
        sorted.sort_by(f32::total_cmp);
        // Ranks that share cores arrive one after another, and the last of those is not late.
        let (typical, count) = (sorted[sorted.len() / 2], sorted.len());
        let spread = if count < 8 { 0.0 } else { sorted[3 * count / 4] - sorted[count / 4] };
        let late_by =
            |own: f32| Some(typical - own).filter(|&it| it >= LEAST_LATENESS.max(2.0 * spread));
        let at_most = |(own, rank): (f32, &&Progress)| {
            if own == 0.0 && number < relative(rank.known_from) {
                rank.longest_forgotten
            } else {
                own
            }
        };
        let lateness: Vec<_> = durations
            .into_iter()
            .zip(ranks)
            .map(|it| late_by(at_most(it)).unwrap_or(0.0))
            .collect();
        lateness.iter().any(|&it| it > 0.0).then_some(LateCall { seconds_ago, lateness })
    });
    Some(late.collect())
}

fn habit(calls: &[LateCall]) -> Option<(usize, Straggler)> {
    // One very long wait, as for a checkpoint, must not outweigh all the others.
    let mut worst: Vec<_> =
        calls.iter().map(|it| it.lateness.iter().copied().fold(0.0, f32::max)).collect();
    worst.sort_by(f32::total_cmp);
    let cap = *worst.get(worst.len().saturating_sub(FEW_CALLS))?;
    let total = |place: usize| calls.iter().map(|it| it.lateness[place].min(cap)).sum::<f32>();
    let place = (0..calls[0].lateness.len()).max_by(|&a, &b| total(a).total_cmp(&total(b)))?;

    let own: Vec<_> = calls.iter().filter(|it| it.lateness[place] > 0.0).collect();
    let mut lateness: Vec<_> = own.iter().map(|it| it.lateness[place]).collect();
    lateness.sort_by(f32::total_cmp);
    let (seconds, count) = (*lateness.get(lateness.len() / 2)?, own.len());
    let (oldest, newest) = (own[0].seconds_ago, own[count - 1].seconds_ago);
    let interval = (oldest - newest) / (count.max(2) - 1) as f32;
    let rivals = worst.iter().filter(|&&it| it >= seconds / 2.0).count();
    let is_habit = (count >= MANY_CALLS || count >= FEW_CALLS && seconds >= VERY_LATE)
        && count as f32 >= SHARE * rivals as f32
        && total(place) >= SHARE * worst.iter().map(|it| it.min(cap)).sum::<f32>()
        && seconds >= COST * interval
        && newest <= (3.0 * interval).max(3.0);
    is_habit.then_some((place, Straggler { rank: 0, seconds, calls: count }))
}
