//! Reads a DLPack capsule without consuming it, so its own destructor still frees the tensor.

use std::{ffi::c_void, slice};

use pyo3::{exceptions::PyBufferError, prelude::*, types::PyCapsule};

const READ_ONLY: u64 = 1;

/// `DLTensor`, which is also how the unversioned `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

/// The address, shape, strides in elements (none if compact), type code, bits, lanes, and whether
/// it is read-only.
type Layout = (usize, Vec<i64>, Option<Vec<i64>>, u8, u8, u16, bool);

#[pyfunction]
pub(crate) fn read_dlpack(capsule: &Bound<'_, PyCapsule>) -> PyResult<Layout> {
    // SAFETY: a capsule of either name holds that structure, with a length and a stride for each
    // dimension, for as long as it lives. Every version starts with its number.
    unsafe {
        let (tensor, flags) = if capsule.is_valid_checked(Some(c"dltensor")) {
            (capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref(), 0)
        } else {
            let versioned = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
            let major = versioned.cast::<u32>().read();
            if major != 1 {
                return Err(PyBufferError::new_err(format!("DLPack {major} is not supported")));
            }
            let versioned = versioned.cast::<Versioned>().as_ref();
            (&versioned.tensor, versioned.flags)
        };
        let list = |start: *const i64| {
            let length = usize::try_from(tensor.dimensions).ok().filter(|_| !start.is_null())?;
            Some(slice::from_raw_parts(start, length).to_vec())
        };
        Ok((
            tensor.data.expose_provenance().wrapping_add(tensor.byte_offset as usize),
            list(tensor.shape).unwrap_or_default(),
            list(tensor.strides),
            tensor.code,
            tensor.bits,
            tensor.lanes,
            flags & READ_ONLY != 0,
        ))
    }
}
