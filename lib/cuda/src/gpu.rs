//! A GPU with the context that we use on it, and questions about the machine's GPUs.

use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;

use allfold_bootstrap::RankGpu;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUpointer_attribute, CUstreamCaptureMode,
};

use crate::driver::{Driver, output};
use crate::{Error, Result};

/// A context on a GPU. A primary context that we retain stays until the process ends, as the CUDA
/// runtime's does, so that memory allocated through a short-lived `Gpu` outlives it.
#[derive(Clone)]
pub struct Gpu {
    pub(crate) driver: &'static Driver,
    context: usize,
    /// Unlike the handle, it changes when the program resets the device (from CUDA 12).
    pub(crate) context_id: u64,
    device: CUdevice,
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GPU {}", self.device)
    }
}

impl Gpu {
    /// The calling thread's context, or else the first GPU's primary one. `None` where there is no
    /// GPU.
    pub fn current() -> Result<Option<Self>> {
        let driver = match Driver::start() {
            Ok((driver, _)) => driver,
            Err(Error::Unavailable(_)) => return Ok(None),
            Err(error) => return Err(error),
        };
        // SAFETY: every pointer is to a local, and only our own reference to the primary is
        // released.
        unsafe {
            let context = output(ptr::null_mut(), |context| driver.current_context(context))?;
            if context.is_null() {
                return Self::open(0).map(Some);
            }
            // Older runtimes make the primary context current before anything has started it.
            let primary = Self::open(output(0, |device| driver.context_device(device))? as usize)?;
            if primary.context() != context {
                driver.release_primary(primary.device)?;
            }
            Ok(Some(Self::of(driver, context, primary.device)))
        }
    }

    /// The primary context of the GPU with this number.
    pub fn open(ordinal: usize) -> Result<Self> {
        let (driver, _) = Driver::start()?;
        // SAFETY: every pointer is to a local.
        unsafe {
            let count = output(0, |count| driver.device_count(count))?;
            if ordinal >= count as usize {
                return Err(Error::Refused(format!(
                    "there is no GPU {ordinal}: this process sees {count}"
                )));
            }
            let device = output(0, |device| driver.device(device, ordinal as i32))?;
            let context =
                output(ptr::null_mut(), |context| driver.retain_primary(context, device))?;
            Ok(Self::of(driver, context, device))
        }
    }

    /// Does `work` with that context current, where no other thread's graph capture forbids a call.
    pub fn visit<T>(ordinal: usize, work: impl FnOnce() -> T) -> Result<T> {
        let gpu = Self::open(ordinal)?;
        let outcome = gpu.enter().map(|_inside| work());
        // SAFETY: this is the reference that `open` took.
        unsafe { gpu.driver.release_primary(gpu.device) }?;
        outcome
    }

    fn of(driver: &'static Driver, context: CUcontext, device: CUdevice) -> Self {
        // SAFETY: the context is valid, and the pointer is to a local.
        let id = output(0, |id| unsafe { driver.context_id(context, id) });
        Self { driver, context: context as usize, context_id: id.unwrap_or(context as u64), device }
    }

    /// The GPU's number in this process.
    pub fn ordinal(&self) -> usize {
        self.device as usize
    }

    pub(crate) fn device(&self) -> CUdevice {
        self.device
    }

    /// Its PCI address.
    pub(crate) fn bus_id(&self) -> Result<String> {
        // SAFETY: the pointer is to a local, whose last byte stays 0.
        let id = output([0; 16], |id| unsafe {
            self.driver.device_bus_id(id.as_mut_ptr(), id.len() as i32 - 1, self.device)
        })?;
        Ok(CStr::from_bytes_until_nul(&id).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// What the transports need of it.
    pub fn for_transports(&self) -> Result<RankGpu> {
        let gpu = self.clone();
        Ok(RankGpu { address: self.bus_id()?, enter: Arc::new(move || Box::new(gpu.enter())) })
    }

    /// The other GPUs of this process that can reach this one's memory.
    pub(crate) fn peers(&self) -> Result<Vec<CUdevice>> {
        // SAFETY: the pointer is to a local.
        let count = output(0, |count| unsafe { self.driver.device_count(count) })?;
        let reaches = |&peer: &CUdevice| {
            // SAFETY: as above.
            let can =
                output(0, |can| unsafe { self.driver.can_access_peer(can, peer, self.device) });
            can.is_ok_and(|can| can != 0)
        };
        Ok((0..count).filter(reaches).collect())
    }

    /// A number for the allocation at an address, which no later allocation gets.
    pub(crate) fn buffer_id(&self, address: u64) -> Option<u64> {
        let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID as u32;
        // SAFETY: the driver only looks the address up, and writes to a local.
        output(0, |id| unsafe { self.driver.pointer_attribute(id, attribute, address) }).ok()
    }

    pub(crate) fn context(&self) -> CUcontext {
        self.context as CUcontext
    }

    /// An attribute, or `None` if the driver is too old to know it.
    pub(crate) fn attribute(&self, attribute: CUdevice_attribute) -> Option<i32> {
        attribute_of(self.driver, self.device, attribute)
    }

    /// The compute capability, as 90 for 9.0.
    pub(crate) fn architecture(&self) -> i32 {
        architecture_of(self.driver, self.device)
    }

    /// Equal for two ranks exactly when they share a GPU. Drivers before CUDA 9.2 have no UUIDs.
    pub(crate) fn identity(&self, machine: u32) -> Result<[u8; 24]> {
        let mut identity = [0; 24];
        // SAFETY: both calls write at most 20 bytes.
        unsafe {
            if self.driver.device_uuid(identity.as_mut_ptr().cast(), self.device).is_err() {
                self.driver.device_bus_id(identity.as_mut_ptr(), 20, self.device)?;
                identity[20..].copy_from_slice(&machine.to_le_bytes());
            }
        }
        Ok(identity)
    }

    /// Makes the context current for a launch.
    #[inline]
    pub(crate) fn enter_briefly(&self) -> Result<Inside> {
        // SAFETY: the pointer is to a local, and the context outlives its communicators.
        unsafe {
            let current = output(ptr::null_mut(), |context| self.driver.current_context(context))?;
            let outer = (current != self.context()).then_some(current);
            if outer.is_some() {
                self.driver.set_context(self.context())?;
            }
            Ok(Inside { driver: self.driver, outer, capture_mode: None })
        }
    }

    /// Also allows the calls that a graph capture, on any thread, would otherwise forbid.
    pub(crate) fn enter(&self) -> Result<Inside> {
        let mut inside = self.enter_briefly()?;
        let relaxed = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: the pointer is to a local.
        inside.capture_mode =
            output(relaxed, |mode| unsafe { self.driver.exchange_capture_mode(mode) }).ok();
        Ok(inside)
    }
}

/// Gives the thread back as it was.
pub(crate) struct Inside {
    driver: &'static Driver,
    outer: Option<CUcontext>,
    capture_mode: Option<u32>,
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: both values came from the driver, on this thread.
        unsafe {
            if let Some(mut mode) = self.capture_mode {
                let _ = self.driver.exchange_capture_mode(&mut mode);
            }
            if let Some(outer) = self.outer {
                let _ = self.driver.set_context(outer);
            }
        }
    }
}

fn attribute_of(driver: &Driver, device: CUdevice, attribute: CUdevice_attribute) -> Option<i32> {
    // SAFETY: the pointer is to a local.
    output(0, |value| unsafe { driver.device_attribute(value, attribute as u32, device) }).ok()
}

fn architecture_of(driver: &Driver, device: CUdevice) -> i32 {
    let part = |attribute| attribute_of(driver, device, attribute).unwrap_or(0);
    10 * part(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        + part(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
}

/// The machine's driver and GPUs.
#[derive(Clone, Debug)]
pub struct Survey {
    /// The newest CUDA that the driver supports, as major and minor numbers.
    pub cuda: (u32, u32),
    /// The GPUs that this process sees, by number.
    pub gpus: Vec<GpuInfo>,
}

/// One GPU.
#[derive(Clone, Debug)]
pub struct GpuInfo {
    /// The product's name.
    pub name: String,
    /// The compute capability, as 90 for 9.0.
    pub architecture: u32,
}

/// Initialises CUDA and lists the GPUs, without making a context on any.
pub fn survey() -> Result<Survey> {
    let (driver, version) = Driver::start()?;
    let describe = |ordinal| {
        let mut name = [0; 256];
        // SAFETY: the pointers are to locals, and the name's last byte stays 0.
        let device = unsafe {
            let device = output(0, |device| driver.device(device, ordinal))?;
            driver.device_name(name.as_mut_ptr(), name.len() as i32 - 1, device)?;
            device
        };
        let name =
            CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok(GpuInfo { name, architecture: architecture_of(driver, device) as u32 })
    };
    // SAFETY: the pointer is to a local.
    let count = output(0, |count| unsafe { driver.device_count(count) })?;
    let cuda = (version as u32 / 1000, version as u32 % 1000 / 10);
    Ok(Survey { cuda, gpus: (0..count).map(describe).collect::<Result<_>>()? })
}
