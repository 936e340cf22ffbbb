//! Launching the kernel that runs plans.

use std::mem::offset_of;

use allfold_fold::Operator;
use allfold_plan::{Call, Fingerprint, Kind, Memory};
use bytemuck::Zeroable;

use super::cut::{Cut, Dealing};
use super::planning::Planning;
use super::program::Packing;
use super::{Demand, Launcher, reduction_of};
use crate::Result;
use crate::geometry::FEW_RANKS;
use crate::layout::{
    Collective, FLAT_WAYS, FlatCollective, GeneralCollective, SEQUENCE_COLLECTIVE, SKEWED,
    TEAM_THREADS, TurnBarrier, UNEVEN, WAYS, ZERO_COPY, ZERO_COPY_OUTPUT,
};
use crate::status::words_of;
use crate::stream::Target;

/// A kernel that uses the multicast buffer must wait for its readers, and only a call of this size
/// earns that back.
const MULTICAST_BUFFER_BYTES: usize = 2 << 20;

impl Launcher {
    /// # Safety
    /// As for [`Self::launch`].
    pub(super) unsafe fn launch_plan(&mut self, call: &Call, target: Target) -> Result<()> {
        let (rig, geometry) = (&self.rig, self.rig.geometry);
        let (rank, ranks) = (rig.context.rank, rig.context.ranks);
        let deal;
        let mut planned = *call;
        // SAFETY: the caller's promise.
        let cut_by = |dealing| unsafe { Cut::new(call, dealing, rank, &geometry) };
        let (plans, cut) = match &mut self.planning {
            Planning::OneHost(planners) => {
                let planner = planners.of(call);
                // Where one fold takes all inputs, they travel as in a sum, and it multiplies them.
                let sum = Call { operator: Operator::Sum, ..*call };
                if call.is_premultiplied()
                    && matches!(call.kind, Kind::AllReduce | Kind::Reduce | Kind::ReduceScatter)
                    && ranks <= FLAT_WAYS
                    && !planner.plan(&sum).widens
                {
                    planned = sum;
                }
                let plan = planner.plan(&planned);
                (std::slice::from_ref(plan), cut_by(Dealing::BySize(plan)))
            }
            Planning::Networked(networked) => {
                deal = networked.planner.deal(call);
                let cut = cut_by(Dealing::Planned(&deal));
                let launch = (cut.channels, cut.chunk_bytes);
                networked.serve(&deal, &cut.schedule, launch, target.capture.is_some())?;
                (&deal.plans[..], cut)
            }
        };
        let plan = &plans[0];
        let Cut { schedule, channels, bytes, spans, .. } = cut;
        let (uneven, folded_ranks) = (call.kind.is_uneven(), call.folded_ranks(rank, ranks));

        let multicast_buffer = self.multicast_buffer.get(rank as usize).copied().unwrap_or(0);
        let buffers = [spans[0].0, spans[1].0, multicast_buffer, self.scratch];
        let lengths = spans.map(|(_, length)| length);
        let in_place = buffers[0] < buffers[1] + lengths[1] && buffers[1] < buffers[0] + lengths[0];
        let spares_input = in_place && !plan.zero_copy_in_place;
        let readable =
            [(buffers[0], if spares_input { 0 } else { lengths[0] }), (buffers[1], lengths[1])];
        let ([input, output], zero_copy_launch) = self
            .zero_copy
            .as_ref()
            .map(|zero_copy| zero_copy.export(readable, target))
            .unwrap_or_default();
        let mut at_peers = [input, output, Default::default()];
        let any = |addresses: &[u64]| addresses.iter().any(|&address| address != 0);
        let multicasts = multicast_buffer != 0
            && bytes >= MULTICAST_BUFFER_BYTES
            && !any(at_peers.as_flattened());
        if multicasts {
            at_peers[2] = self.multicast_buffer;
        }
        let mut context = rig.context(target, bytes);
        context.flags |= if any(at_peers.as_flattened()) { ZERO_COPY } else { 0 };
        context.flags |= if any(&at_peers[1]) { ZERO_COPY_OUTPUT } else { 0 };
        context.flags |= if uneven { UNEVEN } else { 0 };
        let stride = if bytes > call.block_bytes() { call.block_bytes() as u64 } else { 0 };
        let is_skewed = !(buffers[0] | buffers[1] | stride).is_multiple_of(16);
        context.flags |= if is_skewed { SKEWED } else { 0 };

        let blocks = channels.min(geometry.blocks);
        let threads = channels.div_ceil(blocks) * TEAM_THREADS;
        // An iteration of a pipelined plan needs only the peers' previous one. So ranks that take
        // turns launch one iteration at a time, and their streams sleep in between, holding
        // nothing. In an uneven call they do not know each other's numbers of iterations.
        let turn_barrier = self.turn_barrier.filter(|_| plan.pipelined && !uneven);
        let admit = || rig.admission.admit(target, Demand::Collective(blocks));
        let admitted = turn_barrier.is_none().then(admit).transpose()?;
        self.order.before(rig, SEQUENCE_COLLECTIVE, target)?;
        // Senders align a sum's blocks for its output. Among more ranks, that takes longer than the
        // misaligned stores which it spares.
        let aligns = is_skewed
            && call.kind == Kind::ReduceScatter
            && (3..=FEW_RANKS).contains(&ranks)
            && call.is_plain_sum(ranks)
            && buffers[1].is_multiple_of(16);
        let packing = Packing { multicasts, skews: geometry.skews() && !aligns };
        let program = self.programs.place(&rig.gpu, plans, &planned, packing, target)?;
        let mut arguments = Collective {
            context,
            reduction: reduction_of(call),
            fingerprint: words_of(Fingerprint::of(call, 0, Memory::Device)),
            buffers,
            at_peers: bytemuck::cast(at_peers),
            count: schedule.count as u64,
            program: program.address,
            turn_barrier: 0,
            operands: program.operands,
            chunk: schedule.chunk as u32,
            rounds: schedule.rounds as u32,
            align: schedule.align as u32,
            unit_bytes: schedule.unit_bytes as u32,
            partial_bytes: schedule.partial_bytes as u32,
            lag: schedule.lag as u32,
            channels,
            slots: geometry.slots(),
            slot_bytes: geometry.slot_bytes,
            scratch_bytes: geometry.scratch_bytes,
            first_iteration: 0,
            end_iteration: u32::MAX,
            first_batch: program.first_batch,
            ticket: 0,
            zero_copy_launch,
            folded_ranks,
            scratch_rounds: schedule.scratch_rounds as u32,
            scratch_units: schedule.scratch_units as u32,
            program_stride: if plans.len() > 1 { program.operands } else { 0 },
        };
        let sources = program.alike_sources.filter(|_| !uneven);
        let shares_factors = planned.operator != call.operator;
        // The flat fold's kernel is the one to fold buffers that start within a vector.
        let is_plain = (aligns || !is_skewed) && call.is_plain_sum(folded_ranks);
        let sums = !shares_factors && sources.is_some_and(|it| it == 0 || it <= WAYS && is_plain);
        let is_flat = sources.is_some_and(|it| it <= FLAT_WAYS);
        let mut launch = |collective: Collective| {
            if sums {
                // SAFETY: the caller's promise.
                return unsafe { rig.kernels.launch(&collective, blocks, threads, target) };
            }
            if is_flat {
                // SAFETY: the caller's promise.
                return unsafe {
                    rig.kernels.launch(&FlatCollective { collective }, blocks, threads, target)
                };
            }
            let mut general = GeneralCollective { collective, ..Zeroable::zeroed() };
            // SAFETY: the caller's promise, and a table outlives its kernel.
            let launch = |general| unsafe { rig.kernels.launch(&general, blocks, threads, target) };
            if let Some(room) = general.blocks.get_mut(..cut.blocks.len()) {
                room.copy_from_slice(&cut.blocks);
                return launch(general);
            }
            let parts = [bytemuck::cast_slice(&cut.blocks), &[]];
            self.tables.with(&rig.gpu, parts, target, |table| {
                general.table = table;
                launch(general)
            })
        };
        if let Some(turn_barrier) = turn_barrier {
            let doorbell =
                turn_barrier + (offset_of!(TurnBarrier, doorbells) + 4 * rank as usize) as u64;
            let ticket = if target.capture.is_none() { self.pace.issue() } else { 0 };
            for iteration in 1..arguments.rounds.div_ceil(channels) + arguments.lag {
                launch(Collective { turn_barrier, end_iteration: iteration, ..arguments })?;
                target.wait_for_value(&rig.gpu, doorbell, 1)?;
                arguments.first_iteration = iteration;
            }
            arguments.ticket = ticket;
        }
        launch(arguments)?;
        self.order.after(SEQUENCE_COLLECTIVE, target, 1)?;
        admitted.map_or(Ok(()), |admitted| rig.admission.launched(admitted, target))
    }
}
