//! What one round of an algorithm asks of a rank, in multiples of the chunk's bytes.

use std::collections::{HashMap, HashSet};

use allfold_fold::Form;

use crate::{Place, Plan, Topology};

#[derive(Clone, Debug, Default)]
pub(super) struct Load {
    /// Messages to and from other domains, and their bytes.
    pub messages: f64,
    pub network: f64,
    /// All that is read and written.
    pub moved: f64,
    /// The shortest of those messages. Infinite if there is none.
    pub shortest: f64,
    /// For each end of a queue between domains, its longest message.
    pub queue_ends: Vec<f64>,
    /// The ranks at their other ends.
    pub peers: usize,
}

impl Load {
    /// `widening` is how many times larger a partial result is than an element.
    pub(super) fn of(plan: &Plan, rank: u32, topology: &Topology, widening: usize) -> Self {
        let mut load = Self { shortest: f64::INFINITY, ..Self::default() };
        let mut ends: HashMap<(Place, bool), f64> = HashMap::new();
        for step in &plan.steps {
            for (place, form, written) in step.operands() {
                let width = if form == Form::Partial { widening as f64 } else { 1.0 };
                let share = step.span.fraction() * width;
                load.moved += share;
                if place.peer().is_some_and(|peer| !topology.is_mapped(rank, peer)) {
                    load.messages += 1.0;
                    load.network += share;
                    load.shortest = load.shortest.min(share);
                    let longest = ends.entry((place, written)).or_default();
                    *longest = longest.max(share);
                }
            }
        }
        load.peers = ends.keys().map(|(place, _)| place.peer()).collect::<HashSet<_>>().len();
        load.queue_ends = ends.into_values().collect();
        load.queue_ends.sort_by(f64::total_cmp);
        load
    }
}
