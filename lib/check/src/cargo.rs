//! The check as a Cargo build script does it: find, check, and print the lines that link what was checked.

use std::env;
use std::path::{Path, PathBuf};

use crate::{Check, Linkage, Report, Verdict, file, probe, search};

/// The NCCL that a build script has linked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Linked {
    /// The `nccl.h` that agrees with the library, for `bindgen`.
    pub header: PathBuf,
    /// Its folder, for `cc`.
    pub include_dir: PathBuf,
    /// All that the check found.
    pub report: Report,
}

impl Check {
    /// For a `build.rs`: checks NCCL for Cargo's target, and tells Cargo to link the library.
    ///
    /// The probe runs unless this is a cross build or it was turned off. This package's programs get
    /// a run path to the library, so that the one that was checked is the one that loads.
    ///
    /// If the check does not pass, this prints the report and exits, which fails the build.
    pub fn link(mut self) -> Linked {
        self.cpu = self.cpu.or(env::var("CARGO_CFG_TARGET_ARCH").ok());
        self.probe = self.probe.or(Some(env::var_os("HOST") == env::var_os("TARGET")));
        let report = self.report();
        match directives(&report) {
            Ok((header, lines)) => {
                lines.iter().for_each(|line| println!("cargo:{line}"));
                Linked { include_dir: file::folder_of(&header).to_owned(), header, report }
            }
            Err(why) => {
                eprintln!("{why}");
                std::process::exit(report.verdict.exit_code().max(1).into())
            }
        }
    }
}

/// The header's absolute path, and what to tell Cargo.
fn directives(report: &Report) -> Result<(PathBuf, Vec<String>), String> {
    let library = report.library.as_ref().filter(|_| report.verdict == Verdict::Agree);
    let library = library.ok_or_else(|| report.to_string())?;
    let header = report
        .header
        .as_ref()
        .ok_or("to link NCCL and check a binary at once, name the header too")?;
    let (header, code) = (one_line(&header.path)?, one_line(&library.code_path)?);
    let (folder, name) = code.rsplit_once('/').unwrap_or((".", &code));

    let mut lines: Vec<_> =
        search::VARIABLES.iter().map(|name| format!("rerun-if-env-changed={name}")).collect();
    lines.extend([&header, &code].map(|path| format!("rerun-if-changed={path}")));
    lines.push(format!("rustc-link-search=native={folder}"));
    // By its full name, because NVIDIA's wheels have no libnccl.so for -lnccl to find.
    if library.linkage == Linkage::Static {
        lines.push(format!("rustc-link-lib=static:+verbatim,-bundle={name}"));
        let (names, cuda_folder) = probe::static_dependencies(library);
        if let Some(cuda_folder) = cuda_folder {
            lines.push(format!("rustc-link-search=native={}", one_line(&cuda_folder)?));
        }
        lines.extend(names.iter().map(|name| format!("rustc-link-lib={name}")));
    } else {
        lines.push(format!("rustc-link-lib=dylib:+verbatim={name}"));
        // -Wl would split the folder at a comma.
        lines.extend(
            ["-Xlinker", &format!("-rpath={folder}")].map(|word| format!("rustc-link-arg={word}")),
        );
    }
    Ok((header.into(), lines))
}

/// Cargo reads directives by the line, so a path with a line break could give it orders.
fn one_line(path: &Path) -> Result<String, String> {
    let absolute =
        std::path::absolute(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let text = absolute.to_str().filter(|text| !text.contains(['\n', '\r']));
    text.map(str::to_owned)
        .ok_or_else(|| format!("Cargo cannot be told the path {path:?}: move NCCL elsewhere"))
}
