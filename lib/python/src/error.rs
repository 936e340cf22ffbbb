//! allfold's errors as the exceptions of `allfold._errors`, and waits that Ctrl-C can end.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use allfold::{Communicator, Error};
use pyo3::prelude::*;

/// The exception that the library's one table names for `error`.
pub(crate) fn exception(py: Python<'_>, error: Error) -> PyErr {
    let build = || {
        let class = py.import("allfold._errors")?.getattr(error.kind().python_exception())?;
        let exception = class.call1((error.to_string(),))?;
        exception.setattr("rank", error.rank())?;
        Ok(PyErr::from_value(exception))
    };
    build().unwrap_or_else(|failure: PyErr| failure)
}

/// Runs `work` without the GIL. It gets a check for signals, and is to stop once that says yes;
/// the result is then whatever the signal's handler raised.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(&mut dyn FnMut() -> bool) -> allfold::Result<T> + Send,
) -> PyResult<T> {
    let mut raised = None;
    let outcome = py.detach(|| {
        work(&mut || {
            raised = raised.take().or_else(|| Python::try_attach(|py| py.check_signals().err())?);
            raised.is_some()
        })
    });
    match raised {
        Some(raised) => Err(raised),
        None => outcome.map_err(|error| exception(py, error)),
    }
}

/// [`interruptible`] for work that only an abort of its communicator can end.
pub(crate) fn abortable<T: Send>(
    py: Python<'_>,
    communicator: &Communicator,
    work: impl FnOnce() -> allfold::Result<T> + Send,
) -> PyResult<T> {
    interruptible(py, |interrupt| {
        thread::scope(|scope| {
            let (done, outcome) = mpsc::channel();
            scope.spawn(move || drop(done.send(work())));
            loop {
                match outcome.recv_timeout(Duration::from_millis(100)) {
                    Err(RecvTimeoutError::Timeout) if interrupt() => communicator.abort(),
                    Err(RecvTimeoutError::Timeout) => {}
                    ended => return ended.expect("the work does not panic"),
                }
            }
        })
    })
}
