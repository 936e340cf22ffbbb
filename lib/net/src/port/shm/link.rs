//! The link to one rank of the node: what cells mean, and the checks on those that arrive.

use std::{ptr, slice, sync::Arc};

use super::{
    bell::Bell,
    layout::Layout,
    loans::Borrowed,
    prefetch,
    ring::{Body, Channel, INLINE_BYTES, Ring},
    sync::CELLS,
};
use crate::{
    SharedMemory,
    port::{Header, MAX_MESSAGE, Message},
};

/// Where a payload is. The top bits of a cell's length say which.
#[derive(Clone, Copy)]
pub(super) enum Place {
    /// To be copied into the cell from here.
    Inline(*const u8),
    /// At `offset` in the sender's segment.
    Arena { claim: Claim, offset: usize },
    /// At `offset` in one of the sender's allocations.
    Loan { id: u64, offset: usize },
}

const CELL_HEADER_BYTES: usize = 128 - INLINE_BYTES;
const PLACE_SHIFT: u32 = 30;
const INLINE: u32 = 0;
const ARENA: u32 = 1;
const LOAN: u32 = 2;

/// A block that a message keeps in use: which arena of the link's pool, and where.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) arena: usize,
    pub(super) position: u64,
}

/// A cell that points outside the memory it may point to.
pub(in crate::port) struct OutOfBounds;

pub(super) struct Link {
    pub(super) peer: u32,
    pub(super) pool: usize,
    /// Borrows from `segment` and from ours, which the links' owner keeps.
    pub(super) channel: Channel<'static>,
    /// Whether the peer may be asleep over something that we have done since we last rang.
    pub(super) owes_wake: bool,
    /// Whether the message being read lies in the peer's own buffer.
    pub(super) reads_loan: bool,
    /// By cell.
    claims: [Option<Claim>; CELLS as usize],
    /// The count of sent messages just after the last loan, until that is consumed.
    lent_through: Option<u32>,
    /// The peer's allocation that was last read.
    allocation: Option<(u64, Arc<SharedMemory>)>,
    first_arena: usize,
    segment: SharedMemory,
}

impl Link {
    /// `ours` and `theirs` are each a segment and its owner's number within the node.
    ///
    /// # Safety
    /// Both segments are new and have `layout`, and ours outlives the link.
    pub(super) unsafe fn new(
        peer: u32,
        layout: Layout,
        ours: (&SharedMemory, usize),
        theirs: (SharedMemory, usize),
    ) -> Self {
        // SAFETY: the layout has a ring at both places, zeros are an empty ring, and the peer makes
        // the one other channel on the two.
        let channel = unsafe {
            let ring =
                |segment: &SharedMemory, to| &*segment.as_ptr().add(layout.ring(to)).cast::<Ring>();
            Channel::new(ring(ours.0, theirs.1), ring(&theirs.0, ours.1))
        };
        Self {
            peer,
            pool: layout.pool_of(theirs.1),
            channel,
            owes_wake: false,
            reads_loan: false,
            claims: [None; CELLS as usize],
            lent_through: None,
            allocation: None,
            first_arena: layout.first_arena(),
            segment: theirs.0,
        }
    }

    #[inline]
    pub(super) fn bell(&self) -> &Bell {
        // SAFETY: a segment starts with a bell.
        unsafe { &*self.segment.as_ptr().cast() }
    }

    /// # Safety
    /// An inline place is readable for `bytes`, which are at most [`INLINE_BYTES`].
    #[inline(always)]
    pub(super) unsafe fn publish(&mut self, header: &Header, bytes: usize, place: Place) {
        let cell = self.channel.next_cell();
        let claim = &mut self.claims[(self.channel.sent() % CELLS) as usize];
        *claim = None;
        self.channel.publish(|body| {
            let code = match place {
                Place::Inline(payload) => {
                    // SAFETY: the caller's promise.
                    unsafe {
                        payload.copy_to_nonoverlapping(body.words.as_mut_ptr().cast(), bytes)
                    };
                    INLINE
                }
                Place::Arena { claim: block, offset } => {
                    (*claim, body.words[0]) = (Some(block), offset as u64);
                    ARENA
                }
                Place::Loan { id, offset } => {
                    (body.words[0], body.words[1]) = (offset as u64, id);
                    LOAN
                }
            };
            (body.fingerprint, body.tag) = (header.fingerprint, header.tag);
            body.length_and_place = bytes as u32 | code << PLACE_SHIFT;
        });
        let mut touched = CELL_HEADER_BYTES;
        match place {
            Place::Inline(_) => touched += bytes,
            Place::Arena { .. } => {}
            Place::Loan { .. } => self.lent_through = Some(self.channel.sent()),
        }
        prefetch::for_others(cell, touched);
        prefetch::for_writing(self.channel.next_cell(), touched);
    }

    /// The oldest block of this arena that the peer has not finished with.
    pub(super) fn oldest_claim(&mut self, arena: usize) -> Option<u64> {
        if self.channel.outstanding() > 0 {
            self.channel.refresh();
        }
        let cell = |age| (self.channel.sent().wrapping_sub(age) % CELLS) as usize;
        let mut claims =
            (1..=self.channel.outstanding()).rev().filter_map(|age| self.claims[cell(age)]);
        claims.find(|claim| claim.arena == arena).map(|claim| claim.position)
    }

    /// Whether the peer may yet read memory that we lent it.
    #[inline]
    pub(super) fn has_loans(&mut self) -> bool {
        let Some(through) = self.lent_through else { return false };
        self.channel.refresh();
        if self.channel.sent().wrapping_sub(through) >= self.channel.outstanding() {
            self.lent_through = None;
        }
        self.lent_through.is_some()
    }

    /// The next message. One in an allocation that is not mapped yet has not arrived.
    #[inline(always)]
    pub(super) fn peek(&mut self, borrowed: &Borrowed) -> Result<Option<Message<'_>>, OutOfBounds> {
        let Some(body) = self.channel.front(|body: *const Body| body) else { return Ok(None) };
        // SAFETY: the cell is ours until it is consumed. A word that is checked is read just once,
        // so that not even a peer that breaks the protocol can change it after the check.
        let (header, word, inline, offset, id) = unsafe {
            let words = (&raw const (*body).words).cast::<u64>();
            let header = Header { fingerprint: (*body).fingerprint, tag: (*body).tag };
            let word = ptr::read_volatile(&raw const (*body).length_and_place);
            (header, word, words.cast::<u8>(), words.read_volatile() as usize, *words.add(1))
        };
        let bytes = (word % (1 << PLACE_SHIFT)) as usize;
        let within = |memory: &SharedMemory| {
            let fits =
                bytes <= MAX_MESSAGE && offset <= memory.len() && bytes <= memory.len() - offset;
            fits.then(|| memory.as_ptr().wrapping_add(offset).cast_const()).ok_or(OutOfBounds)
        };
        let start = match word >> PLACE_SHIFT {
            INLINE if bytes <= INLINE_BYTES => inline,
            ARENA if offset >= self.first_arena => within(&self.segment)?,
            LOAN => {
                if self.allocation.as_ref().is_none_or(|(known, _)| *known != id) {
                    self.allocation = borrowed.get(self.peer, id).map(|memory| (id, memory));
                }
                let Some((_, memory)) = &self.allocation else { return Ok(None) };
                self.reads_loan = true;
                within(memory)?
            }
            _ => return Err(OutOfBounds),
        };
        // SAFETY: the range was checked, and the sender leaves it alone until the cell is consumed.
        Ok(Some(Message { header, payload: unsafe { slice::from_raw_parts(start, bytes) } }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::port::{Lane, seeded::Seeded};

    #[test]
    fn a_cell_of_junk_never_points_outside_shared_memory() {
        let layout = Layout::new(Lane::Collective, 2);
        let segments = [0, 1].map(|_| SharedMemory::new(layout.bytes()).unwrap());
        let end = |own: usize| {
            let theirs = SharedMemory::map(segments[1 - own].descriptor().unwrap()).unwrap();
            // SAFETY: the segments are new, and are dropped after the links.
            unsafe { Link::new(1 - own as u32, layout, (&segments[own], own), (theirs, 1 - own)) }
        };
        let (mut sender, mut receiver) = (end(0), end(1));
        let (borrowed, lent) = (Borrowed::default(), SharedMemory::new(1 << 16).unwrap());
        let ranges =
            [&receiver.segment, &lent].map(|memory| (memory.as_ptr().addr(), memory.len()));
        borrowed.insert(0, 1, lent);
        let (mut random, mut accepted, mut refused) = (Seeded::new(2), 0, 0);
        for _ in 0..50_000 {
            let mut word = || random.word() >> random.below(64);
            let (length, place, offset, id) = (word() as u32, word() as u32, word(), word() % 3);
            assert!(sender.channel.has_room());
            sender.channel.publish(|body| {
                body.length_and_place = length | place << PLACE_SHIFT;
                (body.words[0], body.words[1]) = (offset, id);
            });
            match receiver.peek(&borrowed) {
                Ok(Some(Message { payload, .. })) => {
                    let (from, to) = (payload.as_ptr().addr(), payload.as_ptr_range().end.addr());
                    assert!(ranges.iter().any(|&(start, len)| start <= from && to <= start + len));
                    assert!(payload.len() <= MAX_MESSAGE);
                    accepted += 1;
                }
                Ok(None) => assert_ne!(id, 1),
                Err(OutOfBounds) => refused += 1,
            }
            receiver.channel.consume();
        }
        assert!(accepted > 1000 && refused > 1000, "{accepted} accepted, {refused} refused");
    }
}
