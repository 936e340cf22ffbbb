//! Which ranks are joined by mapped links.

use std::collections::HashMap;

/// The ranks of a communicator, in *nodes*: sets of ranks that load and store each other's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    node_of_rank: Vec<u32>,
    nodes: Vec<Vec<u32>>,
}

impl Topology {
    /// Ranks with equal labels share a node. Nodes are renumbered in the order of their first ranks.
    pub fn new(labels: impl IntoIterator<Item = u32>) -> Self {
        let mut numbers = HashMap::new();
        let mut topology = Self { node_of_rank: Vec::new(), nodes: Vec::new() };
        for (rank, label) in (0..).zip(labels) {
            let node = *numbers.entry(label).or_insert_with(|| {
                topology.nodes.push(Vec::new());
                topology.nodes.len() as u32 - 1
            });
            topology.nodes[node as usize].push(rank);
            topology.node_of_rank.push(node);
        }
        topology
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.node_of_rank.len() as u32
    }

    /// Each node's ranks, ascending.
    pub fn nodes(&self) -> &[Vec<u32>] {
        &self.nodes
    }

    /// The index in [`Self::nodes`] of a rank's node.
    pub fn node_of(&self, rank: u32) -> usize {
        self.node_of_rank[rank as usize] as usize
    }

    /// Whether two ranks share a node.
    pub fn is_mapped(&self, a: u32, b: u32) -> bool {
        self.node_of(a) == self.node_of(b)
    }

    /// Whether some node's ranks are not consecutive, which makes reductions cross the network more.
    pub fn is_scattered(&self) -> bool {
        self.nodes.iter().any(|ranks| ranks.windows(2).any(|pair| pair[0] + 1 != pair[1]))
    }

    pub(crate) fn largest_node(&self) -> u32 {
        self.nodes.iter().map(Vec::len).max().unwrap_or(0) as u32
    }
}
