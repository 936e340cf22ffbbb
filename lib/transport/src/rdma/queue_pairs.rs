//! The queue pairs of one connection: striping over them, and carrying on when one fails.
//!
//! Everything that is posted arrives exactly once, though not in order. To give a path up, a rank
//! stops its end and tells the peer, over another path, how many signals it had got there. The peer
//! then stops its end and answers likewise. Each posts again just what the other has not got. So no
//! stale write can land after its memory has been used anew.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use allfold_bootstrap::DEAD_AFTER;

use super::{
    connection::{Error, Result},
    paths::PortPair,
    pool::{Keys, Registered},
    verbs::{self, Completion, QueuePair},
    wire::{Ring, Signal},
};

/// Long enough for a lost packet to be sent twice more.
const FAIL_OVER_AFTER: Duration = Duration::from_secs(10);
const FLUSH_PATIENCE: Duration = Duration::from_millis(20);
/// Shorter transfers keep to one path, where they cannot overtake each other.
const STRIPED_BYTES: usize = 16 << 10;

/// A write that goes before a record, from memory that is not a ring.
pub(super) struct Write {
    pub(super) source: Arc<Registered>,
    pub(super) range: Range<usize>,
    pub(super) target: (Keys, usize),
}

/// What is needed to post something again.
pub(super) struct Posted {
    pub(super) signal: Signal,
    /// Its bytes, in one of the sender's rings.
    pub(super) ring: Ring,
    pub(super) range: Range<usize>,
    pub(super) write: Option<Box<Write>>,
}

impl Posted {
    pub(super) fn signal(signal: Signal, range: Range<usize>) -> Self {
        Self { signal, ring: Ring::Narrow, range, write: None }
    }

    /// Whether it is posted again once a stopped path is settled.
    fn outlives_its_path(&self) -> bool {
        !matches!(self.signal, Signal::Probe | Signal::Stopped(..))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    /// A probe has got through.
    Proved,
    Unproved,
    Stopped,
}

pub(super) struct Path {
    pub(super) ports: PortPair,
    /// There is none if either end could not make one.
    pub(super) pair: Option<QueuePair>,
    state: State,
    /// What has been posted and has not completed, oldest first.
    log: VecDeque<Posted>,
    completed: u16,
    received: u16,
    /// Whether a receive has failed, so that no later one can succeed.
    is_flushed: bool,
    /// Since when something has been under way with no completion. Adapters may stretch their own
    /// timeouts fourfold.
    awaited_since: Option<Instant>,
}

/// What a path has to tell.
pub(super) enum Event {
    Sent(Signal),
    Received(usize, u32),
}

pub(super) struct QueuePairs {
    pub(super) paths: Vec<Path>,
    /// What is to be posted, or posted again.
    pub(super) unposted: VecDeque<Posted>,
    pub(super) events: VecDeque<Event>,
    /// For the log: the paths that had worked and were given up, and why.
    pub(super) given_up: Vec<(PortPair, String)>,
    turn: usize,
}

impl QueuePairs {
    pub(super) fn new(paths: impl Iterator<Item = (PortPair, Option<QueuePair>)>) -> Self {
        let path = |(ports, pair): (_, Option<_>)| Path {
            state: if pair.is_some() { State::Unproved } else { State::Stopped },
            ports,
            pair,
            log: VecDeque::new(),
            completed: 0,
            received: 0,
            is_flushed: false,
            awaited_since: None,
        };
        let (unposted, events, given_up) = Default::default();
        Self { paths: paths.map(path).collect(), unposted, events, given_up, turn: 0 }
    }

    pub(super) fn is_proved(&self) -> bool {
        self.paths.iter().any(|path| path.state == State::Proved)
    }

    /// Whether nothing is under way that the peer needs.
    pub(super) fn is_idle(&self) -> bool {
        let mut posted = self.paths.iter().flat_map(|path| &path.log).chain(&self.unposted);
        posted.all(|posted| posted.signal == Signal::Probe)
    }

    /// The places of the paths that have not been stopped.
    pub(super) fn live(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.paths.len()).filter(|&index| self.paths[index].state != State::Stopped)
    }

    /// Our ports that have a queue pair, stopped or not.
    pub(super) fn ports(&self) -> Vec<usize> {
        let paths = self.paths.iter().filter(|path| path.pair.is_some());
        let mut ports: Vec<_> = paths.map(|path| path.ports.ours).collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    }

    /// Drops a path that the peer has no queue pair for.
    pub(super) fn forget(&mut self, index: usize) {
        (self.paths[index].pair, self.paths[index].state) = (None, State::Stopped);
    }

    /// The path for the next transfer.
    pub(super) fn choose(&mut self, posted: &Posted) -> usize {
        let merit = |index: usize| (self.paths[index].state, self.paths[index].ports.tier);
        let best = (0..self.paths.len()).map(merit).min();
        let equals = (0..self.paths.len()).filter(|&index| Some(merit(index)) == best);
        let bytes = posted.range.len() + posted.write.as_ref().map_or(0, |it| it.range.len());
        let is_long = bytes >= STRIPED_BYTES;
        let turn = if is_long { self.turn % equals.clone().count() } else { 0 };
        let chosen = equals.clone().nth(turn).expect("a connection has a path");
        self.turn = self.turn.wrapping_add(is_long.into());
        chosen
    }

    pub(super) fn note_posted(&mut self, index: usize, posted: Posted) {
        self.paths[index].log.push_back(posted);
    }

    /// Takes every completion that is there, and gives up the paths that have failed.
    pub(super) fn poll(&mut self) -> Result<()> {
        for index in 0..self.paths.len() {
            if self.paths[index].state != State::Stopped
                && let Err(error) = self.drain(index)
            {
                self.stop(index, error)?;
            }
        }
        for index in 0..self.paths.len() {
            let path = &mut self.paths[index];
            let is_stopped = path.state == State::Stopped;
            let is_awaited =
                |it: &Posted| it.outlives_its_path() || !is_stopped && it.signal != Signal::Probe;
            if !path.log.iter().any(is_awaited) {
                continue;
            }
            let (waited, ports) =
                (path.awaited_since.get_or_insert_with(Instant::now).elapsed(), path.ports);
            let is_alike = |it: PortPair| (it.ours, it.theirs) == (ports.ours, ports.theirs);
            if waited >= FAIL_OVER_AFTER && !is_stopped {
                self.avoid(is_alike, || Error::Unacknowledged(waited.as_secs()))?;
            }
            // A stopped path is waiting for the peer to settle it, which only a call of the peer's does.
            if waited >= DEAD_AFTER && self.paths[index].awaited_since.is_some() {
                return Err(Error::Unacknowledged(DEAD_AFTER.as_secs()));
            }
        }
        Ok(())
    }

    /// Gives up the paths that are `troubled`, if another has been proved. Otherwise they may mend.
    pub(super) fn avoid(
        &mut self,
        troubled: impl Fn(PortPair) -> bool,
        why: impl Fn() -> Error,
    ) -> Result<()> {
        if self.paths.iter().any(|path| path.state == State::Proved && !troubled(path.ports)) {
            for index in 0..self.paths.len() {
                if troubled(self.paths[index].ports) {
                    self.stop(index, why())?;
                }
            }
        }
        Ok(())
    }

    fn drain(&mut self, index: usize) -> Result<()> {
        let path = &mut self.paths[index];
        loop {
            let polled = path.pair.as_mut().map_or(Ok(None), QueuePair::poll);
            path.is_flushed |=
                matches!(polled, Err(verbs::Error::Transfer { is_receive: true, .. }));
            let Some(completion) = polled? else { return Ok(()) };
            if let Completion::Received(immediate) = completion {
                path.received = path.received.wrapping_add(1);
                self.events.push_back(Event::Received(index, immediate));
            } else if let Some(Posted { signal, .. }) = path.log.pop_front() {
                (path.completed, path.awaited_since) = (path.completed.wrapping_add(1), None);
                path.state = if path.state == State::Unproved { State::Proved } else { path.state };
                self.events.push_back(Event::Sent(signal));
            }
        }
    }

    /// Stops our end of a path and tells the peer. It is the connection's error if no path is left.
    pub(super) fn stop(&mut self, index: usize, why: Error) -> Result<()> {
        let before = std::mem::replace(&mut self.paths[index].state, State::Stopped);
        if before == State::Stopped {
            return Ok(());
        }
        self.paths[index].pair.iter_mut().for_each(QueuePair::stop);
        // Only a flushed receive is sure to come after all that succeeded, and some devices flush none.
        let start = Instant::now();
        while !self.paths[index].is_flushed && start.elapsed() < FLUSH_PATIENCE {
            let _ = self.drain(index);
        }
        while self.drain(index).is_err_and(|error| error.is_a_completion()) {}
        if self.live().next().is_none() {
            return Err(why);
        }
        if before == State::Proved {
            self.given_up.push((self.paths[index].ports, why.to_string()));
        }
        // The news of other paths that was lost on this one must not wait for this one's settling,
        // which may wait for that news. It does no harm twice.
        let path = &mut self.paths[index];
        let lost = path
            .log
            .iter()
            .map(|posted| posted.signal)
            .filter(|it| matches!(it, Signal::Stopped(..)));
        let news = lost.chain([Signal::Stopped(index, path.received)]);
        self.unposted.extend(news.map(|signal| Posted::signal(signal, 0..0)));
        path.awaited_since = None;
        Ok(())
    }

    /// The peer has stopped its end of a path, where it had got so many signals. False if that
    /// cannot be.
    pub(super) fn settle(&mut self, index: usize, received: u16) -> Result<bool> {
        if index >= self.paths.len() {
            return Ok(false);
        }
        self.stop(index, Error::StoppedByPeer)?;
        let path = &mut self.paths[index];
        let arrived = usize::from(received.wrapping_sub(path.completed));
        if arrived > path.log.len() {
            return Ok(false);
        }
        path.completed = received;
        self.events.extend(path.log.drain(..arrived).map(|posted| Event::Sent(posted.signal)));
        self.unposted.extend(path.log.drain(..).filter(Posted::outlives_its_path));
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded::Seeded;

    const PATHS: usize = 4;
    const RECORDS: usize = 12;

    /// One end, with the test in the place of its devices.
    fn end() -> QueuePairs {
        let ports = |it| PortPair {
            ours: it,
            theirs: it,
            reaches: 1,
            tier: (it == PATHS - 1).into(),
            is_on_one_rail: true,
        };
        let mut end = QueuePairs::new((0..PATHS).map(|it| (ports(it), None)));
        end.paths.iter_mut().for_each(|path| (path.state, path.is_flushed) = (State::Proved, true));
        let record = |it| Posted::signal(Signal::Record(Ring::Narrow, it, 0), 0..STRIPED_BYTES);
        end.unposted.extend((0..RECORDS).map(record));
        end
    }

    #[test]
    fn every_record_arrives_once_whichever_paths_fail_and_in_whatever_order() {
        for seed in 0..500 {
            let (mut random, mut ends) = (Seeded::new(seed), [end(), end()]);
            let (mut is_dead, mut arrived, mut delivered) =
                ([false; PATHS], [[0; RECORDS]; 2], [[0_u16; PATHS]; 2]);
            for _ in 0..2000 {
                let (side, index) = (random.below(2), random.below(PATHS));
                let [ours, theirs] = ends.get_disjoint_mut([side, 1 - side]).unwrap();
                is_dead[index] |= index < PATHS - 1 && random.below(12) == 0;
                if let Some(posted) = ours.unposted.pop_front() {
                    let chosen = ours.choose(&posted);
                    ours.note_posted(chosen, posted);
                }
                let (path, delivered) = (&mut ours.paths[index], &mut delivered[side][index]);
                if path.state == State::Stopped || path.log.is_empty() {
                    continue;
                }
                if is_dead[index] || theirs.paths[index].state == State::Stopped {
                    ours.stop(index, Error::PortDown).unwrap();
                } else if *delivered != path.completed {
                    path.completed += 1;
                    path.log.pop_front();
                } else {
                    *delivered += 1;
                    theirs.paths[index].received += 1;
                    match path.log[0].signal {
                        Signal::Record(_, number, _) => arrived[side][number] += 1,
                        Signal::Stopped(index, count) => {
                            assert!(theirs.settle(index, count).unwrap())
                        }
                        _ => unreachable!(),
                    }
                }
            }
            assert_eq!(arrived, [[1; RECORDS]; 2], "seed {seed}");
            assert!(ends.iter().all(QueuePairs::is_idle), "seed {seed}");
        }
    }
}
