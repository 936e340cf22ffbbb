//! `libnccl.so.2` and its headers, as C programs meet them.

mod bindings;
mod headers;
mod scenarios;
mod symbols;
mod toolchain;
