//! `allfold status`: what this user's running jobs are doing.

mod asking;
mod boards;

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
    thread,
    time::Duration,
};

use allfold_inspect::Status;
use anyhow::{Result, ensure};

/// Show what your running jobs are doing: who waits for whom, and who is slow
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Only the job of this process, or of the processes that it started
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,

    /// Ask again every second, until interrupted or until PID has ended
    #[arg(long)]
    watch: bool,

    /// Print JSON, on one line for each answer
    #[arg(long)]
    json: bool,

    /// Print metrics in Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    if let Some(pid) = args.pid {
        boards::check_owner(pid)?;
    }
    loop {
        let boards = boards::find(args.pid)?;
        if let Some(pid) = args.pid.filter(|_| !args.watch) {
            ensure!(
                !boards.is_empty(),
                "neither process {pid} nor one that it started has an allfold communicator"
            );
        }
        let status = Status::new(asking::survey(boards));
        let text = if args.json {
            serde_json::to_string(&status)? + "\n"
        } else if args.prometheus {
            status.prometheus()
        } else if args.watch && io::stdout().is_terminal() {
            format!("\x1b[H\x1b[2J{status}")
        } else {
            status.to_string()
        };
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            written => written?,
        }
        if !args.watch {
            break;
        }
        thread::sleep(Duration::from_secs(1));
        if args.pid.is_some_and(|pid| !boards::is_alive(pid)) {
            break;
        }
    }
    Ok(ExitCode::SUCCESS)
}
