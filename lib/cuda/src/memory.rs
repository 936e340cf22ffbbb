//! Memory that kernels reach. Dropping a communicator's never waits for the device: see
//! [`crate::spares`].

use std::any::Any;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use allfold_os::{Descriptor, SharedMemory};
use cudarc::driver::sys::CU_MEMHOSTREGISTER_DEVICEMAP;

use crate::driver::output;
use crate::geometry::PAGE;
use crate::ipc::Plain;
use crate::spares::{Parks, Spares};
use crate::virtual_memory::{Mapping, Physical, exported};
use crate::{Gpu, Result};

/// Memory of any kind, with whatever keeps it in place.
pub(crate) struct Region {
    /// Where kernels find it.
    pub address: u64,
    pub bytes: usize,
    keeps: Box<dyn Any + Send + Sync>,
}

impl Region {
    pub(crate) fn new(address: u64, bytes: usize, keeps: impl Any + Send + Sync) -> Self {
        Self { address, bytes, keeps: Box::new(keeps) }
    }

    pub(crate) fn mapping(&self) -> Option<&Mapping> {
        self.keeps.downcast_ref()
    }

    pub(crate) fn pinned(&self) -> Option<&Pinned> {
        self.keeps.downcast_ref()
    }

    /// A dma-buf for all of it, which is whole pages of device memory.
    pub(crate) fn dma_buf(&self, gpu: &Gpu) -> Result<Descriptor> {
        const DMA_BUF: u32 = 1;
        // SAFETY: the range is ours, and the call makes a descriptor.
        unsafe {
            exported(gpu, |file| {
                gpu.driver.export_range(file, self.address, self.bytes, DMA_BUF, 0)
            })
        }
    }

    /// Device memory that only this rank uses.
    pub(crate) fn private(gpu: &Gpu, bytes: usize, virtual_memory: bool) -> Result<Self> {
        if let Some(mapping) = virtual_mapping(gpu, bytes, virtual_memory) {
            return Ok(mapping.into());
        }
        let plain = Plain::new(gpu, bytes)?;
        Ok(Self::new(plain.address, bytes, Parks::new(gpu, plain, bytes)))
    }
}

/// `None` if virtual memory is not `allowed`, or the driver gives none.
fn virtual_mapping(gpu: &Gpu, bytes: usize, allowed: bool) -> Option<Mapping> {
    allowed.then(|| Physical::new(gpu, bytes)?.map())?.ok()
}

impl From<Mapping> for Region {
    fn from(mapping: Mapping) -> Self {
        Self::new(mapping.address, mapping.bytes, mapping)
    }
}

impl From<Pinned> for Region {
    fn from(pinned: Pinned) -> Self {
        Self::new(pinned.address, pinned.len(), pinned)
    }
}

/// Device memory for a caller's buffers, which peers can map where the driver allows. Dropping
/// frees it, so no kernel may be using it then.
pub struct Allocation(Region);

impl Allocation {
    /// At least `bytes`, which must not be 0. Without `virtual_memory` no peer can map it.
    pub fn new(gpu: &Gpu, bytes: usize, virtual_memory: bool) -> Result<Self> {
        let Some(mapping) = virtual_mapping(gpu, bytes, virtual_memory) else {
            let plain = Plain::new(gpu, bytes)?;
            return Ok(Self(Region::new(plain.address, bytes, plain)));
        };
        // Enabling peer access does not cover virtual memory. A GPU that is refused can still copy
        // it.
        gpu.peers()?.into_iter().for_each(|device| drop(mapping.allow(device)));
        Ok(Self(mapping.into()))
    }

    /// Its first byte.
    pub fn start(&self) -> NonNull<u8> {
        NonNull::new(self.0.address as *mut u8).expect("the driver has allocated it")
    }
}

/// Whole pages of host memory that a GPU or another process may be writing too.
#[derive(Clone)]
pub(crate) struct Pages {
    mapping: Arc<SharedMemory>,
    offset: usize,
    len: usize,
}

impl Pages {
    pub(crate) fn new(len: usize) -> Result<Self> {
        Self::of_segment(&SharedMemory::new(len.next_multiple_of(PAGE as usize))?)
    }

    /// A second mapping of a new segment, which holds no descriptor open.
    fn of_segment(segment: &SharedMemory) -> Result<Self> {
        let mapping = SharedMemory::map(segment.descriptor().expect("a new segment has one"))?;
        Ok(Self { mapping: Arc::new(mapping), offset: 0, len: segment.len() })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The whole mapping. Pages that were made anew start where it does.
    pub(crate) fn mapping(&self) -> &Arc<SharedMemory> {
        &self.mapping
    }

    /// The `len` bytes at `offset`, which need not be whole pages.
    pub(crate) fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self { mapping: Arc::clone(&self.mapping), offset: self.offset + offset, len }
    }

    /// The start of `len` bytes at `offset`.
    pub(crate) fn bytes(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.len);
        self.mapping.as_ptr().wrapping_add(self.offset + offset)
    }

    /// The `count` words at `offset`.
    pub(crate) fn words(&self, offset: usize, count: usize) -> &[AtomicU32] {
        assert!(offset.is_multiple_of(4));
        // SAFETY: in bounds and aligned, and these words are only ever accessed whole.
        unsafe { std::slice::from_raw_parts(self.bytes(offset, 4 * count).cast(), count) }
    }

    pub(crate) fn word(&self, offset: usize) -> &AtomicU32 {
        &self.words(offset, 1)[0]
    }

    pub(crate) fn long_word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: as for `words`.
        unsafe { AtomicU64::from_ptr(self.bytes(offset, 8).cast()) }
    }

    /// # Safety
    /// Nothing else is using these bytes.
    pub(crate) unsafe fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is in bounds, and the rest is the caller's promise.
        unsafe {
            self.bytes(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }
}

/// Pages that the driver has pinned. Dropping them waits for the device.
///
/// The mapping is ours, not the driver's, which would take it from under our threads when the
/// program resets the device or exits.
pub(crate) struct PinnedPages {
    gpu: Gpu,
    pages: Pages,
    /// Where kernels find them.
    pub address: u64,
    is_pinned: AtomicBool,
}

impl PinnedPages {
    fn new(gpu: &Gpu, pages: Pages) -> Result<Self> {
        let _inside = gpu.enter()?;
        let host = pages.bytes(0, pages.len);
        // SAFETY: the range lies in the mapping, which is kept.
        unsafe { gpu.driver.pin(host, pages.len, CU_MEMHOSTREGISTER_DEVICEMAP) }?;
        let mut pinned = Self { gpu: gpu.clone(), pages, address: 0, is_pinned: true.into() };
        // SAFETY: the pointer is to a local, and the memory is pinned.
        pinned.address =
            output(0, |address| unsafe { gpu.driver.pinned_address(address, host, 0) })?;
        Ok(pinned)
    }

    /// Unpins them or pins them again, unless kernels might then find them at another address.
    /// Unpinning waits for the device.
    pub(crate) fn set_pinned(&self, pinned: bool) -> Result<()> {
        let host = self.bytes(0, 0);
        if host as u64 != self.address || self.is_pinned.load(Relaxed) == pinned {
            return Ok(());
        }
        let (driver, _inside) = (self.gpu.driver, self.gpu.enter()?);
        // SAFETY: the range lies in the mapping, and only this value pins it.
        unsafe {
            if pinned {
                driver.pin(host, self.len(), CU_MEMHOSTREGISTER_DEVICEMAP)
            } else {
                driver.unpin(host)
            }
        }?;
        self.is_pinned.store(pinned, Relaxed);
        Ok(())
    }
}

impl Deref for PinnedPages {
    type Target = Pages;

    fn deref(&self) -> &Pages {
        &self.pages
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        if !*self.is_pinned.get_mut() {
            return;
        }
        let host = self.bytes(0, 0);
        // SAFETY: this value pinned the memory.
        let _ = self.gpu.enter().and_then(|_inside| unsafe { self.gpu.driver.unpin(host) });
    }
}

/// Host memory, zeroed at first, that the GPU reads and writes too. Dropping it does not call the
/// driver.
pub(crate) struct Pinned {
    pages: ManuallyDrop<PinnedPages>,
    /// Whether no other process has it, so that it can serve again.
    is_private: bool,
}

impl Pinned {
    pub(crate) fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        let len = len.next_multiple_of(PAGE as usize);
        let spare = Spares::with(gpu, |spares| spares.take_pinned(len));
        // SAFETY: nothing else uses a spare.
        let spare = spare.inspect(|pages| unsafe { pages.bytes(0, len).write_bytes(0, len) });
        let pages = spare.map_or_else(|| PinnedPages::new(gpu, Pages::new(len)?), Ok)?;
        Ok(Self { pages: ManuallyDrop::new(pages), is_private: true })
    }

    /// Pins all of a new segment that other processes are to map too.
    pub(crate) fn of_segment(gpu: &Gpu, segment: &SharedMemory) -> Result<Self> {
        Self::of_shared(gpu, &Pages::of_segment(segment)?.mapping, 0, segment.len())
    }

    /// Pins whole pages of a segment that other processes may map too.
    pub(crate) fn of_shared(
        gpu: &Gpu,
        shared: &Arc<SharedMemory>,
        offset: usize,
        len: usize,
    ) -> Result<Self> {
        if offset + len > shared.len() {
            return Err(allfold_bootstrap::Error::Invalid(
                "a peer's shared memory is too short".into(),
            )
            .into());
        }
        let pages = PinnedPages::new(gpu, Pages { mapping: Arc::clone(shared), offset, len })?;
        Ok(Self { pages: ManuallyDrop::new(pages), is_private: false })
    }
}

impl Deref for Pinned {
    type Target = PinnedPages;

    fn deref(&self) -> &PinnedPages {
        &self.pages
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the field.
        let pages = unsafe { ManuallyDrop::take(&mut self.pages) };
        if !pages.is_pinned.load(Relaxed) {
            return;
        }
        let len = pages.len();
        Spares::with(&pages.gpu.clone(), |spares| match self.is_private {
            true => spares.keep_pinned(pages),
            false => spares.park(pages, len),
        });
    }
}
