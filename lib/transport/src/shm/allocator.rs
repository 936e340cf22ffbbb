//! Host memory that the other ranks of a domain can map, so that they read it without a copy.
//!
//! The allocator belongs to the process, not to a communicator. Each allocation is a segment of its
//! own, which a worker passes to a peer with the first zero-copy send from it.

use std::{
    any::Any,
    collections::BTreeMap,
    ptr::NonNull,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering},
    },
};

use allfold_bootstrap::{Error, Result};
use allfold_os::{Descriptor, PerProcess, SharedMemory, inheritance, lock};
use rustix::fs::{FallocateFlags, fallocate};

use super::mappings::Importer;

pub(crate) struct Allocation {
    /// Never reused in this process.
    pub(super) id: u64,
    pub(crate) memory: SharedMemory,
    /// The peers that must be told to unmap it.
    pub(super) importers: Mutex<Vec<Importer>>,
    /// What keeps it registered with adapters.
    pub(crate) registrations: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

/// By address.
type Allocations = BTreeMap<usize, Arc<Allocation>>;

static ALLOCATIONS: PerProcess<Mutex<Allocations>> = PerProcess::new();

/// Counts changes to [`ALLOCATIONS`], so that workers can keep a copy and take no lock.
static VERSION: AtomicU64 = AtomicU64::new(0);

pub(super) fn allocations() -> MutexGuard<'static, Allocations> {
    lock(ALLOCATIONS.get())
}

/// Relaxed is enough: whoever holds a pointer got it after the change that made it valid.
#[inline]
pub(super) fn version() -> u64 {
    VERSION.load(Ordering::Relaxed)
}

/// Allocates zeroed, page-aligned memory that ranks of the same domain read in place.
///
/// Each allocation holds one descriptor, and a forked child gets a copy of it.
pub fn allocate(bytes: usize) -> Result<NonNull<u8>> {
    // A segment gets its pages on first touch, so the kernel would grant any size and kill us
    // later.
    let system = rustix::system::sysinfo();
    let most = (system.totalram + system.totalswap) as usize * system.mem_unit as usize;
    if bytes > most {
        let action = format!("allocate {bytes} bytes on a host that has {most}");
        return Err(Error::system(action, rustix::io::Errno::NOMEM));
    }
    let memory = SharedMemory::new(bytes.max(1))?;
    inheritance::bequeath(&memory)?;
    let start = NonNull::new(memory.as_ptr()).expect("a mapping is never at address 0");
    let mut allocations = allocations();
    let id = VERSION.fetch_add(1, Ordering::Relaxed);
    allocations.insert(
        start.addr().get(),
        Arc::new(Allocation {
            id,
            memory,
            importers: Mutex::default(),
            registrations: Mutex::default(),
        }),
    );
    Ok(start)
}

/// The allocation that holds all these bytes, if one does, and their offset in it.
pub(crate) fn allocation_of(start: *const u8, bytes: usize) -> Option<(Arc<Allocation>, usize)> {
    let allocations = allocations();
    let (base, allocation) = allocations.range(..=start.addr()).next_back()?;
    let offset = start.addr() - base;
    (offset + bytes <= allocation.memory.len()).then(|| (Arc::clone(allocation), offset))
}

/// The file of the allocation that holds all these bytes, if one does, and their offset in it.
pub fn export(start: *const u8, bytes: usize) -> Option<(Descriptor, usize)> {
    let (allocation, offset) = allocation_of(start, bytes)?;
    Some((Descriptor::duplicate(allocation.memory.descriptor()?).ok()?, offset))
}

/// Frees what [`allocate`] returned, at once and in every peer; a forked child keeps its copy.
/// Does nothing and returns false for any other pointer, which in a forked child is every pointer
/// of its parent.
///
/// # Safety
/// Nothing uses the memory any more.
pub unsafe fn free(start: *mut u8) -> bool {
    let Some(allocation) = allocations().remove(&start.addr()) else { return false };
    VERSION.fetch_add(1, Ordering::Relaxed);
    inheritance::withdraw(&allocation.memory);
    lock(&allocation.registrations).clear();
    if let Some(file) = allocation.memory.descriptor() {
        // This frees the pages now, however late the peers unmap them. If it fails, the pages go
        // with the last mapping.
        let length = allocation.memory.len().next_multiple_of(rustix::param::page_size()) as u64;
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::io::retry_on_intr(|| fallocate(file, hole, 0, length));
    }
    for importer in lock(&allocation.importers).drain(..) {
        importer.recall(allocation.id);
    }
    true
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write, pipe};

    use super::{allocate, free};

    #[test]
    fn a_child_reads_an_allocation_and_cannot_change_or_free_its_parents() {
        let start = allocate(10_000).unwrap().as_ptr();
        // SAFETY: the accesses are in bounds, and the child leaves by `_exit`.
        unsafe {
            start.add(9999).write_volatile(7);
            let child = libc::fork();
            if child == 0 {
                let seen = start.add(9999).read_volatile();
                start.add(9999).write_volatile(8);
                libc::_exit(i32::from(seen != 7 || free(start)));
            }
            let mut status = -1;
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
            assert_eq!(start.add(9999).read_volatile(), 7);
            assert!(free(start) && !free(start));
        }
    }

    #[test]
    fn a_child_keeps_the_contents_of_what_its_parent_frees() {
        let start = allocate(10_000).unwrap().as_ptr();
        let (mut freed, mut tell) = pipe().unwrap();
        // SAFETY: the accesses are in bounds, and the child leaves by `_exit`.
        unsafe {
            start.add(9999).write_volatile(7);
            let child = libc::fork();
            if child == 0 {
                drop(tell);
                let told = freed.read_exact(&mut [0]).is_ok();
                libc::_exit(i32::from(!told || start.add(9999).read_volatile() != 7));
            }
            assert!(free(start));
            tell.write_all(&[0]).unwrap();
            let mut status = -1;
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
    }
}
