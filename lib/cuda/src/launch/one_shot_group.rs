//! Launching consecutive small collectives of a group as one kernel, in which they run side by side.

use std::ops::Range;

use allfold_plan::{Call, Kernel, Lowering};
use bytemuck::Zeroable;

use super::one_shot::{meetings_of, small_call};
use super::{Launcher, reduction_of};
use crate::Result;
use crate::layout::{OneShotGroup, Reduction, STAGE_THREADS, SmallCall, WARP};
use crate::stream::Target;

/// The addresses that some calls read, or that they write.
#[derive(Default)]
struct Footprint {
    ranges: Vec<Range<u64>>,
    /// Covers them all. Most groups walk through memory, and so never fall within it.
    hull: Range<u64>,
}

impl Footprint {
    fn overlaps(&self, range: &Range<u64>) -> bool {
        let overlaps = |it: &Range<u64>| it.start.max(range.start) < it.end.min(range.end);
        overlaps(&self.hull) && self.ranges.iter().any(overlaps)
    }

    fn add(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            let hull = if self.ranges.is_empty() { &range } else { &self.hull };
            self.hull = hull.start.min(range.start)..hull.end.max(range.end);
            self.ranges.push(range);
        }
    }
}

impl Launcher {
    #[inline]
    fn one_shot_lowering(&mut self, call: &Call) -> Option<Lowering> {
        self.planning.lowering(call).filter(|it| it.kernel == Kernel::OneShot)
    }

    /// Launches the first of `calls`, with as many of the next as give the same results beside it as
    /// after it. Returns how many it launched.
    ///
    /// # Safety
    /// As for [`Self::launch`], for each call.
    pub(super) unsafe fn launch_some(&mut self, calls: &[Call], target: Target) -> Result<usize> {
        if calls.len() == 1 || self.one_shot_lowering(&calls[0]).is_none() {
            // SAFETY: the caller's promise.
            return unsafe { self.launch(&calls[0], target) }.map(|()| 1);
        }
        let (geometry, rank) = (self.rig.geometry, self.rig.context.rank);
        let mut group = OneShotGroup { shared: self.small_calls(target), ..Zeroable::zeroed() };
        let (mut reads, mut writes) = (Footprint::default(), Footprint::default());
        let (shared, mut multiplier) = (&mut group.shared, None);
        for (call, entry) in
            calls.iter().zip(bytemuck::cast_slice_mut::<_, SmallCall>(&mut group.calls))
        {
            let Some(lowering) = self.one_shot_lowering(call) else { break };
            let reduction @ Reduction { scalar, scalar_at, .. } = reduction_of(call);
            let (read, written) = call.buffer_bytes(rank, geometry.ranks);
            let range = |start: u64, bytes: usize| start..start + bytes as u64;
            let factor = range(scalar_at, if scalar_at == 0 { 0 } else { call.data_type.size() });
            let (input, output) =
                (range(call.input as u64, read), range(call.output as u64, written));
            let has_other_multiplier = call.is_premultiplied()
                && *multiplier.get_or_insert((scalar, scalar_at)) != (scalar, scalar_at);
            if has_other_multiplier
                || reads.overlaps(&output)
                || [&input, &factor, &output].into_iter().any(|it| writes.overlaps(it))
            {
                break;
            }
            reads.add(input);
            reads.add(factor);
            writes.add(output);
            let (meetings, block_words) = meetings_of(call, &geometry);
            *entry = small_call(call, lowering, reduction, block_words, geometry.ranks);
            entry.first_meeting = shared.meetings;
            shared.meetings += meetings as u16;
            shared.count += 1;
        }
        (shared.scalar, shared.scalar_at) = multiplier.unwrap_or_default();
        let (count, blocks) = (shared.count, shared.ring.lanes.min(shared.meetings.into()));
        let threads = STAGE_THREADS + geometry.ranks.next_multiple_of(WARP);
        // SAFETY: the caller's promise.
        unsafe {
            match count {
                0 | 1 => self.launch(&calls[0], target).map(|()| 1),
                _ => self.launch_meeting(&group, blocks, threads, 1, target).map(|()| count.into()),
            }
        }
    }
}
