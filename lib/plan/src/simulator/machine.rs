//! The simulated ranks and their links.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::{Rc, Weak};

use allfold_fold::{DataType, Form, Output};

use super::buffers::Buffers;
use super::symbol::{self, Symbol};
use crate::{
    Action, Call, Extent, Kind, Limits, Place, Plan, Request, Schedule, Step, Topology, Track,
};

/// Which executor's links to model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Links {
    /// Four messages per peer, with mapped payloads in one ring per sender. Steps wait one by one.
    Host,
    /// Two messages per peer and track. Steps wait in [batches](Plan::batches).
    Device,
}

/// The circumstances of one simulated call.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    /// The links.
    pub links: Links,
    /// Elements in a block. An uneven call has blocks from this size down to none.
    pub count: usize,
    /// Whether input and output overlap as NCCL defines.
    pub in_place: bool,
    /// Whether buffers are sent by reference wherever the plan allows, and read only on receipt.
    pub zero_copy: bool,
    /// Whether the last rank runs first, which exposes other races than the first does.
    pub reversed: bool,
}

/// What is wrong with a set of plans.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are ranks and positions, as their names say")]
pub enum Flaw {
    /// These ranks wait for each other.
    Deadlock { ranks: Vec<u32> },
    /// An output is not what the collective's definition gives.
    WrongResult { rank: u32, position: usize },
    /// A message is larger than a slot, of another size than its reader expects, or never read.
    BadMessage { from: u32, to: u32 },
    /// A step reaches past the scratch that the limits allow.
    ScratchOverrun { rank: u32 },
    /// A pipelined plan reads a message in another iteration than the one after its sending.
    OutOfStep { from: u32, to: u32 },
}

struct Message {
    payload: Rc<Vec<Symbol>>,
    /// Where to read instead, in the sender's memory.
    read_from: Option<Range<usize>>,
    bytes: usize,
    iteration: usize,
}

struct Rank<'a> {
    plan: &'a Plan,
    batches: Vec<Range<usize>>,
    /// Batches taken so far, over all iterations.
    taken: usize,
    /// Input and output, then scratch.
    memory: Vec<Symbol>,
    buffers: Buffers,
    iterations: usize,
    /// Mapped payloads, oldest first. One is reclaimed only after all older ones.
    ring: VecDeque<(Weak<Vec<Symbol>>, usize)>,
}

/// What one step covers in one round.
#[derive(Clone, Copy)]
struct Piece {
    call: Call,
    schedule: Schedule,
    extent: Extent,
}

impl Piece {
    fn bytes(&self, form: Form) -> usize {
        self.extent.len * self.schedule.bytes_of(form)
    }
}

struct Machine<'a> {
    request: Request,
    topology: &'a Topology,
    trial: Trial,
    ranks: Vec<Rank<'a>>,
    queues: HashMap<(u32, u32, Track), VecDeque<Message>>,
}

/// Runs one call on `plans`, one per rank, and checks every rank's output.
pub fn prove(
    plans: &[Plan],
    request: Request,
    topology: &Topology,
    trial: Trial,
) -> Result<(), Flaw> {
    let call = Call {
        kind: request.kind,
        count: if request.kind == Kind::Barrier { 0 } else { trial.count },
        data_type: if request.kind.reduces() { DataType::Bfloat16 } else { DataType::Uint8 },
        rank: request.root,
        ..Call::BARRIER
    };
    let ranks = (0..)
        .zip(plans)
        .map(|(rank, plan)| Rank::new(rank, plan, &call, topology.ranks(), trial))
        .collect();
    let mut machine = Machine { request, topology, trial, ranks, queues: HashMap::new() };
    machine.run()?;
    if let Some((&(from, to, _), _)) = machine.queues.iter().find(|(_, queue)| !queue.is_empty()) {
        return Err(Flaw::BadMessage { from, to });
    }
    let is_shared = matches!(request.kind, Kind::AllReduce | Kind::Broadcast | Kind::AllGather);
    let mut expected = Vec::new();
    for (rank, state) in (0..).zip(&machine.ranks) {
        let units = || {
            let outputs = state.buffers.outputs();
            outputs.flat_map(|(block, range)| range.enumerate().map(move |unit| (block, unit)))
        };
        if expected.is_empty() || !is_shared {
            let at = |(block, (unit, position))| {
                symbol::expected(request, rank, topology.ranks(), block, unit)
                    .unwrap_or_else(|| state.buffers.at_start(rank)[position])
            };
            expected = units().map(at).collect();
        }
        let found = units().map(|(_, (_, position))| &state.memory[position]);
        if let Some(position) = expected.iter().zip(found).position(|(a, b)| a != b) {
            return Err(Flaw::WrongResult { rank, position });
        }
    }
    Ok(())
}

impl<'a> Rank<'a> {
    fn new(rank: u32, plan: &'a Plan, call: &Call, ranks: u32, trial: Trial) -> Self {
        let buffers = Buffers::new(call, rank, ranks, trial.in_place);
        let mut memory = buffers.at_start(rank);
        if plan.scratch.is_some() {
            // The host has just what the schedule asks for, and a GPU what the limits say.
            let asked = plan
                .steps
                .iter()
                .map(|step| plan.schedule(&buffers.as_seen_by(step)).scratch_bytes());
            let scratch = asked.max().unwrap_or(0).min(plan.limits.scratch_bytes)
                / call.data_type.partial_size();
            memory.resize(buffers.len + scratch, 0);
        }
        let schedules = plan.steps.iter().map(|step| plan.schedule(&buffers.as_seen_by(step)));
        let iterations = schedules.map(|schedule| schedule.iterations()).max().unwrap_or(0);
        let batches = plan.batches(if trial.links == Links::Device { usize::MAX } else { 0 });
        Self { plan, batches, taken: 0, memory, buffers, iterations, ring: VecDeque::new() }
    }
}

impl Machine<'_> {
    fn run(&mut self) -> Result<(), Flaw> {
        let mut running: Vec<u32> = (0..self.topology.ranks()).collect();
        if self.trial.reversed {
            running.reverse();
        }
        while !running.is_empty() {
            let mut progressed = false;
            for &rank in &running {
                while self.advance(rank)? {
                    progressed = true;
                }
            }
            running.retain(|&rank| !self.is_done(rank));
            if !progressed && !running.is_empty() {
                return Err(Flaw::Deadlock { ranks: running });
            }
        }
        Ok(())
    }

    fn is_done(&self, rank: u32) -> bool {
        let state = &self.ranks[rank as usize];
        state.taken == state.batches.len() * state.iterations
    }

    /// Takes the rank's next batch, if it can.
    fn advance(&mut self, rank: u32) -> Result<bool, Flaw> {
        if self.is_done(rank) {
            return Ok(false);
        }
        let state = &self.ranks[rank as usize];
        let (iteration, batch) =
            (state.taken / state.batches.len(), state.taken % state.batches.len());
        let piece_of = |step| {
            let call = state.buffers.as_seen_by(step);
            let schedule = state.plan.schedule(&call);
            let extent = schedule.extent(step.span, schedule.round_of(step, iteration)?);
            Some((step, Piece { call, schedule, extent }))
        };
        let steps = &state.plan.steps[state.batches[batch].clone()];
        let active: Vec<_> = steps.iter().filter_map(piece_of).collect();
        if !active.iter().all(|&(step, piece)| self.is_ready(rank, step, piece)) {
            return Ok(false);
        }
        // Backwards, since a batch promises that order does not matter.
        for (step, piece) in active.into_iter().rev() {
            let result = self.compute(rank, step, piece, iteration)?;
            self.write(rank, step, piece, iteration, result)?;
        }
        self.ranks[rank as usize].taken += 1;
        Ok(true)
    }

    fn queue(&mut self, from: u32, to: u32, track: Track) -> &mut VecDeque<Message> {
        let track = if self.trial.links == Links::Host { Track::Up } else { track };
        self.queues.entry((from, to, track)).or_default()
    }

    fn uses_ring(&self, rank: u32, step: &Step) -> bool {
        let mut peers = step.destinations.iter().filter_map(|place| place.peer());
        self.trial.links == Links::Host && peers.any(|peer| self.topology.is_mapped(rank, peer))
    }

    fn is_ready(&mut self, rank: u32, step: &Step, piece: Piece) -> bool {
        if self.uses_ring(rank, step) {
            let state = &mut self.ranks[rank as usize];
            while state.ring.front().is_some_and(|(payload, _)| payload.strong_count() == 0) {
                state.ring.pop_front();
            }
            let in_flight: usize = state.ring.iter().map(|(_, bytes)| bytes).sum();
            if in_flight + piece.bytes(step.result_form()) > 2 * state.plan.limits.round_bytes {
                return false;
            }
        }
        let slots = if self.trial.links == Links::Host { 4 } else { 2 };
        step.places().all(|(place, written)| match place {
            Place::Peer(peer, track) if written => self.queue(rank, peer, track).len() < slots,
            Place::Peer(peer, track) => !self.queue(peer, rank, track).is_empty(),
            _ => true,
        })
    }

    /// Where a local place lies in the rank's memory.
    fn locate(&self, rank: u32, place: Place, piece: Piece) -> Result<Range<usize>, Flaw> {
        let (state, Piece { call, schedule, extent }) = (&self.ranks[rank as usize], piece);
        let within = |first: usize, block| {
            first.wrapping_add(schedule.offset(block, extent)) / schedule.unit_bytes
        };
        let start = match place {
            Place::Input(block) => within(call.input.addr(), block),
            Place::Output(block) => within(call.output.addr(), block),
            _ => state.buffers.len + extent.scratch_start,
        };
        if start + extent.len > state.memory.len() {
            Err(Flaw::ScratchOverrun { rank })
        } else {
            Ok(start..start + extent.len)
        }
    }

    fn compute(
        &mut self,
        rank: u32,
        step: &Step,
        piece: Piece,
        iteration: usize,
    ) -> Result<Vec<Symbol>, Flaw> {
        let mut stack: Vec<(u8, Vec<Symbol>)> = Vec::new();
        let merge = |stack: &mut Vec<(u8, Vec<Symbol>)>| {
            if let (Some((_, right)), Some((level, left))) = (stack.pop(), stack.last_mut()) {
                left.iter_mut()
                    .zip(right)
                    .for_each(|(left, right)| *left = symbol::combine(*left, right));
                *level += 1;
            }
        };
        for source in &step.sources {
            let mut values = match source.place {
                Place::Peer(from, track) => {
                    let message =
                        self.queue(from, rank, track).pop_front().expect("the step was ready");
                    if message.bytes != piece.bytes(source.form) {
                        return Err(Flaw::BadMessage { from, to: rank });
                    }
                    if piece.schedule.lag > 0 && message.iteration + 1 != iteration {
                        return Err(Flaw::OutOfStep { from, to: rank });
                    }
                    message
                        .read_from
                        .map_or(&message.payload[..], |range| {
                            &self.ranks[from as usize].memory[range]
                        })
                        .to_vec()
                }
                place => {
                    self.ranks[rank as usize].memory[self.locate(rank, place, piece)?].to_vec()
                }
            };
            if step.action != Action::Copy && source.form == Form::Input {
                let scalar = self.request.premultiplied.then_some(rank);
                values.iter_mut().for_each(|value| *value = symbol::widen(*value, scalar));
            }
            stack.push((source.level, values));
            while matches!(&stack[..], [.., (left, _), (right, _)] if left == right) {
                merge(&mut stack);
            }
        }
        while stack.len() > 1 {
            merge(&mut stack);
        }
        let (_, mut result) = stack.remove(0);
        if step.action == Action::Fold(Output::Final) {
            result.iter_mut().for_each(|value| *value = symbol::round(*value));
        }
        Ok(result)
    }

    fn write(
        &mut self,
        rank: u32,
        step: &Step,
        piece: Piece,
        iteration: usize,
        result: Vec<Symbol>,
    ) -> Result<(), Flaw> {
        let plan = self.ranks[rank as usize].plan;
        let (payload, bytes) = (Rc::new(result), piece.bytes(step.result_form()));
        let source =
            plan.zero_copy_source(step, self.trial.in_place).filter(|_| self.trial.zero_copy);
        let read_from = source.map(|place| self.locate(rank, place, piece)).transpose()?;
        for &place in &step.destinations {
            if let Place::Peer(to, track) = place {
                let is_wide =
                    step.result_form() == Form::Partial && !self.topology.is_mapped(rank, to);
                let Limits { message_bytes, network_partial_bytes, .. } = plan.limits;
                if bytes > if is_wide { network_partial_bytes } else { message_bytes } {
                    return Err(Flaw::BadMessage { from: rank, to });
                }
                let message = Message {
                    payload: Rc::clone(&payload),
                    read_from: read_from.clone(),
                    bytes,
                    iteration,
                };
                self.queue(rank, to, track).push_back(message);
            } else {
                let range = self.locate(rank, place, piece)?;
                self.ranks[rank as usize].memory[range].copy_from_slice(&payload);
            }
        }
        if self.uses_ring(rank, step) {
            self.ranks[rank as usize].ring.push_back((Rc::downgrade(&payload), bytes));
        }
        Ok(())
    }
}
