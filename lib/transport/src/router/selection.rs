//! The first choice of a transport for each peer. Both ranks of a pair make it from the same facts.
//!
//! The ranks of one shared-memory domain use shared memory. Others use their adapters if those can
//! talk to each other, and else TCP.

use allfold_bootstrap::{Bootstrap, Error, Result, TrafficClass, wire};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use super::adapters::{AdapterOffer, LocalAdapters};
use crate::traffic::Link;

/// The most bytes of a reason that go to other ranks.
const REASON_BYTES: usize = 255;

/// What each rank tells all others.
#[derive(Serialize, Deserialize)]
struct Offer {
    /// The cores that the rank may run on, one bit each.
    cores: Vec<u8>,
    /// Its adapters, or why it has none.
    adapters: Result<AdapterOffer, String>,
}

pub(super) struct Selection {
    /// This rank and those that it shares memory with, ascending.
    pub(super) domain: Vec<u32>,
    /// Whether any two ranks of the job share memory.
    pub(super) has_shm_anywhere: bool,
    /// Whether this host's ranks outnumber the cores that they may use between them.
    pub(super) crowded: bool,
    pub(super) adapters: Option<LocalAdapters>,
    pub(super) by_adapters: Vec<(u32, AdapterOffer)>,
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

        let local = if remote.is_empty() {
            Err(String::new())
        } else {
            LocalAdapters::open(bootstrap, class)
        };
        let link = local.as_ref().ok().map(LocalAdapters::link);
        let shortened = |reason: &String| wire::shortened(reason, REASON_BYTES).to_owned();
        let adapters = local.as_ref().map(LocalAdapters::offer).map_err(shortened);
        let offers = bootstrap.all_gather(&Offer { cores: allowed_cores(), adapters })?;
        let neighbours =
            ranks.filter(|&peer| bootstrap.peer(peer).host == bootstrap.peer(rank).host);
        let crowded = is_crowded(neighbours.map(|peer| &offers[peer as usize].cores[..]));

        let (mut by_adapters, mut by_tcp) = (Vec::new(), Vec::new());
        for peer in remote {
            match meet([rank, peer].map(|end| (end, &offers[end as usize].adapters))) {
                Ok(theirs) => by_adapters.push((peer, theirs.clone())),
                Err(reason) if !allows_tcp(bootstrap, peer) => {
                    return Err(Error::Invalid(no_transport(bootstrap, peer, &reason)));
                }
                Err(reason) => {
                    // The other peers and traffic classes would mostly say the same.
                    if let Some(link) = link
                        && by_tcp.is_empty()
                        && class == TrafficClass::Collective
                    {
                        tracing::warn!("{}", falling_back(bootstrap, peer, link, &reason));
                    }
                    by_tcp.push(peer);
                }
            }
        }
        let [rdma, plugin] = [Link::Rdma, Link::Plugin]
            .map(|it| if link == Some(it) { by_adapters.len() } else { 0 });
        let (shm, tcp) = (domain.len() - 1, by_tcp.len());
        tracing::info!(rank, ?class, shm, rdma, tcp, plugin, crowded, "peers by transport");
        Ok(Self { domain, has_shm_anywhere, crowded, adapters: local.ok(), by_adapters, by_tcp })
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

/// The second rank's offer, or why the two cannot use their adapters.
fn meet(ends: [(u32, &Result<AdapterOffer, String>); 2]) -> Result<&AdapterOffer, String> {
    let [ours, theirs] = ends
        .map(|(rank, offer)| offer.as_ref().map_err(|reason| format!("at rank {rank}, {reason}")));
    let (ours, theirs) = (ours?, theirs?);
    ours.meets(theirs).map(|()| theirs).map_err(String::from)
}

pub(super) fn allows_tcp(bootstrap: &Bootstrap, peer: u32) -> bool {
    [bootstrap.rank(), peer].iter().all(|&end| bootstrap.peer(end).transports.tcp)
}

/// Logs each handshake that ends in a fall back. Only the first gets a warning, because the later
/// ones mostly share its cause.
pub(super) fn fall_back_log(
    bootstrap: &Bootstrap,
    link: Link,
) -> impl FnMut(u32, &str) + Send + use<> {
    let (bootstrap, mut warned) = (bootstrap.clone(), false);
    move |peer, reason| match (allows_tcp(&bootstrap, peer), std::mem::replace(&mut warned, true)) {
        (true, false) => tracing::warn!("{}", falling_back(&bootstrap, peer, link, reason)),
        (true, true) => tracing::info!("{}", falling_back(&bootstrap, peer, link, reason)),
        (false, _) => {}
    }
}

fn falling_back(bootstrap: &Bootstrap, peer: u32, link: Link, reason: &str) -> String {
    let (rank, peer) = (bootstrap.rank(), bootstrap.describe(peer));
    let wanted = if link == Link::Plugin { "the network plug-in" } else { "RDMA" };
    format!("rank {rank} uses TCP, not {wanted}, to {peer}: {reason}")
}

pub(super) fn no_transport(bootstrap: &Bootstrap, peer: u32, reason: &str) -> String {
    format!(
        "no allowed transport leads from rank {} to {}: ALLFOLD_TRANSPORT or NCCL_NET does not \
         allow tcp at both, and there is no RDMA or plug-in: {reason}",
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
    fn two_ranks_see_the_same_obstacle_to_their_adapters_or_none() {
        let both_ways = |first, second| {
            let seen = meet([(0, &first), (1, &second)]).map(drop);
            assert_eq!(seen, meet([(1, &second), (0, &first)]).map(drop));
            seen
        };
        let (plugin, refusal) = (
            |name: &str| Ok(AdapterOffer::Plugin(name.into())),
            Err("rxe0:1 is not active".to_owned()),
        );
        assert_eq!(both_ways(plugin("one"), plugin("one")), Ok(()));
        assert_eq!(
            both_ways(plugin("one"), refusal).unwrap_err(),
            "at rank 1, rxe0:1 is not active"
        );
        assert!(
            both_ways(plugin("one"), plugin("other")).unwrap_err().contains("same network plug-in")
        );
    }
}
