//! Collective algorithms as pure functions to steps, with a cost model and a simulator.
//!
//! A [`Call`] is cut into *rounds*, each covering one *chunk* of every block of its buffers. A
//! [`Plan`] lists the [`Step`]s that one rank takes in a round, so its length does not depend on
//! the size of the message. The host executor and the GPU kernel run the same plans, and the
//! [`simulator`] proves them. A [`Planner`] picks the cheapest algorithm for each size class, from
//! facts that every rank shares, so that all ranks pick the same one.
#![forbid(unsafe_code)]

mod algorithm;
mod call;
mod channels;
mod cost;
mod fingerprint;
mod lowering;
mod plan;
mod planner;
mod record;
mod schedule;
pub mod simulator;
mod topology;
mod uneven;
mod wait;

pub use algorithm::{Algorithm, Request};
pub use call::{Call, Kind, Memory, Scalar};
pub use channels::{ChannelPlanner, Channels, Deal};
pub use cost::{LinkCost, Profile};
pub use fingerprint::Fingerprint;
pub use lowering::{FoldCost, Kernel, KernelCost, Kernels, Lowering};
pub use plan::{Action, Operand, Place, Plan, Span, Step, Track};
pub use planner::Planner;
pub use record::{PeerTally, Record, Tally};
pub use schedule::{Extent, Limits, Schedule};
pub use topology::Topology;
pub use uneven::{Block, Uneven};
pub use wait::Wait;
