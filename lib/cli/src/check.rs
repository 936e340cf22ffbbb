//! `allfold check`: the command line of the `allfold-check` crate.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use allfold_check::Check;

/// Check that an NCCL header and library agree, be they NVIDIA's or allfold's
///
/// With no path, it searches as build scripts do and lists every copy.
/// It exits with 0 if they agree, 1 if they do not or a requirement fails, and 2 if it cannot tell.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The installation to check: the folder that holds include/ and lib/
    prefix: Option<PathBuf>,
    /// The nccl.h to check
    #[arg(long, value_name = "FILE")]
    header: Option<PathBuf>,
    /// The shared or static library to check
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// A program or library whose NCCL symbols must all be there; may be repeated
    #[arg(long, value_name = "FILE")]
    binary: Vec<PathBuf>,
    /// The NCCL versions that will do, such as ">=2.18, <3"
    #[arg(long, value_name = "RANGE")]
    require: Option<String>,
    /// The CUDA that the library must suit, such as 12.4
    #[arg(long, value_name = "VERSION")]
    cuda: Option<String>,
    /// The CPU that the library must be for, such as aarch64
    #[arg(long)]
    cpu: Option<String>,
    /// Also load the library in a child process and ask it (needs a C compiler)
    #[arg(long)]
    run: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut check = Check::new().probe(args.run);
    check = args.prefix.into_iter().fold(check, Check::prefix);
    check = args.header.into_iter().fold(check, Check::header);
    check = args.library.into_iter().fold(check, Check::library);
    check = args.binary.into_iter().fold(check, Check::binary);
    check = args.require.into_iter().fold(check, Check::require);
    check = args.cuda.into_iter().fold(check, Check::cuda);
    check = args.cpu.into_iter().fold(check, Check::cpu);
    let report = check.report();
    let text = if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    // The status is the answer, even if nobody reads the text.
    let _ = writeln!(std::io::stdout(), "{text}");
    Ok(report.verdict.exit_code().into())
}
