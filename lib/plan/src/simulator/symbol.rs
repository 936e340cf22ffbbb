//! Symbolic values, and what each collective must make of them, straight from its definition.

use crate::{Kind, Request};

/// A hash of how a value came about.
pub(super) type Symbol = u64;

fn mix(tag: u64, a: u64, b: u64) -> Symbol {
    let stir = |x: u64| (x ^ x >> 31).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    stir(stir(stir(stir(a ^ tag << 56)).wrapping_add(b)))
}

pub(super) fn input(rank: u32, position: usize) -> Symbol {
    mix(1, rank.into(), position as u64)
}

/// An element as a partial result; pre-multiplied, if `by` names the rank whose scalar was used.
pub(super) fn widen(element: Symbol, by: Option<u32>) -> Symbol {
    mix(2, element, by.map_or(u64::MAX, u64::from))
}

pub(super) fn combine(left: Symbol, right: Symbol) -> Symbol {
    mix(3, left, right)
}

pub(super) fn round(partial: Symbol) -> Symbol {
    mix(4, partial, 0)
}

/// The reduction order: the left part is the largest power of two below the number of ranks.
fn reduce(first: u32, ranks: u32, position: usize, premultiplied: bool) -> Symbol {
    if ranks == 1 {
        return widen(input(first, position), premultiplied.then_some(first));
    }
    let left = ranks.next_power_of_two() / 2;
    combine(
        reduce(first, left, position, premultiplied),
        reduce(first + left, ranks - left, position, premultiplied),
    )
}

/// What `rank` must end with at `position` of its output, where blocks hold `count` units.
pub(super) fn expected(
    request: Request,
    rank: u32,
    ranks: u32,
    count: usize,
    position: usize,
) -> Symbol {
    let (block, unit) = ((position / count) as u32, position % count);
    let own = rank as usize * count + unit;
    match request.kind {
        Kind::Broadcast => input(request.root, unit),
        Kind::AllGather | Kind::Gather => input(block, unit),
        Kind::AllToAll => input(block, own),
        Kind::Scatter => input(request.root, own),
        Kind::ReduceScatter => round(reduce(0, ranks, own, request.premultiplied)),
        _ => round(reduce(0, ranks, unit, request.premultiplied)),
    }
}
