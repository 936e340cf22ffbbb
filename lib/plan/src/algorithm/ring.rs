//! All-gather across many hosts, in which a rank has just two peers on the network.
//!
//! The ranks at one position of every domain form a ring. Each passes the blocks of that ring on,
//! and hands them to its neighbours. Where domains differ in size, all ranks form one ring.

use super::builder::{Builder, down};
use crate::{Place, Track};

pub(super) fn build(b: &mut Builder) {
    let (rank, domains) = (b.rank, b.topology.domains());
    let is_even = domains.iter().all(|domain| domain.len() == domains[0].len());
    let width = if is_even { domains[0].len() } else { 1 };
    let stations: Vec<_> = domains.iter().flat_map(|domain| domain.chunks(width)).collect();
    let home = stations.iter().position(|station| station.contains(&rank)).unwrap_or(0);
    let position = stations[home].partition_point(|&other| other < rank);
    let behind = |distance: usize| stations[(home + stations.len() - distance) % stations.len()];
    let neighbours = || stations[home].iter().copied().filter(move |&other| other != rank);
    b.plan.hops = stations.len() as u32;
    b.plan.pipelined = false;
    b.plan.volume = 3;

    let (previous, next) = (behind(1)[position], behind(stations.len() - 1)[position]);
    for distance in 0..stations.len() {
        let owners = behind(distance);
        let source = if distance == 0 { Place::Input(0) } else { Place::Peer(previous, Track::Up) };
        let onward = (distance + 1 < stations.len()).then_some(Place::Peer(next, Track::Up));
        let output = [Place::Output(owners[position])].into_iter();
        b.copy(source, output.chain(onward).chain(down(neighbours())));
        b.stage += 1;
        for (&owner, &peer) in owners.iter().zip(stations[home]).filter(|it| *it.1 != rank) {
            b.copy(Place::Peer(peer, Track::Down), [Place::Output(owner)]);
        }
    }
}
