//! One rank's buffers for some cases, laid out in one piece of memory. A copy of that image can be
//! put anywhere: on the heap, in shared memory or on a GPU.

use std::{ops::Range, ptr};

use allfold_plan::{Block, Call, Scalar};
use fastrand::Rng;

use crate::Case;

/// The bytes on each side of every buffer that a call must leave alone.
const GUARD_BYTES: usize = 256;
const GUARD: u8 = 0xA5;

/// The memory of one rank before its calls, and where each buffer lies in it.
pub struct Image {
    /// The inputs, among guard bytes.
    pub bytes: Vec<u8>,
    rank: usize,
    ranks: usize,
    placed: Vec<Placed>,
}

struct Placed {
    case: Case,
    /// The whole buffer, or in an uneven call each of its blocks.
    input: Vec<Range<usize>>,
    output: Vec<Range<usize>>,
    /// Where the multiplier is, if the call gives its address and not its value.
    scalar: Option<usize>,
    /// Whether the call gives a null pointer for a buffer that has no bytes.
    has_nulls: bool,
}

impl Image {
    /// The image of `rank` of `ranks`. The choices that no other rank needs to know, such as
    /// alignments, come from `layout`.
    pub fn new(cases: &[Case], rank: usize, ranks: usize, layout: &mut Rng) -> Self {
        let mut image = Self { bytes: Vec::new(), rank, ranks, placed: Vec::new() };
        cases.iter().for_each(|&case| image.place(case, None, layout));
        image
    }

    /// The image of one call whose buffers start `skew` bytes past an aligned address.
    pub fn with_skew(case: Case, rank: usize, ranks: usize, skew: usize, layout: &mut Rng) -> Self {
        let mut image = Self::new(&[], rank, ranks, layout);
        image.place(case, Some(skew), layout);
        image
    }

    fn place(&mut self, case: Case, skew: Option<usize>, layout: &mut Rng) {
        let (rank, call) = (self.rank, case.call(ptr::null(), ptr::null_mut(), self.rank));
        let [read, written] = case.counts(rank, self.ranks).map(|counts| {
            Vec::from_iter(counts.into_iter().map(|count| count * case.data_type.size()))
        });
        let mut reserve = |bytes| {
            let skews = [0, 0, case.data_type.size() * layout.usize(..16), layout.usize(..64)];
            let start = self.reserve(bytes, skew.unwrap_or(skews[layout.usize(..4)]));
            start..start + bytes
        };
        // The blocks of an uneven call lie apart, and those of its output in reverse order.
        let mut lay_out = |lengths: &[usize], reversed: bool| match lengths {
            _ if !case.kind.is_uneven() => vec![reserve(lengths.iter().sum())],
            _ if !reversed => lengths.iter().map(|&bytes| reserve(bytes)).collect(),
            _ => {
                let blocks = Vec::from_iter(lengths.iter().rev().map(|&bytes| reserve(bytes)));
                blocks.into_iter().rev().collect()
            }
        };
        // In place, the shorter buffer is this rank's block of the longer.
        let own = |longer: &[Range<usize>]| match case.kind.is_uneven() {
            true => longer[rank].clone(),
            false => {
                let start = longer[0].start + rank * call.block_bytes();
                start..start + call.block_bytes()
            }
        };
        let (input, output) =
            if !case.in_place.contains(rank) || read.is_empty() || written.is_empty() {
                (lay_out(&read, false), lay_out(&written, true))
            } else if read.len() < written.len() {
                let output = lay_out(&written, true);
                (vec![own(&output)], output)
            } else {
                let input = lay_out(&read, false);
                let output =
                    if written.len() < read.len() { vec![own(&input)] } else { input.clone() };
                (input, output)
            };
        spread(&case.input(rank, self.ranks), &input, &mut self.bytes);
        let scalar = (call.is_premultiplied() && layout.bool()).then(|| self.reserve(8, 0));
        scalar.inspect(|&at| self.bytes[at..][..8].copy_from_slice(&case.scalar(rank)));
        self.placed.push(Placed { case, input, output, scalar, has_nulls: layout.bool() });
    }

    fn reserve(&mut self, bytes: usize, skew: usize) -> usize {
        let start = self.bytes.len().next_multiple_of(GUARD_BYTES) + GUARD_BYTES + skew;
        // Unlike `resize`, this is quick in a debug build.
        self.bytes.append(&mut vec![GUARD; start + bytes + GUARD_BYTES - self.bytes.len()]);
        start
    }

    /// The calls, for a copy of the image at the address `base`.
    pub fn calls(&self, base: usize) -> impl Iterator<Item = Call> {
        self.placed.iter().map(move |placed| {
            let address = |buffer: &Range<usize>| match buffer.is_empty() && placed.has_nulls {
                true => ptr::null_mut(),
                false => (base + buffer.start) as *mut u8,
            };
            let mut case = placed.case;
            let [input, output] = [&placed.input, &placed.output].map(|parts| {
                if !case.kind.is_uneven() {
                    return address(&parts[0]);
                }
                let size = case.data_type.size();
                let block =
                    |it: &Range<usize>| Block { start: address(it), count: it.len() / size };
                // Leaked, so that a call lasts without its image.
                Vec::from_iter(parts.iter().map(block)).leak().as_mut_ptr().cast()
            });
            case.count *= usize::from(!case.kind.is_uneven());
            let call = case.call(input, output, self.rank);
            Call { scalar: placed.scalar.map_or(call.scalar, |at| Scalar::At(base + at)), ..call }
        })
    }

    /// The image as the calls must leave it, provided that all ranks have the same seeds.
    pub fn expected(&self) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        for Placed { case, output, .. } in &self.placed {
            // The first rank of an exclusive scan has an output, and gets nothing.
            if let expected @ [_, ..] = &case.expected(self.rank, self.ranks)[..] {
                spread(expected, output, &mut bytes);
            }
        }
        bytes
    }

    /// Whether `copy` still has the calls' inputs.
    pub fn has_its_inputs(&self, copy: &[u8]) -> bool {
        let mut inputs = self.placed.iter().flat_map(|placed| &placed.input);
        inputs.all(|input| copy[input.clone()] == self.bytes[input.clone()])
    }

    /// Whether `copy` differs from the image in the calls' outputs alone.
    pub fn is_intact_outside_outputs(&self, copy: &[u8]) -> bool {
        let mut sorted = Vec::from_iter(self.placed.iter().flat_map(|placed| &placed.output));
        sorted.sort_by_key(|output| output.start);
        let outputs = || sorted.iter();
        let starts = [0].into_iter().chain(outputs().map(|output| output.end));
        let ends = outputs().map(|output| output.start).chain([self.bytes.len()]);
        starts.zip(ends).all(|(start, end)| copy[start..end] == self.bytes[start..end])
    }
}

/// Copies consecutive runs of `bytes` to these `parts` of `memory`.
fn spread(mut bytes: &[u8], parts: &[Range<usize>], memory: &mut [u8]) {
    for part in parts {
        memory[part.clone()].copy_from_slice(bytes.split_off(..part.len()).unwrap());
    }
    assert!(bytes.is_empty(), "the parts are too short");
}
