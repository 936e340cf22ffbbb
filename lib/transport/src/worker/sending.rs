//! The sending half of a worker, which chooses where a payload is copied to, if anywhere.
//!
//! A message goes to all of its peers or to none. On [`TrafficClass::PointToPoint`] it has just one
//! peer. Its payload is *staged* once for all peers in shared memory, and each network peer's
//! transport then takes it from where it is.

use std::ptr;

use allfold_bootstrap::TrafficClass;

use super::Worker;
use crate::{
    Header, MAX_MESSAGE, Outcome, Payload, Slice, Token,
    message::Origin,
    router::dispatch,
    shm::{self, Block, Slot, fits_cell},
    transport::{COMPLETE, Staged, Terms, Transport},
    verdict,
};

/// Proof that each peer of a message can take it.
#[derive(Clone, Copy)]
struct Room {
    /// The endpoint of one of the peers in shared memory, if there are any.
    shm: Option<u32>,
}

/// Memory that [`Worker::send_with`] wants a payload written into.
#[derive(Clone, Copy)]
pub struct SendBuffer {
    /// Where the payload goes.
    pub start: *mut u8,
    /// Whether the stores had better go around the cache.
    pub streaming: bool,
}

impl Worker {
    /// Sends `payload` to each of `peers`. `None` if there is no room, and nothing was sent.
    ///
    /// # Panics
    /// If the payload is over [`MAX_MESSAGE`].
    #[inline(always)]
    pub fn send(
        &mut self,
        peers: &[u32],
        header: &Header,
        Payload { bytes, origin }: Payload<'_>,
    ) -> Outcome<Option<Token>> {
        if let Origin::Forwarded(sender) = origin
            && self.is_revocable(sender)
        {
            return self.forward_copy(peers, header, bytes, sender);
        }
        let terms = if origin == Origin::Stable { Terms::Stable } else { Terms::Transient };
        let staged = |slot| Staged { bytes, terms, slot };
        let inline = staged(Slot::inline(bytes.as_ptr()));
        // SAFETY: the payload keeps to its terms. Each slot is new, and an inline one is used for
        // shared memory only if the payload fits a cell.
        unsafe {
            // The commonest small message is spared the loops below.
            if let (&[peer], true) = (peers, fits_cell(bytes.len()))
                && let Some(endpoint) = self.router.shm_endpoint(peer)
                && self.router.shm.has_room(endpoint, bytes.len())?
            {
                return self.post(&[peer], header, inline).map(Some);
            }
            let Some(room) = self.room(peers, bytes.len())? else { return Ok(None) };
            let Some(endpoint) = room.shm.filter(|_| !fits_cell(bytes.len())) else {
                return self.post(peers, header, inline).map(Some);
            };
            if bytes.len() > shm::SMALL_PAYLOAD {
                return self.send_long(peers, header, endpoint, bytes, terms);
            }
            let Some(block) = self.find_block(peers, endpoint, bytes.len())? else {
                return Ok(None);
            };
            block.start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            self.router.shm.take(endpoint, block, bytes.len());
            let token = self.post(peers, header, staged(block.slot))?;
            self.router.shm.prepare_next(endpoint, block, bytes.len());
            Ok(Some(token))
        }
    }

    /// Sends a payload of `bytes` that `make` computes, so that it can be written straight to where
    /// the peers read it. `None` if there is no room, and `make` was not called.
    ///
    /// If `make` writes the payload to `kept` in any case, the worker may send it from there, and
    /// then gives `make` no buffer. `senders` are the peers whose messages `make` reads: if one of
    /// them has taken its payload back, this fails and nothing is sent.
    ///
    /// # Safety
    /// `make` fills the buffer that it gets. It also fills `kept`, which from then on is a
    /// [stable](Payload::stable) payload.
    #[inline(always)]
    pub unsafe fn send_with(
        &mut self,
        peers: &[u32],
        header: &Header,
        (kept, bytes): (Option<*const u8>, usize),
        senders: impl Iterator<Item = u32>,
        make: impl FnOnce(Option<SendBuffer>),
    ) -> Outcome<Option<Token>> {
        let Some(room) = self.room(peers, bytes)? else { return Ok(None) };
        let slot = match (kept.filter(|_| bytes > 0), room.shm.filter(|_| !fits_cell(bytes))) {
            (None, _) => None,
            (Some(start), None) => Some(Slot::inline(start)),
            // A bounce buffer is nearly free to write, and `kept` can then go around the cache.
            (_, Some(endpoint)) if self.router.shm.has_bounce_buffer(endpoint, peers, bytes) => {
                None
            }
            (Some(start), _) => self.zero_copy_slot(peers, start, bytes)?,
        };
        let (staged, buffer) = if let (Some(start), Some(slot)) = (kept, slot) {
            let bytes = ptr::slice_from_raw_parts(start, bytes);
            (Staged { bytes, terms: Terms::Stable, slot }, None)
        } else {
            let Some(block) = self.reserve(peers, room, bytes)? else { return Ok(None) };
            let streams = |endpoint| self.router.shm.streams(endpoint, block, bytes);
            let buffer =
                SendBuffer { start: block.start, streaming: room.shm.is_some_and(streams) };
            (block.staged(bytes), Some(buffer))
        };
        make(buffer);
        for sender in senders {
            self.confirm(sender)?;
        }
        // SAFETY: the caller's promise, and the slot is new.
        unsafe { self.post(peers, header, staged) }.map(Some)
    }

    /// Sends a message of at most 96 bytes, such as a credit, that `peer` does not need if it has
    /// gone, so that its going is no failure. False if there is no room, and nothing was sent.
    pub fn send_dispensable(&mut self, peer: u32, header: &Header, bytes: &[u8]) -> Outcome<bool> {
        assert!(fits_cell(bytes.len()));
        if self.bootstrap.has_left(peer) {
            return Ok(true);
        }
        let payload =
            Staged { bytes, terms: Terms::Dispensable, slot: Slot::inline(bytes.as_ptr()) };
        dispatch!(self.router, peer, |transport, endpoint| {
            if !transport.has_room(endpoint, bytes.len())? {
                return Ok(false);
            }
            // SAFETY: the bytes are borrowed, and fit a cell.
            unsafe { transport.send(endpoint, header, payload) }.map(|_| true)
        })
    }

    /// Writes `from`, in a region of this worker, to `to`, in a region of a peer. That peer then
    /// gets a message with `signal` for its header and `to` for its payload. `None` if there is no
    /// room now, and nothing was written.
    ///
    /// Over TCP the bytes land only while the peer polls or peeks. Over RDMA and shared memory they
    /// can land before the peer has read earlier messages.
    ///
    /// # Safety
    /// `from` stays as it is until the put is complete. Nothing else uses `to` until the peer has
    /// got the signal.
    ///
    /// # Panics
    /// If the slices differ in length, are over [`MAX_MESSAGE`], or `from` is not this worker's.
    pub unsafe fn put(
        &mut self,
        signal: &Header,
        from: Slice,
        to: Slice,
    ) -> Outcome<Option<Token>> {
        assert!(from.bytes == to.bytes && to.bytes <= MAX_MESSAGE);
        assert_eq!(from.region.owner, self.bootstrap.rank());
        let peer = to.region.owner;
        self.check_present(peer)?;
        let mark = dispatch!(self.router, peer, |transport, endpoint| {
            // SAFETY: the caller's promise.
            unsafe { transport.put(endpoint, signal, from, to) }
        })?;
        match mark {
            Some(_) => self.router.traffic.count_sent(peer, to.bytes),
            None => self.holdout = peer,
        }
        Ok(mark.map(|mark| Token { peer: Some(peer), mark }))
    }

    /// How many of the `left` bytes of a long transfer to send to `peer` in the next message.
    /// `None` if they had better wait in the caller's buffer than in a queue.
    #[inline(always)]
    pub fn part_bytes(&mut self, peer: u32, left: usize) -> Outcome<Option<usize>> {
        let part = self.next_part(peer, left)?;
        if part.is_none() {
            self.held_up_by(peer, |worker| Ok(worker.next_part(peer, left)?.is_some()))?;
        }
        Ok(part)
    }

    #[inline(always)]
    fn next_part(&mut self, peer: u32, left: usize) -> Outcome<Option<usize>> {
        dispatch!(self.router, peer, |transport, endpoint| transport.part_bytes(endpoint, left))
    }

    /// Sends a payload that is not small to peers of which some share memory with this rank.
    ///
    /// # Safety
    /// The payload keeps to `terms`, and the peers have room.
    unsafe fn send_long(
        &mut self,
        peers: &[u32],
        header: &Header,
        endpoint: u32,
        bytes: &[u8],
        terms: Terms,
    ) -> Outcome<Option<Token>> {
        let in_place = match terms {
            Terms::Stable => self.zero_copy_slot(peers, bytes.as_ptr(), bytes.len())?,
            _ => None,
        };
        let slot = match in_place {
            Some(slot) => slot,
            None => {
                let Some(block) = self.find_block(peers, endpoint, bytes.len())? else {
                    return Ok(None);
                };
                // SAFETY: the block is long enough, and nobody reads it before it is posted.
                unsafe { self.router.shm.fill(endpoint, block, bytes) };
                self.router.shm.take(endpoint, block, bytes.len());
                block.slot
            }
        };
        // SAFETY: the caller's promise, and the slot is new.
        unsafe { self.post(peers, header, Staged { bytes, terms, slot }) }.map(Some)
    }

    /// Passes on bytes that lie in the buffer of `sender`, who may take them back. No peer sees the
    /// copy before it is known to have been made in time.
    fn forward_copy(
        &mut self,
        peers: &[u32],
        header: &Header,
        bytes: &[u8],
        sender: u32,
    ) -> Outcome<Option<Token>> {
        let Some(room) = self.room(peers, bytes.len())? else { return Ok(None) };
        let Some(block) = self.reserve(peers, room, bytes.len())? else { return Ok(None) };
        // SAFETY: the block is as long as the payload, and is filled before it is posted.
        unsafe {
            match room.shm {
                Some(endpoint) => self.router.shm.fill(endpoint, block, bytes),
                None => allfold_fold::copy(bytes.as_ptr(), block.start, bytes.len(), false),
            }
            self.confirm(sender)?;
            self.post(peers, header, block.staged(bytes.len())).map(Some)
        }
    }

    /// Whether the message that is being read from `sender` lies in that sender's own buffer.
    #[inline(always)]
    fn is_revocable(&self, sender: u32) -> bool {
        let shm = &self.router.shm;
        self.router.shm_endpoint(sender).is_some_and(|endpoint| shm.reads_in_place(endpoint))
    }

    /// Fails if what has been read so far of the message from `sender` is void.
    #[inline(always)]
    fn confirm(&self, sender: u32) -> Outcome<()> {
        self.router
            .shm_endpoint(sender)
            .map_or(Ok(()), |endpoint| self.router.shm.confirm(endpoint))
    }

    #[inline(always)]
    fn zero_copy_slot(
        &mut self,
        peers: &[u32],
        start: *const u8,
        bytes: usize,
    ) -> Outcome<Option<Slot>> {
        self.router.shm.zero_copy_slot(peers, &self.router.routes, start, bytes)
    }

    #[inline(always)]
    fn room(&mut self, peers: &[u32], bytes: usize) -> Outcome<Option<Room>> {
        assert!(
            bytes <= MAX_MESSAGE && (self.class != TrafficClass::PointToPoint || peers.len() <= 1)
        );
        let mut room = Room { shm: None };
        for &peer in peers {
            if !self.has_room(peer, bytes)? {
                return self.held_up_by(peer, |worker| worker.has_room(peer, bytes)).map(|()| None);
            }
            room.shm = self.router.shm_endpoint(peer).or(room.shm);
        }
        Ok(Some(room))
    }

    #[inline(always)]
    fn has_room(&mut self, peer: u32, bytes: usize) -> Outcome<bool> {
        dispatch!(self.router, peer, |transport, endpoint| transport.has_room(endpoint, bytes))
    }

    /// Takes memory in which to make a payload: in shared memory, if any peer reads it there.
    #[inline(always)]
    fn reserve(&mut self, peers: &[u32], room: Room, bytes: usize) -> Outcome<Option<Block>> {
        if let Some(endpoint) = room.shm.filter(|_| !fits_cell(bytes)) {
            let block = self.find_block(peers, endpoint, bytes)?;
            return Ok(block.inspect(|&block| self.router.shm.take(endpoint, block, bytes)));
        }
        (self.staging.try_reserve_exact(bytes))
            .map_err(|_| verdict::no_memory(&self.bootstrap, bytes))?;
        let start = self.staging.as_mut_ptr();
        Ok(Some(Block { slot: Slot::inline(start), start }))
    }

    #[inline(always)]
    fn find_block(&mut self, peers: &[u32], endpoint: u32, bytes: usize) -> Outcome<Option<Block>> {
        // A network peer counts too, since this rank may read the block for it after the others.
        let alone = peers.len() == 1;
        match self.router.shm.find_block(endpoint, alone, bytes) {
            Ok(block) => Ok(Some(block)),
            Err(peer) => {
                let cleared = |worker: &mut Self| {
                    Ok(worker.router.shm.find_block(endpoint, alone, bytes).err() != Some(peer))
                };
                self.held_up_by(peer, cleared).map(|()| None)
            }
        }
    }

    /// An endpoint may well have room after its peer has left, but nobody would read the message.
    #[inline(always)]
    fn check_present(&self, peer: u32) -> Outcome<()> {
        if self.bootstrap.has_left(peer) {
            Err(verdict::left(&self.bootstrap, peer))
        } else {
            Ok(())
        }
    }

    /// # Safety
    /// As for [`Transport::send`], for each peer.
    #[inline(always)]
    unsafe fn post(&mut self, peers: &[u32], header: &Header, payload: Staged) -> Outcome<Token> {
        let mut mark = COMPLETE;
        for &peer in peers {
            self.check_present(peer)?;
            mark = dispatch!(self.router, peer, |transport, endpoint| {
                // SAFETY: the caller's promise.
                unsafe { transport.send(endpoint, header, payload) }
            })?;
            self.router.traffic.count_sent(peer, payload.bytes.len());
        }
        Ok(Token { peer: if let &[peer] = peers { Some(peer) } else { None }, mark })
    }
}
