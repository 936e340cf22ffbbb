//! What lies where in a rank's segment: its doorbell, a ring and some bounce buffers for each of
//! its endpoints, and its arenas. Endpoints are numbered from 0, in the order of their peers.
//!
//! Every rank of a domain has the same layout. A page costs memory only once it is touched.

use allfold_bootstrap::TrafficClass;

use super::{
    arena::Arena,
    bounce_buffers::BouncePool,
    cache::{CACHE_LINE, PAGE},
    doorbell::Doorbell,
    ring::Ring,
};
use crate::MAX_MESSAGE;

/// A pool is a few arenas, smallest first. Small payloads keep to the small ones while those have
/// room, and so to few pages. The last one holds all that the traffic class promises.
const SHARED_POOL: &[usize] = &[128 << 10, 512 << 10, 4 * MAX_MESSAGE];
const POOL_OF_A_PEER: &[usize] = &[64 << 10, MAX_MESSAGE];

#[derive(Clone, Copy)]
pub(super) struct Layout {
    endpoints: usize,
    /// Whether each peer has a pool of its own, so that none can use up another's room.
    private_pools: bool,
    /// Whether a sender may wait while the ring is half empty, as no program counts on a collective's buffering.
    pub(super) batches_credits: bool,
}

impl Layout {
    pub(super) fn new(class: TrafficClass, ranks: usize) -> Self {
        Self {
            endpoints: ranks.saturating_sub(1),
            private_pools: class == TrafficClass::PointToPoint,
            batches_credits: class == TrafficClass::Collective,
        }
    }

    /// The offset of an endpoint's ring. The doorbell is at 0.
    pub(super) fn ring(self, endpoint: usize) -> usize {
        size_of::<Doorbell>() + endpoint * size_of::<Ring>()
    }

    /// Enough for the messages that plans have in flight from one rank to one other.
    pub(super) fn bounce_pool_shape(self) -> BouncePool {
        match self.endpoints {
            0 | 1 => BouncePool { buffers: 4, buffer_bytes: 128 << 10 },
            // Among many ranks, a round of 1 MiB is cut into smaller messages.
            endpoints => {
                let share = MAX_MESSAGE / endpoints.next_power_of_two();
                BouncePool { buffers: 2, buffer_bytes: share.clamp(PAGE, 64 << 10) }
            }
        }
    }

    /// The offset of the bounce buffers that this rank starts with for an endpoint.
    pub(super) fn bounce_pool(self, endpoint: usize) -> usize {
        self.ring(self.endpoints).next_multiple_of(PAGE)
            + endpoint * self.bounce_pool_shape().bytes()
    }

    pub(super) fn first_arena(self) -> usize {
        self.bounce_pool(self.endpoints)
    }

    /// Which pool holds an endpoint's payloads.
    pub(super) fn pool_of(self, endpoint: usize) -> usize {
        if self.private_pools { endpoint } else { 0 }
    }

    fn pool_count(self) -> usize {
        if self.private_pools { self.endpoints } else { 1 }
    }

    fn capacities(self) -> &'static [usize] {
        if self.private_pools { POOL_OF_A_PEER } else { SHARED_POOL }
    }

    pub(super) fn pools(self) -> Vec<Vec<Arena>> {
        let mut end = self.first_arena();
        let mut next = |(index, &capacity)| {
            end += capacity;
            // A reader's processor prefetches to the end of a page, and would take the next
            // small block away from its writer.
            Arena::new(end - capacity, capacity, if index == 0 { PAGE } else { CACHE_LINE })
        };
        (0..self.pool_count())
            .map(|_| self.capacities().iter().enumerate().map(&mut next).collect())
            .collect()
    }

    pub(super) fn bytes(self) -> usize {
        self.first_arena() + self.pool_count() * self.capacities().iter().sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_parts_of_a_segment_overlap() {
        for (class, ranks) in [TrafficClass::Collective, TrafficClass::PointToPoint]
            .into_iter()
            .flat_map(|class| [1, 2, 3, 8, 17, 300].map(|ranks| (class, ranks)))
        {
            let layout = Layout::new(class, ranks);
            let rings = (0..ranks - 1).map(|endpoint| (layout.ring(endpoint), size_of::<Ring>()));
            let bounce_pools = (0..ranks - 1)
                .map(|endpoint| (layout.bounce_pool(endpoint), layout.bounce_pool_shape().bytes()));
            let arenas =
                layout.pools().into_iter().flatten().map(|it| (it.offset(0), it.capacity()));
            let end = rings.chain(bounce_pools).chain(arenas).fold(
                size_of::<Doorbell>(),
                |end, (start, bytes)| {
                    assert!(start >= end && start.is_multiple_of(CACHE_LINE), "{ranks} ranks");
                    start + bytes
                },
            );
            assert!(end <= layout.bytes());
        }
    }

    #[test]
    fn a_rank_of_eight_or_fewer_holds_under_14_mib_with_every_page_touched() {
        for ranks in 1..=8 {
            let bytes = |class| Layout::new(class, ranks).bytes();
            assert!(
                bytes(TrafficClass::Collective) + bytes(TrafficClass::PointToPoint) < 14 << 20,
                "{ranks} ranks"
            );
        }
    }
}
