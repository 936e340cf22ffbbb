//! `libnccl.so.2`: NCCL's C ABI over the `allfold` crate. It only translates arguments.
//!
//! `exports.rs` lists every symbol, and each goes through `boundary`. The functions behind them
//! that are `unsafe` share one contract, the C caller's: a pointer is NULL, which is checked, or is
//! valid for what `nccl.h` says the function does with it.
//!
//! Nothing global here is behind a lock that a thread waits for, so a forked child cannot inherit
//! one that is held.

#[macro_use]
mod boundary;

mod abi;
mod argument;
mod close;
mod collective;
mod config;
mod device_api;
mod encryption;
mod group;
mod handle;
mod init;
mod last_error;
mod level;
mod member;
mod memory;
mod nvidia;
mod one_sided;
mod operator;
mod operators;
mod own_collectives;
mod parameters;
mod placement;
mod progress;
mod query;
mod suspend;
mod table;
mod version;
mod versioned;
mod window;

use std::ffi::{c_char, c_int, c_uint, c_void};

use abi::*;

type Result<T = ()> = std::result::Result<T, allfold::Error>;

include!("exports.rs");
