//! Seeing inside a job: what ranks report of themselves, and what follows from all their reports.
//!
//! The library writes [`report`]s to the [`board`], and [`trace`]s. The `allfold` command makes a
//! [`Status`] of the one and a [`Timeline`] of the other. Nothing here does I/O or reads a clock.

#![forbid(unsafe_code)]

pub mod board;
pub mod report;
mod status;
mod text;
mod timeline;
pub mod trace;

pub use status::Status;
pub use text::{bytes, printable};
pub use timeline::{Timeline, Traces};
