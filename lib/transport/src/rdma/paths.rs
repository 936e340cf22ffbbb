//! The pairs of ports over which two ranks talk. Pure: both ranks work out the same from their
//! offers.
//!
//! Data is striped over the pairs of their nearest ports. The other pairs stand by, for when none
//! of those works: because a port has gone down, because the fabric joins only the ports of one
//! rail, or because hosts are cabled to each other with no switch.

use serde::{Deserialize, Serialize};

use super::choice::Reaches;

/// The most ports that a rank offers, and the most queue pairs of a connection.
pub(super) const MOST_PORTS: usize = 16;
pub(super) const MOST_PATHS: usize = MOST_STRIPED + MOST_STANDING_BY;
const MOST_STRIPED: usize = 8;
const MOST_STANDING_BY: usize = 3;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct PortOffer {
    /// Its place among all ports of its host. Hosts of one kind are cabled alike.
    pub(super) rail: u16,
    pub(super) reaches: Reaches,
    /// Its best address.
    pub(super) address: u128,
}

/// What a rank tells all others of its ports.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RdmaOffer {
    pub(super) ports: Vec<PortOffer>,
    /// Places among those, as in an [`Assignment`](allfold_topology::Assignment).
    pub(super) near: Vec<usize>,
    pub(super) spare: Option<usize>,
    /// For each pair of ports that data is striped over.
    pub(super) queue_pairs: u8,
    /// Whether ports of different rails may be tried.
    pub(super) crosses_rails: bool,
}

/// One queue pair of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PortPair {
    /// Places in the two offers.
    pub(super) ours: usize,
    pub(super) theirs: usize,
    /// The kinds of address that both have.
    pub(super) reaches: Reaches,
    /// 0 for those that data is striped over. The others are fallen back to in this order.
    pub(super) tier: u8,
    pub(super) is_on_one_rail: bool,
}

impl RdmaOffer {
    /// Whether the two ranks have any path. Both get the same answer.
    pub(crate) fn meets(&self, theirs: &Self) -> bool {
        !between(self, theirs).is_empty()
    }

    /// The paths to a peer, in the order in which it has them too.
    pub(super) fn paths(&self, theirs: &Self, is_lower_rank: bool) -> Vec<PortPair> {
        if is_lower_rank {
            return between(self, theirs);
        }
        let turn = |pair: PortPair| PortPair { ours: pair.theirs, theirs: pair.ours, ..pair };
        between(theirs, self).into_iter().map(turn).collect()
    }

    fn rails(&self, places: impl IntoIterator<Item = usize>) -> impl Iterator<Item = u16> {
        places.into_iter().filter_map(|place| Some(self.ports.get(place)?.rail))
    }
}

fn between(a: &RdmaOffer, b: &RdmaOffer) -> Vec<PortPair> {
    let crosses_rails = a.crosses_rails && b.crosses_rails;
    let pair = |ours: usize, theirs: usize| {
        let (first, second) = (a.ports.get(ours)?, b.ports.get(theirs)?);
        let (reaches, is_on_one_rail) = (first.reaches & second.reaches, first.rail == second.rail);
        let is_allowed =
            reaches != 0 && ours.max(theirs) < MOST_PORTS && (crosses_rails || is_on_one_rail);
        is_allowed.then_some(PortPair { ours, theirs, reaches, tier: 0, is_on_one_rail })
    };
    let on_rail = |rail: u16| {
        let [ours, theirs] = [a, b].map(|it| it.ports.iter().position(|port| port.rail == rail));
        pair(ours?, theirs?)
    };
    let near_rails = || a.rails(a.near.clone()).chain(b.rails(b.near.clone())).filter_map(on_rail);
    let nearest = a.near.iter().cycle().zip(b.near.iter().cycle());
    let nearest = nearest.take(a.near.len().max(b.near.len())).filter_map(|(&x, &y)| pair(x, y));
    let mut striped = distinct(nearest, &[]);
    if striped.is_empty() {
        striped = distinct(near_rails(), &[]);
    }
    striped.truncate(MOST_STRIPED);

    // Ports that a cable joins have a subnet to themselves.
    let closeness =
        |it: &PortPair| (a.ports[it.ours].address ^ b.ports[it.theirs].address).leading_zeros();
    let all = (0..a.ports.len()).flat_map(|x| (0..b.ports.len()).filter_map(move |y| pair(x, y)));
    let closest = all.max_by_key(closeness);
    let closest = closest.filter(|it| striped.iter().all(|near| closeness(near) < closeness(it)));
    let spares = a.spare.zip(b.spare).and_then(|(ours, theirs)| pair(ours, theirs));
    let spare_rails = a.rails(a.spare).chain(b.rails(b.spare)).filter_map(on_rail);
    let standing_by =
        distinct(near_rails().chain(closest).chain(spare_rails).chain(spares), &striped);

    let copies = usize::from(a.queue_pairs.min(b.queue_pairs).max(1));
    let mut paths = striped.repeat(copies.min(MOST_STRIPED / striped.len().max(1)));
    paths.extend(
        (1..).zip(standing_by).take(MOST_STANDING_BY).map(|(tier, it)| PortPair { tier, ..it }),
    );
    paths
}

fn distinct(pairs: impl Iterator<Item = PortPair>, taken: &[PortPair]) -> Vec<PortPair> {
    let mut distinct = Vec::new();
    for pair in pairs {
        if !taken.contains(&pair) && !distinct.contains(&pair) {
            distinct.push(pair);
        }
    }
    distinct
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each port has its rail's subnet, unless `subnets` gives it another.
    fn offer(host: u128, subnets: &[u128], near: &[usize], spare: Option<usize>) -> RdmaOffer {
        let port = |(rail, subnet): (u16, &u128)| PortOffer {
            rail,
            reaches: 2,
            address: subnet << 8 | host,
        };
        let ports = (0..).zip(subnets).map(port).collect();
        RdmaOffer { ports, near: near.to_vec(), spare, queue_pairs: 1, crosses_rails: true }
    }

    /// Each path's ports and tier, which must be the same from both ends.
    fn paths(a: &RdmaOffer, b: &RdmaOffer) -> Vec<(usize, usize, u8)> {
        let (ours, theirs) = (a.paths(b, true), b.paths(a, false));
        let ours: Vec<_> = ours.iter().map(|it| (it.ours, it.theirs, it.tier)).collect();
        assert!(theirs.iter().map(|it| (it.theirs, it.ours, it.tier)).eq(ours.iter().copied()));
        assert_eq!([a.meets(b), b.meets(a)], [!ours.is_empty(); 2]);
        ours
    }

    const RAILS: [u128; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

    #[test]
    fn ranks_of_one_rail_stripe_over_their_near_ports_and_keep_a_spare() {
        let [mut a, b] = [1, 2].map(|host| offer(host, &RAILS, &[2, 3], Some(4)));
        assert_eq!(paths(&a, &b), [(2, 2, 0), (3, 3, 0), (4, 4, 1)]);
        a.queue_pairs = 100;
        assert_eq!(paths(&a, &b).len(), 3);
        let b = RdmaOffer { queue_pairs: 100, ..b };
        assert_eq!(paths(&a, &b).iter().filter(|path| path.2 == 0).count(), MOST_STRIPED);
    }

    #[test]
    fn ranks_of_different_rails_can_fall_back_to_either_rail() {
        let (a, mut b) = (offer(1, &RAILS, &[0], Some(1)), offer(2, &RAILS, &[5], Some(4)));
        assert_eq!(paths(&a, &b)[..3], [(0, 5, 0), (0, 0, 1), (5, 5, 2)]);
        b.crosses_rails = false;
        assert_eq!(paths(&a, &b), [(0, 0, 0), (5, 5, 0), (1, 1, 1), (4, 4, 2)]);
    }

    #[test]
    fn hosts_with_no_switch_find_the_cable_between_them() {
        let (a, b) =
            (offer(1, &[12, 13, 14], &[0], Some(1)), offer(4, &[41, 42, 14], &[0], Some(1)));
        assert!(paths(&a, &b).contains(&(2, 2, 1)));
        let b = offer(4, &[14, 42, 43], &[0], Some(1));
        assert!(paths(&a, &b).contains(&(2, 0, 1)));
    }

    #[test]
    fn ports_with_no_kind_of_address_in_common_and_offers_that_lie_give_no_path() {
        let (a, mut b) = (offer(1, &[0], &[0], None), offer(2, &[0], &[0], None));
        b.ports[0].reaches = 1;
        assert_eq!(paths(&a, &b), []);
        assert_eq!(paths(&a, &offer(2, &[], &[3, 99], Some(7))), []);
    }
}
