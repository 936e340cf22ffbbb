//! Collective communication on host and GPU memory, with the same bits every time.
//!
//! A [`Communicator`] joins a number of *ranks*, which may be processes on many machines or threads
//! of one. Its calls take plain slices, or [`cudarc`]'s GPU buffers.
//!
//! ```
//! use allfold::{Communicator, ReduceOp};
//!
//! // Under a launcher, each process would call `Communicator::from_env()`.
//! let ranks = Communicator::local(4)?;
//! std::thread::scope(|scope| {
//!     for world in ranks {
//!         scope.spawn(move || {
//!             let mut values = vec![world.rank() as f32; 1024];
//!             world.all_reduce_in_place(&mut values, ReduceOp::Sum).unwrap();
//!             assert_eq!(values[0], 0.0 + 1.0 + 2.0 + 3.0);
//!         });
//!     }
//! });
//! # Ok::<(), allfold::Error>(())
//! ```
//!
//! - A reduction's result depends only on the inputs and their rank order.
//! - A dead rank, or ranks that disagree about a call, end in an [`Error`] that names the rank.
//! - A forked child neither crashes nor harms its parent.
//! - CUDA is not loaded until a [`Builder`] is given a GPU.

mod backend;
mod buffer;
mod builder;
mod calls;
mod collectives;
mod communicator;
mod error;
mod group;
mod history;
mod host_buffer;
mod inspect;
mod join;
mod launcher;
mod lineage;
mod log;
mod network;
mod one_sided;
mod operation;
mod ranks;
pub mod raw;
mod recipe;
mod reduce_op;
mod secret;
pub mod settings;
mod state;
mod suspension;
pub mod system;
mod uneven;
mod unique_id;
mod watch;

pub use allfold_cuda::MemoryUse;
pub use allfold_fold::{Bool, DataType, Element, F8E4M3, F8E5M2, bf16, f16};
pub use allfold_inspect::report::{Counters, Memory, PeerCounters};
pub use buffer::{Buffer, BufferMut};
pub use builder::Builder;
pub use communicator::Communicator;
pub use cudarc;
pub use error::{Error, ErrorKind, Result};
pub use group::Group;
pub use host_buffer::HostBuffer;
pub use join::Store;
pub use launcher::Job;
pub use network::Network;
pub use one_sided::Window;
pub use reduce_op::ReduceOp;
pub use uneven::Counts;
pub use unique_id::UniqueId;

/// allfold's version, which is not the version of NCCL's ABI that it offers.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;
