//! A short cut through the [plain](Plan::is_plain) plan of a small collective.
//!
//! Finding and interpreting a plan takes as long as a cache line needs to cross between cores. So
//! its steps are worked out once, for as long as calls of a kind differ only in their buffers. The
//! messages are the very same: each rank may take the short cut or not, and a
//! [`Run`](super::run::Run) can take over at any step.

use std::{ops::Range, ptr};

use allfold_fold::{Form, Output, Reduction, Source, copy};
use allfold_plan::{Action, Call, Fingerprint, Place, Plan, Planner, Step};
use allfold_transport::{Header, Outcome, Payload, Worker};

use crate::{inbound::Expected, run::payload, timer::Timer, waiting::soon};

/// Too little to be worth a zero-copy send or streaming stores.
const MOST_BYTES: usize = 2 << 10;

/// One step. `from` and `to` count bytes from the start of the input and of the output.
enum Move {
    Send {
        from: usize,
        peers: Range<usize>,
        to: Option<usize>,
    },
    Receive {
        peer: u32,
        to: usize,
    },
    /// Of every rank's block, ours being at `from`.
    Fold {
        reduction: Reduction,
        from: usize,
        to: usize,
    },
}

#[derive(Default)]
pub(crate) struct ShortCut {
    /// The fingerprint of the calls that it serves, with 0 for their number.
    serves: Option<Fingerprint>,
    bytes: usize,
    moves: Vec<Move>,
    /// What the sends' ranges refer to.
    receivers: Vec<u32>,
    /// The ranks that the fold waits for, and what it reads of each rank.
    senders: Vec<u32>,
    sources: Vec<Source>,
}

impl ShortCut {
    #[inline(always)]
    pub(crate) fn serves(&self, fingerprint: Fingerprint) -> bool {
        self.serves == Some(fingerprint.unnumbered())
    }

    /// Makes this serve the call, unless that is too long or its plan is not plain. Says whether it
    /// does.
    #[inline(always)]
    pub(crate) fn adapt(
        &mut self,
        call: &Call,
        fingerprint: Fingerprint,
        planner: &mut Planner,
    ) -> bool {
        call.block_bytes() <= MOST_BYTES && self.follow(call, fingerprint, planner.plan(call))
    }

    fn follow(&mut self, call: &Call, fingerprint: Fingerprint, plan: &Plan) -> bool {
        let bytes = call.block_bytes();
        if !plan.is_plain(bytes) {
            return false;
        }
        (self.serves, self.bytes) = (Some(fingerprint.unnumbered()), bytes);
        self.moves.clear();
        self.receivers.clear();
        for step in &plan.steps {
            let next = self.translate(call, step);
            self.moves.push(next);
        }
        true
    }

    fn translate(&mut self, call: &Call, step: &Step) -> Move {
        let offset = |place| match place {
            Place::Input(block) | Place::Output(block) => Some(block as usize * self.bytes),
            _ => None,
        };
        let from = step.sources.iter().find_map(|source| offset(source.place));
        match (step.action, from, offset(step.destinations[0]), step.senders().next()) {
            (Action::Copy, Some(from), to, _) => {
                let first = self.receivers.len();
                self.receivers.extend(step.destinations.iter().filter_map(|place| place.peer()));
                Move::Send { from, peers: first..self.receivers.len(), to }
            }
            (Action::Copy, None, Some(to), Some(peer)) => Move::Receive { peer, to },
            (Action::Fold(_), Some(from), Some(to), _) => {
                let source = Source { data: ptr::null(), form: Form::Input, level: 0 };
                self.sources.resize(step.sources.len(), source);
                self.senders.clear();
                self.senders.extend(step.senders());
                let ranks = step.sources.len() as u32;
                let reduction = Reduction::new(call.data_type, call.operator, ranks, [0; 8]);
                Move::Fold { reduction, from, to }
            }
            _ => unreachable!("the plan is plain"),
        }
    }

    /// Takes the plan's steps. If a wait grows long, returns how many it has taken.
    ///
    /// # Safety
    /// The call is valid, and this [serves](Self::serves) it.
    #[inline(always)]
    pub(crate) unsafe fn run(
        &mut self,
        call: &Call,
        fingerprint: Fingerprint,
        worker: &mut Worker,
        timer: &mut Timer,
    ) -> Outcome<Taken> {
        let (header, bytes) = (Header { fingerprint: fingerprint.0, tag: 0 }, self.bytes);
        let (input, output) = (|at| call.input.wrapping_add(at), |at| call.output.wrapping_add(at));
        for (steps, next) in self.moves.iter().enumerate() {
            let stopped = Ok(Taken { steps, all: false });
            // SAFETY: plans keep within the call's buffers, and a message is as long as a block.
            unsafe {
                match *next {
                    Move::Send { from, ref peers, to } => {
                        let (peers, block) = (&self.receivers[peers.clone()], input(from));
                        if !send(worker, timer, peers, &header, payload(block, bytes))? {
                            return stopped;
                        }
                        to.inspect(|&to| copy(block, output(to), bytes, false));
                    }
                    Move::Receive { peer, to } => {
                        if !receive(worker, timer, peer, header, output(to), bytes)? {
                            return stopped;
                        }
                    }
                    Move::Fold { ref reduction, from, to } => {
                        self.sources[worker.bootstrap().rank() as usize].data = input(from);
                        for (index, &peer) in self.senders.iter().enumerate() {
                            let Some(block) = arrival(worker, timer, peer, header, bytes)? else {
                                return stopped;
                            };
                            if index == 0 {
                                // Ranks keep step, so by now most of the other messages have come
                                // too.
                                self.senders[1..].iter().for_each(|&peer| worker.prefetch(peer));
                            }
                            self.sources[peer as usize].data = block;
                        }
                        if bytes > 0 {
                            reduction.fold(&self.sources, Output::Final, &[output(to)], call.count);
                        }
                        for &peer in &self.senders {
                            worker.release(peer)?;
                        }
                    }
                }
            }
        }
        Ok(Taken { steps: self.moves.len(), all: true })
    }
}

/// How many of a plan's steps were taken.
#[derive(Clone, Copy)]
pub(crate) struct Taken {
    pub(crate) steps: usize,
    pub(crate) all: bool,
}

/// False if there is no room soon.
#[inline(always)]
fn send(
    worker: &mut Worker,
    timer: &mut Timer,
    peers: &[u32],
    header: &Header,
    block: &[u8],
) -> Outcome<bool> {
    if worker.send(peers, header, Payload::transient(block))?.is_some() {
        return Ok(true);
    }
    Ok(soon(worker, timer, |worker| worker.send(peers, header, Payload::transient(block)))?
        .is_some())
}

/// Moves the next message from `peer` to `destination`. False if that does not end soon.
///
/// # Safety
/// As for [`Expected::receive`].
#[inline(always)]
unsafe fn receive(
    worker: &mut Worker,
    timer: &mut Timer,
    peer: u32,
    header: Header,
    destination: *mut u8,
    bytes: usize,
) -> Outcome<bool> {
    let expected = move || Expected { peer, header, bytes: bytes..=bytes };
    worker.expect(peer);
    // SAFETY: the caller's promise.
    unsafe {
        Ok(expected().receive(worker, destination, false)?.is_some()
            || soon(worker, timer, move |worker| expected().receive(worker, destination, false))?
                .is_some())
    }
}

/// Where the payload of the next message from `peer` is, if that comes soon.
#[inline(always)]
fn arrival(
    worker: &mut Worker,
    timer: &mut Timer,
    peer: u32,
    header: Header,
    bytes: usize,
) -> Outcome<Option<*const u8>> {
    let expected = move || Expected { peer, header, bytes: bytes..=bytes };
    worker.expect(peer);
    let message = match expected().peek(worker)? {
        None => soon(worker, timer, move |worker| expected().peek(worker))?,
        message => message,
    };
    Ok(message.map(|(start, _)| start))
}

#[cfg(test)]
mod tests {
    use allfold_fold::Operator;
    use allfold_plan::{Kind, Memory, Profile, Topology};

    use super::*;

    #[test]
    fn it_serves_every_small_collective_again_unless_that_has_a_scalar() {
        let mut planner = Planner::new(1, Topology::new([0; 3]), Profile::HOST);
        let mut serves = |call: Call| {
            let (mut short_cut, of) =
                (ShortCut::default(), |n| Fingerprint::of(&call, n, Memory::Host));
            short_cut.adapt(&call, of(3), &mut planner) && short_cut.serves(of(4))
        };
        for kind in Kind::ALL.into_iter().take_while(|kind| !kind.is_point_to_point()) {
            let call = Call { kind, count: 8, ..Call::BARRIER };
            assert!(serves(call) && !serves(Call { count: MOST_BYTES + 1, ..call }), "{kind}");
            assert_eq!(serves(Call { operator: Operator::PreMulSum, ..call }), !kind.reduces());
        }
    }
}
