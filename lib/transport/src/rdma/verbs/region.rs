//! Registered memory: a GPU's, or whole pages of a mapping of our own that a forked child lacks.
//!
//! In fork-safe mode libibverbs hides from children every page that a region touches. Were a region
//! to share a page with the heap, a child would crash on its neighbours.

use std::{any::Any, ops::Range, os::fd::RawFd, ptr, slice, sync::Arc};

use allfold_os::{Process, between_forks};

use super::{Device, Error, Result, created, sys::*};

/// What a peer needs to write into a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Remote {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

impl Remote {
    pub(crate) fn at(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }
}

/// What may be done to a region besides reading it.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    /// Whether peers may write to it.
    pub(crate) is_exposed: bool,
    /// Whether the bus may reorder the device's writes, up to their completion. That is much
    /// faster on some hosts.
    pub(crate) is_relaxed: bool,
}

/// Bytes that can be registered, with whatever keeps them in place.
#[derive(Clone)]
pub(crate) struct Memory {
    pub(crate) start: *mut u8,
    pub(crate) bytes: usize,
    /// If they are a GPU's, which the CPU cannot touch: their dma-buf, if they have one.
    pub(crate) on_gpu: Option<Option<RawFd>>,
    pub(crate) _keeps: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the bytes belong to no thread.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

/// An address and a length, which are unmapped at the end.
struct Mapping(usize, usize, Process);

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.2.is_current() {
            // SAFETY: the mapping is ours. If a device still has it pinned, that keeps the pages.
            unsafe { libc::munmap(self.0 as *mut _, self.1) };
        }
    }
}

impl Memory {
    /// New, zeroed host memory.
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: asks for a fresh mapping, which the kernel rounds up to whole pages.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Error::last("mmap"));
        }
        let mapping = Arc::new(Mapping(start as usize, bytes, Process::current()));
        // SAFETY: the range is the mapping just made.
        if unsafe { libc::madvise(start, bytes, libc::MADV_DONTFORK) } != 0 {
            return Err(Error::last("madvise"));
        }
        Ok(Self { start: start.cast(), bytes, on_gpu: None, _keeps: mapping })
    }
}

/// Pinned bytes that one device may read and write.
pub(crate) struct MemoryRegion {
    device: Arc<Device>,
    memory: Memory,
    registration: *mut ibv_mr,
}

// SAFETY: a registration belongs to no thread, and never changes.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// A GPU's memory is registered by its dma-buf, or else by its address, which needs the module
    /// `nvidia-peermem`. Peers with its key may also read it, which is how it is flushed.
    pub(crate) fn new(device: &Arc<Device>, memory: &Memory, access: Access) -> Result<Self> {
        let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
        let needed = IBV_ACCESS_LOCAL_WRITE
            | flag(access.is_exposed, IBV_ACCESS_REMOTE_WRITE)
            | flag(memory.on_gpu.is_some(), IBV_ACCESS_REMOTE_READ);
        let wanted = needed | flag(access.is_relaxed, IBV_ACCESS_RELAXED_ORDERING);
        let (Device { library, newer, domain, .. }, start, bytes) =
            (&**device, memory.start, memory.bytes);
        // SAFETY: the memory stays until `drop` has deregistered it.
        let registration = between_forks(|| unsafe {
            match (memory.on_gpu.flatten().zip(newer.ibv_reg_dmabuf_mr), newer.ibv_reg_mr_iova2) {
                (Some((file, register)), _) => created(
                    "ibv_reg_dmabuf_mr",
                    register(*domain, 0, bytes, start as u64, file, wanted as i32),
                ),
                (None, Some(register)) => created(
                    "ibv_reg_mr",
                    register(*domain, start.cast(), bytes, start as u64, wanted),
                ),
                (None, None) => created(
                    "ibv_reg_mr",
                    library.ibv_reg_mr(*domain, start.cast(), bytes, needed as i32),
                ),
            }
        });
        let registration = registration.map_err(|error| blame_limit(error, bytes))?;
        Ok(Self { device: Arc::clone(device), memory: memory.clone(), registration })
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }

    /// False in a forked child.
    pub(crate) fn is_ours(&self) -> bool {
        self.device.is_ours()
    }

    pub(crate) fn remote(&self) -> Remote {
        // SAFETY: the registration is live.
        Remote { address: self.memory.start as u64, key: unsafe { (*self.registration).rkey } }
    }

    /// Some bytes of host memory. Until a completion has announced them, the device may still be changing them.
    pub(crate) fn get(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: `locate` checks the bounds.
        unsafe { slice::from_raw_parts(self.locate(&range), range.len()) }
    }

    /// Some bytes to fill. The device may read posted ones until their completion.
    pub(crate) fn get_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: `locate` checks the bounds, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.locate(&range), range.len()) }
    }

    pub(super) fn element(&self, range: Range<usize>) -> ibv_sge {
        // SAFETY: the registration is live.
        let lkey = unsafe { (*self.registration).lkey };
        ibv_sge { addr: self.locate(&range) as u64, length: range.len() as u32, lkey }
    }

    fn locate(&self, range: &Range<usize>) -> *mut u8 {
        assert!(
            range.start <= range.end && range.end <= self.memory.bytes,
            "{range:?} leaves its region"
        );
        self.memory.start.wrapping_add(range.start)
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the pages are still mapped. Once deregistered, the device refuses to touch them.
        self.device.tear_down(|verbs| unsafe {
            verbs.ibv_dereg_mr(self.registration);
            if self.memory.on_gpu.is_none() {
                // In fork-safe mode libibverbs has just let children inherit the pages.
                libc::madvise(self.memory.start.cast(), self.memory.bytes, libc::MADV_DONTFORK);
            }
        });
    }
}

/// The kernel answers ENOMEM at the limit, and EPERM when the limit is zero.
fn blame_limit(error: Error, bytes: usize) -> Error {
    match (&error, locked_memory_limit()) {
        (Error::Call { source, .. }, Some(limit))
            if matches!(source.raw_os_error(), Some(libc::ENOMEM | libc::EPERM)) =>
        {
            Error::LockedMemory { bytes, limit }
        }
        _ => error,
    }
}

/// This process's `ulimit -l` in bytes, if it has one.
pub(crate) fn locked_memory_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is a valid place for the answer.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}
