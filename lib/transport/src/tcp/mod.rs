//! The transport over TCP, whose connections are made on first use.
//!
//! When a process ends, a socket with unread input is reset, and drops what it has yet to deliver.
//! So each direction has a connection of its own, except in [`TrafficClass::Collective`]. There a
//! rank that has finished a call has read all that its peer sends in that call, and the peer starts
//! no later call until it has all that the rank sent.
//!
//! A put is a frame that names its target. The kernel copies its payload from the sender's region,
//! and into the receiver's region when the receiver reads the socket.

mod encryption;
mod frame;
mod incoming;
mod outgoing;
mod queue;
mod readiness;
#[cfg(test)]
mod tests;

use std::{
    io::{self, ErrorKind},
    os::fd::{AsFd, AsRawFd, RawFd},
    ptr,
    sync::Arc,
};

use allfold_bootstrap::{Bootstrap, Error, Failure, Result, TrafficClass, cipher::Cipher};
use allfold_os::Descriptor;
use encryption::{Decrypting, Encrypting};
use frame::Decoder;
use incoming::{Incoming, Source};
use outgoing::Outgoing;
use readiness::Readiness;

use crate::{
    Header, Message, Outcome, Region, Slice,
    region::{Memory, Regions, Target},
    transport::{
        Arrival, EVERYTHING, Inflow, Interest, Mark, NETWORK_PART_BYTES, Staged, Terms, Transport,
    },
    verdict,
};

struct TcpEndpoint {
    incoming: Incoming,
    outgoing: Outgoing,
}

impl TcpEndpoint {
    fn of<'a>(place: &'a mut Option<Box<Self>>, bootstrap: &Bootstrap) -> &'a mut Self {
        place.get_or_insert_with(|| {
            let mut outgoing = Outgoing::default();
            outgoing.encrypting = bootstrap.config().encryption.map(|_| Encrypting::default());
            Box::new(Self { incoming: Incoming::default(), outgoing })
        })
    }
}

pub(crate) struct Tcp {
    bootstrap: Bootstrap,
    class: TrafficClass,
    peers: Vec<u32>,
    /// By rank. Each is made when its peer is first named.
    endpoints: Vec<Option<Box<TcpEndpoint>>>,
    /// The peers whose outgoing halves are not idle.
    busy: Vec<u32>,
    /// Made when someone first asks which peers are ready.
    readiness: Option<Readiness>,
    regions: Regions,
}

fn raw(descriptor: &Descriptor) -> RawFd {
    descriptor.as_fd().as_raw_fd()
}

impl Tcp {
    pub(crate) fn new(bootstrap: &Bootstrap, class: TrafficClass, peers: Vec<u32>) -> Self {
        Self {
            bootstrap: bootstrap.clone(),
            class,
            peers,
            endpoints: (0..bootstrap.size()).map(|_| None).collect(),
            busy: Vec::new(),
            readiness: None,
            regions: Regions::default(),
        }
    }

    /// Takes over a peer from another transport, with the first connection of the traffic class.
    pub(crate) fn adopt(&mut self, peer: u32, socket: Descriptor) {
        assert!(
            self.bootstrap.config().encryption.is_none(),
            "a job that encrypts uses no adapters"
        );
        self.install(peer, self.class as u8, socket, None);
        self.peers.push(peer);
        // The set is made anew on demand, and then counts every peer as ready.
        self.readiness = None;
    }

    #[cold]
    fn failure(&self, peer: u32, error: io::Error) -> Box<Failure> {
        match error.kind() {
            ErrorKind::InvalidData => verdict::garbled(&self.bootstrap, peer, &error.to_string()),
            ErrorKind::OutOfMemory => {
                let error = Error::system("buffer a message", rustix::io::Errno::NOMEM);
                verdict::local(&self.bootstrap, error)
            }
            _ => verdict::lost(&self.bootstrap, peer, &error.to_string()),
        }
    }

    /// The numbers of the connections that lead from and to `peer`.
    fn numbers(&self, peer: u32) -> [u8; 2] {
        let (upwards, downwards) =
            (self.class as u8, self.class as u8 + TrafficClass::ALL.len() as u8);
        match self.class {
            TrafficClass::Collective => [upwards; 2],
            _ if peer < self.bootstrap.rank() => [upwards, downwards],
            _ => [downwards, upwards],
        }
    }

    #[cold]
    fn install(&mut self, peer: u32, number: u8, socket: Descriptor, cipher: Option<Cipher>) {
        let (numbers, socket) =
            (self.numbers(peer), self.bootstrap.watch_connection(peer, self.class, socket));
        let TcpEndpoint { incoming, outgoing } =
            TcpEndpoint::of(&mut self.endpoints[peer as usize], &self.bootstrap);
        let (sealer, opener) = cipher.map(|it| (it.sealer, it.opener)).unzip();
        if numbers[0] == number {
            (incoming.socket, incoming.decrypting) =
                (Some(Arc::clone(&socket)), opener.map(Decrypting::new));
        }
        if numbers[1] == number {
            (outgoing.socket, outgoing.encrypting) = (Some(socket), sealer.map(Encrypting::new));
        }
    }

    /// Takes the connections to `peer` that the control thread has made since the last look.
    fn collect(&mut self, peer: u32) {
        for number in self.numbers(peer) {
            if let Some((socket, cipher)) = self.bootstrap.take_connection(peer, number) {
                self.install(
                    peer,
                    number,
                    socket,
                    self.bootstrap.config().encryption.and(Some(cipher)),
                );
            }
        }
    }

    fn endpoint(&mut self, peer: u32) -> &mut TcpEndpoint {
        self.collect(peer);
        TcpEndpoint::of(&mut self.endpoints[peer as usize], &self.bootstrap)
    }

    fn existing(&self, peer: u32) -> Option<&TcpEndpoint> {
        self.endpoints[peer as usize].as_deref()
    }

    #[inline(always)]
    fn write<T>(
        &mut self,
        peer: u32,
        act: impl FnOnce(&mut Outgoing) -> io::Result<T>,
    ) -> Outcome<T> {
        act(&mut self.endpoint(peer).outgoing).map_err(|error| self.failure(peer, error))
    }

    /// # Safety
    /// As for [`Outgoing::send`].
    unsafe fn post(
        &mut self,
        peer: u32,
        header: &Header,
        target: Option<Target>,
        payload: *const [u8],
        terms: Terms,
    ) -> Outcome<Mark> {
        let (mark, is_idle, dials) = self.write(peer, |outgoing| {
            // SAFETY: the caller's promise.
            let mark = unsafe { outgoing.send(header, target, payload, terms) }?;
            let dials =
                outgoing.socket.is_none() && !std::mem::replace(&mut outgoing.dialled, true);
            Ok((mark, outgoing.is_idle(), dials))
        })?;
        if dials {
            self.bootstrap.dial(peer, self.numbers(peer)[1]);
        }
        if !is_idle && !self.busy.contains(&peer) {
            self.busy.push(peer);
        }
        Ok(mark)
    }

    /// Lets `attempt` read, and returns whether it got what it wanted.
    fn read(
        &mut self,
        peer: u32,
        attempt: impl FnOnce(&mut Decoder, &mut Source, &Regions) -> io::Result<bool>,
    ) -> Outcome<bool> {
        let has_left = self.bootstrap.has_left(peer);
        self.collect(peer);
        let incoming =
            &mut TcpEndpoint::of(&mut self.endpoints[peer as usize], &self.bootstrap).incoming;
        let result = match incoming.socket.as_deref() {
            Some(socket) if incoming.ended.is_none() => {
                let decrypting = incoming.decrypting.as_mut();
                attempt(&mut incoming.decoder, &mut Source { socket, decrypting }, &self.regions)
            }
            _ => Ok(false),
        };
        let got = match result {
            Ok(got) => got,
            Err(error)
                if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::InvalidData) =>
            {
                return Err(self.failure(peer, error));
            }
            Err(error) => {
                incoming.ended = Some(error.to_string());
                false
            }
        };
        incoming.wanted = !got;
        if !got && has_left {
            incoming.miss();
        }
        if let (false, Some(readiness)) = (got, &mut self.readiness) {
            readiness.drained(peer);
        }
        Ok(got)
    }

    fn poll_readiness(&mut self, peers: &mut Vec<u32>) -> io::Result<()> {
        let mut readiness = match self.readiness.take() {
            Some(readiness) => readiness,
            None => Readiness::new(self.peers.clone())?,
        };
        let polled =
            readiness.poll(peers, |peer| self.endpoint(peer).incoming.socket.as_deref().map(raw));
        self.readiness = Some(readiness);
        polled
    }
}

impl Transport for Tcp {
    fn register(&mut self, memory: &Memory, _: &mut Region) -> Result<()> {
        self.regions.push(memory);
        Ok(())
    }

    fn has_room(&mut self, peer: u32, _bytes: usize) -> Outcome<bool> {
        self.write(peer, |outgoing| outgoing.drain().map(|()| outgoing.has_room()))
    }

    /// A part that joined a backlog would leave the cache between its checksum and its copy.
    fn part_bytes(&mut self, peer: u32, left: usize) -> Outcome<Option<usize>> {
        let waits =
            self.write(peer, |outgoing| outgoing.drain().map(|()| outgoing.has_backlog()))?;
        Ok((!waits).then_some(left.min(NETWORK_PART_BYTES)))
    }

    unsafe fn send(&mut self, peer: u32, header: &Header, payload: Staged) -> Outcome<Mark> {
        // SAFETY: the caller's promise.
        unsafe { self.post(peer, header, None, payload.bytes, payload.terms) }
    }

    unsafe fn put(
        &mut self,
        peer: u32,
        signal: &Header,
        from: Slice,
        to: Slice,
    ) -> Outcome<Option<Mark>> {
        if !self.has_room(peer, from.bytes)? {
            return Ok(None);
        }
        let source = self.regions.source(from);
        // SAFETY: the caller's promise, and the region stays mapped.
        unsafe { self.post(peer, signal, Some(to.target()), source, Terms::Stable) }.map(Some)
    }

    fn is_complete(&mut self, peer: u32, mark: Mark) -> Outcome<bool> {
        let (is_complete, is_idle) = self.write(peer, |outgoing| {
            outgoing.advance(mark).map(|()| (outgoing.is_complete(mark), outgoing.is_idle()))
        })?;
        if is_idle {
            self.busy.retain(|&other| other != peer);
        }
        Ok(is_complete)
    }

    fn progress(&mut self) -> Outcome<Option<u32>> {
        let mut incomplete = None;
        // A peer that turns out to be idle leaves the list, which moves only those behind it.
        for index in (0..self.busy.len()).rev() {
            let peer = self.busy[index];
            if !self.is_complete(peer, EVERYTHING)? {
                incomplete = Some(peer);
            }
        }
        Ok(incomplete)
    }

    fn ready_peers(&mut self, peers: &mut Vec<u32>) -> Outcome<()> {
        if self.peers.is_empty() {
            return Ok(());
        }
        (self.poll_readiness(peers))
            .map_err(|it| verdict::local(&self.bootstrap, Error::system("watch the sockets", it)))
    }

    fn peek(&mut self, peer: u32) -> Outcome<Option<Message<'_>>> {
        let gathered =
            self.read(peer, |decoder, socket, regions| decoder.gather(socket, regions))?;
        let endpoint = self.existing(peer).filter(|_| gathered);
        Ok(endpoint.and_then(|endpoint| endpoint.incoming.decoder.message(&self.regions)))
    }

    fn release(&mut self, peer: u32) -> Outcome<()> {
        if let Some(endpoint) = &mut self.endpoints[peer as usize] {
            endpoint.incoming.decoder.release();
            endpoint.incoming.missed_since = None;
            if self.class != TrafficClass::Collective {
                endpoint.incoming.delay_acknowledgements();
            }
        }
        Ok(())
    }

    fn probe(&mut self, peer: u32) -> Outcome<Option<Arrival>> {
        let mut next = None;
        self.read(peer, |decoder, socket, _| {
            next = decoder.envelope(socket)?;
            Ok(next.is_some())
        })?;
        match next {
            Some((_, true)) => Ok(self.peek(peer)?.map(Arrival::from)),
            _ => Ok(next.map(|(envelope, _)| Arrival { envelope, start: ptr::null() })),
        }
    }

    unsafe fn receive(
        &mut self,
        peer: u32,
        Arrival { envelope, start }: Arrival,
        destination: *mut u8,
        _streaming: bool,
    ) -> Outcome<bool> {
        // SAFETY: the caller's promise. A payload that has a start is all there.
        unsafe {
            if !start.is_null() {
                destination.copy_from(start, envelope.bytes);
            } else if !self.read(peer, |decoder, socket, _| decoder.deliver(socket, destination))? {
                return Ok(false);
            }
        }
        self.release(peer).map(|()| true)
    }

    fn inflow(&self, peer: u32) -> Inflow<'_> {
        match self.existing(peer).map(|endpoint| &endpoint.incoming) {
            Some(Incoming { ended: Some(reason), .. }) => Inflow::Ended(reason),
            Some(Incoming { socket: Some(_), .. }) => Inflow::Draining,
            _ => Inflow::Idle,
        }
    }

    fn arm(&mut self) {
        self.endpoints.iter_mut().flatten().for_each(|endpoint| endpoint.outgoing.drained = false);
    }

    fn interests(&self, interests: &mut Vec<Interest>) -> bool {
        let mut may_sleep = true;
        for TcpEndpoint { incoming, outgoing } in self.endpoints.iter().flatten().map(Box::as_ref) {
            let wanted = incoming.wanted && incoming.ended.is_none();
            let awaited = incoming.socket.as_deref().filter(|_| wanted);
            interests.extend(awaited.map(raw).map(Interest::readable));
            let writable = |socket| Interest { descriptor: raw(socket), writable: true };
            interests.extend(outgoing.awaited().map(writable));
            may_sleep &= !outgoing.drained;
        }
        interests.extend(self.readiness.iter().map(|it| Interest::readable(raw(it.descriptor()))));
        may_sleep
    }

    fn copied_bytes(&self) -> u64 {
        let endpoints = self.endpoints.iter().flatten();
        endpoints.map(|it| it.incoming.decoder.copied_bytes + it.outgoing.copied_bytes).sum()
    }
}
