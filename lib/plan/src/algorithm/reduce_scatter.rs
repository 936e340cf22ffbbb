//! Reduce-scatter by domain: each cell folds a block first, and sends its owner one partial result.

use allfold_fold::Output;

use super::builder::Builder;
use super::hierarchy::{Group, cells};
use crate::{Place, Track};

pub(super) const LARGEST_CELL: u32 = 64;

pub(super) fn build(b: &mut Builder) {
    let (rank, ranks) = (b.rank, b.topology.ranks());
    let cells = cells(b.topology, LARGEST_CELL);
    let own = &cells[cells.partition_point(|cell| cell.members[0] <= rank) - 1];
    // A cell deals the blocks to its members in turn, starting with their own.
    let folder = |cell: &Group, block: u32| {
        cell.members[((block + ranks - cell.members[0]) % ranks) as usize % cell.members.len()]
    };
    b.plan.hops = 2;
    b.plan.pipelined = false;
    // A partial result for another cell of the domain stays in flight until the round ends.
    b.plan.volume = if cells.len() == b.topology.domains().len() {
        2 * b.topology.largest_domain()
    } else {
        ranks
    };
    b.keep_partials_of(cells.len());

    let blocks: Vec<u32> = (own.members[0]..ranks).chain(0..own.members[0]).collect();
    if own.members.len() == 1 {
        for &block in &blocks[1..] {
            b.contribute(own, block, [block]);
        }
    } else {
        for pass in blocks.chunks(own.members.len()) {
            for &block in pass.iter().filter(|&&block| folder(own, block) != rank) {
                b.contribute(&Group::single(rank), block, [folder(own, block)]);
            }
            b.stage += 1;
            if let Some(&block) = pass.iter().find(|&&block| folder(own, block) == rank) {
                let sources = own
                    .members
                    .iter()
                    .map(|&peer| b.contribution(&Group::single(peer), peer, block))
                    .collect();
                let destination =
                    if block == rank { Place::Scratch } else { Place::Peer(block, Track::Up) };
                b.fold(sources, Output::Partial, [destination]);
            }
            b.stage += 1;
        }
    }
    b.stage += 1;
    let sources = cells.iter().map(|cell| b.contribution(cell, folder(cell, rank), rank)).collect();
    b.fold(sources, Output::Final, [Place::Output(0)]);
}
