//! Loads and stores of up to 16 bytes, which the wider x86 registers share.
//! Each has the contract of the [`Vector`](super::Vector) method of its name.

use std::arch::x86_64::*;

#[inline(always)]
pub(super) unsafe fn load(from: *const u8, bytes: usize) -> __m128i {
    // SAFETY: each arm reads `bytes`, unaligned.
    unsafe {
        match bytes {
            16.. => _mm_loadu_si128(from.cast()),
            8.. => _mm_loadu_si64(from),
            4.. => _mm_loadu_si32(from),
            2.. => _mm_loadu_si16(from),
            _ => _mm_cvtsi32_si128(from.read().into()),
        }
    }
}

#[inline(always)]
pub(super) unsafe fn store(value: __m128i, to: *mut u8, bytes: usize) {
    // SAFETY: each arm writes `bytes`, unaligned.
    unsafe {
        match bytes {
            16.. => _mm_storeu_si128(to.cast(), value),
            8.. => _mm_storeu_si64(to, value),
            4.. => _mm_storeu_si32(to, value),
            2.. => _mm_storeu_si16(to, value),
            _ => to.write(_mm_cvtsi128_si32(value) as u8),
        }
    }
}
