//! What lies where in a rank's segment: its bell, a ring to each rank of the node, and its arenas.
//!
//! Every rank of a node has the same layout. A page costs memory only once it is touched.

use super::{arena::Arena, bell::Bell, prefetch::CACHE_LINE, ring::Ring};
use crate::port::{Lane, MAX_MESSAGE};

const PAGE: usize = 4096;

/// A pool is a few arenas, smallest first. Small payloads keep to the small ones while those have
/// room, and so to few pages. The last one holds all that the lane promises.
const SHARED_POOL: &[usize] = &[128 << 10, 512 << 10, 4 * MAX_MESSAGE];
const POOL_OF_A_PEER: &[usize] = &[64 << 10, MAX_MESSAGE];

#[derive(Clone, Copy)]
pub(super) struct Layout {
    ranks: usize,
    /// Whether each peer has a pool of its own, so that none can use up another's room.
    private_pools: bool,
}

impl Layout {
    pub(super) fn new(lane: Lane, ranks: usize) -> Self {
        Self { ranks, private_pools: lane == Lane::Transfer }
    }

    /// The offset of the ring to the node's rank number `index`. The bell is at 0.
    pub(super) fn ring(self, index: usize) -> usize {
        size_of::<Bell>() + index * size_of::<Ring>()
    }

    pub(super) fn first_arena(self) -> usize {
        self.ring(self.ranks).next_multiple_of(PAGE)
    }

    /// Which pool holds the payloads for the node's rank number `index`.
    pub(super) fn pool_of(self, index: usize) -> usize {
        if self.private_pools { index } else { 0 }
    }

    fn pool_count(self) -> usize {
        if self.private_pools { self.ranks } else { 1 }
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
    fn a_rank_of_eight_holds_under_14_mib_with_every_page_touched() {
        let bytes = |lane| Layout::new(lane, 8).bytes();
        assert!(bytes(Lane::Collective) + bytes(Lane::Transfer) < 14 << 20);
    }
}
