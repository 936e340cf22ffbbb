//! The memory that the proxy's mailboxes and buffers are cut from. It lasts as long as the
//! communicator.

use std::sync::{Arc, Mutex, OnceLock};

use allfold_transport::{DeviceMemory, Region, Worker};

use crate::memory::{self, Pages};
use crate::{Result, lock};

pub(super) enum Storage {
    Host(Pages),
    /// For [GPUDirect](super::gpu_direct).
    Gpu(Arc<DeviceMemory>),
}

pub(super) struct Arena {
    pub storage: Storage,
    /// Where kernels find it, once the driver has pinned it.
    pub address: OnceLock<u64>,
    pub memory: Option<memory::Region>,
}

impl Arena {
    pub(super) fn len(&self) -> usize {
        match &self.storage {
            Storage::Host(pages) => pages.len(),
            Storage::Gpu(memory) => memory.bytes,
        }
    }

    pub(super) fn is_on_gpu(&self) -> bool {
        matches!(self.storage, Storage::Gpu(_))
    }

    /// Only for one in host memory.
    pub(super) fn pages(&self) -> &Pages {
        let Storage::Host(pages) = &self.storage else {
            panic!("the CPU cannot reach a GPU's arena")
        };
        pages
    }

    pub(super) fn register(&self, worker: &mut Worker) -> Result<Region> {
        Ok(match &self.storage {
            Storage::Host(pages) => worker.register(pages.mapping()),
            Storage::Gpu(memory) => worker.register_device(memory),
        }?)
    }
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
        match &self.arena.storage {
            Storage::Host(pages) => pages.bytes(self.offset, self.bytes),
            Storage::Gpu(memory) => (memory.address as *mut u8).wrapping_add(self.offset),
        }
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
        let region = arena.register(worker)?;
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
            (offset < arena.len()).then_some(offset)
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
