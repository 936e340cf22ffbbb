//! The endpoint for one peer: its connection, and the messages that wait for room in that.
//!
//! Trouble ends the endpoint but is no error here, since a peer that has finished may go at any
//! time. What had arrived by then can still be read.

use std::{
    collections::{TryReserveError, VecDeque},
    sync::Arc,
};

use super::{
    connection::{self, RdmaConnection},
    inbox::Inbox,
    pool::Registered,
    queue_pairs::Write,
    wire::Label,
};
use crate::transport::{EVERYTHING, HELD_BYTES, HELD_MESSAGES, Mark};

/// The registered memory that a payload lies in, and its offset there.
pub(super) type InPlace = Option<(Arc<Registered>, usize)>;

/// A copy of a message, or of the end of one, that the connection had no room for.
struct Parcel {
    label: Label,
    payload: Vec<u8>,
    /// How much of the payload has been written since.
    written: usize,
}

pub(super) struct RdmaEndpoint {
    pub(super) connection: Box<RdmaConnection>,
    backlog: VecDeque<Parcel>,
    /// How many messages and puts it has taken. That count is the mark of the latest.
    accepted: Mark,
    backlogged_bytes: u64,
    pub(super) ended: Option<String>,
    /// Whether it is in the transport's list of those with news.
    pub(super) is_listed: bool,
}

impl RdmaEndpoint {
    pub(super) fn new(connection: Box<RdmaConnection>) -> Self {
        Self {
            connection,
            backlog: VecDeque::new(),
            accepted: 0,
            backlogged_bytes: 0,
            ended: None,
            is_listed: true,
        }
    }

    /// Acts on the connection if it is alive, and ends the endpoint if that fails.
    fn act<T>(
        &mut self,
        act: impl FnOnce(&mut RdmaConnection) -> connection::Result<T>,
    ) -> Option<T> {
        let result = self.ended.is_none().then(|| act(&mut self.connection))?;
        result.map_err(|error| self.ended = Some(format!("over RDMA, {error}"))).ok()
    }

    /// Writes what the connection takes, and gives what is left over, if anything is.
    fn write<'a>(
        &mut self,
        label: &Label,
        payload: &'a [u8],
        in_place: InPlace,
    ) -> Option<&'a [u8]> {
        self.act(|connection| connection.write(label, payload, in_place)).unwrap_or(Some(payload))
    }

    /// Moves everything that can move.
    pub(super) fn advance(&mut self) {
        self.act(RdmaConnection::advance);
        while let Some(mut parcel) = self.backlog.pop_front() {
            if let Some(rest) = self.write(&parcel.label, &parcel.payload[parcel.written..], None) {
                parcel.written = parcel.payload.len() - rest.len();
                self.backlog.push_front(parcel);
                break;
            }
        }
    }

    /// Carries on without one of our ports, if it can.
    pub(super) fn avoid(&mut self, port: usize) {
        self.act(|connection| connection.avoid(port));
    }

    /// The backlog costs a copy, so it takes no more than plans count on.
    pub(super) fn has_room(&self, bytes: usize) -> bool {
        if self.backlog.is_empty() && self.connection.fits(bytes) {
            return true;
        }
        let waiting = self.backlog.iter().map(|parcel| parcel.payload.len() - parcel.written);
        let unread = self.connection.credits().unread_wide_bytes();
        self.backlog.len() < HELD_MESSAGES && waiting.sum::<usize>() + unread + bytes <= HELD_BYTES
    }

    /// Copies a message into the connection's rings, and what does not fit there into the backlog.
    pub(super) fn send(
        &mut self,
        label: &Label,
        bytes: &[u8],
        in_place: InPlace,
    ) -> Result<Mark, TryReserveError> {
        let rest =
            if self.backlog.is_empty() { self.write(label, bytes, in_place) } else { Some(bytes) };
        if let Some(rest) = rest {
            let mut payload = Vec::new();
            payload.try_reserve_exact(rest.len())?;
            payload.extend_from_slice(rest);
            self.backlogged_bytes += rest.len() as u64;
            self.backlog.push_back(Parcel { label: *label, payload, written: 0 });
        }
        self.accepted += 1;
        Ok(self.accepted)
    }

    /// Has a device make a write to the peer's memory. `None` if there is no room now.
    pub(super) fn put(&mut self, label: &Label, write: Write) -> Option<Mark> {
        if !self.backlog.is_empty() || !self.act(|connection| connection.put(label, write))? {
            return None;
        }
        self.accepted += 1;
        Some(self.accepted)
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether all that was sent up to `mark` is in the peer's memory. If that is all that was
    /// sent, the peer must also have the credits that it needs, since this process may end next.
    pub(super) fn is_complete(&self, mark: Mark) -> bool {
        self.connection.credits().delivered_messages() >= mark.min(self.accepted)
            && (mark < self.accepted || !self.connection.inbox.debt.is_due())
    }

    /// Whether it needs no further look. Its credits and the news of a failed path have arrived too.
    pub(super) fn is_idle(&self) -> bool {
        self.is_complete(EVERYTHING) && (self.connection.pairs.is_idle() || self.ended.is_some())
    }

    pub(super) fn has_arrivals(&self) -> bool {
        !self.connection.inbox.is_empty()
    }

    /// The inbox, with as much of the oldest message put together as has come.
    pub(super) fn assembled(&mut self) -> &mut Inbox {
        self.connection.inbox.assemble();
        self.act(RdmaConnection::give_credit);
        &mut self.connection.inbox
    }

    pub(super) fn release(&mut self) {
        self.connection.inbox.release();
        self.act(RdmaConnection::give_credit);
    }

    pub(super) fn copied_bytes(&self) -> u64 {
        self.backlogged_bytes + self.connection.copied_bytes + self.connection.inbox.copied_bytes
    }
}
