//! The crates that Cargo links into the shipped binaries, from which the notices and the SBOM are made.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;
use xshell::{Shell, cmd};

/// A crate's name and version.
pub(super) type Id = (String, String);

pub(super) struct Crate {
    /// An SPDX expression.
    pub(super) licence: String,
    pub(super) authors: Vec<String>,
    pub(super) repository: Option<String>,
    pub(super) folder: PathBuf,
    /// The SHA-256 of its package. allfold's own crates have none.
    pub(super) checksum: Option<String>,
    /// Whether it is one of the binaries, and not only a dependency.
    pub(super) is_root: bool,
    pub(super) dependencies: BTreeSet<Id>,
}

/// Cargo's metadata and its lock file both list packages, each with some of these keys.
#[derive(Deserialize)]
struct Packages {
    #[serde(alias = "package")]
    packages: Vec<Package>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Package {
    name: String,
    version: String,
    license: Option<String>,
    authors: Vec<String>,
    repository: Option<String>,
    manifest_path: PathBuf,
    checksum: Option<String>,
}

impl Packages {
    fn get(&self, (name, version): &Id) -> Result<&Package> {
        let found = self.packages.iter().find(|it| it.name == *name && it.version == *version);
        found.with_context(|| format!("Cargo does not list {name} {version}"))
    }
}

/// What a build with these packages and targets links. Only `cargo tree` tells that: the metadata
/// has the features of the whole workspace, and the lock file has the tests' crates too.
pub(super) fn linked(shell: &Shell, selection: &[String]) -> Result<BTreeMap<Id, Crate>> {
    let metadata = cmd!(shell, "cargo metadata --locked --format-version=1").read()?;
    let metadata: Packages = serde_json::from_str(&metadata)?;
    let lock: Packages = toml::from_str(&shell.read_file("Cargo.lock")?)?;
    let options = ["--edges=normal,no-proc-macro", "--prefix=depth", "--format= {p}"];
    let tree =
        cmd!(shell, "cargo tree --locked --color=never {selection...} {options...}").read()?;

    let mut crates = BTreeMap::<Id, Crate>::new();
    let mut ancestors = Vec::new();
    for line in tree.lines().filter(|line| !line.is_empty()) {
        let (depth, id) = parse(line).with_context(|| format!("cargo tree printed {line:?}"))?;
        let package = metadata.get(&id)?;
        let licence =
            package.license.as_ref().with_context(|| format!("{} names no licence", id.0))?;
        let found = crates.entry(id.clone()).or_insert(Crate {
            licence: licence.replace('/', " OR "),
            authors: package.authors.clone(),
            repository: package.repository.clone(),
            folder: package.manifest_path.with_file_name(""),
            checksum: lock.get(&id)?.checksum.clone(),
            is_root: false,
            dependencies: BTreeSet::new(),
        });
        found.is_root |= depth == 0;
        ancestors.truncate(depth);
        if let Some(parent) = ancestors.last().and_then(|parent| crates.get_mut(parent)) {
            parent.dependencies.insert(id.clone());
        }
        ancestors.push(id);
    }
    Ok(crates)
}

/// Reads a line such as `2 libc v0.2.1 (*)`.
fn parse(line: &str) -> Option<(usize, Id)> {
    let mut words = line.split(' ');
    let depth = words.next()?.parse().ok()?;
    Some((depth, (words.next()?.into(), words.next()?.strip_prefix('v')?.into())))
}
