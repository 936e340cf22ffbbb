//! The half of an endpoint that sends.
//!
//! A message is complete once the socket has taken its bytes and they lie inside the TCP window
//! that the peer's kernel has advertised. The two kernels then deliver them with no help from
//! either process. Waiting for their acknowledgement would cost each call a round trip, or 40 ms if
//! the peer delays it, whereas the window's end is mostly known without asking.
//!
//! A message's [`Mark`] is the place in the stream where its frame ends.

use std::{
    cell::Cell,
    collections::VecDeque,
    io::{self, IoSlice},
    sync::Arc,
};

use allfold_bootstrap::{Outflow, cipher::sealed_bytes, set_option};
use allfold_os::Descriptor;
use rustix::{
    io::{Errno, retry_on_intr},
    net::{SendAncillaryBuffer, SendFlags, send, sendmsg},
};

use super::{
    encryption::Encrypting,
    frame::{Frame, MOST_OVERHEAD},
    queue::{LINE, Queue},
};
use crate::{
    Header,
    region::Target,
    transport::{EVERYTHING, HELD_MESSAGES, Mark, Terms},
};

/// Copying this much behind its envelope costs less than the kernel's handling of three parts.
const JOIN_UP_TO: usize = 1 << 10;

/// What the socket has not taken of one frame.
enum Unsent {
    Copied(Queue),
    /// A frame whose payload is stable, and how many of its bytes the socket has taken.
    InPlace(Frame<'static>, usize),
    /// The records of an encrypted frame.
    Sealed(Queue),
}

#[derive(Default)]
pub(super) struct Outgoing {
    pub(super) socket: Option<Arc<Descriptor>>,
    pub(super) encrypting: Option<Encrypting>,
    pub(super) dialled: bool,
    /// Whether something that was refused has become possible since a sleeper cleared this.
    pub(super) drained: bool,
    pub(super) copied_bytes: u64,
    /// Oldest first.
    backlog: VecDeque<Unsent>,
    spare: Vec<Queue>,
    /// Places in the stream: the end of the last message, and of the last that the peer needs.
    end: u64,
    needed: u64,
    /// How much the socket has taken, and where the peer's window ended when last asked.
    taken: u64,
    window_end: u64,
    /// Whether the socket counts as writable only when it has transmitted everything.
    awaits_window: Cell<bool>,
}

impl Outgoing {
    /// Whether all that the peer needs of the stream up to `mark` is complete.
    pub(super) fn is_complete(&self, mark: Mark) -> bool {
        mark.min(self.needed) <= self.taken.min(self.window_end)
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether [`advance`](Self::advance) has nothing to do.
    pub(super) fn is_idle(&self) -> bool {
        self.is_complete(EVERYTHING) && !self.has_backlog()
    }

    pub(super) fn has_room(&self) -> bool {
        self.backlog.len() < HELD_MESSAGES
    }

    /// Writes what the socket takes now, and says how much.
    fn write(&self, parts: &[IoSlice]) -> io::Result<usize> {
        let Some(socket) = &self.socket else { return Ok(0) };
        if self.awaits_window.take() {
            // That is the system's default.
            set_option(socket, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT, 0);
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let attempt = || match parts {
            [whole] => send(socket, whole, flags),
            _ => sendmsg(socket, parts, &mut SendAncillaryBuffer::default(), flags),
        };
        match retry_on_intr(attempt) {
            Err(Errno::AGAIN) => Ok(0),
            // Nobody needs these bytes if the peer has gone. If it has not, the control thread
            // finds the connection closed.
            Err(_) if self.needed <= self.taken => Ok(parts.iter().map(|part| part.len()).sum()),
            result => Ok(result?),
        }
    }

    /// Writes straight from `payload`. What the socket does not take at once is copied, unless the
    /// payload is stable.
    ///
    /// # Safety
    /// The payload is readable for as long as `terms` say.
    #[inline]
    pub(super) unsafe fn send(
        &mut self,
        header: &Header,
        target: Option<Target>,
        payload: *const [u8],
        terms: Terms,
    ) -> io::Result<Mark> {
        let joins = payload.len() <= JOIN_UP_TO;
        // SAFETY: the caller's promise. The frame outlives this call only if the payload is stable.
        let frame = Frame::new(header, target, unsafe { &*payload }, !joins);
        let parts = frame.parts();
        let encrypts = self.encrypting.is_some();
        self.end += if encrypts { sealed_bytes(frame.bytes()) } else { frame.bytes() } as u64;
        if terms != Terms::Dispensable {
            self.needed = self.end;
        }
        let written = if self.has_backlog() || encrypts {
            0
        } else if joins {
            let (mut joined, mut end) = ([0; JOIN_UP_TO + MOST_OVERHEAD], 0);
            for part in parts {
                joined[end..][..part.len()].copy_from_slice(part);
                end += part.len();
            }
            self.copied_bytes += payload.len() as u64;
            self.write(&[IoSlice::new(&joined[..end])])?
        } else {
            self.write(&parts.map(IoSlice::new))?
        };
        self.taken += written as u64;
        if written < frame.bytes() {
            let unsent = match terms {
                Terms::Stable => Unsent::InPlace(frame, written),
                _ => Unsent::Copied(self.copy_rest(&frame, written)?),
            };
            self.backlog.push_back(unsent);
            if encrypts {
                self.drain()?;
            }
        }
        Ok(self.needed)
    }

    fn copy_rest(&mut self, frame: &Frame<'_>, written: usize) -> io::Result<Queue> {
        let mut queue = self.spare.pop().unwrap_or_default();
        queue.room(frame.bytes() - written + LINE)?;
        queue.skip(written);
        let parts = rest(frame, written);
        self.copied_bytes += parts[1].len() as u64;
        parts.into_iter().try_for_each(|part| queue.push(part)).map(|()| queue)
    }

    /// Gives the socket what it takes of the backlog.
    #[inline]
    pub(super) fn drain(&mut self) -> io::Result<()> {
        while self.has_backlog() && self.seal_oldest()? {
            let count = match &self.backlog[0] {
                Unsent::Copied(queue) | Unsent::Sealed(queue) => {
                    self.write(&[IoSlice::new(queue.bytes())])
                }
                Unsent::InPlace(frame, written) => {
                    self.write(&rest(frame, *written).map(IoSlice::new))
                }
            }?;
            self.taken += count as u64;
            self.drained |= count > 0;
            let is_written = match &mut self.backlog[0] {
                Unsent::Copied(queue) | Unsent::Sealed(queue) => {
                    queue.skip(count);
                    queue.bytes().is_empty()
                }
                Unsent::InPlace(frame, written) => {
                    *written += count;
                    *written == frame.bytes()
                }
            };
            if !is_written {
                break;
            }
            if let Some(Unsent::Copied(queue) | Unsent::Sealed(queue)) = self.backlog.pop_front() {
                self.spare.push(queue);
            }
        }
        Ok(())
    }

    /// Encrypts the oldest frame of the backlog if that is due, and says whether it may be written.
    fn seal_oldest(&mut self) -> io::Result<bool> {
        let Some(encrypting) = &mut self.encrypting else { return Ok(true) };
        let parts = match &self.backlog[0] {
            Unsent::Sealed(_) => return Ok(true),
            Unsent::Copied(queue) => [queue.bytes(), &[], &[]],
            Unsent::InPlace(frame, _) => frame.parts(),
        };
        let mut sealed = self.spare.pop().unwrap_or_default();
        if !encrypting.seal(parts, &mut sealed)? {
            return Ok(false);
        }
        if let Unsent::Copied(mut plain) =
            std::mem::replace(&mut self.backlog[0], Unsent::Sealed(sealed))
        {
            plain.skip(plain.bytes().len());
            self.spare.push(plain);
        }
        Ok(true)
    }

    /// Drains the backlog, and asks for the peer's window if its known end falls short of `mark`.
    pub(super) fn advance(&mut self, mark: Mark) -> io::Result<()> {
        self.drain()?;
        if let Some(socket) = &self.socket
            && mark.min(self.needed) <= self.taken
            && !self.is_complete(mark)
        {
            let (outflow, known) = (Outflow::of(socket), self.window_end);
            self.window_end = known.max(outflow.window_end(self.taken));
            self.drained |= self.window_end > known;
            if outflow.is_closed && !self.is_complete(mark) {
                return Err(io::Error::other("the connection was reset, or fell silent"));
            }
        }
        Ok(())
    }

    /// The socket, if a sleeper should wait for it to become writable.
    pub(super) fn awaited(&self) -> Option<&Descriptor> {
        let socket = self.socket.as_deref().filter(|_| !self.is_idle())?;
        // No event tells of a wider window, but one tells that all has been transmitted.
        if !self.has_backlog() && !self.awaits_window.replace(true) {
            set_option(socket, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT, 1);
        }
        Some(socket)
    }
}

/// The parts of a frame without its first `written` bytes.
fn rest<'a>(frame: &'a Frame<'_>, mut written: usize) -> [&'a [u8]; 3] {
    frame.parts().map(|part| {
        let rest = part.get(written..).unwrap_or_default();
        written = written.saturating_sub(part.len());
        rest
    })
}
