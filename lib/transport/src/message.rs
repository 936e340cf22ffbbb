//! Messages, as their senders and receivers see them.

use crate::transport::Mark;

/// The most bytes that one message or put holds.
pub const MAX_MESSAGE: usize = 1 << 20;

/// What a message says of itself, and the signal of a put. Transports never look inside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The call that the message belongs to.
    pub fingerprint: [u64; 2],
    /// The message's place in that call.
    pub tag: u32,
}

/// The oldest message or put from a peer that has not been released.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// The header that was sent.
    pub header: Header,
    /// The bytes, which stay at this address until the message is released or the worker dropped.
    /// Those of a put lie in the region that they were put into. If that is a GPU's, there are none
    /// here, at their address.
    pub payload: &'a [u8],
}

/// What is known of a message before its payload is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The header that was sent.
    pub header: Header,
    /// The length of the payload, at most [`MAX_MESSAGE`].
    pub bytes: usize,
}

impl Message<'_> {
    /// The message's header and length.
    #[inline]
    pub fn envelope(&self) -> Envelope {
        Envelope { header: self.header, bytes: self.payload.len() }
    }
}

/// Bytes to send, with what the caller promises about them. The worker copies as seldom as that
/// promise allows.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) origin: Origin,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Transient,
    Stable,
    /// The payload of the current message from this peer.
    Forwarded(u32),
}

impl<'a> Payload<'a> {
    /// Bytes that the caller may change as soon as the send has returned.
    #[inline]
    pub fn transient(bytes: &'a [u8]) -> Self {
        Self { bytes, origin: Origin::Transient }
    }

    /// Bytes that may be sent with no copy.
    ///
    /// # Safety
    /// They stay as they are until the send is complete, or each peer has received them, or the
    /// worker is dropped. In the last case a peer that is still reading them fails.
    #[inline]
    pub unsafe fn stable(bytes: &'a [u8]) -> Self {
        Self { bytes, origin: Origin::Stable }
    }

    /// The payload of the message from `sender` that [`peek`](crate::Worker::peek) gave. If the
    /// sender has taken those bytes back, the send fails and no peer sees any of them.
    #[inline]
    pub fn forwarded(bytes: &'a [u8], sender: u32) -> Self {
        Self { bytes, origin: Origin::Forwarded(sender) }
    }
}

/// Names a send or a put, for [`is_complete`](crate::Worker::is_complete).
///
/// An operation is *complete* when it no longer needs this process: its source may be changed, and
/// the peer gets the bytes however this process ends. Operations to one peer complete in order.
#[derive(Clone, Copy, Debug)]
pub struct Token {
    /// `None` for a message to several peers, which waits for all that the worker has sent.
    pub(crate) peer: Option<u32>,
    pub(crate) mark: Mark,
}
