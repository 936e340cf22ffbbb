//! A safe subset of libibverbs, opened at run time: a device, registered memory, and reliable
//! connections that write into a peer's memory.
//!
//! Forking is safe whether or not anyone has called `ibv_fork_init` (we never do): only whole
//! pages of our own are registered, and in a forked child every `Drop` here does nothing, since
//! the child's handles still name the parent's kernel objects.
//!
//! Listing devices takes a process-wide mutex inside libibverbs, and in its fork-safe mode so does
//! making or destroying any object. A child forked at such a moment would hang on its own first
//! call, so those calls run `between_forks`.
//!
//! This folder uses nothing else of the crate, so that tests/rdma/oracle can include it.

mod completions;
mod device;
mod queue_pair;
mod region;
pub(crate) mod sys;

use std::io;

pub(crate) use completions::{Completion, CompletionQueues};
pub(crate) use device::{Device, device_names};
pub(crate) use queue_pair::{Address, Path, QueuePair, QueuePairInfo, Transfer};
pub(crate) use region::{Access, Memory, MemoryRegion, Remote, locked_memory_limit};

/// Why a verbs call failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot load libibverbs ({0}); install rdma-core")]
    Library(String),
    #[error(
        "libibverbs does not list {0}; install its provider (ibverbs-providers), and in a \
         container pass /dev/infiniband"
    )]
    Unlisted(String),
    #[error(
        "cannot lock {bytes} more bytes under the locked-memory limit of {limit} bytes; raise \
         `ulimit -l` (Docker: --ulimit memlock=-1)"
    )]
    LockedMemory { bytes: usize, limit: u64 },
    #[error("{call}: {source}")]
    Call { call: &'static str, source: io::Error },
    #[error("a transfer failed: {why}")]
    Transfer { why: String, is_receive: bool },
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn last(call: &'static str) -> Self {
        Self::Call { call, source: io::Error::last_os_error() }
    }
}

fn never_block(descriptor: i32) -> Result<()> {
    // SAFETY: the call changes only the descriptor's flags.
    match unsafe { libc::fcntl(descriptor, libc::F_SETFL, libc::O_NONBLOCK) } {
        0 => Ok(()),
        _ => Err(Error::last("fcntl")),
    }
}

/// Checks a call that returns an error number, which some providers negate.
fn status(call: &'static str, code: i32) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::Call { call, source: io::Error::from_raw_os_error(code.abs()) }),
    }
}

/// Checks a call that returns null and sets `errno`.
fn created<T>(call: &'static str, object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(Error::last(call)) } else { Ok(object) }
}
