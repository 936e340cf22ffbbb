//! Telling memory that the GPU must move from memory that the CPU can.

use std::ops::Range;

use cudarc::driver::sys::CUpointer_attribute;

use crate::driver::{Driver, code};

/// Whether an address is in device, managed or pinned memory. This never initialises CUDA.
///
/// The driver does not know every such address: not a graph's allocation before the graph has been
/// launched, and none once a kernel has faulted. But the CPU cannot read those either.
#[inline]
pub fn is_stream_ordered(address: *const u8) -> bool {
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE as u32;
    // The query for a single attribute fails on pageable memory, which takes ten times as long.
    let Some(query) = Driver::get().and_then(|driver| driver.pointer_attributes) else {
        return false;
    };
    let mut memory_type = 0;
    // SAFETY: the driver only looks the address up, and writes to a local.
    match unsafe { query(1, &attribute, &(&raw mut memory_type), address as u64) } {
        0 if memory_type != 0 => true,
        code::NOT_INITIALIZED | code::STUB_LIBRARY | code::NO_DEVICE => false,
        _ => !is_readable(address),
    }
}

/// The addresses of the allocation that holds `address`, if the driver knows of one.
pub fn allocation_around(address: *const u8) -> Option<Range<usize>> {
    let (mut start, mut bytes) = (0, 0);
    // SAFETY: the driver only looks the address up, and writes to locals.
    let status = unsafe { Driver::get()?.allocation_of?(&mut start, &mut bytes, address as u64) };
    (status == 0).then(|| start as usize..start as usize + bytes)
}

/// Has the kernel read the word that holds the address, which fails where the CPU would fault.
fn is_readable(address: *const u8) -> bool {
    let word = address.map_addr(|address| address & !3);
    let requeue = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: it compares the word with 0, and then wakes and moves no waiter.
    let result = unsafe { libc::syscall(libc::SYS_futex, word, requeue, 0, 0_usize, word, 0) };
    result >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;

    #[test]
    fn reserved_addresses_are_told_from_memory_with_any_contents() {
        const PAGE: usize = 64 << 10;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let map = |access| {
            // SAFETY: a new mapping disturbs nothing.
            unsafe { libc::mmap(ptr::null_mut(), PAGE, access, flags, -1, 0) }.cast::<u8>()
        };
        let (reserved, untouched) = (map(libc::PROT_NONE), map(libc::PROT_READ));
        for offset in [0, 1, PAGE - 1] {
            assert!(!is_readable(reserved.wrapping_add(offset)));
            assert!(is_readable(untouched.wrapping_add(offset)));
        }
        assert!(is_readable(b"constant".as_ptr()) && is_readable([0, 7].as_ptr()));
    }
}
