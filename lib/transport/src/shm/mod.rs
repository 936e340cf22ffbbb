//! The transport through shared memory, to the other ranks of the shared-memory domain.
//!
//! A message is a cell in the sender's [ring] to the receiver. Its payload is in one of four
//! places: in the cell; in one of the pair's [bounce buffers](bounce_buffers); in one of the
//! sender's [arenas](arena), where one copy serves any number of receivers; or, with no copy, in
//! the sender's own buffer, if that came from the [allocator]. Receivers map all of these
//! themselves, so a sender may exit before they read what it copied. A put is a copy into the
//! peer's region, and a cell.

mod allocator;
mod arena;
mod bounce_buffers;
mod cache;
pub(super) mod doorbell;
mod endpoint;
mod layout;
mod mappings;
mod ring;
mod staging;
mod stores;
mod sync;

use std::sync::Arc;

use allfold_bootstrap::{Bootstrap, Error, Failure, Result, TrafficClass};
use allfold_os::SharedMemory;
pub(crate) use allocator::{Allocation, allocation_of};
pub use allocator::{allocate, export, free};
pub use cache::prefetch_pages;
use doorbell::Fenced;
use endpoint::{Place, ShmEndpoint};
use layout::Layout;
use mappings::{Exports, Imports, Key};
use staging::Pool;
pub(crate) use staging::{Block, SMALL_PAYLOAD, Slot, fits_cell};

use crate::{
    Header, Message, Outcome, Region, Slice,
    alarm::{self, Alarm},
    region::{Memory, Regions, Target},
    transport::{Arrival, Mark, Staged, Transport},
    verdict,
};

/// Small parts of a long transfer let the sender's copy and the receiver's overlap.
const PART_BYTES: usize = 64 << 10;
/// For a long send to a peer that sends too, where the copies overlap anyway.
const LONG_PART_BYTES: usize = 128 << 10;
/// This many polls of a cell take about a microsecond.
const SPINS: usize = 32;

pub(crate) struct Shm {
    /// In the order of their peers.
    endpoints: Vec<ShmEndpoint>,
    pools: Vec<Pool>,
    exports: Exports,
    imports: Arc<Imports>,
    regions: Regions,
    class: TrafficClass,
    crowded: bool,
    /// Whether any endpoint owes its peer a wake-up.
    owes_wakes: bool,
    /// Whether any endpoint may have a zero-copy send that its peer has not read.
    has_zero_copy_sends: bool,
    /// Whether a block's only reader should [mark](cache::mark) it.
    marks: bool,
    /// Holds our segment, which the endpoints point into.
    alarm: Arc<Alarm>,
    bootstrap: Bootstrap,
}

impl Shm {
    /// Connects this rank to the others of `domain`, which lists its ranks in order. Collective if
    /// `anywhere`, that is, if any two ranks of the job share memory.
    pub(crate) fn open(
        bootstrap: &Bootstrap,
        class: TrafficClass,
        domain: &[u32],
        anywhere: bool,
        crowded: bool,
    ) -> Result<Self> {
        let layout = Layout::new(class, domain.len());
        let mut segments = match anywhere {
            true => bootstrap.share(&SharedMemory::new(layout.bytes())?)?,
            false => Vec::new(),
        };
        let mut segment_of = |rank: u32| {
            let segment = segments.get_mut(rank as usize).and_then(Option::take);
            segment.filter(|segment| segment.len() == layout.bytes()).ok_or_else(|| {
                let rank = bootstrap.describe(rank);
                Error::Invalid(format!("{rank} shared a segment of another size"))
            })
        };
        let own = domain.partition_point(|&rank| rank < bootstrap.rank());
        let ours = (domain.len() > 1).then(|| segment_of(bootstrap.rank())).transpose()?;
        let alarm = Alarm::listen(bootstrap, class, ours);
        let mut endpoints = Vec::new();
        if let Some(ours) = alarm.segment() {
            for (index, &peer) in domain.iter().enumerate().filter(|&(index, _)| index != own) {
                let theirs = (segment_of(peer)?, index);
                // SAFETY: both segments are new and have the layout's size, and `alarm` keeps ours.
                endpoints.push(unsafe { ShmEndpoint::new(peer, layout, (ours, own), theirs) });
            }
        }
        Ok(Self {
            endpoints,
            pools: layout.pools().into_iter().map(Pool::new).collect(),
            exports: Exports::default(),
            imports: Imports::listen(bootstrap, class, alarm.waker()),
            regions: Regions::default(),
            class,
            crowded,
            owes_wakes: false,
            has_zero_copy_sends: false,
            // Ranks that take turns on a core have lost their cache lines before they write again.
            marks: !crowded && cache::marking_pays(),
            alarm,
            bootstrap: bootstrap.clone(),
        })
    }

    pub(crate) fn alarm(&self) -> &Arc<Alarm> {
        &self.alarm
    }

    #[inline]
    pub(crate) fn is_crowded(&self) -> bool {
        self.crowded
    }

    #[inline]
    pub(crate) fn has_zero_copy_sends(&self) -> bool {
        self.has_zero_copy_sends
    }

    /// Polls for a cell, unless the peer may need our core. The loop stores nothing, because its
    /// stores would queue up behind the one that sent our own message.
    #[inline(always)]
    pub(crate) fn spin(&self, endpoint: u32) {
        if self.crowded {
            return;
        }
        let rings = &self.endpoints[endpoint as usize].rings;
        for _ in 0..SPINS {
            if rings.has_front() {
                break;
            }
            std::hint::spin_loop();
        }
    }

    #[inline]
    pub(crate) fn prefetch(&self, endpoint: u32) {
        cache::prefetch_for_reading(self.endpoints[endpoint as usize].rings.front_cell());
    }

    /// Whether the message being read lies in the peer's own buffer.
    #[inline(always)]
    pub(crate) fn reads_in_place(&self, endpoint: u32) -> bool {
        self.endpoints[endpoint as usize].reads_in_place()
    }

    /// Fails if the message being read lies in a buffer that its sender has taken back.
    #[inline(always)]
    pub(crate) fn confirm(&self, endpoint: u32) -> Outcome<()> {
        let endpoint = &self.endpoints[endpoint as usize];
        if endpoint.reads_in_place() && endpoint.rings.is_revoked() {
            let reason = "it gave up a call whose buffer was being read";
            return Err(verdict::lost(&self.bootstrap, endpoint.peer, reason));
        }
        Ok(())
    }

    /// Takes back the buffers of all zero-copy sends. A peer that still reads one fails.
    pub(crate) fn revoke(&mut self) {
        for endpoint in &mut self.endpoints {
            if endpoint.has_zero_copy_sends() {
                endpoint.rings.revoke();
            }
        }
    }

    /// The fence that a sure wake-up needs would stall us until our store has reached the peer, so
    /// it is put off until `wake_peers`. A peer that is already seen to sleep is woken now.
    #[inline(always)]
    fn owe_wake(&mut self, endpoint: u32) {
        let endpoint = &mut self.endpoints[endpoint as usize];
        (endpoint.owes_wake, self.owes_wakes) = (true, true);
        if endpoint.doorbell().has_sleepers() {
            self.wake_peers();
        }
    }

    #[inline]
    pub(crate) fn wake_peers(&mut self) {
        if !std::mem::take(&mut self.owes_wakes) {
            return;
        }
        let fenced = Fenced::new();
        for endpoint in &mut self.endpoints {
            if std::mem::take(&mut endpoint.owes_wake) {
                let doorbell = endpoint.doorbell();
                doorbell.ring(&fenced, |sleep| {
                    alarm::wake_peer(&self.bootstrap, self.class, endpoint.peer, doorbell, sleep)
                });
            }
        }
    }

    /// # Safety
    /// As for [`ShmEndpoint::publish`].
    #[inline(always)]
    unsafe fn publish(&mut self, endpoint: u32, header: &Header, bytes: usize, at: Place) -> Mark {
        // SAFETY: the caller's promise.
        let mark = unsafe { self.endpoints[endpoint as usize].publish(header, bytes, at) };
        self.owe_wake(endpoint);
        mark
    }
}

impl Transport for Shm {
    fn register(&mut self, memory: &Memory, region: &mut Region) -> Result<()> {
        self.regions.push(memory);
        let Memory::Host(memory) = memory else { return Ok(()) };
        let key = Key::Region(region.index);
        self.endpoints.iter().try_for_each(|endpoint| {
            mappings::pass(&self.bootstrap, self.class, endpoint.peer, key, memory)
        })
    }

    /// This answers for the cell alone. A payload that needs more is [staged](staging) first.
    #[inline(always)]
    fn has_room(&mut self, endpoint: u32, _bytes: usize) -> Outcome<bool> {
        Ok(self.endpoints[endpoint as usize].rings.has_room())
    }

    #[inline(always)]
    fn part_bytes(&mut self, endpoint: u32, left: usize) -> Outcome<Option<usize>> {
        // Bounce buffers come back only from a peer that sends too.
        let is_two_way = || self.bounce_buffer(endpoint, LONG_PART_BYTES).is_some();
        let is_long = left >= 4 * LONG_PART_BYTES && is_two_way();
        Ok(Some(if is_long { LONG_PART_BYTES } else { left.min(PART_BYTES) }))
    }

    #[inline(always)]
    unsafe fn send(&mut self, endpoint: u32, header: &Header, payload: Staged) -> Outcome<Mark> {
        // SAFETY: the caller's promise. An inline slot points to the payload, which fits a cell.
        Ok(unsafe { self.publish(endpoint, header, payload.bytes.len(), payload.slot.0) })
    }

    unsafe fn put(
        &mut self,
        endpoint: u32,
        signal: &Header,
        from: Slice,
        to: Slice,
    ) -> Outcome<Option<Mark>> {
        // The peer's notice of its region may be on its way still, and then wakes the caller.
        let memory = self.imports.get(to.region.owner, Key::Region(to.region.index));
        let (Some(memory), true) = (memory, self.has_room(endpoint, 0)?) else { return Ok(None) };
        let refusal = || verdict::local(&self.bootstrap, Target::OUT_OF_BOUNDS);
        let destination = to.target().within(&memory).ok_or_else(refusal)?;
        let place = Place::Region { index: to.region.index, offset: to.offset };
        // SAFETY: both ranges were checked, the rest is the caller's promise, and the place is not
        // inline.
        unsafe {
            let source = self.regions.source(from);
            allfold_fold::copy(source.cast(), destination.cast(), to.bytes, false);
            Ok(Some(self.publish(endpoint, signal, to.bytes, place)))
        }
    }

    #[inline]
    fn is_complete(&mut self, endpoint: u32, mark: Mark) -> Outcome<bool> {
        Ok(self.endpoints[endpoint as usize].is_complete(mark))
    }

    #[inline]
    fn progress(&mut self) -> Outcome<Option<u32>> {
        if !self.has_zero_copy_sends {
            return Ok(None);
        }
        let unread = |it: &mut ShmEndpoint| it.has_zero_copy_sends().then_some(it.peer);
        let reader = self.endpoints.iter_mut().find_map(unread);
        self.has_zero_copy_sends = reader.is_some();
        Ok(reader)
    }

    fn ready_peers(&mut self, peers: &mut Vec<u32>) -> Outcome<()> {
        peers.extend(self.endpoints.iter().filter(|it| it.rings.has_front()).map(|it| it.peer));
        Ok(())
    }

    #[inline(always)]
    fn peek(&mut self, endpoint: u32) -> Outcome<Option<Message<'_>>> {
        #[cold]
        fn refuse(bootstrap: &Bootstrap, peer: u32) -> Box<Failure> {
            verdict::lost(bootstrap, peer, "it sent a message that lies out of bounds")
        }
        let endpoint = &mut self.endpoints[endpoint as usize];
        endpoint.peek(&self.imports, &self.regions).map_err(|it| refuse(&self.bootstrap, it.peer))
    }

    #[inline(always)]
    fn release(&mut self, endpoint: u32) -> Outcome<()> {
        self.confirm(endpoint)?;
        self.endpoints[endpoint as usize].consume();
        self.owe_wake(endpoint);
        Ok(())
    }

    #[inline(always)]
    unsafe fn receive(
        &mut self,
        endpoint: u32,
        Arrival { envelope, start }: Arrival,
        destination: *mut u8,
        streaming: bool,
    ) -> Outcome<bool> {
        if streaming {
            prefetch_pages(start, envelope.bytes);
            prefetch_pages(destination, envelope.bytes);
        }
        // SAFETY: the caller's promise, and a peer's memory is not the caller's buffer.
        unsafe {
            if streaming || !self.endpoints[endpoint as usize].copy_and_mark(destination) {
                allfold_fold::copy(start, destination, envelope.bytes, streaming);
            }
        }
        self.release(endpoint).map(|()| true)
    }
}
