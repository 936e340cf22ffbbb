//! Inclusive and exclusive scans, in O(log n) hops (Sklansky's network, with a radix).
//!
//! The reduction order of ranks 0 to `r` is made of whole aligned blocks and of what `r` leaves of
//! its own. So at each level, the last rank of a block holds that block's total and sends it to the
//! ranks of the later blocks in its group, which fold it onto what they hold. In an exclusive scan
//! every rank then hands its result to the next.

use std::ops::Range;

use allfold_fold::Output;

use super::builder::{Builder, WIDEST_STEP};
use super::hierarchy::Group;
use crate::{Kind, Place, Span, Track};

pub(super) fn build(b: &mut Builder, radix: u32) {
    let (rank, exclusive) = (b.rank, b.request.kind == Kind::ExclusiveScan);
    // The ranks whose inputs are in some result.
    let ranks = b.topology.ranks() - u32::from(exclusive);
    let height = ranks.next_power_of_two().ilog2().div_ceil(radix.ilog2()).max(1);
    b.plan.hops = height + u32::from(exclusive);
    b.plan.pipelined = height == 1;
    b.plan.zero_copy_in_place = false;
    b.plan.volume = b.plan.hops + b.topology.largest_domain() / WIDEST_STEP as u32;
    if height > 1 {
        b.keep_partials();
    }

    if rank < ranks {
        let result = if exclusive { Place::Peer(rank + 1, Track::Down) } else { Place::Output(0) };
        for layer in 0..height {
            let result = (layer + 1 == height).then_some(result);
            merge(b, layer * radix.ilog2(), radix, ranks, result);
        }
    }
    if exclusive && rank > 0 {
        b.stage = height + 1;
        b.copy(Place::Peer(rank - 1, Track::Down), [Place::Output(0)]);
    } else if ranks == 0 {
        // A lone rank gets nothing, but executors need a step.
        b.span = Span { from: 0, to: 0 };
        b.copy(Place::Input(0), [Place::Output(0)]);
    }
}

/// Joins `radix` blocks of `2^level` ranks. The last level has a place for the `result`.
fn merge(b: &mut Builder, level: u32, radix: u32, ranks: u32, result: Option<Place>) {
    let (rank, size) = (b.rank, 1 << level);
    let block = |members: Range<u32>| Group {
        members: members.collect(),
        children: 0..0,
        level: level as u8,
    };
    let (own_start, group_start) = (rank - rank % size, rank - rank % (size * radix));
    let own = block(own_start..rank + 1);
    if rank + 1 == own_start + size {
        b.contribute(&own, 0, rank + 1..ranks.min(group_start + size * radix));
    }
    b.stage += 1;
    let earlier = (group_start..own_start).step_by(size as usize);
    let mut sources: Vec<_> = earlier
        .map(|start| b.contribution(&block(start..start + size), start + size - 1, 0))
        .collect();
    sources.push(b.contribution(&own, rank, 0));
    match result {
        Some(result) => b.fold(sources, Output::Final, [result]),
        None if sources.len() > 1 => b.fold(sources, Output::Partial, [Place::Scratch]),
        None => {}
    }
}
