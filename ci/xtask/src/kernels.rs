//! `cargo xtask kernels`: the committed PTX, each row's kernels, and a release's machine code.
//!
//! Every output carries a fingerprint of the sources and the compiler that made it, so staleness is
//! found without a compiler, and nothing is compiled twice.

use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use crate::checkout::{Checkout, sha256};
use crate::matrix::Cuda;

const FOLDER: &str = "lib/cuda/kernels";
const SOURCE: &str = "lib/cuda/kernels/kernels.cu";
const BASELINE: &str = "lib/cuda/kernels/baseline.ptx";
/// An old GPU, on which kernels spill most, and a new one.
const CHECKED_SMS: [u32; 2] = [60, 90];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Fail if the committed PTX is stale. Needs no compiler.
    #[arg(long, exclusive = true)]
    check: bool,
    /// Compile and assemble with this row's tools, into target/kernels/ROW.
    #[arg(long = "row", value_name = "ROW", value_delimiter = ',')]
    rows: Vec<String>,
    /// The same for every row.
    #[arg(long, conflicts_with = "rows")]
    all_rows: bool,
    /// Make the machine code that a release embeds, in target/kernels/release.
    #[arg(long)]
    release: bool,
}

pub(crate) fn run(checkout: &Checkout, options: &Options) -> Result<()> {
    let matrix = &checkout.matrix;
    if options.check {
        return check_baseline(checkout);
    }
    if options.rows.is_empty() && !options.all_rows && !options.release {
        return write_baseline(checkout);
    }
    let named = options.rows.iter().map(|name| matrix.row(name)).collect::<Result<Vec<_>>>()?;
    for row in if options.all_rows { matrix.rows.iter().collect() } else { named } {
        match &row.cuda {
            Some(cuda) => println!("{}", build_row(checkout, &row.name, cuda)?.display()),
            None => println!("row {} has no kernels", row.name),
        }
    }
    if options.release {
        println!("{}", build_release(checkout, None)?.display());
    }
    Ok(())
}

pub(crate) fn write_baseline(checkout: &Checkout) -> Result<()> {
    let (shell, cuda) = (checkout.shell()?, checkout.matrix.baseline()?);
    let scratch = shell.create_temp_dir()?;
    let output = scratch.path().join("baseline.ptx");
    compile(checkout, &checkout.toolchain(&cuda.compiler)?, cuda.sm[0], Some(cuda), &output)?;
    // Drivers make machine code of it, whose stacks must be checked.
    let assembler = checkout.toolchain(&cuda.assembler)?;
    CHECKED_SMS
        .into_iter()
        .try_for_each(|sm| assemble_to_ship(checkout, &assembler, sm, &output))?;
    // The compiler's comments are a quarter of the text.
    let is_code = |line: &&str| !line.trim_start().starts_with("//");
    let ptx: String = shell.read_file(output)?.split_inclusive('\n').filter(is_code).collect();
    shell.write_file(BASELINE, baseline_heading(checkout, &ptx)? + &ptx)?;
    println!("wrote {BASELINE}");
    Ok(())
}

pub(crate) fn check_baseline(checkout: &Checkout) -> Result<()> {
    let text = checkout.read(BASELINE)?;
    let (heading, ptx) = text.split_at(text.find('\n').map_or(0, |newline| newline + 1));
    ensure!(
        heading == baseline_heading(checkout, ptx)?,
        "{BASELINE}: it was not made from these sources with the matrix's compiler: run `cargo xtask kernels`"
    );
    Ok(())
}

/// The fingerprint covers the PTX too, so that an edit by hand shows.
fn baseline_heading(checkout: &Checkout, ptx: &str) -> Result<String> {
    let cuda = checkout.matrix.baseline()?;
    let fingerprint =
        fingerprint(checkout, [&cuda.compiler], &format!("{} {} {ptx}", cuda.sm[0], cuda.ptx_isa))?;
    Ok(format!("// Made by `cargo xtask kernels`; do not edit. Fingerprint {fingerprint}\n"))
}

fn build_row(checkout: &Checkout, name: &str, cuda: &Cuda) -> Result<PathBuf> {
    let settings = format!("{:?} {}", cuda.sm, cuda.ptx_isa);
    cached(
        checkout,
        name,
        &fingerprint(checkout, [&cuda.compiler, &cuda.assembler], &settings)?,
        |folder| {
            let ptx = folder.join("kernels.ptx");
            compile(checkout, &checkout.toolchain(&cuda.compiler)?, cuda.sm[0], Some(cuda), &ptx)?;
            let assembler = checkout.toolchain(&cuda.assembler)?;
            let architectures = checkout.matrix.assembled(cuda)?;
            // The other rows only show that the source compiles. CUDA 9.2's compiler copies a
            // kernel's argument to its stack.
            let is_shipped = name == checkout.matrix.release.baseline;
            architectures.into_iter().try_for_each(|sm| match is_shipped {
                true => assemble_to_ship(checkout, &assembler, sm, &ptx),
                false => assemble(checkout, &assembler, sm, &ptx).map(drop),
            })
        },
    )
}

/// Returns the folder of `sm_NN.cubin` files. Each has its own PTX, which may use newer instructions.
/// `compilers` holds a folder for each toolchain, unless they are to be installed.
pub(crate) fn build_release(checkout: &Checkout, compilers: Option<&Path>) -> Result<PathBuf> {
    let cubins = &checkout.matrix.release.cubins;
    cached(
        checkout,
        "release",
        &fingerprint(checkout, cubins.keys(), &format!("{cubins:?}"))?,
        |folder| {
            let build = |name: &str, sm: u32| {
                let installed = || checkout.toolchain(name);
                let toolchain = compilers.map_or_else(installed, |all| Ok(all.join(name)))?;
                let ptx = folder.join(format!("sm_{sm}.ptx"));
                compile(checkout, &toolchain, sm, None, &ptx)?;
                assemble_to_ship(checkout, &toolchain, sm, &ptx)
            };
            let jobs = cubins.iter().flat_map(|(name, all)| all.iter().map(move |&sm| (name, sm)));
            thread::scope(|scope| {
                let threads: Vec<_> =
                    jobs.map(|(name, sm)| scope.spawn(move || build(name, sm))).collect();
                threads.into_iter().try_for_each(|it| it.join().expect("it does not panic"))
            })
        },
    )
}

fn cached(
    checkout: &Checkout,
    name: &str,
    fingerprint: &str,
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let shell = checkout.shell()?;
    let folder = checkout.root.join("target/kernels").join(name);
    let stamp = folder.join("fingerprint");
    if shell.read_file(&stamp).ok().as_deref() != Some(fingerprint) {
        shell.remove_path(&folder)?;
        shell.create_dir(&folder)?;
        build(&folder)?;
        shell.write_file(&stamp, fingerprint)?;
    }
    Ok(folder)
}

fn fingerprint<'a>(
    checkout: &Checkout,
    toolchains: impl IntoIterator<Item = &'a String>,
    settings: &str,
) -> Result<String> {
    let mut inputs = sha256(settings);
    for file in checkout.files_in(FOLDER)? {
        if file.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
            inputs += &format!("{} {}", file.display(), sha256(checkout.read(&file)?));
        }
    }
    for name in toolchains {
        inputs.extend(checkout.matrix.toolchain(name)?.pins().map(|pin| pin.sha256));
    }
    Ok(sha256(inputs))
}

/// With a `row`, the PTX must come out at that row's level.
fn compile(
    checkout: &Checkout,
    toolchain: &Path,
    sm: u32,
    row: Option<&Cuda>,
    output: &Path,
) -> Result<()> {
    eprintln!("compiling the kernels for sm_{sm} with {}", toolchain.display());
    let (shell, sm) = (checkout.shell()?, sm.to_string());
    let level = row.map(|cuda| format!("--ptx-isa={}", cuda.ptx_isa));
    Ok(cmd!(
        shell,
        "python3 docker/cuda_compile.py {toolchain} {SOURCE} {output} --sm {sm} {level...}"
    )
    .quiet()
    .run()?)
}

fn assemble_to_ship(checkout: &Checkout, toolchain: &Path, sm: u32, ptx: &Path) -> Result<()> {
    check_stacks(&assemble(checkout, toolchain, sm, ptx)?)
        .with_context(|| format!("the kernels for sm_{sm}"))
}

/// Gives the assembler's report.
fn assemble(checkout: &Checkout, toolchain: &Path, sm: u32, ptx: &Path) -> Result<String> {
    eprintln!("assembling them for sm_{sm} with {}", toolchain.display());
    let (shell, ptxas, sm) = (checkout.shell()?, toolchain.join("bin/ptxas"), sm.to_string());
    // ptxas may record its command line in the output, so it gets no absolute path.
    shell.change_dir(ptx.with_file_name(""));
    let ptx = ptx.file_name();
    let options = ["--verbose", "--fmad", "false"];
    let report =
        cmd!(shell, "{ptxas} {options...} --gpu-name sm_{sm} {ptx...} --output-file sm_{sm}.cubin")
            .quiet()
            .ignore_status()
            .output()?;
    let text = String::from_utf8_lossy(&report.stderr);
    ensure!(report.status.success(), "{} failed:\n{text}", ptxas.display());
    Ok(text.into_owned())
}

/// To give a kernel more stack, the driver waits for all others, which may be waiting for that one.
fn check_stacks(report: &str) -> Result<()> {
    const MOST_BYTES: u32 = 1024;
    let bytes = |part: &str| {
        let number = part.strip_suffix(" bytes stack frame");
        number.or(part.strip_suffix(" bytes cumulative stack size"))?.trim().parse::<u32>().ok()
    };
    let largest = report.split(['\n', ',']).filter_map(bytes).max();
    let largest = largest.context("ptxas has reported no stack")?;
    ensure!(largest <= MOST_BYTES, "one needs {largest} bytes of stack, over {MOST_BYTES}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check_stacks;

    #[test]
    fn a_kernel_with_over_a_kibibyte_of_stack_is_refused() {
        let report = |own: u32, all: u32| {
            format!(
                "    {own} bytes stack frame, 2000 bytes spill stores\n\
                 ptxas info : Used 80 registers, {all} bytes cumulative stack size, 39696 bytes smem\n"
            )
        };
        assert!(check_stacks(&report(1024, 1024)).is_ok());
        assert!(
            [report(1032, 0), report(8, 4000), String::new()]
                .iter()
                .all(|it| check_stacks(it).is_err())
        );
    }
}
