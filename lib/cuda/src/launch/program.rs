//! Plans in the form that the kernel reads, kept in device memory from their first use on.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::iter::repeat;
use std::sync::Arc;

use allfold_fold::{Form, Output};
use allfold_plan::{Action, Call, Place, Plan, Step};
use bytemuck::Zeroable;

use crate::layout::{
    ACTION_COPY, ACTION_FOLD, FOLD_DEPTH, Operand, PLACE_INPUT, PLACE_MULTICAST_BUFFER,
    PLACE_OUTPUT, PLACE_PEER, PLACE_SCRATCH, TEAM_THREADS,
};
use crate::memory::{Pinned, Region};
use crate::stream::Target;
use crate::{Error, Gpu, Result};

/// A plan's operands in device memory.
#[derive(Clone, Copy)]
pub(super) struct Program {
    pub address: u64,
    /// For one channel.
    pub operands: u32,
    pub first_batch: u32,
    /// The most sources of any fold, if those of each have one level and one width, and no rank
    /// multiplies before it sends.
    pub alike_sources: Option<u32>,
    /// Its twin and the bytes of that, until they have been copied to the device.
    uncopied: Option<(u64, usize)>,
}

/// Where a launch puts its messages. Each rank chooses for itself, and the headers say which.
#[derive(Clone, Copy)]
pub(super) struct Packing {
    /// Whether a message for several peers goes into the multicast buffer.
    pub multicasts: bool,
    /// Whether a message starts as far into a vector of its slot as its buffer does.
    pub skews: bool,
}

/// What a program depends on besides its plan.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Variant {
    /// Whether partial results are wider than elements.
    widens: bool,
    premultiplied: bool,
    /// These two are as in [`Packing`].
    multicasts: bool,
    skews: bool,
    uneven: bool,
}

/// The size of an arena, unless one program needs more.
pub(super) const ARENA_BYTES: usize = 256 << 10;

/// Room on the device, and its twin on the host that copies come from. Neither is ever freed or
/// overwritten, since graphs may refer to both.
struct Arena {
    device: u64,
    host: Pinned,
    used: usize,
    /// The first arena is part of the launcher's memory.
    _memory: Option<Region>,
}

pub(super) struct Programs {
    arenas: Vec<Arena>,
    virtual_memory: bool,
    /// By the first plan's address, which the planner keeps, and the number of plans.
    known: HashMap<(usize, usize, Variant), Program>,
}

impl Programs {
    /// `device` has room for the first arena.
    pub(super) fn new(gpu: &Gpu, device: u64, virtual_memory: bool) -> Result<Self> {
        let first = Arena { device, host: Pinned::new(gpu, ARENA_BYTES)?, used: 0, _memory: None };
        Ok(Self { arenas: vec![first], virtual_memory, known: HashMap::new() })
    }

    /// The program of one plan, or of one for each channel. It is there when `target` gets to it.
    pub(super) fn place(
        &mut self,
        gpu: &Gpu,
        plans: &[Arc<Plan>],
        call: &Call,
        Packing { multicasts, skews }: Packing,
        target: Target,
    ) -> Result<Program> {
        let widens = call.data_type.partial_size() != call.data_type.size();
        let variant = Variant {
            widens,
            premultiplied: call.is_premultiplied(),
            multicasts,
            skews,
            uneven: call.kind.is_uneven(),
        };
        let program = match self.known.entry((Arc::as_ptr(&plans[0]).addr(), plans.len(), variant))
        {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let operands = compile_alike(plans, variant)?;
                let (kind, bytes, algorithm) = (call.kind, call.block_bytes(), plans[0].algorithm);
                tracing::debug!("{kind} of {bytes} bytes on the GPU: {algorithm}");
                let bytes: &[u8] = bytemuck::cast_slice(&operands);
                let (address, twin) = store(&mut self.arenas, gpu, bytes, self.virtual_memory)?;
                let steps = plans.iter().flat_map(|plan| &plan.steps);
                let mut folds = steps.filter(|step| step.action != Action::Copy);
                let alike_sources = folds.try_fold(0, |most, step| {
                    is_alike(step, variant).then(|| most.max(step.sources.len() as u32))
                });
                unknown.insert(Program {
                    address,
                    operands: (operands.len() / plans.len()) as u32,
                    first_batch: operands[0].batch.into(),
                    alike_sources,
                    uncopied: Some((twin, bytes.len())),
                })
            }
        };
        if let Some((twin, bytes)) = program.uncopied {
            // SAFETY: both ranges live as long as the communicator.
            unsafe { target.copy(gpu, program.address, twin, bytes) }?;
            // A graph may never run, so it copies for itself alone.
            program.uncopied.take_if(|_| target.capture.is_none());
        }
        Ok(*program)
    }
}

/// Writes a program into a twin, and gives its addresses on the device and there.
fn store(
    arenas: &mut Vec<Arena>,
    gpu: &Gpu,
    bytes: &[u8],
    virtual_memory: bool,
) -> Result<(u64, u64)> {
    let fits = |arena: &Arena| arena.used + bytes.len() <= arena.host.len();
    if !arenas.iter().any(fits) {
        let host = Pinned::new(gpu, bytes.len().max(8 * ARENA_BYTES))?;
        let memory = Region::private(gpu, host.len(), virtual_memory)?;
        arenas.push(Arena { device: memory.address, host, used: 0, _memory: Some(memory) });
    }
    let arena = arenas.iter_mut().find(|arena| fits(arena)).expect("one has room");
    // SAFETY: no copy has been queued from this part of the arena.
    unsafe { arena.host.write(arena.used, bytes) };
    let offset = arena.used as u64;
    arena.used += bytes.len();
    Ok((arena.device + offset, arena.host.address + offset))
}

/// The plans' programs one after another, padded so that all have batches of the same sizes.
fn compile_alike(plans: &[Arc<Plan>], variant: Variant) -> Result<Vec<Operand>> {
    let programs = plans.iter().map(|plan| compile(plan, variant)).collect::<Result<Vec<_>>>()?;
    let mut sizes = vec![0; programs.iter().map(Vec::len).max().unwrap_or(0)];
    for batches in &programs {
        sizes.iter_mut().zip(batches).for_each(|(size, batch)| *size = batch.len().max(*size));
    }
    // A copy of no bytes to nowhere.
    let padding = Operand { sources: 1, place: PLACE_INPUT as u8, ..Operand::zeroed() };
    let mut operands = Vec::new();
    for batches in programs {
        for (batch, &size) in batches.into_iter().chain(repeat(Vec::new())).zip(&sizes) {
            let padded = batch.into_iter().chain(repeat(padding)).take(size);
            operands.extend(padded.map(|operand| Operand { batch: size as u16, ..operand }));
        }
    }
    Ok(operands)
}

/// The operands of each batch.
fn compile(plan: &Plan, mut variant: Variant) -> Result<Vec<Vec<Operand>>> {
    if plan.steps.iter().any(|step| depth_of(step) > FOLD_DEPTH) {
        let text = "the hosts' shares of the ranks are too irregular for a fold on the GPU";
        return Err(Error::Refused(text.into()));
    }
    let mut program = Vec::new();
    // One operand is kept for the multicast buffer.
    for batch in plan.batches(TEAM_THREADS as usize - 1) {
        let mut operands = Vec::new();
        for step in &plan.steps[batch] {
            let readers = step.destinations.iter().filter_map(|place| place.peer()).count();
            // The multicast buffer has room for one step's messages.
            let multicasts = readers > 1 && std::mem::take(&mut variant.multicasts);
            operands.extend(operands_of(plan, step, Variant { multicasts, ..variant }));
        }
        let size = operands.len();
        if size > TEAM_THREADS as usize {
            let (most, needed) = (TEAM_THREADS - 1, size - 1);
            return Err(Error::Refused(format!(
                "a step on the GPU can join {most} ranks or hosts, and this call needs {needed}"
            )));
        }
        program.push(operands);
    }
    Ok(program)
}

/// The most subtrees that wait for their right neighbours while a step is folded.
fn depth_of(step: &Step) -> u32 {
    let before_each = step
        .sources
        .iter()
        .scan(0_u64, |ranks, source| Some(std::mem::replace(ranks, *ranks + (1 << source.level))));
    before_each.map(u64::count_ones).max().unwrap_or(0)
}

fn operands_of(plan: &Plan, step: &Step, variant: Variant) -> Vec<Operand> {
    let multicast_buffer = variant.multicasts.then_some((PLACE_MULTICAST_BUFFER as u8, 0));
    let readable = multicast_buffer.or(plan.zero_copy_source(step, false).map(encode));
    // All the blocks of a step are equally long, and the first is the one that it can send with
    // zero copy.
    let first = step.places().map(|(place, _)| encode(place)).find(|it| it.0 != PLACE_PEER as u8);
    // Its readers are to copy a block to where this rank does, which may lie otherwise than its source.
    let copied_to = step.destinations.first().filter(|it| matches!(it, Place::Output(_)));
    let anchor = copied_to.filter(|_| step.action == Action::Copy).map(|&it| encode(it)).or(first);
    let anchor = anchor.filter(|_| variant.skews && !plan.widens && !variant.uneven);
    let shared = Operand {
        from: step.span.from,
        to: step.span.to,
        lag: if plan.pipelined { step.stage as u16 } else { 0 },
        anchor: anchor.map_or(0, |(place, block)| (place + 1) | (block as u8) << 4),
        sources: step.sources.len() as u8,
        destinations: (step.destinations.len() + usize::from(variant.multicasts)) as u8,
        action: if step.action == Action::Copy { ACTION_COPY } else { ACTION_FOLD } as u8,
        finishes: (step.action == Action::Fold(Output::Final)).into(),
        ..Operand::zeroed()
    };
    let listed = |(place, index): (u8, u32)| 2 * index + u32::from(place);
    let at = |(place, index), form| Operand {
        place,
        index: if u32::from(place) == PLACE_SCRATCH { plan.scratch_from() } else { index },
        block: match u32::from(place) {
            PLACE_INPUT | PLACE_OUTPUT => listed((place, index)),
            _ => first.map_or(0, listed),
        },
        partial: (form == Form::Partial).into(),
        ..shared
    };
    let track = |place| if let Place::Peer(_, track) = place { track as u8 } else { 0 };
    let sources = step.sources.iter().enumerate().map(|(index, source)| Operand {
        is_first: (index == 0).into(),
        level: source.level,
        track: track(source.place),
        ..at(encode(source.place), source.form)
    });
    let destinations = step.destinations.iter().map(|&place| {
        let readable = readable.filter(|_| place.peer().is_some());
        let zero_copy_place = readable.map_or(0, |(place, _)| place + 1);
        let operand = at(encode(place), step.result_form());
        let block = match readable {
            _ if variant.uneven => operand.block,
            buffer => buffer.map_or(0, |(_, block)| block),
        };
        Operand { writes: 1, track: track(place), zero_copy_place, block, ..operand }
    });
    sources
        .chain(destinations)
        .chain(multicast_buffer.map(|multicast_buffer| Operand {
            writes: 1,
            block: 0,
            ..at(multicast_buffer, step.result_form())
        }))
        .collect()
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

fn is_alike(fold: &Step, Variant { widens, premultiplied, .. }: Variant) -> bool {
    let one_level = fold.sources.iter().all(|source| source.level == fold.sources[0].level);
    let is_narrow = || fold.operands().all(|(_, form, _)| form == Form::Input);
    one_level && !premultiplied && (!widens || is_narrow())
}
