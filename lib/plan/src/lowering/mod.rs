//! Running a plan of one round in a GPU kernel that has its shape built in, and so needs neither an
//! interpreter nor fences.
//!
//! A [`Lowering`] is read off a plan's steps, and exists only if the kernel would do just what they
//! say. So what the simulator proves of the plan holds for the kernel. Each lowering is costed from
//! its plan too, and is chosen if that is below the cost of interpreting any plan.

mod shape;

use allfold_fold::{DataType, Operator};

pub use self::shape::{Kernel, Lowering};
use crate::cost::Cost;
use crate::{Algorithm, Call, Plan, Profile, Request, Topology};

/// What one of the kernels can hold, and what it costs beside the interpreter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KernelCost {
    /// The longest message in a plan of one hop, and in a plan of two.
    pub message_bytes: [usize; 2],
    /// The nanoseconds by which it starts and ends sooner.
    pub head_start: f64,
    /// How many times as long it takes to move a byte.
    pub slowdown: f64,
}

/// What a fold for any type and operator changes in a [`KernelCost`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FoldCost {
    /// The nanoseconds by which the other kernels' folds delay their start more.
    pub head_start: f64,
    /// How many times as long again a byte of partial results takes.
    pub slowdown: f64,
}

/// The kernels that a backend has besides its interpreter. The same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kernels {
    /// See [`Kernel::OneShot`].
    pub one_shot: KernelCost,
    /// See [`Kernel::TwoShot`].
    pub two_shot: KernelCost,
    /// What the one-shot kernel costs besides in a reduction that is no [plain sum](Call::is_plain_sum).
    pub general_fold: FoldCost,
}

#[derive(Debug)]
struct Candidate {
    lowering: Lowering,
    most_block_bytes: usize,
    fixed: f64,
    per_byte: f64,
    general_fold: Option<FoldCost>,
}

/// The ways to run one collective with one root.
#[derive(Debug)]
pub(crate) struct Choices {
    lowered: Vec<Candidate>,
    interpreted: Vec<Cost>,
    /// The latest question and its answer. A small call's whole time is its launch.
    latest: Option<((usize, DataType, Operator), Option<Lowering>)>,
}

impl Choices {
    pub(crate) fn new(request: Request, rank: u32, topology: &Topology, profile: &Profile) -> Self {
        let mut choices = Self { lowered: Vec::new(), interpreted: Vec::new(), latest: None };
        let Some(Kernels { one_shot, two_shot, general_fold }) = profile.kernels else {
            return choices;
        };
        let cost = |algorithm| Cost::of(algorithm, request, 1, topology, profile);
        let interpreted = Algorithm::candidates(request.kind, topology, profile.widest_fold);
        choices.interpreted.extend(interpreted.into_iter().map(cost));
        let most_hops = if two_shot.message_bytes[1] > 0 { 2 } else { 1 };
        for algorithm in Algorithm::lowerable(request.kind, topology) {
            let plan = |rank| algorithm.plan(request, rank, topology, profile.limits);
            if plan(0).hops > most_hops {
                continue;
            }
            let plans: Vec<_> = (0..topology.ranks()).map(plan).collect();
            for (kernel, cost) in [(Kernel::OneShot, one_shot), (Kernel::TwoShot, two_shot)] {
                let lowerings = Lowering::of_all(kernel, request.kind, &plans);
                choices.lowered.extend(lowerings.map(|lowerings| {
                    let (lowering, plan) = (lowerings[rank as usize], &plans[0]);
                    let message_bytes = cost.message_bytes[usize::from(lowering.second_hop)];
                    Candidate {
                        lowering,
                        most_block_bytes: message_bytes * plan.shares as usize,
                        fixed: f64::from(plan.hops) * profile.mapped.latency - cost.head_start,
                        per_byte: cost.slowdown * passes(&plans) * profile.mapped.per_byte,
                        general_fold: (kernel == Kernel::OneShot).then_some(general_fold),
                    }
                }));
            }
        }
        choices
    }

    /// The lowering that is cheapest for a call, unless an interpreted plan is cheaper.
    #[inline]
    pub(crate) fn best(&mut self, call: &Call, ranks: u32) -> Option<Lowering> {
        let question = (call.count, call.data_type, call.operator);
        match self.latest {
            Some((asked, answer)) if asked == question => answer,
            _ => self.latest.insert((question, self.compare(call, ranks))).1,
        }
    }

    fn compare(&self, call: &Call, ranks: u32) -> Option<Lowering> {
        let bytes = call.block_bytes();
        let is_general = call.kind.reduces() && !call.is_plain_sum(ranks);
        let time_of = |it: &Candidate| match it.general_fold.filter(|_| is_general) {
            None => it.fixed + bytes as f64 * it.per_byte,
            Some(FoldCost { head_start, slowdown }) => {
                let partial_bytes = call.count * call.data_type.partial_size();
                it.fixed - head_start + partial_bytes as f64 * it.per_byte * slowdown
            }
        };
        let serves = |it: &&Candidate| (1..=it.most_block_bytes).contains(&bytes.max(1));
        let timed = self.lowered.iter().filter(serves).map(|it| (time_of(it), it));
        let (time, best) = timed.min_by(|a, b| a.0.total_cmp(&b.0))?;
        let is_slower = |cost: &Cost| cost.nanoseconds(bytes as u64) >= time;
        self.interpreted.iter().all(is_slower).then_some(best.lowering)
    }
}

/// How many times a block is read or written on the way through one round. No stage overlaps the
/// next there, so each takes as long as its busiest rank.
fn passes(plans: &[Plan]) -> f64 {
    let of_stage = |stage: u32| {
        let of_rank = |plan: &Plan| -> f64 {
            let steps = plan.steps.iter().filter(|step| step.stage == stage);
            steps.map(|step| step.span.fraction() * step.places().count() as f64).sum()
        };
        plans.iter().map(of_rank).fold(0.0, f64::max)
    };
    let last = plans.iter().flat_map(|plan| &plan.steps).map(|step| step.stage).max();
    (0..=last.unwrap_or(0)).map(of_stage).sum()
}
