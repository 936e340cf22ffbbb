//! The rings in pinned memory through which kernels exchange parts of puts with a relay thread.
//!
//! `kernels/one_sided.cuh` has the kernels' side. One thread at a time may use each direction.

use std::mem::offset_of;
use std::slice;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::layout::{
    NO_SIGNAL, RELAY_CELL_BYTES, RELAY_CELLS, RELAY_DATA, RELAY_RING_BYTES, RelayCell, RelayRing,
};
use crate::memory::Pinned;
use crate::{Gpu, Result};

const OUTGOING: usize = 0;
const INCOMING: usize = RELAY_RING_BYTES as usize;

/// What goes with some of a put's bytes.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// The other rank.
    pub peer: u32,
    /// The window's number.
    pub window: u32,
    /// The offset in the window, or in a part for this rank's kernels the address.
    pub place: u64,
    /// The signal that follows the bytes, if they are a put's last.
    pub signal: Option<u32>,
}

impl Part {
    /// The most bytes of a part.
    pub const BYTES: usize = RELAY_CELL_BYTES as usize;
}

/// Both directions.
pub struct RelayRings(pub(crate) Pinned);

fn cell(ring: usize, number: u32) -> usize {
    ring + offset_of!(RelayRing, cells) + (number % RELAY_CELLS) as usize * size_of::<RelayCell>()
}

fn data(ring: usize, number: u32) -> usize {
    ring + (RELAY_DATA + number % RELAY_CELLS * RELAY_CELL_BYTES) as usize
}

impl RelayRings {
    pub(crate) fn new(gpu: &Gpu) -> Result<Self> {
        Pinned::new(gpu, 2 * RELAY_RING_BYTES as usize).map(Self)
    }

    /// The counts of cells that are posted and consumed.
    fn counts(&self, ring: usize) -> [&AtomicU32; 2] {
        [offset_of!(RelayRing, posted), offset_of!(RelayRing, consumed)]
            .map(|at| self.0.word(ring + at))
    }

    /// The outgoing part with this number, once a kernel has posted it.
    ///
    /// # Safety
    /// The part has not been [consumed](Self::consume), and is not while its bytes are in use.
    pub unsafe fn outgoing(&self, number: u32) -> Option<(Part, &[u8])> {
        // Acquire pairs with the kernel's fence.
        if self.counts(OUTGOING)[0].load(Acquire) == number {
            return None;
        }
        // SAFETY: a kernel leaves a posted cell alone until it is consumed.
        unsafe {
            let RelayCell { place, bytes, peer, window, signal } = self
                .0
                .bytes(cell(OUTGOING, number), size_of::<RelayCell>())
                .cast::<RelayCell>()
                .read();
            let bytes = slice::from_raw_parts(
                self.0.bytes(data(OUTGOING, number), bytes as usize),
                bytes as usize,
            );
            Some((
                Part { peer, window, place, signal: (signal != NO_SIGNAL).then_some(signal) },
                bytes,
            ))
        }
    }

    /// Says that the first `count` outgoing parts no longer need this process.
    pub fn consume(&self, count: u32) {
        self.counts(OUTGOING)[1].store(count, Release);
    }

    /// Gives kernels a part, unless there is no room.
    ///
    /// # Safety
    /// Kernels may write its bytes at its place until its window is [forgotten](Self::forget).
    pub unsafe fn deliver(&self, Part { peer, window, place, signal }: Part, bytes: &[u8]) -> bool {
        assert!(bytes.len() <= Part::BYTES);
        let [posted, consumed] = self.counts(INCOMING);
        let number = posted.load(Relaxed);
        if number.wrapping_sub(consumed.load(Acquire)) == RELAY_CELLS {
            return false;
        }
        let header = RelayCell {
            place,
            bytes: bytes.len() as u32,
            peer,
            window,
            signal: signal.unwrap_or(NO_SIGNAL),
        };
        // SAFETY: no kernel reads a cell before it is posted.
        unsafe {
            self.0.write(data(INCOMING, number), bytes);
            self.0.write(cell(INCOMING, number), bytemuck::bytes_of(&header));
        }
        posted.store(number.wrapping_add(1), Release);
        true
    }

    /// The fields at `offset` of the parts that kernels have yet to take.
    fn undelivered(&self, offset: usize) -> impl Iterator<Item = &AtomicU32> {
        let [posted, consumed] = self.counts(INCOMING).map(|count| count.load(Acquire));
        (0..posted.wrapping_sub(consumed))
            .map(move |back| self.0.word(cell(INCOMING, posted.wrapping_sub(back + 1)) + offset))
    }

    /// Whether kernels have yet to take a part from `peer`.
    pub fn holds_parts_of(&self, peer: u32) -> bool {
        self.undelivered(offset_of!(RelayCell, peer)).any(|it| it.load(Relaxed) == peer)
    }

    /// Keeps kernels from writing to a window. The parts' signals still count.
    pub fn forget(&self, window: u32) {
        let windows = self.undelivered(offset_of!(RelayCell, window));
        let cells = windows.zip(self.undelivered(offset_of!(RelayCell, bytes)));
        cells
            .filter(|(it, _)| it.load(Relaxed) == window)
            .for_each(|(_, bytes)| bytes.store(0, Release));
    }
}
