//! The transport through one of NCCL's network plug-ins. `docs/plugins.md` has the tour.
//!
//! A plug-in offers one-way connections, on which each send meets the next receive, and moves data
//! only while it is polled. [`library`] calls it, a [`lane`] is one connection, and an [`endpoint`]
//! makes messages, puts and completion out of four lanes.

mod endpoint;
mod lane;
mod library;
mod local;
mod logger;
mod setup;
mod transport;

pub use local::plugin_survey;
pub(crate) use local::{LocalPlugin, NoPlugin};
