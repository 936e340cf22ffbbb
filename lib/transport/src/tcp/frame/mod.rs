//! Messages in a byte stream. A frame is an envelope of 32 bytes, padding, the payload, and
//! padding. The envelope holds the payload's CRC and its own, so that no damaged length is waited
//! for. In a put, the [`Target`] follows the envelope with a CRC too, so that no damaged offset is
//! written to.
//!
//! The kernel copies with `rep movsb`, which on AMD's cores is several times slower unless source
//! and destination have the same place in a cache line. So a frame is whole lines long, and a long
//! payload has the place in the stream's lines that it has in its sender's memory.
//!
//! The decoder knows no sockets. It never holds more than the longest message and a short
//! read-ahead.

use std::{
    io,
    mem::{self, MaybeUninit},
    slice,
};

use crc32fast::Hasher;

use super::queue::{LINE, Queue};
use crate::{
    Envelope, Header, MAX_MESSAGE, Message,
    checksum::{self, SEAL_BYTES},
    region::{Regions, Target},
};

const ENVELOPE_BYTES: usize = 32;
const PUT_HEAD_BYTES: usize = ENVELOPE_BYTES + Target::BYTES + SEAL_BYTES;
/// The bit of an envelope's third word that says that a target follows.
const IS_PUT: u64 = 1 << 63;

/// The most that a frame adds to its payload.
pub(super) const MOST_OVERHEAD: usize = PUT_HEAD_BYTES + 2 * (LINE - 1);

/// One read takes a frame with a payload of up to 4 KiB.
const READ_AHEAD: usize = (4096 + MOST_OVERHEAD).next_multiple_of(LINE);

/// A message, ready for the wire.
pub(super) struct Frame<'a> {
    /// The envelope, any target, and zeros to pad with.
    head: [u8; PUT_HEAD_BYTES + LINE],
    layout: Layout,
    payload: &'a [u8],
}

/// What an envelope says.
#[derive(Clone, Copy)]
struct Layout {
    envelope: Envelope,
    is_put: bool,
    /// The padding before the payload, under a line.
    lead: u8,
    payload_crc: u32,
}

impl Layout {
    fn head_bytes(self) -> usize {
        if self.is_put { PUT_HEAD_BYTES } else { ENVELOPE_BYTES }
    }

    fn payload_start(self) -> usize {
        self.head_bytes() + usize::from(self.lead)
    }

    fn payload_end(self) -> usize {
        self.payload_start() + self.envelope.bytes
    }

    fn frame_bytes(self) -> usize {
        self.payload_end().next_multiple_of(LINE)
    }

    fn check(self, payload_crc: u32) -> io::Result<()> {
        if payload_crc == self.payload_crc { Ok(()) } else { Err(checksum::mismatch()) }
    }
}

impl<'a> Frame<'a> {
    /// The frame of a put has a `target`. A payload that is copied anyway need not be `aligned`.
    #[inline]
    pub(super) fn new(
        header: &Header,
        target: Option<Target>,
        payload: &'a [u8],
        aligned: bool,
    ) -> Self {
        let envelope = Envelope { header: *header, bytes: payload.len() };
        let payload_crc = crc32fast::hash(payload);
        let mut layout = Layout { envelope, is_put: target.is_some(), lead: 0, payload_crc };
        if aligned {
            layout.lead = (payload.as_ptr().addr().wrapping_sub(layout.head_bytes()) % LINE) as u8;
        }
        let mut head = [0; PUT_HEAD_BYTES + LINE];
        head[..ENVELOPE_BYTES].copy_from_slice(&encode(layout));
        if let Some(target) = target {
            head[ENVELOPE_BYTES..][..Target::BYTES].copy_from_slice(&target.encode());
            checksum::seal(&mut head[ENVELOPE_BYTES..PUT_HEAD_BYTES]);
        }
        Self { head, layout, payload }
    }

    pub(super) fn bytes(&self) -> usize {
        self.layout.frame_bytes()
    }

    pub(super) fn parts(&self) -> [&[u8]; 3] {
        let trail = self.layout.frame_bytes() - self.layout.payload_end();
        let zeros = &self.head[PUT_HEAD_BYTES..];
        [&self.head[..self.layout.payload_start()], self.payload, &zeros[..trail]]
    }
}

/// Four little-endian words. The third holds the tag, 24 bits of length, the lead and [`IS_PUT`],
/// and the fourth holds the two CRCs.
fn encode(Layout { envelope, is_put, lead, payload_crc }: Layout) -> [u8; ENVELOPE_BYTES] {
    let Envelope { header: Header { fingerprint: [first, second], tag }, bytes } = envelope;
    let third = u64::from(tag) | (bytes as u64) << 32 | u64::from(lead) << 56;
    let third = if is_put { third | IS_PUT } else { third };
    let mut encoded = [0; ENVELOPE_BYTES];
    encoded.copy_from_slice(
        [first, second, third, payload_crc.into()].map(u64::to_le_bytes).as_flattened(),
    );
    checksum::seal(&mut encoded);
    encoded
}

fn decode(encoded: &[u8; ENVELOPE_BYTES]) -> io::Result<Layout> {
    if !checksum::is_sealed(encoded) {
        return Err(checksum::mismatch());
    }
    let word = |index: usize| u64::from_le_bytes(encoded.as_chunks().0[index]);
    let (bytes, lead) = ((word(2) >> 32 & 0xFF_FFFF) as usize, ((word(2) & !IS_PUT) >> 56) as u8);
    if bytes > MAX_MESSAGE || usize::from(lead) >= LINE {
        let complaint = format!("it announced a message of {bytes} bytes after {lead} of padding");
        return Err(io::Error::new(io::ErrorKind::InvalidData, complaint));
    }
    let header = Header { fingerprint: [word(0), word(1)], tag: word(2) as u32 };
    let is_put = word(2) & IS_PUT != 0;
    Ok(Layout { envelope: Envelope { header, bytes }, is_put, lead, payload_crc: word(3) as u32 })
}

/// Where the bytes come from.
pub(super) trait Stream {
    /// Fills the start of the two buffers, taken as one that is not empty, and says how much: 0 if
    /// nothing is there now.
    fn read(&mut self, buffers: [&mut [MaybeUninit<u8>]; 2]) -> io::Result<usize>;
}

#[derive(Default)]
pub(super) struct Decoder {
    /// What has been read, from the start of a frame or from where `delivered` says.
    queue: Queue,
    /// The frame that is next.
    current: Option<Layout>,
    /// How much of that frame has left the queue, or gone past it to the caller's destination.
    delivered: usize,
    /// The length of the last frame that was gathered. The next is likely to be as long.
    gathered: usize,
    /// Whether the current frame is all in the queue, and its payload has passed its check.
    is_checked: bool,
    /// The CRC of what has been delivered of its payload, taken while each piece is in the cache.
    delivered_crc: u32,
    /// Where the put that is being read goes, and its header once all of it is there.
    target: Option<Target>,
    landed: Option<Header>,
    /// The payload bytes that were read ahead into the queue, and copied from there.
    pub(super) copied_bytes: u64,
}

impl Decoder {
    /// Reads until `needed` bytes are held, taking no more than makes `limit`.
    fn fill(&mut self, stream: &mut impl Stream, needed: usize, limit: usize) -> io::Result<bool> {
        let held = self.queue.bytes().len();
        if held >= needed {
            return Ok(true);
        }
        let count = stream.read([self.queue.room(limit - held)?, &mut []])?;
        // SAFETY: the stream has filled that many bytes.
        unsafe { self.queue.filled(count) };
        Ok(held + count >= needed)
    }

    fn layout(&mut self, stream: &mut impl Stream, limit: usize) -> io::Result<Option<Layout>> {
        if self.current.is_none()
            && self.fill(stream, ENVELOPE_BYTES, limit)?
            && let Some(encoded) = self.queue.bytes().first_chunk()
        {
            self.current = Some(decode(encoded)?);
        }
        Ok(self.current)
    }

    /// The next message's envelope, and whether that is a put, which must be gathered.
    pub(super) fn envelope(
        &mut self,
        stream: &mut impl Stream,
    ) -> io::Result<Option<(Envelope, bool)>> {
        if let (Some(header), Some(target)) = (self.landed, self.target) {
            return Ok(Some((Envelope { header, bytes: target.bytes as usize }, true)));
        }
        Ok(self.layout(stream, READ_AHEAD)?.map(|layout| (layout.envelope, layout.is_put)))
    }

    /// Gathers the next message in the queue, or the next put in its region. Either stays the next
    /// until [`release`](Self::release).
    pub(super) fn gather(
        &mut self,
        stream: &mut impl Stream,
        regions: &Regions,
    ) -> io::Result<bool> {
        if self.landed.is_some() {
            return Ok(true);
        }
        let Some(layout) = self.layout(stream, self.gathered.max(READ_AHEAD))? else {
            return Ok(false);
        };
        if layout.is_put {
            return self.land(stream, layout, regions);
        }
        self.gathered = layout.frame_bytes();
        if !self.is_checked && self.fill(stream, self.gathered, self.gathered + LINE)? {
            layout.check(crc32fast::hash(self.payload(layout)))?;
            self.is_checked = true;
        }
        Ok(self.is_checked)
    }

    /// Reads a put's payload into its region, and says whether all of it is there.
    fn land(
        &mut self,
        stream: &mut impl Stream,
        layout: Layout,
        regions: &Regions,
    ) -> io::Result<bool> {
        self.gathered = 0;
        if self.target.is_none() && self.fill(stream, PUT_HEAD_BYTES, READ_AHEAD)? {
            let sealed = &self.queue.bytes()[ENVELOPE_BYTES..PUT_HEAD_BYTES];
            let encoded = sealed.first_chunk().filter(|_| checksum::is_sealed(sealed));
            self.target = Some(Target::decode(*encoded.ok_or_else(checksum::mismatch)?));
        }
        let Some(target) = self.target else { return Ok(false) };
        let destination = regions.locate(target).filter(|it| it.len() == layout.envelope.bytes);
        let destination = destination
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, Target::OUT_OF_BOUNDS))?;
        // SAFETY: the region holds the payload, and stays mapped.
        if unsafe { self.deliver(stream, destination.cast()) }? {
            self.landed = Some(layout.envelope.header);
        }
        Ok(self.landed.is_some())
    }

    fn payload(&self, layout: Layout) -> &[u8] {
        &self.queue.bytes()[layout.payload_start()..layout.payload_end()]
    }

    /// The message that is gathered, if one is.
    pub(super) fn message<'a>(&'a self, regions: &'a Regions) -> Option<Message<'a>> {
        if let Some(header) = self.landed {
            // SAFETY: the region is mapped, and the put's sender leaves these bytes to us.
            return Some(Message { header, payload: unsafe { &*regions.locate(self.target?)? } });
        }
        let layout = self.current.filter(|_| self.is_checked)?;
        Some(Message { header: layout.envelope.header, payload: self.payload(layout) })
    }

    pub(super) fn release(&mut self) {
        if self.landed.take().is_some() {
            self.target = None;
        } else if mem::take(&mut self.is_checked)
            && let Some(layout) = self.current.take()
        {
            self.queue.skip(layout.frame_bytes());
        }
    }

    /// Moves the payload of the announced message to `destination`, past the queue where it can.
    ///
    /// # Safety
    /// `destination` is writable for the payload, and is the same until this returns true.
    pub(super) unsafe fn deliver(
        &mut self,
        stream: &mut impl Stream,
        destination: *mut u8,
    ) -> io::Result<bool> {
        let Some(layout) = self.current else { return Ok(false) };
        let (start, end) = (layout.payload_start(), layout.payload_end());
        let payload: &mut [MaybeUninit<u8>] = match layout.envelope.bytes {
            0 => &mut [],
            // SAFETY: the caller's promise.
            bytes => unsafe { slice::from_raw_parts_mut(destination.cast(), bytes) },
        };
        if self.delivered == 0 && !self.fill(stream, start, READ_AHEAD)? {
            return Ok(false);
        }
        // Turns an offset in the frame into one in the payload.
        let place = |in_frame: usize| in_frame.clamp(start, end) - start;
        let before = place(self.delivered);

        let held = self.queue.bytes().len().min(layout.frame_bytes() - self.delivered);
        let to = &mut payload[place(self.delivered)..place(self.delivered + held)];
        let from = &self.queue.bytes()[start.saturating_sub(self.delivered)..][..to.len()];
        // SAFETY: both sides have one length, and the queue is ours alone.
        unsafe { from.as_ptr().copy_to_nonoverlapping(to.as_mut_ptr().cast(), to.len()) };
        self.copied_bytes += to.len() as u64;
        self.queue.skip(held);
        self.delivered += held;

        if self.delivered < layout.frame_bytes() {
            let mut trail = [MaybeUninit::uninit(); LINE];
            let trail = &mut trail[..layout.frame_bytes() - self.delivered.max(end)];
            let count = stream.read([&mut payload[place(self.delivered)..], trail])?;
            self.queue.skip(count);
            self.delivered += count;
        }
        let (fresh, mut crc) =
            (&payload[before..place(self.delivered)], Hasher::new_with_initial(self.delivered_crc));
        // SAFETY: those bytes have just been written.
        crc.update(unsafe { slice::from_raw_parts(fresh.as_ptr().cast(), fresh.len()) });
        self.delivered_crc = crc.finalize();
        if self.delivered < layout.frame_bytes() {
            return Ok(false);
        }
        layout.check(self.delivered_crc)?;
        (self.current, self.delivered, self.delivered_crc, self.is_checked) = (None, 0, 0, false);
        Ok(true)
    }
}

#[cfg(test)]
mod tests;
