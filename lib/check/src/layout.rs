//! Where headers and libraries sit inside a prefix, and what a library may be called.

use std::path::{Path, PathBuf};

use crate::file;

/// The folders of `prefix` that may hold `nccl.h`, best first.
pub(crate) fn include_dirs(prefix: &Path) -> Vec<PathBuf> {
    let include = prefix.join("include");
    let mut folders = vec![include.clone()];
    folders.extend(multiarch(&include));
    folders.extend(cuda_targets(prefix).iter().map(|target| target.join("include")));
    // NCCL's own source tree after `make`, and a folder with everything in it.
    folders.extend([prefix.join("build/include"), prefix.to_owned()]);
    folders
}

/// The folders of `prefix` that may hold the library, best first.
pub(crate) fn library_dirs(prefix: &Path) -> Vec<PathBuf> {
    let mut folders = multiarch(&prefix.join("lib"));
    folders.extend([prefix.join("lib"), prefix.join("lib64")]);
    folders.extend(cuda_targets(prefix).iter().map(|target| target.join("lib")));
    folders.extend([prefix.join("build/lib"), prefix.to_owned()]);
    folders
}

/// The prefixes that a file may belong to: the folder above its own, past a multiarch folder.
pub(crate) fn prefix_of(file: &Path) -> Option<PathBuf> {
    let folder = std::path::absolute(file::folder_of(file)).ok()?;
    let is_layout =
        |folder: &&Path| ["include", "lib", "lib64"].iter().any(|name| folder.ends_with(name));
    let inner = folder.ancestors().take(2).find(is_layout);
    Some(inner.and_then(Path::parent).unwrap_or(&folder).to_owned())
}

fn multiarch(folder: &Path) -> Vec<PathBuf> {
    file::entries(folder, |name| name.contains("-linux-"))
}

fn cuda_targets(prefix: &Path) -> Vec<PathBuf> {
    file::entries(&prefix.join("targets"), |name| name.ends_with("-linux"))
}

/// The libraries in a folder, in the order that builds prefer: the linker's name, the loader's,
/// full versions from the newest, archives.
pub(crate) fn libraries_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths = file::entries(folder, |name| rank(name).is_some());
    paths.sort_by_key(|path| rank(path.file_name()?.to_str()?));
    paths
}

/// Whether `-lnccl`, `-lnccl_static` or the loader asks for this very name.
pub(crate) fn is_asked_for_by_name(path: &Path, soname: Option<&str>) -> bool {
    ["libnccl.so", "libnccl_static.a", "libnccl.a"]
        .into_iter()
        .chain(soname)
        .any(|name| path.ends_with(name))
}

/// The numbers in a name such as `libnccl.so.2.18.1`.
pub(crate) fn numbers_in_name(name: &str) -> Option<Vec<u16>> {
    name.strip_prefix("libnccl.so.")?.split('.').map(|part| part.parse().ok()).collect()
}

fn rank(name: &str) -> Option<(u8, std::cmp::Reverse<Vec<u16>>)> {
    let (class, numbers) = match name {
        "libnccl.so" => (0, Vec::new()),
        "libnccl_static.a" => (3, Vec::new()),
        "libnccl.a" => (4, Vec::new()),
        _ => numbers_in_name(name)
            .map(|numbers| (if numbers.len() == 1 { 1 } else { 2 }, numbers))?,
    };
    Some((class, std::cmp::Reverse(numbers)))
}
