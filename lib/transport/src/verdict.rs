//! From trouble with a peer to the job's failure, with the right rank named.

use std::{
    fmt::Display,
    thread,
    time::{Duration, Instant},
};

use allfold_bootstrap::{Bootstrap, Cause, Failure};

/// The result of using a worker. The failure is the job's: every rank has been told of it.
pub type Outcome<T> = std::result::Result<T, Box<Failure>>;

/// A connection also breaks when its peer gives up over a third rank, and the control plane knows
/// which rank that is. This is how long the control plane has to say so.
const GRACE: Duration = Duration::from_secs(2);
const GLANCE: Duration = Duration::from_millis(1);

/// This process lacks something, such as memory or descriptors.
#[cold]
pub(crate) fn local(bootstrap: &Bootstrap, error: impl Display) -> Box<Failure> {
    lacking(bootstrap, bootstrap.rank(), error)
}

/// The process of `rank` lacks something.
#[cold]
pub(crate) fn lacking(bootstrap: &Bootstrap, rank: u32, error: impl Display) -> Box<Failure> {
    bootstrap.blame(Cause::Local, rank, format!("{}: {error}", bootstrap.describe(rank)))
}

#[cold]
pub(crate) fn no_memory(bootstrap: &Bootstrap, bytes: usize) -> Box<Failure> {
    local(bootstrap, format_args!("no memory for a message of {bytes} bytes"))
}

#[cold]
pub(crate) fn left(bootstrap: &Bootstrap, peer: u32) -> Box<Failure> {
    let message = format!(
        "{} left the communicator while rank {} still needed it",
        bootstrap.describe(peer),
        bootstrap.rank()
    );
    bootstrap.blame(Cause::Left, peer, message)
}

/// The connection to `peer` has ended. Blocks until the control plane explains why, or has had its
/// time to do so.
#[cold]
pub(crate) fn lost(bootstrap: &Bootstrap, peer: u32, reason: &str) -> Box<Failure> {
    let start = Instant::now();
    while !bootstrap.has_failed() && !bootstrap.has_left(peer) && start.elapsed() < GRACE {
        thread::sleep(GLANCE);
    }
    if bootstrap.has_left(peer) {
        return left(bootstrap, peer);
    }
    garbled(bootstrap, peer, reason)
}

/// What came from `peer` is nonsense, which no other event can explain.
#[cold]
pub(crate) fn garbled(bootstrap: &Bootstrap, peer: u32, reason: &str) -> Box<Failure> {
    let message = format!(
        "rank {} lost its link to {}: {reason}",
        bootstrap.rank(),
        bootstrap.describe(peer)
    );
    bootstrap.blame(Cause::Silent, peer, message)
}
