//! Launching the one-shot kernels, in which each block goes straight to whoever needs it.

use allfold_plan::{Call, Fingerprint, Lowering, Memory};
use bytemuck::Zeroable;

use super::{Launcher, reduction_of};
use crate::Result;
use crate::geometry::{FEW_RANKS, Geometry};
use crate::layout::{
    FOLDS, GeneralOneShot, ONE_SHOT_THREADS, OneShot, READS_BLOCKS, Reduction, STAGE_THREADS,
    SmallCall, SmallCalls, WARP, WAYS, WRITES_BLOCKS,
};
use crate::status::words_of;
use crate::stream::Target;

/// Words for one meeting before another is added: for each rank, and for all of them together.
const MEETING_WORDS: [u32; 2] = [256, 2048];
/// Up to so many words from over [`FEW_RANKS`], a thread for each is done sooner than one thread
/// for all ranks.
const FEW_WORDS: u32 = 64;

/// A call's meetings, and the words that each moves per peer. They are the same on every rank.
#[inline]
pub(super) fn meetings_of(call: &Call, geometry: &Geometry) -> (u32, u32) {
    let words = (call.block_bytes() as u32).div_ceil(8);
    let usual =
        (MEETING_WORDS[1] / geometry.ranks.next_power_of_two()).clamp(WARP, MEETING_WORDS[0]);
    let meetings = words.div_ceil(usual).clamp(1, geometry.one_shot_blocks);
    (meetings, words.div_ceil(meetings).next_multiple_of(WARP))
}

/// A call for the general kernel, as the first of its launch. Each meeting moves `block_words`.
#[inline]
pub(super) fn small_call(
    call: &Call,
    lowering: Lowering,
    Reduction { data_type, operation, .. }: Reduction,
    block_words: u32,
    ranks: u32,
) -> SmallCall {
    let (read, written) = call.kind.blocks(true, ranks);
    let flags = [(lowering.folds, FOLDS), (read > 1, READS_BLOCKS), (written > 1, WRITES_BLOCKS)];
    SmallCall {
        input: call.input as u64,
        output: call.output as u64,
        bytes: call.block_bytes() as u32,
        block_words: block_words as u16,
        first_meeting: 0,
        kind: (words_of(Fingerprint::of(call, 0, Memory::Device))[1] >> 16) as u16,
        data_type: data_type as u8,
        operation: operation as u8,
        root: call.root() as u8,
        sends: lowering.sends.count_ones() as u8,
        receives: lowering.receives.count_ones() as u8,
        flags: flags.into_iter().map(|(holds, flag)| u8::from(holds) * flag as u8).sum(),
    }
}

impl Launcher {
    /// The arguments that say nothing of how the data is cut.
    #[inline]
    pub(super) fn meeting(&self, call: &Call, lowering: Lowering, target: Target) -> OneShot {
        OneShot {
            context: self.rig.context(target, 0),
            reduction: reduction_of(call),
            fingerprint: words_of(Fingerprint::of(call, 0, Memory::Device)),
            input: call.input as u64,
            output: call.output as u64,
            endpoints: self.packets,
            sends: lowering.sends as u32,
            receives: lowering.receives as u32,
            ring: self.rig.geometry.ring(),
            ..OneShot::zeroed()
        }
    }

    /// What the general kernel needs besides its calls, of which there are none yet.
    #[inline]
    pub(super) fn small_calls(&self, target: Target) -> SmallCalls {
        SmallCalls {
            context: self.rig.context(target, 0),
            ring: self.rig.geometry.ring(),
            packets: self.rig.geometry.packets(),
            ..SmallCalls::zeroed()
        }
    }

    /// # Safety
    /// As for [`Self::launch`]. The lowering is the planner's for the call.
    #[inline]
    pub(super) unsafe fn launch_one_shot(
        &mut self,
        call: &Call,
        lowering: Lowering,
        target: Target,
    ) -> Result<()> {
        let (geometry, bytes) = (&self.rig.geometry, call.block_bytes() as u32);
        let (ranks, (blocks, block_words)) = (geometry.ranks, meetings_of(call, geometry));
        let is_few = ranks > FEW_RANKS && ranks * bytes.div_ceil(8) <= FEW_WORDS;
        if ranks > WAYS || is_few || call.kind.reduces() && !call.is_plain_sum(ranks) {
            let reduction @ Reduction { scalar, scalar_at, .. } = reduction_of(call);
            let shared = SmallCalls { scalar, scalar_at, ..self.small_calls(target) };
            let call = small_call(call, lowering, reduction, block_words, ranks);
            let row = bytes.div_ceil(8).min(block_words).next_power_of_two();
            let items = u32::from(call.sends.max(call.receives)) * row;
            // More warps compare the fingerprints while the rest wait for data.
            let threads =
                items.clamp(1, STAGE_THREADS).next_multiple_of(WARP) + ranks.next_multiple_of(WARP);
            let arguments = GeneralOneShot { shared, call };
            // SAFETY: the caller's promise.
            return unsafe { self.launch_meeting(&arguments, blocks, threads, blocks, target) };
        }
        let (read, written) = call.kind.blocks(true, ranks);
        let mut arguments = OneShot {
            bytes,
            input_stride: if read > 1 { bytes } else { 0 },
            output_stride: if written > 1 { bytes } else { 0 },
            block_words,
            ..self.meeting(call, lowering, target)
        };
        arguments.context.flags |= if lowering.folds { FOLDS } else { 0 };
        let threads = (block_words + WARP).min(ONE_SHOT_THREADS);
        // SAFETY: the caller's promise.
        unsafe { self.launch_meeting(&arguments, blocks, threads, blocks, target) }
    }
}
