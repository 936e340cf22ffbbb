//! Gives a kernel the default floating-point mode, whatever the calling thread has set.
//!
//! The mode is written only when it differs, since writing it stalls the CPU. Kernels are reached
//! through a function pointer, so the compiler cannot move their arithmetic across the switch.

/// While this lives, subnormals are kept, rounding is to nearest-even, and nothing traps.
pub(crate) struct DefaultFloatMode {
    to_restore: Option<control::Register>,
}

impl DefaultFloatMode {
    #[inline]
    pub(crate) fn enter() -> Self {
        let mode = control::read();
        let to_restore = (mode & control::MODE_BITS != control::DEFAULT).then_some(mode);
        if to_restore.is_some() {
            control::write(control::DEFAULT);
        }
        Self { to_restore }
    }
}

impl Drop for DefaultFloatMode {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = self.to_restore {
            control::write(mode);
        }
    }
}

/// MXCSR. Its low six bits only record exceptions.
#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    pub(super) type Register = u32;
    pub(super) const MODE_BITS: Register = !0x3F;
    pub(super) const DEFAULT: Register = 0x1F80;

    #[inline]
    pub(super) fn read() -> Register {
        let mut mode = 0;
        // SAFETY: writes the four bytes of `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    #[inline]
    pub(super) fn write(mode: Register) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the caller came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    pub(super) type Register = u64;
    pub(super) const MODE_BITS: Register = !0;
    pub(super) const DEFAULT: Register = 0;

    #[inline]
    pub(super) fn read() -> Register {
        let mode;
        // SAFETY: only reads a register that user code may read.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nomem, nostack, preserves_flags)) };
        mode
    }

    #[inline]
    pub(super) fn write(mode: Register) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the caller came with.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

/// On other CPUs the caller must leave the mode alone, as Rust asks anyway.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub(super) type Register = u8;
    pub(super) const MODE_BITS: Register = !0;
    pub(super) const DEFAULT: Register = 0;

    pub(super) fn read() -> Register {
        DEFAULT
    }

    pub(super) fn write(_: Register) {}
}
