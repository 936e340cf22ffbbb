//! Takes from one ELF file, of any CPU, word size or byte order, what the checks need.
//!
//! A file whose sections or segments run past its end is refused, however much of it is readable.

use std::collections::BTreeSet;

use object::elf;
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, FileKind};

use super::banner::Banners;
use super::is_nccl_name;
use crate::file::Unreadable;

/// The NCCL side of a shared library, a program, or the objects of an archive together.
#[derive(Default)]
pub(crate) struct Elf {
    pub(crate) cpu: String,
    pub(crate) is_shared: bool,
    /// NCCL's names only, as for `imports`.
    pub(crate) exports: BTreeSet<String>,
    /// Weak references are left out: the loader does without them.
    pub(crate) imports: BTreeSet<String>,
    pub(crate) soname: Option<String>,
    pub(crate) needed: Vec<String>,
    /// The library that this one is only a stand-in for, as an ELF filter or as our wheel's forwarder.
    pub(crate) stands_for: Option<String>,
    pub(crate) rpath: Option<String>,
    pub(crate) runpath: Option<String>,
}

impl Elf {
    /// Adds one ELF file. Its read-only data is searched only if `banners` is given.
    pub(crate) fn add(
        &mut self,
        data: &[u8],
        banners: Option<&mut Banners>,
    ) -> Result<(), Unreadable> {
        if !data.starts_with(&elf::ELFMAG) {
            return Err("is not an ELF file".into());
        }
        let outcome = match FileKind::parse(data) {
            Ok(FileKind::Elf32) => self.add_as::<elf::FileHeader32<Endianness>>(data, banners),
            _ => self.add_as::<elf::FileHeader64<Endianness>>(data, banners),
        };
        outcome.map_err(|why| format!("is truncated or damaged: {why}"))
    }

    fn add_as<H: FileHeader<Endian = Endianness>>(
        &mut self,
        data: &[u8],
        mut banners: Option<&mut Banners>,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let header = H::parse(data)?;
        let endian = header.endian()?;
        let sections = header.sections(endian, data)?;
        if sections.is_empty() {
            return Err("it has no section headers".into());
        }
        for segment in header.program_headers(endian, data)? {
            segment.data(endian, data).map_err(|()| "a segment runs past its end")?;
        }
        self.cpu = cpu_name(header.e_machine(endian), header.is_type_64(), endian);
        self.is_shared = header.e_type(endian) == elf::ET_DYN;

        // Sections that overlap would otherwise make the search quadratic.
        let mut unsearched = data.len();
        for section in sections.iter() {
            let contents = section.data(endian, data)?;
            let name = sections.section_name(endian, section)?;
            if name == b".allfold.forward" {
                let target = contents.split(|&byte| byte == 0).next().unwrap_or_default();
                self.stands_for = Some(String::from_utf8_lossy(target).into_owned());
            }
            if let Some(banners) = banners.as_deref_mut().filter(|_| holds_strings(name)) {
                unsearched =
                    unsearched.checked_sub(contents.len()).ok_or("its sections overlap")?;
                banners.search(contents);
            }
        }

        let is_object = header.e_type(endian) == elf::ET_REL;
        let symbols = sections.symbols(
            endian,
            data,
            if is_object { elf::SHT_SYMTAB } else { elf::SHT_DYNSYM },
        )?;
        for symbol in symbols.iter().filter(|symbol| !symbol.is_local()) {
            let name = str::from_utf8(symbols.symbol_name(endian, symbol)?).unwrap_or_default();
            if !is_nccl_name(name) {
                continue;
            }
            if !symbol.is_undefined(endian) {
                self.exports.insert(name.to_owned());
            } else if !symbol.is_weak() {
                self.imports.insert(name.to_owned());
            }
        }

        if let Some((entries, link)) = sections.dynamic(endian, data)? {
            let strings = sections.strings(endian, data, link)?;
            for entry in entries {
                let text = || {
                    entry
                        .string(endian, strings)
                        .map(|bytes| String::from_utf8_lossy(bytes).into_owned())
                };
                match entry.tag(endian) {
                    elf::DT_NULL => break,
                    elf::DT_NEEDED => self.needed.push(text()?),
                    elf::DT_SONAME => self.soname = Some(text()?),
                    elf::DT_FILTER => self.stands_for = Some(text()?),
                    elf::DT_RPATH => self.rpath = Some(text()?),
                    elf::DT_RUNPATH => self.runpath = Some(text()?),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

/// Leaves out GPU code and debugging information, which are nearly all of NVIDIA's files.
fn holds_strings(section: &[u8]) -> bool {
    [b".rodata".as_slice(), b".lrodata", b".data"].iter().any(|start| section.starts_with(start))
}

/// Named as Rust's `target_arch` names them.
fn cpu_name(machine: elf::Machine, is_64_bit: bool, endian: Endianness) -> String {
    match (machine, is_64_bit, endian) {
        (elf::EM_X86_64, true, _) => "x86_64".into(),
        (elf::EM_386, ..) => "x86".into(),
        (elf::EM_AARCH64, true, Endianness::Little) => "aarch64".into(),
        (elf::EM_ARM, ..) => "arm".into(),
        (elf::EM_PPC64, ..) => "powerpc64".into(),
        (elf::EM_RISCV, true, _) => "riscv64".into(),
        (elf::EM_S390, true, _) => "s390x".into(),
        _ => format!("ELF machine {machine}"),
    }
}
