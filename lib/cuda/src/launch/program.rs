//! Plans in the form that the kernel reads, kept in device memory from their first use on.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use allfold_fold::{Form, Output};
use allfold_plan::{Action, Call, Place, Plan, Step};

use crate::layout::{
    ACTION_COPY, ACTION_FOLD_ELEMENTS, ACTION_FOLD_VECTORS, Operand, PLACE_INPUT, PLACE_OUTPUT,
    PLACE_PEER, PLACE_SCRATCH, TEAM_THREADS, WAYS,
};
use crate::memory::Pinned;
use crate::stream::Target;
use crate::{Error, Gpu, Result};

#[derive(Clone, Copy)]
struct Program {
    offset: usize,
    operands: usize,
    on_device: bool,
}

/// An arena on the device, and its twin on the host that copies come from. Neither is ever
/// reallocated or overwritten, since graphs may refer to both.
pub(super) struct Programs {
    device: u64,
    host: Pinned,
    capacity: usize,
    used: usize,
    /// By the plan's address, which the planner keeps, and by whether partial results are wider than elements.
    known: HashMap<(usize, bool), Program>,
}

impl Programs {
    /// Room for every plan that a rank can be asked for, with every root.
    pub(super) fn bytes(ranks: u32) -> usize {
        (128 << 10) + (16 << 10) * ranks as usize
    }

    pub(super) fn new(gpu: &Gpu, ranks: u32, device: u64) -> Result<Self> {
        let capacity = Self::bytes(ranks);
        Ok(Self {
            device,
            host: Pinned::new(gpu, capacity)?,
            capacity,
            used: 0,
            known: HashMap::new(),
        })
    }

    /// The address and length of the plan's operands, which are there when `target` gets to them.
    pub(super) fn place(
        &mut self,
        gpu: &Gpu,
        plan: &Arc<Plan>,
        call: &Call,
        target: Target,
    ) -> Result<(u64, u32)> {
        let widens = call.data_type.partial_size() != call.data_type.size();
        let program = match self.known.entry((Arc::as_ptr(plan) as usize, widens)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let operands = compile(plan, widens, call.is_premultiplied())?;
                let bytes: &[u8] = bytemuck::cast_slice(&operands);
                if self.used + bytes.len() > self.capacity {
                    return Err(Error::Refused(
                        "this communicator's GPU has no room for another plan".into(),
                    ));
                }
                tracing::debug!(
                    "{} of {} bytes on the GPU: {}",
                    call.kind,
                    call.block_bytes(),
                    plan.algorithm
                );
                // SAFETY: no copy has been queued from this part of the arena.
                unsafe {
                    self.host
                        .bytes(self.used, bytes.len())
                        .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
                };
                self.used += bytes.len();
                unknown.insert(Program {
                    offset: self.used - bytes.len(),
                    operands: operands.len(),
                    on_device: false,
                })
            }
        };
        let (offset, bytes) = (program.offset as u64, program.operands * size_of::<Operand>());
        if !program.on_device {
            // SAFETY: both ranges live as long as the communicator.
            unsafe { target.copy(gpu, self.device + offset, self.host.address + offset, bytes) }?;
            // A graph may never run, so it copies for itself alone.
            program.on_device = target.capture.is_none();
        }
        Ok((self.device + offset, program.operands as u32))
    }
}

fn compile(plan: &Plan, widens: bool, premultiplied: bool) -> Result<Vec<Operand>> {
    let mut operands = Vec::new();
    for batch in plan.batches(TEAM_THREADS as usize) {
        let steps = &plan.steps[batch];
        let size = steps.iter().map(|step| step.operands().count()).sum::<usize>();
        if size > TEAM_THREADS as usize {
            let most = TEAM_THREADS - 1;
            return Err(Error::Refused(format!(
                "a step on the GPU can join at most {most} ranks or nodes, and this call needs {}",
                size - 1
            )));
        }
        for step in steps {
            let lendable = plan.lendable(step, false).map(encode);
            let levels = step.sources.iter().map(|source| source.level).chain(std::iter::repeat(0));
            operands.extend(step.operands().zip(levels).map(|((place, form, writes), level)| {
                let (lent_place, lent_block) =
                    lendable.filter(|_| writes && place.peer().is_some()).unzip();
                Operand {
                    index: encode(place).1,
                    from: step.span.from,
                    to: step.span.to,
                    lag: if plan.pipelined { step.stage } else { 0 },
                    lent_block: lent_block.unwrap_or(0),
                    batch: size as u16,
                    sources: step.sources.len() as u8,
                    destinations: step.destinations.len() as u8,
                    place: encode(place).0,
                    track: if let Place::Peer(_, track) = place { track as u8 } else { 0 },
                    writes: writes.into(),
                    partial: (form == Form::Partial).into(),
                    level,
                    action: action_of(step, widens, premultiplied) as u8,
                    finishes: (step.action == Action::Fold(Output::Final)).into(),
                    lends: lent_place.map_or(0, |place| place + 1),
                }
            }));
        }
    }
    Ok(operands)
}

fn encode(place: Place) -> (u8, u32) {
    let (place, index) = match place {
        Place::Input(block) => (PLACE_INPUT, block),
        Place::Output(block) => (PLACE_OUTPUT, block),
        Place::Scratch => (PLACE_SCRATCH, 0),
        Place::Peer(peer, _) => (PLACE_PEER, peer),
    };
    (place as u8, index)
}

fn action_of(step: &Step, widens: bool, premultiplied: bool) -> u32 {
    let alike = step.sources.len() <= WAYS as usize
        && step.sources.iter().all(|source| source.level == step.sources[0].level);
    let one_width = !widens || step.operands().all(|(_, form, _)| form == Form::Input);
    let multiplies = premultiplied && step.sources.iter().any(|source| source.form == Form::Input);
    match step.action {
        Action::Copy => ACTION_COPY,
        Action::Fold(_) if alike && one_width && !multiplies => ACTION_FOLD_VECTORS,
        Action::Fold(_) => ACTION_FOLD_ELEMENTS,
    }
}
