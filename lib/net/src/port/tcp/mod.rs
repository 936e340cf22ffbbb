//! Links over TCP: one connection per peer, in both directions, made on first use.

mod frame;
mod link;
mod queue;
mod readiness;

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use frame::Decoder;
use link::Link;
use readiness::Readiness;

use super::{
    Envelope, Header, Lane, Message,
    queued::{Broken, Interest, Queued},
};
use crate::{Descriptor, Error, Mesh};

pub(crate) struct Links {
    mesh: Mesh,
    lane: Lane,
    peers: Vec<u32>,
    /// By rank, made when the peer is first named.
    links: Vec<Option<Box<Link>>>,
    /// The peers whose links have a backlog.
    unflushed: Vec<u32>,
    /// Made when someone first asks which peers are ready.
    readiness: Option<Readiness>,
}

fn broken(peer: u32, error: io::Error) -> Broken {
    match error.kind() {
        io::ErrorKind::OutOfMemory => {
            Broken::Local(Error::system("buffer a message", rustix::io::Errno::NOMEM).to_string())
        }
        _ => Broken::Link { peer, reason: error.to_string() },
    }
}

impl Links {
    pub(crate) fn new(mesh: &Mesh, lane: Lane, peers: Vec<u32>) -> Self {
        let links = (0..mesh.size()).map(|_| None).collect();
        Self { mesh: mesh.clone(), lane, peers, links, unflushed: Vec::new(), readiness: None }
    }

    /// Takes over a peer, and its connection, from another transport.
    pub(crate) fn adopt(&mut self, peer: u32, socket: Descriptor) {
        self.links[peer as usize].get_or_insert_default().socket = Some(socket);
        self.peers.push(peer);
        // The set is made anew on demand, and then counts every peer as ready.
        self.readiness = None;
    }

    fn link(&mut self, peer: u32) -> &mut Link {
        let link = self.links[peer as usize].get_or_insert_default();
        if link.socket.is_none() {
            link.socket = self.mesh.take_connection(peer, self.lane as u8);
        }
        link
    }

    fn existing(&self, peer: u32) -> Option<&Link> {
        self.links[peer as usize].as_deref()
    }

    /// Lets `attempt` read, and returns whether it got what it wanted.
    fn read(
        &mut self,
        peer: u32,
        attempt: impl FnOnce(&mut Decoder, &mut &Descriptor) -> io::Result<bool>,
    ) -> Result<bool, Broken> {
        let link = self.link(peer);
        let result = match &link.socket {
            Some(socket) if link.ended.is_none() => attempt(&mut link.decoder, &mut { socket }),
            _ => Ok(false),
        };
        let got = match result {
            Ok(got) => got,
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                return Err(broken(peer, error));
            }
            Err(error) => {
                link.ended = Some(error.to_string());
                false
            }
        };
        link.wanted = !got;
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
        let polled = readiness.poll(peers, |peer| {
            self.link(peer).socket.as_ref().map(|socket| socket.as_fd().as_raw_fd())
        });
        self.readiness = Some(readiness);
        polled
    }
}

impl Queued for Links {
    fn has_room(&mut self, peer: u32, _bytes: usize) -> Result<bool, Broken> {
        let link = self.link(peer);
        if !link.is_flushed() {
            link.flush().map_err(|error| broken(peer, error))?;
        }
        let room = link.has_room();
        if link.socket.is_none() && !std::mem::replace(&mut link.dialled, true) {
            self.mesh.dial(peer, self.lane as u8);
        }
        Ok(room)
    }

    fn send(&mut self, peer: u32, header: &Header, payload: &[u8]) -> Result<(), Broken> {
        let link = self.link(peer);
        link.send(header, payload).map_err(|error| broken(peer, error))?;
        if !link.is_flushed() && !self.unflushed.contains(&peer) {
            self.unflushed.push(peer);
        }
        Ok(())
    }

    fn peek(&mut self, peer: u32) -> Result<Option<Message<'_>>, Broken> {
        let gathered = self.read(peer, |decoder, socket| decoder.gather(socket))?;
        Ok(self.existing(peer).filter(|_| gathered).and_then(|link| link.decoder.message()))
    }

    fn release(&mut self, peer: u32) -> Result<(), Broken> {
        self.link(peer).decoder.release();
        Ok(())
    }

    fn flush(&mut self) -> Result<bool, Broken> {
        for index in (0..self.unflushed.len()).rev() {
            let peer = self.unflushed[index];
            let link = self.link(peer);
            link.flush().map_err(|error| broken(peer, error))?;
            if link.is_flushed() {
                self.unflushed.swap_remove(index);
            }
        }
        Ok(self.unflushed.is_empty())
    }

    fn is_flushed(&self, peer: u32) -> bool {
        self.existing(peer).is_none_or(Link::is_flushed)
    }

    fn ready_peers(&mut self, peers: &mut Vec<u32>) -> Result<(), Broken> {
        let refused = |error| Broken::Local(Error::system("watch the sockets", error).to_string());
        self.poll_readiness(peers).map_err(refused)
    }

    fn arm(&mut self) -> Result<(), Broken> {
        self.links.iter_mut().flatten().for_each(|link| link.drained = false);
        Ok(())
    }

    fn interests(&self, interests: &mut Vec<Interest>) -> bool {
        let raw = |descriptor: &Descriptor| descriptor.as_fd().as_raw_fd();
        for link in self.links.iter().flatten() {
            let (readable, writable) = (link.wanted && link.ended.is_none(), !link.is_flushed());
            if let Some(socket) = link.socket.as_ref().filter(|_| readable || writable) {
                interests.push(Interest { descriptor: raw(socket), readable, writable });
            }
        }
        if let Some(readiness) = &self.readiness {
            interests.push(Interest {
                descriptor: raw(readiness.descriptor()),
                readable: true,
                writable: false,
            });
        }
        !self.links.iter().flatten().any(|link| link.drained)
    }

    fn ended(&self, peer: u32) -> Option<&str> {
        self.existing(peer)?.ended.as_deref()
    }

    fn is_draining(&self, peer: u32) -> bool {
        self.existing(peer).is_some_and(|link| link.socket.is_some() && link.ended.is_none())
    }

    fn envelope(&mut self, peer: u32) -> Result<Option<Envelope>, Broken> {
        let mut envelope = None;
        self.read(peer, |decoder, socket| {
            envelope = decoder.envelope(socket)?;
            Ok(envelope.is_some())
        })?;
        Ok(envelope)
    }

    unsafe fn receive(&mut self, peer: u32, destination: *mut u8) -> Result<bool, Broken> {
        // SAFETY: the caller's promise.
        self.read(peer, |decoder, socket| unsafe { decoder.deliver(socket, destination) })
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        // A forked child's numbers for these sockets are closed, and may be something else's.
        if self.mesh.check_process().is_ok() {
            self.links.iter().flatten().for_each(|link| link.wind_down());
        }
    }
}
