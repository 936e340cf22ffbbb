//! Sends and receives. Each peer and direction is a *stream* that runs in order and on its own.
//!
//! A send is cut into parts of the sender's choosing, and is at least one message, however short.

use std::{collections::VecDeque, sync::Arc};

use allfold_plan::{Call, Fingerprint, Kind, Memory};
use allfold_transport::{Header, Outcome, Payload, Token, Worker, prefetch_pages};

use crate::{
    Few, Progress, QUEUE_ROOM, Ticket, collectives,
    inbound::{Expected, disagreement},
    queue::{Finished, Work},
    run::payload,
    timer::{Journal, Stalled, Timer},
};

/// A point-to-point call gives others their turn after this many parts.
const PARTS_PER_TURN: usize = 16;

/// The stream in which this kind of point-to-point call with `peer` is counted.
const fn stream_of(kind: Kind, peer: u32) -> usize {
    collectives::STREAM + 1 + 2 * peer as usize + matches!(kind, Kind::Receive) as usize
}

/// How many streams a communicator has.
pub(crate) const fn streams(ranks: u32) -> usize {
    stream_of(Kind::Send, ranks)
}

struct PointToPoint {
    /// Only a receive writes to it.
    buffer: *mut u8,
    bytes: usize,
    peer: u32,
    sends: bool,
    fingerprint: Fingerprint,
    /// Whether the buffer is too long to be in the cache, so that a receive writes around it.
    cold: bool,
    parts: u32,
    moved_bytes: usize,
    /// The last part that was sent.
    sent: Option<Token>,
    timer: Timer,
}

impl PointToPoint {
    #[inline(always)]
    fn record(&mut self, journal: &Journal) {
        self.timer.finish(self.fingerprint, Some((self.peer, self.sends)), journal);
    }

    fn left(&self) -> usize {
        self.bytes - self.moved_bytes
    }

    #[inline(always)]
    fn advance(&mut self, worker: &mut Worker) -> Outcome<Progress> {
        let peer = self.peer;
        for parts in 0..PARTS_PER_TURN {
            let stuck = Progress::Stuck { moved: parts > 0, peer };
            if self.left() == 0 && self.parts > 0 {
                let is_done = self.sent.map_or(Ok(true), |token| worker.is_complete(token))?;
                return Ok(if is_done { Progress::Done } else { stuck });
            }
            let header = Header { fingerprint: self.fingerprint.0, tag: self.parts };
            let part = match self.sends {
                true => self.send_part(worker, &header)?,
                false => self.receive_part(worker, header)?,
            };
            let Some(bytes) = part else { return Ok(stuck) };
            (self.parts, self.moved_bytes) = (self.parts + 1, self.moved_bytes + bytes);
        }
        Ok(Progress::Paused)
    }

    #[inline(always)]
    fn send_part(&mut self, worker: &mut Worker, header: &Header) -> Outcome<Option<usize>> {
        let peer = self.peer;
        let Some(bytes) = worker.part_bytes(peer, self.left())? else { return Ok(None) };
        let start = self.buffer.wrapping_add(self.moved_bytes);
        if self.cold {
            prefetch_pages(start, bytes);
        }
        // SAFETY: the part lies in the input, which is left alone until the last part is complete.
        self.sent =
            worker.send(&[peer], header, unsafe { Payload::stable(payload(start, bytes)) })?;
        Ok(self.sent.map(|_| bytes))
    }

    #[inline(always)]
    fn receive_part(&self, worker: &mut Worker, header: Header) -> Outcome<Option<usize>> {
        let expected =
            Expected { peer: self.peer, header, bytes: self.left().min(1)..=self.left() };
        // SAFETY: the output has room for what is left, and the place changes only between parts.
        unsafe { expected.receive(worker, self.buffer.wrapping_add(self.moved_bytes), self.cold) }
    }
}

#[derive(Default)]
struct Stream {
    started: u64,
    queue: VecDeque<PointToPoint>,
}

pub(crate) struct PointToPointCalls {
    worker: Worker,
    cache_bytes: usize,
    streams: Vec<Stream>,
    /// The streams whose queues are not empty.
    active: Vec<usize>,
    journal: Arc<Journal>,
}

// SAFETY: the pointers are to buffers that belong to their calls, not to a thread.
unsafe impl Send for PointToPointCalls {}

impl PointToPointCalls {
    pub(crate) fn new(worker: Worker, cache_bytes: usize, journal: Arc<Journal>) -> Self {
        let streams = (0..streams(worker.bootstrap().size())).map(|_| Stream::default()).collect();
        Self { worker, cache_bytes, streams, active: Vec::new(), journal }
    }

    /// # Safety
    /// The call is a valid send or receive, and its buffer stays so until it has finished or the
    /// operation queue is halted.
    pub(crate) unsafe fn push(&mut self, call: &Call) -> Ticket {
        let (ticket, operation) = self.number(call);
        self.enqueue(ticket, operation)
    }

    pub(crate) fn is_receiving(&self, peer: u32) -> bool {
        !self.streams[stream_of(Kind::Receive, peer)].queue.is_empty()
    }

    /// Starts the calls, and adds the tickets of those that are then `unfinished`. They get a turn
    /// here if they are `alone`, with nothing else pending on the communicator.
    ///
    /// # Safety
    /// As for [`push`](Self::push), for each call.
    #[inline(always)]
    pub(crate) unsafe fn begin<'a>(
        &mut self,
        calls: impl Iterator<Item = &'a Call> + Clone,
        alone: bool,
        finished: &Finished,
        unfinished: &mut Few<Ticket>,
    ) -> Outcome<()> {
        // The peers may be waiting for the sends, and their answers take a while.
        for kind in [Kind::Send, Kind::Receive] {
            for call in calls.clone().filter(|call| call.kind == kind) {
                let (ticket, mut operation) = self.number(call);
                let (worker, peer) = (&mut self.worker, call.rank);
                let queue = &self.streams[ticket.stream].queue;
                if alone && queue.is_empty() && peer != worker.bootstrap().rank() {
                    if kind == Kind::Receive && unfinished.is_empty() {
                        worker.expect(peer);
                    }
                    if operation.advance(worker)? == Progress::Done {
                        operation.record(&self.journal);
                        finished.count(ticket.stream);
                        continue;
                    }
                }
                unfinished.push(self.enqueue(ticket, operation));
            }
        }
        self.worker.wake_peers();
        Ok(())
    }

    #[inline(always)]
    fn number(&mut self, call: &Call) -> (Ticket, PointToPoint) {
        let stream = stream_of(call.kind, call.rank);
        let ticket = Ticket { stream, number: self.streams[stream].started };
        self.streams[stream].started += 1;
        let sends = call.kind == Kind::Send;
        let mut operation = PointToPoint {
            buffer: if sends { call.input.cast_mut() } else { call.output },
            bytes: call.block_bytes(),
            peer: call.rank,
            sends,
            fingerprint: Fingerprint::of(call, ticket.number as u32, Memory::Host),
            cold: call.block_bytes() >= self.cache_bytes,
            parts: 0,
            moved_bytes: 0,
            sent: None,
            timer: Timer::default(),
        };
        operation.timer.begin(call.block_bytes(), &self.journal);
        (ticket, operation)
    }

    fn enqueue(&mut self, ticket: Ticket, operation: PointToPoint) -> Ticket {
        let queue = &mut self.streams[ticket.stream].queue;
        if queue.is_empty() {
            self.active.push(ticket.stream);
        }
        queue.push_back(operation);
        ticket
    }

    fn finish(&mut self, stream: usize, finished: &Finished) {
        let queue = &mut self.streams[stream].queue;
        queue.pop_front().iter_mut().for_each(|operation| operation.record(&self.journal));
        if queue.is_empty() {
            queue.shrink_to(QUEUE_ROOM);
        }
        finished.count(stream);
    }

    /// Copies the oldest send to this rank itself into its oldest receive from itself, if both are
    /// there.
    fn pair_with_self(&mut self, finished: &Finished) -> Outcome<bool> {
        let rank = self.worker.bootstrap().rank();
        let pair = [stream_of(Kind::Send, rank), stream_of(Kind::Receive, rank)];
        let oldest = |stream: usize| self.streams[stream].queue.front();
        let (Some(send), Some(receive)) = (oldest(pair[0]), oldest(pair[1])) else {
            return Ok(false);
        };
        if send.fingerprint != receive.fingerprint {
            return Err(disagreement(
                self.worker.bootstrap(),
                rank,
                receive.fingerprint,
                send.fingerprint,
            ));
        }
        let (source, destination, bytes) = (send.buffer, receive.buffer, send.bytes);
        // SAFETY: both buffers hold `bytes`, as their fingerprints are equal.
        unsafe {
            match source.addr().abs_diff(destination.addr()) {
                _ if bytes == 0 => {}
                distance if distance < bytes => source.copy_to(destination, bytes),
                _ => allfold_fold::copy(source, destination, bytes, receive.cold),
            }
        }
        pair.into_iter().for_each(|stream| self.finish(stream, finished));
        Ok(true)
    }
}

impl Work for PointToPointCalls {
    fn worker(&mut self) -> &mut Worker {
        &mut self.worker
    }

    fn is_idle(&self) -> bool {
        self.active.is_empty()
    }

    fn advance(&mut self, finished: &Finished) -> Outcome<bool> {
        let mut moved = self.pair_with_self(finished)?;
        for index in 0..self.active.len() {
            let stream = self.active[index];
            let Some(operation) = self.streams[stream].queue.front_mut() else { continue };
            let progress = match operation.peer {
                peer if peer == self.worker.bootstrap().rank() => {
                    Progress::Stuck { moved: false, peer }
                }
                _ => operation.advance(&mut self.worker)?,
            };
            operation.timer.note(progress.moved(), progress.holdout(), &mut self.worker);
            moved |= progress.moved();
            if progress == Progress::Done {
                self.finish(stream, finished);
            }
        }
        self.active.retain(|&stream| !self.streams[stream].queue.is_empty());
        Ok(moved)
    }

    fn waits(&mut self, waits: &mut Vec<Stalled>) {
        for &stream in &self.active {
            let oldest = self.streams[stream].queue.front_mut();
            waits.extend(oldest.and_then(|it| it.timer.wait(it.fingerprint, it.sends)));
        }
    }
}
