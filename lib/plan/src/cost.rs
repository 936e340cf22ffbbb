//! The cost model: the time that an algorithm takes, as read off the plans of the first domain.
//!
//! The first domain holds the root and the largest groups. Every rank costs that same domain with
//! the same arithmetic, so all reach the same choice.

use allfold_fold::Form;

use crate::algorithm::butterfly;
use crate::{Algorithm, Call, Kernels, Limits, Place, Request, Topology};

/// What a kind of link costs, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkCost {
    /// From a message's sending until it can be read.
    pub latency: f64,
    /// The work of sending or receiving one message.
    pub per_message: f64,
    /// Sending or receiving one byte. The ranks of a domain share its queued links' bandwidth.
    pub per_byte: f64,
}

/// An executor's limits and costs. The same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Profile {
    /// What links and scratch can hold.
    pub limits: Limits,
    /// Links within a domain.
    pub mapped: LinkCost,
    /// Links between domains.
    pub queued: LinkCost,
    /// Nanoseconds to read or write one byte of a local buffer.
    pub local_per_byte: f64,
    /// Whether one write serves all of a step's mapped destinations.
    pub multicasts: bool,
    /// The largest radix worth considering: the most sources that the executor folds at full speed.
    pub widest_fold: u32,
    /// The kernels that plans may be lowered to, among ranks of one domain.
    pub kernels: Option<Kernels>,
}

impl Profile {
    /// The host executor, over shared memory and TCP or RDMA.
    pub const HOST: Self = Self {
        limits: Limits {
            message_bytes: 256 << 10,
            network_partial_bytes: 256 << 10,
            round_bytes: 1 << 20,
            scratch_bytes: 4 << 20,
            align_bytes: 64,
        },
        mapped: LinkCost { latency: 300.0, per_message: 70.0, per_byte: 0.12 },
        queued: LinkCost { latency: 8000.0, per_message: 2500.0, per_byte: 0.2 },
        local_per_byte: 0.02,
        multicasts: true,
        widest_fold: 64,

        kernels: None,
    };

    /// The nanoseconds of a send or receive.
    pub(crate) fn point_to_point(&self, is_mapped: bool, call: &Call) -> f64 {
        let link = if is_mapped { self.mapped } else { self.queued };
        link.latency + link.per_message + call.block_bytes() as f64 * link.per_byte
    }
}

/// An algorithm's time as a function of the size of a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cost {
    fixed: f64,
    per_byte: f64,
    /// The later hops wait for the first chunk, though not for the rest.
    per_byte_of_first_chunk: f64,
    chunk_bytes: f64,
}

impl Cost {
    /// `widening` is how many times larger a partial result is than an element.
    pub(crate) fn of(
        algorithm: Algorithm,
        request: Request,
        widening: usize,
        topology: &Topology,
        profile: &Profile,
    ) -> Self {
        let request = Request { root: 0, ..request };
        let one_domain = topology.domains().len() == 1;
        let slowest = if one_domain { profile.mapped } else { profile.queued };
        let mut cost =
            Self { fixed: 0.0, per_byte: 0.0, per_byte_of_first_chunk: 0.0, chunk_bytes: 0.0 };
        let mut network_per_byte = 0.0;
        for &rank in topology.domains()[0].iter().take(if one_domain { 2 } else { usize::MAX }) {
            let plan = algorithm.plan(request, rank, topology, profile.limits);
            let (mut fixed, mut per_byte) = (0.0, 0.0);
            for step in &plan.steps {
                let mut written_once = false;
                for (place, form, written) in step.operands() {
                    let share = step.span.fraction()
                        * if form == Form::Partial { widening as f64 } else { 1.0 };
                    match place {
                        Place::Peer(peer, _) if topology.is_mapped(rank, peer) => {
                            fixed += profile.mapped.per_message;
                            if !(written && written_once) {
                                per_byte += share * profile.mapped.per_byte;
                            }
                            written_once |= written && profile.multicasts;
                        }
                        Place::Peer(..) => {
                            fixed += profile.queued.per_message;
                            network_per_byte += share * profile.queued.per_byte;
                        }
                        _ => per_byte += share * profile.local_per_byte,
                    }
                }
            }
            cost.fixed = cost.fixed.max(fixed + f64::from(plan.hops) * slowest.latency);
            cost.per_byte = cost.per_byte.max(per_byte);
            // Ranks that split the chunk are all busy from the start; those that pass it on whole
            // are not.
            if matches!(algorithm, Algorithm::Tree { .. } | Algorithm::Relay { .. }) {
                cost.per_byte_of_first_chunk =
                    f64::from(plan.hops.saturating_sub(1)) * slowest.per_byte;
                cost.chunk_bytes = profile.limits.message_bytes as f64;
            }
        }
        // Each level of a butterfly waits for lines that several ranks fetch at once, which is
        // slower.
        if algorithm == (Algorithm::Tree { radix: butterfly::RADIX }) {
            cost.per_byte *= 1.5;
        }
        cost.per_byte += network_per_byte;
        cost
    }

    pub(crate) fn nanoseconds(&self, block_bytes: u64) -> f64 {
        let bytes = block_bytes as f64;
        self.fixed
            + bytes * self.per_byte
            + bytes.min(self.chunk_bytes) * self.per_byte_of_first_chunk
    }
}
