//! What a forked child gets of the allocator's memory: a private view at the same address.
//!
//! Safe code and Python arrays point into that memory, so a child must be able to read it without
//! a fault and write it without reaching its parent. Pages that the child has not written go on
//! showing the parent's contents.

use std::{
    collections::BTreeMap,
    os::fd::{AsRawFd, BorrowedFd, RawFd},
    sync::{Mutex, PoisonError},
};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{
    Error, Result, SharedMemory,
    fork::{between_forks, forks},
};

struct Mapping {
    len: usize,
    file: RawFd,
    forks_before: u64,
}

/// By address. It is locked only between forks, so a child finds it free.
static MAPPINGS: Mutex<BTreeMap<usize, Mapping>> = Mutex::new(BTreeMap::new());

/// Has children inherit `memory`, until [`withdraw`] is called for it.
pub(super) fn bequeath(memory: &SharedMemory) -> Result<()> {
    let (start, len) = (memory.as_ptr(), memory.len());
    let file = memory.descriptor().expect("an allocation keeps its descriptor").as_raw_fd();
    between_forks(|| {
        // SAFETY: the range is the mapping. Inheriting it keeps the addresses for the private view.
        unsafe { mm::madvise(start.cast(), len, Advice::LinuxDoFork) }
            .map_err(|error| Error::system("let children inherit an allocation", error))?;
        let mut mappings = MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner);
        mappings.insert(start.expose_provenance(), Mapping { len, file, forks_before: forks() });
        Ok(())
    })
}

/// To be called before the memory is dropped. Returns whether a child may have a view of it.
pub(super) fn withdraw(memory: &SharedMemory) -> bool {
    between_forks(|| {
        // SAFETY: the range is the mapping. If this fails, a child inherits pages it never uses.
        let _ = unsafe { mm::madvise(memory.as_ptr().cast(), memory.len(), Advice::LinuxDontFork) };
        let mut mappings = MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner);
        mappings.remove(&memory.as_ptr().addr()).is_some_and(|one| one.forks_before != forks())
    })
}

/// For the child's fork handler, before it closes the descriptors. It neither allocates nor frees.
pub(crate) fn privatise_allocations() {
    let Ok(mut mappings) = MAPPINGS.try_lock() else { return };
    for (&start, &Mapping { len, file, .. }) in mappings.iter() {
        let start = std::ptr::with_exposed_provenance_mut(start);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the descriptor is open, and the range is our own mapping of it. If the system
        // has no memory for a private view, a read-only one at least spares the parent.
        unsafe {
            let (access, file) = (ProtFlags::READ | ProtFlags::WRITE, BorrowedFd::borrow_raw(file));
            if mm::mmap(start, len, access, flags, file, 0).is_err() {
                let _ = mm::mmap(start, len, ProtFlags::READ, flags, file, 0);
            }
        }
    }
    std::mem::forget(std::mem::take(&mut *mappings));
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write, pipe};

    use crate::{allocate, free};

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
