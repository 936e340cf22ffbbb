//! An open device with its protection domain, which a process's workers share, and its events.

use std::{
    ffi::{CStr, c_int, c_uint, c_void},
    mem, ptr,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use allfold_os::{PerProcess, Process, between_forks, lock};

use super::{Error, Result, created, never_block, sys::*};

static OPEN: PerProcess<Mutex<Vec<Weak<Device>>>> = PerProcess::new();

type RegisterAt = unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
type RegisterDmaBuf =
    unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;

/// The functions that old releases of libibverbs lack.
pub(super) struct Newer {
    /// From rdma-core 28. Only this takes the flags that a device may ignore.
    pub(super) ibv_reg_mr_iova2: Option<RegisterAt>,
    /// From rdma-core 34.
    pub(super) ibv_reg_dmabuf_mr: Option<RegisterDmaBuf>,
}

/// Regions and queue pairs hold an `Arc` of this, so it closes last.
pub(crate) struct Device {
    pub(super) library: &'static Library,
    pub(super) context: *mut ibv_context,
    pub(super) domain: *mut ibv_pd,
    pub(super) newer: &'static Newer,
    name: String,
    /// By port, how often it has been reported down. The first counts for the whole device.
    outages: [AtomicU32; 256],
    owner: Process,
}

// SAFETY: libibverbs' objects may be used from any thread, and these fields never change.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    pub(crate) fn open(name: &str) -> Result<Arc<Self>> {
        let mut open = lock(OPEN.get());
        open.retain(|device| device.strong_count() > 0);
        if let Some(device) = open.iter().filter_map(Weak::upgrade).find(|it| it.name == name) {
            return Ok(device);
        }
        let device = allfold_os::above_standard_streams(|| Self::open_anew(name))?;
        open.push(Arc::downgrade(&device));
        Ok(device)
    }

    fn open_anew(name: &str) -> Result<Arc<Self>> {
        let (library, newer) = between_forks(load)?;
        let mut device = Self {
            library,
            context: between_forks(|| open_context(library, name))?,
            domain: ptr::null_mut(),
            newer,
            name: name.to_owned(),
            outages: [const { AtomicU32::new(0) }; 256],
            owner: Process::current(),
        };
        // SAFETY: the context is open.
        unsafe {
            device.domain =
                between_forks(|| created("ibv_alloc_pd", library.ibv_alloc_pd(device.context)))?;
            never_block((*device.context).async_fd)?;
        }
        Ok(Arc::new(device))
    }

    /// Takes the device's asynchronous events, and tells `report` of each that means trouble.
    pub(crate) fn read_events(&self, mut report: impl FnMut(&str)) {
        // SAFETY: all zeros is a valid event, whose element is a port's number for a port's events.
        // The texts are static.
        unsafe {
            let mut event: ibv_async_event = mem::zeroed();
            while self.library.ibv_get_async_event(self.context, &mut event) == 0 {
                let (kind, port) = (event.event_type, *event.element.port_num as u8);
                self.library.ibv_ack_async_event(&mut event);
                let text = CStr::from_ptr(self.library.ibv_event_type_str(kind)).to_string_lossy();
                match kind {
                    IBV_EVENT_DEVICE_FATAL => _ = self.outages[0].fetch_add(1, Relaxed),
                    IBV_EVENT_PORT_ERR => _ = self.outages[usize::from(port)].fetch_add(1, Relaxed),
                    IBV_EVENT_GID_CHANGE | IBV_EVENT_LID_CHANGE | IBV_EVENT_CQ_ERR => {}
                    _ => continue,
                }
                report(&format!("the RDMA device {} reports: {text}", self.name));
            }
        }
    }

    /// How often any reader of the events has found this port down.
    pub(crate) fn outages(&self, port: u8) -> u32 {
        [0, port].iter().map(|&it| self.outages[usize::from(it)].load(Relaxed)).sum()
    }

    pub(super) fn port(&self, number: u8) -> Result<ibv_port_attr> {
        // SAFETY: the context is open. The exported `ibv_query_port` fills the oldest form of the
        // struct, which is a prefix of ours, and all zeros is a valid value of that.
        unsafe {
            let mut port: ibv_port_attr = mem::zeroed();
            let answer = self.library.ibv_query_port(self.context, number, (&raw mut port).cast());
            super::status("ibv_query_port", answer).map(|()| port)
        }
    }

    /// Whether this port is up now.
    pub(crate) fn is_active(&self, port: u8) -> bool {
        self.port(port).is_ok_and(|port| port.state == IBV_PORT_ACTIVE)
    }

    /// False in a forked child.
    pub(super) fn is_ours(&self) -> bool {
        self.owner.is_current()
    }

    /// Runs `destroy`, unless this is a forked child.
    pub(super) fn tear_down(&self, destroy: impl FnOnce(&Library)) {
        if self.is_ours() {
            between_forks(|| destroy(self.library));
        }
    }

    pub(super) fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context lives as long as `self`, and its table is fixed once it is open.
        unsafe { &(*self.context).ops }
    }
}

/// The library is never unloaded, since providers keep pointers into it.
fn load() -> Result<&'static (Library, Newer)> {
    static LIBRARY: OnceLock<(Library, Newer)> = OnceLock::new();
    if let Some(library) = LIBRARY.get() {
        return Ok(library);
    }
    // SAFETY: its initialisers have no preconditions, and our declarations come from its header.
    let loaded = unsafe {
        libloading::Library::new("libibverbs.so.1").and_then(|library| {
            let newer = Newer {
                ibv_reg_mr_iova2: library.get("ibv_reg_mr_iova2").ok().map(|it| *it),
                ibv_reg_dmabuf_mr: library.get("ibv_reg_dmabuf_mr").ok().map(|it| *it),
            };
            Ok((Library::from_library(library)?, newer))
        })
    };
    let loaded = loaded.map_err(|error| {
        let cause = std::error::Error::source(&error);
        Error::Library(cause.map_or_else(|| error.to_string(), ToString::to_string))
    })?;
    Ok(LIBRARY.get_or_init(|| loaded))
}

/// Shows `visit` the devices that this process may open, with their names.
fn with_devices<T>(
    verbs: &Library,
    visit: impl FnOnce(&mut dyn Iterator<Item = (&CStr, *mut ibv_device)>) -> T,
) -> Result<T> {
    let mut count = 0;
    // SAFETY: the list holds `count` devices until it is freed.
    unsafe {
        let list = created("ibv_get_device_list", verbs.ibv_get_device_list(&mut count))?;
        let named = |device| (CStr::from_ptr(verbs.ibv_get_device_name(device)), device);
        let result = visit(&mut (0..count as usize).map(|index| named(*list.add(index))));
        verbs.ibv_free_device_list(list);
        Ok(result)
    }
}

/// A container often sees more devices in sysfs than these.
pub(crate) fn device_names() -> Result<Vec<String>> {
    let list = || {
        with_devices(&load()?.0, |all| all.map(|it| it.0.to_string_lossy().into_owned()).collect())
    };
    allfold_os::above_standard_streams(|| between_forks(list))
}

fn open_context(verbs: &Library, name: &str) -> Result<*mut ibv_context> {
    with_devices(verbs, |devices| {
        let mut named = devices.filter(|device| device.0.to_bytes() == name.as_bytes());
        let (_, device) = named.next().ok_or_else(|| Error::Unlisted(name.to_owned()))?;
        // SAFETY: the device is listed, and an open context outlives the list.
        created("ibv_open_device", unsafe { verbs.ibv_open_device(device) })
    })?
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything made from these has been dropped, having held an `Arc` of us.
        self.tear_down(|verbs| unsafe {
            if !self.domain.is_null() {
                verbs.ibv_dealloc_pd(self.domain);
            }
            verbs.ibv_close_device(self.context);
        });
    }
}
