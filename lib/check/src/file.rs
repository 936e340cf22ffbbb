//! Opens files that others named, and says in plain words what is wrong with those that do not open.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// Why a file told nothing, as words that follow its path: "is empty".
pub(crate) type Unreadable = String;

/// Opens a regular file that has contents, and gives its length.
pub(crate) fn open(path: &Path) -> Result<(File, u64), Unreadable> {
    // Look before opening: opening a pipe would wait for a writer.
    let metadata =
        fs::metadata(path).map_err(|error| match (error.kind(), fs::read_link(path)) {
            (ErrorKind::NotFound, Ok(target)) => {
                format!("is a dangling link to {}", target.display())
            }
            (ErrorKind::NotFound, Err(_)) => "does not exist".to_owned(),
            _ => format!("cannot be opened: {error}"),
        })?;
    if metadata.is_dir() {
        return Err("is a folder, not a file".into());
    }
    if !metadata.is_file() {
        return Err("is not a regular file".into());
    }
    if metadata.len() == 0 {
        return Err("is empty".into());
    }
    let file = File::open(path).map_err(|error| format!("cannot be opened: {error}"))?;
    Ok((file, metadata.len()))
}

/// Maps a file, so that only the pages that are looked at get read: NVIDIA's libraries are
/// hundreds of megabytes of GPU code around a few of symbols and strings.
pub(crate) fn map(path: &Path) -> Result<memmap2::Mmap, Unreadable> {
    let (file, _) = open(path)?;
    // SAFETY: the mapping is read-only and short-lived. Like the linker and the loader, we rely on
    // a library being replaced by renaming and not rewritten while it is read.
    unsafe { memmap2::Mmap::map(&file) }.map_err(|error| format!("cannot be read: {error}"))
}

/// Whether there is a folder entry, even a dangling link: that is to be reported, not passed over.
pub(crate) fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// The same for every path to one file.
pub(crate) fn identity(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

/// The folder that holds `path`, which is `.` for a bare name.
pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The entries of a folder whose names pass `wanted`, in order. None if it cannot be listed.
pub(crate) fn entries(folder: &Path, wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let listing = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = listing
        .filter(|entry| entry.file_name().to_str().is_some_and(&wanted))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

/// Serialises a path whether or not it is UTF-8.
#[cfg(feature = "serde")]
pub(crate) fn serialize_path<S: serde::Serializer>(
    path: &Path,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}
