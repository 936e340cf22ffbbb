//! Device memory through the driver's virtual memory calls, from CUDA 10.2.
//!
//! None of these calls waits for a kernel, and the memory lives until the last process has unmapped
//! it. Neither holds for `cuMemAlloc` and CUDA IPC, so this kind is used wherever the driver has
//! it.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use allfold_os::Descriptor;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
use cudarc::driver::sys::{
    CUdevice, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationProp_st__bindgen_ty_1,
    CUmemAllocationType, CUmemLocation, CUmemLocationType,
};

use crate::driver::output;
use crate::{Gpu, Result};

const FILE: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

fn location(device: CUdevice) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

/// # Safety
/// If `export` succeeds, it has written a new descriptor.
pub(crate) unsafe fn exported(
    gpu: &Gpu,
    export: impl FnOnce(&mut i32) -> Result<()>,
) -> Result<Descriptor> {
    let _inside = gpu.enter()?;
    // SAFETY: the caller's promise.
    let file = unsafe { OwnedFd::from_raw_fd(output(-1, export)?) };
    // The copy is closed on `exec`, which the driver does not promise of its own.
    Descriptor::duplicate(std::os::fd::AsFd::as_fd(&file))
        .map_err(|error| allfold_bootstrap::Error::system("share GPU memory", error).into())
}

/// A reference to physical memory on some GPU.
pub(crate) struct Physical {
    gpu: Gpu,
    handle: u64,
    pub bytes: usize,
}

impl Physical {
    /// At least this much, on this GPU.
    pub(crate) fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let _inside = gpu.enter()?;
        let for_adapters =
            gpu.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
        let properties = CUmemAllocationProp {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: FILE,
            location: location(gpu.device()),
            win32HandleMetaData: ptr::null_mut(),
            allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
                compressionType: 0,
                gpuDirectRDMACapable: (for_adapters == Some(1)).into(),
                usage: 0,
                reserved: [0; 4],
            },
        };
        let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM as u32;
        // SAFETY: every pointer is to a local.
        unsafe {
            let unit = output(0, |unit| gpu.driver.granularity(unit, &properties, least))?;
            let bytes = bytes.next_multiple_of(unit);
            let handle =
                output(0, |handle| gpu.driver.create_physical(handle, bytes, &properties, 0))?;
            Ok(Self { gpu: gpu.clone(), handle, bytes })
        }
    }

    /// What is mapped at `address`, and where that mapping starts. It fails for other kinds of
    /// memory.
    pub(crate) fn behind(gpu: &Gpu, address: u64) -> Result<(Self, u64)> {
        let _inside = gpu.enter()?;
        let (mut start, mut bytes) = (0, 0);
        // SAFETY: every pointer is to a local, and the driver only looks the address up.
        unsafe {
            gpu.driver.allocation_of(&mut start, &mut bytes, address)?;
            let handle = output(0, |handle| gpu.driver.retain_physical(handle, start))?;
            Ok((Self { gpu: gpu.clone(), handle, bytes }, start))
        }
    }

    /// The memory behind a descriptor that [`Self::export`] made, in this process or another.
    pub(crate) fn import(gpu: &Gpu, file: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        let _inside = gpu.enter()?;
        let file = file.as_raw_fd() as usize;
        // SAFETY: the pointer is to a local, and the driver checks the descriptor.
        let handle =
            output(0, |handle| unsafe { gpu.driver.import_physical(handle, file, FILE.0) })?;
        Ok(Self { gpu: gpu.clone(), handle, bytes })
    }

    pub(crate) fn export(&self) -> Result<Descriptor> {
        // SAFETY: the handle is ours, and the call makes a descriptor.
        unsafe {
            exported(&self.gpu, |file| {
                self.gpu.driver.export_physical(file, self.handle, FILE.0, 0)
            })
        }
    }

    /// Maps all of it for this GPU's kernels. The mapping keeps it alive.
    pub(crate) fn map(&self) -> Result<Mapping> {
        let (gpu, bytes) = (&self.gpu, self.bytes);
        let _inside = gpu.enter()?;
        // SAFETY: the pointer is to a local.
        let address = output(0, |address| unsafe { gpu.driver.reserve(address, bytes, 0, 0, 0) })?;
        let mapping = Mapping { gpu: gpu.clone(), address, bytes };
        mapping.occupy(self).map(|()| mapping)
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        let _ = self
            .gpu
            .enter()
            .and_then(|_inside| unsafe { self.gpu.driver.release_physical(self.handle) });
    }
}

/// Addresses with physical memory behind them. No kernel may be using them when it is dropped.
pub(crate) struct Mapping {
    gpu: Gpu,
    pub address: u64,
    pub bytes: usize,
}

impl Mapping {
    /// Puts memory of its size behind its addresses, which have none.
    pub(crate) fn occupy(&self, physical: &Physical) -> Result<()> {
        // SAFETY: the addresses are ours, and the driver refuses them if they are in use.
        unsafe { self.gpu.driver.map(self.address, self.bytes, 0, physical.handle, 0) }?;
        self.allow(self.gpu.device())
    }

    /// Lets the memory go, and keeps the addresses. No kernel may be using them.
    pub(crate) fn vacate(&self) -> Result<()> {
        // SAFETY: the range is ours.
        unsafe { self.gpu.driver.unmap(self.address, self.bytes) }
    }

    /// Lets a GPU of this process read and write it.
    pub(crate) fn allow(&self, device: CUdevice) -> Result<()> {
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = CUmemAccessDesc { location: location(device), flags };
        // SAFETY: the range is ours, and the pointer is to a local.
        unsafe { self.gpu.driver.set_access(self.address, self.bytes, &access, 1) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours.
        let _ = self.gpu.enter().and_then(|_inside| unsafe {
            let _ = self.gpu.driver.unmap(self.address, self.bytes);
            self.gpu.driver.unreserve(self.address, self.bytes)
        });
    }
}
