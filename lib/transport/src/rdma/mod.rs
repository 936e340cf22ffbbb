//! The transport over InfiniBand and RoCE. `docs/rdma.md` has the tour.
//!
//! Two ranks agree on RDMA in two steps. When a worker opens, each rank offers its [`LocalPorts`],
//! and both work out the [`paths`] between them. When they first talk, their
//! [handshake](crate::handshake) proves one of those. Only then does the router give the peer to
//! this transport.

mod allocations;
mod choice;
mod connection;
mod credits;
mod endpoint;
mod inbox;
mod local;
mod loopback;
mod paths;
mod pool;
mod queue_pairs;
mod setup;
mod survey;
mod transport;
mod verbs;
mod wire;

pub(crate) use connection::RdmaConnection;
pub(crate) use local::LocalPorts;
pub(crate) use paths::RdmaOffer;
pub(crate) use pool::Keys;
pub use survey::RdmaSurvey;
