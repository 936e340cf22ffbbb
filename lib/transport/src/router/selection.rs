//! The first choice of a transport for each peer. Both ranks of a pair make it from the same facts.
//!
//! The ranks of one shared-memory domain use shared memory. Others use RDMA if both have ports that
//! can talk to each other, and else TCP.

use allfold_bootstrap::{Bootstrap, Error, Result, TrafficClass, wire};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::rdma::{LocalPort, Reaches};

/// The most bytes of a reason that go to other ranks.
const REASON_BYTES: usize = 255;

/// What each rank tells all others.
#[derive(Serialize, Deserialize)]
struct Offer {
    /// The cores that the rank may run on, one bit each.
    cores: Vec<u8>,
    /// The kinds of address that its RDMA port has, or why it has no port.
    rdma: Result<Reaches, String>,
}

pub(super) struct Selection {
    /// This rank and those that it shares memory with, ascending.
    pub(super) domain: Vec<u32>,
    /// Whether any two ranks of the job share memory.
    pub(super) has_shm_anywhere: bool,
    /// Whether this host's ranks outnumber the cores that they may use between them.
    pub(super) crowded: bool,
    pub(super) port: Option<LocalPort>,
    pub(super) by_rdma: Vec<(u32, Reaches)>,
    pub(super) by_tcp: Vec<u32>,
}

impl Selection {
    /// Collective.
    pub(super) fn agree(bootstrap: &Bootstrap, class: TrafficClass) -> Result<Self> {
        let (rank, ranks) = (bootstrap.rank(), 0..bootstrap.size());
        let domain_of =
            |peer| if class.stripe().is_some() { peer } else { bootstrap.peer(peer).domain };
        let (domain, remote): (Vec<_>, Vec<_>) =
            ranks.clone().partition(|&peer| domain_of(peer) == domain_of(rank));
        // Domains are numbered without gaps.
        let has_shm_anywhere = ranks.clone().all(|peer| domain_of(peer) + 1 < bootstrap.size());

        let port = LocalPort::open(bootstrap, class, !remote.is_empty());
        let shortened = |reason: &String| wire::shortened(reason, REASON_BYTES).to_owned();
        let rdma = port.as_ref().map(LocalPort::reaches).map_err(shortened);
        let offers = bootstrap.all_gather(&Offer { cores: allowed_cores(), rdma })?;
        let neighbours =
            ranks.filter(|&peer| bootstrap.peer(peer).host == bootstrap.peer(rank).host);
        let crowded = is_crowded(neighbours.map(|peer| &offers[peer as usize].cores[..]));

        let (mut by_rdma, mut by_tcp) = (Vec::new(), Vec::new());
        for peer in remote {
            match common_reaches([rank, peer].map(|end| (end, &offers[end as usize].rdma))) {
                Ok(reaches) => by_rdma.push((peer, reaches)),
                Err(reason) if !allows_tcp(bootstrap, peer) => {
                    return Err(Error::Invalid(no_transport(bootstrap, peer, &reason)));
                }
                Err(reason) => {
                    // The other peers and traffic classes would mostly say the same.
                    if port.is_ok() && by_tcp.is_empty() && class == TrafficClass::Collective {
                        tracing::warn!("{}", falling_back(bootstrap, peer, &reason));
                    }
                    by_tcp.push(peer);
                }
            }
        }
        let (shm, rdma, tcp) = (domain.len() - 1, by_rdma.len(), by_tcp.len());
        tracing::info!(rank, ?class, shm, rdma, tcp, crowded, "peers by transport");
        Ok(Self { domain, has_shm_anywhere, crowded, port: port.ok(), by_rdma, by_tcp })
    }
}

const CORES_BYTES: usize = CpuSet::MAX_CPU / 8;

fn allowed_cores() -> Vec<u8> {
    // The call fails on a host with more cores than a set holds, and such a host is not crowded.
    let Ok(set) = sched_getaffinity(None) else { return vec![u8::MAX; CORES_BYTES] };
    let byte = |byte| (0..8).map(|bit| u8::from(set.is_set(8 * byte + bit)) << bit).sum();
    (0..CORES_BYTES).map(byte).collect()
}

/// Ranks that are pinned see one core each, so only the union of their sets tells.
fn is_crowded<'a>(sets: impl Iterator<Item = &'a [u8]>) -> bool {
    let (mut union, mut ranks) = ([0; CORES_BYTES], 0);
    for set in sets {
        union.iter_mut().zip(set).for_each(|(all, one)| *all |= one);
        ranks += 1;
    }
    ranks > union.iter().map(|byte| byte.count_ones()).sum::<u32>()
}

/// The kinds of address that two ranks' ports both have, or why the ranks cannot use RDMA.
fn common_reaches(ends: [(u32, &Result<Reaches, String>); 2]) -> Result<Reaches, String> {
    let [ours, theirs] = ends
        .map(|(rank, offer)| offer.as_ref().map_err(|reason| format!("at rank {rank}, {reason}")));
    let unlike = "their RDMA ports have no kind of address in common (InfiniBand, IPv4, IPv6)";
    Some(ours? & theirs?).filter(|&common| common != 0).ok_or_else(|| unlike.to_owned())
}

pub(super) fn allows_tcp(bootstrap: &Bootstrap, peer: u32) -> bool {
    [bootstrap.rank(), peer].iter().all(|&end| bootstrap.peer(end).transports.tcp)
}

/// Logs each handshake that ends in a fall back. Only the first gets a warning, because the later
/// ones mostly share its cause.
pub(super) fn fall_back_log(bootstrap: &Bootstrap) -> impl FnMut(u32, &str) + Send + use<> {
    let (bootstrap, mut warned) = (bootstrap.clone(), false);
    move |peer, reason| match (allows_tcp(&bootstrap, peer), std::mem::replace(&mut warned, true)) {
        (true, false) => tracing::warn!("{}", falling_back(&bootstrap, peer, reason)),
        (true, true) => tracing::info!("{}", falling_back(&bootstrap, peer, reason)),
        (false, _) => {}
    }
}

fn falling_back(bootstrap: &Bootstrap, peer: u32, reason: &str) -> String {
    let (rank, peer) = (bootstrap.rank(), bootstrap.describe(peer));
    format!("rank {rank} uses TCP, not RDMA, to {peer}: {reason}")
}

pub(super) fn no_transport(bootstrap: &Bootstrap, peer: u32, reason: &str) -> String {
    format!(
        "no allowed transport leads from rank {} to {}: ALLFOLD_TRANSPORT or NCCL_NET does not \
         allow tcp at both, and there is no RDMA: {reason}",
        bootstrap.rank(),
        bootstrap.describe(peer)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_crowded_only_if_they_outnumber_all_their_cores() {
        let crowded = |sets: &[[u8; 2]]| is_crowded(sets.iter().map(|set| &set[..]));
        assert!(!crowded(&[[1, 0], [2, 0], [0, 1]]));
        assert!(!crowded(&[[3, 0], [3, 0]]));
        assert!(crowded(&[[1, 0], [1, 0]]));
        assert!(crowded(&[[3, 0], [3, 0], [2, 0]]));
    }

    #[test]
    fn two_ranks_see_the_same_obstacle_to_rdma_or_none() {
        let both_ways = |first, second| {
            let seen = common_reaches([(0, &first), (1, &second)]);
            assert_eq!(seen, common_reaches([(1, &second), (0, &first)]));
            seen
        };
        let refusal = Err("rxe0:1 is not active".to_owned());
        assert_eq!(both_ways(Ok(0b110), Ok(0b101)), Ok(0b100));
        assert_eq!(both_ways(Ok(0b110), refusal).unwrap_err(), "at rank 1, rxe0:1 is not active");
        assert!(both_ways(Ok(0b110), Ok(0b001)).unwrap_err().contains("no kind of address"));
    }
}
