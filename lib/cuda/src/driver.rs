//! The CUDA driver, opened at run time.
//!
//! The types are `cudarc`'s, but the symbols are looked up here. `cudarc` panics on a symbol that
//! an old driver lacks, reads result codes into an enum that a new driver can exceed, and tries
//! `libcuda.so` first, which is often the toolkit's stub.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::{fmt, ptr};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUgraph, CUipcMemHandle, CUlaunchConfig,
    CUmemAccessDesc, CUmemAllocationProp, CUmodule, CUstream, CUuserObject,
};
use libloading::Library;

use crate::{Error, Result};

/// CUDA 8.0, whose PTX ISA the baseline kernels keep to.
pub(crate) const OLDEST_DRIVER: i32 = 8000;

/// The driver's result codes that mean something to us.
pub(crate) mod code {
    pub(crate) const NOT_INITIALIZED: u32 = 3;
    pub(crate) const DEINITIALIZED: u32 = 4;
    pub(crate) const CONTEXT_IS_DESTROYED: u32 = 709;
    pub(crate) const STUB_LIBRARY: u32 = 34;
    pub(crate) const NO_DEVICE: u32 = 100;
    /// Also ours for a function that this driver is too old to have.
    pub(crate) const NOT_FOUND: u32 = 500;
    pub(crate) const NOT_READY: u32 = 600;
    pub(crate) const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
}

/// A version as the driver counts them.
pub(crate) struct Version(pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}

/// Declares each function with its symbols, the preferred one first.
macro_rules! functions {
    ($( $(#[$attribute:meta])* $name:ident = $first:literal $(| $older:literal)* ($($argument:ident: $type:ty),*); )*) => {
        /// The driver's functions. Each method is as unsafe as the function that it calls.
        pub(crate) struct Driver {
            $( pub $name: Option<unsafe extern "C" fn($($type),*) -> u32>, )*
            _library: Library,
        }

        impl Driver {
            fn look_up(library: Library) -> Self {
                // SAFETY: each type is that of the driver's header, and the library is kept.
                unsafe { Self {
                    $( $name: [$first $(, $older)*].iter().find_map(|name| library.get(*name).ok().map(|symbol| *symbol)), )*
                    _library: library,
                } }
            }

            $(
                #[inline]
                #[allow(clippy::too_many_arguments, reason = "the driver's signature")]
                $(#[$attribute])*
                pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                    // SAFETY: the caller's promise.
                    match self.$name.map_or(code::NOT_FOUND, |function| unsafe { function($($argument),*) }) {
                        0 => Ok(()),
                        code => Err(self.error($first, code)),
                    }
                }
            )*
        }
    };
}

functions! {
    init = "cuInit"(flags: c_uint);
    version = "cuDriverGetVersion"(version: *mut c_int);
    error_string = "cuGetErrorString"(code: u32, text: *mut *const c_char);

    device_count = "cuDeviceGetCount"(count: *mut c_int);
    device = "cuDeviceGet"(device: *mut CUdevice, ordinal: c_int);
    device_name = "cuDeviceGetName"(name: *mut u8, len: c_int, device: CUdevice);
    device_attribute = "cuDeviceGetAttribute"(value: *mut c_int, attribute: u32, device: CUdevice);
    device_uuid = "cuDeviceGetUuid_v2" | "cuDeviceGetUuid"(uuid: *mut [u8; 16], device: CUdevice);
    device_bus_id = "cuDeviceGetPCIBusId"(id: *mut u8, len: c_int, device: CUdevice);
    can_access_peer = "cuDeviceCanAccessPeer"(can: *mut c_int, device: CUdevice, peer: CUdevice);

    retain_primary = "cuDevicePrimaryCtxRetain"(context: *mut CUcontext, device: CUdevice);
    release_primary = "cuDevicePrimaryCtxRelease_v2" | "cuDevicePrimaryCtxRelease"(device: CUdevice);
    current_context = "cuCtxGetCurrent"(context: *mut CUcontext);
    set_context = "cuCtxSetCurrent"(context: CUcontext);
    context_id = "cuCtxGetId"(context: CUcontext, id: *mut u64);
    context_device = "cuCtxGetDevice"(device: *mut CUdevice);
    enable_peer_access = "cuCtxEnablePeerAccess"(peer: CUcontext, flags: c_uint);

    load_module = "cuModuleLoadData"(module: *mut CUmodule, image: *const u8);
    unload_module = "cuModuleUnload"(module: CUmodule);
    function = "cuModuleGetFunction"(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    function_attribute = "cuFuncGetAttribute"(value: *mut c_int, attribute: u32, function: CUfunction);
    launch_with = "cuLaunchKernelEx"(config: *const CUlaunchConfig, function: CUfunction, arguments: *mut *const c_void, extra: *mut *mut c_void);
    launch = "cuLaunchKernel"(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream: CUstream, arguments: *mut *const c_void, extra: *mut *mut c_void
    );

    allocate = "cuMemAlloc_v2"(address: *mut CUdeviceptr, bytes: usize);
    free = "cuMemFree_v2"(address: CUdeviceptr);
    pin = "cuMemHostRegister_v2"(address: *mut u8, bytes: usize, flags: c_uint);
    unpin = "cuMemHostUnregister"(address: *mut u8);
    pinned_address = "cuMemHostGetDevicePointer_v2"(device: *mut CUdeviceptr, host: *mut u8, flags: c_uint);
    allocation_of = "cuMemGetAddressRange_v2"(base: *mut CUdeviceptr, bytes: *mut usize, address: CUdeviceptr);
    pointer_attribute = "cuPointerGetAttribute"(value: *mut u64, attribute: u32, address: CUdeviceptr);
    #[expect(dead_code, reason = "it is called through its field, to make no error")]
    pointer_attributes = "cuPointerGetAttributes"(count: c_uint, attributes: *const u32, values: *const *mut u32, address: CUdeviceptr);
    export = "cuIpcGetMemHandle"(handle: *mut CUipcMemHandle, address: CUdeviceptr);
    import = "cuIpcOpenMemHandle_v2" | "cuIpcOpenMemHandle"(address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    close_import = "cuIpcCloseMemHandle"(address: CUdeviceptr);
    fill = "cuMemsetD32Async"(address: CUdeviceptr, value: u32, words: usize, stream: CUstream);
    copy = "cuMemcpyAsync"(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);

    granularity = "cuMemGetAllocationGranularity"(bytes: *mut usize, properties: *const CUmemAllocationProp, which: u32);
    create_physical = "cuMemCreate"(handle: *mut u64, bytes: usize, properties: *const CUmemAllocationProp, flags: u64);
    retain_physical = "cuMemRetainAllocationHandle"(handle: *mut u64, address: CUdeviceptr);
    release_physical = "cuMemRelease"(handle: u64);
    export_physical = "cuMemExportToShareableHandle"(file: *mut c_int, handle: u64, kind: u32, flags: u64);
    export_range = "cuMemGetHandleForAddressRange"(file: *mut c_int, address: CUdeviceptr, bytes: usize, kind: u32, flags: u64);
    import_physical = "cuMemImportFromShareableHandle"(handle: *mut u64, file: usize, kind: u32);
    reserve = "cuMemAddressReserve"(address: *mut CUdeviceptr, bytes: usize, alignment: usize, wanted: CUdeviceptr, flags: u64);
    unreserve = "cuMemAddressFree"(address: CUdeviceptr, bytes: usize);
    map = "cuMemMap"(address: CUdeviceptr, bytes: usize, offset: usize, handle: u64, flags: u64);
    unmap = "cuMemUnmap"(address: CUdeviceptr, bytes: usize);
    set_access = "cuMemSetAccess"(address: CUdeviceptr, bytes: usize, access: *const CUmemAccessDesc, count: usize);

    create_stream = "cuStreamCreate"(stream: *mut CUstream, flags: c_uint);
    destroy_stream = "cuStreamDestroy_v2"(stream: CUstream);
    synchronize_stream = "cuStreamSynchronize"(stream: CUstream);
    query_stream = "cuStreamQuery"(stream: CUstream);
    stream_id = "cuStreamGetId"(stream: CUstream, id: *mut u64);
    capture_info = "cuStreamGetCaptureInfo"(stream: CUstream, status: *mut u32, id: *mut u64);
    exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"(mode: *mut u32);
    wait_for_value = "cuStreamWaitValue32_v2"(stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint);
    wait_for_event = "cuStreamWaitEvent"(stream: CUstream, event: CUevent, flags: c_uint);

    capture_graph = "cuStreamGetCaptureInfo_v2"(
        stream: CUstream, status: *mut u32, id: *mut u64, graph: *mut CUgraph, nodes: *mut c_void, count: *mut usize
    );
    create_object = "cuUserObjectCreate"(
        object: *mut CUuserObject, value: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void), references: c_uint, flags: c_uint
    );
    release_object = "cuUserObjectRelease"(object: CUuserObject, references: c_uint);
    keep_object = "cuGraphRetainUserObject"(graph: CUgraph, object: CUuserObject, references: c_uint, flags: c_uint);

    create_event = "cuEventCreate"(event: *mut CUevent, flags: c_uint);
    destroy_event = "cuEventDestroy_v2"(event: CUevent);
    record_event = "cuEventRecord"(event: CUevent, stream: CUstream);
    record_event_with = "cuEventRecordWithFlags"(event: CUevent, stream: CUstream, flags: c_uint);
    query_event = "cuEventQuery"(event: CUevent);
}

impl Driver {
    /// The driver, if this machine has one. Opening it does not initialise CUDA.
    pub(crate) fn get() -> Option<&'static Self> {
        static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
        // SAFETY: the driver's initialisers have no preconditions.
        DRIVER
            .get_or_init(|| unsafe { Library::new("libcuda.so.1") }.ok().map(Self::look_up))
            .as_ref()
    }

    /// Initialises CUDA, and returns the newest version of it that the driver supports.
    pub(crate) fn start() -> Result<(&'static Self, i32)> {
        let missing = || {
            Error::Unavailable("there is no NVIDIA driver: libcuda.so.1 cannot be loaded".into())
        };
        let driver = Self::get().ok_or_else(missing)?;
        let no_gpu = |error: Error| match error {
            Error::Driver { code: code::NO_DEVICE | code::STUB_LIBRARY, text, .. } => {
                Error::Unavailable(format!("there is no GPU: {text}"))
            }
            _ => error,
        };
        // SAFETY: the pointer is to a local.
        let found = output(0, |version| unsafe { driver.version(version) }).map_err(no_gpu)?;
        if found < OLDEST_DRIVER {
            return Err(Error::OldDriver { found, needed: OLDEST_DRIVER });
        }
        // SAFETY: it has no preconditions.
        unsafe { driver.init(0) }.map_err(no_gpu)?;
        Ok((driver, found))
    }

    #[cold]
    fn error(&self, function: &'static str, code: u32) -> Error {
        let mut text = ptr::null();
        // SAFETY: the pointer is to a local, and gets a static string or stays null.
        let text = unsafe {
            if function != "cuGetErrorString" {
                let _ = self.error_string(code, &mut text);
            }
            if text.is_null() { c"the driver has no words for it" } else { CStr::from_ptr(text) }
        };
        Error::Driver { function, code, text: text.to_str().unwrap_or_default() }
    }
}

/// The value that `call` writes through its argument.
#[inline]
pub(crate) fn output<T>(mut value: T, call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    call(&mut value).map(|()| value)
}

/// True on success, and false on the one failure that is an answer.
pub(crate) fn unless(answer: u32, result: Result<()>) -> Result<bool> {
    match result {
        Err(Error::Driver { code, .. }) if code == answer => Ok(false),
        other => other.map(|()| true),
    }
}
