//! CUDA versions, and whether a library suits the CUDA of a build.

use std::fmt;

use crate::version::leading_number;
use crate::{Library, Problem, matrix};

/// The first CUDA whose minor versions share one runtime and one driver.
const FIRST_MINOR_COMPATIBLE: u16 = 11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cuda {
    pub(crate) major: u16,
    minor: Option<u16>,
}

impl Cuda {
    /// Reads `12` or `12.4` from the start of `text`.
    pub(crate) fn leading(text: &str) -> Option<Self> {
        let (major, rest) = leading_number(text)?;
        let minor = rest.strip_prefix('.').and_then(leading_number).map(|(minor, _)| minor);
        Some(Self { major, minor })
    }

    /// Reads a version as people and their tools write it: `12`, `12.4.1`, `V12.4.131`, `cuda-12.4`, `cu124`.
    pub(crate) fn parse(typed: &str) -> Result<Self, Problem> {
        let text = typed.trim().to_ascii_lowercase();
        let digits = text.trim_start_matches("cuda").trim_start_matches("cu");
        let digits = digits.trim_start_matches(['v', '-', '_', ' ']);
        let is_well_formed = digits.split('.').all(|part| part.parse::<u16>().is_ok());
        match Self::leading(digits).filter(|_| is_well_formed) {
            Some(cuda @ Self { major: 1..50, .. }) => Ok(cuda),
            // PyTorch's tags, and CUDART_VERSION.
            Some(Self { major: tag @ 50..500, minor: None }) => {
                Ok(Self { major: tag / 10, minor: Some(tag % 10) })
            }
            Some(Self { major: code @ 5000..50_000, minor: None }) => {
                Ok(Self { major: code / 1000, minor: Some(code % 1000 / 10) })
            }
            _ => Err(Problem::unknown(
                format!("{typed:?} is not a CUDA version"),
                "write it like 12.4",
            )),
        }
    }

    /// What the number in `libcudart.so.N` tells.
    pub(crate) fn as_named_by_runtime(self) -> Self {
        Self { minor: self.minor.filter(|_| self.major < FIRST_MINOR_COMPATIBLE), ..self }
    }

    fn mixes_with(self, other: Self) -> bool {
        let minors_differ =
            self.minor.zip(other.minor).is_some_and(|(ours, theirs)| ours != theirs);
        self.major == other.major && (self.major >= FIRST_MINOR_COMPATIBLE || !minors_differ)
    }

    /// Whether a build for this CUDA can use `library`.
    pub(crate) fn admits(self, library: &Library) -> Result<(), Problem> {
        let path = library.path.display();
        let rows = matrix::rows();
        let oldest = rows.first().map(|row| row.cuda);
        let too_old = oldest.filter(|oldest| self.major < oldest.major);
        if library.allfold.is_some() {
            return too_old.map_or(Ok(()), |oldest| {
                let message =
                    format!("{path} is allfold, which needs CUDA {oldest} or later, not {self}");
                Err(Problem::disagree(message, "use a newer CUDA"))
            });
        }

        let row = rows.iter().find(|row| row.major == self.major);
        let range = row.map(|row| format!(" {}", row.nccl)).unwrap_or_default();
        let or_allfold =
            if too_old.is_none() { ", or allfold, which serves every CUDA" } else { "" };
        let mend = format!("use a build of NVIDIA's NCCL{range} for CUDA {self}{or_allfold}");
        match library.cuda.as_deref().and_then(Self::leading) {
            Some(built_for) if self.mixes_with(built_for) => Ok(()),
            Some(built_for) => {
                let what = library.description();
                Err(Problem::disagree(
                    format!("{path} is {what} built for CUDA {built_for}, not {self}"),
                    mend,
                ))
            }
            None => Err(Problem::unknown(
                format!("{path} does not say which CUDA it was built for"),
                mend,
            )),
        }
    }
}

impl fmt::Display for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.major)?;
        self.minor.map_or(Ok(()), |minor| write!(f, ".{minor}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_versions_as_they_are_typed() {
        for typed in
            ["12.4", " 12.4\r\n", "12.4.1", "V12.4.131", "cuda-12.4", "CUDA 12.4", "cu124", "12040"]
        {
            assert_eq!(Cuda::parse(typed).unwrap().to_string(), "12.4", "{typed:?}");
        }
        for typed in ["", "twelve", "12.x", "12,4", "0", "-", "550.54.14"] {
            assert!(Cuda::parse(typed).is_err(), "{typed:?}");
        }
    }
}
