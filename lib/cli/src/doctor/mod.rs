//! `allfold doctor`: what this machine offers, what is wrong with it, and whether an all-reduce works.
//!
//! Having no GPU or no RDMA is no problem. Having one that cannot be used is.

mod findings;
mod hardware;
mod installation;
mod trial;

use std::io::Write;
use std::process::ExitCode;

use allfold::settings::Settings;

use self::findings::Findings;

/// Report on this installation and machine, and try an all-reduce
///
/// It exits with 1 if there is an error, and with 0 if there are at most warnings.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut findings = Findings::default();
    installation::examine(&mut findings);
    match Settings::load().and_then(|settings| Ok((settings, allfold::system::survey()?))) {
        Ok((settings, survey)) => {
            for warning in settings.warnings() {
                findings
                    .warning(warning, "correct or remove it; `allfold settings` lists them all");
            }
            hardware::examine(&survey, &mut findings);
            trial::run(&survey, &mut findings);
        }
        Err(error) => findings.error(error, "correct that setting, and run `allfold doctor` again"),
    }
    let text = if args.json { format!("{:#}", findings.to_json()) } else { findings.to_string() };
    // The status is the answer, even if nobody reads the text.
    let _ = writeln!(std::io::stdout(), "{text}");
    Ok(if findings.is_healthy() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
