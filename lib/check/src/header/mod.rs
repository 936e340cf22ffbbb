//! Reads a version and the declared functions from `nccl.h`, and a version from `allfold.h`,
//! without a compiler or CUDA's headers.

mod lex;
mod preprocess;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use self::preprocess::Unit;
use crate::Version;
use crate::file::{self, Unreadable};
use crate::library::is_nccl_name;

const MAX_BYTES: u64 = 16 << 20;

/// What an `nccl.h` says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Header {
    /// Where it is.
    #[cfg_attr(feature = "serde", serde(serialize_with = "file::serialize_path"))]
    pub path: PathBuf,
    /// The NCCL version that it describes.
    pub version: Version,
    /// allfold's version, as this header or else the `allfold.h` beside it states it.
    pub allfold: Option<Version>,
    /// The version of the `allfold.h` beside it.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) companion_version: Option<Version>,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) code: Option<u32>,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) functions: BTreeSet<String>,
}

impl Header {
    pub(crate) fn read(path: &Path) -> Result<Self, Unreadable> {
        let mut header = Self::parse(path, &contents(path)?)?;
        let companion = header.companion();
        if file::is_present(&companion) {
            let version = contents(&companion).and_then(|source| allfold_version(&source));
            header.companion_version =
                Some(version.map_err(|why| format!("has an allfold.h beside it that {why}"))?);
            header.allfold = header.allfold.or(header.companion_version);
        }
        Ok(header)
    }

    /// Where `allfold.h` would be.
    pub(crate) fn companion(&self) -> PathBuf {
        self.path.with_file_name("allfold.h")
    }

    fn parse(path: &Path, source: &[u8]) -> Result<Self, Unreadable> {
        let text = lex::strip(source)?;
        let unit = Unit::new(&text)?;
        let functions = declared_functions(&unit.lines)?;
        let code = unit.number("NCCL_VERSION_CODE")?;
        // Groups came with NCCL 2.0.
        let is_nccl_1 = functions.contains("ncclAllReduce")
            && !functions.contains("ncclGroupStart")
            && !functions.contains("ncclGetVersion")
            && !text.contains("size_t");
        let version = match (version_macros(&unit, "NCCL")?, code) {
            (Some(version), _) => version,
            (None, Some(code)) => Version::from_code(code).ok_or_else(|| {
                format!("has NCCL_VERSION_CODE {code}, which is no version's code")
            })?,
            (None, None) if is_nccl_1 => Version::ONE_X,
            (None, None) => return Err("defines neither NCCL_MAJOR nor NCCL_VERSION_CODE".into()),
        };
        let allfold = version_macros(&unit, "ALLFOLD")?;
        Ok(Self {
            path: path.to_owned(),
            version,
            allfold,
            companion_version: None,
            code,
            functions,
        })
    }
}

fn contents(path: &Path) -> Result<Vec<u8>, Unreadable> {
    let (file, length) = file::open(path)?;
    if length > MAX_BYTES {
        return Err(format!("has {length} bytes, over the limit of 16 MiB for a header"));
    }
    let mut source = Vec::new();
    file.take(MAX_BYTES)
        .read_to_end(&mut source)
        .map_err(|error| format!("cannot be read: {error}"))?;
    if source.starts_with(b"\xff\xfe") || source.starts_with(b"\xfe\xff") {
        return Err("is saved as UTF-16, which C compilers do not read".into());
    }
    if source.contains(&0) {
        return Err("is not a text file".into());
    }
    if source.contains(&0x1b) {
        return Err("holds a terminal's colour codes".into());
    }
    Ok(source)
}

fn allfold_version(source: &[u8]) -> Result<Version, Unreadable> {
    let text = lex::strip(source)?;
    version_macros(&Unit::new(&text)?, "ALLFOLD")?.ok_or_else(|| "defines no ALLFOLD_MAJOR".into())
}

fn version_macros(unit: &Unit, family: &str) -> Result<Option<Version>, Unreadable> {
    if unit.number(&format!("{family}_MAJOR"))?.is_none() {
        return Ok(None);
    }
    let part = |part: &str| {
        let name = format!("{family}_{part}");
        let value =
            unit.number(&name)?.ok_or_else(|| format!("defines {family}_MAJOR but not {name}"))?;
        u16::try_from(value).map_err(|_| format!("defines {name} as {value}, which is no version"))
    };
    Ok(Some(Version::new(part("MAJOR")?, part("MINOR")?, part("PATCH")?)))
}

/// The `nccl*` functions that are declared at file scope and left for a library to define.
///
/// The `pnccl*` aliases are left out: NVIDIA's builds up to 2.14 at least declare them and export none.
fn declared_functions(lines: &[&str]) -> Result<BTreeSet<String>, Unreadable> {
    let mut functions = BTreeSet::new();
    let mut statement: Vec<&str> = Vec::new();
    let mut depth = 0_usize;
    for token in lines.iter().flat_map(|line| lex::tokens(line)) {
        match token {
            "{" if depth == 0 && statement.ends_with(&["extern", "\""]) => statement.clear(),
            "{" => depth += 1,
            "}" => {
                depth = depth.saturating_sub(1);
                statement.clear();
            }
            _ if depth > 0 => {}
            ";" => {
                functions.extend(declared_name(&statement).map(str::to_owned));
                statement.clear();
            }
            _ => statement.push(token),
        }
    }
    if depth > 0 || statement.iter().any(|word| is_nccl_name(word)) {
        return Err("is truncated: it ends inside a declaration".into());
    }
    Ok(functions)
}

fn declared_name<'a>(statement: &[&'a str]) -> Option<&'a str> {
    if statement.iter().any(|word| matches!(*word, "typedef" | "static" | "inline" | "template")) {
        return None;
    }
    let is_function =
        |name: &str| name.starts_with("nccl") && is_nccl_name(name) && !name.ends_with("_t");
    statement.windows(2).find(|pair| pair[1] == "(" && is_function(pair[0])).map(|pair| pair[0])
}
