//! Reads a shared or static NCCL library without running it. Its file name is never evidence.

mod banner;
mod elf;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use object::read::archive::ArchiveFile;

use self::banner::Banners;
pub(crate) use self::elf::Elf;
use crate::Version;
use crate::cuda::Cuda;
use crate::file::{self, Unreadable};

/// How many stand-ins (linker scripts, ELF filters and forwarders) may lead to the real library.
const MAX_STAND_INS: u8 = 4;

/// How a library is linked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum Linkage {
    /// A `.so`.
    Shared,
    /// A `.a`.
    Static,
}

/// What a library's contents say of it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Library {
    /// Where it is, as it was named or found.
    #[cfg_attr(feature = "serde", serde(serialize_with = "file::serialize_path"))]
    pub path: PathBuf,
    /// The NCCL version that it implements, or `None` if it does not say.
    pub version: Option<Version>,
    /// allfold's own version, if it is allfold.
    pub allfold: Option<Version>,
    /// The CUDA that it was built for, such as `12.9`. allfold is tied to none.
    pub cuda: Option<String>,
    /// The CPU that it was built for, named as in Rust's `target_arch`.
    pub cpu: String,
    /// Shared or static.
    pub linkage: Linkage,
    /// The name by which programs linked with it will ask for it.
    pub soname: Option<String>,
    /// The file with the code, which is not `path` if that is a stand-in.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) code_path: PathBuf,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) exports: BTreeSet<String>,
}

/// Whether a name is of the form `ncclAllReduce` or `pncclAllReduce`.
pub(crate) fn is_nccl_name(name: &str) -> bool {
    let rest = name.strip_prefix('p').unwrap_or(name).strip_prefix("nccl");
    rest.is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_uppercase()))
}

impl Library {
    pub(crate) fn read(path: &Path) -> Result<Self, Unreadable> {
        Self::read_through(path, MAX_STAND_INS)
    }

    fn read_through(path: &Path, stand_ins_left: u8) -> Result<Self, Unreadable> {
        let follow = |target: &str| {
            let left = stand_ins_left.checked_sub(1).ok_or("leads on in a circle")?;
            let target = target.trim_start_matches("$ORIGIN/").trim_start_matches("${ORIGIN}/");
            let target = file::folder_of(path).join(target);
            let real = Self::read_through(&target, left)
                .map_err(|why| format!("stands for {}, which {why}", target.display()))?;
            Ok::<_, Unreadable>(Self { path: path.to_owned(), ..real })
        };

        let data = file::map(path)?;
        let (mut elf, mut banners) = (Elf::default(), Banners::default());
        let linkage = if data.starts_with(b"!<arch>\n") || data.starts_with(b"!<thin>\n") {
            add_archive(&mut elf, &data, &mut banners)?;
            Linkage::Static
        } else if let Some(target) = linker_script_input(&data) {
            return follow(target);
        } else {
            elf.add(&data, Some(&mut banners))?;
            if !elf.is_shared {
                return Err("is an ELF file but not a library".into());
            }
            if let Some(target) = &elf.stands_for {
                // The linker sees only the stand-in's symbols, and the loader only the real ones.
                let mut real = follow(target)?;
                real.exports.retain(|name| elf.exports.contains(name));
                return Ok(real);
            }
            Linkage::Shared
        };

        let cudart = elf.needed.iter().find_map(|name| name.strip_prefix("libcudart.so."));
        // From CUDA 11 on, the runtime's name no longer follows the minor version.
        let cudart = cudart.and_then(Cuda::leading).map(Cuda::as_named_by_runtime);
        Ok(Self {
            path: path.to_owned(),
            version: stated_version(&elf, &banners)?,
            allfold: banners.allfold,
            cuda: banners
                .cuda
                .or(cudart)
                .filter(|_| banners.allfold.is_none())
                .map(|cuda| cuda.to_string()),
            cpu: elf.cpu,
            linkage,
            soname: elf.soname,
            code_path: path.to_owned(),
            exports: elf.exports,
        })
    }
}

fn stated_version(elf: &Elf, banners: &Banners) -> Result<Option<Version>, Unreadable> {
    let exports = |name: &str| elf.exports.contains(name);
    if elf.exports.is_empty() {
        return Err("is not NCCL: it exports no NCCL function".into());
    }
    // NCCL 2.0 had groups, though not yet `ncclGetVersion`.
    let is_nccl_1 = !exports("ncclGetVersion")
        && !exports("ncclGroupStart")
        && (banners.has_nccl_1_format || elf.soname.as_deref() == Some("libnccl.so.1"));
    match banners.nccl.as_slice() {
        [] => Ok(is_nccl_1.then_some(Version::ONE_X)),
        [version] => Ok(Some(*version)),
        [first, second, ..] => Err(format!("says that it is both NCCL {first} and NCCL {second}")),
    }
}

fn add_archive(elf: &mut Elf, data: &[u8], banners: &mut Banners) -> Result<(), Unreadable> {
    let damaged = |error: object::Error| format!("is a truncated or damaged archive: {error}");
    let archive = ArchiveFile::parse(data).map_err(damaged)?;
    if archive.is_thin() {
        return Err("is a thin archive, which holds only the names of its objects".into());
    }
    // An archive cut between two members looks whole, except to its index.
    for symbol in archive.symbols().map_err(damaged)?.into_iter().flatten() {
        archive.member(symbol.map_err(damaged)?.offset()).map_err(damaged)?;
    }
    for member in archive.members() {
        let member = member.map_err(damaged)?;
        let object = member.data(data).map_err(damaged)?;
        // Linkers pass over members that are not objects, such as Rust's metadata.
        if object.starts_with(&object::elf::ELFMAG) {
            let name = String::from_utf8_lossy(member.name());
            elf.add(object, Some(banners)).map_err(|why| format!("holds {name:?}, which {why}"))?;
        }
    }
    Ok(())
}

/// The first file of a linker script such as `INPUT(libnccl.so.2)`, which packages use where they
/// cannot have a symbolic link.
fn linker_script_input(data: &[u8]) -> Option<&str> {
    let text = str::from_utf8(data.get(..4096).unwrap_or(data)).ok()?;
    let text = text.rsplit("*/").next()?;
    let mut words = text
        .split(|c: char| c.is_whitespace() || "(),".contains(c))
        .filter(|word| !word.is_empty());
    words.find(|word| matches!(*word, "INPUT" | "GROUP"))?;
    words.next().map(|name| name.trim_start_matches("-l:"))
}
