//! All-gather by node: a block goes to one rank of each other node, which hands it to its neighbours.

use super::builder::{Builder, down};
use crate::{Place, Track};

pub(super) fn build(b: &mut Builder) {
    let (rank, nodes, home) = (b.rank, b.topology.nodes(), b.topology.node_of(b.rank));
    let node = &nodes[home];
    let position = node.partition_point(|&other| other < rank);
    let neighbours = || node.iter().copied().filter(move |&other| other != rank);
    let (before, after) = (&nodes[..home], &nodes[home + 1..]);
    b.plan.hops = 2;
    b.plan.pipelined = false;
    b.plan.volume = 2;

    let gateways = after
        .iter()
        .chain(before)
        .map(|other| Place::Peer(other[position % other.len()], Track::Up));
    b.copy(
        Place::Input(0),
        [Place::Output(rank)].into_iter().chain(gateways).chain(down(neighbours())),
    );
    // Each pass brings in one block per rank of this node, so no link holds more than one message.
    let passes = after.iter().chain(before).rev().flat_map(|other| other.chunks(node.len()));
    for (pass, owners) in [node.as_slice()].into_iter().chain(passes).enumerate() {
        if let Some(&owner) = owners.get(position).filter(|_| pass > 0) {
            b.stage += 1;
            b.copy(
                Place::Peer(owner, Track::Up),
                [Place::Output(owner)].into_iter().chain(down(neighbours())),
            );
        }
        b.stage += 1;
        for (&owner, &gateway) in owners.iter().zip(node).filter(|&(_, &gateway)| gateway != rank) {
            b.copy(Place::Peer(gateway, Track::Down), [Place::Output(owner)]);
        }
    }
}
