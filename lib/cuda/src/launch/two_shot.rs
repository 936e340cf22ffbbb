//! Launching the two-shot kernel, in which each rank folds a share of a reduction.

use allfold_plan::{Call, Lowering};

use super::Launcher;
use crate::Result;
use crate::geometry::Geometry;
use crate::layout::{OneShot, ROW_BYTES, TWO_SHOT_THREADS, TwoShot, WARP};
use crate::stream::Target;

/// A thread block's part of a share before another block is added.
const BLOCK_BYTES: usize = 2 << 10;

/// How a call is cut. It is the same on every rank.
#[derive(Clone, Copy, Debug)]
struct Shares {
    input_bytes: usize,
    /// What one rank folds.
    bytes: usize,
    /// The most that one thread block takes of that.
    block_bytes: usize,
    /// The same, in units of what one warp moves at a time.
    tiles: usize,
}

impl Shares {
    #[inline]
    fn of(call: &Call, second_hop: bool, geometry: &Geometry) -> Self {
        let input_bytes = call.kind.blocks(true, geometry.ranks).0 as usize * call.block_bytes();
        let bytes = match second_hop {
            true => {
                input_bytes.div_ceil(geometry.ranks as usize).next_multiple_of(ROW_BYTES as usize)
            }
            false => call.block_bytes(),
        };
        let tile_bytes = geometry.two_shot_tile_bytes();
        let room = geometry.two_shot_buffer_bytes as usize >> u8::from(second_hop);
        let least = bytes.div_ceil(geometry.one_shot_blocks as usize).max(BLOCK_BYTES);
        let tiles = least.div_ceil(tile_bytes).min(room / tile_bytes);
        Self { input_bytes, bytes, block_bytes: tiles * tile_bytes, tiles }
    }

    fn blocks(&self) -> u32 {
        self.bytes.div_ceil(self.block_bytes) as u32
    }
}

impl Launcher {
    /// # Safety
    /// As for [`Self::launch`]. The lowering is the planner's for the call.
    pub(super) unsafe fn launch_two_shot(
        &mut self,
        call: &Call,
        lowering: Lowering,
        target: Target,
    ) -> Result<()> {
        let (geometry, second_hop) = (&self.rig.geometry, lowering.second_hop);
        let shares = Shares::of(call, second_hop, geometry);
        let (bytes, input_bytes) = (shares.bytes as u32, shares.input_bytes as u32);
        let input_stride = if bytes < input_bytes { bytes } else { 0 };
        let last_share = input_bytes.saturating_sub((geometry.ranks - 1) * input_stride);
        let plain = |start: usize| if start.is_multiple_of(16) { last_share } else { 0 };
        let arguments = TwoShot {
            one_shot: OneShot {
                bytes,
                input_stride,
                output_stride: if second_hop { bytes } else { 0 },
                block_words: shares.block_bytes as u32 / 8,
                ..self.meeting(call, lowering, target)
            },
            input_bytes,
            buffers: geometry.vectors() - geometry.packets(),
            buffer_bytes: geometry.two_shot_buffer_bytes,
            plain_input: plain(call.input.addr() | input_stride as usize),
            plain_output: plain(call.output.addr()),
            tile_bytes: (shares.block_bytes / shares.tiles) as u32,
        };
        // One more warp compares the fingerprints while the rest wait for data.
        let threads = ((shares.tiles as u32 + 1) * WARP).min(TWO_SHOT_THREADS);
        // SAFETY: the caller's promise.
        unsafe {
            self.launch_meeting(&arguments, shares.blocks(), threads, shares.blocks(), target)
        }
    }
}

#[cfg(test)]
mod tests {
    use allfold_fold::{DataType, Operator};
    use allfold_plan::Kernel::{self, OneShot, TwoShot};
    use allfold_plan::{Kind, Planner, Topology};

    use super::*;
    use crate::geometry::{Mode, Share};
    use crate::layout::WAYS;

    fn floats(kind: Kind, bytes: usize) -> Call {
        Call { kind, count: bytes / 4, data_type: DataType::Float32, ..Call::BARRIER }
    }

    fn planner(geometry: &Geometry, kind: Kind, rank: u32) -> Planner {
        let topology = Topology::new(vec![0; geometry.ranks as usize]);
        Planner::new(
            rank,
            topology,
            geometry.profile(geometry.message_bytes(&Call { kind, ..Call::BARRIER }), true),
        )
    }

    fn kernel(geometry: &Geometry, call: &Call) -> Option<Kernel> {
        let of = |rank| planner(geometry, call.kind, rank).lowering(call).map(|it| it.kernel);
        assert_eq!(of(0), of(geometry.ranks - 1));
        of(0)
    }

    #[test]
    fn a_calls_kernel_does_not_depend_on_the_call_before() {
        let geometry = Geometry::new(Mode::Concurrent, [4; 2], Share::H100, u32::MAX);
        let mut planner = planner(&geometry, Kind::AllReduce, 0);
        let mut changes = [0; 3];
        for bytes in (1..=32).map(|it| it * 12_000) {
            let sum = floats(Kind::AllReduce, bytes);
            let others = [
                floats(Kind::AllReduce, 2 * bytes),
                Call { data_type: DataType::Float64, ..sum },
                Call { operator: Operator::Max, ..sum },
            ];
            for (other, changes) in others.iter().zip(&mut changes) {
                let kernels = [&sum, other].map(|call| planner.lowering(call).map(|it| it.kernel));
                assert_eq!(kernels, [&sum, other].map(|call| kernel(&geometry, call)));
                *changes += u32::from(kernels[0] != kernels[1]);
            }
        }
        assert!(!changes.contains(&0), "{changes:?}");
    }

    #[test]
    fn shares_cover_the_input_with_the_blocks_and_buffers_that_there_are() {
        let mut served = 0;
        for (ranks, blocks) in (1..=WAYS).flat_map(|ranks| [1, 3, 32].map(|most| (ranks, most))) {
            let geometry = Geometry::new(Mode::Concurrent, [ranks; 2], Share::H100, blocks);
            for kind in [Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter] {
                let mut planner = planner(&geometry, kind, 0);
                for call in (4..12 << 20).step_by(4 * 4099).map(|bytes| floats(kind, bytes)) {
                    let Some(Lowering { kernel: TwoShot, second_hop, .. }) =
                        planner.lowering(&call)
                    else {
                        continue;
                    };
                    let shares = Shares::of(&call, second_hop, &geometry);
                    let folders = if shares.bytes < shares.input_bytes { ranks } else { 1 };
                    assert!(folders as usize * shares.bytes >= shares.input_bytes, "{shares:?}");
                    assert!(shares.blocks() <= geometry.one_shot_blocks, "{shares:?}");
                    let held = shares.block_bytes << u8::from(second_hop);
                    assert!(held <= geometry.two_shot_buffer_bytes as usize, "{shares:?}");
                    served += 1;
                }
            }
        }
        assert!(served > 5000, "{served}");
    }

    #[test]
    fn the_planner_takes_the_kernels_that_are_fastest_on_an_h100() {
        let (one, two) = (Some(OneShot), Some(TwoShot));
        for (kind, by_ranks) in [
            (Kind::AllReduce, [[one, two], [one, two], [two, two]]),
            (Kind::Reduce, [[one, two], [one, two], [one, two]]),
            (Kind::ReduceScatter, [[one, two], [one, two], [one, two]]),
            (Kind::AllGather, [[one, one], [one, one], [one, None]]),
            (Kind::Broadcast, [[one, one], [one, None], [one, None]]),
        ] {
            for (ranks, [at_64_kib, at_1_mib]) in [2, 4, 8].into_iter().zip(by_ranks) {
                let geometry = Geometry::new(
                    Mode::Concurrent,
                    [ranks; 2],
                    Share { multiprocessors: 132 / ranks, ..Share::H100 },
                    u32::MAX,
                );
                let (read, written) = kind.blocks(true, ranks);
                let call = |bytes: usize| floats(kind, bytes / read.max(written) as usize);
                let chosen = [0, 1 << 10, 64 << 10, 1 << 20, 16 << 20]
                    .map(|it| kernel(&geometry, &call(it)));
                assert_eq!(chosen, [one, one, at_64_kib, at_1_mib, None], "{kind} among {ranks}");
            }
        }
    }

    #[test]
    fn a_float_sum_takes_one_shot_for_as_long_as_that_is_faster_on_an_h100() {
        for (ranks, kib) in [(2, [256, 384]), (3, [128, 192]), (4, [96, 128]), (8, [48, 64])] {
            let geometry = Geometry::new(Mode::Concurrent, [ranks; 2], Share::H100, 64 / ranks);
            let chosen = kib.map(|it| kernel(&geometry, &floats(Kind::AllReduce, it << 10)));
            assert_eq!(chosen, [Some(OneShot), Some(TwoShot)], "among {ranks}");
        }
    }

    #[test]
    fn every_type_takes_two_shots_but_only_side_by_side() {
        let serves = |call: Call, mode, ranks| {
            kernel(&Geometry::new(mode, [ranks; 2], Share::H100, u32::MAX), &call) == Some(TwoShot)
        };
        let call = floats(Kind::AllReduce, 1 << 20);
        assert!((2..=WAYS).all(|ranks| serves(call, Mode::Concurrent, ranks)));
        assert!(serves(Call { data_type: DataType::Int32, ..call }, Mode::Concurrent, 4));
        assert!(!serves(call, Mode::TimeSliced, 4));
        assert!(!serves(call, Mode::Concurrent, WAYS + 1));
    }
}
