//! How many blocks, channels and bytes a communicator uses. Every rank works out the same.
//!
//! A mailbox holds, in order: the queues' controls, the one-shot kernel's packets, the two-shot
//! kernel's vectors, the slots of the collective queues (two tracks a channel), those of the
//! point-to-point queues, and the packets of their short messages.

use std::ops::Range;

use allfold_plan::{
    Call, Channels, FoldCost, KernelCost, Kernels, Kind, Limits, LinkCost, Profile,
};

use crate::layout::{
    BLOCK_TEAMS, CELL_HEADER_BYTES, FLAT_WAYS, HEADER_BYTES, LINE_BYTES, MAILBOX_QUEUES,
    ONE_SHOT_BLOCKS, ONE_SHOT_RANKS, ONE_SHOT_THREADS, QUEUE_BYTES, ROW_BYTES, Ring,
    SHORT_MESSAGE_ROOM, STAGE_WORDS, WAYS,
};

const KIB: u32 = 1 << 10;
const MIB: u32 = 1 << 20;
/// The largest page that a host may have, since mailboxes are pinned one by one.
pub(crate) const PAGE: u32 = 64 * KIB;

/// What a warp copies at a time.
const TILE_BYTES: u32 = 8 * KIB;
/// What a team copies at a time, with a tile for each of its warps.
const TEAM_BYTES: u32 = 64 * KIB;
/// Up to so many ranks, a fold takes long tiles, and a GPU's L2 cache can hold what all have in flight.
pub(crate) const FEW_RANKS: u32 = 4;
/// A collective of these sizes takes several rounds on every channel, and dozens.
const SEVERAL_ROUNDS_BYTES: usize = 24 << 20;
const MANY_ROUNDS_BYTES: usize = 128 << 20;
/// What the mailboxes and multicast buffer of up to eight ranks may hold, which leaves some of 64
/// MiB for the rest.
const INBOX_BYTES: usize = 61 << 20;
/// The most of that for the two-shot kernel. The interpreter is faster for calls that need more.
const TWO_SHOT_BYTES: usize = 12 << 20;
/// How many sends to one peer NCCL takes before their receives.
const BUFFERED_SENDS: u32 = 8;

/// The longest message of elements between hosts. Partial results may take twice as much.
pub(crate) const NETWORK_MESSAGE: u32 = 256 * KIB;
/// Beyond this, what a rank holds for every peer takes a part of the budget.
const MANY_RANKS: u32 = 512;
/// A multiprocessor moves about 50 bytes a nanosecond.
const MULTIPROCESSOR_PER_BYTE: f64 = 0.02;

/// How the ranks' kernels relate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// On one machine, side by side: on GPUs of their own, under MPS, or in one process.
    Concurrent,
    /// Processes that take turns on one GPU.
    TimeSliced,
    /// On several machines.
    Networked,
}

/// The least of its GPU that any rank has to itself while all ranks' kernels run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share {
    pub multiprocessors: u32,
    /// Of the L2 cache.
    pub cache_bytes: u32,
}

#[cfg(test)]
impl Share {
    pub(crate) const H100: Self = Self { multiprocessors: 132, cache_bytes: 50 * MIB };
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub mode: Mode,
    pub ranks: u32,
    cache_bytes: u32,
    pub blocks: u32,
    pub channels: u32,
    pub slot_bytes: u32,
    pub point_to_point_channels: u32,
    pub point_to_point_slot_bytes: u32,
    /// How many of the point-to-point channels serve a peer on another host.
    pub remote_channels: u32,
    /// Per channel; 0 where no plan has more than one level.
    pub scratch_bytes: u32,
    /// The lanes of the one-shot kernels' ring, or 0 where they are not used.
    pub one_shot_blocks: u32,
    /// What the two-shot kernel has for each buffer of that ring, or 0.
    pub two_shot_buffer_bytes: u32,
}

impl Geometry {
    /// `neighbours` is the most ranks that a host has.
    pub(crate) fn new(
        mode: Mode,
        [ranks, neighbours]: [u32; 2],
        Share { multiprocessors, cache_bytes }: Share,
        max_blocks: u32,
    ) -> Self {
        let peers = (neighbours - 1).max(1);
        // Waiting kernels leave half of the GPU to other work, other communicators' included.
        let (blocks, budget, point_to_point_budget, largest_slot) = match mode {
            Mode::Concurrent => ((multiprocessors / 2).min(32), 32 * MIB, 27 * MIB / 2, 128 * KIB),
            Mode::TimeSliced => (multiprocessors.min(256 / ranks), 52 * MIB, 6 * MIB, 256 * KIB),
            Mode::Networked => {
                let (budget, point_to_point_budget) = match ranks {
                    _ if ranks <= WAYS => (32 * MIB, 12 * MIB),
                    ..=MANY_RANKS => (56 * MIB, 12 * MIB),
                    _ => (53 * MIB, 7 * MIB),
                };
                ((multiprocessors / 2).min(32), budget, point_to_point_budget, NETWORK_MESSAGE)
            }
        };
        let blocks = if mode == Mode::TimeSliced { 1 << blocks.max(1).ilog2() } else { blocks };
        let blocks = blocks.min(max_blocks).max(1);
        let teams = blocks * BLOCK_TEAMS;
        let channels = match mode {
            // What a rank folds for its host is one message on the network, which must be long.
            Mode::Networked => {
                // Where a host is no block of the reduction order, its slots hold partial results.
                let slot_bytes = NETWORK_MESSAGE >> u32::from(neighbours.is_power_of_two());
                teams.min((budget / peers / (4 * slot_bytes)).clamp(4, 16))
            }
            _ => teams.min((budget / peers / (4 * 4 * KIB)).max(8)),
        };
        let packets = Self::short_message_room(mode);
        let point_to_point_channels =
            (teams / 2).min(point_to_point_budget / peers / (2 * 32 * KIB + packets)).max(1);
        let fit = |bytes: u32, largest| bytes.clamp(4 * KIB, largest) / KIB * KIB;
        let level =
            |bytes: u32| if bytes < TEAM_BYTES { bytes } else { bytes / TEAM_BYTES * TEAM_BYTES };
        let flat = mode != Mode::Networked && ranks <= WAYS;
        // An all-to-all fills every peer's slots, which among many ranks would leave the cache.
        let many = mode != Mode::TimeSliced && neighbours > FEW_RANKS;
        let largest_point_to_point_slot = if many {
            let cached = cache_bytes / 8 * 7 / (2 * peers * point_to_point_channels);
            cached.clamp(TEAM_BYTES / 4 * 3, TEAM_BYTES) / TILE_BYTES * TILE_BYTES
        } else {
            256 * KIB
        };
        let mut geometry = Self {
            mode,
            ranks,
            cache_bytes,
            blocks,
            channels,
            slot_bytes: match fit(budget / peers / (4 * channels), largest_slot) {
                // Network buffers come in powers of two.
                bytes if mode == Mode::Networked => 1 << bytes.ilog2(),
                // A skew must not make a message of a power of two into two. Long slots are a
                // little faster as whole rows.
                bytes @ TEAM_BYTES.. if mode == Mode::Concurrent => level(bytes) + ROW_BYTES,
                bytes if mode == Mode::Concurrent => bytes + LINE_BYTES,
                bytes => bytes,
            },
            remote_channels: (32 / (ranks - neighbours).max(1))
                .clamp(2, 8)
                .min(point_to_point_channels),
            point_to_point_channels,
            point_to_point_slot_bytes: level(fit(
                (point_to_point_budget / peers / point_to_point_channels).saturating_sub(packets)
                    / 2,
                largest_point_to_point_slot,
            )),
            scratch_bytes: match mode {
                _ if flat => 0,
                Mode::Networked => MIB,
                _ => 8 * MIB / channels / KIB * KIB,
            },
            one_shot_blocks: if ranks <= ONE_SHOT_RANKS && mode == Mode::Concurrent {
                blocks.min(ONE_SHOT_BLOCKS)
            } else {
                0
            },
            two_shot_buffer_bytes: 0,
        };
        let spare =
            INBOX_BYTES.saturating_sub(geometry.inbox_bytes(neighbours)).min(TWO_SHOT_BYTES) as u32;
        let buffers = if flat { 2 * geometry.one_shot_blocks * peers } else { 0 };
        geometry.two_shot_buffer_bytes = spare.checked_div(buffers).unwrap_or(0) / KIB * KIB;
        geometry
    }

    /// For each point-to-point channel. Beside a turn on the GPU, a fence costs nothing.
    fn short_message_room(mode: Mode) -> u32 {
        if mode == Mode::TimeSliced { 0 } else { SHORT_MESSAGE_ROOM }
    }

    /// How much of a slot a collective uses. Longer messages mean fewer waits, but shorter ones are
    /// faster still if they all stay in the L2 cache, of which the buffers take over half.
    #[inline]
    pub(crate) fn message_bytes(&self, call: &Call) -> u32 {
        let (whole, peers) = (self.slot_bytes / KIB * KIB, self.ranks - 1);
        // The slots that a rank fills for each channel, and the shortest message worth its waits.
        let (slots, shortest) = match call.kind {
            _ if self.mode != Mode::Concurrent || peers == 0 => return whole,
            // Over few rounds, registered buffers lose up to a quarter to shorter ones, and ranks
            // need not agree on registering.
            Kind::AllReduce => match (call.block_bytes(), self.ranks <= FEW_RANKS) {
                (MANY_ROUNDS_BYTES.., false) => return whole,
                (SEVERAL_ROUNDS_BYTES.., true) => (2 * self.ranks, 32 * KIB),
                _ => (2 * self.ranks, 48 * KIB),
            },
            // The flat fold of many skewed blocks is bound by its waits, and not by the cache.
            Kind::ReduceScatter
                if self.ranks > FEW_RANKS && !call.block_bytes().is_multiple_of(16) =>
            {
                return whole;
            }
            Kind::ReduceScatter => (2 * peers, 16 * KIB),
            // One pair serves all peers, and the longer output takes as much as a third slot.
            Kind::AllGather => (3, 48 * KIB),
            _ => return whole,
        };
        match self.cache_bytes / 5 * 2 / (slots * self.channels) {
            // Most of them would miss the cache anyway.
            cached if cached < (shortest / 3).max(10 * KIB) => whole,
            cached => cached.next_multiple_of(TILE_BYTES).max(shortest).min(whole),
        }
    }

    /// Whether a collective's message may start within its slot's first vector. Where a round more
    /// costs a turn on the GPU or a trip over the network, messages fill their slots.
    pub(crate) fn skews(&self) -> bool {
        self.mode == Mode::Concurrent
    }

    /// `maps_peers` says whether the mailboxes are in device memory.
    pub(crate) fn profile(&self, message_bytes: u32, maps_peers: bool) -> Profile {
        let per_byte = MULTIPROCESSOR_PER_BYTE / f64::from(self.blocks);
        // A turn on the GPU is worth an extra pass over about as much as the mailboxes hold.
        let latency =
            if self.mode == Mode::TimeSliced { per_byte * f64::from(8 * MIB) } else { 1200.0 };
        Profile {
            limits: Limits {
                message_bytes: message_bytes as usize,
                network_partial_bytes: 2 * NETWORK_MESSAGE as usize,
                round_bytes: usize::MAX,
                scratch_bytes: self.scratch_bytes as usize,
                align_bytes: LINE_BYTES as usize,
            },
            mapped: LinkCost { latency, per_message: 0.0, per_byte },
            queued: Profile::HOST.queued,
            local_per_byte: per_byte,
            multicasts: false,
            widest_fold: FLAT_WAYS,
            kernels: (self.one_shot_blocks > 0).then(|| self.kernels(maps_peers)),
        }
    }

    /// The planner's view of a job on several hosts, whose proxy has these stripes. The costs of TCP
    /// are fitted on loopback, and those of RDMA are an estimate.
    pub(crate) fn across_hosts(&self, stripes: u32, over_tcp: bool) -> (Profile, Channels) {
        let queued = match over_tcp {
            true => LinkCost { latency: 20_000.0, per_message: 6000.0, per_byte: 0.27 },
            false => LinkCost { latency: 7000.0, per_message: 300.0, per_byte: 0.015 },
        };
        let channels = Channels {
            count: self.channels,
            stripes,
            per_byte: MULTIPROCESSOR_PER_BYTE,
            buffer_budget: if self.ranks <= MANY_RANKS { 48 << 20 } else { 34 << 20 },
            buffer_bytes: |message| 2 * network_buffer_bytes(message),
        };
        (Profile { queued, ..self.profile(self.slot_bytes, true) }, channels)
    }

    /// The costs are fitted to the sizes at which one kernel overtakes another on an H100.
    fn kernels(&self, maps_peers: bool) -> Kernels {
        let (blocks, tile) = (self.one_shot_blocks as usize, self.two_shot_tile_bytes());
        // Only buffers in device memory are blanked. They hold a second hop's results too.
        let buffer = if maps_peers { self.two_shot_buffer_bytes as usize } else { 0 };
        // Passes overrate what more ranks cost the kernel for sums, whose threads load from all at once.
        let more_ranks = if self.ranks <= WAYS { self.ranks.saturating_sub(3) } else { 0 };
        let for_ranks = 450.0 * f64::from(more_ranks);
        Kernels {
            one_shot: KernelCost {
                message_bytes: [8 * blocks * self.one_shot_words() as usize, 0],
                head_start: 5000.0 + for_ranks,
                // Half of every packet is flags.
                slowdown: 2.1,
            },
            two_shot: KernelCost {
                message_bytes: [1, 2].map(|hops| buffer / hops / tile * tile * blocks),
                head_start: 4100.0,
                // Whatever is received is also blanked.
                slowdown: 1.15,
            },
            general_fold: FoldCost { head_start: 2300.0 - for_ranks, slowdown: 1.8 },
        }
    }

    /// What one warp of the two-shot kernel moves of a share at a time.
    pub(crate) fn two_shot_tile_bytes(&self) -> usize {
        (ROW_BYTES * WAYS / self.ranks.next_power_of_two().clamp(2, WAYS)) as usize
    }

    /// The eight-byte words per peer that one block of the one-shot kernel can move.
    pub(crate) fn one_shot_words(&self) -> u32 {
        let in_all = if self.ranks <= WAYS { ONE_SHOT_THREADS * WAYS } else { STAGE_WORDS };
        in_all / self.ranks.next_power_of_two().max(2)
    }

    pub(crate) fn ring(&self) -> Ring {
        let buffer_bytes = 2 * HEADER_BYTES + 16 * self.one_shot_words();
        Ring { buffer_bytes, lanes: self.one_shot_blocks }
    }

    pub(crate) fn queues(&self) -> u32 {
        self.first_point_to_point_queue() + self.point_to_point_channels
    }

    pub(crate) fn first_point_to_point_queue(&self) -> u32 {
        2 * self.channels
    }

    pub(crate) fn control(queue: u32) -> u32 {
        MAILBOX_QUEUES + queue * QUEUE_BYTES
    }

    pub(crate) fn packets(&self) -> u32 {
        Self::control(self.queues())
    }

    pub(crate) fn vectors(&self) -> u32 {
        self.packets() + 2 * self.one_shot_blocks * self.ring().buffer_bytes
    }

    pub(crate) fn slots(&self) -> u32 {
        let end = self.vectors() + 2 * self.one_shot_blocks * self.two_shot_buffer_bytes;
        end.next_multiple_of(ROW_BYTES)
    }

    pub(crate) fn point_to_point_slots(&self) -> u32 {
        self.slots() + 2 * self.first_point_to_point_queue() * self.slot_bytes
    }

    /// The slot of a queue that holds the message with this number, counted from 0.
    pub(crate) fn slot(&self, queue: u32, message: u32) -> Range<u32> {
        let (first, index, bytes) = match queue.checked_sub(self.first_point_to_point_queue()) {
            Some(channel) => (self.point_to_point_slots(), channel, self.point_to_point_slot_bytes),
            None => (self.slots(), queue, self.slot_bytes),
        };
        let start = first + (2 * index + message % 2) * bytes;
        start..start + bytes
    }

    /// Where the buffers for short messages lie, if there are any.
    pub(crate) fn short_messages(&self) -> Range<u32> {
        let start = self.slot(self.queues() - 1, 1).end;
        start..start + self.point_to_point_channels * Self::short_message_room(self.mode)
    }

    /// The cells that each channel's [overflow ring](crate::overflow) needs to hold as many sends
    /// as NCCL does, of `bytes` in all. Each send may leave a cell part empty.
    pub(crate) fn overflow_depth(&self, bytes: u32) -> u32 {
        bytes.div_ceil(self.point_to_point_channels * self.point_to_point_slot_bytes)
            + BUFFERED_SENDS
    }

    /// The rings of all channels to one peer.
    pub(crate) fn overflow_bytes(&self, depth: u32) -> usize {
        (self.point_to_point_channels
            * depth
            * (CELL_HEADER_BYTES + self.point_to_point_slot_bytes)) as usize
    }

    /// Two slots a channel, where a message can have several readers and these can map our inbox.
    pub(crate) fn multicast_buffer_bytes(&self) -> usize {
        let multicasts = self.mode == Mode::Concurrent && (3..=WAYS).contains(&self.ranks);
        if multicasts { (2 * self.channels * self.slot_bytes) as usize } else { 0 }
    }

    pub(crate) fn mailbox_bytes(&self) -> usize {
        self.short_messages().end.next_multiple_of(PAGE) as usize
    }

    /// A mailbox for each other rank of a machine that has `neighbours` in all, then the multicast
    /// buffer.
    pub(crate) fn inbox_bytes(&self, neighbours: u32) -> usize {
        (neighbours as usize - 1) * self.mailbox_bytes() + self.multicast_buffer_bytes()
    }
}

/// The size of each of the two buffers that an end of a queue between hosts has for such messages.
pub(crate) fn network_buffer_bytes(message: usize) -> usize {
    match message.next_power_of_two() {
        ..=0x4000 => 0x4000,
        bytes => bytes.max(0x1_0000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_shrink_to_stay_in_a_shared_cache_unless_that_is_out_of_reach() {
        let kib =
            |(kind, count), ranks, sharers| {
                let Share { multiprocessors, cache_bytes } = Share::H100;
                let share = Share {
                    multiprocessors: multiprocessors / sharers,
                    cache_bytes: cache_bytes / sharers,
                };
                Geometry::new(Mode::Concurrent, [ranks; 2], share, 64 / sharers)
                    .message_bytes(&Call { kind, count, ..Call::BARRIER })
                    / KIB
            };
        let shared = |call| [2, 3, 4, 8, 16].map(|ranks| kib(call, ranks, ranks));
        assert_eq!(shared((Kind::AllReduce, 16 << 20)), [48, 48, 48, 64, 64]);
        assert_eq!(shared((Kind::AllReduce, 25 << 20)), [40, 32, 32, 64, 64]);
        assert_eq!(shared((Kind::AllReduce, 256 << 20)), [40, 32, 32, 64, 64]);
        assert_eq!(shared((Kind::ReduceScatter, 16 << 20)), [80, 48, 32, 16, 64]);
        assert_eq!(shared((Kind::ReduceScatter, (16 << 20) + 4)), [80, 48, 32, 64, 64]);
        assert_eq!([1, 2].map(|sharers| kib((Kind::AllGather, 16 << 20), 2, sharers)), [112, 56]);
        assert_eq!(kib((Kind::Broadcast, 16 << 20), 2, 2), 128);
    }

    #[test]
    fn a_rank_holds_under_64_mib() {
        for mode in [Mode::Concurrent, Mode::TimeSliced, Mode::Networked] {
            for (ranks, multiprocessors) in
                (2..=64).flat_map(|ranks| [(ranks, 1), (ranks, 16), (ranks, 148)])
            {
                let neighbours = if mode == Mode::Networked { ranks - 1 } else { ranks };
                let share = Share { multiprocessors, ..Share::H100 };
                let geometry = Geometry::new(mode, [ranks, neighbours], share, u32::MAX);
                let scratch = (geometry.channels * geometry.scratch_bytes) as usize;
                let bytes = geometry.inbox_bytes(neighbours) + scratch;
                let most = match mode {
                    _ if ranks <= 8 => 62 << 20,
                    Mode::Networked => 88 << 20,
                    _ => 77 << 20,
                };
                assert!(bytes <= most, "{bytes} bytes for {geometry:?}");
                assert!(
                    geometry.blocks <= multiprocessors
                        && geometry.channels <= geometry.blocks * BLOCK_TEAMS
                );
            }
        }
    }
}
