//! Telling from a call's addresses whether the GPU or the CPU runs it, since the C API does not say.

use std::{cell::Cell, ptr};

use allfold::{
    Communicator,
    raw::{self, Call, Memory, Scalar, Stream},
};

use crate::{Result, argument::invalid};

#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub(crate) memory: Memory,
    /// A stream whose kernels may be using the buffers of a host call, which must wait for them.
    pub(crate) after: Option<Stream>,
}

impl Placement {
    pub(crate) const HOST: Self = Self { memory: Memory::Host, after: None };

    /// # Safety
    /// If the communicator has a GPU, the stream is valid.
    #[inline(always)]
    pub(crate) unsafe fn of(
        communicator: &Communicator,
        call: &Call,
        stream: Stream,
        is_in_group: bool,
    ) -> Result<Self> {
        let device = Self { memory: Memory::Device(stream), after: None };
        if call.count == 0 {
            // Every rank must choose alike, and an empty call's pointers say nothing.
            return Ok(if communicator.gpu().is_some() { device } else { Self::HOST });
        }
        match (arguments(communicator, call, is_in_group), raw::reaches_pageable(communicator)) {
            ((Some(_), None), _) => Ok(device),
            // Ranks other than a root see only one of the buffers, and might choose the host.
            ((Some(_), Some(_)), true) if !call.kind.has_root() => Ok(device),
            ((Some(on_gpu), Some(on_host)), _) => Err(invalid(format_args!(
                "the {on_gpu} is in GPU or pinned memory and the {on_host} in pageable host memory: \
                 one call takes one kind"
            ))),
            ((None, _), false) => Ok(Self::HOST),
            // SAFETY: the caller's promise.
            ((None, _), true) => Ok(match unsafe { raw::is_capturing(communicator, stream) }? {
                true => device,
                false => Self { after: Some(stream), ..Self::HOST },
            }),
        }
    }
}

/// Of the arguments that this rank uses, one that the GPU must move and one in pageable memory.
#[inline(always)]
fn arguments(
    communicator: &Communicator,
    call: &Call,
    is_in_group: bool,
) -> (Option<&'static str>, Option<&'static str>) {
    let is_root = call.rank as usize == communicator.rank();
    let (read, written) = call.kind.blocks(is_root, communicator.size() as u32);
    let in_place = read > 0 && call.input == call.output;
    let scalar = match call.scalar {
        Scalar::At(address) => ptr::with_exposed_provenance(address),
        Scalar::Value(_) => ptr::null(),
    };
    let is_stream_ordered = if is_in_group && communicator.gpu().is_some() {
        is_known_or_stream_ordered
    } else {
        raw::is_stream_ordered
    };
    let (mut on_gpu, mut on_host) = (None, None);
    let mut classify = |name, address: *const u8, is_used| {
        // A NULL buffer is left for validation to report.
        if is_used && !address.is_null() {
            *if is_stream_ordered(address) { &mut on_gpu } else { &mut on_host } = Some(name);
        }
    };
    classify("input", call.input, read > 0);
    classify("output", call.output, written > 0 && !in_place);
    classify("scalar", scalar, true);
    (on_gpu, on_host)
}

/// What an open group knows of the GPU's memory. Its calls' buffers last until it ends, and most
/// lie in a few allocations, so it need not ask the driver about each.
struct Known {
    next: Cell<Question>,
    learnt: Cell<usize>,
    /// The start and the length of the latest ones.
    allocations: [Cell<(usize, usize)>; 4],
}

/// What to ask the driver of an address. It gives an allocation as quickly as a kind of memory, but
/// takes ten times as long to refuse one, so a group risks at most one refusal.
#[derive(Clone, Copy, PartialEq)]
enum Question {
    First,
    Allocation,
    Kind,
}

thread_local! {
    static KNOWN: Known = const {
        let allocations = [const { Cell::new((0, 0)) }; 4];
        Known { next: Cell::new(Question::First), learnt: Cell::new(0), allocations }
    };
}

/// Call it as a group opens, since the last one's buffers may have been freed.
#[inline]
pub(crate) fn forget_allocations() {
    KNOWN.with(|known| {
        known.next.set(Question::First);
        known.learnt.set(0);
    });
}

#[inline]
fn is_known_or_stream_ordered(address: *const u8) -> bool {
    KNOWN.with(|Known { next, learnt, allocations }| {
        let mut known = allocations.iter().take(learnt.get()).map(Cell::get);
        if known.any(|(start, len)| address.addr().wrapping_sub(start) < len) {
            return true;
        }
        if next.get() == Question::Allocation
            && let Some(range) = raw::allocation_around(address)
        {
            let place = learnt.replace(learnt.get() + 1) % allocations.len();
            allocations[place].set((range.start, range.len()));
            return true;
        }
        let is_stream_ordered = raw::is_stream_ordered(address);
        let is_promising = is_stream_ordered && next.get() == Question::First;
        next.set(if is_promising { Question::Allocation } else { Question::Kind });
        is_stream_ordered
    })
}
