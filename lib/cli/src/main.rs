//! The allfold command. Each subcommand is a module with an `Args` and a `run`.

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Collective communication on host and GPU memory
#[derive(Parser)]
#[command(name = "allfold", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {}

fn main() -> ExitCode {
    let outcome: anyhow::Result<ExitCode> = match Cli::parse().command {};
    outcome.unwrap_or_else(|error| {
        eprintln!("allfold: {error:#}");
        ExitCode::FAILURE
    })
}
