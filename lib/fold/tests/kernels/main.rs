//! Compares every instruction set that this CPU has with the reference.
//!
//! The binary needs no files, so it can be copied to another machine. It prints the sets it covers.

mod buffers;
mod case;
mod conversions;
mod float_mode;
mod names;
mod order;
mod rules;

use std::io::Write;

use allfold_fold::InstructionSet;

#[test]
fn says_which_instruction_sets_are_covered() {
    let covered: Vec<String> = InstructionSet::available().map(|set| set.to_string()).collect();
    let mut missing = vec!["avx512", "avx2", "neon"];
    missing.retain(|name| !covered.iter().any(|set| set == name));
    // Unlike `eprintln!`, this gets past the harness's capture.
    let line = format!("\ninstruction sets tested: {covered:?}; NOT on this CPU: {missing:?}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    assert_eq!(covered[0], InstructionSet::best().to_string());
    assert_eq!(covered.last().unwrap(), "portable");
}
