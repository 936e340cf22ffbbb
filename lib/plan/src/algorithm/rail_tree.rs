//! Reductions across many hosts whose network messages do not shrink as the job grows.
//!
//! The ranks form *cells* of equal size within their domains. Each member of a cell folds a part of
//! the data for it. The members at one position of every cell form a *rail*, which folds that part
//! up a tree of cells. A *turn* chooses the tree's leaders, so that work which is spread over many
//! turns loads all hosts alike: an all-reduce or reduce gives each channel a turn, and a
//! reduce-scatter takes the turn whose root owns the blocks.

use allfold_fold::{Form, Output};

use super::builder::{Builder, down};
use super::hierarchy::{Group, equal_cells};
use crate::{Kind, Operand, Place, Span, Track};

/// The trees of one rank's rail. A group at `level` is an aligned run of `radix^level` cells.
struct Rail {
    /// This rank's cell, and its number.
    members: Vec<u32>,
    cell: u32,
    position: u32,
    cells: u32,
    cell_level: u8,
    radix: u32,
    height: u32,
}

impl Rail {
    fn rank_in(&self, cell: u32) -> u32 {
        (cell << self.cell_level) + self.position
    }

    fn neighbours(&self) -> impl Iterator<Item = u32> + Clone {
        let (before, after) = self.members.split_at(self.position as usize);
        after[1..].iter().chain(before).copied()
    }

    /// The first cell of each child of the group at `level` that holds `cell`.
    fn children(&self, level: u32, cell: u32) -> Vec<u32> {
        let child = self.radix.pow(level - 1);
        let start = cell - cell % (child * self.radix);
        (start..self.cells.min(start + child * self.radix)).step_by(child as usize).collect()
    }

    /// The cell that leads the group at `level` that holds `cell`. It leads its child too.
    fn leader(&self, level: u32, cell: u32, turn: u32) -> u32 {
        (1..=level).rev().fold(cell, |cell, level| {
            let children = self.children(level, cell);
            children[(turn / self.radix.pow(level - 1) % self.radix) as usize % children.len()]
        })
    }

    /// The highest level at which this rank's cell leads.
    fn reach(&self, turn: u32) -> u32 {
        (1..=self.height).take_while(|&it| self.leader(it, self.cell, turn) == self.cell).count()
            as u32
    }

    /// The other children's leaders at the levels that this rank's cell leads, the highest first.
    fn followers(&self, turn: u32) -> Vec<u32> {
        let of_level = |level| {
            let children = self.children(level, self.cell).into_iter();
            children.map(move |child| self.leader(level - 1, child, turn))
        };
        let leaders = (1..=self.reach(turn)).rev().flat_map(of_level);
        leaders.filter(|&cell| cell != self.cell).map(|cell| self.rank_in(cell)).collect()
    }

    /// How many messages bring the result from the root to this rank's cell.
    fn depth(&self, turn: u32) -> u32 {
        let leaders: Vec<_> =
            (0..=self.height).map(|it| self.leader(it, self.cell, turn)).collect();
        leaders.windows(2).filter(|pair| pair[0] != pair[1]).count() as u32
    }
}

pub(super) fn build(b: &mut Builder, radix: u32, turn: u32) {
    let cells = equal_cells(b.topology);
    let cell = b.rank >> cells[0].level;
    let rail = Rail {
        members: cells[cell as usize].members.clone(),
        cell,
        position: b.rank % (1 << cells[0].level),
        cells: cells.len() as u32,
        cell_level: cells[0].level,
        radix,
        height: cells.len().next_power_of_two().ilog2().div_ceil(radix.ilog2()).max(1),
    };
    let local = u32::from(rail.members.len() > 1);
    if local + rail.height > 1 {
        b.keep_partials_of(cells.len());
    }
    b.plan.volume = 3 * rail.members.len() as u32;
    if b.request.kind == Kind::ReduceScatter {
        return reduce_scatter(b, &rail);
    }

    let share = |position: u32| Span::share(position as usize, rail.members.len());
    b.plan.shares = rail.members.len() as u32;
    b.narrow_scratch(share(rail.position), b.plan.shares, local + rail.height);
    for peer in rail.neighbours() {
        b.span = share(peer - rail.members[0]);
        b.contribute(&Group::single(b.rank), 0, [peer]);
    }
    b.span = share(rail.position);
    let top = local + rail.height;
    let (rank, root) = (b.rank, b.request.root);
    let (onward, stage, parent, gathers): (Vec<_>, _, _, _) = if b.request.kind == Kind::Reduce {
        b.plan.hops = top + 1 + local;
        // The result enters the root's cell on its own rail.
        let (home, leader) = (root >> rail.cell_level, rail.leader(rail.height, cell, turn));
        let onward = match rail.rank_in(home) {
            _ if rank == root => Place::Output(0),
            gateway => Place::Peer(if gateway == rank { root } else { gateway }, Track::Down),
        };
        let is_gateway = cell == home && cell != leader;
        (vec![onward], top + u32::from(home != leader), is_gateway.then_some(leader), rank == root)
    } else {
        b.plan.hops = top + rail.height + local;
        let peers = down(rail.followers(turn).into_iter().chain(rail.neighbours()));
        let reach = rail.reach(turn);
        let parent = (reach < rail.height).then(|| rail.leader(reach + 1, cell, turn));
        (
            [Place::Output(0)].into_iter().chain(peers).collect(),
            top + rail.depth(turn),
            parent,
            true,
        )
    };
    climb(b, &rail, turn, 0, &onward);
    b.stage = stage;
    if let Some(parent) = parent {
        b.copy(Place::Peer(rail.rank_in(parent), Track::Down), onward);
    }
    b.stage += 1;
    for peer in rail.neighbours().filter(|_| gathers) {
        b.span = share(peer - rail.members[0]);
        b.copy(Place::Peer(peer, Track::Down), [Place::Output(0)]);
    }
}

fn reduce_scatter(b: &mut Builder, rail: &Rail) {
    b.plan.hops = rail.cells + rail.height;
    b.plan.pipelined = false;
    for owner in 0..rail.cells {
        for peer in rail.neighbours() {
            let block = (owner << rail.cell_level) + peer - rail.members[0];
            b.contribute(&Group::single(b.rank), block, [peer]);
        }
        climb(b, rail, owner, rail.rank_in(owner), &[Place::Output(0)]);
        b.stage += 1;
    }
}

/// Folds the cell's part of a block, and takes it as far up the tree as this rank leads. The root
/// writes the `result`.
fn climb(b: &mut Builder, rail: &Rail, turn: u32, block: u32, result: &[Place]) {
    let (rank, reach) = (b.rank, rail.reach(turn));
    let is_alone = rail.members.len() == 1;
    let mut holds_input = is_alone;
    for level in u32::from(is_alone)..=reach {
        b.stage += 1;
        let sources: Vec<_> = if level == 0 {
            rail.members.iter().map(|&it| b.contribution(&Group::single(it), it, block)).collect()
        } else {
            let source = |child| {
                let peer = rail.rank_in(rail.leader(level - 1, child, turn));
                let (place, is_input) = match peer == rank {
                    true => (
                        if holds_input { Place::Input(block) } else { Place::Scratch },
                        holds_input,
                    ),
                    false => (
                        Place::Peer(peer, Track::Up),
                        is_alone && level == 1 && !b.request.premultiplied,
                    ),
                };
                let form = if is_input { Form::Input } else { Form::Partial };
                let level = rail.cell_level + ((level - 1) * rail.radix.ilog2()) as u8;
                Operand { place, form, level }
            };
            rail.children(level, rail.cell).into_iter().map(source).collect()
        };
        if level == rail.height {
            b.fold(sources, Output::Final, result.iter().copied());
        } else if level == reach {
            let leader = rail.rank_in(rail.leader(level + 1, rail.cell, turn));
            b.fold(sources, Output::Partial, [Place::Peer(leader, Track::Up)]);
        } else if sources.len() > 1 {
            b.fold(sources, Output::Partial, [Place::Scratch]);
            holds_input = false;
        }
    }
    if is_alone && reach == 0 {
        let leader = rail.rank_in(rail.leader(1, rail.cell, turn));
        b.contribute(&Group::single(rank), block, [leader]);
    }
}
