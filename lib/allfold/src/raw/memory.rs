//! Memory that other ranks can reach directly.

use std::{collections::HashMap, ptr::NonNull, sync::Mutex};

use allfold_cuda::{Allocation, Gpu};
use allfold_os::PerProcess;
use allfold_plan::Call;

use crate::{Communicator, Error, Result, log};

/// What `allocate` has given out on GPUs, by address.
static ON_GPUS: PerProcess<Mutex<HashMap<usize, Allocation>>> = PerProcess::new();

/// Allocates on the calling thread's GPU, or as [`allocate_host`] does where there is none.
pub fn allocate(bytes: usize) -> Result<NonNull<u8>> {
    let Some(gpu) = Gpu::current()? else { return allocate_host(bytes) };
    let virtual_memory = log::load_settings()?.values.virtual_memory();
    let memory = Allocation::new(&gpu, checked(bytes)?, virtual_memory)?;
    let start = memory.start();
    ON_GPUS.get().lock().expect("its holders do not panic").insert(start.addr().get(), memory);
    Ok(start)
}

/// Allocates zeroed host memory that ranks on this machine read without a copy.
pub fn allocate_host(bytes: usize) -> Result<NonNull<u8>> {
    Ok(allfold_transport::allocate(checked(bytes)?)?)
}

/// Frees what either allocator gave, and refuses any other address. Null is let pass.
///
/// # Safety
/// Nothing uses the memory any more, queued work on a GPU included.
pub unsafe fn free(start: *mut u8) -> Result<()> {
    let Some(start) = NonNull::new(start) else { return Ok(()) };
    let on_gpu =
        ON_GPUS.get().lock().expect("its holders do not panic").remove(&start.addr().get());
    // SAFETY: the allocator knows its own addresses, and the caller has finished with it.
    if on_gpu.is_some() || unsafe { allfold_transport::free(start.as_ptr()) } {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!("allfold did not allocate {start:p}")))
}

/// Lets other ranks' kernels read a buffer from [`allocate`] directly where they can, which makes
/// large calls on it faster. It does not wait for them, and does nothing for other memory.
///
/// # Safety
/// The buffer stays allocated until it is deregistered or the communicator is dropped.
pub unsafe fn register(communicator: &Communicator, start: *mut u8, bytes: usize) -> Result<()> {
    communicator.status()?;
    if communicator.as_parent.recipe.values.zero_copy() {
        // SAFETY: the caller's promise.
        communicator.state.backends().all().for_each(|it| unsafe { it.register(start, bytes) });
    }
    Ok(())
}

/// Undoes [`register`], without waiting for other ranks.
pub fn deregister(communicator: &Communicator, start: *mut u8) -> Result<()> {
    communicator.state.bootstrap().check_process()?;
    communicator.state.backends().all().for_each(|backend| backend.deregister(start));
    Ok(())
}

/// An allocation of nothing still has an address of its own.
fn checked(bytes: usize) -> Result<usize> {
    let too_long =
        || Error::InvalidArgument("an allocation must be shorter than 2^48 bytes".into());
    Some(bytes.max(1)).filter(|&bytes| (bytes as u64) < Call::BYTE_LIMIT).ok_or_else(too_long)
}
