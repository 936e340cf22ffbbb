//! Where the library and its sources are, and how to build and run C against them.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

/// A path in the library's crate.
pub(crate) fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A path in this folder.
pub(crate) fn fixture(path: &str) -> PathBuf {
    source("../../tests/c").join(path)
}

/// `libnccl.so` or `libnccl.a`, which Cargo has built beside this test.
pub(crate) fn library(name: &str) -> PathBuf {
    env::current_exe().unwrap().with_file_name(name)
}

/// An emptied folder for one test, with the library under its installed names in `lib/`.
pub(crate) fn workshop(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c").join(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(folder.join("lib")).unwrap();
    for link in ["lib/libnccl.so", "lib/libnccl.so.2"] {
        symlink(library("libnccl.so"), folder.join(link)).unwrap();
    }
    folder
}

/// The compiler, run in `folder`, with our headers on its path and warnings as errors.
pub(crate) fn compiler(folder: &Path) -> Command {
    let target = format!("{}-unknown-linux-gnu", env::consts::ARCH);
    let mut build = cc::Build::new();
    build.host(&target).target(&target).opt_level(0).debug(false).cargo_metadata(false);
    build.include(source("include")).warnings(true).warnings_into_errors(true);
    let mut command = build.get_compiler().to_command();
    command.current_dir(folder);
    command
}

/// Flags that link a program to the library in its workshop, whatever `LD_LIBRARY_PATH` says.
pub(crate) const LINK: [&str; 3] =
    ["-Llib", "-lnccl", "-Wl,--disable-new-dtags,-rpath,$ORIGIN/lib"];

/// A client that stays on loopback and on host memory, even where there is a GPU.
pub(crate) fn client(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("NCCL_SOCKET_IFNAME", "lo").env("CUDA_VISIBLE_DEVICES", "");
    command
}

/// What a command that must succeed printed.
pub(crate) fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{}: {}\n{complaint}", words(command), output.status);
    String::from_utf8(output.stdout).unwrap()
}

/// What a command that must fail complained of.
pub(crate) fn fail(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{} succeeded", words(command));
    String::from_utf8(output.stderr).unwrap()
}

/// The command without its environment, which has no place in a log.
fn words(command: &Command) -> String {
    format!("{:?} {:?}", command.get_program(), Vec::from_iter(command.get_args()))
}
