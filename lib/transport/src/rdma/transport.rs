//! A worker's endpoints for the peers that have a proved RDMA connection.
//!
//! A put between two regions that the devices know is one RDMA write, which no CPU copies. If the
//! locked-memory limit kept either region from its devices, the put goes through the rings as a
//! message does, and its receiver copies it to its place.

use std::{
    mem,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use allfold_bootstrap::{Bootstrap, Error, Result};
use allfold_topology::Distance;

use super::{
    allocations::Allocations,
    connection::WIDEN_ABOVE,
    endpoint::{InPlace, RdmaEndpoint},
    loopback::Loopback,
    pool::{Pool, Registered},
    queue_pairs::Write,
    verbs,
    wire::Label,
};
use crate::{
    Header, Message, Outcome, Region, Slice,
    handshake::Connection,
    region::{Memory, Regions, Target},
    transport::{
        Adapters, EVERYTHING, Inflow, Interest, Mark, NETWORK_PART_BYTES, Staged, Terms, Transport,
    },
    verdict,
};

/// How often a worker that is in use reads its devices' events.
const EVENT_INTERVAL: Duration = Duration::from_millis(20);
/// A put to or from a GPU cannot be copied, so its other end must always be registered.
const LEAST_LIMIT_FOR_GPUS: u64 = 16 << 30;

pub(super) struct Rdma {
    /// By rank. They come first, so that the devices have stopped before the regions go.
    endpoints: Endpoints,
    /// By port, once a GPU's memory is to be used.
    loopbacks: Vec<(usize, Loopback)>,
    /// The peers that have an endpoint, those of them that are not idle, and those with news.
    peers: Vec<u32>,
    busy: Vec<u32>,
    listed: Vec<u32>,
    regions: Regions,
    /// What the devices know of each region, by index.
    registered: Vec<Result<Arc<Registered>, String>>,
    allocations: Allocations,
    has_warned: bool,
    /// When the events were last read, and each open port's outages by then.
    events_read: Instant,
    outages: Vec<u32>,
    distance: Distance,
    pool: Arc<Pool>,
    bootstrap: Bootstrap,
}

struct Endpoints(Vec<Option<Box<RdmaEndpoint>>>);

impl Endpoints {
    fn of(&mut self, peer: u32) -> &mut RdmaEndpoint {
        self.0[peer as usize].as_mut().expect("the router sends here only the peers it has adopted")
    }
}

fn outages(pool: &Pool) -> impl Iterator<Item = u32> {
    pool.open_ports().map(|(_, port)| port.queues.device.outages(port.choice.adapter.port))
}

impl Rdma {
    pub(super) fn new(bootstrap: &Bootstrap, pool: Arc<Pool>, distance: Distance) -> Self {
        // What another communicator has left unread is no news to this one.
        pool.open_ports()
            .for_each(|(_, port)| port.queues.device.read_events(|it| tracing::warn!("{it}")));
        Self {
            endpoints: Endpoints((0..bootstrap.size()).map(|_| None).collect()),
            loopbacks: Vec::new(),
            peers: Vec::new(),
            busy: Vec::new(),
            listed: Vec::new(),
            regions: Regions::default(),
            registered: Vec::new(),
            allocations: Allocations::new(),
            has_warned: false,
            events_read: Instant::now(),
            outages: outages(&pool).collect(),
            distance,
            pool,
            bootstrap: bootstrap.clone(),
        }
    }

    /// Fails if the endpoint of `peer` has ended.
    fn check(&mut self, peer: u32) -> Outcome<()> {
        let ended = self.endpoints.of(peer).ended.as_deref();
        ended.map_or(Ok(()), |reason| Err(verdict::lost(&self.bootstrap, peer, reason)))
    }

    fn note_busy(&mut self, peer: u32) {
        if !self.endpoints.of(peer).is_idle() && !self.busy.contains(&peer) {
            self.busy.push(peer);
        }
    }

    fn advance(&mut self, peer: u32) {
        let endpoint = self.endpoints.of(peer);
        endpoint.advance();
        if !endpoint.connection.pairs.given_up.is_empty() {
            self.report_failover(peer);
        }
    }

    #[cold]
    fn report_failover(&mut self, peer: u32) {
        for (ports, why) in mem::take(&mut self.endpoints.of(peer).connection.pairs.given_up) {
            let adapter =
                &self.pool.ports[ports.ours].as_ref().expect("it was in use").choice.adapter;
            let (rank, whom) = (self.bootstrap.rank(), self.bootstrap.describe(peer));
            tracing::warn!(
                "rank {rank} gives up its path to {whom} by {adapter}, and carries on over another: {why}"
            );
        }
        self.note_busy(peer);
    }

    /// Advances the endpoints that have had a completion, and lists them.
    fn take_news(&mut self) -> verbs::Result<()> {
        let mut news = Vec::new();
        self.pool
            .open_ports()
            .try_for_each(|(_, port)| port.queues.take_tags(|tag| news.push(tag)))?;
        for peer in news {
            // A peer whose handshake has not ended is listed when it is adopted.
            if let Some(Some(endpoint)) = self.endpoints.0.get_mut(peer as usize) {
                self.listed.extend((!mem::replace(&mut endpoint.is_listed, true)).then_some(peer));
                self.advance(peer);
            }
        }
        Ok(())
    }

    /// Now and then, moves every connection off the ports that have gone down.
    fn heed_events(&mut self) {
        if self.events_read.elapsed() < EVENT_INTERVAL {
            return;
        }
        self.events_read = Instant::now();
        let pool = Arc::clone(&self.pool);
        pool.open_ports()
            .for_each(|(_, port)| port.queues.device.read_events(|it| tracing::warn!("{it}")));
        let before = mem::replace(&mut self.outages, outages(&pool).collect());
        for ((port, open), _) in pool
            .open_ports()
            .zip(outages(&pool).zip(before))
            .filter(|(_, (now, before))| now != before)
        {
            if open.queues.device.is_active(open.choice.adapter.port) {
                continue;
            }
            for peer in self.peers.clone() {
                self.endpoints.of(peer).avoid(port);
                self.advance(peer);
            }
        }
    }

    fn send_copy(
        &mut self,
        peer: u32,
        label: &Label,
        payload: &[u8],
        in_place: InPlace,
    ) -> Outcome<Mark> {
        let mark = self.endpoints.of(peer).send(label, payload, in_place);
        self.note_busy(peer);
        mark.map_err(|_| verdict::no_memory(&self.bootstrap, payload.len()))
    }

    /// Makes sure that the oldest put from `peer` is in the GPU's memory, if it went there.
    fn flush(&mut self, peer: u32) {
        let connection = &mut self.endpoints.of(peer).connection;
        let needs_flush = |it: &Target| self.regions.landing(*it).is_some_and(|it| it.needs_flush);
        let Some(target) = connection.inbox.unseen_target().filter(needs_flush) else { return };
        let (Ok(memory), ports) =
            (&self.registered[target.region as usize], mem::take(&mut connection.unflushed))
        else {
            return;
        };
        for (_, loopback) in self.loopbacks.iter_mut().filter(|(port, _)| ports >> port & 1 != 0) {
            if loopback.flush(memory, 0).is_err() {
                // The port has failed since it wrote. No write is on the bus for this long.
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

impl Adapters for Rdma {
    fn adopt(&mut self, peer: u32, connection: Connection) {
        let Connection::Rdma(connection) = connection else {
            unreachable!("our handshake made it")
        };
        self.endpoints.0[peer as usize] = Some(Box::new(RdmaEndpoint::new(connection)));
        self.peers.push(peer);
        self.listed.push(peer);
        self.advance(peer);
    }

    fn gpu_distance(&self) -> Result<Distance, String> {
        match verbs::locked_memory_limit().filter(|&limit| limit < LEAST_LIMIT_FOR_GPUS) {
            Some(limit) => Err(format!(
                "the locked-memory limit is {limit} bytes; raise `ulimit -l` (Docker: --ulimit memlock=-1)"
            )),
            None => Ok(self.distance),
        }
    }

    fn copy_within(&mut self, from: Slice, to: Slice) -> Result<usize, String> {
        let [source, target] =
            [from, to].map(|it| self.registered[it.region.index as usize].clone());
        let (source, target) = (source?, target?);
        self.loopbacks.clear();
        for ((port, open), offset) in self.pool.open_ports().zip((to.offset..).step_by(from.bytes))
        {
            assert!(offset + from.bytes <= to.offset + to.bytes);
            let mut loopback = Loopback::new(&self.pool, port)?;
            let copied = loopback.copy((&source, from.offset), (&target, offset), from.bytes);
            copied.map_err(|why| format!("{}: {why}", open.choice.adapter))?;
            self.loopbacks.push((port, loopback));
        }
        Ok(self.loopbacks.len())
    }
}

impl Transport for Rdma {
    fn register(&mut self, memory: &Memory, region: &mut Region) -> Result<()> {
        let on_gpu = match memory {
            Memory::Host(_) => None,
            Memory::Device(it) => Some(it.dma_buf.as_ref().map(|file| file.as_fd().as_raw_fd())),
        };
        let (start, bytes) = (memory.start(), memory.len());
        let ours = verbs::Memory { start, bytes, on_gpu, _keeps: Arc::new(memory.clone()) };
        let registered = self.pool.register(&ours, true).map(Arc::new);
        region.rdma = registered.as_ref().ok().map(|it| it.keys());
        self.regions.push(memory);
        self.registered.push(registered.clone());
        match registered {
            Err(why) if on_gpu.is_some() => return Err(Error::Invalid(why)),
            Err(why) if !mem::replace(&mut self.has_warned, true) => {
                let rank = self.bootstrap.rank();
                tracing::warn!(
                    "rank {rank} copies data on its way over RDMA, which is slower: {why}"
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn has_room(&mut self, peer: u32, bytes: usize) -> Outcome<bool> {
        self.advance(peer);
        self.check(peer).map(|()| self.endpoints.of(peer).has_room(bytes))
    }

    /// Until the device has written the earlier parts, they may hold the room that the next needs.
    fn part_bytes(&mut self, peer: u32, left: usize) -> Outcome<Option<usize>> {
        Ok(self.is_complete(peer, EVERYTHING)?.then_some(left.min(NETWORK_PART_BYTES)))
    }

    /// A dispensable message needs no special care: the device gives up on a peer only long after
    /// the control plane has.
    unsafe fn send(&mut self, peer: u32, header: &Header, payload: Staged) -> Outcome<Mark> {
        // SAFETY: the caller's promise.
        let bytes = unsafe { &*payload.bytes };
        let may_stay = payload.terms == Terms::Stable && bytes.len() > WIDEN_ABOVE;
        let in_place = may_stay.then(|| self.allocations.find(bytes, &self.pool)).flatten();
        self.send_copy(peer, &Label { header: *header, target: None }, bytes, in_place)
    }

    unsafe fn put(
        &mut self,
        peer: u32,
        signal: &Header,
        from: Slice,
        to: Slice,
    ) -> Outcome<Option<Mark>> {
        let label = Label { header: *signal, target: Some(to.target()) };
        let has_room = self.has_room(peer, to.bytes)?;
        let (Ok(source), Some(keys)) =
            (&self.registered[from.region.index as usize], to.region.rdma)
        else {
            let source = self.regions.locate(from.target()).ok_or_else(|| {
                verdict::lost(
                    &self.bootstrap,
                    peer,
                    "it could not register the memory that a GPU's data is for",
                )
            })?;
            // SAFETY: the caller's promise, and the region stays mapped.
            return has_room
                .then(|| self.send_copy(peer, &label, unsafe { &*source }, None))
                .transpose();
        };
        let range = from.offset..from.offset + from.bytes;
        let write = Write { source: Arc::clone(source), range, target: (keys, to.offset) };
        let mark = self.endpoints.of(peer).put(&label, write);
        self.note_busy(peer);
        self.check(peer).map(|()| mark)
    }

    fn is_complete(&mut self, peer: u32, mark: Mark) -> Outcome<bool> {
        if !self.endpoints.of(peer).is_complete(mark) {
            self.advance(peer);
        }
        let endpoint = self.endpoints.of(peer);
        // A peer that has left acknowledges nothing more, whether or not it got the last bytes.
        let is_moot = !endpoint.has_backlog() && self.bootstrap.has_left(peer);
        if is_moot || endpoint.is_complete(mark) {
            Ok(true)
        } else {
            self.check(peer).map(|()| false)
        }
    }

    fn progress(&mut self) -> Outcome<Option<u32>> {
        self.heed_events();
        let mut incomplete = None;
        for index in (0..self.busy.len()).rev() {
            let peer = self.busy[index];
            self.advance(peer);
            if !self.is_complete(peer, EVERYTHING)? {
                incomplete = Some(peer);
            } else if self.endpoints.of(peer).is_idle() || self.bootstrap.has_left(peer) {
                self.busy.swap_remove(index);
            }
        }
        Ok(incomplete)
    }

    fn ready_peers(&mut self, peers: &mut Vec<u32>) -> Outcome<()> {
        self.take_news().map_err(|error| verdict::local(&self.bootstrap, error))?;
        for peer in self.listed.drain(..) {
            let endpoint = self.endpoints.of(peer);
            endpoint.is_listed = false;
            peers.extend(endpoint.has_arrivals().then_some(peer));
        }
        Ok(())
    }

    fn peek(&mut self, peer: u32) -> Outcome<Option<Message<'_>>> {
        self.advance(peer);
        if !self.loopbacks.is_empty() {
            self.flush(peer);
        }
        (self.endpoints.of(peer).assembled().message(&self.regions))
            .map_err(|_| verdict::garbled(&self.bootstrap, peer, Target::OUT_OF_BOUNDS))
    }

    fn release(&mut self, peer: u32) -> Outcome<()> {
        self.endpoints.of(peer).release();
        self.note_busy(peer);
        Ok(())
    }

    fn inflow(&self, peer: u32) -> Inflow<'_> {
        let drained = self.endpoints.0[peer as usize].as_ref().filter(|it| !it.has_arrivals());
        drained.and_then(|endpoint| endpoint.ended.as_deref()).map_or(Inflow::Idle, Inflow::Ended)
    }

    /// A queue that cannot be armed or polled fails its next user, and a sleep is short anyway.
    fn arm(&mut self) {
        self.heed_events();
        self.pool.open_ports().for_each(|(_, port)| drop(port.queues.arm()));
        let _ = self.take_news();
        // A path may have stalled with a credit on it, which nobody else waits for.
        self.busy.clone().into_iter().for_each(|peer| self.advance(peer));
    }

    fn interests(&self, interests: &mut Vec<Interest>) -> bool {
        interests.extend(
            self.pool.open_ports().map(|(_, it)| Interest::readable(it.queues.descriptor())),
        );
        true
    }

    fn copied_bytes(&self) -> u64 {
        self.endpoints.0.iter().flatten().map(|endpoint| endpoint.copied_bytes()).sum()
    }
}
