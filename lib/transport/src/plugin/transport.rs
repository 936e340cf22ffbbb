//! A worker's endpoints through a plug-in, and the thread that polls them while the worker does not.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem, ptr,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use allfold_bootstrap::{Bootstrap, Result};
use allfold_os::{Process, lock, spawn_background};
use allfold_topology::Distance;

use super::endpoint::{Ending, Endpoint};
use crate::{
    Header, Message, Outcome, Region, Slice,
    event::Event,
    handshake::Connection,
    region::{Memory, Regions},
    transport::{
        Adapters, EVERYTHING, Inflow, Interest, Mark, NETWORK_PART_BYTES, Staged, Terms, Transport,
    },
    verdict,
};

/// The thread naps for this share of the time since anything moved, so it adds as much to a wait.
const NAP_SHARE: u32 = 32;
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);
const ONLY_HOST_MEMORY: &str = "allfold gives a network plug-in only host memory";

pub(super) struct State {
    /// By rank. One whose handshake has failed stays too: closing it could disturb the others.
    pub(super) endpoints: BTreeMap<u32, Endpoint>,
    regions: Regions,
    /// Whether anything has moved since the worker prepared to sleep.
    has_moved: bool,
    last_moved: Instant,
    naps_long: bool,
    closing: bool,
}

impl State {
    pub(super) fn endpoint(&mut self, peer: u32) -> &mut Endpoint {
        self.endpoints.get_mut(&peer).expect("the router sends here only the peers it has adopted")
    }

    pub(super) fn advance(&mut self, peer: u32) {
        if self.endpoints.get_mut(&peer).is_some_and(|it| it.advance(&self.regions)) {
            (self.has_moved, self.last_moved) = (true, Instant::now());
        }
    }
}

pub(super) struct Shared {
    pub(super) state: Mutex<State>,
    for_thread: Condvar,
    for_worker: Event,
}

impl Shared {
    /// Tells the thread that something has been started.
    pub(super) fn stir(&self, state: &mut State) {
        state.last_moved = Instant::now();
        if mem::take(&mut state.naps_long) {
            self.for_thread.notify_one();
        }
    }

    fn poll_until_closed(&self) {
        let mut state = lock(&self.state);
        while !state.closing {
            let (start, State { endpoints, regions, .. }) = (Instant::now(), &mut *state);
            if endpoints.values_mut().fold(false, |moved, it| it.advance(regions) | moved) {
                (state.has_moved, state.last_moved) = (true, Instant::now());
                self.for_worker.ring();
            }
            // However many peers there are, idle ones take a bounded share of a core.
            let longest = LONGEST_NAP.max(start.elapsed() * NAP_SHARE);
            let nap = (state.last_moved.elapsed() / NAP_SHARE).clamp(SHORTEST_NAP, longest);
            let nap = if state.endpoints.is_empty() { Duration::MAX } else { nap };
            state.naps_long = nap > 4 * SHORTEST_NAP;
            state =
                self.for_thread.wait_timeout(state, nap).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

pub(super) struct PluginTransport {
    pub(super) shared: Arc<Shared>,
    adopted: BTreeSet<u32>,
    /// The reasons of the endpoints that were seen to have ended with nothing left to read.
    ended: BTreeMap<u32, String>,
    thread: Option<JoinHandle<()>>,
    owner: Process,
    bootstrap: Bootstrap,
}

impl PluginTransport {
    pub(super) fn start(bootstrap: &Bootstrap) -> Result<Self> {
        let state = State {
            endpoints: BTreeMap::new(),
            regions: Regions::default(),
            has_moved: false,
            last_moved: Instant::now(),
            naps_long: false,
            closing: false,
        };
        let shared = Arc::new(Shared {
            state: state.into(),
            for_thread: Condvar::new(),
            for_worker: Event::new()?,
        });
        let theirs = Arc::clone(&shared);
        let thread = Some(spawn_background("allfold-plugin", move || theirs.poll_until_closed())?);
        Ok(Self {
            shared,
            adopted: BTreeSet::new(),
            ended: BTreeMap::new(),
            thread,
            owner: Process::current(),
            bootstrap: bootstrap.clone(),
        })
    }

    /// The state, once the endpoint of `peer` is `ready` or has moved all that it can.
    fn state_for(&self, peer: u32, ready: impl Fn(&Endpoint) -> bool) -> MutexGuard<'_, State> {
        let mut state = lock(&self.shared.state);
        if !ready(state.endpoint(peer)) {
            state.advance(peer);
        }
        state
    }

    /// Starts a send or put, and fails if the peer needs it and cannot get it.
    fn post(
        &self,
        peer: u32,
        is_needed: bool,
        post: impl FnOnce(&mut Endpoint, &Regions) -> Mark,
    ) -> Outcome<Mark> {
        let mut state = lock(&self.shared.state);
        self.shared.stir(&mut state);
        let State { endpoints, regions, .. } = &mut *state;
        let endpoint = endpoints.get_mut(&peer).expect("it was adopted");
        let mark = post(endpoint, regions);
        endpoint.needed = if is_needed { mark } else { endpoint.needed };
        let ended = endpoint.ended.clone().filter(|_| is_needed);
        drop(state);
        self.unless(peer, ended).map(|()| mark)
    }

    fn unless(&self, peer: u32, ended: Option<Ending>) -> Outcome<()> {
        match ended {
            None => Ok(()),
            Some(Ending { reason, is_local: true }) => Err(verdict::local(&self.bootstrap, reason)),
            Some(Ending { reason, .. }) => Err(verdict::lost(&self.bootstrap, peer, &reason)),
        }
    }
}

impl Drop for PluginTransport {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.owner.is_current() {
            // A forked child has no such thread, and must leave its parent's connections alone.
            return mem::forget((thread, Arc::clone(&self.shared)));
        }
        lock(&self.shared.state).closing = true;
        self.shared.for_thread.notify_one();
        thread.map(JoinHandle::join);
    }
}

impl Adapters for PluginTransport {
    fn adopt(&mut self, peer: u32, _: Connection) {
        self.adopted.insert(peer);
    }

    fn gpu_distance(&self) -> Result<Distance, String> {
        Err(ONLY_HOST_MEMORY.into())
    }

    fn copy_within(&mut self, _: Slice, _: Slice) -> Result<usize, String> {
        Err(ONLY_HOST_MEMORY.into())
    }
}

impl Transport for PluginTransport {
    /// The plug-in learns of memory when a connection first uses it.
    fn register(&mut self, memory: &Memory, _: &mut Region) -> Result<()> {
        lock(&self.shared.state).regions.push(memory);
        Ok(())
    }

    fn has_room(&mut self, peer: u32, bytes: usize) -> Outcome<bool> {
        let takes = |it: &Endpoint| it.has_room(bytes) || it.ended.is_some();
        Ok(takes(self.state_for(peer, takes).endpoint(peer)))
    }

    fn part_bytes(&mut self, peer: u32, left: usize) -> Outcome<Option<usize>> {
        let part = left.min(NETWORK_PART_BYTES);
        Ok(self.has_room(peer, part)?.then_some(part))
    }

    unsafe fn send(&mut self, peer: u32, header: &Header, payload: Staged) -> Outcome<Mark> {
        // SAFETY: the caller's promise.
        let bytes = unsafe { &*payload.bytes };
        self.post(peer, payload.terms != Terms::Dispensable, |endpoint, _| {
            endpoint.send(header, bytes)
        })
    }

    unsafe fn put(
        &mut self,
        peer: u32,
        signal: &Header,
        from: Slice,
        to: Slice,
    ) -> Outcome<Option<Mark>> {
        // SAFETY: the caller's promise.
        let put = |it: &mut Endpoint, regions: &_| unsafe {
            it.put(signal, from.target(), to.target(), regions)
        };
        self.has_room(peer, 0)?.then(|| self.post(peer, true, put)).transpose()
    }

    fn is_complete(&mut self, peer: u32, mark: Mark) -> Outcome<bool> {
        let mut state = self.state_for(peer, |it| it.is_complete(mark));
        let (is_complete, ended) =
            (state.endpoint(peer).is_complete(mark), state.endpoint(peer).ended.clone());
        drop(state);
        // A peer that has left tells nothing more, whether or not it got the last bytes.
        if is_complete || self.bootstrap.has_left(peer) {
            return Ok(true);
        }
        self.unless(peer, ended).map(|()| false)
    }

    fn progress(&mut self) -> Outcome<Option<u32>> {
        let mut state = lock(&self.shared.state);
        let busy: Vec<_> = self
            .adopted
            .iter()
            .copied()
            .filter(|&it| !state.endpoint(it).is_complete(EVERYTHING))
            .collect();
        drop(state);
        busy.into_iter().try_fold(None, |first, peer| {
            Ok(first.or((!self.is_complete(peer, EVERYTHING)?).then_some(peer)))
        })
    }

    fn ready_peers(&mut self, peers: &mut Vec<u32>) -> Outcome<()> {
        let mut state = lock(&self.shared.state);
        for &peer in &self.adopted {
            state.advance(peer);
            peers.extend(state.endpoint(peer).front().map(|_| peer));
        }
        Ok(())
    }

    fn peek(&mut self, peer: u32) -> Outcome<Option<Message<'_>>> {
        let mut state = self.state_for(peer, |it| it.front().is_some());
        let endpoint = state.endpoint(peer);
        let message = endpoint.front().map(|it| Message {
            header: it.header,
            // SAFETY: only `release` gives the buffer back, and the result borrows `self`.
            payload: unsafe { &*ptr::from_ref(it.payload) },
        });
        let ended = endpoint.ended.clone().filter(|_| message.is_none());
        drop(state);
        match ended {
            Some(Ending { reason, is_local: false }) => drop(self.ended.insert(peer, reason)),
            ours => self.unless(peer, ours)?,
        }
        Ok(message)
    }

    fn release(&mut self, peer: u32) -> Outcome<()> {
        lock(&self.shared.state).endpoint(peer).release();
        Ok(())
    }

    fn inflow(&self, peer: u32) -> Inflow<'_> {
        match self.ended.get(&peer) {
            Some(reason) => Inflow::Ended(reason),
            None if lock(&self.shared.state).endpoint(peer).is_draining() => Inflow::Draining,
            None => Inflow::Idle,
        }
    }

    fn arm(&mut self) {
        self.shared.for_worker.clear();
        lock(&self.shared.state).has_moved = false;
    }

    fn interests(&self, interests: &mut Vec<Interest>) -> bool {
        interests.push(self.shared.for_worker.interest());
        !lock(&self.shared.state).has_moved
    }

    fn copied_bytes(&self) -> u64 {
        lock(&self.shared.state).endpoints.values().map(|endpoint| endpoint.copied_bytes).sum()
    }
}
