//! `allfold settings`: each setting's value here, and where it came from.

use std::{io::Write, process::ExitCode};

use allfold::settings::{Entry, Settings};
use anyhow::Result;

/// Show each setting's value, and where it came from
#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(Args {}: Args) -> Result<ExitCode> {
    let settings = Settings::load()?;
    let value =
        |entry: &Entry| entry.value.clone().unwrap_or(entry.setting.default.replace('`', ""));
    let rows: Vec<_> = settings.entries().iter().map(|entry| (entry, value(entry))).collect();
    let names = rows.iter().map(|(entry, _)| entry.setting.name.len()).max().unwrap_or(0);
    let values = rows.iter().map(|(_, value)| value.chars().count()).max().unwrap_or(0);
    let mut stdout = std::io::stdout().lock();
    for (entry, value) in rows {
        writeln!(stdout, "{:names$}  {value:values$}  {}", entry.setting.name, entry.source)?;
    }
    for warning in settings.warnings() {
        eprintln!("allfold: warning: {warning}");
    }
    Ok(ExitCode::SUCCESS)
}
