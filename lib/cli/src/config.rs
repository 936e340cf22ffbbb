//! `allfold config`: the flags and folders for building against this installation.
//!
//! Flags are given out only for a header and library that agree.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use allfold_check::{Check, Verdict};
use anyhow::{Context, Result, ensure};

use crate::prefix::Prefix;

/// Print the flags and folders for building against this allfold
///
/// Flags are quoted for a shell, as pkg-config's are. Each folder has a line of its own, unquoted.
#[derive(clap::Args)]
#[group(required = true, multiple = true)]
pub(crate) struct Args {
    /// The compiler's flags
    #[arg(long)]
    cflags: bool,
    /// The linker's flags, with a run path to the library
    #[arg(long)]
    libs: bool,
    /// The installation's folder: for NCCL_ROOT, NCCL_HOME and CMAKE_PREFIX_PATH
    #[arg(long)]
    prefix: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let prefix = Prefix::find()?;
    let mut stdout = std::io::stdout();
    if args.cflags || args.libs {
        let include = prefix.include_dir()?;
        let report = Check::new().header(include.join("nccl.h")).library(&prefix.library).report();
        if report.verdict != Verdict::Agree {
            eprintln!("{report}");
            return Ok(report.verdict.exit_code().into());
        }
        let mut flags = Vec::new();
        if args.cflags {
            flags.push(format!("-I{}", quoted(&include)?));
        }
        if args.libs {
            flags.push(linker_flags(&quoted(prefix.library_dir())?));
        }
        writeln!(stdout, "{}", flags.join(" "))?;
    }
    if args.prefix {
        writeln!(stdout, "{}", prefix.root.display())?;
    }
    Ok(ExitCode::SUCCESS)
}

fn linker_flags(folder: &str) -> String {
    // -Wl is what build tools know, but it splits its argument at commas.
    let run_path = if folder.contains(',') { "-Xlinker -rpath=" } else { "-Wl,-rpath," };
    format!("-L{folder} {run_path}{folder} -lnccl")
}

fn quoted(path: &Path) -> Result<String> {
    let text =
        path.to_str().with_context(|| format!("{path:?} is not UTF-8: move allfold elsewhere"))?;
    ensure!(
        !text.contains('\n'),
        "{path:?} has a line break, which flags cannot: move allfold elsewhere"
    );
    let mut quoted = String::new();
    for character in text.chars() {
        if character.is_ascii()
            && !character.is_ascii_alphanumeric()
            && !"/._-+,=:@%".contains(character)
        {
            quoted.push('\\');
        }
        quoted.push(character);
    }
    Ok(quoted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_the_folder_back_as_it_was() {
        let folder = r#"/a b/it's "$HOME" `id`;*,é\"#;
        let script =
            format!("printf '%s\\n' {}", linker_flags(&quoted(Path::new(folder)).unwrap()));
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        let expected = format!("-L{folder}\n-Xlinker\n-rpath={folder}\n-lnccl\n");
        assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    }
}
