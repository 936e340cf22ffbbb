//! A short cut through the one-shot plan of a small all-reduce or a barrier.
//!
//! Interpreting that plan's two steps takes as long as a cache line needs to cross between cores.
//! This sends and expects the very same messages, so each rank may take it or not, and a
//! [`Run`](super::run::Run) can take over at either step.

use std::{hint, time::Duration};

use allfold_fold::{Form, Output, Source};
use allfold_net::{Header, Mesh, Outcome, Port, Waiter};
use allfold_plan::{Algorithm, Call, Fingerprint, Kind, Plan};

use super::{
    inbound::Expected,
    run::{payload, reduction_of},
};

/// Far less than one round of a plan, and too little to be worth lending.
const MOST_BYTES: usize = 2 << 10;

pub(super) struct Exchange {
    rank: usize,
    peers: Vec<u32>,
    /// By rank.
    sources: Vec<Source>,
}

impl Exchange {
    pub(super) fn new(mesh: &Mesh) -> Self {
        let source = Source { data: std::ptr::null(), form: Form::Input, level: 0 };
        Self {
            rank: mesh.rank() as usize,
            peers: (0..mesh.size()).filter(|&peer| peer != mesh.rank()).collect(),
            sources: vec![source; mesh.size() as usize],
        }
    }

    /// Whether `plan` is: send the input to all the others, then fold all inputs into the output.
    #[inline]
    pub(super) fn serves(&self, call: &Call, plan: &Plan) -> bool {
        matches!(call.kind, Kind::AllReduce | Kind::Barrier)
            && matches!(plan.algorithm, Algorithm::Tree { .. })
            && (plan.hops, plan.steps.len()) == (1, 2)
            && call.block_bytes() <= MOST_BYTES
            && !call.is_premultiplied()
    }

    /// Returns how many of the two steps it took before room was lacking or a wait grew long.
    ///
    /// # Safety
    /// The call is valid, and this [serves](Self::serves) it.
    #[inline(always)]
    pub(super) unsafe fn run(
        &mut self,
        call: &Call,
        fingerprint: Fingerprint,
        port: &mut Port,
    ) -> Outcome<usize> {
        let (header, bytes) = (Header { fingerprint: fingerprint.0, tag: 0 }, call.block_bytes());
        // SAFETY: the input holds `bytes`.
        if !port.send(&self.peers, &header, unsafe { payload(call.input, bytes) })? {
            return Ok(0);
        }
        // Whatever can be done while the messages travel is done before the wait.
        // SAFETY: the call is valid.
        let reduction = unsafe { reduction_of(call, self.sources.len() as u32) };
        self.sources[self.rank].data = call.input;

        for (index, &peer) in self.peers.iter().enumerate() {
            let expected = Expected { peer, header, bytes: bytes..=bytes };
            if !arrives_at_once(port, peer)? && !arrives_soon(port, peer)? {
                return Ok(1);
            }
            if index == 0 {
                // Ranks keep step, so the first message says that most of the others have come too.
                self.peers[1..].iter().for_each(|&peer| port.prefetch(peer));
            }
            let Some((start, _)) = expected.peek(port)? else { return Ok(1) };
            self.sources[peer as usize].data = start;
        }
        if bytes > 0 {
            // SAFETY: every source holds `bytes`, and so does the output.
            unsafe { reduction.fold(&self.sources, Output::Final, &[call.output], call.count) };
        }
        for &peer in &self.peers {
            port.release(peer)?;
        }
        Ok(2)
    }
}

/// A loop that stores nothing: stores would queue up behind the one that sent our own message.
#[inline(always)]
fn arrives_at_once(port: &mut Port, peer: u32) -> Outcome<bool> {
    const TRIES: usize = 32;
    for _ in 0..if port.is_crowded() { 1 } else { TRIES } {
        if port.peek(peer)?.is_some() {
            return Ok(true);
        }
        hint::spin_loop();
    }
    Ok(false)
}

#[inline(never)]
fn arrives_soon(port: &mut Port, peer: u32) -> Outcome<bool> {
    let mut waiter = Waiter::new();
    while waiter.is_brief() && !port.mesh().has_failed() {
        port.flush()?;
        waiter.watch(port)?;
        waiter.pause(Duration::MAX);
        if port.peek(peer)?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}
