//! Messages and puts to and from one peer, over two lanes each way.
//!
//! Every message starts with a [`Label`] on the *eager* lane, where receives are always posted. A
//! short payload follows in the same frame. Any other goes on the *bulk* lane, whose receive is
//! posted when the label has come, straight at a put's target.
//!
//! A plug-in's send may be done while its bytes are still in this process, so only the peer's count
//! of what has arrived completes a message.

use std::{collections::VecDeque, ptr};

use bytemuck::{Pod, Zeroable};

use super::lane::{Lane, Piece, Shortage};
use crate::{
    Header, MAX_MESSAGE, Message,
    region::{Regions, Target},
    transport::{HELD_BYTES, Mark},
};

const LABEL_BYTES: usize = size_of::<Label>();
/// Adapters send up to this much without asking the receiver first.
pub(super) const FRAME_BYTES: usize = 8 << 10;
const POSTED_FRAMES: usize = 8;
/// The receiver tells of what it has released once that is this much, and the sender's window is
/// larger than plans count on by as much.
const UNTOLD: Load = Load { messages: 16, bytes: 512 << 10 };
const WINDOW: Load =
    Load { messages: 2 * UNTOLD.messages, bytes: HELD_BYTES as u64 + UNTOLD.bytes };

/// A running total. The bytes of puts do not count, since they have their place already.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Load {
    messages: u64,
    bytes: u64,
}

impl Load {
    fn and(self, bytes: usize) -> Self {
        Self { messages: self.messages + 1, bytes: self.bytes + bytes as u64 }
    }

    fn exceeds(self, earlier: Self, by: Self) -> bool {
        self.messages.wrapping_sub(earlier.messages) > by.messages
            || self.bytes.wrapping_sub(earlier.bytes) > by.bytes
    }
}

const COUNTS: u32 = 0;
const MESSAGE: u32 = 1;
const PUT: u32 = 2;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Label {
    /// How many of the other end's messages have arrived whole, and what has been released.
    arrived: u64,
    released: Load,
    fingerprint: [u64; 2],
    tag: u32,
    kind: u32,
    /// Of a message, only the length is set.
    target: [u8; Target::BYTES],
}

fn is_eager(bytes: usize) -> bool {
    LABEL_BYTES + bytes <= FRAME_BYTES
}

struct Arrival {
    header: Header,
    payload: *const [u8],
    is_put: bool,
    /// The buffer that holds it, and whether that is the bulk lane's.
    piece: (Piece, bool),
}

// SAFETY: the payload lies in memory that the endpoint or its transport keeps.
unsafe impl Send for Arrival {}

/// Why an endpoint has ended.
#[derive(Clone)]
pub(super) struct Ending {
    pub(super) reason: String,
    /// Whether the fault lies with this process, and not with the peer or the way to it.
    pub(super) is_local: bool,
}

impl From<String> for Ending {
    fn from(reason: String) -> Self {
        Self { reason, is_local: false }
    }
}

impl From<Shortage> for Ending {
    fn from(Shortage(reason): Shortage) -> Self {
        Self { reason, is_local: true }
    }
}

type Result<T> = std::result::Result<T, Ending>;

/// The lanes of one direction.
pub(super) struct Lanes {
    pub(super) eager: Lane,
    pub(super) bulk: Lane,
}

pub(super) struct Endpoint {
    out: Lanes,
    incoming: Lanes,
    sent: Load,
    /// The peer's counts of what was sent.
    delivered: u64,
    freed: Load,
    /// The unreleased messages. The last `unfinished` may not be shown yet.
    inbox: VecDeque<Arrival>,
    unfinished: usize,
    announced: Load,
    released: Load,
    /// The counts that the peer was last sent.
    told: (u64, Load),
    /// The latest message that the peer cannot do without.
    pub(super) needed: Mark,
    pub(super) ended: Option<Ending>,
    pub(super) copied_bytes: u64,
}

impl Endpoint {
    pub(super) fn new(out: Lanes, incoming: Lanes) -> Self {
        let none = Load::default();
        Self {
            out,
            incoming,
            sent: none,
            delivered: 0,
            freed: none,
            inbox: VecDeque::new(),
            unfinished: 0,
            announced: none,
            released: none,
            told: (0, none),
            needed: 0,
            ended: None,
            copied_bytes: 0,
        }
    }

    /// Acts if the endpoint is alive, and ends it if that fails.
    fn act(&mut self, act: impl FnOnce(&mut Self) -> Result<bool>) -> bool {
        self.ended.is_none() && act(self).map_err(|why| self.ended = Some(why)).unwrap_or(true)
    }

    pub(super) fn has_room(&self, bytes: usize) -> bool {
        !self.sent.and(bytes).exceeds(self.freed, WINDOW)
    }

    pub(super) fn send(&mut self, header: &Header, payload: &[u8]) -> Mark {
        self.sent = self.sent.and(payload.len());
        let target = Target { region: 0, bytes: payload.len() as u32, offset: 0 };
        self.act(|this| {
            if is_eager(payload.len()) {
                return this.post_frame(MESSAGE, header, target, payload);
            }
            let piece = this.out.bulk.lease(payload.len())?;
            // SAFETY: the piece is ours, and as long.
            unsafe { (*this.out.bulk.bytes(&piece)).copy_from_slice(payload) };
            this.copied_bytes += payload.len() as u64;
            this.out.bulk.push(piece);
            this.post_frame(MESSAGE, header, target, &[])
        });
        self.sent.messages
    }

    /// # Safety
    /// The source stays as it is until the put is complete.
    pub(super) unsafe fn put(
        &mut self,
        signal: &Header,
        from: Target,
        to: Target,
        regions: &Regions,
    ) -> Mark {
        self.sent = self.sent.and(0);
        self.act(|this| {
            let (memory, range) =
                regions.host_range(from).expect("the source was registered with its worker");
            if is_eager(range.len()) {
                // SAFETY: the caller's promise, and the range is inside.
                let payload = unsafe {
                    std::slice::from_raw_parts(memory.as_ptr().add(range.start), range.len())
                };
                return this.post_frame(PUT, signal, to, payload);
            }
            let piece = this.out.bulk.borrow(memory, range)?;
            this.out.bulk.push(piece);
            this.post_frame(PUT, signal, to, &[])
        });
        self.sent.messages
    }

    fn arrived(&self) -> u64 {
        self.announced.messages - self.unfinished as u64
    }

    fn post_frame(
        &mut self,
        kind: u32,
        header: &Header,
        target: Target,
        payload: &[u8],
    ) -> Result<bool> {
        let (Header { fingerprint, tag }, arrived, released) =
            (*header, self.arrived(), self.released);
        let label = Label { arrived, released, fingerprint, tag, kind, target: target.encode() };
        let piece = self.out.eager.lease(LABEL_BYTES + payload.len())?;
        // SAFETY: the piece is ours.
        let (head, body) = unsafe { &mut *self.out.eager.bytes(&piece) }.split_at_mut(LABEL_BYTES);
        head.copy_from_slice(bytemuck::bytes_of(&label));
        body.copy_from_slice(payload);
        self.copied_bytes += payload.len() as u64;
        self.told = (arrived, released);
        self.out.eager.push(piece);
        self.poll_sends()
    }

    fn poll_sends(&mut self) -> Result<bool> {
        let mut moved = false;
        for lane in [&mut self.out.eager, &mut self.out.bulk] {
            while let Some((piece, _)) = lane.poll()? {
                lane.give_back(&piece);
                moved = true;
            }
        }
        Ok(moved)
    }

    /// Moves everything that can move. True if anything did.
    pub(super) fn advance(&mut self, regions: &Regions) -> bool {
        self.act(|this| {
            // A peer that has left fails the eager lane, and may have finished the bulk one first.
            let (frames, bulk) = (this.take_frames(regions), this.take_bulk());
            Ok(frames? | bulk? | this.tell()? | this.poll_sends()?)
        })
    }

    fn take_frames(&mut self, regions: &Regions) -> Result<bool> {
        let mut moved = false;
        loop {
            while self.incoming.eager.unfinished() < POSTED_FRAMES {
                let piece = self.incoming.eager.lease(FRAME_BYTES)?;
                self.incoming.eager.push(piece);
            }
            let Some((piece, bytes)) = self.incoming.eager.poll()? else { return Ok(moved) };
            self.take_frame(piece, bytes, regions)?;
            moved = true;
        }
    }

    fn take_frame(&mut self, piece: Piece, bytes: usize, regions: &Regions) -> Result<()> {
        let garbled = || "the plug-in has delivered a frame that makes no sense".to_owned();
        // SAFETY: the plug-in has finished with it.
        let frame = unsafe { &*self.incoming.eager.bytes(&piece) }.get(..bytes);
        let (head, body) =
            frame.and_then(|it| it.split_at_checked(LABEL_BYTES)).ok_or_else(garbled)?;
        let Label { arrived, released, fingerprint, tag, kind, target } =
            bytemuck::pod_read_unaligned(head);
        let (target, is_put) = (Target::decode(target), kind == PUT);
        let len = target.bytes as usize;
        let announced = self.announced.and(if is_put { 0 } else { len });
        let is_sound = (self.delivered..=self.sent.messages).contains(&arrived)
            && len <= MAX_MESSAGE
            && body.len() == if is_eager(len) { len } else { 0 }
            && (kind == COUNTS || kind <= PUT && !announced.exceeds(self.released, WINDOW));
        if !is_sound {
            return Err(garbled().into());
        }
        (self.delivered, self.freed) = (arrived, released);
        if kind == COUNTS {
            self.incoming.eager.give_back(&piece);
            return Ok(());
        }
        let place = is_put
            .then(|| regions.host_range(target).ok_or_else(|| Target::OUT_OF_BOUNDS.to_owned()))
            .transpose()?;
        let (payload, piece) = if is_eager(len) {
            let start = place.map_or(body.as_ptr(), |(memory, range)| {
                let start = memory.as_ptr().wrapping_add(range.start);
                // SAFETY: the range is inside, and the putter has promised that nothing uses it.
                unsafe { start.copy_from_nonoverlapping(body.as_ptr(), len) };
                self.copied_bytes += len as u64;
                start
            });
            (ptr::slice_from_raw_parts(start, len), (piece, false))
        } else {
            self.incoming.eager.give_back(&piece);
            let bulk = &mut self.incoming.bulk;
            let piece = match place {
                Some((memory, range)) => bulk.borrow(memory, range),
                None => bulk.lease(len),
            }?;
            bulk.push(piece.clone());
            (bulk.bytes(&piece).cast_const(), (piece, true))
        };
        self.unfinished += usize::from(piece.1 || self.unfinished > 0);
        self.announced = announced;
        self.inbox.push_back(Arrival {
            header: Header { fingerprint, tag },
            payload,
            is_put,
            piece,
        });
        Ok(())
    }

    fn take_bulk(&mut self) -> Result<bool> {
        let before = self.unfinished;
        while let Some((_, bytes)) = self.incoming.bulk.poll()? {
            let mut unfinished = self.inbox.range(self.inbox.len() - self.unfinished..);
            if unfinished.next().is_none_or(|first| first.payload.len() != bytes) {
                let reason = "the plug-in has delivered a payload of the wrong length";
                return Err(reason.to_owned().into());
            }
            self.unfinished -= 1 + unfinished.take_while(|it| !it.piece.1).count();
        }
        Ok(self.unfinished < before)
    }

    fn owes_counts(&self) -> bool {
        self.told.0 != self.arrived() || self.released.exceeds(self.told.1, UNTOLD)
    }

    fn tell(&mut self) -> Result<bool> {
        if !self.owes_counts() || self.out.eager.unfinished() >= POSTED_FRAMES {
            return Ok(false);
        }
        self.post_frame(COUNTS, &Header::default(), Target::decode(Default::default()), &[])
    }

    /// Whether all that was sent up to `mark` has arrived. If that is all that was sent, the peer
    /// must also have been sent its counts, since this process may end next.
    pub(super) fn is_complete(&self, mark: Mark) -> bool {
        if self.ended.is_some() {
            return self.delivered >= mark.min(self.needed);
        }
        let is_settled = !self.owes_counts() && self.out.eager.unfinished() == 0;
        self.delivered >= mark.min(self.sent.messages) && (mark < self.sent.messages || is_settled)
    }

    pub(super) fn is_draining(&self) -> bool {
        self.unfinished > 0
    }

    pub(super) fn front(&self) -> Option<Message<'_>> {
        let arrival = self.inbox.front().filter(|_| self.inbox.len() > self.unfinished)?;
        // SAFETY: the plug-in has finished with it.
        Some(Message { header: arrival.header, payload: unsafe { &*arrival.payload } })
    }

    /// Drops the message that `front` gave.
    pub(super) fn release(&mut self) {
        let Arrival { payload, is_put, piece: (piece, is_bulk), .. } =
            self.inbox.pop_front().expect("it was peeked at");
        if is_bulk { &mut self.incoming.bulk } else { &mut self.incoming.eager }.give_back(&piece);
        self.released = self.released.and(if is_put { 0 } else { payload.len() });
        self.act(Self::tell);
    }
}
