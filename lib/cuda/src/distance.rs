//! Which GPUs of one machine are near enough to map each other's memory.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_void};
use std::path::Path;
use std::ptr;
use std::sync::Mutex;

use allfold_os::PerProcess;
use allfold_topology::{Distance, Place};
use libloading::Library;

use crate::lock;

/// Across a CPU's host bridge, writes between GPUs are slow or get lost on many machines.
const DEFAULT_LEVEL: Distance = Distance::Pxb;

/// Whether two GPUs, given by their PCI addresses, are within `level`. With none, only a pair that
/// is known to be far apart is refused. `has_nvlink` is asked only if the bus does not settle it.
pub(crate) fn is_near(
    sysfs: &Path,
    gpus: [&str; 2],
    level: Option<Distance>,
    has_nvlink: impl FnOnce() -> Option<bool>,
) -> bool {
    let [first, second] = gpus.map(|address| Place::of_address(sysfs, address));
    let by_bus = first.zip(second).map(|(first, second)| first.distance(&second));
    match level {
        Some(Distance::Loc) => false,
        _ if gpus[0] == gpus[1] => true,
        Some(level) => by_bus.unwrap_or(Distance::Sys) <= level || has_nvlink() == Some(true),
        None => {
            by_bus.is_none_or(|distance| distance <= DEFAULT_LEVEL) || has_nvlink() != Some(false)
        }
    }
}

/// What NVML says of NVLink from one GPU to each of some others. Starting it takes long, so it is
/// asked once in a process.
pub(crate) fn nvlinks(from: &str, to: &[&str]) -> Vec<Option<bool>> {
    type Known = HashMap<[String; 2], Option<bool>>;
    static KNOWN: PerProcess<Mutex<Known>> = PerProcess::new();
    let (mut known, pair) = (lock(KNOWN.get()), |to: &&str| [from, to].map(String::from));
    if !to.iter().all(|to| known.contains_key(&pair(to))) {
        // SAFETY: it is NVML, whose initialisers have no preconditions.
        let answers =
            unsafe { Library::new("libnvidia-ml.so.1").and_then(|nvml| ask(&nvml, from, to)) };
        let answers = answers.unwrap_or_else(|error| {
            tracing::info!("only NVML can tell which GPUs have NVLink: {error}");
            vec![None; to.len()]
        });
        known.extend(to.iter().map(pair).zip(answers));
    }
    to.iter().map(|to| known[&pair(to)]).collect()
}

type Device = *mut c_void;

/// # Safety
/// The library has NVML's functions, each of which returns 0 for success.
unsafe fn ask(
    nvml: &Library,
    from: &str,
    to: &[&str],
) -> Result<Vec<Option<bool>>, libloading::Error> {
    const NVLINK: u32 = 2;
    // SAFETY: each type is that of NVML's header, and every pointer is to a local.
    unsafe {
        let init = nvml.get::<unsafe extern "C" fn() -> u32>("nvmlInit_v2")?;
        let shut_down = nvml.get::<unsafe extern "C" fn() -> u32>("nvmlShutdown")?;
        let find = nvml.get::<unsafe extern "C" fn(*const c_char, *mut Device) -> u32>(
            "nvmlDeviceGetHandleByPciBusId_v2",
        )?;
        let status = nvml.get::<unsafe extern "C" fn(Device, Device, u32, *mut u32) -> u32>(
            "nvmlDeviceGetP2PStatus",
        )?;
        let device = |address: &str| {
            let (address, mut device) = (CString::new(address).ok()?, ptr::null_mut());
            (find(address.as_ptr(), &mut device) == 0).then_some(device)
        };
        let has_nvlink = |to: &&str| {
            let mut obstacle = 0;
            (status(device(from)?, device(to)?, NVLINK, &mut obstacle) == 0)
                .then_some(obstacle == 0)
        };
        let started = init() == 0;
        let answers = to.iter().map(has_nvlink).collect();
        if started {
            shut_down();
        }
        Ok(answers)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    /// Bus n is GPU n. From GPU 0, only GPU 1 has NVLink, and GPU 9 does not exist.
    const DOUBLE: &str = "
        int nvmlInit_v2(void) { return 0; }
        int nvmlShutdown(void) { return 0; }
        int nvmlDeviceGetHandleByPciBusId_v2(const char *id, long *gpu) { return (*gpu = id[6] - '0') == 9; }
        int nvmlDeviceGetP2PStatus(long a, long b, int kind, int *is) { *is = kind == 2 && b == 1 ? 0 : 5; return 0; }";

    #[test]
    fn a_double_of_nvml_tells_of_nvlink() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("nvml.c"), DOUBLE).unwrap();
        let arguments = ["-shared", "-fPIC", "nvml.c", "-o", "nvml.so"];
        assert!(
            Command::new("cc").args(arguments).current_dir(&folder).status().unwrap().success()
        );
        // SAFETY: the double has NVML's functions.
        let answers = unsafe {
            let nvml = Library::new(folder.path().join("nvml.so")).unwrap();
            ask(&nvml, "0000:00:00.0", &["0000:01:00.0", "0000:02:00.0", "0000:09:00.0"]).unwrap()
        };
        assert_eq!(answers, [Some(true), Some(false), None]);
    }

    #[test]
    fn pairs_are_near_by_their_switches_or_by_nvlink() {
        let sysfs = tempfile::tempdir().unwrap();
        let (root, gpus) =
            (sysfs.path(), ["0000:03:00.0", "0000:04:00.0", "0000:81:00.0", "0000:99:00.0"]);
        let above = [
            "0000:00:01.0/0000:01:00.0/0000:02:00.0",
            "0000:00:01.0/0000:01:00.0/0000:02:01.0",
            "0000:80:01.0",
        ];
        fs::create_dir_all(root.join("bus/pci/devices")).unwrap();
        for (above, gpu) in above.iter().zip(gpus) {
            let folder = root.join("devices").join(above).join(gpu);
            fs::create_dir_all(&folder).unwrap();
            std::os::unix::fs::symlink(folder, root.join("bus/pci/devices").join(gpu)).unwrap();
        }
        // The others are the GPU itself, one on its switch, one over the host bridge, and one unknown.
        for (level, has_nvlink, expected) in [
            (None, Some(false), [true, true, false, true]),
            (None, Some(true), [true; 4]),
            (None, None, [true; 4]),
            (Some(Distance::Loc), Some(true), [false; 4]),
            (Some(Distance::Nvl), None, [true, false, false, false]),
            (Some(Distance::Nvl), Some(true), [true; 4]),
            (Some(Distance::Phb), Some(false), [true, true, true, false]),
            (Some(Distance::Sys), None, [true; 4]),
        ] {
            assert_eq!(
                gpus.map(|other| is_near(root, [gpus[0], other], level, || has_nvlink)),
                expected,
                "{level:?}"
            );
        }
    }
}
