//! Launching a group of calls, which may span communicators and streams.
//!
//! A communicator's collectives go first, in order, with runs of small ones as one launch. Then all
//! its sends and receives are one launch.
//! Where that launch serves several streams, or a stream serves several communicators whose kernels
//! may wait for each other, the work moves to a side stream that forks from the callers' and joins
//! them.

use std::ptr;

use allfold_plan::Call;
use smallvec::SmallVec;

use super::Launcher;
use crate::spares::SideStream;
use crate::stream::{Event, Target};
use crate::{Engine, Result, Stream};

/// A list of calls starts with room for an all-to-all among this many ranks.
const USUAL_RANKS: usize = 8;

/// One communicator's part of a group.
struct Part<'a> {
    engine: &'a Engine,
    streams: SmallVec<[Stream; 2]>,
    collectives: Vec<Call>,
    /// How many of those have been launched.
    launched: usize,
    point_to_point: Vec<Call>,
    forks: bool,
    /// Whether another part has collectives on the same GPU.
    has_rival: bool,
}

fn parts<'a>(
    calls: impl Iterator<Item = (&'a Engine, &'a Call, Stream)>,
) -> SmallVec<[Part<'a>; 1]> {
    let mut parts = SmallVec::<[Part; 1]>::new();
    for (engine, call, stream) in calls {
        let index =
            parts.iter().position(|part| ptr::eq(part.engine, engine)).unwrap_or_else(|| {
                parts.push(Part {
                    engine,
                    streams: SmallVec::new(),
                    collectives: Vec::new(),
                    launched: 0,
                    point_to_point: Vec::new(),
                    forks: false,
                    has_rival: false,
                });
                parts.len() - 1
            });
        let part = &mut parts[index];
        if !part.streams.contains(&stream) {
            part.streams.push(stream);
        }
        let list = match call.kind.is_point_to_point() {
            true => &mut part.point_to_point,
            false => &mut part.collectives,
        };
        if list.is_empty() {
            list.reserve(2 * USUAL_RANKS);
        }
        list.push(*call);
    }
    for index in 0..parts.len() {
        let part = &parts[index];
        let near =
            || parts.iter().filter(|it| it.engine.gpu().context() == part.engine.gpu().context());
        let sharers = near().filter(|other| other.streams.contains(&part.streams[0])).count();
        let forks = part.streams.len() > 1 || sharers > 1;
        let has_rival = near().filter(|it| !it.collectives.is_empty()).count() > 1;
        (parts[index].forks, parts[index].has_rival) = (forks, has_rival);
    }
    parts
}

/// # Safety
/// Every call and stream is valid, and the buffers outlive the work on their streams.
pub(crate) unsafe fn launch_group<'a>(
    calls: impl Iterator<Item = (&'a Engine, &'a Call, Stream)>,
) -> Result<()> {
    let mut parts = parts(calls);
    let add_edges = |parts: &[Part], edge| {
        let mut forking = parts.iter().filter(|part| part.forks);
        forking.try_for_each(|part| {
            // SAFETY: the caller's promise.
            part.engine.with_launcher(|launcher| unsafe { launcher.add_edges(&part.streams, edge) })
        })
    };
    add_edges(&parts, Edge::Fork)?;
    // In turns, since a driver's queue that fills up blocks until the other ranks' kernels have
    // run.
    let last_turn = parts.iter().map(|part| part.collectives.len()).max().unwrap_or(0);
    for turn in 0..=last_turn {
        for part in &mut parts {
            let is_due = turn == part.launched && turn < part.collectives.len();
            if is_due || turn == last_turn && !part.point_to_point.is_empty() {
                // SAFETY: the caller's promise; `with_launcher` makes the context current.
                part.engine.with_launcher(|launcher| unsafe { launcher.take_turn(part, turn) })?;
            }
        }
    }
    // Before the joins, which are such waits as would spoil the turns.
    for part in &parts {
        part.engine.with_launcher(|launcher| {
            part.engine.hold(launcher);
            Ok(())
        })?;
    }
    add_edges(&parts, Edge::Join)
}

#[derive(Clone, Copy, PartialEq)]
enum Edge {
    Fork,
    Join,
}

impl Launcher {
    /// Makes one launch: of collectives from index `turn` on, or else of the sends and receives.
    unsafe fn take_turn(&mut self, part: &mut Part, turn: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let target = if part.forks {
                self.side()?.0.target()
            } else {
                Target::of(&self.rig.gpu, part.streams[0])
            }?;
            // How far a launch goes differs from rank to rank, and launches that may wait for each
            // other's room must keep one order.
            let keeps_turns = part.has_rival && self.rig.admission.is_crowded();
            match part.collectives.get(turn..).unwrap_or_default() {
                [] => self.launch_point_to_point(&mut part.point_to_point, target),
                rest => {
                    let rest = if keeps_turns { &rest[..1] } else { rest };
                    self.launch_some(rest, target).map(|count| part.launched += count)
                }
            }
        }
    }

    fn side(&mut self) -> Result<&(SideStream, Event)> {
        let side = match self.side.take() {
            Some(side) => side,
            None => (SideStream::new(&self.rig.gpu)?, Event::new(&self.rig.gpu)?),
        };
        Ok(self.side.insert(side))
    }

    /// Makes the side stream wait for the callers' streams, or them for it.
    unsafe fn add_edges(&mut self, streams: &[Stream], edge: Edge) -> Result<()> {
        let gpu = self.rig.gpu.clone();
        let (side, event) = self.side()?;
        streams.iter().try_for_each(|&stream| {
            // SAFETY: the caller's promise.
            let (theirs, ours) = (unsafe { Target::of(&gpu, stream) }?, side.target()?);
            let (first, second) = if edge == Edge::Fork { (theirs, ours) } else { (ours, theirs) };
            event.record(first).and_then(|()| event.hold(second))
        })
    }
}
