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
    ) -> Result<Self> {
        let device = Self { memory: Memory::Device(stream), after: None };
        if call.count == 0 {
            // Every rank must choose alike, and an empty call's pointers say nothing.
            return Ok(if communicator.gpu().is_some() { device } else { Self::HOST });
        }
        match (arguments(communicator, call), raw::reaches_pageable(communicator)) {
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
) -> (Option<&'static str>, Option<&'static str>) {
    let is_root = call.rank as usize == communicator.rank();
    let (read, written) = call.kind.blocks(is_root, communicator.size() as u32);
    let in_place = read > 0 && call.input == call.output;
    let scalar = match call.scalar {
        Scalar::At(address) => ptr::with_exposed_provenance(address),
        Scalar::Value(_) => ptr::null(),
    };
    let is_stream_ordered =
        if REMEMBERS.get() { is_known_or_stream_ordered } else { raw::is_stream_ordered };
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
#[derive(Clone, Copy)]
struct Known {
    questions: usize,
    /// The start and the length of the latest ones.
    allocations: [(usize, usize); 4],
}

const NOTHING: Known = Known { questions: 0, allocations: [(0, 0); 4] };

thread_local! {
    /// Apart from the rest, so that a call outside any group reads one plain byte.
    static REMEMBERS: Cell<bool> = const { Cell::new(false) };
    static KNOWN: Cell<Known> = const { Cell::new(NOTHING) };
}

/// Says whether to remember allocations from now on, starting with none.
#[inline]
pub(crate) fn remember_allocations(remembers: bool) {
    REMEMBERS.set(remembers);
    if remembers {
        KNOWN.set(NOTHING);
    }
}

#[inline]
fn is_known_or_stream_ordered(address: *const u8) -> bool {
    /// Learning an allocation takes a second question, which a short group does not earn back.
    const PLAIN_QUESTIONS: usize = 4;
    let mut known = KNOWN.get();
    if known.allocations.iter().any(|&(start, len)| address.addr().wrapping_sub(start) < len) {
        return true;
    }
    if !raw::is_stream_ordered(address) {
        return false;
    }
    known.questions += 1;
    if known.questions > PLAIN_QUESTIONS
        && let Some(range) = raw::allocation_around(address)
    {
        known.allocations[known.questions % known.allocations.len()] = (range.start, range.len());
    }
    KNOWN.set(known);
    true
}
