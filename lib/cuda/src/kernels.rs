//! Loading the kernels, once per context while any communicator uses it, and launching them.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::{fs, ptr};

use allfold_os::PerProcess;
use brotli_decompressor::BrotliDecompress;
use bytemuck::Pod;
use cudarc::driver::sys::{
    CUfunction, CUfunction_attribute, CUlaunchAttribute, CUlaunchAttributeID,
    CUlaunchAttributeValue, CUlaunchConfig, CUmodule,
};

use crate::driver::output;
use crate::stream::Target;
use crate::{Error, Gpu, Result, layout, lock};

/// All are packed with Brotli, since a wheel holds them three times.
static BASELINE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/baseline.br"));
/// By ascending architecture. A plain `cargo build` has none.
static MACHINE_CODE: &[(i32, &[u8])] = include!(concat!(env!("OUT_DIR"), "/machine_code.rs"));
static LOADED: PerProcess<Mutex<Vec<Weak<Kernels>>>> = PerProcess::new();

/// The one argument of a kernel.
pub(crate) trait Arguments: Pod {
    /// The kernel's place in `NAMES`.
    const KERNEL: usize;
    /// Whether the kernel waits for the one before it by itself, where it was built for sm_90 or
    /// later.
    const STARTS_EARLY: bool;
}

macro_rules! kernels {
    ($($arguments:ident: $name:literal, starts_early: $early:literal;)*) => {
        const NAMES: &[&CStr] = &[$($name),*];

        enum Place { $($arguments),* }

        $(impl Arguments for layout::$arguments {
            const KERNEL: usize = Place::$arguments as usize;
            const STARTS_EARLY: bool = $early;
        })*
    };
}

kernels! {
    Collective: c"allfold_collective", starts_early: true;
    FlatCollective: c"allfold_flat_collective", starts_early: true;
    GeneralCollective: c"allfold_general_collective", starts_early: true;
    OneShot: c"allfold_one_shot", starts_early: true;
    GeneralOneShot: c"allfold_general_one_shot", starts_early: true;
    OneShotGroup: c"allfold_one_shot_group", starts_early: true;
    TwoShot: c"allfold_two_shot", starts_early: true;
    PointToPointGroup: c"allfold_point_to_point", starts_early: true;
    LongPointToPointGroup: c"allfold_long_point_to_point", starts_early: true;
    Peek: c"allfold_peek", starts_early: false;
    Put: c"allfold_put", starts_early: true;
    SignalWait: c"allfold_signal_wait", starts_early: true;
    Gate: c"allfold_gate", starts_early: false;
    Probe: c"allfold_probe", starts_early: false;
    Clock: c"allfold_clock", starts_early: false;
}

pub(crate) struct Kernels {
    gpu: Gpu,
    file: Option<PathBuf>,
    module: CUmodule,
    functions: [CUfunction; NAMES.len()],
    can_start_early: bool,
}

// SAFETY: the driver takes these handles on any thread.
unsafe impl Send for Kernels {}
// SAFETY: as above.
unsafe impl Sync for Kernels {}

impl Kernels {
    /// Loading waits for running kernels, which may wait for this rank, so it is never done twice.
    pub(crate) fn get(gpu: &Gpu, file: Option<&Path>) -> Result<Arc<Self>> {
        let mut loaded = lock(LOADED.get());
        loaded.retain(|kernels| kernels.strong_count() > 0);
        let fits = |kernels: &Arc<Self>| {
            kernels.gpu.context_id == gpu.context_id && kernels.file.as_deref() == file
        };
        if let Some(kernels) = loaded.iter().filter_map(Weak::upgrade).find(fits) {
            return Ok(kernels);
        }
        let _inside = gpu.enter()?;
        let module = match file {
            Some(file) => {
                let unreadable = |error| {
                    Error::Refused(format!(
                        "cannot read the kernels in {}: {error}",
                        file.display()
                    ))
                };
                load(gpu, &fs::read(file).map_err(unreadable)?)?
            }
            None => load_embedded(gpu)?,
        };
        let mut kernels = Self {
            gpu: gpu.clone(),
            file: file.map(Path::to_owned),
            module,
            functions: [ptr::null_mut(); NAMES.len()],
            can_start_early: false,
        };
        for (function, name) in kernels.functions.iter_mut().zip(NAMES) {
            // SAFETY: the module is loaded, and the name ends in 0.
            unsafe { gpu.driver.function(function, module, name.as_ptr()) }?;
        }
        let built_for = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION as u32;
        // SAFETY: the pointer is to a local, and the function is loaded.
        let built_for = output(0, |sm| unsafe {
            gpu.driver.function_attribute(sm, built_for, kernels.functions[0])
        });
        kernels.can_start_early = built_for.is_ok_and(|sm| sm >= 90);
        let kernels = Arc::new(kernels);
        loaded.push(Arc::downgrade(&kernels));
        Ok(kernels)
    }

    /// # Safety
    /// The context is current, and every address in `arguments` stays valid until the kernel ends.
    #[inline]
    pub(crate) unsafe fn launch<A: Arguments>(
        &self,
        arguments: &A,
        blocks: u32,
        threads: u32,
        target: Target,
    ) -> Result<()> {
        let (function, mut arguments) =
            (self.functions[A::KERNEL], [ptr::from_ref(arguments).cast()]);
        if A::STARTS_EARLY && self.can_start_early && target.capture.is_none() {
            let mut early = CUlaunchAttribute {
                id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                pad: [0; 4],
                value: CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
            };
            let config = CUlaunchConfig {
                gridDimX: blocks,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: 0,
                hStream: target.stream.0,
                attrs: &mut early,
                numAttrs: 1,
            };
            // SAFETY: as below.
            return unsafe {
                self.gpu.driver.launch_with(
                    &config,
                    function,
                    arguments.as_mut_ptr(),
                    ptr::null_mut(),
                )
            };
        }
        // SAFETY: the caller's promise; `A` is this kernel's one argument, which the driver copies.
        unsafe {
            self.gpu.driver.launch(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                target.stream.0,
                arguments.as_mut_ptr(),
                ptr::null_mut(),
            )
        }
    }
}

/// Machine code runs on its own major architecture only, and on drivers at least as new as its
/// compiler's major.
fn load_embedded(gpu: &Gpu) -> Result<CUmodule> {
    let ours = gpu.architecture();
    let fitting = MACHINE_CODE.iter().rev().find(|&&(sm, _)| sm / 10 == ours / 10 && sm <= ours);
    match fitting.map(|(_, packed)| load(gpu, &unpack(packed))) {
        Some(Ok(module)) => return Ok(module),
        Some(Err(error)) => tracing::info!(
            "the driver refuses our machine code for sm_{ours} ({error}), and will compile PTX"
        ),
        None => tracing::info!(
            "this build has no machine code for sm_{ours}, so the driver will compile PTX"
        ),
    }
    load(gpu, &unpack(BASELINE))
}

fn unpack(mut packed: &[u8]) -> Vec<u8> {
    let mut image = Vec::new();
    BrotliDecompress(&mut packed, &mut image).expect("the build packed it");
    image
}

/// The GPU architectures that this build has machine code for, as 90 for compute capability 9.0.
pub fn machine_code() -> Vec<i32> {
    MACHINE_CODE.iter().map(|&(sm, _)| sm).collect()
}

fn load(gpu: &Gpu, image: &[u8]) -> Result<CUmodule> {
    // PTX must end in 0, and an ELF image be aligned.
    let mut copy = vec![0_u64; image.len() / 8 + 1];
    bytemuck::cast_slice_mut(&mut copy)[..image.len()].copy_from_slice(image);
    // SAFETY: the pointers are to locals.
    output(ptr::null_mut(), |module| unsafe {
        gpu.driver.load_module(module, copy.as_ptr().cast())
    })
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and the driver waits for its kernels.
        let _ = self
            .gpu
            .enter()
            .and_then(|_inside| unsafe { self.gpu.driver.unload_module(self.module) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The software GPU does not look at the image that it is given.
    #[test]
    fn the_embedded_ptx_unpacks_whole() {
        assert!(unpack(BASELINE) == include_bytes!("../kernels/baseline.ptx"));
    }
}
