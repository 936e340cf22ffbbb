//! Any length and alignment, in place, several destinations, and no byte touched outside them.

use std::{ptr, slice};

use allfold_fold::{DataType, Form, InstructionSet, Operator, Output, Source, copy, reference};

use crate::case::Case;

const FILL: u8 = 0xA5;

/// Bytes at a chosen offset from a cache line, between margins that must not change.
struct Placed {
    memory: Vec<u8>,
    start: usize,
    len: usize,
}

impl Placed {
    fn new(bytes: &[u8], offset: usize) -> Self {
        let mut memory = vec![FILL; bytes.len() + 512];
        let start = 64 + memory.as_ptr().addr().wrapping_neg() % 64 + offset % 64;
        memory[start..][..bytes.len()].copy_from_slice(bytes);
        Self { memory, start, len: bytes.len() }
    }

    fn pointer(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.start)
    }

    #[track_caller]
    fn bytes(&self) -> &[u8] {
        let mut margins =
            self.memory[..self.start].iter().chain(&self.memory[self.start + self.len..]);
        assert!(margins.all(|&byte| byte == FILL), "a write went outside its buffer");
        &self.memory[self.start..][..self.len]
    }
}

/// The first destination is the second input.
fn fold_in_place(case: &Case, set: InstructionSet, offset: usize, streaming: bool) {
    let mut inputs: Vec<Placed> = (case.inputs.iter().zip([offset + 3, offset, 0]))
        .map(|(input, offset)| Placed::new(input, offset))
        .collect();
    let mut other = Placed::new(&vec![0; case.expected.len()], offset + 17);
    let source = |input: &mut Placed| Source { data: input.pointer(), form: Form::Input, level: 0 };
    let sources: Vec<Source> = inputs.iter_mut().map(source).collect();
    let destinations = [inputs[1].pointer(), other.pointer()];
    let reduction = case.reduction(set, 0).streaming(streaming);
    // SAFETY: every buffer has `count` elements.
    unsafe { reduction.fold(&sources, Output::Final, &destinations, case.count) };
    case.check(set, inputs[1].bytes());
    case.check(set, other.bytes());
    assert!(inputs[0].bytes() == case.inputs[0]);
}

#[test]
fn every_short_length() {
    for data_type in DataType::ALL {
        for count in (0..=130).chain(254..=258) {
            let case = Case::sampled(data_type, Operator::Sum, 2 + count % 2, count);
            for set in InstructionSet::available() {
                fold_in_place(&case, set, count, false);
            }
        }
    }
}

#[test]
fn every_alignment_with_and_without_streaming() {
    for data_type in DataType::ALL {
        let case = Case::sampled(data_type, Operator::Sum, 3, 4500 / data_type.size());
        for set in InstructionSet::available() {
            for offset in 0..64 {
                fold_in_place(&case, set, offset, false);
                fold_in_place(&case, set, offset, true);
            }
        }
    }
}

#[test]
fn partial_results_stream_too() {
    let case = Case::sampled(DataType::Bfloat16, Operator::Sum, 1, 1100);
    let source = Source { data: case.inputs[0].as_ptr(), form: Form::Input, level: 0 };
    for set in InstructionSet::available() {
        for offset in 0..64 {
            let mut partial = Placed::new(&[0; 4400], offset);
            let reduction = case.reduction(set, 0).streaming(true);
            // SAFETY: both buffers have 1100 elements.
            unsafe { reduction.fold(&[source], Output::Partial, &[partial.pointer()], 1100) };
            let operand = (partial.bytes(), Form::Partial, 0);
            case.check(set, &case.fold(set, 0, &[operand], Output::Final));
        }
    }
}

#[test]
fn nothing_is_read_past_the_end() {
    // A multiple of every page size.
    const PAGE: usize = 1 << 16;
    // SAFETY: a fresh mapping, whose second half becomes a trap.
    let memory = unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let map =
            libc::mmap(ptr::null_mut(), 2 * PAGE, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        assert_ne!(map, libc::MAP_FAILED);
        assert_eq!(libc::mprotect(map.add(PAGE), PAGE, libc::PROT_NONE), 0);
        slice::from_raw_parts_mut(map.cast::<u8>(), PAGE)
    };
    for data_type in DataType::ALL {
        for count in (0..=66).chain([256, 257]) {
            let case = Case::sampled(data_type, Operator::Sum, 1, count);
            let input = &mut memory[PAGE - case.expected.len()..];
            input.copy_from_slice(&case.inputs[0]);
            for set in InstructionSet::available() {
                case.check(set, &case.fold(set, 0, &[(input, Form::Input, 0)], Output::Final));
            }
        }
    }
}

#[test]
fn copies() {
    for len in [0, 1, 63, 64, 127, 128, 129, 191, 192, 1000, 2048, 2049, 2112, 5003] {
        let bytes = reference::sample(DataType::Uint8, len, 1);
        for (offset, streaming) in (0..64).flat_map(|offset| [(offset, false), (offset, true)]) {
            let mut to = Placed::new(&vec![0; len], offset);
            // SAFETY: both buffers have `len` bytes.
            unsafe {
                copy(bytes.as_ptr(), to.pointer(), len, streaming);
                copy(to.pointer(), to.pointer(), len, streaming);
            }
            assert_eq!(to.bytes(), bytes);
        }
    }
}
