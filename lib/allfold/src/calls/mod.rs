//! Where every call enters, from Rust, C and Python: it is validated, and goes to its backend.

mod estimate;
mod request;
mod validate;

use std::sync::Arc;

use allfold_cuda::Engine;
use allfold_host::{Executor, Few};
use allfold_plan::Call;

pub use self::{estimate::estimate, request::Request, validate::validate};
use crate::{
    Communicator, Result,
    backend::{Backend, Memory},
    state::State,
};

/// Runs a host call to its end, or queues a GPU call.
///
/// # Safety
/// The call's buffers have the lengths that [`Call::buffer_bytes`] gives, and nothing else uses
/// them until the call is over. A stream is valid, and belongs to the communicator's GPU. An uneven
/// call comes from an [`UnevenCall`](crate::raw::UnevenCall) of this communicator, which lives
/// until a host call is over or a GPU call is queued.
#[inline(always)]
pub unsafe fn run(communicator: &Communicator, call: &Call, memory: Memory) -> Result<()> {
    let state = &*communicator.state;
    if call.kind.is_point_to_point() && call.rank == state.rank() {
        // SAFETY: the caller's promise. A group refuses it, since its other half is missing.
        return unsafe { run_group(&[(communicator, *call, memory)]) };
    }
    validate(communicator, call)?;
    // SAFETY: the call is valid, and the rest is the caller's promise.
    unsafe { run_valid(state, call, memory) }
}

/// Not inlined, so that each entry point can afford a [`validate`] that is made for its kind.
#[inline(never)]
unsafe fn run_valid(state: &State, call: &Call, memory: Memory) -> Result<()> {
    let _range = state.nvtx.map(|it| it.range(call.kind));
    // SAFETY: the caller's promise.
    let submitted = unsafe {
        match memory {
            Memory::Host => state.backends().host.submit(call, memory),
            Memory::Device(_) => state.healthy_gpu()?.submit(call, memory),
        }
    };
    submitted.map_err(|error| state.answer(error))
}

/// Queues the GPU calls with one launch for each communicator, then runs the host calls together
/// to their end. Either all the calls are valid and start, or none does.
///
/// # Safety
/// As for [`run`], for each call.
pub unsafe fn run_group(calls: &[(&Communicator, Call, Memory)]) -> Result<()> {
    validate_all(calls)?;
    // SAFETY: the calls are valid, and the rest is the caller's promise.
    unsafe { run_valid_group(calls) }
}

/// As [`run_group`], for a caller that checks each call as it is made.
///
/// # Safety
/// As for [`run_group`], and each call has passed [`validate`].
pub unsafe fn run_valid_group(calls: &[(&Communicator, Call, Memory)]) -> Result<()> {
    // The process may have forked since, or the group's own meetings have suspended a communicator.
    calls.iter().try_for_each(|(communicator, ..)| communicator.state.check_usable())?;
    if let Some(communicator) = sole_exchanger(calls) {
        let (state, calls) = (&communicator.state, calls.iter().map(|(_, call, _)| call));
        let _range = state.nvtx.map(|it| it.range("group"));
        // SAFETY: the calls are valid, and the rest is the caller's promise.
        let outcome = unsafe { state.backends().host.run_point_to_point(calls) };
        return outcome.map_err(|failure| state.answer(failure.into()));
    }
    // SAFETY: the caller's promise; the wait cannot be interrupted, so the calls end here.
    unsafe { submit_group(calls) }?.wait(&mut || false)
}

/// Queues the GPU calls, and starts the host calls in this order.
///
/// # Safety
/// As for [`run`], for each call. A host call is over when its request has given `Ok(true)` from a
/// test, `Ok` from a wait or an error other than [`Error::Interrupted`](crate::Error::Interrupted),
/// or has been dropped.
pub unsafe fn start(calls: &[(&Communicator, Call, Memory)]) -> Result<Request> {
    validate_all(calls)?;
    // SAFETY: the calls are valid, and the rest is the caller's promise.
    let mut request = unsafe { submit_group(calls) }?;
    // Peers need not wait for the caller's first test. The request keeps any error.
    _ = request.test();
    Ok(request)
}

/// The communicator of a group that has only host sends and receives between one rank and others.
#[inline]
fn sole_exchanger<'a>(calls: &[(&'a Communicator, Call, Memory)]) -> Option<&'a Communicator> {
    let &(first, ..) = calls.first()?;
    let fits = |(communicator, call, memory): &(&Communicator, Call, Memory)| {
        Arc::ptr_eq(&communicator.state, &first.state)
            && matches!(memory, Memory::Host)
            && call.kind.is_point_to_point()
            && call.rank != first.state.rank()
    };
    calls.iter().all(fits).then_some(first)
}

fn validate_all(calls: &[(&Communicator, Call, Memory)]) -> Result<()> {
    calls.iter().try_for_each(|(communicator, call, _)| validate(communicator, call))
}

/// # Safety
/// As for [`start`], and each call has passed [`validate`].
#[inline]
unsafe fn submit_group(calls: &[(&Communicator, Call, Memory)]) -> Result<Request> {
    validate::check_sends_to_self(calls)?;
    let _range = match calls {
        [(on, call, _)] => on.state.nvtx.map(|it| it.range(call.kind)),
        _ => calls.first().and_then(|it| it.0.state.nvtx).map(|it| it.range("group")),
    };
    let on = |host: bool| calls.iter().filter(move |it| matches!(it.2, Memory::Host) == host);
    on(false).try_for_each(|(communicator, ..)| communicator.state.healthy_gpu().map(drop))?;
    let on_gpus =
        on(false).filter_map(|(to, call, memory)| Some(((), to.state.gpu()?, call, *memory)));
    let on_host =
        on(true).map(|(to, call, memory)| (&to.state, &to.state.backends().host, call, *memory));
    let (mut tickets, mut first_error) = (Few::new(), None);
    // SAFETY: the calls are valid, and the rest is the caller's promise.
    let submitted = unsafe {
        Engine::submit_group(on_gpus, |(), _| ()).and_then(|()| {
            Executor::submit_group(on_host, |state, started| match started {
                Ok(ticket) => tickets.push((Arc::clone(state), ticket)),
                Err(error) => _ = first_error.get_or_insert(state.answer(error)),
            })
        })
    };
    // None of the group's calls can be counted on, so every communicator's peers must be told.
    submitted
        .inspect_err(|error| calls.iter().for_each(|it| _ = it.0.state.answer(error.clone())))?;
    Ok(Request::new(tickets, first_error))
}
