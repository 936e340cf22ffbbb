//! Gives the shared library NCCL's name, and stops the build when the headers, Cargo's version and
//! the version that the library reports do not all agree.

use std::{env, fs, os::unix, path::PathBuf, process::ExitCode};

#[path = "src/level.rs"]
mod level;

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=include");
    let soname = format!("libnccl.so.{}", level::NCCL_MAJOR);
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{soname}");
    link_in_build_tree(&soname);
    // Some clients call dlclose, and our threads must not lose the code that they are running.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");

    let [major, minor, patch] = ["MAJOR", "MINOR", "PATCH"]
        .map(|part| env::var(format!("CARGO_PKG_VERSION_{part}")).expect("Cargo sets this"));
    let ours = [
        format!("#define ALLFOLD_MAJOR {major}"),
        format!("#define ALLFOLD_MINOR {minor}"),
        format!("#define ALLFOLD_PATCH {patch}"),
    ];
    let guard = [format!(
        "#elif ALLFOLD_MAJOR != {major} || ALLFOLD_MINOR != {minor} || ALLFOLD_PATCH != {patch}"
    )];
    let nccl = [
        format!("#define NCCL_MAJOR {}", level::NCCL_MAJOR),
        format!("#define NCCL_MINOR {}", level::NCCL_MINOR),
        format!("#define NCCL_PATCH {}", level::NCCL_PATCH),
        format!("#define NCCL_VERSION_CODE {}", level::NCCL_VERSION_CODE),
    ];
    println!(
        "cargo::rustc-env=NCCL_LEVEL={}.{}.{}",
        level::NCCL_MAJOR,
        level::NCCL_MINOR,
        level::NCCL_PATCH
    );

    let problems = [
        disagreements("include/nccl.h", &ours, "Cargo.toml"),
        disagreements("include/nccl.h", &nccl, "src/level.rs"),
        disagreements("include/allfold.h", &ours, "Cargo.toml"),
        disagreements("include/allfold.h", &guard, "Cargo.toml"),
    ]
    .concat();
    for problem in &problems {
        eprintln!("{problem}");
    }
    if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// A program linked against `target/release/libnccl.so` asks the loader for the SONAME, and Cargo
/// makes no file of that name. This is a convenience, so it may fail.
fn link_in_build_tree(soname: &str) {
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    if let Some(profile) = out.ancestors().find(|folder| folder.ends_with("build")) {
        let _ = unix::fs::symlink("libnccl.so", profile.with_file_name(soname));
    }
}

/// One message for each `wanted` line that is not the header's only line with its first two words.
fn disagreements(header: &str, wanted: &[String], authority: &str) -> Vec<String> {
    let text = fs::read_to_string(header).unwrap_or_else(|error| panic!("{header}: {error}"));
    let check = |wanted: &String| {
        let alike = |line: &&str| line.split(' ').take(2).eq(wanted.split(' ').take(2));
        let found: Vec<&str> = text.lines().filter(alike).collect();
        (found != [wanted])
            .then(|| format!("{header} has {found:?}, but {authority} calls for {wanted:?}"))
    };
    wanted.iter().filter_map(check).collect()
}
