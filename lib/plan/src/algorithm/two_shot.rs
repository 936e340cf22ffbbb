//! All-reduce and reduce for large messages: a reduce-scatter, then an all-gather or a gather.
//!
//! Going up the reduction's hierarchy, the members of a group's children hand their shares to the
//! group's members, who fold them. Going down the domains' hierarchy they hand the results back, so
//! a result reaches each domain once. With one layer this is the two-shot algorithm, and with radix
//! 2 it would be halving-doubling.

use allfold_fold::Output;

use super::builder::{Builder, down};
use super::hierarchy::{Group, Hierarchy};
use crate::{Kind, Place, Span, Track};

/// A part of `owner`'s share in a group that lies within one share of each child.
struct Piece {
    span: Span,
    owner: u32,
    /// Who holds it in each child.
    holders: Vec<u32>,
}

/// The pieces of a group in *waves*: the first piece of every member, then the second, and so on.
/// Taking one wave at a time keeps at most one message on each link.
fn waves(group: &Group, children: &[Group]) -> Vec<Vec<Piece>> {
    let mut waves: Vec<Vec<Piece>> = Vec::new();
    for (index, &owner) in group.members.iter().enumerate() {
        let mut rest = Span::share(index, group.members.len());
        for wave in 0.. {
            let (holders, ends): (_, Vec<_>) =
                children.iter().map(|child| child.holder(rest.from)).unzip();
            let to = ends.into_iter().fold(rest.to, u32::min);
            waves.resize_with(waves.len().max(wave + 1), Vec::new);
            waves[wave].push(Piece { span: Span { from: rest.from, to }, owner, holders });
            rest.from = to;
            if to == rest.to {
                break;
            }
        }
    }
    waves
}

/// The pieces of a wave that `rank` holds for other owners, starting after its own.
fn held(wave: &[Piece], rank: u32) -> impl DoubleEndedIterator<Item = &Piece> {
    let (before, after) =
        wave.split_at(wave.iter().position(|piece| piece.owner == rank).unwrap_or(0));
    after
        .iter()
        .chain(before)
        .filter(move |piece| piece.owner != rank && piece.holders.contains(&rank))
}

fn holders_but(piece: &Piece, rank: u32) -> impl Iterator<Item = Place> {
    down(piece.holders.iter().copied().filter(move |&holder| holder != rank))
}

pub(super) fn build(b: &mut Builder, radix: u32) {
    let mut up = Hierarchy::of_reduction(b.topology, radix);
    let back = Hierarchy::of_domains(b.topology, radix);
    let height = up.height();
    up.layers[height][0].members.clone_from(&back.layers[back.height()][0].members);
    let everyone = b.request.kind == Kind::AllReduce;

    // Where all groups of a layer are alike there is one wave, and every rank takes every stage.
    let members =
        |layer: &Vec<Group>| layer.iter().map(|group| group.members.clone()).collect::<Vec<_>>();
    let even = |layer: &Vec<Group>| {
        layer.iter().all(|group| group.members.len() == layer[0].members.len())
    };
    b.plan.pipelined = up.layers.iter().all(even)
        && up.layers.iter().map(members).eq(back.layers.iter().map(members));
    b.plan.hops = (height + if everyone { back.height() } else { 1 }) as u32;
    let sizes =
        up.layers.iter().chain(&back.layers).flatten().map(|group| group.members.len() as u32);
    b.plan.shares = sizes.filter(|&size| size > 1).min().unwrap_or(1);
    if height > 1 {
        b.keep_partials_of(up.layers[1].len());
    }
    if height > 1 && b.plan.pipelined {
        // A rank's later shares lie within its first.
        let members = &up.merge_of(1, b.rank).0.members;
        let position = members.iter().position(|&member| member == b.rank).unwrap_or(0);
        let share = Span::share(position, members.len());
        b.narrow_scratch(share, members.len() as u32, height as u32);
    }
    if b.plan.hops > 2 || !b.plan.pipelined {
        b.plan.volume = 3;
    }

    for layer in 1..=height {
        fold_layer(b, &up, layer);
    }
    if everyone {
        for layer in (1..=back.height()).rev() {
            spread_layer(b, &back, layer);
        }
    }
}

fn fold_layer(b: &mut Builder, hierarchy: &Hierarchy, layer: usize) {
    let (rank, root) = (b.rank, b.request.root);
    let (group, children, own) = hierarchy.merge_of(layer, rank);
    let top = layer == hierarchy.height();
    let gathers = top && b.request.kind == Kind::Reduce;
    if children.len() == 1 && !top {
        return;
    }
    for wave in waves(group, children) {
        for piece in held(&wave, rank) {
            b.span = piece.span;
            b.contribute(own, 0, [piece.owner]);
        }
        b.stage += 1;
        if let Some(piece) = wave.iter().find(|piece| piece.owner == rank) {
            b.span = piece.span;
            let sources = children
                .iter()
                .zip(&piece.holders)
                .map(|(child, &holder)| b.contribution(child, holder, 0));
            let sources = sources.collect();
            if !top {
                b.fold(sources, Output::Partial, [Place::Scratch]);
            } else if gathers && rank != root {
                b.fold(sources, Output::Final, down([root]));
            } else if !gathers && b.plan.pipelined {
                b.fold(
                    sources,
                    Output::Final,
                    [Place::Output(0)].into_iter().chain(holders_but(piece, rank)),
                );
            } else {
                b.fold(sources, Output::Final, [Place::Output(0)]);
            }
        }
        if gathers && rank == root {
            b.stage += 1;
            for piece in wave.iter().filter(|piece| piece.owner != root) {
                b.span = piece.span;
                b.copy(Place::Peer(piece.owner, Track::Down), [Place::Output(0)]);
            }
        }
    }
}

fn spread_layer(b: &mut Builder, hierarchy: &Hierarchy, layer: usize) {
    let rank = b.rank;
    let (group, children, _) = hierarchy.merge_of(layer, rank);
    let sent_by_the_fold = b.plan.pipelined && layer == hierarchy.height();
    for wave in waves(group, children) {
        if let Some(piece) = wave.iter().find(|piece| piece.owner == rank && !sent_by_the_fold) {
            b.span = piece.span;
            b.copy(Place::Output(0), holders_but(piece, rank));
        }
        b.stage += 1;
        for piece in held(&wave, rank).rev() {
            b.span = piece.span;
            b.copy(Place::Peer(piece.owner, Track::Down), [Place::Output(0)]);
        }
    }
}
