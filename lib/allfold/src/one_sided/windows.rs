//! Registering windows, and finding their parts.

use std::{
    os::fd::AsFd,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use allfold_bootstrap::Bootstrap;
use allfold_os::{SharedMemory, lock};
use allfold_plan::{Call, Memory};

use super::tables::{Registered, WindowId};
use crate::{Communicator, Error, Result, log, state::State};

static WINDOWS: AtomicU32 = AtomicU32::new(1);

/// Makes these bytes this rank's part of a new window. Every rank calls it, in its place among the
/// collectives, and all with one kind of memory. The parts may differ in size.
///
/// # Safety
/// The bytes stay allocated until the window is deregistered or the communicator is dropped, and other
/// ranks may write them at any time until then.
pub unsafe fn register_window(
    communicator: &Communicator,
    start: *mut u8,
    bytes: usize,
    on_gpu: bool,
) -> Result<WindowId> {
    let state = &communicator.state;
    if bytes as u64 >= Call::BYTE_LIMIT || start.addr().checked_add(bytes).is_none() {
        return Err(Error::InvalidArgument("a window must be shorter than 2^48 bytes".into()));
    }
    state.check_usable()?;
    on_gpu.then(|| state.healthy_gpu()).transpose()?;
    // Unlike the steps below, this is watched: a rank that is absent gets named.
    communicator.barrier()?;
    let window = log::scoped(|| set_up(state, start.expose_provenance(), bytes, on_gpu))
        .map_err(|error| state.answer(error))?;
    state.one_sided().has_had[window.memory as usize].store(true, Relaxed);
    let id = WindowId(WINDOWS.fetch_add(1, Relaxed));
    lock(&state.one_sided().windows).insert(id, Arc::new(window));
    Ok(id)
}

fn set_up(state: &State, start: usize, bytes: usize, on_gpu: bool) -> Result<Registered> {
    let (bootstrap, tables) = (state.bootstrap(), state.one_sided());
    let offers = bootstrap.all_gather(&(on_gpu, bytes))?;
    if let Some(other) = offers.iter().position(|it| it.0 != offers[0].0) {
        let [first, other] = [0, other].map(|rank| {
            (bootstrap.describe(rank as u32), if offers[rank].0 { "GPU" } else { "host" })
        });
        return Err(Error::InvalidArgument(format!(
            "a window takes one kind of memory, but {} gave {} memory and {} {} memory",
            first.0, first.1, other.0, other.1
        )));
    }
    let (number, memory) = (
        tables.registrations.fetch_add(1, Relaxed),
        if on_gpu { Memory::Device } else { Memory::Host },
    );
    let mapped = on_gpu
        .then(|| Ok::<_, Error>(state.healthy_gpu()?.map_window(start as u64, bytes as u64)?))
        .transpose()?;
    let (addresses, on_host) = match &mapped {
        Some(mapped) => (mapped.addresses.iter().map(|&it| it as usize).collect(), Vec::new()),
        None => map_on_host(bootstrap, start, bytes, |rank| offers[rank as usize].1)?,
    };
    lock(&tables.relay.inbox).windows.insert(number, (memory, start..start + bytes));
    // No rank puts before this has ended, so every inbox knows the window by then.
    let relayed = || -> Result<()> {
        if bootstrap.all_gather(&(!on_gpu || addresses.contains(&0)))?.contains(&true) {
            tables.relay.open()?;
            on_gpu.then(|| tables.relay.attach(state.healthy_gpu()?.relay_rings()?)).transpose()?;
        }
        Ok(())
    };
    relayed().inspect_err(|_| lock(&tables.relay.inbox).forget(number, tables.relay.rings()))?;
    let parts = offers.iter().map(|it| it.1).zip(addresses).collect();
    Ok(Registered { number, memory, parts, on_gpu: mapped.into(), _on_host: on_host })
}

/// Collective. It succeeds for the ranks of a machine on which every part is from our allocator.
fn map_on_host(
    bootstrap: &Bootstrap,
    start: usize,
    bytes: usize,
    size_of: impl Fn(u32) -> usize,
) -> Result<(Vec<usize>, Vec<SharedMemory>)> {
    let ours = allfold_transport::export(start as *const u8, bytes);
    let offsets = bootstrap.all_gather(&ours.as_ref().map(|it| it.1))?;
    let (own, mut addresses, mut mappings) = (bootstrap.rank(), vec![0; offsets.len()], Vec::new());
    addresses[own as usize] = start;
    let mut neighbours =
        (0..bootstrap.size()).filter(|&rank| bootstrap.peer(rank).host == bootstrap.peer(own).host);
    if let Some((file, _)) =
        ours.filter(|_| neighbours.all(|rank| offsets[rank as usize].is_some()))
    {
        bootstrap.pass_round(file.as_fd(), &mut |rank, file| {
            if rank != own
                && bootstrap.peer(rank).domain == bootstrap.peer(own).domain
                && let (Some(offset), Ok(memory)) =
                    (offsets[rank as usize], SharedMemory::map(file))
                && offset.saturating_add(size_of(rank)) <= memory.len()
            {
                addresses[rank as usize] = memory.as_ptr().expose_provenance() + offset;
                mappings.push(memory);
            }
            Ok(())
        })?;
    }
    Ok((addresses, mappings))
}

fn unknown() -> Error {
    Error::InvalidArgument(
        "that is not a window of this communicator, or has been deregistered".into(),
    )
}

pub(super) fn find(state: &State, id: WindowId) -> Result<Arc<Registered>> {
    state.bootstrap().check_process()?;
    lock(&state.one_sided().windows).get(&id).cloned().ok_or_else(unknown)
}

/// Ends this rank's use of a window. The caller has waited for the signals of all puts into its own
/// part, or has queued those waits.
pub fn deregister_window(communicator: &Communicator, id: WindowId) -> Result<()> {
    let state = &communicator.state;
    state.bootstrap().check_process()?;
    let tables = state.one_sided();
    let window = lock(&tables.windows).remove(&id).ok_or_else(unknown)?;
    // A relayed put is copied into place by the kernel that waits for it.
    if window.memory == Memory::Device
        && tables.relay.rings().is_some()
        && tables.has_gpu_waits.load(Relaxed)
    {
        // A failure is the communicator's to report.
        let _ = communicator.wait();
    }
    lock(&tables.relay.inbox).forget(window.number, tables.relay.rings());
    let mapped = lock(&window.on_gpu).take().zip(state.gpu());
    // While suspended there is no put to wait for, and no kernel may run.
    let mapped = mapped.filter(|_| !state.is_suspended());
    Ok(mapped.map_or(Ok(()), |(mapped, engine)| engine.retire_window(mapped))?)
}

/// Where this process, or for a window in GPU memory its kernels, can read and write a byte of a rank's
/// part. `None` if that part cannot be mapped here.
pub fn window_address(
    communicator: &Communicator,
    id: WindowId,
    rank: usize,
    offset: usize,
) -> Result<Option<NonNull<u8>>> {
    let window = find(&communicator.state, id)?;
    match window.parts.get(rank) {
        Some(&(bytes, address)) if offset < bytes.max(1) => {
            Ok(NonNull::new(address as *mut u8)
                .map(|it| it.map_addr(|at| at.saturating_add(offset))))
        }
        Some((bytes, _)) => Err(Error::InvalidArgument(format!(
            "offset {offset} lies outside the {bytes} bytes that rank {rank} has in the window"
        ))),
        None => Err(Error::InvalidArgument(format!(
            "rank {rank} is not one of the {} ranks",
            window.parts.len()
        ))),
    }
}

/// Whether it has had windows, and all in host memory. Every rank gets the same answer.
pub fn has_host_windows_only(communicator: &Communicator) -> bool {
    communicator.state.one_sided().has_had.each_ref().map(|it| it.load(Relaxed)) == [true, false]
}
