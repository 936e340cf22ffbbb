//! Where a call's bytes are, and how they are dealt to the channels of the kernel that runs plans.

use allfold_plan::{Call, Deal, Plan, Schedule, Uneven};
use bytemuck::Zeroable;

use crate::geometry::Geometry;
use crate::layout::Block;

/// A channel with less than this to move costs more in waits than it saves.
const CHANNEL_BYTES: usize = 8 << 10;
/// Between hosts, every channel adds network messages too.
const REMOTE_CHANNEL_BYTES: usize = 128 << 10;

/// What decides how many channels a call takes.
#[derive(Clone, Copy)]
pub(super) enum Dealing<'a> {
    BySize(&'a Plan),
    Planned(&'a Deal),
}

impl Dealing<'_> {
    fn most_channels(self, geometry: &Geometry) -> usize {
        (if let Self::Planned(deal) = self { deal.channels } else { geometry.channels }) as usize
    }
}

pub(super) struct Cut {
    /// In an uneven call, that of the block with the most rounds.
    pub schedule: Schedule,
    pub channels: u32,
    /// The longest chunk of any block.
    pub chunk_bytes: usize,
    /// The size of the larger buffer.
    pub bytes: usize,
    /// The address and the length of the memory that holds the input, and of the output's.
    pub spans: [(u64, u64); 2],
    /// None in an even call.
    pub blocks: Vec<Block>,
}

impl Cut {
    /// # Safety
    /// The call is valid.
    pub(super) unsafe fn new(
        call: &Call,
        dealing: Dealing,
        rank: u32,
        geometry: &Geometry,
    ) -> Self {
        if !call.kind.is_uneven() {
            return Self::even(call, dealing, rank, geometry);
        }
        // SAFETY: the caller's promise.
        let lists = call.block_lists(rank, geometry.ranks).map(|list| unsafe { &*list });
        Self::uneven(&Uneven { call: *call, lists }, dealing, rank, geometry)
    }

    fn even(call: &Call, dealing: Dealing, rank: u32, geometry: &Geometry) -> Self {
        // From what every rank knows, so not from the sizes of this rank's buffers.
        let (read, written) = call.kind.blocks(true, geometry.ranks);
        let bytes = read.max(written) as usize * call.block_bytes();
        let most = dealing.most_channels(geometry);
        let across = |plan: &Plan, workers: usize| {
            (plan.schedule_across(call, workers.clamp(1, most)), workers.clamp(1, most))
        };
        let (schedule, workers) = match dealing {
            Dealing::BySize(plan) => across(plan, bytes.div_ceil(CHANNEL_BYTES)),
            Dealing::Planned(deal) if call.kind.is_uneven() => {
                across(&deal.plans[0], call.block_bytes().div_ceil(REMOTE_CHANNEL_BYTES))
            }
            Dealing::Planned(deal) => (deal.schedule(call), most),
        };
        let (read, written) = call.buffer_bytes(rank, geometry.ranks);
        let spans = [(call.input as u64, read as u64), (call.output as u64, written as u64)];
        let channels = workers.min(schedule.rounds) as u32;
        let chunk_bytes = schedule.chunk * schedule.unit_bytes;
        Self { schedule, channels, chunk_bytes, bytes, spans, blocks: Vec::new() }
    }

    /// Each block is cut as an even call of its size is. Ranks launch different numbers of
    /// channels, but fewer than all only if each round has its own, so a block's two ends use the
    /// same channel for a round.
    fn uneven(uneven: &Uneven, dealing: Dealing, rank: u32, geometry: &Geometry) -> Self {
        let size = uneven.call.data_type.size() as u64;
        let spans = uneven.lists.map(|list| {
            let used = list.iter().filter(|block| block.count > 0);
            let start = used.clone().map(|block| block.start as u64).min().unwrap_or(0);
            let end = used.map(|block| block.start as u64 + block.count as u64 * size).max();
            (start, end.unwrap_or(0) - start)
        });
        let Self { schedule: mut longest, mut chunk_bytes, .. } =
            Self::even(&uneven.call, dealing, rank, geometry);
        let mut blocks = vec![Block::zeroed(); 2 * geometry.ranks as usize];
        for (side, list) in uneven.lists.into_iter().enumerate() {
            for (index, block) in list.iter().enumerate() {
                let call = Call { count: block.count, ..uneven.call };
                let schedule = Self::even(&call, dealing, rank, geometry).schedule;
                blocks[2 * index + side] = Block {
                    offset: if block.count == 0 { 0 } else { block.start as u64 - spans[side].0 },
                    size: schedule.count as u64 | ((schedule.chunk / schedule.align) as u64) << 48,
                };
                chunk_bytes = chunk_bytes.max(schedule.chunk * schedule.unit_bytes);
                longest = if schedule.rounds > longest.rounds { schedule } else { longest };
            }
        }
        let (read, written) = uneven.buffer_bytes();
        let channels = longest.rounds.min(dealing.most_channels(geometry)) as u32;
        Self { schedule: longest, channels, chunk_bytes, bytes: read.max(written), spans, blocks }
    }
}
