//! How allfold's ranks find each other and notice each other's failures. This crate knows nothing
//! of collectives or their data.
//!
//! A [`UniqueId`] names a job, and [`Bootstrap::join`] makes the caller a rank of that job. The
//! [`Bootstrap`] is the rank's control plane: it knows who the peers are and which of them have
//! left or died, and it carries small messages, called notices. It also makes the authenticated
//! connections that the transports use, apart for each [`TrafficClass`] and peer.
//!
//! The crate reads no environment variable, and a forked child inherits none of its descriptors.

mod bootstrap;
mod cancel;
mod card;
pub mod cipher;
mod config;
mod connection;
mod control;
mod error;
mod frame;
#[cfg(test)]
mod fuzz;
mod interface;
mod key;
mod rendezvous;
mod topic;
mod traffic_class;
pub mod wire;

pub use bootstrap::{Bootstrap, PeerInfo, WeakBootstrap};
pub use cancel::Cancel;
pub use config::{Config, Encryption, Family, PluginConfig, RankGpu, RdmaConfig, Transports};
pub use connection::{DEAD_AFTER, Outflow, set_option};
pub use error::{Cause, Error, Failure, Result};
pub use frame::{MAX_FAREWELL, MAX_GATHERED, MAX_NOTICE, MAX_RANKS};
pub use interface::{Interface, InterfaceFilter, interfaces};
pub use key::random;
pub use rendezvous::UniqueId;
pub use topic::Topic;
pub use traffic_class::TrafficClass;
