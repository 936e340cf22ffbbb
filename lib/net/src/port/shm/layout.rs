//! What lies where in a rank's segment: its bell, a ring and a rack of trays for each of its links,
//! and its arenas. Links are numbered from 0, in the order of their peers.
//!
//! Every rank of a node has the same layout. A page costs memory only once it is touched.

use super::{
    arena::Arena,
    bell::Bell,
    cache::{CACHE_LINE, PAGE},
    ring::Ring,
    trays::Rack,
};
use crate::port::{Lane, MAX_MESSAGE};

/// A pool is a few arenas, smallest first. Small payloads keep to the small ones while those have
/// room, and so to few pages. The last one holds all that the lane promises.
const SHARED_POOL: &[usize] = &[128 << 10, 512 << 10, 4 * MAX_MESSAGE];
const POOL_OF_A_PEER: &[usize] = &[64 << 10, MAX_MESSAGE];

#[derive(Clone, Copy)]
pub(super) struct Layout {
    links: usize,
    /// Whether each peer has a pool of its own, so that none can use up another's room.
    private_pools: bool,
}

impl Layout {
    pub(super) fn new(lane: Lane, ranks: usize) -> Self {
        Self { links: ranks.saturating_sub(1), private_pools: lane == Lane::Transfer }
    }

    /// The offset of a link's ring. The bell is at 0.
    pub(super) fn ring(self, link: usize) -> usize {
        size_of::<Bell>() + link * size_of::<Ring>()
    }

    /// Enough for the messages that plans have in flight from one rank to one other.
    pub(super) fn rack_shape(self) -> Rack {
        match self.links {
            0 | 1 => Rack { trays: 4, tray_bytes: 128 << 10 },
            // Among many ranks, a round of 1 MiB is cut into smaller messages.
            links => {
                let share = MAX_MESSAGE / links.next_power_of_two();
                Rack { trays: 2, tray_bytes: share.clamp(PAGE, 64 << 10) }
            }
        }
    }

    /// The offset of the trays that this rank starts with on a link.
    pub(super) fn rack(self, link: usize) -> usize {
        self.ring(self.links).next_multiple_of(PAGE) + link * self.rack_shape().bytes()
    }

    pub(super) fn first_arena(self) -> usize {
        self.rack(self.links)
    }

    /// Which pool holds a link's payloads.
    pub(super) fn pool_of(self, link: usize) -> usize {
        if self.private_pools { link } else { 0 }
    }

    fn pool_count(self) -> usize {
        if self.private_pools { self.links } else { 1 }
    }

    fn capacities(self) -> &'static [usize] {
        if self.private_pools { POOL_OF_A_PEER } else { SHARED_POOL }
    }

    pub(super) fn pools(self) -> Vec<Vec<Arena>> {
        let mut end = self.first_arena();
        let mut next = |(index, &capacity)| {
            end += capacity;
            // A reader's processor fetches ahead to the end of a page, and would take the next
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
        for (lane, ranks) in [Lane::Collective, Lane::Transfer]
            .into_iter()
            .flat_map(|lane| [1, 2, 3, 8, 17, 300].map(|ranks| (lane, ranks)))
        {
            let layout = Layout::new(lane, ranks);
            let rings = (0..ranks - 1).map(|link| (layout.ring(link), size_of::<Ring>()));
            let racks = (0..ranks - 1).map(|link| (layout.rack(link), layout.rack_shape().bytes()));
            let arenas =
                layout.pools().into_iter().flatten().map(|it| (it.offset(0), it.capacity()));
            let end =
                rings.chain(racks).chain(arenas).fold(size_of::<Bell>(), |end, (start, bytes)| {
                    assert!(start >= end && start.is_multiple_of(CACHE_LINE), "{ranks} ranks");
                    start + bytes
                });
            assert!(end <= layout.bytes());
        }
    }

    #[test]
    fn a_rank_of_eight_or_fewer_holds_under_14_mib_with_every_page_touched() {
        for ranks in 1..=8 {
            let bytes = |lane| Layout::new(lane, ranks).bytes();
            assert!(bytes(Lane::Collective) + bytes(Lane::Transfer) < 14 << 20, "{ranks} ranks");
        }
    }
}
