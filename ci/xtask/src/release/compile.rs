//! Builds for an old glibc on any host: the matrix's Rust compiles, and Zig links against that
//! glibc's symbols.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::checkout::Checkout;
use crate::stage::share::Origin;
use crate::stage::{self, Build, Tool, Tools};

/// The CPU that the matrix's toolchains run on.
pub(super) const HOST: &str = "x86_64";

/// Cargo.toml's release profile with line tables, which `debug.rs` then takes out.
const PROFILE: &str = "shipped";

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
    share: &Path,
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
    let flags = [&flags[..], &["-Clink-arg=-Wl,--build-id=sha1".into()]].concat();

    let packages = stage::packages(&shell, true);
    let mut command = cmd!(
        shell,
        "cargo-zigbuild zigbuild --locked {packages...} --target {triple}.{glibc} --target-dir {folder}"
    )
    .arg(format!("--profile={PROFILE}"))
    .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
    .env("CARGO_ZIGBUILD_ZIG_PATH", &zig)
    .env(stage::KERNEL_IMAGES, cubins);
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

    // The system's binutils know only its own CPU, and differ from machine to machine.
    let llvm = checkout.toolchain("rust")?.join("lib/rustlib").join(self::triple(HOST)).join("bin");
    let target = format!("--target={architecture}-linux-gnu.{glibc}");
    let tools = Tools {
        cc: Tool(zig.clone().into(), vec!["cc".into(), target]),
        ld: Tool(llvm.join("rust-lld").into(), vec!["-flavor".into(), "gnu".into()]),
        objcopy: Tool(llvm.join("rust-objcopy").into(), Vec::new()),
        ar: Tool(zig.into(), vec!["ar".into()]),
    };
    Ok(Build { folder: folder.join(triple).join(PROFILE), share: share.into(), tools })
}

/// What the builds for all the matrix's CPUs are made from.
pub(super) fn origin(checkout: &Checkout, shell: &Shell) -> Result<Origin> {
    let (matrix, mut selection) = (&checkout.matrix, stage::packages(shell, true));
    let architectures = matrix.release.architectures.iter();
    selection.extend(architectures.map(|it| format!("--target={}", triple(it))));
    let mut compilers = vec![
        ("rust".into(), matrix.rust.to_string()),
        ("zig".into(), matrix.pinned("packaging", &["ziglang"])?.to_string()),
    ];
    for toolchain in matrix.release.cubins.keys() {
        let pins = matrix.toolchain(toolchain)?.pins();
        compilers.extend(pins.map(|pin| (pin.name.into(), pin.version.into())));
    }
    let zig = checkout.toolchain("packaging")?.join("ziglang");
    let runtimes = vec![
        ("Zig's compiler runtime (MIT)", zig.join("LICENSE")),
        ("libunwind (Apache-2.0 WITH LLVM-exception)", zig.join("lib/libunwind/LICENSE.TXT")),
    ];
    Ok(Origin { selection, compilers, runtimes })
}
