//! The allfold command. Each subcommand is a module with an `Args` and a `run`.

mod bench;
mod cache;
mod check;
mod clients;
mod completions;
mod config;
mod default;
mod doctor;
mod exec;
mod man;
mod prefix;
mod python;
mod run;
mod settings;
mod status;
mod trace;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Collective communication on host and GPU memory
#[derive(Parser)]
#[command(name = "allfold", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Bench(bench::Args),
    Run(run::Args),
    Status(status::Args),
    Trace(trace::Args),
    Exec(exec::Args),
    Default(default::Args),
    Check(check::Args),
    Config(config::Args),
    Settings(settings::Args),
    Doctor(doctor::Args),
    Completions(completions::Args),
    Man(man::Args),
    #[command(hide = true)]
    Vet(default::VetArgs),
}

fn main() -> ExitCode {
    let outcome: anyhow::Result<ExitCode> = match Cli::parse().command {
        Command::Bench(args) => bench::run(args),
        Command::Run(args) => run::run(args),
        Command::Status(args) => status::run(args),
        Command::Trace(args) => trace::run(args),
        Command::Exec(args) => exec::run(args),
        Command::Default(args) => default::run(args),
        Command::Check(args) => check::run(args),
        Command::Config(args) => config::run(args),
        Command::Settings(args) => settings::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Completions(args) => completions::run(&args, Cli::command()),
        Command::Man(args) => man::run(&args, Cli::command()),
        Command::Vet(args) => default::vet(&args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("allfold: {error:#}");
        ExitCode::FAILURE
    })
}
