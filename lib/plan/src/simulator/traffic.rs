//! What a call asks of the network and of each rank, counted from every rank's plan.

use std::collections::{HashMap, HashSet};

use crate::cost::Cost;
use crate::{Algorithm, Call, Planner, Profile, Topology};

/// The worst case over all ranks or domains, for one call under the algorithm that the planner
/// picks.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    /// The planner's choice.
    pub algorithm: Algorithm,
    /// The longest chain of messages.
    pub hops: u32,
    /// Bytes that one domain sends to others.
    pub domain_bytes: u64,
    /// Bytes on one queued link, in one direction.
    pub link_bytes: u64,
    /// Peers in other domains that one rank talks to.
    pub connections: usize,
    /// One rank's scratch, and one message of buffer for each direction of its queued links.
    pub memory_bytes: u64,
    /// The cost model's estimate.
    pub nanoseconds: f64,
}

impl Traffic {
    /// Counts a collective call. Its buffers are not touched.
    pub fn of(call: &Call, topology: &Topology, profile: Profile) -> Self {
        let algorithm = Planner::new(0, topology.clone(), profile).plan(call).algorithm;
        let widening = if call.kind.reduces() {
            call.data_type.partial_size() / call.data_type.size()
        } else {
            1
        };
        let nanoseconds = Cost::of(algorithm, call.into(), widening, topology, &profile)
            .nanoseconds(call.block_bytes() as u64);
        let mut traffic = Self {
            algorithm,
            hops: 0,
            domain_bytes: 0,
            link_bytes: 0,
            connections: 0,
            memory_bytes: 0,
            nanoseconds,
        };
        for domain in topology.domains() {
            let sent =
                domain.iter().map(|&rank| traffic.count_rank(call, rank, topology, profile)).sum();
            traffic.domain_bytes = traffic.domain_bytes.max(sent);
        }
        traffic
    }

    /// Returns the bytes that the rank sends to other domains.
    fn count_rank(&mut self, call: &Call, rank: u32, topology: &Topology, profile: Profile) -> u64 {
        let plan = self.algorithm.plan(call.into(), rank, topology, profile.limits);
        let schedule = plan.schedule(call);
        // By peer and direction: all bytes, and the largest message.
        let mut links: HashMap<(u32, bool), (u64, u64)> = HashMap::new();
        for step in &plan.steps {
            let units = |round| schedule.extent(step.span, round).len as u64;
            let total = units(0) * (schedule.rounds as u64 - 1) + units(schedule.rounds - 1);
            for (place, form, written) in step.operands() {
                if let Some(peer) = place.peer().filter(|&peer| !topology.is_mapped(rank, peer)) {
                    let (bytes, largest) = links.entry((peer, written)).or_default();
                    *bytes += total * schedule.bytes_of(form) as u64;
                    *largest = (units(0) * schedule.bytes_of(form) as u64).max(*largest);
                }
            }
        }
        let scratch = if plan.scratch.is_some() { schedule.scratch_bytes() as u64 } else { 0 };
        let sent =
            || links.iter().filter(|((_, written), _)| *written).map(|(_, &(bytes, _))| bytes);
        self.hops = plan.hops;
        self.link_bytes = sent().fold(self.link_bytes, u64::max);
        self.connections =
            self.connections.max(links.keys().map(|&(peer, _)| peer).collect::<HashSet<_>>().len());
        self.memory_bytes = self
            .memory_bytes
            .max(scratch + links.values().map(|&(_, largest)| largest).sum::<u64>());
        sent().sum()
    }
}
