//! Loading a plug-in, and calling it in whichever version it has.
//!
//! A plug-in exports `ncclNetPlugin_vN`: its name, followed by pointers to functions. Those that
//! are used here keep their places from version 7 to 12, and only their arguments change.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::RangeInclusive;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use allfold_os::{PerProcess, Process, SharedMemory, lock};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::logger;

pub(super) type Result<T, E = String> = std::result::Result<T, E>;

const VERSIONS: RangeInclusive<u32> = 7..=12;
const HOST_MEMORY: c_int = 1;
const MOST_DOUBTED: u32 = 64;

/// What a listener gives for a peer to connect by.
pub(super) type Address = [u64; 16];

/// One of the plug-in's objects: a listener, a connection, a registration or a request.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Handle(*mut c_void);

// SAFETY: NCCL too uses a plug-in's objects from several threads, one at a time.
unsafe impl Send for Handle {}
// SAFETY: a shared handle is only a number.
unsafe impl Sync for Handle {}

impl Handle {
    const NONE: Self = Self(null_mut());

    fn if_any(self) -> Option<Self> {
        (!self.0.is_null()).then_some(self)
    }
}

/// Places in the table.
#[derive(Clone, Copy, Debug)]
pub(super) enum Function {
    Init = 1,
    Devices,
    GetProperties,
    Listen,
    Connect,
    Accept,
    RegMr,
    DeregMr = 9,
    Isend,
    Irecv,
    Test = 13,
    CloseSend,
    CloseRecv,
    CloseListen,
}
use Function::*;

pub(super) struct Device {
    pub(super) index: c_int,
    pub(super) name: String,
    /// Its folder in sysfs.
    pub(super) folder: String,
    pub(super) megabits: u32,
}

pub(super) struct Plugin {
    pub(super) name: String,
    pub(super) version: u32,
    /// Those that take host memory.
    pub(super) devices: Vec<Device>,
    table: [usize; CloseListen as usize + 1],
    /// From version 11.
    context: Handle,
}

/// Calls a function of the table with arguments of these types.
macro_rules! call {
    ($plugin:expr, $function:expr, $($value:expr => $type:ty),*) => {{
        type Signature = unsafe extern "C" fn($($type),*) -> c_int;
        let function = std::mem::transmute::<usize, Signature>($plugin.table[$function as usize]);
        checked($function, function($($value),*))
    }};
}

fn checked(function: Function, result: c_int) -> Result<()> {
    if result == 0 {
        return Ok(());
    }
    let warning = logger::take_warning();
    let colon = if warning.is_empty() { "" } else { ": " };
    Err(format!("the plug-in's {function:?} returned {result}{colon}{warning}"))
}

/// # Safety
/// It is a C string, or null.
unsafe fn text(start: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

/// How a communicator wants its traffic classed. -1 is no wish.
static NO_CLASS: c_int = -1;

impl Plugin {
    /// Starts the plug-in in this file, once for each process. `None` if there is no such file.
    pub(super) fn get(file: &str) -> Option<Result<&'static Self>> {
        type Started = Vec<(String, Result<&'static Plugin>)>;
        static STARTED: PerProcess<Mutex<Started>> = PerProcess::new();
        static FIRST: OnceLock<Process> = OnceLock::new();
        let mut started = lock(STARTED.get());
        if let Some((_, plugin)) = started.iter().find(|(known, _)| known == file) {
            return Some(plugin.clone());
        }
        // SAFETY: whoever installs or names a plug-in vouches for it. A symbol that is bound only
        // at its first use would end the process if it were missing.
        let plugin = match unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) } {
            // Its threads and its state would be the parent's.
            Ok(_) if !FIRST.get_or_init(Process::current).is_current() => {
                Err(format!("{file} was started before this process was forked"))
            }
            // It is never unloaded, since it may have threads.
            // SAFETY: as above.
            Ok(library) => unsafe { Self::start(Box::leak(Box::new(library))) }
                .map_err(|why| format!("{file}: {why}")),
            Err(error) => match std::error::Error::source(&error).unwrap_or(&error).to_string() {
                why if why.starts_with(&format!("{file}: cannot open shared object file")) => {
                    return None;
                }
                why => Err(format!("{file} cannot be loaded: {why}")),
            },
        };
        let plugin = plugin.map(|plugin| &*Box::leak(Box::new(plugin)));
        started.push((file.into(), plugin.clone()));
        Some(plugin)
    }

    /// # Safety
    /// What the library exports under a plug-in's names is as NCCL wants it.
    unsafe fn start(library: &Library) -> Result<Self> {
        // SAFETY: the caller's promise. The properties have room for those of every version.
        unsafe {
            let table = |version| {
                Some((version, *library.get::<*const _>(format!("ncclNetPlugin_v{version}")).ok()?))
            };
            let Some((version, table)) = VERSIONS.rev().find_map(table) else {
                let (first, last) = VERSIONS.into_inner();
                let other = (1..100)
                    .rev()
                    .find_map(table)
                    .map_or("no ncclNetPlugin".into(), |it| format!("version {}", it.0));
                return Err(format!(
                    "it has {other}, and allfold knows versions {first} to {last}"
                ));
            };
            let mut plugin = Self {
                name: String::new(),
                version,
                devices: Vec::new(),
                table: *table,
                context: Handle::NONE,
            };
            let needed = [
                Init,
                Devices,
                GetProperties,
                Listen,
                Connect,
                Accept,
                RegMr,
                DeregMr,
                Isend,
                Irecv,
                Test,
                CloseSend,
                CloseRecv,
                CloseListen,
            ];
            if let Some(missing) = needed.iter().find(|&&it| plugin.table[it as usize] == 0) {
                return Err(format!("it has no function for {missing:?}"));
            }
            plugin.name = text(plugin.table[0] as _);
            let log = logger::log as *const ();
            match version {
                ..=9 => call!(plugin, Init, log => *const ()),
                10 => call!(plugin, Init, log => *const (), 0 => usize),
                _ => {
                    call!(plugin, Init, &mut plugin.context => *mut Handle, 0 => u64, &NO_CLASS => *const c_int, log => *const (), 0 => usize)
                }
            }?;
            let mut count = 0;
            call!(plugin, Devices, &mut count => *mut c_int)?;
            for index in 0..count {
                let mut properties = [0_usize; 128];
                call!(plugin, GetProperties, index => c_int, properties.as_mut_ptr() => *mut usize)?;
                // Versions 8 and 9 each put a field before the speed.
                let numbers: &[c_int] = bytemuck::cast_slice(&properties[3..]);
                let megabits = numbers[version.min(9) as usize - 6].max(0) as u32;
                let [name, folder] = [0, 1].map(|field| text(properties[field] as _));
                plugin.devices.extend((numbers[0] & HOST_MEMORY != 0).then_some(Device {
                    index,
                    name,
                    folder,
                    megabits,
                }));
            }
            if plugin.devices.is_empty() {
                Err("it has found no device".into())
            } else {
                Ok(plugin)
            }
        }
    }

    pub(super) fn listen(&self, device: c_int) -> Result<(Handle, Address)> {
        let (mut listener, mut address) = (Handle::NONE, Address::default());
        // SAFETY: the pointers are to locals.
        unsafe {
            match self.version {
                ..=10 => {
                    call!(self, Listen, device => c_int, &mut address => *mut Address, &mut listener => *mut Handle)
                }
                _ => {
                    call!(self, Listen, self.context => Handle, device => c_int, &mut address => *mut Address, &mut listener => *mut Handle)
                }
            }
        }?;
        Ok((listener, address))
    }

    /// To be repeated until it gives a connection. The plug-in keeps its progress in `address`.
    pub(super) fn connect(&self, device: c_int, address: &mut Address) -> Result<Option<Handle>> {
        let (mut connection, mut offload) = (Handle::NONE, Handle::NONE);
        let (out, offload) = (&raw mut connection, &raw mut offload);
        // SAFETY: the pointers are to locals, or borrowed.
        unsafe {
            match self.version {
                ..=9 => {
                    call!(self, Connect, device => c_int, address => *mut Address, out => *mut Handle, offload => *mut Handle)
                }
                10 => {
                    call!(self, Connect, device => c_int, &NO_CLASS => *const c_int, address => *mut Address, out => *mut Handle, offload => *mut Handle)
                }
                _ => {
                    call!(self, Connect, self.context => Handle, device => c_int, address => *mut Address, out => *mut Handle, offload => *mut Handle)
                }
            }
        }?;
        Ok(connection.if_any())
    }

    /// To be repeated until it gives a connection.
    ///
    /// # Safety
    /// Here and below, every handle is open and of the kind that its name says.
    pub(super) unsafe fn accept(&self, listener: Handle) -> Result<Option<Handle>> {
        let (mut connection, mut offload) = (Handle::NONE, Handle::NONE);
        // SAFETY: the caller's promise, and the pointers are to locals.
        unsafe {
            call!(self, Accept, listener => Handle, &mut connection => *mut Handle, &mut offload => *mut Handle)
        }?;
        Ok(connection.if_any())
    }

    /// # Safety
    /// The memory outlasts its registration.
    pub(super) unsafe fn register(
        &self,
        connection: Handle,
        memory: &SharedMemory,
    ) -> Result<Handle> {
        let mut registration = Handle::NONE;
        // SAFETY: the caller's promise. Lengths are `int`s in older versions, which read the lower
        // half of the same register.
        unsafe {
            call!(self, RegMr, connection => Handle, memory.as_ptr() => *mut u8, memory.len() => usize, HOST_MEMORY => c_int, &mut registration => *mut Handle)
        }?;
        Ok(registration)
    }

    /// # Safety
    /// As for [`Self::accept`].
    pub(super) unsafe fn deregister(&self, connection: Handle, registration: Handle) {
        // SAFETY: the caller's promise.
        let _ = unsafe { call!(self, DeregMr, connection => Handle, registration => Handle) };
    }

    /// aws-ofi-nccl gives the error of one connection, such as that to a peer which has finished, to
    /// whichever call finds it. So there an error counts only if it keeps coming.
    fn doubted(&self, outcome: Result<()>, errors_in_a_row: &mut u32) -> Result<()> {
        *errors_in_a_row = if outcome.is_ok() { 0 } else { *errors_in_a_row + 1 };
        if *errors_in_a_row < MOST_DOUBTED && self.name.ends_with("Libfabric") {
            Ok(())
        } else {
            outcome
        }
    }

    /// Starts an `Isend` or `Irecv`, unless the plug-in wants to be asked again.
    ///
    /// # Safety
    /// The bytes lie in the registered memory, and are the plug-in's until the request is done.
    pub(super) unsafe fn post(
        &self,
        function: Function,
        connection: Handle,
        bytes: *mut [u8],
        mut registration: Handle,
        errors_in_a_row: &mut u32,
    ) -> Result<Option<Handle>> {
        let (mut request, mut start, mut len) = (Handle::NONE, bytes.cast::<u8>(), bytes.len());
        let (out, mut tag, mut profiler) = (&raw mut request, 0, 0);
        // SAFETY: the caller's promise. Where a length is an `int`, that is its lower half.
        let outcome = unsafe {
            match (function, self.version) {
                (Isend, ..=9) => {
                    call!(self, Isend, connection => Handle, start => *mut u8, len => usize, tag => c_int, registration => Handle, out => *mut Handle)
                }
                (Isend, _) => {
                    call!(self, Isend, connection => Handle, start => *mut u8, len => usize, tag => c_int, registration => Handle, profiler => usize, out => *mut Handle)
                }
                (_, ..=9) => {
                    call!(self, Irecv, connection => Handle, 1 => c_int, &mut start => *mut *mut u8, &mut len => *mut usize, &mut tag => *mut c_int, &mut registration => *mut Handle, out => *mut Handle)
                }
                _ => {
                    call!(self, Irecv, connection => Handle, 1 => c_int, &mut start => *mut *mut u8, &mut len => *mut usize, &mut tag => *mut c_int, &mut registration => *mut Handle, &mut profiler => *mut usize, out => *mut Handle)
                }
            }
        };
        let is_sound = outcome.is_ok();
        self.doubted(outcome, errors_in_a_row).map(|()| request.if_any().filter(|_| is_sound))
    }

    /// The bytes that a request has moved, once it is done. That closes it.
    ///
    /// # Safety
    /// As for [`Self::accept`].
    pub(super) unsafe fn test(
        &self,
        request: Handle,
        errors_in_a_row: &mut u32,
    ) -> Result<Option<usize>> {
        let (mut done, mut bytes) = (0, [0; 8]);
        // SAFETY: the caller's promise, and the pointers are to locals.
        let outcome = unsafe {
            call!(self, Test, request => Handle, &mut done => *mut c_int, bytes.as_mut_ptr() => *mut c_int)
        };
        if done == 0 { self.doubted(outcome, errors_in_a_row) } else { outcome }?;
        Ok((done != 0).then_some(bytes[0] as usize))
    }

    /// # Safety
    /// `function` is the one that closes this kind of handle, which is not used again.
    pub(super) unsafe fn close(&self, function: Function, handle: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, function, handle => Handle) }
    }
}
