//! Reads what a built file offers and what it needs, for any CPU.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use object::elf::{DT_NEEDED, DT_SONAME, SHT_DYNSYM, STB_LOCAL};
use object::read::elf::{Dyn, ElfFile64, Sym};
use object::{Endianness, Object};

pub(crate) struct Linkage {
    pub(crate) soname: Option<String>,
    pub(crate) needed: Vec<String>,
    pub(crate) exported: BTreeSet<String>,
    /// Such as `GLIBC_2.14`.
    pub(crate) needed_versions: BTreeSet<String>,
}

impl Linkage {
    pub(crate) fn of(path: &Path) -> Result<Self> {
        let read = || Self::parse(&std::fs::read(path)?);
        read().with_context(|| format!("cannot read {} as a dynamic ELF file", path.display()))
    }

    fn parse(data: &[u8]) -> Result<Self> {
        let file = ElfFile64::<Endianness>::parse(data)?;
        let (endian, sections) = (file.endianness(), file.elf_section_table());
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();

        let (entries, link) =
            sections.dynamic(endian, data)?.context("it has no dynamic section")?;
        let strings = sections.strings(endian, data, link)?;
        let tagged = |tag| -> Result<Vec<String>> {
            let found = entries.iter().filter(|entry| entry.tag(endian) == tag);
            found.map(|entry| Ok(text(entry.string(endian, strings)?))).collect()
        };

        let symbols = sections.symbols(endian, data, SHT_DYNSYM)?;
        let defined = symbols
            .iter()
            .filter(|symbol| !symbol.is_undefined(endian) && symbol.st_bind() != STB_LOCAL);
        let exported =
            defined.map(|symbol| Ok(text(symbol.name(endian, strings)?))).collect::<Result<_>>()?;

        let mut needed_versions = BTreeSet::new();
        if let Some((mut libraries, _)) = sections.gnu_verneed(endian, data)? {
            while let Some((_, mut versions)) = libraries.next()? {
                while let Some(version) = versions.next()? {
                    needed_versions.insert(text(version.name(endian, strings)?));
                }
            }
        }
        Ok(Self {
            soname: tagged(DT_SONAME)?.pop(),
            needed: tagged(DT_NEEDED)?,
            exported,
            needed_versions,
        })
    }
}
