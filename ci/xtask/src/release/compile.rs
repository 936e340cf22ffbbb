//! Builds for an old glibc on any host: the matrix's Rust compiles, and Zig links against that
//! glibc's symbols.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::checkout::Checkout;
use crate::stage::{self, Build};

pub(super) fn triple(architecture: &str) -> String {
    format!("{architecture}-unknown-linux-gnu")
}

/// A shell that finds the matrix's Rust and packaging tools first.
pub(super) fn pinned_shell(checkout: &Checkout) -> Result<Shell> {
    let (rust, packaging) = (checkout.toolchain("rust")?, checkout.toolchain("packaging")?);
    let shell = checkout.shell()?;
    let inherited = env::var_os("PATH").unwrap_or_default();
    let path =
        [rust.join("bin"), packaging.join("bin")].into_iter().chain(env::split_paths(&inherited));
    shell.set_var("PATH", env::join_paths(path)?);
    shell.set_var("CARGO", rust.join("bin/cargo"));
    shell.set_var("RUSTC", rust.join("bin/rustc"));
    shell.set_var("PYTHONPATH", packaging);
    // Cargo points this at the toolchain that runs xtask, whose libraries may have the same names.
    shell.set_var("LD_LIBRARY_PATH", rust.join("lib"));
    Ok(shell)
}

pub(super) fn for_architecture(
    checkout: &Checkout,
    architecture: &str,
    cubins: &Path,
) -> Result<Build> {
    let shell = pinned_shell(checkout)?;
    let zig = checkout.toolchain("packaging")?.join("ziglang/zig");
    let (triple, glibc) = (triple(architecture), checkout.matrix.glibc());
    let folder = checkout.build_folder().join("manylinux");

    let default_home = || Some(env::home_dir()?.join(".cargo"));
    let cargo_home = env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(default_home)
        .context("HOME is not set")?;
    // The last match wins, and the build folder may lie inside the checkout.
    let remapped = [(&checkout.root, "/allfold"), (&cargo_home, "/cargo"), (&folder, "/build")];
    let flags = remapped.map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()));

    let arguments = stage::cargo_arguments(&shell, true);
    let mut command = cmd!(
        shell,
        "cargo-zigbuild zigbuild {arguments...} --target {triple}.{glibc} --target-dir {folder}"
    )
    .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
    .env("CARGO_ZIGBUILD_ZIG_PATH", &zig)
    .env("ALLFOLD_KERNEL_IMAGES", cubins);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PROFILE_")
            || text.contains("CFLAGS")
            || text == "CARGO_INCREMENTAL"
        {
            command = command.env_remove(name);
        }
    }
    command.run()?;
    Ok(Build {
        folder: folder.join(triple).join("release"),
        cc: vec![
            zig.into(),
            "cc".into(),
            format!("--target={architecture}-linux-gnu.{glibc}").into(),
        ],
    })
}
