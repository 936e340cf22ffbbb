//! The NCCL release whose ABI this library offers. The build script holds `nccl.h` to it.
//!
//! From 2.28 on, clients that see the number in the header also include NVIDIA's device API.

pub(crate) const NCCL_MAJOR: u32 = 2;
pub(crate) const NCCL_MINOR: u32 = 27;
pub(crate) const NCCL_PATCH: u32 = 7;
pub(crate) const NCCL_VERSION_CODE: u32 = NCCL_MAJOR * 10000 + NCCL_MINOR * 100 + NCCL_PATCH;
