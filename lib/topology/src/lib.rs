//! The GPUs and network adapters of a host, how far apart they are, and which serves which.
//!
//! Everything is read from a sysfs tree whose root the caller gives, and what cannot be read counts
//! as absent. No driver is loaded, so "there is a device, but no library" can be said.
#![forbid(unsafe_code)]

mod adapter;
mod assignment;
mod pci;

use std::fs;
use std::path::{Path, PathBuf};

pub use adapter::{Adapter, Gid, Reach, adapters};
pub use assignment::{Assignment, Candidate, Client, MOST_NEAR, assign};
pub use pci::{Distance, Place, gpus};

/// Where the kernel's tree is.
pub fn sysfs() -> &'static Path {
    Path::new("/sys")
}

fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    found.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

fn text(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}
