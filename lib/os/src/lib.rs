//! What a library needs in order to live in other people's processes: a guard against `fork`, and
//! descriptors, shared memory and threads that keep out of the program's way.
//!
//! The crate reads no environment variable, installs no signal handler and makes no file.

mod background;
mod clock;
mod error;
mod fork;
pub mod inheritance;
mod memory;
mod snapshot;
mod standard_streams;

pub use background::{lock, spawn_background};
pub use clock::now;
pub use error::{Error, Result};
pub use fork::{Descriptor, PerProcess, Process, between_forks};
pub use memory::SharedMemory;
pub use standard_streams::above_standard_streams;
