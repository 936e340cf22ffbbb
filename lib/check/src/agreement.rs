//! The rules by which a header, a library and a binary agree. Each gives its problems with a mend.

use std::collections::BTreeSet;
use std::path::Path;

use crate::library::Elf;
use crate::{Header, Library, Linkage, Problem, Version, file, layout};

const ONE_INSTALLATION: &str = "take both from one installation: set NCCL_ROOT to its prefix and unset \
    NCCL_INCLUDE_DIR and NCCL_LIB_DIR, or reinstall it if both are in one prefix";

/// A header against itself and the `allfold.h` beside it.
pub(crate) fn within_header(header: &Header) -> Option<Problem> {
    if let Some((ours, theirs)) =
        header.allfold.zip(header.companion_version).filter(|(a, b)| a != b)
    {
        let (path, companion) = (header.path.display(), header.companion());
        let message =
            format!("{path} is allfold {ours}, but {} is allfold {theirs}", companion.display());
        return Some(Problem::disagree(message, "reinstall allfold in that prefix"));
    }
    let (stated, right) = (header.code?, header.version.code()?);
    (stated != right).then(|| {
        let (path, version) = (header.path.display(), header.version);
        let meaning = Version::from_code(stated).map(|other| format!(" (NCCL {other})")).unwrap_or_default();
        Problem::disagree(
            format!("{path} says NCCL {version}, whose code is {right}, but its NCCL_VERSION_CODE is {stated}{meaning}"),
            "restore the header that came with the library",
        )
    })
}

/// A header against a library. Only the first difference is given, since the rest follow from it.
pub(crate) fn header_and_library(header: &Header, library: &Library) -> Option<Problem> {
    let (header_path, version) = (header.path.display(), header.version);
    let (library_path, what) = (library.path.display(), library.description());
    if let Some(other) = library.version.filter(|other| !other.agrees_with(version)) {
        let abi = if other.major() == version.major() { "" } else { ", which is another ABI" };
        let message = format!(
            "header {header_path} is NCCL {version}, but library {library_path} is {what}{abi}"
        );
        return Some(Problem::disagree(message, ONE_INSTALLATION));
    }
    if let Some(allfold) = header.allfold.filter(|_| header.allfold != library.allfold) {
        let theirs = library
            .allfold
            .map_or(format!("{what} and not allfold"), |other| format!("allfold {other}"));
        let message = format!(
            "header {header_path} belongs to allfold {allfold}, but library {library_path} is {theirs}"
        );
        return Some(Problem::disagree(message, ONE_INSTALLATION));
    }
    missing(&header.functions, library).map(|names| {
        let message = format!(
            "header {header_path} (NCCL {version}) declares functions that library {library_path}, {what}, \
             does not export: {names}"
        );
        Problem::disagree(message, ONE_INSTALLATION)
    })
}

/// A library against the others in its folder that the linker or the loader may take instead.
pub(crate) fn library_and_neighbours(library: &Library, with_archives: bool) -> Vec<Problem> {
    let path = library.path.display();
    let mut neighbours = layout::libraries_in(file::folder_of(&library.path));
    neighbours.retain(|other| {
        layout::is_asked_for_by_name(other, library.soname.as_deref())
            && (with_archives || other.extension().is_none_or(|extension| extension != "a"))
            && file::identity(other) != file::identity(&library.path)
    });
    let compare = |neighbour: &Path| {
        let mend = "remove the one that is left over, or reinstall NCCL in that folder";
        let other_path = neighbour.display();
        match Library::read(neighbour) {
            Err(why) => Some(Problem::unknown(format!("{other_path}, beside {path}, {why}"), mend)),
            Ok(other) if (other.version, other.allfold) == (library.version, library.allfold) => {
                None
            }
            Ok(other) if other.version.is_none() || library.version.is_none() => {
                Some(Problem::unknown(
                    format!("{other_path} and {path} do not both state a version"),
                    mend,
                ))
            }
            Ok(other) => {
                let (ours, theirs) = (library.description(), other.description());
                Some(Problem::disagree(
                    format!("{path} is {ours}, but {other_path} beside it is {theirs}"),
                    mend,
                ))
            }
        }
    };
    neighbours.iter().filter_map(|neighbour| compare(neighbour)).collect()
}

/// A program or library that calls NCCL, against the library that it is to run with.
pub(crate) fn binary_and_library(path: &Path, binary: &Elf, library: &Library) -> Vec<Problem> {
    let (path, library_path, what) =
        (path.display(), library.path.display(), library.description());
    let mend = "use the NCCL that it was built with or a later one, or rebuild it against this one";
    let mut problems = Vec::new();
    if binary.cpu != library.cpu {
        let message =
            format!("{path} is for {}, but {library_path} is for {}", binary.cpu, library.cpu);
        problems.push(Problem::disagree(message, format!("use an NCCL for {}", binary.cpu)));
    }
    if let Some(needed) = binary.needed.iter().find(|name| name.starts_with("libnccl.so.")) {
        if library.linkage == Linkage::Static {
            let message = format!("{path} loads {needed}, but {library_path} is a static library");
            problems.push(Problem::disagree(message, "check it against the shared library"));
        } else if let Some(soname) = library.soname.as_ref().filter(|soname| *soname != needed) {
            problems.push(Problem::disagree(
                format!("{path} loads {needed}, but {library_path} is {soname}"),
                mend,
            ));
        }
    }
    if let Some(names) = missing(&binary.imports, library) {
        let message =
            format!("{path} needs symbols that {library_path}, {what}, does not export: {names}");
        problems.push(Problem::disagree(message, mend));
    }
    problems
}

/// A remark on a library whose name, or that of the file it links to, claims another version.
pub(crate) fn misleading_name(library: &Library) -> Option<String> {
    let (major, minor, patch) = library.version?.numbers()?;
    let real = file::identity(&library.code_path);
    let claimed = layout::numbers_in_name(real.file_name()?.to_str()?)?;
    (![major, minor, patch].starts_with(&claimed))
        .then(|| format!("despite its name, {} holds {}", real.display(), library.description()))
}

fn missing(wanted: &BTreeSet<String>, library: &Library) -> Option<String> {
    let names: Vec<_> = wanted.difference(&library.exports).map(String::as_str).collect();
    (!names.is_empty()).then(|| names.join(", "))
}
