//! How allfold's ranks move bytes: over shared memory, TCP, RDMA or a plug-in. It knows no
//! collectives.
//!
//! | Layer | Job |
//! |---|---|
//! | [`Worker`] | One rank's way to all its peers in one traffic class. It chooses how to copy |
//! | `router` | Picks the transport for each peer, and falls back to TCP |
//! | `transport` | The trait that `shm`, `tcp`, `rdma` and `plugin` implement |
//!
//! A rank can *send* a message, which arrives in memory of the transport, or *put* it into a
//! [`Region`] that the peer has registered. Either gives a [`Token`], which completes later.
//! `docs/host-path.md` has the tour.

mod alarm;
mod assignment;
mod checksum;
mod event;
mod handshake;
mod message;
mod plugin;
mod rdma;
mod region;
mod router;
#[cfg(test)]
mod seeded;
mod shm;
mod tcp;
mod traffic;
mod transport;
mod verdict;
mod waiter;
mod worker;

pub use alarm::Waker;
pub use message::{Envelope, Header, MAX_MESSAGE, Message, Payload, Token};
pub use plugin::plugin_survey;
pub use rdma::RdmaSurvey;
pub use region::{DeviceMemory, Region, Slice};
pub use shm::{allocate, export, free, prefetch_pages};
pub use traffic::Traffic;
pub use verdict::Outcome;
pub use waiter::Waiter;
pub use worker::{SendBuffer, Worker};
