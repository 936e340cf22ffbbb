//! Turning calls into launches. A [`Launcher`] is used by one thread at a time.

mod admission;
mod chain;
mod collective;
mod cut;
mod group;
mod one_shot;
mod one_shot_group;
mod one_sided;
mod order;
mod peek;
mod planning;
mod point_to_point;
mod program;
mod table;
mod two_shot;

use std::sync::Arc;

use allfold_bootstrap::Bootstrap;
use allfold_fold::{DataType, Operator};
use allfold_plan::{Call, Kernel, Kind, Scalar, Uneven};
use bytemuck::Zeroable;

pub(crate) use self::admission::Claim;
use self::admission::{Admission, Demand};
pub(crate) use self::group::launch_group;
pub use self::one_sided::{Put, PutTarget};
use self::order::Order;
use self::planning::Planning;
use self::program::Programs;
use self::table::Tables;
use crate::agreement::Agreement;
use crate::fabric::Fabric;
use crate::geometry::{Geometry, Mode};
use crate::kernels::{Arguments, Kernels};
use crate::layout::{
    self, COUNTED, Context, Counters, Endpoint, PROXIED, QUEUE_CREDIT, SEQUENCE_COLLECTIVE,
    STREAMING, Signals, State, TEAM_THREADS, TIMES_EVERY_CALL, Traffic,
};
use crate::memory::{Pinned, Region};
use crate::pace::Pace;
use crate::proxy::Proxy;
use crate::spares::SideStream;
use crate::stream::{Event, OwnStream, Target};
use crate::zero_copy::ZeroCopy;
use crate::{Gpu, Result};

/// Buffers this large would not stay in the cache for their next reader anyway.
const STREAMING_BYTES: usize = 16 << 20;
/// What a kernel costs beside its plan.
const LAUNCH_NANOSECONDS: f64 = 4000.0;

/// What every launch of a communicator is made with. It never changes.
pub(crate) struct Rig {
    gpu: Gpu,
    kernels: Arc<Kernels>,
    geometry: Geometry,
    context: Context,
    /// For set-up and for asking the device how far it is.
    service: Arc<OwnStream>,
    admission: Admission,
}

impl Rig {
    /// The context of a launch on `target` whose buffers hold `bytes` in all.
    fn context(&self, target: Target, bytes: usize) -> Context {
        let counted = if target.capture.is_none() { COUNTED } else { 0 };
        let streaming = if bytes >= STREAMING_BYTES { STREAMING } else { 0 };
        Context { flags: self.context.flags | counted | streaming, ..self.context }
    }
}

pub(crate) struct Launcher {
    rig: Rig,
    order: Order,
    planning: Planning,
    programs: Programs,
    /// Where each peer's packets arrive, and where ours go.
    packets: [Endpoint; layout::WAYS as usize],
    turn_barrier: Option<u64>,
    pub pace: Pace,
    scratch: u64,
    multicast_buffer: [u64; layout::WAYS as usize],
    zero_copy: Option<Arc<ZeroCopy>>,
    /// Made when a group first needs them.
    side: Option<(SideStream, Event)>,
    tables: Tables,
    overflow_depth: u32,
    /// Launches of sends and receives so far.
    point_to_point_launches: u32,
    /// The address of each peer's [`Signals`].
    signals: u64,
    most_put_blocks: usize,
    pub private: Region,
}

impl Launcher {
    pub(crate) fn new(
        bootstrap: &Bootstrap,
        gpu: &Gpu,
        kernels: Arc<Kernels>,
        service: Arc<OwnStream>,
        agreement: &Agreement,
        fabric: &Fabric,
        status: &Pinned,
    ) -> Result<Self> {
        let (rank, ranks, geometry) = (bootstrap.rank(), bootstrap.size(), agreement.geometry);
        let [state, endpoints, signals, counters, programs, scratch, end] =
            private_layout(&geometry);
        let private = Region::private(gpu, end as usize, agreement.virtual_memory)?;
        let base = private.address;
        // SAFETY: the ranges lie in the new allocation.
        unsafe {
            service.fill(base, programs as usize, 0)?;
            service.write(base + endpoints, bytemuck::cast_slice(&fabric.endpoints))?;
        }
        let (directory, stripes, doorbell_bytes) =
            fabric.proxy.as_ref().map_or((0, 0, 0), Proxy::directory);
        let context = Context {
            directory,
            stripes,
            doorbell_bytes,
            state: base + state,
            status: status.address,
            endpoints: base + endpoints,
            counters: base + counters,
            rank,
            ranks,
            queues: geometry.queues(),
            flags: if geometry.mode == Mode::Networked { PROXIED } else { 0 },
        };
        let admission = Admission::new(gpu, agreement.claim);
        Ok(Self {
            order: Order::new(gpu, sequences(ranks))?,
            planning: Planning::new(bootstrap, &geometry, fabric),
            programs: Programs::new(gpu, base + programs, agreement.virtual_memory)?,
            packets: std::array::from_fn(|peer| {
                let endpoint = fabric.endpoints.get(peer).copied().unwrap_or(Endpoint::zeroed());
                let start = u64::from(geometry.packets());
                Endpoint { inbox: endpoint.inbox + start, outbox: endpoint.outbox + start }
            }),
            pace: Pace::default(),
            turn_barrier: fabric.turn_barrier.as_ref().map(|turn_barrier| turn_barrier.address),
            scratch: base + scratch,
            multicast_buffer: fabric.multicast_buffer,
            zero_copy: None,
            side: None,
            tables: Tables::default(),
            overflow_depth: fabric.overflow_depth,
            point_to_point_launches: 0,
            signals: base + signals,
            most_put_blocks: 2 * agreement.claim.multiprocessors as usize,
            rig: Rig { gpu: gpu.clone(), kernels, geometry, context, service, admission },
            private,
        })
    }

    pub(crate) fn context(&self) -> Context {
        self.rig.context
    }

    pub(crate) fn time_every_call(&mut self) {
        self.rig.context.flags |= TIMES_EVERY_CALL;
    }

    /// Whether messages wait in the overflow rings for `peer`. No kernel of either rank may be running.
    pub(crate) fn has_unread_overflow(&self, peer: u32, endpoint: Endpoint) -> Result<bool> {
        let Rig { geometry, context, service, .. } = &self.rig;
        for queue in geometry.first_point_to_point_queue()..geometry.queues() {
            let (mut counters, mut credit) = (Counters::zeroed(), 0_u32);
            let index = u64::from(2 * (peer * context.queues + queue) + 1);
            // SAFETY: both addresses are those at which kernels find these values.
            unsafe {
                service.read(
                    context.counters + index * size_of::<Counters>() as u64,
                    bytemuck::bytes_of_mut(&mut counters),
                )?;
                service.read(
                    endpoint.inbox + u64::from(Geometry::control(queue) + QUEUE_CREDIT),
                    bytemuck::bytes_of_mut(&mut credit),
                )?;
            }
            if counters.overflow_ring != 0 && counters.messages != credit {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(crate) fn use_zero_copy(&mut self, zero_copy: Arc<ZeroCopy>) {
        self.zero_copy = Some(zero_copy);
    }

    /// # Safety
    /// The context is current; the call is valid, and its buffers outlive its work on the stream.
    #[inline]
    pub(crate) unsafe fn launch(&mut self, call: &Call, target: Target) -> Result<()> {
        let ranks = self.rig.context.ranks;
        // SAFETY: the caller's promise.
        unsafe {
            if call.kind.is_point_to_point() {
                return self.launch_point_to_point(&mut [*call], target);
            }
            match self.planning.lowering(call) {
                None if call.kind == Kind::UnevenReduceScatter && ranks >= TEAM_THREADS => {
                    self.launch_as_reduces(call, target)
                }
                Some(it) if it.kernel == Kernel::OneShot => self.launch_one_shot(call, it, target),
                Some(it) => self.launch_two_shot(call, it, target),
                None => self.launch_plan(call, target),
            }
        }
    }

    /// An uneven reduce-scatter's plan folds all ranks in one step, which a team cannot hold for so
    /// many. A reduce has plans of several levels.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    #[cold]
    unsafe fn launch_as_reduces(&mut self, call: &Call, target: Target) -> Result<()> {
        let Context { rank, ranks, .. } = self.rig.context;
        // SAFETY: the caller's promise, and the reduces use the same buffers.
        unsafe {
            let lists = call.block_lists(rank, ranks).map(|list| &*list);
            let uneven = Uneven { call: *call, lists };
            uneven.as_reduces(rank).try_for_each(|reduce| self.launch(&reduce, target))
        }
    }

    /// Launches a kernel of meetings, which adds `counts` to its sequence's finished work.
    ///
    /// # Safety
    /// As for [`Kernels::launch`].
    #[inline]
    unsafe fn launch_meeting(
        &mut self,
        arguments: &impl Arguments,
        blocks: u32,
        threads: u32,
        counts: u32,
        target: Target,
    ) -> Result<()> {
        let rig = &self.rig;
        let admitted = rig.admission.admit(target, Demand::Collective(blocks))?;
        self.order.before(rig, SEQUENCE_COLLECTIVE, target)?;
        // SAFETY: the caller's promise.
        unsafe { rig.kernels.launch(arguments, blocks, threads, target) }?;
        self.order.after(SEQUENCE_COLLECTIVE, target, counts)?;
        rig.admission.launched(admitted, target)
    }

    pub(crate) fn estimate(&mut self, call: &Call) -> f64 {
        LAUNCH_NANOSECONDS + self.planning.estimate(call)
    }

    pub(crate) fn has_graphs(&self) -> bool {
        self.order.has_graphs()
    }

    pub(crate) fn is_idle(&mut self) -> Result<bool> {
        self.order.is_idle(&self.rig)
    }
}

fn sequences(ranks: u32) -> usize {
    layout::sequence_index(ranks - 1, layout::SEQUENCE_RECEIVE) as usize + 1
}

/// Where the state, endpoints, signals, counters, programs and scratch start in a launcher's device
/// memory, and where that ends.
fn private_layout(geometry: &Geometry) -> [u64; 7] {
    let (ranks, mut end) = (geometry.ranks as usize, 0);
    let sizes = [
        size_of::<State>() + 4 * sequences(geometry.ranks),
        ranks * (size_of::<Endpoint>() + size_of::<Traffic>()),
        ranks * size_of::<Signals>(),
        2 * ranks * geometry.queues() as usize * size_of::<Counters>(),
        program::ARENA_BYTES,
        (geometry.channels * geometry.scratch_bytes) as usize,
        0,
    ];
    sizes.map(|bytes| {
        let start = end;
        end += bytes.next_multiple_of(256) as u64;
        start
    })
}

fn reduction_of(call: &Call) -> layout::Reduction {
    let (scalar, scalar_at) = match call.scalar {
        Scalar::Value(bytes) => (u64::from_le_bytes(bytes), 0),
        Scalar::At(address) => (0, if call.is_premultiplied() { address as u64 } else { 0 }),
    };
    let (data_type, operator) = match call.data_type {
        _ if !call.kind.reduces() => (DataType::Uint8, Operator::Sum),
        DataType::Bool => (DataType::Uint8, call.operator.on_booleans()),
        data_type => (data_type, call.operator),
    };
    layout::Reduction { scalar, scalar_at, data_type: data_type as u32, operation: operator as u32 }
}
