//! All of a port's links to the peers that have a matching RDMA device.
//!
//! A link whose handshake fails at either end goes on over TCP, on the same socket and with the
//! same waiting messages, so the port never learns of it. Where TCP is not allowed, that is an error.

use super::{
    channel::Pool,
    choice::{Choice, Reaches},
    handshake::Refusal,
    link::{Link, Remains},
    local::{self, Opened},
    verbs,
    wire::Ring,
};
use crate::{
    Mesh,
    port::{
        Header, Lane, Message,
        queued::{Broken, Interest, Queued},
        tcp,
    },
};

/// The most that one port pins in wide rings. Under a locked-memory limit it takes an eighth of
/// that, since other lanes, communicators and libraries share the limit.
const WIDE_BYTES: u64 = 66 << 20;

enum Carrier {
    Unused,
    Rdma(Box<Link>),
    Tcp,
}

pub(crate) struct Links {
    mesh: Mesh,
    lane: Lane,
    /// By rank, as is `reaches`, which is 0 for ranks that are not ours.
    carriers: Vec<Carrier>,
    reaches: Vec<Reaches>,
    /// The peers that have a link of ours, and those of them that may not be flushed.
    used: Vec<u32>,
    unflushed: Vec<u32>,
    choice: Choice,
    pool: Pool,
    fallback: Option<tcp::Links>,
}

impl Links {
    pub(super) fn new(mesh: &Mesh, lane: Lane, opened: Opened, reaches: Vec<Reaches>) -> Self {
        let share =
            verbs::locked_memory_limit().map_or(WIDE_BYTES, |limit| WIDE_BYTES.min(limit / 8));
        Self {
            mesh: mesh.clone(),
            lane,
            carriers: reaches.iter().map(|_| Carrier::Unused).collect(),
            reaches,
            used: Vec::new(),
            unflushed: Vec::new(),
            choice: opened.choice,
            pool: Pool { device: opened.device, wide_rings: share as usize / Ring::Wide.bytes() },
            fallback: None,
        }
    }

    fn link(&self, peer: u32) -> Option<&Link> {
        let Carrier::Rdma(link) = &self.carriers[peer as usize] else { return None };
        Some(link)
    }

    /// The TCP links, if they carry `peer`.
    fn tcp(&self, peer: u32) -> Option<&tcp::Links> {
        self.fallback.as_ref().filter(|_| matches!(self.carriers[peer as usize], Carrier::Tcp))
    }

    /// Acts on whichever carries `peer`; `None` if nothing does yet.
    fn on<'a, T>(
        &'a mut self,
        peer: u32,
        rdma: impl FnOnce(&'a mut Link, &mut Pool) -> Result<T, Broken>,
        tcp: impl FnOnce(&'a mut tcp::Links) -> Result<T, Broken>,
    ) -> Result<Option<T>, Broken> {
        match &mut self.carriers[peer as usize] {
            Carrier::Unused => None,
            Carrier::Rdma(link) => Some(rdma(link, &mut self.pool)),
            Carrier::Tcp => self.fallback.as_mut().map(tcp),
        }
        .transpose()
    }

    fn start(&mut self, peer: u32) {
        self.carriers[peer as usize] = Carrier::Rdma(Box::default());
        self.used.push(peer);
    }

    /// Takes the peer's connection if it has come, and moves its link along.
    fn advance(&mut self, peer: u32) -> Result<(), Broken> {
        let (lacks_socket, unused) = match &self.carriers[peer as usize] {
            Carrier::Unused => (true, true),
            Carrier::Rdma(link) => (link.lacks_socket(), false),
            Carrier::Tcp => return Ok(()),
        };
        let socket =
            lacks_socket.then(|| self.mesh.take_connection(peer, self.lane as u8)).flatten();
        if unused && socket.is_some() {
            self.start(peer);
        }
        let Carrier::Rdma(link) = &mut self.carriers[peer as usize] else { return Ok(()) };
        if let Some(socket) = socket {
            let gid = self.choice.towards(self.reaches[peer as usize]).expect("the ranks match");
            let (rank, lane, adapter) = (self.mesh.rank(), self.lane, &self.choice.adapter);
            tracing::debug!(rank, peer, ?lane, "connecting by RDMA from {adapter}, {gid}");
            link.greet(socket, local::route(adapter, gid));
        }
        link.advance(&mut self.pool).map_or(Ok(()), |remains| self.fall_back(peer, remains))
    }

    /// Also answers peers that nobody is waiting for, whose sends cannot finish until we do.
    fn advance_all(&mut self) -> Result<(), Broken> {
        for peer in 0..self.mesh.size() {
            if self.reaches[peer as usize] != 0 {
                self.advance(peer)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn fall_back(&mut self, peer: u32, remains: Remains) -> Result<(), Broken> {
        let (rank, other) = (self.mesh.rank(), self.mesh.describe(peer));
        let allowed = super::allows_tcp(&self.mesh, peer);
        let (culprit, reason) = match remains.refusal {
            Refusal::Ours(reason) if !allowed => {
                let advice = "ALLFOLD_TRANSPORT does not allow tcp instead";
                return Err(Broken::Local(format!("no RDMA link to {other}: {reason}; {advice}")));
            }
            Refusal::Theirs(reason) if !allowed => return Err(Broken::Link { peer, reason }),
            Refusal::Ours(reason) => (rank, reason),
            Refusal::Theirs(reason) => (peer, reason),
        };
        let news =
            format!("rank {rank} uses TCP, not RDMA, to {other}: at rank {culprit}, {reason}");
        // Whatever the cause, it is likely to strike every later link too.
        match self.fallback {
            None => tracing::warn!("{news}"),
            Some(_) => tracing::info!("{news}"),
        }
        self.carriers[peer as usize] = Carrier::Tcp;
        self.used.retain(|&used| used != peer);
        let tcp =
            self.fallback.get_or_insert_with(|| tcp::Links::new(&self.mesh, self.lane, Vec::new()));
        tcp.adopt(peer, remains.socket);
        remains
            .backlog
            .iter()
            .try_for_each(|parcel| tcp.send(peer, &parcel.header, &parcel.payload))
    }

    /// A peer that has left acknowledges nothing more, whether or not it got the last bytes.
    fn is_link_flushed(&self, peer: u32) -> bool {
        let flushed =
            |link: &Link| !link.has_backlog() && (link.is_settled() || self.mesh.has_left(peer));
        self.link(peer).is_none_or(flushed)
    }

    fn note_unflushed(&mut self, peer: u32) {
        if !self.is_link_flushed(peer) && !self.unflushed.contains(&peer) {
            self.unflushed.push(peer);
        }
    }
}

fn alive(link: &Link, peer: u32) -> Result<(), Broken> {
    link.ended().map_or(Ok(()), |reason| Err(Broken::Link { peer, reason: reason.to_owned() }))
}

impl Queued for Links {
    fn has_room(&mut self, peer: u32, bytes: usize) -> Result<bool, Broken> {
        self.advance(peer)?;
        if matches!(self.carriers[peer as usize], Carrier::Unused) {
            self.start(peer);
            self.mesh.dial(peer, self.lane as u8);
        }
        let room = |link: &mut Link, _: &mut Pool| alive(link, peer).map(|()| link.has_room(bytes));
        Ok(self.on(peer, room, |tcp| tcp.has_room(peer, bytes))? == Some(true))
    }

    fn send(&mut self, peer: u32, header: &Header, payload: &[u8]) -> Result<(), Broken> {
        let send = |link: &mut Link, pool: &mut Pool| {
            let no_memory = || Broken::Local(format!("no memory to hold {} bytes", payload.len()));
            link.send(header, payload, pool).then_some(()).ok_or_else(no_memory)
        };
        self.on(peer, send, |tcp| tcp.send(peer, header, payload))?;
        self.note_unflushed(peer);
        Ok(())
    }

    fn peek(&mut self, peer: u32) -> Result<Option<Message<'_>>, Broken> {
        self.advance(peer)?;
        Ok(self.on(peer, |link, _| Ok(link.peek()), |tcp| tcp.peek(peer))?.flatten())
    }

    fn release(&mut self, peer: u32) -> Result<(), Broken> {
        let release = |link: &mut Link, _: &mut Pool| {
            link.release();
            Ok(())
        };
        self.on(peer, release, |tcp| tcp.release(peer))?;
        self.note_unflushed(peer);
        Ok(())
    }

    fn flush(&mut self) -> Result<bool, Broken> {
        for index in (0..self.unflushed.len()).rev() {
            let peer = self.unflushed[index];
            self.advance(peer)?;
            match self.link(peer) {
                Some(link) if !self.is_link_flushed(peer) => alive(link, peer)?,
                _ => _ = self.unflushed.swap_remove(index),
            }
        }
        let by_tcp = self.fallback.as_mut().map_or(Ok(true), Queued::flush)?;
        Ok(by_tcp && self.unflushed.is_empty())
    }

    fn is_flushed(&self, peer: u32) -> bool {
        self.tcp(peer).map_or_else(|| !self.unflushed.contains(&peer), |tcp| tcp.is_flushed(peer))
    }

    fn ready_peers(&mut self, peers: &mut Vec<u32>) -> Result<(), Broken> {
        self.advance_all()?;
        let is_ready = |link: &Link| link.has_arrivals() || link.ended().is_some();
        peers.extend(self.used.iter().filter(|&&peer| self.link(peer).is_some_and(is_ready)));
        self.fallback.as_mut().map_or(Ok(()), |tcp| tcp.ready_peers(peers))
    }

    fn arm(&mut self) -> Result<(), Broken> {
        self.pool.device.clear_events();
        for &peer in &self.used {
            if let Carrier::Rdma(link) = &mut self.carriers[peer as usize] {
                link.arm(&mut self.pool);
            }
        }
        // Any completion from here on raises an event, so what this leaves undone will wake us.
        self.advance_all()?;
        self.fallback.as_mut().map_or(Ok(()), Queued::arm)
    }

    fn interests(&self, interests: &mut Vec<Interest>) {
        let descriptor = self.pool.device.descriptor();
        interests.push(Interest { descriptor, readable: true, writable: false });
        interests.extend(self.used.iter().filter_map(|&peer| self.link(peer)?.interest()));
        self.fallback.iter().for_each(|tcp| tcp.interests(interests));
    }

    fn ended(&self, peer: u32) -> Option<&str> {
        let drained = || self.link(peer).filter(|link| !link.has_arrivals())?.ended();
        self.tcp(peer).map_or_else(drained, |tcp| tcp.ended(peer))
    }

    fn is_draining(&self, peer: u32) -> bool {
        let greeting = || self.link(peer).is_some_and(Link::is_greeting);
        self.tcp(peer).map_or_else(greeting, |tcp| tcp.is_draining(peer))
    }
}
