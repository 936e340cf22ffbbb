//! Messages and puts both ways between two ranks.
//!
//! The sender copies a message into a record in a ring of its own, and writes the record to the
//! same offset of the receiver's ring. So a caller's memory is never registered, and copying
//! overlaps the transfer. A put is a write between two registered regions, followed by a record
//! with no payload. [Credits](super::credits) make sure that the receiver has room and a posted
//! receive for a record.

use std::{io::ErrorKind, ops::Range, sync::Arc, thread, time::Duration};

use allfold_bootstrap::wire;

use super::{
    credits::Credits,
    inbox::Inbox,
    paths::{MOST_PATHS, PortPair},
    pool::{Keys, Pool, Registered},
    queue_pairs::{Event, Posted, QueuePairs, Write},
    verbs::{self, QueuePair, Transfer},
    wire::{Details, GRANT_BYTES, Label, PIECE_BYTES, PREFIX_BYTES, Prefix, RECORDS, Ring, Signal},
};

/// Any path may carry everything: every record, the credit of each record going the other way, and
/// the signals that are sent once.
const RECEIVES: usize = 2 * RECORDS + 3 + MOST_PATHS;
/// The send queue also holds the write that a record follows.
const DEPTH: usize = RECEIVES + RECORDS;

/// The page after the narrow sending ring holds the grants that we send and receive.
const OUR_GRANT: Range<usize> = Ring::Narrow.bytes()..Ring::Narrow.bytes() + GRANT_BYTES;
const THEIR_GRANT: Range<usize> = OUR_GRANT.end..OUR_GRANT.end + GRANT_BYTES;
const SENDING_BYTES: usize = Ring::Narrow.bytes() + 4096;

/// Probes land behind the narrow receiving ring, since a late one must not spoil a record.
const PROBE_BYTES: usize = 4096;
const RECEIVING_BYTES: usize = Ring::Narrow.bytes() + PROBE_BYTES;

/// What a connection pins for each of its ports before it has any wide ring.
pub(super) const PINNED_BYTES: usize = SENDING_BYTES + RECEIVING_BYTES;

/// Shorter messages do well enough in two pieces, and leave the wide rings to other connections.
pub(super) const WIDEN_ABOVE: usize = 2 * PIECE_BYTES;
/// A busy switch may fail to resolve an address in time, and each try takes about a second.
const CONNECT_TRIES: u32 = 6;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Verbs(#[from] verbs::Error),
    #[error("it sent a malformed signal ({0:#x})")]
    Malformed(u32),
    #[error("data has gone unacknowledged for {0} s")]
    Unacknowledged(u64),
    #[error("the port has gone down")]
    PortDown,
    #[error("the peer has given the path up")]
    StoppedByPeer,
    #[error("the memory is not registered with the ports in use")]
    NoKey,
    #[error("there is no path: {0}")]
    NoPath(String),
}

impl Error {
    pub(super) fn is_a_completion(&self) -> bool {
        matches!(self, Self::Verbs(verbs::Error::Transfer { .. }))
    }
}

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) struct RdmaConnection {
    /// First, so that the devices have stopped before the rings go.
    pub(super) pairs: QueuePairs,
    pool: Arc<Pool>,
    pub(super) inbox: Inbox,
    credits: Credits,
    narrow: Registered,
    wide: Option<Registered>,
    /// The peer's rings, by [`Ring`].
    targets: [Option<Keys>; 2],
    asked_to_widen: bool,
    has_probed: bool,
    posted_credits: usize,
    /// A bit for each of our ports on which a record has come since the last flush.
    pub(super) unflushed: u16,
    pub(super) copied_bytes: u64,
}

impl RdmaConnection {
    /// Makes a connection that is not yet connected, with as many of these paths as it can. Or says
    /// why it can have none, in words for a user.
    pub(super) fn new(pool: &Arc<Pool>, peer: u32, paths: &[PortPair]) -> Result<Self, String> {
        Self::create(pool, peer, paths).map_err(|error| match error {
            Error::Verbs(verbs::Error::LockedMemory { limit, .. }) => {
                verbs::Error::LockedMemory { bytes: PINNED_BYTES, limit }.to_string()
            }
            error => error.to_string(),
        })
    }

    fn create(pool: &Arc<Pool>, peer: u32, paths: &[PortPair]) -> Result<Self> {
        let open = |ports: &PortPair| pool.ports[ports.ours].as_ref();
        let first = paths.iter().find(|it| open(it).is_some());
        let first = first
            .ok_or_else(|| Error::NoPath("the ports that it needs cannot be opened".into()))?
            .ours;
        let mut narrow = pool.narrow_ring(SENDING_BYTES, first, false)?;
        let mut receiving = pool.narrow_ring(RECEIVING_BYTES, first, true)?;
        let mut pairs = Vec::new();
        for ports in paths {
            let mut make = || -> Result<_, String> {
                let port = open(ports).ok_or("its port is not open")?;
                pool.extend(&mut narrow, ports.ours, false)?;
                pool.extend(&mut receiving, ports.ours, true)?;
                let path =
                    port.path(ports.reaches, &pool.config).ok_or("it has no such address")?;
                let grants = narrow.on(ports.ours).expect("it was just registered");
                let pair =
                    QueuePair::new(&port.queues, path, DEPTH as u32, peer).and_then(|mut pair| {
                        (0..RECEIVES)
                            .try_for_each(|_| pair.expect(grants, THEIR_GRANT))
                            .map(|()| pair)
                    });
                pair.map_err(|error| error.to_string())
            };
            pairs.push(
                make().inspect_err(|why| tracing::debug!(peer, "an RDMA path is left out: {why}")),
            );
        }
        if pairs.iter().all(Result::is_err) {
            let why = pairs.into_iter().find_map(Result::err).unwrap_or_default();
            return Err(Error::NoPath(why));
        }
        Ok(Self {
            pairs: QueuePairs::new(paths.iter().copied().zip(pairs.into_iter().map(Result::ok))),
            pool: Arc::clone(pool),
            inbox: Inbox::new(receiving),
            credits: Credits::default(),
            narrow,
            wide: None,
            targets: [None; 2],
            asked_to_widen: false,
            has_probed: false,
            posted_credits: 0,
            unflushed: 0,
            copied_bytes: 0,
        })
    }

    /// What the peer passes to [`Self::connect`].
    pub(super) fn details(&self) -> Details {
        let pairs = self.pairs.paths.iter().map(|path| Some(path.pair.as_ref()?.info().into()));
        Details { ring: self.inbox.narrow.keys(), pairs: pairs.collect() }
    }

    pub(super) fn connect(&mut self, details: &Details) -> Result<()> {
        self.targets[Ring::Narrow as usize] = Some(details.ring);
        let theirs = |index: usize| details.pairs.get(index).copied().flatten();
        (0..self.pairs.paths.len())
            .filter(|&it| theirs(it).is_none())
            .for_each(|it| self.pairs.forget(it));
        let live: Vec<_> = self.pairs.live().collect();
        for &index in &live {
            let path = &mut self.pairs.paths[index];
            let (Some(pair), Some(peer)) = (&mut path.pair, theirs(index)) else { continue };
            // A fabric may well have no way between two rails, or for a path that stands by.
            let is_expected = live.len() == 1 || path.ports.tier == 0 && path.ports.is_on_one_rail;
            let mut outcome = pair.connect(&peer.into());
            for attempt in 1..if is_expected { CONNECT_TRIES } else { 1 } {
                if matches!(&outcome, Err(verbs::Error::Call { source, .. }) if source.kind() == ErrorKind::TimedOut)
                {
                    thread::sleep(Duration::from_millis(100) * attempt);
                    outcome = pair.connect(&peer.into());
                }
            }
            outcome.or_else(|error| self.pairs.stop(index, error.into()))?;
        }
        if live.is_empty() {
            Err(Error::NoPath("the two ends have made none in common".into()))
        } else {
            Ok(())
        }
    }

    /// Sends a probe on every path the first time, and says whether any has arrived. It fills the
    /// largest packet, since a switch may drop those and pass small ones.
    pub(super) fn probe(&mut self) -> Result<bool> {
        if !std::mem::replace(&mut self.has_probed, true) {
            for index in self.pairs.live().collect::<Vec<_>>() {
                self.post_on(index, Posted::signal(Signal::Probe, 0..PROBE_BYTES))?;
            }
        }
        self.advance().map(|()| self.pairs.is_proved())
    }

    fn post_on(&mut self, index: usize, posted: Posted) -> Result<()> {
        let path = &mut self.pairs.paths[index];
        let PortPair { ours, theirs, .. } = path.ports;
        let ring = match &self.wide {
            Some(wide) if posted.ring == Ring::Wide => wide,
            _ => &self.narrow,
        };
        let target = |offset| self.targets[posted.ring as usize]?.remote(theirs, offset);
        let remote = match posted.signal {
            Signal::Record(_, offset, _) => Some(target(offset).ok_or(Error::NoKey)?),
            Signal::Probe => Some(target(Ring::Narrow.bytes()).ok_or(Error::NoKey)?),
            _ => None,
        };
        let transfer = Transfer {
            region: ring.on(ours).ok_or(Error::NoKey)?,
            range: posted.range.clone(),
            remote,
        };
        let first =
            posted.write.as_deref().map(|Write { source, range, target: (keys, offset) }| {
                let remote = Some(keys.remote(theirs, *offset)?);
                Some(Transfer { region: source.on(ours)?, range: range.clone(), remote })
            });
        let first = first.map(|first| first.ok_or(Error::NoKey)).transpose()?;
        let pair = path.pair.as_mut().expect("a live path has a queue pair");
        let outcome = pair.post(first, transfer, posted.signal.encode());
        self.pairs.note_posted(index, posted);
        outcome.or_else(|error| self.pairs.stop(index, error.into()))
    }

    fn post(&mut self, posted: Posted) -> Result<()> {
        self.pairs.unposted.push_back(posted);
        self.post_all()
    }

    fn post_all(&mut self) -> Result<()> {
        while let Some(posted) = self.pairs.unposted.pop_front() {
            let index = self.pairs.choose(&posted);
            self.post_on(index, posted)?;
        }
        Ok(())
    }

    /// Handles every completion that is there. What had arrived before an error is handled too.
    pub(super) fn advance(&mut self) -> Result<()> {
        let polled = self.pairs.poll();
        while let Some(event) = self.pairs.events.pop_front() {
            match event {
                Event::Sent(Signal::Record(.., number)) => self.credits.sent(number),
                Event::Sent(Signal::Credit(_)) => self.posted_credits -= 1,
                Event::Sent(_) => {}
                Event::Received(index, immediate) => {
                    let path = &mut self.pairs.paths[index];
                    self.unflushed |= 1 << path.ports.ours;
                    if let (Some(pair), Some(grants)) =
                        (&mut path.pair, self.narrow.on(path.ports.ours))
                    {
                        // This fails only on a path that has failed, which its completions show.
                        let _ = pair.expect(grants, THEIR_GRANT);
                    }
                    self.hear(immediate)?;
                }
            }
        }
        polled.and_then(|()| self.post_all()).and_then(|()| self.give_credit())
    }

    fn hear(&mut self, immediate: u32) -> Result<()> {
        let valid = match Signal::decode(immediate) {
            Some(Signal::Record(ring, offset, number)) => {
                let credit = self.inbox.arrive(ring, offset, number);
                credit.is_some_and(|credit| self.credits.credit(credit))
            }
            Some(Signal::Credit(records)) => self.credits.credit(records),
            Some(Signal::Widen) if self.inbox.wide.is_none() => {
                self.inbox.wide = self.wide_ring(true);
                if let Some(ring) = &self.inbox.wide {
                    let grant = wire::encode(&ring.keys());
                    self.narrow.get_mut(OUR_GRANT)[..grant.len()].copy_from_slice(&grant);
                    self.pairs.unposted.push_back(Posted::signal(Signal::Grant, OUR_GRANT));
                }
                true
            }
            Some(Signal::Grant) if self.wide.is_some() => {
                self.targets[Ring::Wide as usize] = wire::take(&mut self.narrow.get(THEIR_GRANT));
                true
            }
            Some(Signal::Probe) => true,
            Some(Signal::Stopped(index, received)) => self.pairs.settle(index, received)?,
            _ => false,
        };
        if valid { Ok(()) } else { Err(Error::Malformed(immediate)) }
    }

    /// It serves every path that has a queue pair, since the peer may not know yet that one has
    /// been stopped.
    fn wide_ring(&self, is_exposed: bool) -> Option<Registered> {
        self.pool.wide_ring(&self.pairs.ports(), is_exposed)
    }

    /// Sends credit, if enough is owed.
    pub(super) fn give_credit(&mut self) -> Result<()> {
        if self.inbox.debt.is_due() && self.posted_credits < RECORDS {
            self.posted_credits += 1;
            let records = self.inbox.debt.settle();
            self.post(Posted::signal(Signal::Credit(records), 0..0))?;
        }
        Ok(())
    }

    /// Carries on without one of our ports, if there is another path.
    pub(super) fn avoid(&mut self, port: usize) -> Result<()> {
        self.pairs.avoid(|ports| ports.ours == port, || Error::PortDown)?;
        self.advance()
    }

    /// The ring for the next record of a message with `bytes` left, and how many of them it takes.
    fn cut(&self, bytes: usize) -> (Ring, usize) {
        match self.targets[Ring::Wide as usize] {
            Some(_) if bytes > PIECE_BYTES => (Ring::Wide, bytes),
            _ => (Ring::Narrow, bytes.min(PIECE_BYTES)),
        }
    }

    /// Whether `write` would take the whole of such a message.
    pub(super) fn fits(&self, bytes: usize) -> bool {
        let (ring, taken) = self.cut(bytes);
        taken == bytes && self.credits.fits(ring, bytes)
    }

    /// Posts what there is room for of a message, or of the rest of one. Gives what is left over.
    ///
    /// A payload that lies at this offset of registered memory is read from there, if it goes whole.
    pub(super) fn write<'a>(
        &mut self,
        label: &Label,
        mut payload: &'a [u8],
        mut in_place: Option<(Arc<Registered>, usize)>,
    ) -> Result<Option<&'a [u8]>> {
        if payload.len() > WIDEN_ABOVE && !std::mem::replace(&mut self.asked_to_widen, true) {
            self.wide = self.wide_ring(false);
            if self.wide.is_some() {
                self.post(Posted::signal(Signal::Widen, 0..0))?;
            }
        }
        loop {
            let (ring, bytes) = self.cut(payload.len());
            let (piece, rest) = payload.split_at(bytes);
            let in_place = in_place.take().filter(|_| rest.is_empty());
            let copied = if in_place.is_some() { &[] } else { piece };
            let Some(mut posted) = self.record(label, ring, [bytes, rest.len()], copied) else {
                return Ok(Some(payload));
            };
            posted.write =
                in_place.zip(self.targets[ring as usize]).map(|((source, start), keys)| {
                    Box::new(Write {
                        source,
                        range: start..start + bytes,
                        target: (keys, posted.range.end),
                    })
                });
            self.post(posted)?;
            if rest.is_empty() {
                return Ok(None);
            }
            payload = rest;
        }
    }

    /// Makes a record for `bytes` of payload, which start with those that are `copied`, if there is
    /// room. So many `following` bytes of its message are still to come.
    fn record(
        &mut self,
        label: &Label,
        ring: Ring,
        [bytes, following]: [usize; 2],
        copied: &[u8],
    ) -> Option<Posted> {
        let (offset, number) =
            self.credits.take(ring, label.body_bytes() + bytes, following == 0)?;
        let credit = self.inbox.debt.settle();
        let prefix =
            Prefix { label: *label, bytes: bytes as u32, following: following as u32, credit };
        let memory = match &mut self.wide {
            Some(wide) if ring == Ring::Wide => wide,
            _ => &mut self.narrow,
        };
        let head_bytes = PREFIX_BYTES + label.body_bytes();
        let range = offset..offset + head_bytes + copied.len();
        let (head, tail) = memory.get_mut(range.clone()).split_at_mut(head_bytes);
        prefix.encode(head);
        tail.copy_from_slice(copied);
        self.copied_bytes += copied.len() as u64;
        Some(Posted { signal: Signal::Record(ring, offset, number), ring, range, write: None })
    }

    /// Makes a write to the peer's memory, and posts a record that says so. False if there is no
    /// room for that record, and nothing was written.
    pub(super) fn put(&mut self, label: &Label, write: Write) -> Result<bool> {
        let Some(mut posted) = self.record(label, Ring::Narrow, [0, 0], &[]) else {
            return Ok(false);
        };
        posted.write = (!write.range.is_empty()).then(|| Box::new(write));
        self.post(posted).map(|()| true)
    }

    pub(super) fn credits(&self) -> &Credits {
        &self.credits
    }
}
