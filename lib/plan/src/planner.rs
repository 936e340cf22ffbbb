//! Picks and remembers one rank's plan for each collective and size class.

use std::collections::HashMap;
use std::sync::Arc;

use crate::cost::Cost;
use crate::lowering::Choices;
use crate::{Algorithm, Call, Kind, Lowering, Plan, Profile, Request, Topology};

/// Class `c` holds the blocks of more than `2^(c-1)` and at most `2^c` bytes.
const CLASSES: usize = Call::BYTE_LIMIT.ilog2() as usize + 1;
/// Partial results 1, 2 or 4 times as large as elements, each pre-multiplied or not.
const VARIANTS: usize = 6;

/// One rank's plans. A call like the last of its kind and size class costs one table look-up.
#[derive(Debug)]
pub struct Planner {
    rank: u32,
    topology: Topology,
    profile: Profile,
    /// By kind, variant and class: the plan last used, whose algorithm holds for every root.
    recent: Vec<Option<Arc<Plan>>>,
    costs: HashMap<(Kind, usize), Vec<(Algorithm, Cost)>>,
    plans: HashMap<(Algorithm, Request), Arc<Plan>>,
    /// By kind and root, where the profile has kernels.
    choices: Vec<Option<Choices>>,
}

impl Planner {
    /// A planner for `rank`. All ranks must give the same topology and profile.
    pub fn new(rank: u32, topology: Topology, profile: Profile) -> Self {
        let recent = vec![None; Kind::ALL.len() * VARIANTS * CLASSES];
        let requests = profile.kernels.map_or(0, |_| Kind::ALL.len() * topology.ranks() as usize);
        let (costs, plans, choices) = (HashMap::new(), HashMap::new(), (0..requests).map(|_| None));
        Self { rank, topology, profile, recent, costs, plans, choices: choices.collect() }
    }

    /// The topology that plans are made for.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The plan for a valid collective call. Plans live as long as the planner.
    ///
    /// # Panics
    /// On a send or receive, which needs no plan.
    #[inline]
    pub fn plan(&mut self, call: &Call) -> &Arc<Plan> {
        let variant = variant_of(call);
        let class = call.block_bytes().next_power_of_two().trailing_zeros() as usize;
        let slot = (call.kind as usize * VARIANTS + variant) * CLASSES + class;
        if self.recent[slot].as_ref().is_none_or(|plan| plan.root != call.root()) {
            self.recent[slot] = Some(self.choose(call.into(), variant, class));
        }
        self.recent[slot].as_ref().expect("the slot was just filled")
    }

    /// The kernel that runs a valid collective call sooner than an interpreter of
    /// [`plan`](Self::plan) would, if there is one.
    #[inline]
    pub fn lowering(&mut self, call: &Call) -> Option<Lowering> {
        let Self { rank, topology, profile, choices, .. } = self;
        let index = call.kind as usize * topology.ranks() as usize + call.root() as usize;
        // The kernels send inputs as they are, and the multipliers beside them.
        let request = || Request { premultiplied: false, ..call.into() };
        choices
            .get_mut(index)?
            .get_or_insert_with(|| Choices::new(request(), *rank, topology, profile))
            .best(call, topology.ranks())
    }

    /// The nanoseconds that the cost model gives a valid even call, once every rank has started it.
    pub fn estimate(&mut self, call: &Call) -> f64 {
        let bytes = call.block_bytes();
        if call.kind.is_point_to_point() {
            return self
                .profile
                .point_to_point(self.topology.is_mapped(self.rank, call.rank), call);
        }
        let chosen = self.plan(call).algorithm;
        let costs = self.costs[&(call.kind, variant_of(call))].iter();
        costs.filter(|it| it.0 == chosen).map(|it| it.1.nanoseconds(bytes as u64)).sum()
    }

    #[cold]
    fn choose(&mut self, request: Request, variant: usize, class: usize) -> Arc<Plan> {
        let Self { rank, topology, profile, .. } = self;
        let costs = self.costs.entry((request.kind, variant)).or_insert_with(|| {
            let cost = |algorithm| {
                (algorithm, Cost::of(algorithm, request, 1 << (variant / 2), topology, profile))
            };
            Algorithm::candidates(request.kind, topology, profile.widest_fold)
                .into_iter()
                .map(cost)
                .collect()
        });
        let time = |cost: &Cost| cost.nanoseconds(1 << class);
        let &(algorithm, _) = costs
            .iter()
            .min_by(|a, b| time(&a.1).total_cmp(&time(&b.1)))
            .expect("every collective has an algorithm");
        let build = || {
            let (kind, bytes) = (request.kind, 1u64 << class);
            tracing::debug!("rank {rank} plans {kind} of up to {bytes} bytes a block: {algorithm}");
            Arc::new(algorithm.plan(request, *rank, topology, profile.limits))
        };
        Arc::clone(self.plans.entry((algorithm, request)).or_insert_with(build))
    }
}

#[inline]
pub(crate) fn variant_of(call: &Call) -> usize {
    let widening = match call.kind.reduces() {
        true => {
            call.data_type.partial_size().trailing_zeros() - call.data_type.size().trailing_zeros()
        }
        false => 0,
    };
    2 * widening as usize + usize::from(call.is_premultiplied())
}
