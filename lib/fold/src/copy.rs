//! Copying, with or without the cache.

use std::ptr;

use crate::{
    InstructionSet,
    vector::{Vector, finish_streaming},
};

pub(crate) const CACHE_LINE: usize = 64;

/// From about here the C library copies with `rep movsb`. On AMD's cores that can take five times as
/// long as a loop, unless source and destination have the same place in a cache line.
const LOOP_FROM_BYTES: usize = 2 << 10;

/// Copies `bytes` bytes. With `streaming`, the stores go around the cache where the CPU allows,
/// which spares reading the destination and pays off when it is far larger than the cache.
///
/// # Safety
/// The source is readable and the destination writable, and they are the same or do not overlap.
#[inline]
pub unsafe fn copy(source: *const u8, destination: *mut u8, bytes: usize, streaming: bool) {
    if ptr::eq(source, destination) {
        return;
    }
    let by_lines = match streaming {
        true => bytes >= 2 * CACHE_LINE,
        false => {
            bytes > LOOP_FROM_BYTES && source.addr() % CACHE_LINE != destination.addr() % CACHE_LINE
        }
    };
    // SAFETY: the caller's promise.
    unsafe {
        if by_lines {
            copy_by_lines(source, destination, bytes, streaming);
        } else {
            ptr::copy_nonoverlapping(source, destination, bytes);
        }
    }
}

/// As [`copy`], of at least a line, between buffers that are apart.
unsafe fn copy_by_lines(source: *const u8, destination: *mut u8, bytes: usize, streaming: bool) {
    let head = destination.addr().wrapping_neg() % CACHE_LINE;
    let tail = bytes - (bytes - head) % CACHE_LINE;
    let lines = InstructionSet::best().0.copy_lines[usize::from(streaming)];
    // SAFETY: the caller's promise. The three parts cover `bytes`, and the second is whole lines.
    unsafe {
        ptr::copy_nonoverlapping(source, destination, head);
        lines(source.add(head), destination.add(head), tail - head);
        ptr::copy_nonoverlapping(source.add(tail), destination.add(tail), bytes - tail);
    }
    if streaming {
        finish_streaming();
    }
}

/// # Safety
/// As for [`copy`]; the destination is whole cache lines, and [`finish_streaming`] follows if need be.
#[inline(always)]
pub(crate) unsafe fn copy_lines<V: Vector, const STREAMING: bool>(
    source: *const u8,
    destination: *mut u8,
    bytes: usize,
) {
    let width = size_of::<V>();
    for i in 0..bytes / width {
        // SAFETY: the caller's promise; a line is a whole number of registers.
        unsafe {
            let (register, to) =
                (V::load(source.add(i * width), width), destination.add(i * width));
            if STREAMING { register.stream(to, width) } else { register.store(to, width) }
        }
    }
}
