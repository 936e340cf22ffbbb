//! Which ranks are joined by mapped links.

use std::collections::HashMap;

/// The ranks of a communicator, in *domains*: sets of ranks that load and store each other's
/// memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    domain_of_rank: Vec<u32>,
    domains: Vec<Vec<u32>>,
}

impl Topology {
    /// Ranks with equal labels share a domain. Domains are renumbered in the order of their first
    /// ranks.
    pub fn new(labels: impl IntoIterator<Item = u32>) -> Self {
        let mut numbers = HashMap::new();
        let mut topology = Self { domain_of_rank: Vec::new(), domains: Vec::new() };
        for (rank, label) in (0..).zip(labels) {
            let domain = *numbers.entry(label).or_insert_with(|| {
                topology.domains.push(Vec::new());
                topology.domains.len() as u32 - 1
            });
            topology.domains[domain as usize].push(rank);
            topology.domain_of_rank.push(domain);
        }
        topology
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.domain_of_rank.len() as u32
    }

    /// Each domain's ranks, ascending.
    pub fn domains(&self) -> &[Vec<u32>] {
        &self.domains
    }

    /// The index in [`Self::domains`] of a rank's domain.
    pub fn domain_of(&self, rank: u32) -> usize {
        self.domain_of_rank[rank as usize] as usize
    }

    /// Whether two ranks share a domain.
    pub fn is_mapped(&self, a: u32, b: u32) -> bool {
        self.domain_of(a) == self.domain_of(b)
    }

    /// Whether some domain's ranks are not consecutive, which makes reductions cross the network
    /// more.
    pub fn is_scattered(&self) -> bool {
        self.domains.iter().any(|ranks| ranks.windows(2).any(|pair| pair[0] + 1 != pair[1]))
    }

    /// The most ranks that any domain has.
    pub fn largest_domain(&self) -> u32 {
        self.domains.iter().map(Vec::len).max().unwrap_or(0) as u32
    }
}
