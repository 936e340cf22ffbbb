//! The sizes and inputs of the calls that the checks try.

use allfold::DataType;
pub(crate) use allfold_test_kit::{Case, Image, RankSet, Rng};

use crate::scale::scaled;

/// A sum that is zero-copy on registered buffers even when [`scaled`], being too long for the two-shot kernel.
pub(crate) fn zero_copy(count: usize) -> Case {
    Case { data_type: DataType::Int32, ..Case::sum(scaled(count)) }
}

/// A collective whose largest buffer has up to about `most` bytes, as [`length`] draws them.
pub(crate) fn random(rng: &mut Rng, ranks: usize, most: usize) -> Case {
    let bytes = length(rng, most);
    Case::random_of_size(rng, ranks, bytes)
}

/// Up to `most`, [`scaled`]. Half are in the top few powers of two, where the kernels change.
pub(crate) fn length(rng: &mut Rng, most: usize) -> usize {
    let most = scaled(most);
    let shift = if rng.bool() { rng.u32(..6) } else { rng.u32(..=most.ilog2()) };
    if rng.u8(..4) == 0 { most >> shift } else { rng.usize(..=most >> shift) }
}

/// An image in which each case has inputs of its own from `seed`, so that stale data shows.
pub(crate) fn image(
    cases: &[Case],
    rank: usize,
    ranks: usize,
    layout: &mut Rng,
    seed: u64,
) -> Image {
    let cases = cases.iter().zip(seed << 16..).map(|(&case, seed)| Case { seed, ..case });
    Image::new(&cases.collect::<Vec<_>>(), rank, ranks, layout)
}
