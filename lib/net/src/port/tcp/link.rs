//! One peer's connection, and the bytes that it has not yet taken.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd},
};

use rustix::{
    io::{Errno, retry_on_intr},
    net::{RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, recv, send, sendmsg, shutdown},
};

use super::{
    frame::{Decoder, Frame, MOST_OVERHEAD, Stream},
    queue::{LINE, Queue},
};
use crate::{Descriptor, port::Header};

/// The most messages that wait for the socket. Plans count on four.
const BACKLOG: usize = 4;
/// Copying this much behind its envelope costs less than the kernel's handling of three parts.
const JOIN_UP_TO: usize = 1 << 10;

impl Stream for &Descriptor {
    fn read(&mut self, buffers: [&mut [MaybeUninit<u8>]; 2]) -> io::Result<usize> {
        let count = match buffers {
            [only, []] => recv(*self, only, RecvFlags::DONTWAIT).map(|(_, count)| count),
            // rustix can scatter only into memory that is initialised.
            both => {
                let parts = both
                    .map(|it| libc::iovec { iov_base: it.as_mut_ptr().cast(), iov_len: it.len() });
                // SAFETY: both parts are writable. The socket never blocks.
                let count = unsafe { libc::readv(self.as_fd().as_raw_fd(), parts.as_ptr(), 2) };
                let error =
                    |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
                usize::try_from(count).map_err(error)
            }
        };
        match count {
            Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection")),
            Ok(count) => Ok(count),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(error) => Err(error.into()),
        }
    }
}

/// Writes what the socket takes now, and says how much.
fn write(socket: &Descriptor, parts: &[IoSlice]) -> io::Result<usize> {
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let attempt = || match parts {
        [whole] => send(socket, whole, flags),
        _ => sendmsg(socket, parts, &mut SendAncillaryBuffer::default(), flags),
    };
    match retry_on_intr(attempt) {
        Err(Errno::AGAIN) => Ok(0),
        result => Ok(result?),
    }
}

#[derive(Default)]
pub(super) struct Link {
    pub(super) socket: Option<Descriptor>,
    pub(super) dialled: bool,
    pub(super) decoder: Decoder,
    /// Whether the last attempt to get a message failed, so that a sleeper wants to hear of bytes.
    pub(super) wanted: bool,
    /// Whether the socket has taken part of the backlog since a sleeper cleared this.
    pub(super) drained: bool,
    /// Why nothing more can be read.
    pub(super) ended: Option<String>,
    /// What the socket did not take of each message, oldest first.
    backlog: VecDeque<Queue>,
    spare: Vec<Queue>,
}

impl Link {
    pub(super) fn is_flushed(&self) -> bool {
        self.backlog.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.backlog.len() < BACKLOG
    }

    /// Writes straight from `payload`, and keeps a copy only of what does not go at once.
    pub(super) fn send(&mut self, header: &Header, payload: &[u8]) -> io::Result<()> {
        let joins = payload.len() <= JOIN_UP_TO;
        let frame = Frame::new(header, payload, !joins);
        let parts = frame.parts();
        let mut written = match &self.socket {
            Some(socket) if self.is_flushed() && joins => {
                let (mut joined, mut end) = ([0; JOIN_UP_TO + MOST_OVERHEAD], 0);
                for part in parts {
                    joined[end..][..part.len()].copy_from_slice(part);
                    end += part.len();
                }
                write(socket, &[IoSlice::new(&joined[..end])])?
            }
            Some(socket) if self.is_flushed() => write(socket, &parts.map(IoSlice::new))?,
            _ => 0,
        };
        let left = parts.iter().map(|part| part.len()).sum::<usize>() - written;
        if left > 0 {
            let mut rest = self.spare.pop().unwrap_or_default();
            rest.room(left + LINE)?;
            rest.skip(written);
            for part in parts {
                rest.push(part.get(written..).unwrap_or_default())?;
                written = written.saturating_sub(part.len());
            }
            self.backlog.push_back(rest);
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        let Some(socket) = &self.socket else { return Ok(()) };
        while let Some(oldest) = self.backlog.front_mut() {
            let count = write(socket, &[IoSlice::new(oldest.bytes())])?;
            oldest.skip(count);
            self.drained |= count > 0;
            if !oldest.bytes().is_empty() {
                break;
            }
            self.spare.extend(self.backlog.pop_front());
        }
        Ok(())
    }

    /// Lets the kernel deliver what it has taken after the socket is closed. Closing over unread
    /// bytes would reset the connection and discard it.
    pub(super) fn wind_down(&self) {
        const MOST_READS: usize = 1024;
        let Some(mut socket) = self.socket.as_ref() else { return };
        let _ = shutdown(socket, Shutdown::Write);
        let mut discarded = [MaybeUninit::uninit(); 16 << 10];
        for _ in 0..MOST_READS {
            if !socket.read([&mut discarded, &mut []]).is_ok_and(|count| count > 0) {
                break;
            }
        }
    }
}
