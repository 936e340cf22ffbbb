//! `allfold trace`: merges the files that `ALLFOLD_TRACE` had a job write.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, BufWriter, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use allfold_inspect::{Timeline, Traces, printable, trace::EXTENSION};
use anyhow::{Context, Result, ensure};

/// Merge a job's traces into one timeline
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder that ALLFOLD_TRACE named, with all ranks' files in it or in its subfolders
    #[arg(value_name = "DIR")]
    folder: PathBuf,

    /// The file to write: a page if its name ends in .html, and otherwise Trace Event JSON for Perfetto
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|it| it.eq_ignore_ascii_case(extension))
}

pub(crate) fn run(Args { folder, output }: Args) -> Result<ExitCode> {
    ensure!(
        !has_extension(&output, EXTENSION),
        "traces end in .{EXTENSION}: give the output a name that ends in .json or .html"
    );
    let timeline = read(&folder)?;
    timeline.notes.iter().for_each(|note| eprintln!("allfold: warning: {}", printable(note)));
    write(&timeline, &output).with_context(|| format!("cannot write {}", output.display()))?;
    let (calls, ranks) = timeline.counts();
    eprintln!("{}: {calls} calls of {ranks} ranks", output.display());
    Ok(ExitCode::SUCCESS)
}

fn read(folder: &Path) -> Result<Timeline> {
    fs::read_dir(folder).with_context(|| format!("cannot read the folder {}", folder.display()))?;
    let mut traces = Traces::default();
    for entry in walkdir::WalkDir::new(folder).follow_links(true).sort_by_file_name() {
        let path = match entry {
            Ok(entry) if entry.file_type().is_file() && has_extension(entry.path(), EXTENSION) => {
                entry.into_path()
            }
            Ok(_) => continue,
            Err(error) => {
                traces.note(error.to_string());
                continue;
            }
        };
        let name = path.strip_prefix(folder)?.to_string_lossy();
        match File::open(&path) {
            Ok(file) => traces.add(&name, BufReader::new(file).split(b'\n').map_while(Result::ok)),
            Err(error) => traces.note(format!("{name} cannot be read ({error}), and is left out")),
        }
    }
    let is_empty = traces.is_empty();
    let timeline = traces.merge();
    let notes = timeline.notes.iter().map(|note| format!("\n{}", printable(note)));
    ensure!(
        !is_empty,
        "{} holds no trace: run the job with ALLFOLD_TRACE set to it{}",
        folder.display(),
        notes.collect::<String>()
    );
    Ok(timeline)
}

fn write(timeline: &Timeline, output: &Path) -> std::io::Result<()> {
    let mut file = BufWriter::new(File::create(output)?);
    if has_extension(output, "html") || has_extension(output, "htm") {
        timeline.write_page(&mut file)?;
    } else {
        timeline.write_trace_events(&mut file)?;
    }
    file.flush()
}
