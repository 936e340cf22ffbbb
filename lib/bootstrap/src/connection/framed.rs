//! Frames over an authenticated connection.
//!
//! Each frame has a header of one 32-bit word: its length, whose top bit says whether a descriptor
//! came with it. Both travel in [records](crate::cipher). Sending never fails: only reading can end
//! a connection, so a goodbye that has arrived is always seen before the close that follows it.

use std::{
    collections::VecDeque,
    fmt, io,
    sync::Arc,
    time::{Duration, Instant},
};

use allfold_os::Descriptor;
use rustix::io::Errno;

use super::{Poller, Token, socket};
use crate::{
    Cause, Error,
    cipher::{self, Cipher},
    error::is_exhaustion,
    frame::Frame,
    wire,
};

const WITH_DESCRIPTOR: u32 = 1 << 31;
/// How often to look at a TCP socket that has unacknowledged data.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How long to wait before passing a descriptor again. No event says when a user's count of
/// descriptors in flight is back under its limit.
const IN_FLIGHT_PAUSE: Duration = Duration::from_millis(5);

/// An encoded frame, which may be queued on many connections.
#[derive(Clone)]
pub(crate) struct Parcel {
    bytes: Arc<Vec<u8>>,
    descriptor: Option<Arc<Descriptor>>,
}

impl Parcel {
    pub(crate) fn new(frame: &Frame) -> Self {
        Self::with(frame, None)
    }

    pub(crate) fn with(frame: &Frame, descriptor: Option<Descriptor>) -> Self {
        let body = wire::encode(frame);
        let flag = if descriptor.is_some() { WITH_DESCRIPTOR } else { 0 };
        let bytes = [&(body.len() as u32 | flag).to_le_bytes()[..], &body].concat();
        Self { bytes: Arc::new(bytes), descriptor: descriptor.map(Arc::new) }
    }
}

/// A frame, and the descriptor that came with it.
type Received = (Frame, Option<Descriptor>);

/// Why a connection has ended.
#[derive(Debug)]
pub(crate) enum End {
    Closed,
    Silent,
    Garbled,
    /// A frame was altered on its way.
    Corrupt,
    /// This process is out of descriptors or memory.
    Exhausted(Error),
}

impl End {
    pub(crate) fn cause(&self) -> Cause {
        match self {
            Self::Closed => Cause::Died,
            Self::Silent | Self::Corrupt => Cause::Silent,
            Self::Garbled => Cause::Disagreement,
            Self::Exhausted(_) => Cause::Local,
        }
    }
}

/// The text follows the peer's name in an error message.
impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed => f.write_str("died: its connection closed without a goodbye"),
            Self::Silent => f.write_str("is silent: its host has stopped answering"),
            Self::Garbled => f.write_str("sent a message that makes no sense"),
            Self::Corrupt => write!(f, "could not be heard: {}", cipher::FORGED),
            Self::Exhausted(error) => write!(f, "could not be heard: {error}"),
        }
    }
}

pub(crate) struct Connection {
    socket: Descriptor,
    local: bool,
    longest: usize,
    cipher: Cipher,
    /// What has come of the next record, and of the next frame.
    incoming: Vec<u8>,
    opened: Vec<u8>,
    descriptors: VecDeque<Descriptor>,
    outgoing: VecDeque<Parcel>,
    /// The records of the first outgoing parcel, once made, and how much of them has been sent.
    sealed: Vec<u8>,
    sent: usize,
    /// A failed send clears the socket's error, so the error is kept here for the reader.
    send_error: Option<Errno>,
    check_at: Option<Instant>,
}

impl Connection {
    /// A connection that accepts frames of up to `longest` bytes.
    pub(crate) fn new(
        (socket, cipher): (Descriptor, Cipher),
        local: bool,
        longest: usize,
        poller: &Poller,
        token: Token,
    ) -> crate::Result<Self> {
        poller.watch(&socket, token).map_err(|error| Error::system("watch a socket", error))?;
        Ok(Self {
            socket,
            local,
            longest,
            cipher,
            incoming: Vec::new(),
            opened: Vec::new(),
            sealed: Vec::new(),
            descriptors: VecDeque::new(),
            outgoing: VecDeque::new(),
            sent: 0,
            send_error: None,
            check_at: (!local).then(|| Instant::now() + CHECK_INTERVAL),
        })
    }

    pub(crate) fn is_local(&self) -> bool {
        self.local
    }

    /// Whether closing now would lose nothing that was sent.
    pub(crate) fn is_drained(&self) -> bool {
        self.send_error.is_some()
            || (self.outgoing.is_empty() && (self.local || socket::is_acknowledged(&self.socket)))
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.check_at
    }

    pub(crate) fn send(&mut self, parcel: Parcel) {
        self.outgoing.push_back(parcel);
        self.flush();
    }

    fn flush(&mut self) {
        while let (Some(parcel), None) = (self.outgoing.front(), self.send_error) {
            if !self.local {
                self.check_at.get_or_insert_with(|| Instant::now() + CHECK_INTERVAL);
            }
            if self.sealed.is_empty() {
                self.sealed = vec![0; cipher::sealed_bytes(parcel.bytes.len())];
                self.cipher.sealer.seal(&parcel.bytes, &mut self.sealed);
            }
            let descriptor = parcel.descriptor.as_deref().filter(|_| self.sent == 0);
            match socket::send(&self.socket, &self.sealed[self.sent..], descriptor) {
                Ok(count) if self.sent + count < self.sealed.len() => self.sent += count,
                Ok(_) => {
                    self.outgoing.pop_front();
                    (self.sealed, self.sent) = (Vec::new(), 0);
                }
                Err(Errno::AGAIN) => return,
                Err(Errno::TOOMANYREFS | Errno::NOBUFS | Errno::NOMEM) => {
                    self.check_at = Some(Instant::now() + IN_FLIGHT_PAUSE);
                    return;
                }
                Err(error) => self.send_error = Some(error),
            }
        }
        self.outgoing.clear();
    }

    /// Sends and receives all that it can without blocking. Returns the frames that have come, and
    /// how the connection ended, if it has.
    pub(crate) fn advance(&mut self) -> (Vec<Received>, Option<End>) {
        let mut frames = Vec::new();
        let now = Instant::now();
        if self.check_at.take_if(|at| *at <= now).is_some() && !self.local {
            if socket::has_fallen_silent(&self.socket) {
                return (frames, Some(End::Silent));
            }
            self.check_at = (!self.is_drained()).then_some(now + CHECK_INTERVAL);
        }
        self.flush();
        let end = self.receive(&mut frames).err();
        (frames, end)
    }

    fn receive(&mut self, frames: &mut Vec<Received>) -> Result<(), End> {
        let mut buffer = [0; 8 << 10];
        loop {
            let error = match socket::receive(&self.socket, &mut buffer) {
                Ok((0, _)) => self.send_error,
                Ok((count, descriptor)) => {
                    self.descriptors.extend(descriptor);
                    self.incoming.extend_from_slice(&buffer[..count]);
                    self.parse(frames)?;
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if is_exhaustion(&error) => {
                    return Err(End::Exhausted(Error::system("receive from a peer", error)));
                }
                Err(error) => Errno::from_io_error(&error),
            };
            return Err(match error {
                _ if !self.local && socket::was_cut_off(&self.socket, error.is_some()) => {
                    End::Silent
                }
                None | Some(Errno::CONNRESET | Errno::PIPE) => End::Closed,
                Some(_) => End::Silent,
            });
        }
    }

    fn parse(&mut self, frames: &mut Vec<Received>) -> Result<(), End> {
        let mut used = 0;
        while let Some(taken) = self
            .cipher
            .opener
            .open(&self.incoming[used..], &mut self.opened)
            .map_err(|_| End::Corrupt)?
        {
            used += taken;
            // A frame starts with a record, and ends with one.
            let (&header, body) = self.opened.split_first_chunk().ok_or(End::Garbled)?;
            let length = u32::from_le_bytes(header);
            let len = (length & !WITH_DESCRIPTOR) as usize;
            if len > self.longest || body.len() > len {
                return Err(End::Garbled);
            }
            if body.len() == len {
                let descriptor = match length & WITH_DESCRIPTOR {
                    0 => None,
                    _ => Some(self.descriptors.pop_front().ok_or(End::Garbled)?),
                };
                frames.push((Frame::decode(body).ok_or(End::Garbled)?, descriptor));
                self.opened = Vec::new();
            }
        }
        match used == self.incoming.len() {
            true => self.incoming = Vec::new(),
            false => _ = self.incoming.drain(..used),
        }
        // At most the unfinished frame has a descriptor waiting.
        (self.descriptors.len() <= 1).then_some(()).ok_or(End::Garbled)
    }
}
