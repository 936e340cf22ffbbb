//! What travels over a link, and the lanes that it travels in.

/// The most bytes that one message holds.
pub const MAX_MESSAGE: usize = 1 << 20;

/// Independent sets of links between the same ranks. No lane ever blocks another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Lane {
    /// Collectives on host memory. A sender's room is shared among its peers.
    Collective = 0,
    /// Send and receive on host memory. No peer or direction blocks another.
    Transfer,
    /// The GPU's proxy. It never uses shared memory.
    Device,
}

impl Lane {
    /// Every lane, in the order of its number.
    pub const ALL: [Self; 3] = [Self::Collective, Self::Transfer, Self::Device];
}

/// What a message says of itself. Links carry it and never look inside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The call that the message belongs to.
    pub fingerprint: [u64; 2],
    /// Its place in that call.
    pub tag: u32,
}

/// The oldest message from a peer that has not been released.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// As it was sent.
    pub header: Header,
    /// The bytes. They stay at this address until the message is released or the port dropped.
    pub payload: &'a [u8],
}

/// What is known of a message before its payload is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// As it was sent.
    pub header: Header,
    /// The length of the payload, at most [`MAX_MESSAGE`].
    pub bytes: usize,
}

impl Message<'_> {
    pub(crate) fn envelope(&self) -> Envelope {
        Envelope { header: self.header, bytes: self.payload.len() }
    }
}
