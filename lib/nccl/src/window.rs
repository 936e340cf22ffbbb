//! Windows. A handle is a tag, the communicator's place in the table, and the window's id.
//!
//! That is no valid address, so a kernel that looks inside one, as NVIDIA's device API would, faults and
//! cannot take other data for the addresses of its peers.

use std::{
    ffi::{c_int, c_void},
    ptr::{self, NonNull},
};

use allfold::raw::{self, WindowId};

use crate::{
    Result,
    abi::*,
    argument::{invalid, natural, present, store},
    group, handle,
    member::{CAPACITY, MEMBERS},
};

const INDEX_SHIFT: u32 = 32;
const TAG_SHIFT: u32 = 48;
const TAG: usize = 0x0af1;

pub(crate) fn id_of(window: ncclWindow_t) -> Result<WindowId> {
    match window.addr() >> TAG_SHIFT {
        TAG => Ok(WindowId(window.addr() as u32)),
        _ => Err(invalid(format_args!("{window:p} is not a window that allfold made"))),
    }
}

pub(crate) unsafe fn register(
    comm: ncclComm_t,
    buffer: *mut c_void,
    bytes: usize,
    window: *mut ncclWindow_t,
    _flags: c_int,
) -> Result {
    let member = handle::find(comm)?;
    // SAFETY: the caller's contract.
    unsafe { store("window", window, ptr::null_mut())? };
    if bytes == 0 || buffer.is_null() {
        return Ok(());
    }
    let on_gpu = raw::is_stream_ordered(buffer.cast());
    let (start, place, index) =
        (buffer.expose_provenance(), window.expose_provenance(), handle::unpack(comm).index);
    // SAFETY: the caller keeps the buffer until it is deregistered, and `window` until the group ends.
    group::meet(member, move |communicator| unsafe {
        let WindowId(id) = raw::register_window(communicator, start as *mut u8, bytes, on_gpu)?;
        let handle =
            ptr::without_provenance_mut(TAG << TAG_SHIFT | index << INDEX_SHIFT | id as usize);
        store("window", place as *mut ncclWindow_t, handle)?;
        raw::register(communicator, start as *mut u8, bytes)
    })
}

pub(crate) fn deregister(comm: ncclComm_t, window: ncclWindow_t) -> Result {
    let Some(start) = NonNull::new(buffer_of(comm, window)?) else { return Ok(()) };
    let member = handle::find(comm)?;
    raw::deregister(member.communicator()?, start.as_ptr().cast())?;
    raw::deregister_window(member.communicator()?, id_of(window)?)
}

pub(crate) unsafe fn buffer(
    comm: ncclComm_t,
    window: ncclWindow_t,
    buffer: *mut *mut c_void,
) -> Result {
    // SAFETY: the caller's contract.
    unsafe { store("buffer", buffer, buffer_of(comm, window)?) }
}

pub(crate) unsafe fn peer_address(
    window: ncclWindow_t,
    offset: usize,
    peer: c_int,
    address: *mut *mut c_void,
) -> Result {
    let id = id_of(present("window", window)?.as_ptr())?;
    let member = MEMBERS
        .pin_any((window.addr() >> INDEX_SHIFT) % CAPACITY)
        .filter(|it| it.process.is_current());
    let member =
        member.ok_or_else(|| invalid(format_args!("the window's communicator has ended")))?;
    let found = raw::window_address(member.communicator()?, id, natural("peer", peer)?, offset)?;
    // SAFETY: the caller's contract.
    unsafe { store("address", address, found.map_or(ptr::null_mut(), |it| it.as_ptr().cast())) }
}

/// NULL for a NULL window.
fn buffer_of(comm: ncclComm_t, window: ncclWindow_t) -> Result<*mut c_void> {
    let member = handle::find(comm)?;
    if window.is_null() {
        return Ok(ptr::null_mut());
    }
    let communicator = member.communicator()?;
    let found = raw::window_address(communicator, id_of(window)?, communicator.rank(), 0)?;
    Ok(found.map_or(ptr::null_mut(), |it| it.as_ptr().cast()))
}
