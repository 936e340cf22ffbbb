//! Putting what kernels post for one remote peer into that peer's memory.
//!
//! A message goes straight to one of the two buffers that the receiver has granted for its queue,
//! so no queue holds up another. A point-to-point message that finds no room there for a while goes
//! to an overflow buffer, which the queues share.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use allfold_bootstrap::Cause;
use allfold_transport::Token;

use super::mailboxes::{Mailboxes, Posted};
use super::signal::{Grant, Signal};
use super::space::Space;
use super::stripe::Link;
use crate::Result;

/// A receiver that is keeping up is never waited for this long.
pub(super) const OVERFLOW_AFTER: Duration = Duration::from_millis(1);

/// A request for an overflow buffer that has had no answer for this long will probably get none.
const ANSWERED_WITHIN: Duration = Duration::from_millis(10);

/// What has been sent of one queue.
#[derive(Default)]
struct Sent {
    messages: u32,
    /// How many of them no longer need this process.
    complete: u32,
    space: Space,
    /// For each message that has not been credited: whether it is in an overflow buffer, and which
    /// buffer it is in.
    uncredited: VecDeque<(bool, usize)>,
    /// Since when it has lacked room, with no word from the receiver.
    held_up_since: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Sender {
    queues: BTreeMap<u32, Sent>,
    /// The puts that are not complete, oldest first, each with its queue.
    incomplete: VecDeque<(Token, u32)>,
    overflow: Space,
    /// When the receiver was asked for an overflow buffer, if it has not answered.
    asked: Option<Instant>,
    /// Whether a message was posted and could not be put, when the queues were last looked at.
    is_held_up: bool,
}

impl Sender {
    /// Starts to look for the kernels' messages on a queue.
    pub(super) fn open(&mut self, queue: u32) {
        self.queues.entry(queue).or_default();
    }

    /// Whether only a kernel can give it more to do.
    pub(super) fn is_settled(&self) -> bool {
        self.incomplete.is_empty() && !self.is_held_up
    }

    /// Puts what kernels have posted, and tells them what is complete. True if there was any.
    pub(super) fn advance(
        &mut self,
        peer: u32,
        mailboxes: &Mailboxes,
        link: &mut Link,
    ) -> Result<bool> {
        let (mut moved, mut next) = (false, 0);
        self.is_held_up = false;
        while let Some((&queue, sent)) = self.queues.range(next..).next() {
            next = queue + 1;
            if let Some(posted) = mailboxes.queues(queue)[1].posted(sent.messages) {
                let is_put = self.put(peer, queue, posted, link)?;
                self.is_held_up |= !is_put;
                // The next put may take long, and the kernel waits for this slot.
                moved |= is_put | self.complete(mailboxes, link)?;
            }
        }
        Ok(self.complete(mailboxes, link)? || moved)
    }

    fn complete(&mut self, mailboxes: &Mailboxes, link: &mut Link) -> Result<bool> {
        let before = self.incomplete.len();
        while let Some(&(token, queue)) = self.incomplete.front()
            && link.worker.is_complete(token)?
        {
            let sent = self.queues.entry(queue).or_default();
            sent.complete = sent.complete.wrapping_add(1);
            // The kernel may fill its slot again, and may end.
            mailboxes.queues(queue)[0].credit().store(sent.complete, Release);
            self.incomplete.pop_front();
        }
        Ok(self.incomplete.len() < before)
    }

    /// Puts the next message of a queue, if there is room. True if it did.
    fn put(&mut self, peer: u32, queue: u32, posted: Posted, link: &mut Link) -> Result<bool> {
        let (sent, len) = (self.queues.entry(queue).or_default(), posted.len as usize);
        let place = sent.space.find(len);
        let overflows = place.is_none();
        if overflows {
            let since = *sent.held_up_since.get_or_insert(link.now);
            if queue < link.first_point_to_point_queue || link.now - since < OVERFLOW_AFTER {
                return Ok(false);
            }
        }
        let Some((region, offset)) = place.or_else(|| self.overflow.find(len)) else {
            let request = Signal::Request { len: posted.len }.into();
            if self.asked.is_none() && link.worker.send_dispensable(peer, &request, &[])? {
                self.asked = Some(link.now);
            }
            link.is_asking |= self.asked.is_some_and(|then| link.now - then < ANSWERED_WITHIN);
            return Ok(false);
        };
        let (ours, start) =
            link.registered.locate(posted.address, &link.arenas, &mut link.worker)?;
        let to = region.slice(offset, len).map_err(|error| {
            let message = format!("a buffer for the GPU's messages was granted wrongly: {error}");
            link.worker.bootstrap().blame(Cause::Disagreement, peer, message)
        })?;
        let signal = Signal::Data { queue, call: posted.call, len: posted.len }.into();
        // SAFETY: the kernel leaves a posted slot alone until `complete` has credited it, and the
        // peer's credits say that nothing there uses the target.
        let token = unsafe { link.worker.put(&signal, ours.slice(start, len)?, to) }?;
        let Some(token) = token else { return Ok(false) };
        let space = if overflows { &mut self.overflow } else { &mut sent.space };
        sent.uncredited.push_back((overflows, space.take(len)));
        sent.messages = sent.messages.wrapping_add(1);
        self.incomplete.push_back((token, queue));
        Ok(true)
    }

    /// Takes the peer's count of consumed messages. `None` if that cannot be right.
    pub(super) fn credit(&mut self, queue: u32, consumed: u32) -> Option<()> {
        let sent = self.queues.get_mut(&queue)?;
        let left = sent.messages.wrapping_sub(consumed) as usize;
        let freed = sent.uncredited.len().checked_sub(left)?;
        for (overflows, buffer) in sent.uncredited.drain(..freed) {
            if overflows { &mut self.overflow } else { &mut sent.space }.free(buffer);
        }
        sent.held_up_since = None;
        Some(())
    }

    pub(super) fn grant_buffers(&mut self, queue: u32, pair: Grant) {
        let sent = self.queues.entry(queue).or_default();
        sent.space.replace(pair);
        sent.held_up_since = None;
    }

    /// `None` if no buffer was asked for.
    pub(super) fn grant_overflow(&mut self, grant: Grant) -> Option<()> {
        self.asked.take().map(|_| self.overflow.add(grant))
    }
}
