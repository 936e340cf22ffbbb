//! The stream of frames inside [records](allfold_bootstrap::cipher), for jobs that encrypt.

use std::{io, mem::MaybeUninit};

use allfold_bootstrap::cipher::{Opener, RECORD_BYTES, Sealer, sealed_bytes};

use super::{frame::Stream, queue::Queue};

/// How much one system call may read.
const READ_BYTES: usize = sealed_bytes(2 * RECORD_BYTES);

#[derive(Default)]
pub(super) struct Encrypting {
    /// `None` until the connection has been made.
    sealer: Option<Sealer>,
    /// One record's content, gathered from the parts of a frame, and the record.
    plain: Vec<u8>,
    record: Vec<u8>,
}

impl Encrypting {
    pub(super) fn new(sealer: Sealer) -> Self {
        Self { sealer: Some(sealer), ..Self::default() }
    }

    /// Adds the records of one frame to `queue`. False if there are no keys yet.
    pub(super) fn seal(&mut self, mut parts: [&[u8]; 3], queue: &mut Queue) -> io::Result<bool> {
        let Self { sealer: Some(sealer), plain, record } = self else { return Ok(false) };
        queue.room(sealed_bytes(parts.iter().map(|part| part.len()).sum()))?;
        while parts.iter().any(|part| !part.is_empty()) {
            plain.clear();
            for part in &mut parts {
                let taken;
                (taken, *part) = part.split_at(part.len().min(RECORD_BYTES - plain.len()));
                plain.extend_from_slice(taken);
            }
            record.resize(sealed_bytes(plain.len()), 0);
            sealer.seal(plain, record);
            queue.push(record)?;
        }
        Ok(true)
    }
}

pub(super) struct Decrypting {
    opener: Opener,
    sealed: Queue,
    /// The content of the last record, and how much of it has been handed on.
    plain: Vec<u8>,
    taken: usize,
}

impl Decrypting {
    pub(super) fn new(opener: Opener) -> Self {
        Self { opener, sealed: Queue::default(), plain: Vec::new(), taken: 0 }
    }

    /// As [`Stream::read`]. It stops short only when `socket` has nothing more, so a caller that
    /// then sleeps on the socket leaves no whole record behind.
    pub(super) fn read(
        &mut self,
        socket: &mut impl Stream,
        buffers: [&mut [MaybeUninit<u8>]; 2],
    ) -> io::Result<usize> {
        let mut count = 0;
        for mut buffer in buffers {
            while !buffer.is_empty() {
                match self.refill(socket) {
                    Ok(true) => {}
                    // The next read meets the error again, after these bytes have been used.
                    Err(error) if count == 0 || error.kind() == io::ErrorKind::InvalidData => {
                        return Err(error);
                    }
                    _ => return Ok(count),
                }
                let (ready, filled) = (&self.plain[self.taken..], buffer.len());
                let (to, rest) = buffer.split_at_mut(filled.min(ready.len()));
                // SAFETY: `ready` is at least as long, and is ours alone.
                unsafe { ready.as_ptr().copy_to_nonoverlapping(to.as_mut_ptr().cast(), to.len()) };
                (self.taken, count, buffer) = (self.taken + to.len(), count + to.len(), rest);
            }
        }
        Ok(count)
    }

    /// Whether there is content to hand on.
    fn refill(&mut self, socket: &mut impl Stream) -> io::Result<bool> {
        while self.taken == self.plain.len() {
            self.plain.clear();
            self.taken = 0;
            if let Some(length) = self.opener.open(self.sealed.bytes(), &mut self.plain)? {
                self.sealed.skip(length);
                continue;
            }
            match socket.read([self.sealed.room(READ_BYTES)?, &mut []])? {
                0 => return Ok(false),
                // SAFETY: the socket has filled that many bytes.
                count => unsafe { self.sealed.filled(count) },
            }
        }
        Ok(true)
    }
}
