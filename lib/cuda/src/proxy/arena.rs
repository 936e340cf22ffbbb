//! The memory that the proxy's mailboxes and buffers are cut from. It lasts as long as the
//! communicator.

use std::sync::{Arc, Mutex, OnceLock};

use allfold_transport::{Region, Worker};

use crate::memory::{self, Pages};
use crate::{Result, lock};

pub(super) struct Arena {
    pub pages: Pages,
    /// Where kernels find it, once the driver has pinned it.
    pub address: OnceLock<u64>,
    pub memory: Option<memory::Region>,
}

/// Some bytes of an arena.
#[derive(Clone)]
pub(super) struct Buffer {
    pub arena: Arc<Arena>,
    pub offset: usize,
    pub bytes: usize,
}

impl Buffer {
    /// Where kernels find it, once they can.
    pub(super) fn address(&self) -> Option<u64> {
        self.arena.address.get().map(|start| start + self.offset as u64)
    }

    /// Where the transport says that a put into its first byte has landed.
    pub(super) fn start(&self) -> *mut u8 {
        self.arena.pages.bytes(self.offset, self.bytes)
    }
}

/// Every arena that kernels send from.
pub(super) type Arenas = Mutex<Vec<Arc<Arena>>>;

/// The arenas that one stripe's worker has registered.
#[derive(Default)]
pub(super) struct Registered(Vec<(Arc<Arena>, Region)>);

impl Registered {
    pub(super) fn region(&mut self, arena: &Arc<Arena>, worker: &mut Worker) -> Result<Region> {
        if let Some((_, region)) = self.0.iter().find(|(known, _)| Arc::ptr_eq(known, arena)) {
            return Ok(*region);
        }
        let region = worker.register(arena.pages.mapping())?;
        self.0.push((Arc::clone(arena), region));
        Ok(region)
    }

    /// The region and offset of an address that a kernel has posted.
    pub(super) fn locate(
        &mut self,
        address: u64,
        all: &Arenas,
        worker: &mut Worker,
    ) -> Result<(Region, usize)> {
        let offset_in = |arena: &Arena| {
            let offset = address.checked_sub(*arena.address.get()?)? as usize;
            (offset < arena.pages.len()).then_some(offset)
        };
        if let Some(found) = self.0.iter().find_map(|(it, region)| Some((*region, offset_in(it)?)))
        {
            return Ok(found);
        }
        let found = lock(all).iter().find_map(|it| Some((Arc::clone(it), offset_in(it)?)));
        let (arena, offset) = found.expect("our kernels send from their slots");
        Ok((self.region(&arena, worker)?, offset))
    }
}
