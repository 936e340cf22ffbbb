//! Which adapters serve which GPU.
//!
//! A GPU's share follows from the hardware alone, so it is the same in every communicator, and
//! GPUs that are equally near to several adapters divide them.

use std::cmp::Reverse;

use crate::{Distance, Place};

/// The most adapters that one rank stripes over.
pub const MOST_NEAR: usize = 4;

/// An adapter that could be used.
#[derive(Clone, Copy, Debug)]
pub struct Candidate<'a> {
    /// Where it is, unless it is virtual.
    pub place: Option<&'a Place>,
    /// Its speed.
    pub megabits: u32,
}

/// Whom adapters are chosen for.
#[derive(Clone, Copy, Debug)]
pub enum Client<'a> {
    /// A GPU, with all GPUs of its host.
    Gpu(&'a Place, &'a [Place]),
    /// A rank that has no GPU, or one that the tree does not show: the first number counts the
    /// ranks before it on its host, and the second all of that host.
    Rank(usize, usize),
}

/// Places in the list of candidates.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    /// Those to stripe over. There are none only if there are no candidates.
    pub near: Vec<usize>,
    /// The one to fall back to.
    pub spare: Option<usize>,
}

/// Lower is better. A slow adapter for management may be nearer than the fast ones.
fn merits(candidates: &[Candidate], gpu: Option<&Place>) -> Vec<(bool, Distance, Reverse<u32>)> {
    let fastest = candidates.iter().map(|it| it.megabits).max().unwrap_or(0);
    let merit = |candidate: &Candidate| {
        let distance = gpu.zip(candidate.place).map_or(Distance::Sys, |(a, b)| a.distance(b));
        (candidate.megabits < fastest / 2, distance, Reverse(candidate.megabits))
    };
    candidates.iter().map(merit).collect()
}

fn best(candidates: &[Candidate], gpu: Option<&Place>) -> Vec<usize> {
    let merits = merits(candidates, gpu);
    (0..merits.len()).filter(|&index| Some(&merits[index]) == merits.iter().min()).collect()
}

/// Chooses among `candidates` for a client.
pub fn assign(candidates: &[Candidate], client: Client) -> Assignment {
    let gpu = if let Client::Gpu(gpu, _) = client { Some(gpu) } else { None };
    let shared = best(candidates, gpu);
    let (turn, sharers) = match client {
        Client::Gpu(gpu, all) => {
            let rivals = all.iter().filter(|&it| it != gpu && best(candidates, Some(it)) == shared);
            (rivals.clone().filter(|&rival| rival < gpu).count(), rivals.count() + 1)
        }
        Client::Rank(turn, ranks) => (turn, ranks),
    };
    let [first, end] = [turn, turn + 1].map(|turn| turn * shared.len() / sharers);
    let near: Vec<_> =
        shared.into_iter().skip(first).take((end - first).clamp(1, MOST_NEAR)).collect();
    // The search starts behind the share, so that neighbours fall back to different adapters.
    let (merits, start) = (merits(candidates, gpu), near.last().map_or(0, |last| last + 1));
    let others = (start..merits.len()).chain(0..start).filter(|index| !near.contains(index));
    Assignment { spare: others.min_by_key(|&index| merits[index]), near }
}
