//! `cargo xtask stage`, and the install layout that the tarball, the wheel, `pip install` from
//! source and the images all share. Both layouts are copied from one build, so they hold the same bytes.

mod crates;
mod notices;
mod sbom;
pub(crate) mod share;
mod static_library;

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::checkout::Checkout;
use crate::elf::Linkage;
use crate::kernels;

/// Names the folder of machine code that a build embeds. If it is empty, there is none.
pub(crate) const KERNEL_IMAGES: &str = "ALLFOLD_KERNEL_IMAGES";
pub(crate) const SONAME: &str = "libnccl.so.2";
pub(crate) const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A new or empty folder to fill.
    prefix: PathBuf,
    /// Lay it out as the wheel's package folder: with the extension module, and without links.
    #[arg(long)]
    wheel: bool,
    /// A folder with one for each CUDA toolchain of a release, which are then not installed.
    #[arg(long, value_name = "FOLDER")]
    compilers: Option<PathBuf>,
}

/// The output of one `cargo build`.
pub(crate) struct Build {
    pub(crate) folder: PathBuf,
    /// What [`share::write`] has filled, or will have before a layout is made.
    pub(crate) share: PathBuf,
    pub(crate) tools: Tools,
}

/// A C compiler and binutils for a build's CPU.
pub(crate) struct Tools {
    pub(crate) cc: Tool,
    pub(crate) ld: Tool,
    pub(crate) objcopy: Tool,
    pub(crate) ar: Tool,
}

/// A program, and the arguments that it always gets.
pub(crate) struct Tool(pub(crate) OsString, pub(crate) Vec<String>);

impl Tool {
    pub(crate) fn command<'a>(&self, shell: &'a Shell) -> Cmd<'a> {
        // Cargo points this at the toolchain that runs xtask, whose libraries may have the same names.
        shell.cmd(&self.0).args(&self.1).env_remove("LD_LIBRARY_PATH").quiet()
    }
}

pub(crate) fn run(checkout: &Checkout, options: &Options) -> Result<()> {
    let prefix = std::path::absolute(&options.prefix)?;
    let is_free =
        !prefix.exists() || prefix.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_free, "{} is in use: name a new or empty folder", prefix.display());

    let (shell, folder) = (checkout.shell()?, checkout.build_folder());
    if env::var_os(KERNEL_IMAGES).is_none() {
        match kernels::build_release(checkout, options.compilers.as_deref()) {
            Ok(images) => shell.set_var(KERNEL_IMAGES, images),
            Err(error) => eprintln!(
                "warning: this build gets no GPU machine code, so its first start on a GPU and its \
                 small calls there will be slower: {error:#}"
            ),
        }
    }
    let packages = packages(&shell, options.wheel);
    let selection = &packages;
    cmd!(shell, "cargo build --release --locked {selection...} --target-dir {folder}").run()?;
    let [cc, ld, objcopy, ar] = ["cc", "ld", "objcopy", "ar"].map(|it| Tool(it.into(), Vec::new()));
    let scratch = shell.create_temp_dir()?;
    let build = Build {
        folder: folder.join("release"),
        share: scratch.path().into(),
        tools: Tools { cc, ld, objcopy, ar },
    };
    let origin = share::Origin { selection: packages, ..Default::default() };
    share::write(&shell, &checkout.version, &build.command(), &origin, &build.share)?;
    if options.wheel {
        build.lay_out_package(checkout, &prefix)
    } else {
        build.lay_out_prefix(checkout, &prefix)
    }
}

/// What to build. Also tells PyO3 that this is an extension module, for no interpreter in particular.
pub(crate) fn packages(shell: &Shell, with_python: bool) -> Vec<String> {
    shell.set_var("PYO3_BUILD_EXTENSION_MODULE", "1");
    shell.set_var("PYO3_NO_PYTHON", "1");
    let names = ["cli", "nccl"].into_iter().chain(with_python.then_some("python"));
    names.map(|name| format!("--package=allfold-{name}")).collect()
}

impl Build {
    pub(crate) fn command(&self) -> PathBuf {
        self.folder.join("allfold")
    }

    pub(crate) fn library(&self) -> PathBuf {
        self.folder.join("libnccl.so")
    }

    pub(crate) fn extension(&self) -> PathBuf {
        self.folder.join("lib_native.so")
    }

    /// The tarball's layout, with the library under the names that NVIDIA's has.
    pub(crate) fn lay_out_prefix(&self, checkout: &Checkout, prefix: &Path) -> Result<()> {
        self.lay_out_shared(checkout, prefix)?;
        let (lib, full_name) =
            (prefix.join("lib"), format!("libnccl.so.{}", nccl_version(checkout)?));
        install(&self.library(), &lib.join(&full_name), 0o755)?;
        symlink(full_name, lib.join(SONAME))?;
        symlink(SONAME, lib.join("libnccl.so"))?;
        static_library::write(self, &lib.join("libnccl_static.a"))?;
        LICENCES
            .iter()
            .try_for_each(|name| install(&checkout.root.join(name), &prefix.join(name), 0o644))
    }

    /// What the wheel's `allfold/` folder holds beside the Python source. `manylinux/hatch_build.py`
    /// takes `share/` out of it, to where installers expect such files.
    pub(crate) fn lay_out_package(&self, checkout: &Checkout, prefix: &Path) -> Result<()> {
        self.lay_out_shared(checkout, prefix)?;
        install(&self.library(), &prefix.join("lib").join(SONAME), 0o755)?;
        install(&self.extension(), &prefix.join("_native.abi3.so"), 0o755)?;
        self.write_forwarder(checkout, &prefix.join("lib/libnccl.so"))
    }

    fn lay_out_shared(&self, checkout: &Checkout, prefix: &Path) -> Result<()> {
        install(&self.command(), &prefix.join("bin/allfold"), 0o755)?;
        let (shell, share) = (Shell::new()?, &self.share);
        cmd!(shell, "cp -R {share} {prefix}/share").quiet().run()?;
        for (from, to) in [("lib/nccl/include", "include"), ("dist/cmake", "lib/cmake/allfold")] {
            for file in checkout.files_in(from)? {
                install(
                    &checkout.root.join(&file),
                    &prefix.join(to).join(file.strip_prefix(from)?),
                    0o644,
                )?;
            }
        }
        for template in checkout.files_in("dist/pkgconfig")? {
            let name = template.strip_prefix("dist/pkgconfig")?.with_extension("");
            shell.write_file(
                prefix.join("lib/pkgconfig").join(name),
                fill_in(checkout, &template)?,
            )?;
        }
        Ok(())
    }

    /// A wheel cannot hold a link, and a second copy would load as a second library.
    fn write_forwarder(&self, checkout: &Checkout, output: &Path) -> Result<()> {
        let shell = Shell::new()?;
        let scratch = shell.create_temp_dir()?;
        shell.change_dir(scratch.path());
        let symbols = Linkage::of(&self.library())?.exported;
        let lines: String = symbols.iter().map(|name| format!("FORWARD({name})\n")).collect();
        shell.write_file("symbols.h", lines)?;
        shell.write_file("forward.c", checkout.read("dist/forward.c")?)?;
        let linking = format!("-Wl,-soname,{SONAME},-z,noexecstack");
        let flags = ["-O2", "-fPIC", "-shared", "-s", &linking, "forward.c", "-ldl", "-o"];
        Ok(self.tools.cc.command(&shell).args(flags).arg(output).run()?)
    }
}

/// A template with its `@ALLFOLD_VERSION@` and `@NCCL_VERSION@` replaced.
pub(crate) fn fill_in(checkout: &Checkout, template: &Path) -> Result<String> {
    let text = checkout.read(template)?.replace("@ALLFOLD_VERSION@", &checkout.version);
    Ok(text.replace("@NCCL_VERSION@", &nccl_version(checkout)?))
}

/// The ABI level in our header.
fn nccl_version(checkout: &Checkout) -> Result<String> {
    let header = checkout.read("lib/nccl/include/nccl.h")?;
    let value = |name: &str| {
        let defined = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#define", key, value, ..] if key == name => Some(value.to_owned()),
            _ => None,
        };
        header.lines().find_map(defined).with_context(|| format!("nccl.h does not define {name}"))
    };
    Ok([value("NCCL_MAJOR")?, value("NCCL_MINOR")?, value("NCCL_PATCH")?].join("."))
}

fn install(from: &Path, to: &Path, mode: u32) -> Result<()> {
    let shell = Shell::new()?;
    shell.create_dir(to.with_file_name(""))?;
    shell.copy_file(from, to)?;
    Ok(std::fs::set_permissions(to, PermissionsExt::from_mode(mode))?)
}
