//! Making, asking and ending communicators.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use allfold::{
    Builder, Error, UniqueId,
    raw::{self, Pending},
};
use pyo3::prelude::*;

use crate::{
    error::{abortable, exception, interruptible},
    store::Store,
};

#[pyclass(frozen, module = "allfold._native")]
pub(crate) struct Communicator {
    /// Locked only under the GIL and never for a wait, so no fork can find it held. Calls that are
    /// under way have their own references, and the last to go closes the communicator.
    open: Mutex<Option<Arc<allfold::Communicator>>>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
}

/// What a builder is told. `Options` in `_native.pyi` is the same.
#[derive(FromPyObject)]
pub(crate) struct Options {
    gpu: Option<usize>,
    /// `None` for the settings' timeout, and infinite for none.
    seconds: Option<f64>,
    one_machine: bool,
    name: Option<String>,
    encrypt: Option<Vec<u8>>,
}

impl Options {
    fn builder(self) -> Builder {
        let mut builder = allfold::Communicator::builder();
        if let Some(gpu) = self.gpu {
            builder = builder.gpu(gpu);
        }
        if let Some(seconds) = self.seconds {
            builder = builder.timeout(Duration::try_from_secs_f64(seconds).ok());
        }
        if let Some(name) = self.name {
            builder = builder.name(&name);
        }
        if let Some(key) = self.encrypt {
            builder = builder.encrypt(&key);
        }
        if self.one_machine { builder.one_machine() } else { builder }
    }
}

/// Joins the job that a launcher started.
#[pyfunction]
pub(crate) fn join_job(py: Python<'_>, options: Options) -> PyResult<Communicator> {
    interruptible(py, |interrupt| raw::join_job(&options.builder(), interrupt)).map(Into::into)
}

/// Joins the ranks that meet at `id`. `place` is the rank and the size.
#[pyfunction]
pub(crate) fn join_id(
    py: Python<'_>,
    id: &[u8],
    place: (usize, usize),
    options: Options,
) -> PyResult<Option<Communicator>> {
    make(py, || Pending::join(&options.builder(), &UniqueId::from_bytes(id)?, place.0, place.1))
}

/// Joins through `store`, whose exceptions pass through. `place` is the rank and the size.
#[pyfunction]
pub(crate) fn join_through_store(
    py: Python<'_>,
    store: Py<PyAny>,
    key: &str,
    place: (usize, usize),
    options: Options,
) -> PyResult<Communicator> {
    let (store, (rank, size), builder) = (Store(store), place, options.builder());
    let joined = interruptible(py, |interrupt| {
        match raw::join_through_store(&builder, &store, key, rank, size, interrupt) {
            Ok(joined) => joined.map(Ok),
            Err(raised) => Ok(Err(raised)),
        }
    });
    Ok(joined??.into())
}

fn make(
    py: Python<'_>,
    start: impl FnOnce() -> allfold::Result<Pending> + Send,
) -> PyResult<Option<Communicator>> {
    let made = interruptible(py, |interrupt| start()?.wait(interrupt))?;
    Ok(made.map(Into::into))
}

impl From<allfold::Communicator> for Communicator {
    fn from(made: allfold::Communicator) -> Self {
        Self { rank: made.rank(), size: made.size(), open: Mutex::new(Some(Arc::new(made))) }
    }
}

impl Communicator {
    pub(crate) fn get(&self, py: Python<'_>) -> PyResult<Arc<allfold::Communicator>> {
        let open = self.slot().clone();
        open.ok_or_else(|| exception(py, Error::InvalidUsage("the communicator is closed".into())))
    }

    fn slot(&self) -> MutexGuard<'_, Option<Arc<allfold::Communicator>>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Communicator {
    #[getter]
    fn gpu(&self) -> Option<usize> {
        self.slot().as_ref()?.gpu()
    }

    fn attach_gpu(&self, py: Python<'_>, ordinal: usize) -> PyResult<()> {
        let communicator = self.get(py)?;
        interruptible(py, move |_| raw::attach_gpu(&communicator, ordinal))
    }

    fn status(&self, py: Python<'_>) -> PyResult<()> {
        self.get(py)?.status().map_err(|error| exception(py, error))
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let communicator = self.get(py)?;
        interruptible(py, move |interrupt| {
            raw::wait(&communicator, &mut || {
                if interrupt() {
                    communicator.abort();
                }
            })
        })
    }

    /// Infinite `seconds` are no limit.
    fn set_timeout(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        raw::set_timeout(&*self.get(py)?, Duration::try_from_secs_f64(seconds).ok());
        Ok(())
    }

    /// A peer, and whether it has sent or else left. `None` if the probe was cancelled.
    fn probe(&self, py: Python<'_>, peers: Vec<u32>) -> PyResult<Option<(u32, bool)>> {
        let communicator = self.get(py)?;
        Ok(finding(interruptible(py, move |_| raw::probe(&communicator, &peers))?))
    }

    /// Likewise for every peer whose GPU has sent, or that has left.
    fn probe_gpu(&self, py: Python<'_>, peers: Vec<u32>) -> PyResult<Vec<(u32, bool)>> {
        let communicator = self.get(py)?;
        let found = interruptible(py, move |_| raw::probe_gpu(&communicator, &peers))?;
        Ok(found.into_iter().filter_map(finding).collect())
    }

    fn cancel_probe(&self, py: Python<'_>) {
        let open = self.slot().clone();
        py.detach(move || open.iter().for_each(|communicator| raw::cancel_probe(communicator)));
    }

    fn split(&self, py: Python<'_>, color: Option<u32>, key: i32) -> PyResult<Option<Self>> {
        let parent = self.get(py)?;
        make(py, move || Pending::split(&parent, color, key, None))
    }

    fn shrink(&self, py: Python<'_>, excluded: Vec<usize>) -> PyResult<Option<Self>> {
        let parent = self.get(py)?;
        make(py, move || Pending::shrink(&parent, &excluded, None))
    }

    fn recover(&self, py: Python<'_>) -> PyResult<(Self, Vec<usize>)> {
        let parent = self.get(py)?;
        let (survivors, gone) =
            interruptible(py, |interrupt| raw::recover(&parent, None, interrupt))?;
        Ok((survivors.into(), gone))
    }

    fn grow_id(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let parent = self.get(py)?;
        interruptible(py, move |_| Ok(parent.grow_id()?.to_bytes().into()))
    }

    fn grow(&self, py: Python<'_>, size: usize, id: Option<&[u8]>) -> PyResult<Option<Self>> {
        let parent = self.get(py)?;
        make(py, move || {
            Pending::grow(&parent, size, id.map(UniqueId::from_bytes).transpose()?.as_ref(), None)
        })
    }

    fn revoke(&self, py: Python<'_>) -> PyResult<()> {
        let communicator = self.get(py)?;
        py.detach(move || communicator.revoke());
        Ok(())
    }

    fn suspend(&self, py: Python<'_>) -> PyResult<()> {
        let communicator = self.get(py)?;
        abortable(py, &communicator, || communicator.suspend())
    }

    fn resume(&self, py: Python<'_>) -> PyResult<()> {
        let communicator = self.get(py)?;
        abortable(py, &communicator, || communicator.resume())
    }

    fn is_suspended(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.get(py)?.is_suspended())
    }

    /// The bytes that suspending gives back, and those that stay.
    fn memory_use(&self, py: Python<'_>) -> PyResult<(usize, usize)> {
        let communicator = self.get(py)?;
        let used = py.detach(move || communicator.memory_use());
        Ok((used.suspendable, used.persistent))
    }

    /// As JSON.
    fn counters(&self, py: Python<'_>) -> PyResult<String> {
        let communicator = self.get(py)?;
        let counters = interruptible(py, move |_| communicator.counters())?;
        Ok(serde_json::to_string(&counters).expect("its keys are strings"))
    }

    fn overrule_quorum(&self, py: Python<'_>) -> PyResult<()> {
        self.get(py).map(|communicator| communicator.overrule_quorum())
    }

    fn abort(&self, py: Python<'_>) {
        let open = self.slot().clone();
        py.detach(move || open.into_iter().for_each(|communicator| communicator.abort()));
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let open = self.slot().take();
        let close = move || open.and_then(Arc::into_inner).map_or(Ok(()), |last| last.close());
        py.detach(close).map_err(|error| exception(py, error))
    }
}

impl Drop for Communicator {
    /// Closing waits for GPU work, which may need a rank that is another thread of this process.
    fn drop(&mut self) {
        if self.slot().is_some() {
            Python::try_attach(|py| {
                let open = self.slot().take();
                py.detach(move || drop(open));
            });
        }
    }
}

fn finding(probed: raw::Probed) -> Option<(u32, bool)> {
    match probed {
        raw::Probed::Sent(peer) => Some((peer, true)),
        raw::Probed::Left(peer) => Some((peer, false)),
        raw::Probed::Cancelled => None,
    }
}
