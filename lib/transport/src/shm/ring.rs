//! The queue of cells from one rank to another, in memory that both map.
//!
//! A cell belongs to the sender until it stores the cell's sequence number, then to the receiver
//! until it counts the cell as consumed. The same two steps hand over whatever memory the cell
//! points to. All-zero memory is an empty ring.

use super::sync::{AtomicU32, CELLS, Guarded, Ordering, fence};

/// The most payload that a cell holds. The first 32 bytes share a cache line with the flag.
pub(super) const INLINE_BYTES: usize = 96;

/// What a cell says. The ring gives the fields no meaning.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Body {
    pub(super) fingerprint: [u64; 2],
    pub(super) tag: u32,
    pub(super) length_and_place: u32,
    pub(super) words: [u64; INLINE_BYTES / 8],
}

/// Processors fetch cache lines in pairs, hence the alignment.
#[derive(Default)]
#[repr(C, align(128))]
struct Cell {
    /// One more than the number of the message in the cell.
    sequence: AtomicU32,
    /// The sender's count of cells consumed in the other direction. Ranks that answer each other
    /// get their credit this way, and never miss on [`Ring::consumed`].
    credit: AtomicU32,
    body: Guarded<Body>,
}

#[derive(Default)]
#[repr(align(128))]
struct Line(AtomicU32);

#[derive(Default)]
#[repr(C)]
pub(super) struct Ring {
    cells: [Cell; CELLS as usize],
    /// Written by the receiver.
    consumed: Line,
    /// Set by a sender that has taken back memory which unconsumed cells point to.
    revoked: Line,
}

// SAFETY: a cell's body is touched only by the side that the protocol gives it to.
unsafe impl Sync for Ring {}

/// One rank's ends of the two rings between it and a peer. Counters wrap.
pub(super) struct RingPair<'a> {
    outgoing: &'a Ring,
    incoming: &'a Ring,
    sent: u32,
    /// How many of the sent cells are known to be consumed.
    credited: u32,
    received: u32,
}

impl<'a> RingPair<'a> {
    /// # Safety
    /// The rings are unused, and the only other pair made of them has them the other way round.
    pub(super) unsafe fn new(outgoing: &'a Ring, incoming: &'a Ring) -> Self {
        Self { outgoing, incoming, sent: 0, credited: 0, received: 0 }
    }

    /// The number that the next message gets.
    #[inline]
    pub(super) fn sent(&self) -> u32 {
        self.sent
    }

    /// How many of the latest messages are not known to be consumed: at most [`CELLS`].
    #[inline]
    pub(super) fn outstanding(&self) -> u32 {
        self.sent.wrapping_sub(self.credited)
    }

    /// Reads the receiver's count, at the price of a cache miss if it has changed.
    #[inline]
    pub(super) fn refresh(&mut self) {
        // Acquire pairs with `consume`: the receiver's reads end before our next writes begin.
        self.credit(self.outgoing.consumed.0.load(Ordering::Acquire));
    }

    /// Ignores a count that is stale, or that claims more than was sent.
    #[inline]
    fn credit(&mut self, consumed: u32) {
        if consumed.wrapping_sub(self.credited) <= self.outstanding() {
            self.credited = consumed;
        }
    }

    #[inline(always)]
    pub(super) fn has_room(&mut self) -> bool {
        if self.outstanding() == CELLS {
            self.refresh();
        }
        self.outstanding() < CELLS
    }

    /// Fills the next cell and hands it over.
    ///
    /// # Panics
    /// Unless [`has_room`](Self::has_room) has said yes since the last call.
    #[inline(always)]
    pub(super) fn publish(&mut self, fill: impl FnOnce(&mut Body)) {
        assert!(self.outstanding() < CELLS, "a message was sent into a full ring");
        let cell = &self.outgoing.cells[(self.sent % CELLS) as usize];
        // SAFETY: the cell's last message was credited, so the receiver is done with it.
        cell.body.with_mut(|body| fill(unsafe { &mut *body }));
        cell.credit.store(self.received, Ordering::Relaxed);
        self.sent = self.sent.wrapping_add(1);
        // Release pairs with `front`, for the body, what it points to, and the credit.
        cell.sequence.store(self.sent, Ordering::Release);
    }

    /// Where the next message will be written, for prefetching.
    #[inline]
    pub(super) fn next_cell(&self) -> *const u8 {
        (&raw const self.outgoing.cells[(self.sent % CELLS) as usize]).cast()
    }

    /// Where the next message will arrive, for prefetching.
    #[inline]
    pub(super) fn front_cell(&self) -> *const u8 {
        (&raw const self.incoming.cells[(self.received % CELLS) as usize]).cast()
    }

    /// A hint that [`front`](Self::front) will show a cell.
    #[inline]
    pub(super) fn has_front(&self) -> bool {
        let cell = &self.incoming.cells[(self.received % CELLS) as usize];
        cell.sequence.load(Ordering::Relaxed) == self.received.wrapping_add(1)
    }

    /// Reads the oldest unconsumed cell, which stays as it is until [`consume`](Self::consume).
    #[inline(always)]
    pub(super) fn front<R>(&mut self, read: impl FnOnce(*const Body) -> R) -> Option<R> {
        let cell = &self.incoming.cells[(self.received % CELLS) as usize];
        if cell.sequence.load(Ordering::Acquire) != self.received.wrapping_add(1) {
            return None;
        }
        self.credit(cell.credit.load(Ordering::Relaxed));
        Some(cell.body.with(read))
    }

    /// Hands back the cell that [`front`](Self::front) showed.
    #[inline]
    pub(super) fn consume(&mut self) {
        self.received = self.received.wrapping_add(1);
        self.incoming.consumed.0.store(self.received, Ordering::Release);
    }

    /// The same, but the sender may hear of it only when half a ring has been consumed. One that runs
    /// ahead spins on the count, so that each store to it is a cache miss.
    #[inline]
    pub(super) fn consume_quietly(&mut self) {
        self.received = self.received.wrapping_add(1);
        if self.received.is_multiple_of(CELLS / 2) {
            self.incoming.consumed.0.store(self.received, Ordering::Release);
        }
    }

    /// Warns the receiver that memory we pointed it to may change from now on.
    pub(super) fn revoke(&self) {
        self.outgoing.revoked.0.store(1, Ordering::Relaxed);
        // Pairs with `is_revoked`, as in a sequence lock: who sees a later write sees the flag.
        fence(Ordering::SeqCst);
    }

    /// Whether what was just read through a cell may have changed under the reader.
    #[inline]
    pub(super) fn is_revoked(&self) -> bool {
        fence(Ordering::Acquire);
        self.incoming.revoked.0.load(Ordering::Relaxed) != 0
    }
}
