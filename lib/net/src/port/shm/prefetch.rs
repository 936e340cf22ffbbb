//! Moving cache lines ahead of time.
//!
//! A cell or block that is about to be reused is still in its last reader's cache. Getting it back
//! takes as long as the message's own trip, unless that is done during the wait for an answer.

pub(super) const CACHE_LINE: usize = 64;

#[inline(always)]
pub(super) fn for_writing(start: *const u8, bytes: usize) {
    for _line in (0..bytes).step_by(CACHE_LINE).map(|offset| start.wrapping_add(offset)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch changes nothing and never faults.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
        }
    }
}

#[inline(always)]
pub(super) fn for_reading(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing and never faults.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}

/// Sends lines that were just written to the cache that all cores share, where a reader finds them
/// sooner than in ours. Only some of Intel's processors do; for the others this is a no-op.
#[inline(always)]
pub(super) fn for_others(start: *const u8, bytes: usize) {
    for _line in (0..bytes).step_by(CACHE_LINE).map(|offset| start.wrapping_add(offset)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a hint changes nothing and never faults.
        unsafe {
            std::arch::asm!("cldemote [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
        }
    }
}
