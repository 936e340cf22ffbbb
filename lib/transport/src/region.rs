//! Registered memory, which puts read from and write to.
//!
//! Of the host's memory, only [`SharedMemory`] can be registered. It is whole pages of a mapping that a forked child
//! lacks, which is what makes its registration with an RDMA device safe under `fork`.
//!
//! The bounds of a put are checked twice: by its sender against the [`Region`], and by its target
//! against the memory itself, since a description that came from a peer may be wrong.

use std::{any::Any, ops::Range, ptr, sync::Arc};

use allfold_bootstrap::{Error, Result};
use allfold_os::{Descriptor, SharedMemory};
use serde::{Deserialize, Serialize};

use crate::rdma::Keys;

/// Describes memory that a worker has [registered](crate::Worker::register). A peer's worker of the
/// same traffic class that is given this description can put into the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    pub(crate) owner: u32,
    /// How many regions the owner's worker had registered before this one.
    pub(crate) index: u32,
    pub(crate) bytes: usize,
    /// What the owner's RDMA devices know the memory by, if they do.
    pub(crate) rdma: Option<Keys>,
}

/// Memory of a GPU, which adapters can reach and the CPU cannot.
pub struct DeviceMemory {
    /// Where the GPU finds it.
    pub address: u64,
    /// Its length.
    pub bytes: usize,
    /// A dma-buf for all of it, if the driver makes those.
    pub dma_buf: Option<Descriptor>,
    /// Whether an adapter's writes may still be on their way to it when they have completed.
    pub needs_flush: bool,
    /// What keeps it in place.
    pub keeps: Box<dyn Any + Send + Sync>,
}

/// What can be registered.
#[derive(Clone)]
pub(crate) enum Memory {
    Host(Arc<SharedMemory>),
    Device(Arc<DeviceMemory>),
}

impl Memory {
    pub(crate) fn start(&self) -> *mut u8 {
        match self {
            Self::Host(memory) => memory.as_ptr(),
            Self::Device(memory) => memory.address as *mut u8,
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Host(memory) => memory.len(),
            Self::Device(memory) => memory.bytes,
        }
    }
}

/// Where a put has landed, or is to.
#[derive(Clone, Copy)]
pub(crate) struct Landing {
    /// The CPU can touch these only if they are not on a GPU.
    pub(crate) bytes: *mut [u8],
    pub(crate) is_on_gpu: bool,
    pub(crate) needs_flush: bool,
}

impl Landing {
    /// What the put's message shows.
    pub(crate) fn payload(self) -> *const [u8] {
        ptr::slice_from_raw_parts(
            self.bytes.cast(),
            if self.is_on_gpu { 0 } else { self.bytes.len() },
        )
    }
}

/// Some bytes of a [`Region`].
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    pub(crate) region: Region,
    pub(crate) offset: usize,
    pub(crate) bytes: usize,
}

impl Region {
    /// The `bytes` at `offset`, or an error if they are not all inside the region.
    pub fn slice(self, offset: usize, bytes: usize) -> Result<Slice> {
        if offset > self.bytes || bytes > self.bytes - offset {
            return Err(Error::Invalid(format!(
                "{bytes} bytes at offset {offset} lie outside the {} that rank {} has registered",
                self.bytes, self.owner
            )));
        }
        Ok(Slice { region: self, offset, bytes })
    }

    /// The rank that registered the memory.
    pub fn owner(self) -> u32 {
        self.owner
    }
}

impl Slice {
    /// Only for a slice of at most [`MAX_MESSAGE`](crate::MAX_MESSAGE) bytes.
    pub(crate) fn target(self) -> Target {
        Target { region: self.region.index, bytes: self.bytes as u32, offset: self.offset as u64 }
    }
}

/// Where a put lands, as it travels with the put.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) region: u32,
    pub(crate) bytes: u32,
    pub(crate) offset: u64,
}

impl Target {
    pub(crate) const BYTES: usize = 16;
    /// What a rank is accused of when its put does not fit.
    pub(crate) const OUT_OF_BOUNDS: &str = "it put data outside the registered memory";

    pub(crate) fn encode(self) -> [u8; Self::BYTES] {
        let Self { region, bytes, offset } = self;
        (u128::from(region) | u128::from(bytes) << 32 | u128::from(offset) << 64).to_le_bytes()
    }

    pub(crate) fn decode(encoded: [u8; Self::BYTES]) -> Self {
        let all = u128::from_le_bytes(encoded);
        Self { region: all as u32, bytes: (all >> 32) as u32, offset: (all >> 64) as u64 }
    }

    /// The target's bytes, if all of them are inside `memory`.
    pub(crate) fn within(self, memory: &SharedMemory) -> Option<*mut [u8]> {
        self.inside(memory.as_ptr(), memory.len())
    }

    fn inside(self, start: *mut u8, len: usize) -> Option<*mut [u8]> {
        let fits = self.offset.checked_add(self.bytes.into())? <= len as u64;
        let start = start.wrapping_add(self.offset as usize);
        fits.then(|| ptr::slice_from_raw_parts_mut(start, self.bytes as usize))
    }
}

/// The memory that a worker has registered, by index. Each transport keeps it mapped.
#[derive(Default)]
pub(crate) struct Regions(Vec<Memory>);

impl Regions {
    pub(crate) fn push(&mut self, memory: &Memory) {
        self.0.push(memory.clone());
    }

    pub(crate) fn get(&self, index: u32) -> Option<&Memory> {
        self.0.get(index as usize)
    }

    /// The bytes that a put names, if all of them are registered.
    pub(crate) fn landing(&self, target: Target) -> Option<Landing> {
        let memory = self.get(target.region)?;
        Some(Landing {
            bytes: target.inside(memory.start(), memory.len())?,
            is_on_gpu: matches!(memory, Memory::Device(_)),
            needs_flush: matches!(memory, Memory::Device(it) if it.needs_flush),
        })
    }

    /// The same, if they are in host memory.
    pub(crate) fn locate(&self, target: Target) -> Option<*mut [u8]> {
        self.landing(target).filter(|landing| !landing.is_on_gpu).map(|landing| landing.bytes)
    }

    /// The same, as a part of their region.
    pub(crate) fn host_range(&self, target: Target) -> Option<(&Arc<SharedMemory>, Range<usize>)> {
        let Memory::Host(memory) = self.get(target.region)? else { return None };
        let start = target.offset as usize;
        target.within(memory).map(|bytes| (memory, start..start + bytes.len()))
    }

    /// The bytes in host memory that one of our own puts reads.
    pub(crate) fn source(&self, from: Slice) -> *const [u8] {
        self.locate(from.target()).expect("the source of a put was registered with its worker")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sender_and_target_accept_just_the_bytes_inside_a_region() {
        let mut regions = Regions::default();
        regions.push(&Memory::Host(Arc::new(SharedMemory::new(100).unwrap())));
        let region = Region { owner: 3, index: 0, bytes: 100, rdma: None };
        for (offset, bytes, fits) in [
            (0, 100, true),
            (100, 0, true),
            (99, 2, false),
            (101, 0, false),
            (usize::MAX, 2, false),
        ] {
            assert_eq!(region.slice(offset, bytes).is_ok(), fits);
            let target = Target::decode(Slice { region, offset, bytes }.target().encode());
            assert_eq!(regions.locate(target).is_some(), fits);
            assert!(regions.locate(Target { region: 1, ..target }).is_none());
        }
    }
}
