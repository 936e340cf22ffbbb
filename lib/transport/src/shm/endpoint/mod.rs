//! The endpoint for one rank of the domain: what cells mean, and the checks on those that arrive.

use std::{mem, ptr, slice, sync::Arc};

use allfold_os::SharedMemory;

use super::{
    bounce_buffers::BounceBuffers,
    cache,
    doorbell::Doorbell,
    layout::Layout,
    mappings::{Imports, Key},
    ring::{Body, INLINE_BYTES, Ring, RingPair},
    sync::CELLS,
};
use crate::{
    Header, MAX_MESSAGE, Message,
    region::{Regions, Target},
    transport::{COMPLETE, EVERYTHING, Mark},
};

/// Where a payload is. The top bits of a cell's length say which.
#[derive(Clone, Copy)]
pub(super) enum Place {
    /// To be copied into the cell from here.
    Inline(*const u8),
    /// At `offset` in the sender's segment. If `marked`, its one reader [marks](cache::mark) it.
    Arena { claim: Claim, offset: usize, marked: bool },
    /// At `offset` in one of the sender's allocations.
    ZeroCopy { id: u64, offset: usize },
    /// In the pair's bounce buffer of this number.
    BounceBuffer(usize),
    /// At `offset` in one of the receiver's regions, where it was put.
    Region { index: u32, offset: usize },
}

const CELL_HEADER_BYTES: usize = 128 - INLINE_BYTES;
const PLACE_SHIFT: u32 = 29;
const INLINE: u32 = 0;
const ARENA: u32 = 1;
const ZERO_COPY: u32 = 2;
const BOUNCE_BUFFER: u32 = 3;
const REGION: u32 = 4;

/// A block that a message keeps in use: which arena of the endpoint's pool, and where.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub(super) arena: usize,
    pub(super) position: u64,
}

/// A cell from `peer` points outside the memory that it may point to.
pub(super) struct OutOfBounds {
    pub(super) peer: u32,
}

/// What is to be done when the message being read is released.
#[derive(Clone, Copy)]
enum Reading {
    Nothing,
    /// Not even tell the peer at once, since only the cell is freed.
    Quiet,
    /// Check that the peer has not taken its buffer back.
    ZeroCopy,
    /// Keep this bounce buffer.
    BounceBuffer(usize),
    /// Mark this block of the peer's segment.
    Block {
        offset: usize,
        bytes: usize,
    },
}

pub(super) struct ShmEndpoint {
    pub(super) peer: u32,
    pub(super) pool: usize,
    /// Borrows from `segment` and from our own segment, which the transport keeps.
    pub(super) rings: RingPair<'static>,
    /// Whether the peer may be asleep over something that we have done since we last rang.
    pub(super) owes_wake: bool,
    pub(super) bounce_buffers: BounceBuffers,
    reading: Reading,
    /// What that is for a payload that lies in its cell.
    inline: Reading,
    /// The block, if any, of the message in each cell.
    claims: [Option<Claim>; CELLS as usize],
    /// The mark of the last zero-copy send, until the peer has read it. Its low half is the count
    /// of messages up to that send. Every other message is complete as soon as it is published.
    zero_copy_mark: Mark,
    /// The peer's allocation that was last read.
    allocation: Option<(u64, Arc<SharedMemory>)>,
    first_arena: usize,
    segment: SharedMemory,
}

impl ShmEndpoint {
    /// `ours` and `theirs` are each a segment and its owner's number within the domain.
    ///
    /// # Safety
    /// Both segments are new and have `layout`, and ours outlives the endpoint.
    pub(super) unsafe fn new(
        peer: u32,
        layout: Layout,
        ours: (&SharedMemory, usize),
        theirs: (SharedMemory, usize),
    ) -> Self {
        // The number that each of the two ranks has for its endpoint.
        let is_lower = ours.1 < theirs.1;
        let (here, there) = if is_lower { (theirs.1 - 1, ours.1) } else { (theirs.1, ours.1 - 1) };
        // SAFETY: the layout has a ring at both places, zeros are an empty ring, and the peer makes
        // the one other pair of these rings.
        let rings = unsafe {
            let ring =
                |segment: &SharedMemory, to| &*segment.as_ptr().add(layout.ring(to)).cast::<Ring>();
            RingPair::new(ring(ours.0, here), ring(&theirs.0, there))
        };
        let bounce_pool =
            |segment: &SharedMemory, to| segment.as_ptr().wrapping_add(layout.bounce_pool(to));
        Self {
            peer,
            pool: layout.pool_of(here),
            rings,
            owes_wake: false,
            bounce_buffers: BounceBuffers::new(
                layout.bounce_pool_shape(),
                bounce_pool(ours.0, here),
                bounce_pool(&theirs.0, there),
                is_lower,
            ),
            reading: Reading::Nothing,
            inline: if layout.batches_credits { Reading::Quiet } else { Reading::Nothing },
            claims: [None; CELLS as usize],
            zero_copy_mark: COMPLETE,
            allocation: None,
            first_arena: layout.first_arena(),
            segment: theirs.0,
        }
    }

    #[inline]
    pub(super) fn doorbell(&self) -> &Doorbell {
        // SAFETY: a segment starts with a doorbell.
        unsafe { &*self.segment.as_ptr().cast() }
    }

    /// Sends a cell, and gives the message's mark.
    ///
    /// # Safety
    /// An inline place is readable for `bytes`, which are at most [`INLINE_BYTES`].
    #[inline(always)]
    pub(super) unsafe fn publish(&mut self, header: &Header, bytes: usize, place: Place) -> Mark {
        let cell = self.rings.next_cell();
        let claim = &mut self.claims[(self.rings.sent() % CELLS) as usize];
        *claim = None;
        self.rings.publish(
            #[inline(always)]
            |body| {
                let code = match place {
                    Place::Inline(payload) => {
                        // SAFETY: the caller's promise.
                        unsafe {
                            payload.copy_to_nonoverlapping(body.words.as_mut_ptr().cast(), bytes)
                        };
                        INLINE
                    }
                    Place::Arena { claim: block, offset, marked } => {
                        *claim = Some(block);
                        (body.words[0], body.words[1]) = (offset as u64, marked.into());
                        ARENA
                    }
                    Place::ZeroCopy { id, offset } => {
                        (body.words[0], body.words[1]) = (offset as u64, id);
                        ZERO_COPY
                    }
                    Place::BounceBuffer(number) => {
                        body.words[0] = number as u64;
                        BOUNCE_BUFFER
                    }
                    Place::Region { index, offset } => {
                        (body.words[0], body.words[1]) = (offset as u64, index.into());
                        REGION
                    }
                };
                (body.fingerprint, body.tag) = (header.fingerprint, header.tag);
                body.length_and_place = bytes as u32 | code << PLACE_SHIFT;
            },
        );
        let mut touched = CELL_HEADER_BYTES;
        match place {
            Place::Inline(_) => touched += bytes,
            Place::Arena { .. } | Place::BounceBuffer(_) | Place::Region { .. } => {}
            Place::ZeroCopy { .. } => self.zero_copy_mark = 1 << 32 | Mark::from(self.rings.sent()),
        }
        // These hints cost nothing while the sender waits for an answer. A sender that runs ahead
        // of its receiver has no such wait, and they would slow it.
        if self.rings.outstanding() <= 2 {
            cache::demote(cell, touched);
            cache::prefetch_for_writing(self.rings.next_cell(), touched);
        }
        self.zero_copy_mark
    }

    /// The oldest block of this arena that the peer has not finished with.
    pub(super) fn oldest_claim(&mut self, arena: usize) -> Option<u64> {
        if self.rings.outstanding() > 0 {
            self.rings.refresh();
        }
        let cell = |age| (self.rings.sent().wrapping_sub(age) % CELLS) as usize;
        let mut claims =
            (1..=self.rings.outstanding()).rev().filter_map(|age| self.claims[cell(age)]);
        claims.find(|claim| claim.arena == arena).map(|claim| claim.position)
    }

    /// Whether the peer may yet read a buffer of ours in place.
    #[inline]
    pub(super) fn has_zero_copy_sends(&mut self) -> bool {
        if self.zero_copy_mark != COMPLETE {
            self.rings.refresh();
            if self.is_consumed(self.zero_copy_mark) {
                self.zero_copy_mark = COMPLETE;
            }
        }
        self.zero_copy_mark != COMPLETE
    }

    #[inline]
    pub(super) fn is_complete(&mut self, mark: Mark) -> bool {
        !self.has_zero_copy_sends()
            || mark == COMPLETE
            || mark != EVERYTHING && self.is_consumed(mark)
    }

    #[inline]
    fn is_consumed(&self, mark: Mark) -> bool {
        self.rings.sent().wrapping_sub(mark as u32) >= self.rings.outstanding()
    }

    /// The next message. One that lies in an allocation has not arrived until that is mapped.
    #[inline(always)]
    pub(super) fn peek(
        &mut self,
        imports: &Imports,
        regions: &Regions,
    ) -> Result<Option<Message<'_>>, OutOfBounds> {
        let Some(body) = self.rings.front(|body: *const Body| body) else { return Ok(None) };
        // SAFETY: the cell is ours until it is consumed. A word that is checked is read just once,
        // so that not even a peer that breaks the protocol can change it after the check.
        let (header, word, inline, offset, detail) = unsafe {
            let words = (&raw const (*body).words).cast::<u64>();
            let header = Header { fingerprint: (*body).fingerprint, tag: (*body).tag };
            let word = ptr::read_volatile(&raw const (*body).length_and_place);
            (header, word, words.cast::<u8>(), words.read_volatile() as usize, *words.add(1))
        };
        let bytes = (word % (1 << PLACE_SHIFT)) as usize;
        let refusal = || OutOfBounds { peer: self.peer };
        let within = |memory: &SharedMemory| {
            let fits =
                bytes <= MAX_MESSAGE && offset <= memory.len() && bytes <= memory.len() - offset;
            fits.then(|| memory.as_ptr().wrapping_add(offset).cast_const()).ok_or_else(refusal)
        };
        let start = match word >> PLACE_SHIFT {
            INLINE if bytes <= INLINE_BYTES => {
                self.reading = self.inline;
                inline
            }
            ARENA if offset >= self.first_arena => {
                let start = within(&self.segment)?;
                if detail != 0 {
                    self.reading = Reading::Block { offset, bytes };
                }
                start
            }
            ZERO_COPY => {
                let id = detail;
                if self.allocation.as_ref().is_none_or(|(known, _)| *known != id) {
                    self.allocation =
                        imports.get(self.peer, Key::Allocation(id)).map(|memory| (id, memory));
                }
                let Some((_, memory)) = &self.allocation else { return Ok(None) };
                self.reading = Reading::ZeroCopy;
                within(memory)?
            }
            BOUNCE_BUFFER => {
                let start = self.bounce_buffers.admit(offset, bytes).ok_or_else(refusal)?;
                self.reading = Reading::BounceBuffer(offset);
                start
            }
            place => locate_put(regions, place, detail, offset, bytes).ok_or_else(refusal)?,
        };
        // SAFETY: the range was checked, and the sender leaves it alone until the cell is consumed.
        Ok(Some(Message { header, payload: unsafe { slice::from_raw_parts(start, bytes) } }))
    }

    /// Whether the message being read lies in the peer's own buffer.
    #[inline(always)]
    pub(super) fn reads_in_place(&self) -> bool {
        matches!(self.reading, Reading::ZeroCopy)
    }

    /// If the payload that [`peek`](Self::peek) gave is to be marked, copies it in the same pass.
    /// Says whether it did. After that the message may only be consumed.
    ///
    /// # Safety
    /// The destination is writable for the payload, and lies in neither segment.
    #[inline(always)]
    pub(super) unsafe fn copy_and_mark(&mut self, destination: *mut u8) -> bool {
        let Reading::Block { offset, bytes } = self.reading else { return false };
        self.reading = Reading::Nothing;
        // SAFETY: the caller's promise, and as in `consume`.
        unsafe { cache::copy_and_mark(self.segment.as_ptr().add(offset), destination, bytes) };
        true
    }

    /// Ends the reading of the message that [`peek`](Self::peek) gave.
    #[inline(always)]
    pub(super) fn consume(&mut self) {
        match mem::replace(&mut self.reading, Reading::Nothing) {
            Reading::Quiet => return self.rings.consume_quietly(),
            Reading::Nothing | Reading::ZeroCopy => {}
            Reading::BounceBuffer(number) => self.bounce_buffers.keep(number),
            // SAFETY: `peek` checked the range, which is ours alone until the cell is consumed.
            Reading::Block { offset, bytes } => unsafe {
                cache::mark(self.segment.as_ptr().add(offset), bytes);
            },
        }
        self.rings.consume();
    }
}

/// Where a cell's payload starts, if the cell tells of a put into registered memory.
#[cold]
fn locate_put(
    regions: &Regions,
    place: u32,
    index: u64,
    offset: usize,
    bytes: usize,
) -> Option<*const u8> {
    let region = u32::try_from(index).ok().filter(|_| place == REGION && bytes <= MAX_MESSAGE)?;
    let target = Target { region, bytes: bytes as u32, offset: offset as u64 };
    regions.locate(target).map(|payload| payload.cast_const().cast())
}

#[cfg(test)]
mod tests;
