//! Copying, with or without the cache.

use std::ptr;

use crate::{
    InstructionSet,
    vector::{Vector, finish_streaming},
};

pub(crate) const CACHE_LINE: usize = 64;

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
    // SAFETY: the caller's promise. The three parts cover `bytes`, and the second is whole lines.
    unsafe {
        if !streaming || bytes < 2 * CACHE_LINE {
            return ptr::copy_nonoverlapping(source, destination, bytes);
        }
        let head = destination.addr().wrapping_neg() % CACHE_LINE;
        let tail = bytes - (bytes - head) % CACHE_LINE;
        ptr::copy_nonoverlapping(source, destination, head);
        (InstructionSet::best().0.stream_lines)(
            source.add(head),
            destination.add(head),
            tail - head,
        );
        ptr::copy_nonoverlapping(source.add(tail), destination.add(tail), bytes - tail);
    }
    finish_streaming();
}

/// # Safety
/// As for [`copy`]; the destination is whole cache lines, and [`finish_streaming`] follows.
#[inline(always)]
pub(crate) unsafe fn stream_lines<V: Vector>(
    source: *const u8,
    destination: *mut u8,
    bytes: usize,
) {
    let width = size_of::<V>();
    for i in 0..bytes / width {
        // SAFETY: the caller's promise; a line is a whole number of registers.
        unsafe { V::load(source.add(i * width), width).stream(destination.add(i * width), width) };
    }
}
