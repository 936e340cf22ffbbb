//! The one list of what ranks send each other notices about.

use serde::{Deserialize, Serialize};

use crate::TrafficClass;

/// The subject of a notice. Each topic has one type of message and one handler, which belong to the
/// code that is named here. A change to this list raises the wire version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Topic {
    /// The three-phase commit that ends set-up: [`Bootstrap::commit`](crate::Bootstrap::commit).
    Commit,
    /// Comparing calls and reporting stalls: the watcher in `allfold`.
    Watch,
    /// The id of a communicator that is made from this one: splitting and shrinking in `allfold`.
    Invitation,
    /// The colours of a split of a revoked communicator: splitting in `allfold`.
    Colours,
    /// Questions from `allfold status`, and their answers: the inspector in `allfold`.
    Status,
    /// Where a rank's windows are, and waking its progress thread: one-sided calls in `allfold`.
    Windows,
    /// Mapping and unmapping memory for a peer's kernels: the mapper in `allfold-cuda`.
    GpuMapping,
    /// Mapping and unmapping host buffers for zero-copy sends: `allfold-transport`.
    HostMapping(TrafficClass),
    /// Waking a worker that sleeps in `poll`: `allfold-transport`.
    Doorbell(TrafficClass),
}
