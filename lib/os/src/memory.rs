//! Memory that processes of one host share.
//!
//! A segment is an anonymous file, so it needs no `/dev/shm` and a crash leaves nothing behind. Its
//! size is sealed, so that no peer can make our accesses fault, and forked children do not inherit
//! the mapping.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    ptr,
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    io::Errno,
    mm::{self, Advice, MapFlags, ProtFlags},
    process::{Resource, getrlimit},
};

use crate::{Descriptor, Error, Process, Result, fork::between_forks};

/// A mapping of a shared segment, aligned to a page and at first full of zeros.
#[derive(Debug)]
pub struct SharedMemory {
    start: *mut u8,
    len: usize,
    file: Option<Descriptor>,
    owner: Process,
}

// SAFETY: the mapping belongs to no thread, and its bytes are reached only through raw pointers.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Makes and maps a segment. Its pages are allocated when first touched.
    pub fn new(bytes: usize) -> Result<Self> {
        let refused = |error| Error::new(format!("make {bytes} bytes of shared memory"), error);
        // Past this limit `ftruncate` would raise SIGXFSZ, which ends the process.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| bytes as u64 > limit) {
            return Err(refused(Errno::FBIG.into()));
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = Descriptor::open(|| fs::memfd_create(c"allfold", flags)).map_err(refused)?;
        rustix::io::retry_on_intr(|| fs::ftruncate(&file, bytes as u64))
            .and_then(|()| {
                fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            })
            .map_err(|error| refused(error.into()))?;
        let mut memory = Self::map(file.as_fd())?;
        memory.file = Some(file);
        Ok(memory)
    }

    /// Maps the whole of a segment that a peer made. The descriptor may be closed afterwards.
    pub fn map(file: BorrowedFd<'_>) -> Result<Self> {
        if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(Error::new(
                "map a peer's file",
                io::Error::other("it is not sealed memory"),
            ));
        }
        let status = fs::fstat(file).map_err(|error| Error::new("measure a segment", error))?;
        Self::mapping(status.st_size as usize, Some(file))
    }

    /// Makes memory that a device may share but no peer can map, which takes no descriptor.
    pub fn anonymous(bytes: usize) -> Result<Self> {
        Self::mapping(bytes, None)
    }

    fn mapping(len: usize, file: Option<BorrowedFd<'_>>) -> Result<Self> {
        let refused = |error| Error::new(format!("map {len} bytes of shared memory"), error);
        let owner = Process::current();
        between_forks(|| {
            let (anywhere, access) = (ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
            // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
            let start = unsafe {
                match file {
                    Some(file) => mm::mmap(anywhere, len.max(1), access, MapFlags::SHARED, file, 0),
                    None => mm::mmap_anonymous(anywhere, len.max(1), access, MapFlags::SHARED),
                }
            }?;
            let memory = Self { start: start.cast(), len, file: None, owner };
            // SAFETY: the range is the mapping just made.
            unsafe { mm::madvise(start, len.max(1), Advice::LinuxDontFork) }?;
            Ok::<_, Errno>(memory)
        })
        .map_err(refused)
    }

    /// The first byte. It is not mapped in a forked child.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The descriptor to send to peers, if this mapping came from [`SharedMemory::new`].
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // In a child the addresses are free, and may be something else's by now.
        if self.owner.is_current() {
            // SAFETY: `self` owns the mapping.
            let _ = unsafe { mm::munmap(self.start.cast(), self.len.max(1)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_could_shrink_is_not_mapped() {
        let file = std::fs::File::open(std::env::current_exe().unwrap()).unwrap();
        let refusal = SharedMemory::map(file.as_fd()).unwrap_err();
        assert!(refusal.to_string().contains("not sealed"), "{refusal}");
    }
}
