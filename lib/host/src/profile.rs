//! The limits and costs that host plans are made with. All ranks arrive at the same ones.

use allfold_plan::{Profile, Topology};

/// The cache that a rank can count on, unless a setting says. Ranks need not agree on it.
/// `neighbours` are the ranks of its host, itself included.
pub(crate) const fn cache_bytes(crowded: bool, neighbours: usize) -> usize {
    if crowded || neighbours >= 8 { 1 << 20 } else { 4 << 20 }
}

/// `crowded` is the same on all ranks of one domain, and counts only if there is no other.
pub(crate) fn profile(topology: &Topology, crowded: bool) -> Profile {
    let mut profile = Profile::HOST;
    if topology.domains().len() > 1 {
        if topology.ranks() == 2 {
            // One endpoint's backlog is affordable at twice the size, which saves system calls.
            profile.limits.message_bytes = 512 << 10;
            profile.limits.network_partial_bytes = 512 << 10;
        }
        return profile;
    }
    if crowded {
        // A message arrives when its receiver next gets a core.
        profile.mapped.latency = 2000.0;
        // The rounds of several ranks must fit one core's share of the cache.
        profile.limits.round_bytes = 512 << 10;
    } else {
        // With no system call to pay for, short messages are better: a round stays in the cache.
        profile.limits.message_bytes = match topology.ranks() {
            2 => 128 << 10,
            ..=8 => 64 << 10,
            _ => 32 << 10,
        };
        if topology.ranks() > 2 {
            // A sender waits for each peer's cell in turn, and among many cores that line is far
            // away.
            profile.mapped.per_message = 120.0;
        }
    }
    if topology.ranks() == 2 {
        // One exchange moves no more bytes between two ranks than two shots do, and copies none in
        // a zero-copy send. It folds twice as many, which this prices so that it is used up to 64
        // KiB.
        let second_hop = profile.mapped.latency + 2.0 * profile.mapped.per_message;
        profile.local_per_byte = second_hop / f64::from(96 << 10);
    }
    profile
}

#[cfg(test)]
mod tests {
    use allfold_plan::{Algorithm, Call, Kind, Planner};

    use super::*;

    #[test]
    fn two_ranks_exchange_up_to_64_kib_and_take_two_shots_above() {
        for crowded in [false, true] {
            let topology = Topology::new([0, 0]);
            let mut planner = Planner::new(0, topology.clone(), profile(&topology, crowded));
            let mut algorithm = |count| {
                planner.plan(&Call { kind: Kind::AllReduce, count, ..Call::BARRIER }).algorithm
            };
            assert!(matches!(algorithm(64 << 10), Algorithm::Tree { .. }));
            assert!(matches!(algorithm(128 << 10), Algorithm::TwoShot { .. }));
        }
    }

    #[test]
    fn a_short_broadcast_is_relayed_among_many_ranks_with_a_core_each() {
        let hops = |ranks, crowded| {
            let topology = Topology::new(vec![0; ranks]);
            let mut planner = Planner::new(0, topology.clone(), profile(&topology, crowded));
            planner.plan(&Call { kind: Kind::Broadcast, count: 8, ..Call::BARRIER }).hops
        };
        assert_eq!([hops(4, false), hops(8, false), hops(8, true)], [1, 2, 1]);
    }
}
