//! The caller's floating-point mode changes no result, and is left as it was.

#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

use std::{arch::asm, hint::black_box};

use allfold_fold::{InstructionSet, Output};

use crate::case::{Case, every_reduction};

/// The default; flushing subnormals to zero; rounding up; rounding toward zero.
#[cfg(target_arch = "x86_64")]
const MODES: [u64; 4] = [0x1F80, 0x9FC0, 0x5F80, 0x7F80];
#[cfg(target_arch = "aarch64")]
const MODES: [u64; 4] = [0, 1 << 24 | 1 << 19, 1 << 22, 3 << 22];

/// Sets the mode, and returns the one before.
fn swap(mode: u64) -> u64 {
    let mut before = 0_u64;
    // SAFETY: only this test's thread is affected, and it does no arithmetic that it relies on.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut before, in(reg) &raw const mode);
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", "msr fpcr, {}", inout(reg) before, in(reg) mode);
    }
    before & !0x3F
}

#[test]
fn the_test_can_turn_flushing_on() {
    swap(MODES[1]);
    let half = black_box(black_box(f32::MIN_POSITIVE) * 0.5);
    swap(MODES[0]);
    assert_eq!(half.to_bits(), 0);
}

#[test]
fn results_ignore_the_mode() {
    for (data_type, operator) in every_reduction() {
        let case = Case::sampled(data_type, operator, 3, 383);
        for set in InstructionSet::available() {
            for mode in MODES {
                swap(mode);
                let mode = swap(mode);
                let result = case.fold(set, 0, &case.operands(), Output::Final);
                assert_eq!(swap(MODES[0]), mode);
                case.check(set, &result);
            }
        }
    }
}
