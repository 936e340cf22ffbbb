//! What can go wrong on the way to a GPU.

use crate::driver::Version;

/// An error of the GPU executor.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no driver, or no such GPU.
    #[error("{0}")]
    Unavailable(String),
    /// The driver predates the oldest CUDA that the kernels are built for.
    #[error("the NVIDIA driver supports CUDA {}, but allfold needs {} or later: update the driver", Version(*.found), Version(*.needed))]
    OldDriver {
        /// The driver's version, as 1000 times the major number plus 10 times the minor.
        found: i32,
        /// The oldest that works, likewise.
        needed: i32,
    },
    /// A call to the driver failed.
    #[error("{function} failed with CUDA error {code}: {text}")]
    Driver {
        /// The driver's function.
        function: &'static str,
        /// Its `CUresult`.
        code: u32,
        /// The driver's words for it.
        text: &'static str,
    },
    /// The request cannot be served, and nothing was launched for it.
    #[error("{0}")]
    Refused(String),
    /// The ranks could not agree or connect.
    #[error(transparent)]
    Net(#[from] allfold_bootstrap::Error),
}

impl From<allfold_os::Error> for Error {
    fn from(error: allfold_os::Error) -> Self {
        Self::Net(error.into())
    }
}

impl From<Box<allfold_bootstrap::Failure>> for Error {
    fn from(failure: Box<allfold_bootstrap::Failure>) -> Self {
        Self::Net((*failure).into())
    }
}
