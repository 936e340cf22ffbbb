//! Accepting connections, and keeping those whose dialler proves that it holds the key.
//!
//! Handshakes run side by side, so a *stranger*, which is a caller without the key, delays no rank.
//! Strangers can hold only a few descriptors, and only for a while.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    time::{Duration, Instant},
};

use allfold_os::Descriptor;
use rustix::io::Errno;

use super::{
    Poller, Purpose, Token, earliest,
    handshake::{self, CHALLENGE, HELLO, PROOF},
    socket::{self, Expected},
};
use crate::{
    Error, Result,
    cipher::Cipher,
    error::is_exhaustion,
    key::{Key, is_this_user},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The most connections kept that have not yet sent a genuine hello.
const MAX_ANONYMOUS: usize = 64;
/// The most connections that are accepted before other work gets a turn.
const BATCH: usize = 256;

pub(crate) struct Acceptor {
    local: Descriptor,
    tcp: Vec<Descriptor>,
    /// The connections that are in their handshake, by order of arrival.
    pending: BTreeMap<u32, Pending>,
    anonymous: BTreeSet<u32>,
    arrivals: u32,
    /// When to try again after running out of descriptors.
    retry_at: Option<Instant>,
    /// What the latest caller with the wrong key claimed, unless that caller may be another user of
    /// this host.
    refused: Option<Purpose>,
}

struct Pending {
    socket: Descriptor,
    local: bool,
    until: Instant,
    stage: Stage,
}

enum Stage {
    Accepted(Expected<HELLO>),
    Challenged { purpose: Purpose, key: Key, cipher: Cipher, proof: Expected<PROOF> },
    Refused(Purpose),
}

/// A connection whose dialler has proved the key, and waits to hear whether we keep it.
pub(crate) struct Arrival {
    socket: Descriptor,
    cipher: Cipher,
    pub(crate) local: bool,
    pub(crate) purpose: Purpose,
}

impl Arrival {
    pub(crate) fn keep(mut self) -> (Descriptor, Cipher) {
        self.answer(true);
        (self.socket, self.cipher)
    }

    /// Tells the dialler that a connection of ours serves the same purpose.
    pub(crate) fn decline(mut self) {
        self.answer(false);
    }

    fn answer(&mut self, keeps: bool) {
        // If the dialler has gone, whoever reads the socket will find out.
        let _ = socket::send(&self.socket, &handshake::verdict(&mut self.cipher, keeps), None);
    }
}

/// Gives the key that a dialler with this purpose must hold, or `None` if no such dialler is
/// welcome.
type KeyFor<'a> = &'a dyn Fn(&Purpose) -> Option<Key>;

impl Pending {
    /// Whether the dialler has proved the key; an error if the connection is to be dropped.
    fn advance(&mut self, key_for: KeyFor) -> io::Result<bool> {
        let denied = || io::Error::from(io::ErrorKind::PermissionDenied);
        match &mut self.stage {
            Stage::Accepted(expected) => {
                let Some(hello) = expected.read(&self.socket)? else { return Ok(false) };
                let purpose = handshake::claim(&hello).ok_or_else(denied)?;
                let answer = |key| Some((key, handshake::challenge(&key, &hello, self.local)?));
                let Some((key, (challenge, cipher))) = key_for(&purpose).and_then(answer) else {
                    // A challenge that proves nothing tells another job's rank not to try again.
                    socket::send(&self.socket, &[0; CHALLENGE], None)?;
                    self.stage = Stage::Refused(purpose);
                    return Err(denied());
                };
                socket::send(&self.socket, &challenge, None)?;
                self.stage = Stage::Challenged { purpose, key, cipher, proof: Expected::new() };
                Ok(false)
            }
            Stage::Challenged { key, cipher, proof, .. } => match proof.read(&self.socket)? {
                None => Ok(false),
                Some(_) if self.local && !key.admits_user(&self.socket) => Err(denied()),
                Some(proof) if handshake::is_proved(cipher, &proof) => Ok(true),
                Some(_) => Err(denied()),
            },
            Stage::Refused(_) => Err(denied()),
        }
    }

    fn may_be_another_local_user(&self) -> bool {
        if self.local { !is_this_user(&self.socket) } else { !socket::is_remote(&self.socket) }
    }
}

impl Acceptor {
    pub(crate) fn new(local: Descriptor, tcp: Vec<Descriptor>, poller: &Poller) -> Result<Self> {
        let acceptor = Self {
            local,
            tcp,
            pending: BTreeMap::new(),
            anonymous: BTreeSet::new(),
            arrivals: 0,
            retry_at: None,
            refused: None,
        };
        acceptor.watch(poller).map(|()| acceptor)
    }

    /// Closes the TCP listeners, and then takes those that `listen` opens, with their port.
    pub(crate) fn listen_again(
        &mut self,
        poller: &Poller,
        listen: impl FnOnce() -> Result<(Vec<Descriptor>, u16)>,
    ) -> Result<u16> {
        self.tcp.clear();
        let port;
        (self.tcp, port) = listen()?;
        self.watch(poller).map(|()| port)
    }

    fn watch(&self, poller: &Poller) -> Result<()> {
        let mut listeners = self.tcp.iter().chain([&self.local]);
        let watched = listeners.try_for_each(|listener| poller.watch(listener, Token::Listener));
        watched.map_err(|error| Error::system("watch a socket", error))
    }

    /// The claim of a caller that had the wrong key, and is on another host or is our own user.
    pub(crate) fn take_refused(&mut self) -> Option<Purpose> {
        self.refused.take()
    }

    /// Handles [`Token::Listener`]. Fails only for want of descriptors or memory.
    pub(crate) fn accept(&mut self, poller: &Poller, key_for: KeyFor) -> Result<()> {
        for index in 0..=self.tcp.len() {
            if let Err(error) = self.accept_from(index, poller, key_for) {
                self.retry_at = Some(Instant::now() + Duration::from_millis(100));
                return Err(Error::system("accept a connection", error));
            }
        }
        Ok(())
    }

    fn listener(&self, index: usize) -> &Descriptor {
        self.tcp.get(index).unwrap_or(&self.local)
    }

    fn accept_from(&mut self, index: usize, poller: &Poller, key_for: KeyFor) -> io::Result<()> {
        for _ in 0..BATCH {
            let listener = self.listener(index);
            match Descriptor::open(|| rustix::net::accept_with(listener, socket::FLAGS)) {
                Ok(socket) => {
                    self.arrivals = self.arrivals.wrapping_add(1);
                    poller.watch(&socket, Token::Pending(self.arrivals))?;
                    let (local, until) =
                        (index == self.tcp.len(), Instant::now() + HANDSHAKE_TIMEOUT);
                    let stage = Stage::Accepted(Expected::new());
                    self.pending.insert(self.arrivals, Pending { socket, local, until, stage });
                    self.anonymous.insert(self.arrivals);
                    // A rank's hello is usually here already, and then strangers cannot crowd the
                    // rank out.
                    self.advance(self.arrivals, key_for);
                    if self.anonymous.len() > MAX_ANONYMOUS {
                        self.drop_oldest_stranger();
                    }
                }
                Err(error) if is_exhaustion(&error) => {
                    // The kernel finds a descriptor before it looks whether anyone is calling.
                    if !socket::is_readable(listener) {
                        return Ok(());
                    }
                    if !self.drop_oldest_stranger() {
                        return Err(error);
                    }
                }
                Err(error) => {
                    let code = Errno::from_io_error(&error);
                    // Any other error is that of a connection which broke while it was queued.
                    if matches!(
                        code,
                        Some(Errno::AGAIN | Errno::BADF | Errno::INVAL | Errno::NOTSOCK)
                    ) {
                        return Ok(());
                    }
                }
            }
        }
        poller.watch(self.listener(index), Token::Listener)
    }

    fn drop_oldest_stranger(&mut self) -> bool {
        self.anonymous.pop_first().and_then(|oldest| self.pending.remove(&oldest)).is_some()
    }

    /// Handles [`Token::Pending`].
    pub(crate) fn advance(&mut self, number: u32, key_for: KeyFor) -> Option<Arrival> {
        let mut pending = self.pending.remove(&number)?;
        self.anonymous.remove(&number);
        match pending.advance(key_for) {
            Ok(true) => {
                let Stage::Challenged { purpose, cipher, .. } = pending.stage else { return None };
                return Some(Arrival {
                    socket: pending.socket,
                    cipher,
                    local: pending.local,
                    purpose,
                });
            }
            Ok(false) => {
                if matches!(pending.stage, Stage::Accepted(_)) {
                    self.anonymous.insert(number);
                }
                self.pending.insert(number, pending);
            }
            Err(error) => {
                tracing::trace!("dropped a connection before it proved itself: {error}");
                if let Stage::Refused(purpose) = pending.stage
                    && !pending.may_be_another_local_user()
                {
                    self.refused = Some(purpose);
                }
            }
        }
        None
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([self.pending.values().next().map(|pending| pending.until), self.retry_at])
    }

    /// Drops connections whose handshake has timed out. A rank that was merely stopped will dial
    /// again.
    pub(crate) fn keep_time(&mut self, now: Instant, poller: &Poller) {
        if self.retry_at.take_if(|at| *at <= now).is_some() {
            // Watching again reports whatever is still queued.
            (0..=self.tcp.len())
                .for_each(|index| _ = poller.watch(self.listener(index), Token::Listener));
        }
        while let Some(oldest) = self.pending.first_entry().filter(|one| one.get().until <= now) {
            self.anonymous.remove(&oldest.remove_entry().0);
        }
    }
}
