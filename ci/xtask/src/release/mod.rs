//! `cargo xtask release`: one build for each CPU, audited, then packed as a tarball, a wheel and a
//! Debian package.
//!
//! Every tool comes from the matrix and no path or time gets into the output, so the bytes depend on
//! the source alone, but for the debug archive. Nothing reaches the output folder until all of it has passed.

mod audit;
mod compile;
mod deb;
mod debug;
mod pack;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::Shell;

use crate::checkout::{Checkout, sha256};
use crate::stage::share;
use crate::{kernels, matrix};

const CHECKSUMS: &str = "SHA256SUMS";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Build for this CPU only. The default is every one in the matrix.
    #[arg(long = "arch", value_name = "CPU", value_delimiter = ',')]
    architectures: Vec<String>,
    /// Where to leave the artefacts. The default is target/distrib.
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Fail unless this git tag names the version being built.
    #[arg(long)]
    tag: Option<String>,
}

pub(crate) fn run(checkout: &Checkout, options: &Options) -> Result<()> {
    let (shell, version, known) =
        (checkout.shell()?, &checkout.version, &checkout.matrix.release.architectures);
    for architecture in &options.architectures {
        ensure!(
            known.contains(architecture),
            "there is no release for {architecture:?}: choose from {}",
            known.join(", ")
        );
    }
    if let Some(tag) = &options.tag {
        ensure!(
            tag.strip_prefix('v') == Some(version),
            "the tag is {tag}, but Cargo.toml's version makes it v{version}"
        );
    }
    let out =
        std::path::absolute(options.out.clone().unwrap_or(checkout.root.join("target/distrib")))?;
    matrix::check(checkout)?;

    let work = checkout.build_folder().join("pack");
    shell.remove_path(&work)?;
    let finished = shell.create_dir(work.join("finished"))?;
    let cubins = kernels::build_release(checkout, None)?;
    let shared = work.join("share");
    // The manual comes from the command, so this machine's build is needed whatever is asked for.
    let native = compile::for_architecture(checkout, compile::HOST, &cubins, &shared)?;
    let pinned = compile::pinned_shell(checkout)?;
    let origin = compile::origin(checkout, &pinned)?;
    share::write(&pinned, version, &native.command(), &origin, &shared)?;
    shell.copy_file(
        shared.join(share::SBOM),
        finished.join(format!("allfold-{version}.cdx.json")),
    )?;

    let wanted = if options.architectures.is_empty() { known } else { &options.architectures };
    for architecture in known.iter().filter(|it| wanted.contains(it)) {
        let (work, triple) = (work.join(architecture), compile::triple(architecture));
        let build = compile::for_architecture(checkout, architecture, &cubins, &shared)?;
        let symbols = finished.join(format!("allfold-{version}-{triple}.debug.tgz"));
        let build = debug::split(checkout, build, &work, &symbols)?;
        audit::check(checkout, &build)?;
        pack::tarball(checkout, &build, architecture, &work.join("tarball"), &finished)?;
        pack::wheel(checkout, &build, architecture, &work.join("wheel"), &finished)?;
        deb::write(checkout, &build, architecture, &work.join("deb"), &finished)?;
    }
    pack::sdist(checkout, &finished)?;
    publish(&shell, &finished, &out)
}

/// Copies the artefacts out, in place of those that the last release there listed.
fn publish(shell: &Shell, finished: &Path, out: &Path) -> Result<()> {
    shell.create_dir(out)?;
    let earlier = shell.read_file(out.join(CHECKSUMS)).unwrap_or_default();
    for (_, name) in earlier.lines().filter_map(|line| line.split_once("  ")) {
        if name.starts_with("allfold") && !name.contains('/') {
            shell.remove_path(out.join(name))?;
        }
    }
    let mut checksums = String::new();
    for file in shell.read_dir(finished)? {
        let (name, bytes) = (file.strip_prefix(finished)?, shell.read_binary_file(&file)?);
        shell.write_file(out.join(name), &bytes)?;
        checksums += &format!("{}  {}\n", sha256(&bytes), name.display());
        println!("{:5.1} MB  {}", bytes.len() as f64 / 1e6, out.join(name).display());
    }
    Ok(shell.write_file(out.join(CHECKSUMS), checksums)?)
}
