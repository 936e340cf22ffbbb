//! The half of an endpoint that receives.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
    time::Instant,
};

use allfold_bootstrap::DEAD_AFTER;
use allfold_os::Descriptor;
use rustix::{
    io::Errno,
    net::{RecvFlags, recv, sockopt},
};

use super::{
    encryption::Decrypting,
    frame::{Decoder, Stream},
};

/// The kernel forgets to delay acknowledgements whenever one has waited for its timer, so it is
/// told again after this many messages.
const REMIND_EVERY: u32 = 64;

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

/// A socket as the decoder sees it.
pub(super) struct Source<'a> {
    pub(super) socket: &'a Descriptor,
    pub(super) decrypting: Option<&'a mut Decrypting>,
}

impl Stream for Source<'_> {
    #[inline]
    fn read(&mut self, buffers: [&mut [MaybeUninit<u8>]; 2]) -> io::Result<usize> {
        match &mut self.decrypting {
            None => self.socket.read(buffers),
            Some(decrypting) => decrypting.read(&mut self.socket, buffers),
        }
    }
}

#[derive(Default)]
pub(super) struct Incoming {
    pub(super) socket: Option<Arc<Descriptor>>,
    pub(super) decrypting: Option<Decrypting>,
    pub(super) decoder: Decoder,
    /// Whether the last attempt to get a message failed, so that a sleeper wants to hear of bytes.
    pub(super) wanted: bool,
    /// Why nothing more can be read.
    pub(super) ended: Option<String>,
    /// Since when the next message has been missed from a peer that has left.
    pub(super) missed_since: Option<Instant>,
    /// The messages taken from a one-way connection.
    taken: u32,
}

impl Incoming {
    /// For each message taken from a one-way connection. With no reply for an acknowledgement to
    /// travel in, the kernel would send one within every read of a short message. This halves them.
    pub(super) fn delay_acknowledgements(&mut self) {
        self.taken = self.taken.wrapping_add(1);
        if let Some(socket) = self.socket.as_deref()
            && self.taken.is_multiple_of(REMIND_EVERY)
        {
            let _ = sockopt::set_tcp_quickack(socket, false);
        }
    }

    /// Notes that a peer that has left has yet to deliver the next message. Only its kernel is
    /// still sending, and that tells nobody if the path is dead.
    #[cold]
    pub(super) fn miss(&mut self) {
        if self.socket.is_some()
            && self.missed_since.get_or_insert_with(Instant::now).elapsed() >= DEAD_AFTER
        {
            self.ended.get_or_insert_with(|| "the rest of its data has not come".into());
        }
    }
}
