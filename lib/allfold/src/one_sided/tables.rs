//! What a communicator keeps for one-sided calls, from the first of them on.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32},
    },
    time::Instant,
};

use allfold_bootstrap::Bootstrap;
use allfold_cuda::MappedWindow;
use allfold_os::{SharedMemory, lock};
use allfold_plan::{Memory, Wait};

use super::relay::Relay;

/// Tells a window from all others that its process has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowId(pub u32);

pub(super) struct Registered {
    /// The same on all ranks.
    pub(super) number: u32,
    pub(super) memory: Memory,
    /// By rank: the bytes of its part, and where that is mapped here, or 0.
    pub(super) parts: Vec<(usize, usize)>,
    pub(super) on_gpu: Mutex<Option<MappedWindow>>,
    pub(super) _on_host: Vec<SharedMemory>,
}

pub(crate) struct OneSided {
    pub(super) relay: Arc<Relay>,
    pub(super) registrations: AtomicU32,
    /// By kind of memory: whether there has been such a window.
    pub(super) has_had: [AtomicBool; 2],
    /// Whether a wait for signals has been queued on the GPU.
    pub(super) has_gpu_waits: AtomicBool,
    pub(super) windows: Mutex<HashMap<WindowId, Arc<Registered>>>,
    /// The host's calls that are held up, for the watcher.
    pub(super) waits: Mutex<Vec<(Wait, Instant)>>,
    /// By peer: the bytes that the host's calls have put, and the nanoseconds that they have waited.
    pub(crate) traffic: Mutex<BTreeMap<u32, [u64; 2]>>,
}

impl OneSided {
    pub(crate) fn new(bootstrap: &Bootstrap) -> Self {
        let (registrations, has_had, has_gpu_waits, windows, waits, traffic) = Default::default();
        Self {
            relay: Relay::new(bootstrap),
            registrations,
            has_had,
            has_gpu_waits,
            windows,
            waits,
            traffic,
        }
    }

    pub(crate) fn waits(&self) -> Vec<(Wait, Instant)> {
        lock(&self.waits).clone()
    }

    /// Whether something that `peer` sent before it left may still reach a wait.
    pub(crate) fn is_draining(&self, peer: u32, memory: Memory) -> bool {
        self.relay.is_draining(peer, memory)
    }

    pub(crate) fn close(&self) {
        self.relay.close();
    }
}
