//! Nested groups of ranks, from single ranks up to all of them.
//!
//! A group holds one chunk between its members: the member at position `i` of `m` holds the `i`-th
//! `m`-th of it. Members are ordered so that, where a group's children are equally large, a
//! member's share lies within the share that it held in its child, and it talks to one rank of each
//! other child.

use std::ops::Range;

use crate::{Span, Topology};

/// Ranks that hold one partial result, or one copy of the result, between them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Group {
    /// In the order of their shares.
    pub members: Vec<u32>,
    /// Indices into the layer below.
    pub children: Range<usize>,
    /// In a reduction, the members are an aligned block of `2^level` ranks, or what exists of it.
    pub level: u8,
}

impl Group {
    pub(super) fn single(rank: u32) -> Self {
        Self { members: vec![rank], children: 0..0, level: 0 }
    }

    /// The member whose share holds this point of the chunk, and where that share ends.
    pub(super) fn holder(&self, point: u32) -> (u32, u32) {
        let parts = self.members.len();
        let index = (((u64::from(point) + 1) * parts as u64 - 1) / u64::from(Span::ONE)) as usize;
        (self.members[index], Span::share(index, parts).to)
    }

    fn merge(below: &[Self], children: Range<usize>, level: u8) -> Self {
        let mut members = Vec::new();
        for child in &below[children.clone()] {
            members.extend(child.members.iter().enumerate().map(|(index, &rank)| {
                let share = Span::share(index, child.members.len());
                (share.from + share.to, rank)
            }));
        }
        members.sort_by_key(|&(middle, _)| middle);
        Self { members: members.into_iter().map(|(_, rank)| rank).collect(), children, level }
    }
}

/// Layers of groups. The first holds single ranks, and the last, a later one, holds one group.
#[derive(Debug)]
pub(super) struct Hierarchy {
    pub layers: Vec<Vec<Group>>,
}

impl Hierarchy {
    /// Groups that are subtrees of the reduction order: [`cells`], then ever larger aligned blocks.
    pub(super) fn of_reduction(topology: &Topology, radix: u32) -> Self {
        let singles: Vec<_> = (0..topology.ranks()).map(Group::single).collect();
        let cells = cells(topology, radix);
        let mut level = cells.iter().map(|cell| cell.level).min().unwrap_or(0);
        let mut hierarchy = Self { layers: vec![singles] };
        hierarchy.push(cells);
        while hierarchy.layers.last().is_some_and(|layer| layer.len() > 1) {
            level += radix.ilog2() as u8;
            let below = &hierarchy.layers[hierarchy.layers.len() - 1];
            let mut layer = Vec::new();
            let mut start = 0;
            for run in below.chunk_by(|a, b| a.members[0] >> level == b.members[0] >> level) {
                layer.push(Group::merge(below, start..start + run.len(), level.max(run[0].level)));
                start += run.len();
            }
            hierarchy.push(layer);
        }
        hierarchy
    }

    /// Groups that follow the hardware, for data that is only moved: domains, then runs of domains.
    pub(super) fn of_domains(topology: &Topology, radix: u32) -> Self {
        let singles: Vec<_> =
            topology.domains().iter().flatten().copied().map(Group::single).collect();
        let mut sizes: Vec<_> = topology
            .domains()
            .iter()
            .flat_map(|domain| domain.chunks(radix as usize))
            .map(<[u32]>::len)
            .collect();
        let mut hierarchy = Self { layers: vec![singles] };
        loop {
            let below = &hierarchy.layers[hierarchy.layers.len() - 1];
            let mut start = 0;
            let merge = |size: &usize| {
                start += size;
                Group::merge(below, start - size..start, 0)
            };
            let layer: Vec<_> = sizes.iter().map(merge).collect();
            sizes = layer.chunks(radix as usize).map(<[Group]>::len).collect();
            let done = layer.len() == 1;
            hierarchy.push(layer);
            if done {
                return hierarchy;
            }
        }
    }

    /// Adds a layer unless it merges nothing. One rank still gets a layer, in which it folds alone.
    fn push(&mut self, layer: Vec<Group>) {
        if layer.len() == 1 || self.layers.last().is_some_and(|below| layer.len() < below.len()) {
            self.layers.push(layer);
        }
    }

    /// The number of layers above the single ranks.
    pub(super) fn height(&self) -> usize {
        self.layers.len() - 1
    }

    /// The group of `rank` in a layer above the first, with its children and which of them has
    /// `rank`.
    pub(super) fn merge_of(&self, layer: usize, rank: u32) -> (&Group, &[Group], &Group) {
        fn find(groups: &[Group], rank: u32) -> &Group {
            groups
                .iter()
                .find(|group| group.members.contains(&rank))
                .expect("every layer holds every rank")
        }
        let group = find(&self.layers[layer], rank);
        let children = &self.layers[layer - 1][group.children.clone()];
        (group, children, find(children, rank))
    }
}

/// The largest aligned blocks, of at most `limit` ranks, that lie within one domain each.
pub(super) fn cells(topology: &Topology, limit: u32) -> Vec<Group> {
    let ranks = topology.ranks();
    let mut cells = Vec::new();
    let mut start = 0;
    while start < ranks {
        let block = |level: u32| start..ranks.min(start + (1 << level));
        let level = (0..=limit.ilog2().min(start.trailing_zeros()))
            .take_while(|&level| block(level).all(|rank| topology.is_mapped(start, rank)))
            .last()
            .unwrap_or(0);
        let block = block(level);
        let children = block.start as usize..block.end as usize;
        start = block.end;
        cells.push(Group { members: block.collect(), children, level: level as u8 });
    }
    cells
}

/// The largest such blocks that are all equally large, of at most 16 ranks.
pub(super) fn equal_cells(topology: &Topology) -> Vec<Group> {
    let mut limit = 16;
    loop {
        let cells = cells(topology, limit);
        if cells.iter().all(|cell| cell.members.len() == limit as usize) {
            return cells;
        }
        limit /= 2;
    }
}
