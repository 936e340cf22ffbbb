//! Windows, and the one-sided calls on them.

use std::{
    ptr,
    sync::{Arc, Mutex, PoisonError},
};

use allfold::{
    Error,
    raw::{self, Memory, OneSidedCall, Put, Signals, WindowId},
};
use pyo3::prelude::*;

use crate::{
    calls::memory_of,
    communicator::Communicator,
    error::{abortable, exception, interruptible},
};

/// The fields drop in order, so the window is gone before its array.
struct Open {
    registration: Registration,
    _array: Py<PyAny>,
}

struct Registration(Arc<allfold::Communicator>, WindowId);

impl Drop for Registration {
    fn drop(&mut self) {
        // Only a forked child is refused. Failures of GPU work are the communicator's to report.
        let _ = raw::deregister_window(&self.0, self.1);
    }
}

/// It is locked and shared as [`Communicator`] is.
#[pyclass(frozen, module = "allfold._native")]
pub(crate) struct Window(Mutex<Option<Arc<Open>>>);

impl Window {
    fn get(&self, py: Python<'_>) -> PyResult<Arc<Open>> {
        let open = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        open.ok_or_else(|| exception(py, Error::InvalidUsage("the window is closed".into())))
    }

    fn run(
        &self,
        py: Python<'_>,
        stream: Option<usize>,
        call: impl FnOnce(WindowId) -> OneSidedCall + Send,
    ) -> PyResult<()> {
        let open = self.get(py)?;
        interruptible(py, move |interrupt| {
            let Registration(communicator, id) = &open.registration;
            let memory = memory_of(stream);
            // SAFETY: the package has found the source in an array, which it holds until this returns.
            unsafe { raw::run_one_sided(communicator, &call(*id), memory, interrupt) }
        })
    }
}

#[pymethods]
impl Window {
    /// `extent` is the address and the number of bytes of `array`, which has a `stream` if it is on a GPU.
    #[new]
    fn new(
        py: Python<'_>,
        communicator: &Communicator,
        extent: (usize, usize),
        stream: Option<usize>,
        array: Py<PyAny>,
    ) -> PyResult<Self> {
        let communicator = communicator.get(py)?;
        let registration = abortable(py, &communicator, || {
            let start = ptr::with_exposed_provenance_mut(extent.0);
            if let Memory::Device(stream) = memory_of(stream) {
                // What is queued to fill the array must not follow a peer's put.
                // SAFETY: the stream is the array's.
                unsafe { raw::wait_for_stream(&communicator, stream) }?;
            }
            // SAFETY: the array is kept until the window is deregistered.
            let id =
                unsafe { raw::register_window(&communicator, start, extent.1, stream.is_some()) }?;
            Ok(Registration(Arc::clone(&communicator), id))
        })?;
        Ok(Self(Mutex::new(Some(Arc::new(Open { registration, _array: array })))))
    }

    /// `source` is an address and a number of bytes, and `place` a peer and an offset.
    fn put(
        &self,
        py: Python<'_>,
        source: (usize, usize),
        place: (usize, usize),
        signal: usize,
        stream: Option<usize>,
    ) -> PyResult<()> {
        let ((address, bytes), (peer, offset)) = (source, place);
        self.run(py, stream, |id| {
            let source = ptr::with_exposed_provenance(address);
            OneSidedCall::Put(Put { source, bytes, peer, window: Some(id), offset, signal })
        })
    }

    fn wait(
        &self,
        py: Python<'_>,
        peer: usize,
        signal: usize,
        count: usize,
        stream: Option<usize>,
    ) -> PyResult<()> {
        self.run(py, stream, |_| OneSidedCall::Wait(vec![Signals { peer, signal, count }]))
    }

    fn address(&self, py: Python<'_>, rank: usize) -> PyResult<Option<usize>> {
        let Registration(communicator, id) = &self.get(py)?.registration;
        let address = raw::window_address(communicator, *id, rank, 0)
            .map_err(|error| exception(py, error))?;
        Ok(address.map(|it| it.expose_provenance().get()))
    }

    fn close(&self, py: Python<'_>) {
        let open = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        // The array is released here, under the GIL, and not at some later call.
        if let Some(Open { registration, _array }) = open.and_then(Arc::into_inner) {
            py.detach(move || drop(registration));
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}
