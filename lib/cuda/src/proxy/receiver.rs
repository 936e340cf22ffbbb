//! Showing kernels what one remote peer has put here, and crediting what they have consumed.
//!
//! A payload stays where it was put. Only its header is written, once the queue has a free one. A
//! credit goes back only when it frees a buffer that the sender has left, so most short messages
//! need none.
//!
//! Sends that are further ahead of their receives than a queue's buffers hold go to overflow
//! buffers. These are in the receiver's memory, since a send may end only when it no longer needs
//! its process. The receiver makes them one at a time, as the sender asks.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use allfold_bootstrap::wire;
use allfold_plan::Fingerprint;

use super::arena::{Arena, Buffer, Storage};
use super::mailboxes::{Mailboxes, Posted};
use super::signal::{Grant, SLOTS, Signal};
use super::space::ALIGN;
use super::stripe::Link;
use crate::Result;
use crate::memory::Pages;

/// Each overflow buffer is twice as large as the last, between these sizes.
const LEAST_OVERFLOW_BUFFER: usize = 64 << 10;
const LARGEST_OVERFLOW_BUFFER: usize = 1 << 20;
/// For each peer and stripe. A send's message is at most a quarter of a large buffer, so this holds
/// at least 8 MiB. NCCL's sends to one peer get about 6 MiB ahead of their receives.
pub(super) const OVERFLOW_BYTES: usize = 12 << 20;
/// The most messages of one queue that a peer can have put and kernels not been shown.
const MOST_WAITING: usize = 2 * OVERFLOW_BYTES / ALIGN;

struct Arrival {
    call: Fingerprint,
    len: u32,
    /// Its place among the receiver's buffers, and its offset in that buffer.
    buffer: usize,
    offset: usize,
}

/// What has been received of one queue.
#[derive(Default)]
struct Received {
    /// How many messages kernels have been shown, and those behind them.
    shown: u32,
    waiting: VecDeque<Arrival>,
    /// The buffer of the latest message.
    latest: Option<usize>,
    /// The counts of consumed messages at which a credit is due.
    due: VecDeque<u32>,
    /// Pinned memory for one message whose own buffer is not pinned yet.
    bounce: Option<Buffer>,
}

#[derive(Default)]
pub(super) struct Receiver {
    queues: BTreeMap<u32, Received>,
    /// All that have been granted, each with its queue unless it is an overflow buffer.
    buffers: Vec<(Option<u32>, Buffer)>,
    /// The length of a message for which the peer has asked for an overflow buffer.
    request: Option<usize>,
    /// What the peer has yet to be told of.
    ungranted: VecDeque<(Signal, Grant)>,
    /// Whether a credit was due and could not be sent.
    owes: bool,
    pub copied_bytes: u64,
}

impl Receiver {
    /// Gives a queue a pair of buffers, in place of any that it has.
    pub(super) fn open(
        &mut self,
        queue: u32,
        pair: Buffer,
        bounce: Option<Buffer>,
        link: &mut Link,
    ) -> Result<()> {
        let region = link.registered.region(&pair.arena, &mut link.worker)?;
        let bytes = pair.bytes / 2;
        for offset in [pair.offset, pair.offset + bytes] {
            self.buffers.push((Some(queue), Buffer { offset, bytes, ..pair.clone() }));
        }
        self.queues.entry(queue).or_default().bounce = bounce;
        let grant = Grant { region, offset: pair.offset, bytes };
        self.ungranted.push_back((Signal::Buffers { queue }, grant));
        Ok(())
    }

    /// Whether only a kernel or the peer can give it more to do.
    pub(super) fn is_settled(&self) -> bool {
        let is_pinned = |next: &Arrival| self.buffers[next.buffer].1.address().is_some();
        let mut next = self.queues.values().filter_map(|received| received.waiting.front());
        self.ungranted.is_empty() && !self.owes && next.all(is_pinned)
    }

    /// `None` if the last request has not been answered.
    pub(super) fn request(&mut self, len: u32) -> Option<()> {
        self.request.replace(len as usize).is_none().then_some(())
    }

    /// Takes the signal of a put. `None` if that has not landed where the peer may have put it.
    pub(super) fn arrive(
        &mut self,
        queue: u32,
        (call, len): (Fingerprint, u32),
        start: *const u8,
        may_overflow: bool,
    ) -> Option<()> {
        let mut buffers = self.buffers.iter().enumerate().rev();
        let (buffer, offset, overflows) = buffers.find_map(|(number, (owner, buffer))| {
            let offset = start.addr().checked_sub(buffer.start().addr())?;
            let fits = offset.is_multiple_of(ALIGN) && offset + len.max(1) as usize <= buffer.bytes;
            let is_allowed = owner.map_or(may_overflow, |owner| owner == queue);
            (fits && is_allowed).then_some((number, offset, owner.is_none()))
        })?;
        let received = self.queues.entry(queue).or_default();
        let number = received.shown.wrapping_add(received.waiting.len() as u32);
        if received.latest.replace(buffer).is_some_and(|latest| latest != buffer) {
            received.due.push_back(number);
        }
        // The other queues may be waiting for this buffer.
        received.due.extend(overflows.then(|| number.wrapping_add(1)));
        received.waiting.push_back(Arrival { call, len, buffer, offset });
        (received.waiting.len() <= MOST_WAITING).then_some(())
    }

    /// Writes the headers that are free, of one queue or of all. True if it wrote any.
    pub(super) fn show(&mut self, mailboxes: &Mailboxes, only: Option<u32>) -> bool {
        let mut moved = false;
        for (&queue, received) in self.queues.range_mut(only.map_or(0..=u32::MAX, |it| it..=it)) {
            let [incoming, outgoing] = mailboxes.queues(queue);
            while let Some(&Arrival { call, len, buffer, offset }) = received.waiting.front() {
                let unconsumed = received.shown.wrapping_sub(outgoing.credit().load(Acquire));
                let buffer = &self.buffers[buffer].1;
                let address = match (buffer.address(), &received.bounce) {
                    (Some(address), _) if unconsumed < SLOTS => address + offset as u64,
                    // Pinning may be held up by a call of the program that waits for this message.
                    (None, Some(bounce)) if unconsumed == 0 && len as usize <= bounce.bytes => {
                        // SAFETY: the peer leaves these bytes alone until they are credited, and
                        // kernels have finished with the bounce buffer.
                        unsafe {
                            bounce.start().copy_from(buffer.start().add(offset), len as usize)
                        };
                        self.copied_bytes += u64::from(len);
                        bounce.address().expect("it is pinned")
                    }
                    _ => break,
                };
                incoming.post(received.shown, Posted { call, address, len });
                received.shown = received.shown.wrapping_add(1);
                received.waiting.pop_front();
                moved = true;
            }
        }
        moved
    }

    /// Credits what kernels have consumed. True if it did.
    pub(super) fn credit(
        &mut self,
        peer: u32,
        mailboxes: &Mailboxes,
        link: &mut Link,
    ) -> Result<bool> {
        let mut moved = false;
        self.owes = false;
        for (&queue, received) in self.queues.iter_mut().filter(|(_, it)| !it.due.is_empty()) {
            let consumed = mailboxes.queues(queue)[1].credit().load(Acquire);
            let reached =
                received.due.partition_point(|due| consumed.wrapping_sub(*due) as i32 >= 0);
            let credit = Signal::Credit { queue, consumed }.into();
            if reached > 0 && link.worker.send_dispensable(peer, &credit, &[])? {
                received.due.drain(..reached);
                moved = true;
            } else {
                self.owes |= reached > 0;
            }
        }
        Ok(moved)
    }

    /// Makes the overflow buffer that was asked for, and tells the peer of new buffers. True if it
    /// told of any.
    pub(super) fn grant(&mut self, peer: u32, link: &mut Link) -> Result<bool> {
        if let Some(len) = self.request.take()
            && let Err(why) = self.add_overflow_buffer(peer, len, link)
        {
            tracing::warn!(
                "sends from rank {peer} get no further buffer, and wait for their receives: {why}"
            );
        }
        let before = self.ungranted.len();
        while let Some((signal, grant)) = self.ungranted.front()
            && link.worker.send_dispensable(peer, &(*signal).into(), &wire::encode(grant))?
        {
            self.ungranted.pop_front();
        }
        Ok(self.ungranted.len() < before)
    }

    fn add_overflow_buffer(&mut self, peer: u32, len: usize, link: &mut Link) -> Result<()> {
        let sizes = self.buffers.iter().filter(|it| it.0.is_none()).map(|it| it.1.bytes);
        if sizes.clone().sum::<usize>() >= OVERFLOW_BYTES {
            return Ok(());
        }
        let bytes = (2 * sizes.max().unwrap_or(0)).max(len.next_power_of_two());
        let bytes = bytes.clamp(LEAST_OVERFLOW_BUFFER, LARGEST_OVERFLOW_BUFFER);
        let arena = Arena {
            storage: Storage::Host(Pages::new(bytes)?),
            address: Default::default(),
            memory: None,
        };
        let arena = Arc::new(arena);
        let region = link.registered.region(&arena, &mut link.worker)?;
        (link.pin)(peer, Arc::clone(&arena));
        self.buffers.push((None, Buffer { arena, offset: 0, bytes }));
        self.ungranted.push_back((Signal::Overflow, Grant { region, offset: 0, bytes }));
        Ok(())
    }
}
