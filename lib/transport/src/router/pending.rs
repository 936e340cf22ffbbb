//! The stand-in transport of the peers whose handshake has not ended.
//!
//! It starts the handshake at the first send, and keeps a copy of the first few messages, so that a
//! rank can start its handshakes with many peers without waiting for each in turn.

use std::collections::BTreeMap;

use allfold_bootstrap::{Bootstrap, Result, TrafficClass};

use crate::{
    Header, Message, Outcome, Region, Slice,
    handshake::{ConnectionManager, Handshaken},
    region::Memory,
    transport::{
        EVERYTHING, HELD_BYTES, HELD_MESSAGES, Inflow, Interest, Mark, NETWORK_PART_BYTES, Staged,
        Terms, Transport,
    },
    verdict,
};

/// A copy of a message. Its terms are never `Stable`.
type Held = (Header, Vec<u8>, Terms);

#[derive(Default)]
struct Waiting {
    messages: Vec<Held>,
    /// Why the handshake will never end.
    lost: Option<String>,
}

impl Waiting {
    /// Whether it holds a message that is still to be sent.
    fn is_needed(&self, has_left: bool) -> bool {
        let is_gone = has_left || self.lost.is_some();
        self.messages.iter().any(|(.., terms)| !is_gone || *terms != Terms::Dispensable)
    }
}

pub(super) struct Pending {
    manager: ConnectionManager,
    bootstrap: Bootstrap,
    class: TrafficClass,
    /// By rank, for the peers that this rank has dialled or lost.
    peers: BTreeMap<u32, Waiting>,
}

impl Pending {
    pub(super) fn new(
        bootstrap: &Bootstrap,
        class: TrafficClass,
        manager: ConnectionManager,
    ) -> Self {
        Self { manager, bootstrap: bootstrap.clone(), class, peers: BTreeMap::new() }
    }

    #[inline]
    pub(super) fn has_outcomes(&self) -> bool {
        self.manager.has_outcomes()
    }

    pub(super) fn take_outcome(&self) -> Option<(u32, Handshaken)> {
        self.manager.take_outcome()
    }

    /// Gives up the messages for a peer that has got its transport.
    pub(super) fn take_messages(&mut self, peer: u32) -> Vec<Held> {
        self.peers.remove(&peer).unwrap_or_default().messages
    }

    pub(super) fn lose(&mut self, peer: u32, reason: String) {
        self.peers.entry(peer).or_default().lost = Some(reason);
    }

    /// The messages that wait for `peer`, whose handshake starts now if it has not before.
    fn dial(&mut self, peer: u32) -> &mut Waiting {
        self.peers.entry(peer).or_insert_with(|| {
            self.bootstrap.dial(peer, self.class as u8);
            Waiting::default()
        })
    }

    /// The same, and fails if the handshake will never end.
    fn need(&mut self, peer: u32) -> Outcome<&mut Vec<Held>> {
        match self.dial(peer).lost.clone() {
            Some(reason) => Err(verdict::lost(&self.bootstrap, peer, &reason)),
            None => Ok(&mut self.dial(peer).messages),
        }
    }
}

impl Transport for Pending {
    fn register(&mut self, _: &Memory, _: &mut Region) -> Result<()> {
        Ok(())
    }

    fn has_room(&mut self, peer: u32, bytes: usize) -> Outcome<bool> {
        let Waiting { messages, lost } = self.dial(peer);
        let held: usize = messages.iter().map(|(_, payload, _)| payload.len()).sum();
        Ok(lost.is_some() || messages.len() < HELD_MESSAGES && held + bytes <= HELD_BYTES)
    }

    fn part_bytes(&mut self, peer: u32, left: usize) -> Outcome<Option<usize>> {
        Ok(self.need(peer)?.is_empty().then_some(left.min(NETWORK_PART_BYTES)))
    }

    unsafe fn send(&mut self, peer: u32, header: &Header, payload: Staged) -> Outcome<Mark> {
        // SAFETY: the caller's promise.
        let (bytes, mut copy) = (unsafe { &*payload.bytes }, Vec::new());
        (copy.try_reserve_exact(bytes.len()))
            .map_err(|_| verdict::no_memory(&self.bootstrap, bytes.len()))?;
        copy.extend_from_slice(bytes);
        match payload.terms {
            Terms::Dispensable if self.dial(peer).lost.is_some() => {}
            Terms::Dispensable => self.need(peer)?.push((*header, copy, Terms::Dispensable)),
            _ => self.need(peer)?.push((*header, copy, Terms::Transient)),
        }
        // Every transport understands this mark, whichever takes the peer over.
        Ok(EVERYTHING)
    }

    /// A put's source is registered memory, where the bytes can wait without a copy.
    unsafe fn put(&mut self, peer: u32, _: &Header, _: Slice, _: Slice) -> Outcome<Option<Mark>> {
        self.need(peer).map(|_| None)
    }

    fn is_complete(&mut self, peer: u32, _: Mark) -> Outcome<bool> {
        if self.peers.get(&peer).is_none_or(|it| !it.is_needed(self.bootstrap.has_left(peer))) {
            return Ok(true);
        }
        self.need(peer).map(|_| false)
    }

    fn progress(&mut self) -> Outcome<Option<u32>> {
        let mut incomplete = None;
        for (&peer, waiting) in
            self.peers.iter().filter(|(peer, it)| it.is_needed(self.bootstrap.has_left(**peer)))
        {
            if let Some(reason) = &waiting.lost {
                return Err(verdict::lost(&self.bootstrap, peer, reason));
            }
            incomplete.get_or_insert(peer);
        }
        Ok(incomplete)
    }

    fn ready_peers(&mut self, _: &mut Vec<u32>) -> Outcome<()> {
        Ok(())
    }

    fn peek(&mut self, _: u32) -> Outcome<Option<Message<'_>>> {
        Ok(None)
    }

    fn release(&mut self, _: u32) -> Outcome<()> {
        Ok(())
    }

    fn inflow(&self, peer: u32) -> Inflow<'_> {
        match self.peers.get(&peer).and_then(|waiting| waiting.lost.as_deref()) {
            Some(reason) => Inflow::Ended(reason),
            // The peer may have finished its side of the handshake, sent, and left.
            None if self.manager.has_met(peer) => Inflow::Draining,
            None => Inflow::Idle,
        }
    }

    fn arm(&mut self) {
        self.manager.clear_events();
    }

    fn interests(&self, interests: &mut Vec<Interest>) -> bool {
        interests.push(self.manager.interest());
        true
    }
}
