//! What bindings ask of a communicator's GPU and its streams, besides calls.

use std::ffi::c_void;

use allfold_cuda::{Engine, Gpu, Stream};

use crate::{Communicator, Error, Result, log, state::no_gpu};

/// Gives a GPU to a communicator that joined without one. Every rank calls it, on one thread.
pub fn attach_gpu(communicator: &Communicator, ordinal: usize) -> Result<()> {
    let state = &communicator.state;
    state.status()?;
    match communicator.gpu() {
        Some(ours) if ours == ordinal => Ok(()),
        Some(ours) => Err(Error::InvalidUsage(format!(
            "this communicator serves GPU {ours}, and cannot serve GPU {ordinal} too"
        ))),
        None => log::scoped(|| {
            let config = communicator.as_parent.recipe.cuda_config();
            let engine = allfold_os::above_standard_streams(|| Gpu::open(ordinal))
                .and_then(|gpu| Engine::connect(state.bootstrap(), Some(gpu), &config))
                .map_err(|error| state.fail_here(error.into()))?;
            let twice = |_| Error::InvalidUsage("two threads attached a GPU at once".into());
            state.backends().gpu.set(engine.ok_or_else(no_gpu)?).map_err(twice)
        }),
    }
}

/// Does `work` on a GPU, for a binding's own thread: that has no current GPU, and its waits would
/// spoil a graph that another thread is capturing.
pub fn visit_gpu<T>(ordinal: usize, work: impl FnOnce() -> T) -> Result<T> {
    Ok(Gpu::visit(ordinal, work)?)
}

/// Records the caller's `CUevent` on a stream of the communicator's GPU.
///
/// # Safety
/// The event and the stream are valid.
pub unsafe fn record_event(
    communicator: &Communicator,
    event: *mut c_void,
    stream: Stream,
) -> Result<()> {
    // SAFETY: the caller's promise.
    Ok(unsafe { communicator.state.healthy_gpu()?.record_event(event, stream) }?)
}

/// Whether the GPU's kernels can use any memory of the process, as under HMM or on Grace Hopper.
/// There a stream may be making, or still reading, a buffer that looks like the host's.
#[inline]
pub fn reaches_pageable(communicator: &Communicator) -> bool {
    let state = &communicator.state;
    state.gpu().is_some_and(Engine::reaches_pageable) && state.bootstrap().check_process().is_ok()
}

/// Whether work given to a stream now would go into a graph.
///
/// # Safety
/// The stream is valid, and belongs to the communicator's GPU.
pub unsafe fn is_capturing(communicator: &Communicator, stream: Stream) -> Result<bool> {
    let state = &communicator.state;
    // SAFETY: the caller's promise.
    unsafe { state.healthy_gpu()?.is_capturing(stream) }.map_err(|error| state.answer(error.into()))
}

/// Waits until the work on a stream has ended, or the communicator has failed.
///
/// # Safety
/// As for [`is_capturing`], which has said no.
pub unsafe fn wait_for_stream(communicator: &Communicator, stream: Stream) -> Result<()> {
    let state = &communicator.state;
    state.poll(&mut || (), &|| {
        // SAFETY: the caller's promise.
        unsafe { state.healthy_gpu()?.is_done(stream) }.map_err(|error| state.answer(error.into()))
    })
}
