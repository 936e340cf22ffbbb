//! `allfold._native`: the part of the Python package that cannot be Python. It only translates.
//!
//! It takes raw addresses, and is private for that reason: the package finds them in arrays, checks
//! their lengths, and keeps their owners alive. Nothing here waits while it holds the GIL.

mod calls;
mod communicator;
mod dlpack;
mod error;
mod memory;
mod store;
mod window;

use pyo3::prelude::*;

/// Each setting's name, and its value if it has one.
#[pyfunction]
fn settings(py: Python<'_>) -> PyResult<Vec<(&'static str, Option<String>)>> {
    let settings = allfold::settings::Settings::load().map_err(|it| error::exception(py, it))?;
    Ok(settings
        .entries()
        .iter()
        .map(|it| (it.setting.name, it.effective().map(Into::into)))
        .collect())
}

/// Calls `work` with a GPU current, and beside other threads' graph captures.
#[pyfunction]
fn visit_gpu<'py>(ordinal: usize, work: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let outcome = allfold::raw::visit_gpu(ordinal, || work.call0());
    outcome.map_err(|it| error::exception(work.py(), it))?
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", allfold::VERSION)?;
    module.add_class::<calls::Request>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<memory::HostMemory>()?;
    module.add_class::<window::Window>()?;
    module.add_function(wrap_pyfunction!(communicator::join_id, module)?)?;
    module.add_function(wrap_pyfunction!(calls::estimate, module)?)?;
    module.add_function(wrap_pyfunction!(settings, module)?)?;
    module.add_function(wrap_pyfunction!(visit_gpu, module)?)?;
    module.add_function(wrap_pyfunction!(calls::run, module)?)?;
    module.add_function(wrap_pyfunction!(calls::start, module)?)?;
    module.add_function(wrap_pyfunction!(communicator::join_job, module)?)?;
    module.add_function(wrap_pyfunction!(communicator::join_through_store, module)?)?;
    module.add_function(wrap_pyfunction!(dlpack::read_dlpack, module)?)
}
