//! Authenticated, encrypted connections: dialling them, accepting them, and carrying frames on them.
//!
//! Nothing here blocks. Each type is a state machine that its owner advances when the [`Poller`]
//! reports its token or its deadline passes.

mod acceptor;
mod dial;
mod framed;
mod handshake;
mod listen;
mod outflow;
mod poller;
mod socket;

pub(crate) use acceptor::{Acceptor, Arrival};
pub(crate) use dial::{Dial, Dialled, Outcome, Report};
pub(crate) use framed::{Connection, End, Parcel};
#[cfg(test)]
pub(crate) use handshake::paired_ciphers;
pub(crate) use handshake::{Purpose, WIRE_VERSION};
pub(crate) use listen::{listen_for_peers, listen_local, listen_tcp};
pub use outflow::{DEAD_AFTER, Outflow};
pub(crate) use poller::{Poller, Token, earliest};
pub use socket::set_option;
pub(crate) use socket::{Address, connect};
