//! The durations from which a straggler is found, in bounded memory.
//!
//! A rank may be late once in a step of hundreds of calls. So the latest slow calls are all kept, and
//! of older ones the longest.

use std::collections::VecDeque;

use allfold_inspect::report::{Progress, Slow};
use allfold_plan::Record;

use super::describe::seconds;

const LATEST: usize = 128;
const LONGEST: usize = 128;

#[derive(Clone, Copy)]
struct Kept {
    number: u32,
    seconds: f32,
    end: u64,
}

#[derive(Default)]
pub(super) struct SlowCalls {
    latest: VecDeque<Kept>,
    longest: Vec<Kept>,
    known_from: u32,
    longest_forgotten: Option<Kept>,
}

impl Kept {
    fn seconds_ago(self, now: u64) -> f32 {
        seconds(now.saturating_sub(self.end)) as f32
    }

    fn is_fresh(self, now: u64) -> bool {
        self.seconds_ago(now) < Slow::KEPT_SECONDS
    }
}

impl SlowCalls {
    pub(super) fn add(&mut self, Record { call, time, .. }: &Record) {
        let new = Kept {
            number: call.number(),
            seconds: seconds(time.end.saturating_sub(time.start)) as f32,
            end: time.end,
        };
        if !call.needs_every_rank() || new.seconds < Slow::FROM_SECONDS {
            return;
        }
        self.latest.push_back(new);
        if self.latest.len() <= LATEST {
            return;
        }
        self.longest.extend(self.latest.pop_front().inspect(|old| self.known_from = old.number));
        self.longest.retain(|it| it.is_fresh(new.end));
        if self.longest.len() > LONGEST {
            self.longest.sort_unstable_by(|a, b| b.seconds.total_cmp(&a.seconds));
            self.longest.pop().into_iter().for_each(|shortest| self.forget(shortest, new.end));
        }
    }

    /// Notes that calls before `next` went unrecorded, and may have taken any time.
    pub(super) fn miss(&mut self, next: &Record) {
        self.known_from = next.call.number();
        self.forget(
            Kept { number: self.known_from, seconds: f32::MAX, end: next.time.end },
            next.time.end,
        );
    }

    fn forget(&mut self, call: Kept, now: u64) {
        let earlier =
            self.longest_forgotten.filter(|it| it.is_fresh(now) && it.seconds > call.seconds);
        self.longest_forgotten = earlier.or(Some(call));
    }

    pub(super) fn describe(&self, now: u64) -> Progress {
        let fresh = self.longest.iter().chain(&self.latest).filter(|it| it.is_fresh(now));
        Progress {
            known_from: self.known_from,
            longest_forgotten: self
                .longest_forgotten
                .filter(|it| it.is_fresh(now))
                .map_or(0.0, |it| it.seconds),
            slow: fresh
                .map(|it| Slow {
                    number: it.number,
                    seconds: it.seconds,
                    seconds_ago: it.seconds_ago(now),
                })
                .collect(),
            ..Progress::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use allfold_plan::{Call, Fingerprint, Memory};

    use super::*;

    #[test]
    fn one_long_call_in_a_step_of_many_is_remembered_for_many_steps() {
        let mut calls = SlowCalls::default();
        for number in 0..10_000 {
            let (start, time) = (
                u64::from(number) * 5_000_000,
                if number % 500 == 0 { 100_000_000 } else { 2_000_000 },
            );
            let call = Fingerprint::of(&Call::BARRIER, number, Memory::Host);
            calls.add(&Record {
                call,
                time: start..start + time,
                peer: None,
                sends: false,
                waited: 0,
            });
        }
        let Progress { slow, longest_forgotten, .. } = calls.describe(50_000_000_000);
        let long = slow.iter().filter(|it| it.seconds > 0.09).count();
        assert_eq!((slow.len(), long, longest_forgotten), (LATEST + LONGEST, 20, 0.002));
    }
}
