//! One peer's link: its handshake, then its channel, and the messages that wait for either.
//!
//! Trouble ends the link but is no error here, since a peer that has finished may go at any time.
//! What had arrived by then can still be read.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, AsRawFd},
    time::Instant,
};

use super::{
    channel::{self, Channel, Pool},
    handshake::{Handshake, Refusal},
    setup::{Setup, Socket},
    verbs::Route,
};
use crate::{
    Descriptor,
    port::{Header, MAX_MESSAGE, Message, queued::Interest},
};

/// What plans count on a link to hold without its receiver's help.
const HELD_MESSAGES: usize = 4;
const HELD_BYTES: usize = 2 * MAX_MESSAGE;

/// A message, or the end of one, that the channel had no room for.
pub(super) struct Parcel {
    pub(super) header: Header,
    pub(super) payload: Vec<u8>,
    /// How much of it has been written since. Nothing is, before the handshake is over.
    written: usize,
}

struct Greeting {
    socket: Socket,
    route: Route,
    handshake: Handshake,
    probe_started: Option<Instant>,
}

/// What is left of a link whose ends have agreed not to use RDMA.
pub(super) struct Remains {
    pub(super) refusal: Refusal,
    pub(super) socket: Descriptor,
    pub(super) backlog: VecDeque<Parcel>,
}

#[derive(Default)]
pub(super) struct Link {
    greeted: bool,
    greeting: Option<Greeting>,
    channel: Option<Channel>,
    backlog: VecDeque<Parcel>,
    ended: Option<String>,
}

impl Link {
    pub(super) fn lacks_socket(&self) -> bool {
        !self.greeted
    }

    pub(super) fn greet(&mut self, socket: Descriptor, route: Route) {
        let (socket, handshake) = (Socket(socket), Handshake::default());
        self.greeted = true;
        self.greeting = Some(Greeting { socket, route, handshake, probe_started: None });
    }

    pub(super) fn is_greeting(&self) -> bool {
        self.greeting.is_some()
    }

    pub(super) fn interest(&self) -> Option<Interest> {
        let Greeting { socket, handshake, .. } = self.greeting.as_ref()?;
        let (descriptor, (readable, writable)) = (socket.0.as_fd().as_raw_fd(), handshake.awaits());
        (readable || writable).then_some(Interest { descriptor, readable, writable })
    }

    /// While the handshake lasts, a failed channel is only a reason to refuse.
    pub(super) fn ended(&self) -> Option<&str> {
        self.ended.as_deref().filter(|_| !self.is_greeting())
    }

    /// Acts on the channel if it is alive, and ends the link if that fails.
    fn on_channel<T>(&mut self, act: impl FnOnce(&mut Channel) -> channel::Result<T>) -> Option<T> {
        let channel = self.channel.as_mut().filter(|_| self.ended.is_none())?;
        act(channel).map_err(|error| self.ended = Some(format!("RDMA: {error}"))).ok()
    }

    /// Moves everything that can move.
    pub(super) fn advance(&mut self, pool: &mut Pool) -> Option<Remains> {
        self.on_channel(|channel| channel.advance(pool));
        if self.is_greeting() {
            let remains = self.shake_hands(pool);
            if remains.is_some() || self.is_greeting() {
                return remains;
            }
        }
        while let Some(mut parcel) = self.backlog.pop_front() {
            let rest = &parcel.payload[parcel.written..];
            let left = self.on_channel(|channel| channel.write(&parcel.header, rest, pool));
            if let Some(left) = left.unwrap_or(Some(rest)) {
                parcel.written = parcel.payload.len() - left.len();
                self.backlog.push_front(parcel);
                break;
            }
        }
        None
    }

    #[cold]
    fn shake_hands(&mut self, pool: &Pool) -> Option<Remains> {
        let Greeting { socket, route, handshake, probe_started } = self.greeting.as_mut()?;
        let (channel, trouble) = (&mut self.channel, self.ended.as_deref());
        let mut setup =
            Setup { device: &pool.device, route: *route, channel, probe_started, trouble };
        let outcome = handshake.advance(socket, &mut setup).transpose()?;
        // The control plane tells of a death, so an agreed link does without its socket.
        let Socket(socket) = self.greeting.take()?.socket;
        match outcome {
            Ok(Ok(())) => None,
            Ok(Err(refusal)) => {
                (self.channel, self.ended) = (None, Some("RDMA could not be set up".to_owned()));
                Some(Remains { refusal, socket, backlog: std::mem::take(&mut self.backlog) })
            }
            Err(error) => {
                self.ended = Some(error.to_string());
                None
            }
        }
    }

    /// Has the device's descriptor tell of the next completion.
    pub(super) fn arm(&mut self, pool: &mut Pool) {
        self.on_channel(|channel| channel.arm(pool));
    }

    /// The channel, if a new message could go to it directly.
    fn open_channel(&self) -> Option<&Channel> {
        self.channel.as_ref().filter(|_| !self.is_greeting() && self.backlog.is_empty())
    }

    /// The backlog costs a copy, so it takes no more than it must to keep the promise to plans.
    pub(super) fn has_room(&self, bytes: usize) -> bool {
        self.open_channel().is_some_and(|channel| channel.fits(bytes)) || {
            let waiting: usize =
                self.backlog.iter().map(|parcel| parcel.payload.len() - parcel.written).sum();
            let unread = self.channel.as_ref().map_or(0, |open| open.window().unread_wide_bytes());
            self.backlog.len() < HELD_MESSAGES && waiting + unread + bytes <= HELD_BYTES
        }
    }

    /// Takes a message. False if there was no memory to keep it in.
    #[must_use]
    pub(super) fn send(&mut self, header: &Header, payload: &[u8], pool: &mut Pool) -> bool {
        let written = (self.open_channel().is_some())
            .then(|| self.on_channel(|channel| channel.write(header, payload, pool)));
        let Some(rest) = written.flatten().unwrap_or(Some(payload)) else { return true };
        let mut payload = Vec::new();
        let allocated = payload.try_reserve_exact(rest.len()).is_ok();
        if allocated {
            payload.extend_from_slice(rest);
            self.backlog.push_back(Parcel { header: *header, payload, written: 0 });
        }
        allocated
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether all that was posted is in the peer's memory, and it has the credit that it needs.
    pub(super) fn is_settled(&self) -> bool {
        self.channel.as_ref().is_none_or(Channel::is_settled)
    }

    pub(super) fn has_arrivals(&self) -> bool {
        self.channel.as_ref().is_some_and(|channel| !channel.inbox.is_empty())
    }

    /// A record may come before the peer's last word does, and then shows what that will be.
    pub(super) fn peek(&mut self) -> Option<Message<'_>> {
        self.channel.as_mut()?.inbox.assemble();
        self.on_channel(Channel::give_credit);
        self.channel.as_ref()?.inbox.message()
    }

    pub(super) fn release(&mut self) {
        if let Some(channel) = &mut self.channel {
            channel.inbox.release();
        }
        self.on_channel(Channel::give_credit);
    }
}
