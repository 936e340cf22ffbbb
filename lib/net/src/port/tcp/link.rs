//! One peer's connection, and the bytes that it has not yet taken.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    mem::MaybeUninit,
};

use rustix::{
    io::{Errno, retry_on_intr},
    net::{RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, recv, send, sendmsg, shutdown},
};

use super::frame::{self, Decoder, ENVELOPE_BYTES, Stream};
use crate::{Descriptor, port::Header};

/// The most messages that wait for the socket. Plans count on four.
const BACKLOG: usize = 4;
/// Copying this much behind its envelope costs less than the kernel's handling of two parts.
const JOIN_UP_TO: usize = 1 << 10;

impl Stream for &Descriptor {
    fn read(&mut self, buffer: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        match recv(*self, buffer, RecvFlags::DONTWAIT) {
            Ok((_, 0)) => {
                Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection"))
            }
            Ok((_, count)) => Ok(count),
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
    backlog: VecDeque<Vec<u8>>,
    /// How much of the oldest it has taken since.
    written: usize,
    spare: Vec<Vec<u8>>,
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
        let envelope = frame::encode(header, payload.len());
        let written = match &self.socket {
            Some(socket) if self.is_flushed() && payload.len() <= JOIN_UP_TO => {
                let mut frame = [0; ENVELOPE_BYTES + JOIN_UP_TO];
                let frame = &mut frame[..ENVELOPE_BYTES + payload.len()];
                frame[..ENVELOPE_BYTES].copy_from_slice(&envelope);
                frame[ENVELOPE_BYTES..].copy_from_slice(payload);
                write(socket, &[IoSlice::new(frame)])?
            }
            Some(socket) if self.is_flushed() => {
                write(socket, &[IoSlice::new(&envelope), IoSlice::new(payload)])?
            }
            _ => 0,
        };
        let left = envelope.len() + payload.len() - written;
        if left > 0 {
            let mut rest = self.spare.pop().unwrap_or_default();
            rest.clear();
            rest.try_reserve_exact(left).map_err(|_| io::ErrorKind::OutOfMemory)?;
            rest.extend_from_slice(envelope.get(written..).unwrap_or_default());
            rest.extend_from_slice(&payload[written.saturating_sub(envelope.len())..]);
            self.backlog.push_back(rest);
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        let Some(socket) = &self.socket else { return Ok(()) };
        while let Some(oldest) = self.backlog.front() {
            let count = write(socket, &[IoSlice::new(&oldest[self.written..])])?;
            self.written += count;
            self.drained |= count > 0;
            if self.written < oldest.len() {
                break;
            }
            self.written = 0;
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
            if !socket.read(&mut discarded).is_ok_and(|count| count > 0) {
                break;
            }
        }
    }
}
