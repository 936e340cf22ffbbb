//! The algorithms, each a pure function from a request and a rank to that rank's plan.

mod all_gather;
mod builder;
pub(crate) mod butterfly;
mod direct;
mod hierarchy;
mod rail_tree;
mod reduce_scatter;
mod relay;
mod ring;
mod scan;
mod tree;
mod two_shot;

use std::fmt;

use crate::{Call, Kind, Limits, Plan, Topology};
use builder::{Builder, WIDEST_STEP};

/// What a plan depends on, besides the algorithm and the topology.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    /// The collective.
    pub kind: Kind,
    /// Its root, or 0.
    pub root: u32,
    /// Whether inputs are multiplied before they travel, as only their own rank knows by what.
    pub premultiplied: bool,
}

impl From<&Call> for Request {
    #[inline]
    fn from(call: &Call) -> Self {
        Self { kind: call.kind, root: call.root(), premultiplied: call.is_premultiplied() }
    }
}

/// A way to run a collective. A radix is a power of two: the most sources of one fold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Every block goes straight to the rank that needs it.
    Direct,
    /// Whole chunks are folded up a tree. With one level this is the one-shot algorithm. With a
    /// radix of 4 an all-reduce has no leaders: every rank exchanges at every level.
    Tree {
        /// The most children of a node of the tree.
        radix: u32,
    },
    /// Ranks fold a share of the chunk each, level by level, then gather the shares.
    TwoShot {
        /// The most groups that one level merges.
        radix: u32,
    },
    /// Each block crosses the network once per domain, or per aligned block of ranks in a
    /// reduction.
    ByDomain,
    /// A broadcast is passed on along a tree; a fan-out of 1 makes it a chain.
    Relay {
        /// The most children of a station.
        fan_out: u32,
        /// Whether a station is a domain, whose leader serves its other ranks, or a single rank.
        by_domain: bool,
    },
    /// Each rank folds a part for its cell, and that part goes up a tree of cells and comes back.
    RailTree {
        /// The most children of a node of the tree.
        radix: u32,
        /// Which cells lead. An executor gives each of its channels another turn.
        turn: u32,
    },
    /// Blocks pass from domain to domain.
    Ring,
}

impl Algorithm {
    /// The algorithms that can run `kind`, without those that `topology` makes equal to another.
    pub fn candidates(kind: Kind, topology: &Topology, widest_fold: u32) -> Vec<Self> {
        let ranks = topology.ranks();
        let radices = [64, 16, 8]
            .into_iter()
            .filter(|&radix| radix == 8 || radix <= widest_fold && radix / 2 < ranks);
        let butterfly = butterfly::suits(kind, topology, widest_fold).then_some(butterfly::RADIX);
        let trees = radices.clone().chain(butterfly).map(|radix| Self::Tree { radix });
        let has_domains = topology.domains().len() > 1 && topology.largest_domain() > 1;
        match kind {
            Kind::Barrier => trees.collect(),
            Kind::AllReduce | Kind::Reduce => {
                trees.chain(radices.map(|radix| Self::TwoShot { radix })).collect()
            }
            Kind::AllGather | Kind::ReduceScatter if has_domains => {
                vec![Self::Direct, Self::ByDomain]
            }
            Kind::Broadcast => {
                // Between domains, a tree of ranks would cross the network more often than it must.
                let of_ranks = (topology.domains().len() == 1 && ranks > 4).then_some((3, false));
                let shapes = [(8, true), (2, true), (1, true), (1, false)].into_iter();
                let relay = |(fan_out, by_domain)| Self::Relay { fan_out, by_domain };
                shapes.chain(of_ranks).map(relay).collect()
            }
            Kind::Scan | Kind::ExclusiveScan => vec![Self::Tree { radix: 8 }],
            Kind::Send | Kind::Receive => Vec::new(),
            _ => vec![Self::Direct],
        }
    }

    /// Those that may have the shape of a [kernel](crate::Kernel), which folds all ranks in one step.
    pub fn lowerable(kind: Kind, topology: &Topology) -> Vec<Self> {
        let radix = topology.ranks().next_power_of_two().max(8);
        match kind {
            Kind::Barrier => vec![Self::Tree { radix }],
            Kind::AllReduce | Kind::Reduce => vec![Self::Tree { radix }, Self::TwoShot { radix }],
            _ => Self::candidates(kind, topology, radix),
        }
    }

    /// The candidates for an executor with [channels](crate::Channels), in several domains.
    pub fn across_hosts(kind: Kind, topology: &Topology, widest_fold: u32) -> Vec<Self> {
        let mut all = Self::candidates(kind, topology, widest_fold);
        let cells = hierarchy::equal_cells(topology).len();
        let radices = [16, 8, 4].into_iter().filter(|&it| it == 4 || it as usize / 2 < cells);
        match kind {
            Kind::AllGather => all.push(Self::Ring),
            Kind::AllReduce | Kind::Reduce | Kind::ReduceScatter => {
                all.extend(radices.map(|radix| Self::RailTree { radix, turn: 0 }));
            }
            _ => {}
        }
        // These end with one fold of everything.
        all.retain(|algorithm| match (kind, algorithm) {
            (Kind::ReduceScatter, Self::Direct) => topology.ranks() as usize <= WIDEST_STEP,
            (Kind::ReduceScatter, Self::ByDomain) => {
                hierarchy::cells(topology, reduce_scatter::LARGEST_CELL).len() <= WIDEST_STEP
            }
            _ => true,
        });
        all
    }

    /// The form of it that this channel runs.
    pub fn for_channel(self, kind: Kind, channel: u32) -> Self {
        match self {
            Self::RailTree { radix, .. } if kind != Kind::ReduceScatter => {
                Self::RailTree { radix, turn: channel }
            }
            _ => self,
        }
    }

    /// The plan of `rank`, where this is one of the [candidates](Self::candidates) for the request.
    pub fn plan(self, request: Request, rank: u32, topology: &Topology, limits: Limits) -> Plan {
        let mut builder = Builder::new(self, request, rank, topology, limits);
        match (self, request.kind) {
            (Self::Tree { radix: butterfly::RADIX }, Kind::AllReduce | Kind::Barrier) => {
                butterfly::build(&mut builder);
            }
            (Self::Tree { radix }, Kind::Scan | Kind::ExclusiveScan) => {
                scan::build(&mut builder, radix);
            }
            (Self::Tree { radix }, _) => tree::build(&mut builder, radix),
            (Self::TwoShot { radix }, _) => two_shot::build(&mut builder, radix),
            (Self::Relay { fan_out, by_domain }, _) => {
                relay::build(&mut builder, fan_out, by_domain)
            }
            (Self::ByDomain, Kind::AllGather) => all_gather::build(&mut builder),
            (Self::ByDomain, _) => reduce_scatter::build(&mut builder),
            (Self::RailTree { radix, turn }, _) => rail_tree::build(&mut builder, radix, turn),
            (Self::Ring, _) => ring::build(&mut builder),
            (Self::Direct, _) => direct::build(&mut builder),
        }
        builder.finish()
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Direct => f.write_str("direct"),
            Self::Tree { radix } => write!(f, "tree of radix {radix}"),
            Self::TwoShot { radix } => write!(f, "two-shot of radix {radix}"),
            Self::RailTree { radix, .. } => write!(f, "rail trees of radix {radix}"),
            Self::Ring => f.write_str("ring"),
            Self::ByDomain => f.write_str("by domain"),
            Self::Relay { fan_out, by_domain } => {
                write!(
                    f,
                    "relay between {} with fan-out {fan_out}",
                    if *by_domain { "domains" } else { "ranks" }
                )
            }
        }
    }
}
