//! The outcome of a check, and its text form.

use std::fmt;
use std::path::PathBuf;

use crate::{Header, Library, Linkage, Version};

/// The answer of a check. A proven disagreement outweighs anything that could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "lowercase"))]
pub enum Verdict {
    /// Everything was read, agrees, and meets the requirements.
    Agree,
    /// Something could not be found, read or run.
    Unknown,
    /// The files disagree, or a requirement fails.
    Disagree,
}

impl Verdict {
    /// The exit status of `allfold check`: 0 to agree, 1 to disagree, 2 if it cannot tell.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Agree => 0,
            Self::Disagree => 1,
            Self::Unknown => 2,
        }
    }
}

/// One reason why a check did not pass.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Problem {
    /// What this problem alone would make of the check.
    pub verdict: Verdict,
    /// What is wrong, with paths and versions.
    pub message: String,
    /// What to do about it.
    pub mend: String,
}

impl Problem {
    pub(crate) fn disagree(message: impl Into<String>, mend: impl Into<String>) -> Self {
        Self { verdict: Verdict::Disagree, message: message.into(), mend: mend.into() }
    }

    pub(crate) fn unknown(message: impl Into<String>, mend: impl Into<String>) -> Self {
        Self { verdict: Verdict::Unknown, message: message.into(), mend: mend.into() }
    }
}

/// Which half of NCCL a file is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum FileKind {
    /// An `nccl.h`.
    Header,
    /// A shared or static library.
    Library,
}

/// A copy of a header or library that the search came upon.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Candidate {
    /// Header or library.
    pub kind: FileKind,
    /// Where it is.
    #[cfg_attr(feature = "serde", serde(serialize_with = "crate::file::serialize_path"))]
    pub path: PathBuf,
    /// What led to it, such as `NCCL_ROOT` or `pip`.
    pub source: String,
    /// Its NCCL version, if that could be read.
    pub version: Option<Version>,
    /// allfold's version, if it is allfold.
    pub allfold: Option<Version>,
    /// Why it cannot be read or used.
    pub error: Option<String>,
    /// Whether a build would take this one.
    pub wins: bool,
}

/// All that a check found. `Display` gives the text that `allfold check` prints.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Report {
    /// The worst of the problems' verdicts.
    pub verdict: Verdict,
    /// The header that was checked, if one could be read.
    pub header: Option<Header>,
    /// The library that was checked, if one could be read.
    pub library: Option<Library>,
    /// Empty exactly when the verdict is [`Verdict::Agree`].
    pub problems: Vec<Problem>,
    /// Worth knowing, but no reason to fail.
    pub notes: Vec<String>,
    /// Every copy that was found, in the order of the search.
    pub copies: Vec<Candidate>,
}

fn describe(nccl: Option<Version>, allfold: Option<Version>) -> String {
    match (nccl, allfold) {
        (Some(nccl), Some(allfold)) => format!("NCCL {nccl} (allfold {allfold})"),
        (Some(nccl), None) => format!("NCCL {nccl}"),
        (None, _) => "an NCCL of unknown version".into(),
    }
}

impl Library {
    pub(crate) fn description(&self) -> String {
        describe(self.version, self.allfold)
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = self.error.clone().unwrap_or_else(|| describe(self.version, self.allfold));
        write!(f, "{}: {what}, from {}", self.path.display(), self.source)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let was_named = |copy: &Candidate| copy.wins && copy.source == crate::search::ARGUMENT;
        if !self.copies.iter().all(was_named) {
            writeln!(f, "copies, in the order of the search (* wins):")?;
            for copy in &self.copies {
                writeln!(f, "  {} {copy}", if copy.wins { '*' } else { ' ' })?;
            }
        }
        if let Some(header) = &self.header {
            writeln!(
                f,
                "header   {}: {}",
                header.path.display(),
                describe(Some(header.version), header.allfold)
            )?;
        }
        if let Some(library) = &self.library {
            let cuda =
                library.cuda.as_ref().map(|cuda| format!(" for CUDA {cuda}")).unwrap_or_default();
            let linkage = if library.linkage == Linkage::Static { "static" } else { "shared" };
            let (path, what) = (library.path.display(), library.description());
            writeln!(f, "library  {path}: {what}{cuda}, {linkage}, {}", library.cpu)?;
        }
        for note in &self.notes {
            writeln!(f, "note: {note}")?;
        }
        for Problem { verdict, message, mend } in &self.problems {
            let label = if *verdict == Verdict::Disagree { "error" } else { "cannot tell" };
            writeln!(f, "{label}: {message}\n  mend: {mend}")?;
        }
        f.write_str(match self.verdict {
            Verdict::Agree if self.header.is_some() => "ok: header and library agree",
            Verdict::Agree => "ok: the library has all that is needed",
            Verdict::Disagree => "failed: this NCCL will not do",
            Verdict::Unknown => "failed: NCCL could not be checked",
        })
    }
}
