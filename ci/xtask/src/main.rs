//! Release tasks.
fn main() {}
