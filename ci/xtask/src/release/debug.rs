//! Takes the symbols and line tables out of a build, into an archive that debuggers search by build id.

use std::path::Path;

use anyhow::{Context, Result};
use object::{Object, ObjectSection};
use sha2::{Digest, Sha256};

use super::pack;
use crate::checkout::Checkout;
use crate::stage::Build;

/// The length of the SHA-1 that the linker was asked for.
const ID_BYTES: usize = 20;

/// Writes the archive to `output`, and returns a stripped copy of the build, which lies in `work`.
pub(super) fn split(
    checkout: &Checkout,
    build: Build,
    work: &Path,
    output: &Path,
) -> Result<Build> {
    let shell = checkout.shell()?;
    let (stripped, debug) = (shell.create_dir(work.join("stripped"))?, work.join("debug"));
    for file in [build.command(), build.library(), build.extension()] {
        let (symbols, copy) =
            (work.join("symbols"), stripped.join(file.strip_prefix(&build.folder)?));
        for (option, to) in [("--only-keep-debug", &symbols), ("--strip-all", &copy)] {
            build.tools.objcopy.command(&shell).arg(option).arg(&file).arg(to).run()?;
        }
        // The linker's id covers the debug information, in which Zig's runtime has this machine's
        // paths. One made from the stripped file alone is the same on every machine.
        let id = Sha256::digest(set_build_id(&copy, &[0; ID_BYTES])?);
        for file in [&symbols, &copy] {
            set_build_id(file, &id[..ID_BYTES])?;
        }
        let name = format!("{id:x}");
        let folder = shell.create_dir(debug.join(&name[..2]))?;
        std::fs::rename(symbols, folder.join(format!("{}.debug", &name[2..2 * ID_BYTES])))?;
    }
    shell.copy_file(build.folder.join("libnccl.a"), &stripped)?;
    pack::archive(checkout, &debug, ".build-id", output)?;
    Ok(Build { folder: stripped, ..build })
}

/// Returns the file's new contents.
fn set_build_id(file: &Path, id: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = std::fs::read(file)?;
    let note = object::File::parse(&*bytes)?
        .section_by_name(".note.gnu.build-id")
        .and_then(|it| it.file_range());
    let (start, length) = note.with_context(|| format!("{} has no build id", file.display()))?;
    // The id ends the note.
    let end = usize::try_from(start + length)?;
    bytes[end - ID_BYTES..end].copy_from_slice(id);
    std::fs::write(file, &bytes)?;
    Ok(bytes)
}
