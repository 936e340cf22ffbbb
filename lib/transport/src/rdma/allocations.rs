//! Sending straight from the [allocator's](crate::allocate) memory.
//!
//! That is the one kind of caller's memory which can stay registered: it is whole pages that a
//! forked child lacks, and its end is known. A registration is kept with its allocation, so that
//! freeing unpins the pages at once, and goes with its worker too.

use std::sync::{Arc, Weak};

use allfold_os::{Process, lock};

use super::{
    endpoint::InPlace,
    pool::{Pool, Registered},
    verbs::Memory,
};
use crate::shm::{Allocation, allocation_of};

pub(super) struct Allocations {
    /// Each with its registration, unless that was refused.
    known: Vec<(Weak<Allocation>, Option<Weak<Registered>>)>,
    owner: Process,
}

impl Allocations {
    pub(super) fn new() -> Self {
        Self { known: Vec::new(), owner: Process::current() }
    }

    /// The registration of the allocation that holds `payload`, if there is or can be one.
    pub(super) fn find(&mut self, payload: &[u8], pool: &Pool) -> InPlace {
        let (allocation, offset) = allocation_of(payload.as_ptr(), payload.len())?;
        if let Some((_, registered)) =
            self.known.iter().find(|it| it.0.as_ptr() == Arc::as_ptr(&allocation))
        {
            return Some((registered.as_ref()?.upgrade()?, offset));
        }
        let (start, bytes) = (allocation.memory.as_ptr(), allocation.memory.len());
        let memory = Memory { start, bytes, on_gpu: None, _keeps: Arc::clone(&allocation) as _ };
        let registered = pool.register(&memory, false).map(Arc::new);
        let registered = registered
            .inspect_err(|why| tracing::info!("a buffer is copied on its way over RDMA: {why}"))
            .ok();
        self.known.retain(|(allocation, _)| allocation.strong_count() > 0);
        self.known.push((Arc::downgrade(&allocation), registered.as_ref().map(Arc::downgrade)));
        lock(&allocation.registrations).extend(registered.clone().map(|it| it as _));
        Some((registered?, offset))
    }
}

impl Drop for Allocations {
    fn drop(&mut self) {
        for (allocation, ours) in self.known.iter().filter(|_| self.owner.is_current()) {
            if let Some((allocation, ours)) = allocation.upgrade().zip(ours.as_ref()) {
                lock(&allocation.registrations)
                    .retain(|it| !std::ptr::addr_eq(Arc::as_ptr(it), ours.as_ptr()));
            }
        }
    }
}
