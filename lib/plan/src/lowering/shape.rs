//! Recognising the plans that the one-shot and two-shot kernels carry out.

use allfold_fold::Output;

use crate::{Action, Kind, Place, Plan, Span, Step};

/// A GPU kernel with the shape of a plan built in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Whole blocks of the input go straight to the ranks that store or fold them. A rank sends to
    /// none, to the root or to all, and receives likewise.
    OneShot,
    /// Every rank folds something from each rank: a whole block, or a share whose result it then
    /// sends on.
    TwoShot,
}

/// One rank's plan, as the arguments of a kernel. The masks have a bit for each rank, this one
/// included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lowering {
    /// The kernel.
    pub kernel: Kernel,
    /// The ranks that get this rank's input (one-shot) or its result (two-shot).
    pub sends: u128,
    /// The ranks whose input this rank gets (one-shot), or the peers whose result it gets
    /// (two-shot).
    pub receives: u128,
    /// Whether this rank folds.
    pub folds: bool,
    /// Whether ranks fold shares, and the results travel on.
    pub second_hop: bool,
}

impl Lowering {
    /// The lowering of every rank's plan, by rank, if the kernel can run them all.
    pub fn of_all(kernel: Kernel, kind: Kind, plans: &[Plan]) -> Option<Vec<Self>> {
        let ranks =
            u32::try_from(plans.len()).ok().filter(|ranks| (1..=u128::BITS).contains(ranks))?;
        let lower = |(plan, rank): (&Plan, u32)| {
            let reader = Reader { kind, rank, ranks, root: plan.root, steps: &plan.steps };
            match (kernel, plan.hops) {
                _ if plan.widens || kind.is_uneven() => None,
                (Kernel::OneShot, 0 | 1) => reader.one_shot(),
                (Kernel::TwoShot, 1) => reader.whole_fold(),
                (Kernel::TwoShot, 2) => reader.two_shot(),
                _ => None,
            }
        };
        plans.iter().zip(0..).map(lower).collect()
    }
}

struct Reader<'a> {
    kind: Kind,
    rank: u32,
    ranks: u32,
    root: u32,
    steps: &'a [Step],
}

/// Adds a rank to a mask. A kernel does each thing once, so that fails if it is there.
fn add(mask: &mut u128, rank: u32) -> Option<()> {
    (*mask & 1 << rank == 0).then(|| *mask |= 1 << rank)
}

fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

impl Reader<'_> {
    fn all(&self) -> u128 {
        u128::MAX >> (u128::BITS - self.ranks)
    }

    /// The block of the input that the kernels give to `rank`.
    fn input_for(&self, rank: u32) -> Place {
        Place::Input(if self.kind.blocks(true, self.ranks).0 > 1 { rank } else { 0 })
    }

    /// The block of the output that the kernels fill from `rank`.
    fn output_from(&self, rank: u32) -> Place {
        Place::Output(if self.kind.blocks(true, self.ranks).1 > 1 { rank } else { 0 })
    }

    /// Whether a step folds every rank's input, in rank order.
    fn folds_all(&self, step: &Step) -> bool {
        let is_from = |place: Place, rank| match rank == self.rank {
            true => place == self.input_for(rank),
            false => place.peer() == Some(rank),
        };
        step.action == Action::Fold(Output::Final)
            && step.sources.len() == self.ranks as usize
            && step
                .sources
                .iter()
                .zip(0..)
                .all(|(it, rank)| is_from(it.place, rank) && it.level == 0)
    }

    /// The rank that a destination belongs to, where `local` is this rank's.
    fn receiver(&self, destination: Place, local: Place) -> Option<u32> {
        destination.peer().or((destination == local).then_some(self.rank))
    }

    fn one_shot(&self) -> Option<Lowering> {
        let (mut sends, mut receives, mut folds) = (0, 0, false);
        for step in self.steps {
            require(step.span == Span::WHOLE)?;
            let source = step.sources[0].place;
            if step.action != Action::Copy {
                require(self.folds_all(step) && step.destinations == [Place::Output(0)])?;
                require(receives == 0)?;
                add(&mut sends, self.rank)?;
                (receives, folds) = (self.all(), true);
            } else if let Some(peer) = source.peer() {
                require(step.destinations == [self.output_from(peer)])?;
                add(&mut receives, peer)?;
            } else {
                for &destination in &step.destinations {
                    let to = self.receiver(destination, self.output_from(self.rank))?;
                    require(source == self.input_for(to))?;
                    add(&mut sends, to)?;
                    if to == self.rank {
                        add(&mut receives, to)?;
                    }
                }
            }
        }
        require([sends, receives].iter().all(|it| [0, 1 << self.root, self.all()].contains(it)))?;
        Some(Lowering { kernel: Kernel::OneShot, sends, receives, folds, second_hop: false })
    }

    /// The two-shot kernel's first hop alone: every rank sends to all, and keeps what it folds.
    fn whole_fold(&self) -> Option<Lowering> {
        let one_shot = self.one_shot().filter(|it| it.folds && it.sends == self.all())?;
        Some(Lowering { kernel: Kernel::TwoShot, sends: 1 << self.rank, receives: 0, ..one_shot })
    }

    fn two_shot(&self) -> Option<Lowering> {
        require(self.kind.blocks(true, self.ranks) == (1, 1))?;
        let (mut scattered, mut sends, mut receives) = (0, 0, 0);
        for step in self.steps {
            let owner = match (step.action, step.sources[0].place, &step.destinations[..]) {
                (Action::Copy, Place::Input(0), &[Place::Peer(peer, _)]) => {
                    add(&mut scattered, peer).map(|()| peer)?
                }
                (Action::Copy, Place::Peer(peer, _), [Place::Output(0)]) => {
                    add(&mut receives, peer).map(|()| peer)?
                }
                (.., destinations) => {
                    require(self.folds_all(step))?;
                    for &destination in destinations {
                        add(&mut sends, self.receiver(destination, Place::Output(0))?)?;
                    }
                    add(&mut scattered, self.rank).map(|()| self.rank)?
                }
            };
            require(step.span == Span::share(owner as usize, self.ranks as usize))?;
        }
        let lowering =
            Lowering { kernel: Kernel::TwoShot, sends, receives, folds: true, second_hop: true };
        (scattered == self.all()).then_some(lowering)
    }
}
