//! The GPU executor of allfold: stream-ordered kernels that run plans over mapped mailboxes.
//!
//! Between each two ranks lie two *mailboxes*, one written by each. A mailbox is in its reader's
//! GPU memory where the GPUs can map each other, else in shared host memory, and between machines
//! in pinned memory that a proxy thread mirrors over the network. Kernels cannot tell which. All
//! that changes from call to call lives on the device, so a launch can be captured in a graph.
//! `docs/gpu.md` has the whole picture.

mod agreement;
mod distance;
mod driver;
mod engine;
mod error;
mod fabric;
mod geometry;
mod gpu;
mod ipc;
mod kernels;
mod launch;
mod layout;
mod mapper;
mod memory;
mod overflow;
mod pace;
mod pointer;
mod proxy;
mod recorder;
mod relay_rings;
mod spares;
mod status;
mod stream;
mod tenant;
mod virtual_memory;
mod zero_copy;

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use allfold_topology::Distance;
pub use cudarc;
pub use engine::{Engine, MappedWindow, MemoryUse};
pub use error::Error;
pub use gpu::{Gpu, GpuInfo, Survey, survey};
pub use kernels::machine_code;
pub use launch::{Put, PutTarget};
pub use memory::Allocation;
pub use pointer::{allocation_around, is_stream_ordered};
pub use proxy::nap;
pub use relay_rings::{Part, RelayRings};
pub use status::{Mismatch, Observation};
pub use stream::Stream;

/// How many signals each rank has towards each other.
pub const SIGNALS: u32 = layout::SIGNALS;

/// This crate's results.
pub type Result<T> = std::result::Result<T, Error>;

/// How an [`Engine`] is set up. Where ranks differ, the most cautious choice holds for all.
#[derive(Clone, Debug)]
pub struct Config {
    /// The most thread blocks of a kernel.
    pub max_blocks: Option<u32>,
    /// How far apart GPUs may be and still map each other's memory. Beyond it, data goes through
    /// the host's. If `None`, only pairs that are known to be apart by a host bridge do not.
    pub p2p_level: Option<Distance>,
    /// How far a GPU may be from its adapters for those to read and write its memory.
    pub gpu_direct_level: Distance,
    /// Whether their writes are flushed even on a GPU that does not need it.
    pub force_flush: bool,
    /// Whether the driver's virtual memory calls may be used. If not, ranks share memory by CUDA
    /// IPC.
    pub virtual_memory: bool,
    /// Whether processes that take turns on one GPU sleep in stream waits. If not, their kernels
    /// spin.
    pub stream_waits: bool,
    /// PTX or machine code to load in place of the embedded kernels.
    pub kernels: Option<PathBuf>,
    /// Whether a kernel that has given up blocks its stream until [`Engine::release`].
    pub hold_on_failure: bool,
    /// Whether every call is timed, and not only those that take long.
    pub times_every_call: bool,
    /// How many threads the proxy has for TCP. If `None`, as many as the cores allow.
    pub socket_threads: Option<u32>,
}

/// Locks `mutex` even if a thread panicked with it: aborting and freeing must always work.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
