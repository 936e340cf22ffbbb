//! Loom's stand-ins for `lib/net/src/port/shm/sync.rs`.

pub(crate) use loom::{
    cell::UnsafeCell as Guarded,
    sync::atomic::{AtomicU32, Ordering, fence},
};

/// So few that three messages wrap the ring.
pub(crate) const CELLS: u32 = 2;
