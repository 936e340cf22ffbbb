//! Host memory from allfold's allocator, owned by a Python object.

use std::ptr;

use allfold::raw;
use pyo3::prelude::*;

use crate::error::interruptible;

#[pyclass(frozen, module = "allfold._native")]
pub(crate) struct HostMemory {
    #[pyo3(get)]
    address: usize,
}

#[pymethods]
impl HostMemory {
    #[new]
    fn new(py: Python<'_>, bytes: usize) -> PyResult<Self> {
        interruptible(py, |_| {
            Ok(Self { address: raw::allocate_host(bytes)?.expose_provenance().get() })
        })
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: every array on this memory refers to this object. Only a forked child, whose
        // allocator does not know the address, is refused.
        let _ = unsafe { raw::free(ptr::with_exposed_provenance_mut(self.address)) };
    }
}
