//! Checks allfold's GPU paths. Every rank makes each call twice, on the host and on the GPU, and
//! the two must leave the same bytes, in the buffers and around them.

mod buffering;
mod busy;
mod case;
mod collectives;
mod elastic;
mod faults;
mod groups;
mod leaving;
mod memory;
mod one_sided;
mod one_thread;
mod ordering;
mod rank;
mod recorder;
mod scale;

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use allfold::{Builder, Communicator, Job, UniqueId};
use allfold_test_kit::{Process, from_hex, to_hex};
use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use crate::rank::Rank;
use crate::scale::Scale;

/// No wait outlasts this, so no check can hang the GPU.
const TIMEOUT: Duration = Duration::from_secs(20);
/// The exit status that says "not run", as Automake's does.
const SKIPPED: u8 = 77;

type Check = fn(&mut Rank) -> Result<()>;

/// In order: `exit` and the deaths end a rank and `fault` the context, so they come last.
const CHECKS: &[(&str, Check)] = &[
    ("slices", collectives::slices),
    ("short", collectives::one_of_each_kernel),
    ("reductions", collectives::every_reduction),
    ("reductions", collectives::odd_blocks),
    ("blanks", collectives::blanks),
    ("random", collectives::random_calls),
    ("random", collectives::skewed_alike),
    ("aligned", collectives::partly_aligned),
    ("random", collectives::scans_and_uneven_calls),
    ("transfers", collectives::transfers),
    ("groups", groups::grouped_differently),
    ("groups", groups::dependent_calls),
    ("one-launch", groups::one_launch),
    ("registered", collectives::registered),
    ("streams", ordering::streams),
    ("streams", ordering::late_peers),
    ("graphs", ordering::graphs),
    ("subsets", ordering::subsets),
    ("puts", one_sided::puts),
    ("puts", one_sided::owned_window),
    ("puts", one_sided::early_ends),
    ("suspension", elastic::suspension),
    ("growth", elastic::growth),
    ("recorder", recorder::late_replays),
    ("buffering", buffering::sends_before_receives),
    ("buffering", buffering::sends_behind_a_slow_receiver),
    ("buffering", buffering::probes),
    ("long-group", buffering::long_group),
    ("pending", busy::zero_copy_beside_a_receive),
    ("joining", busy::joining_beside_a_receive),
    ("crowd", busy::many_communicators),
    ("crowd", groups::among_many_communicators),
    ("crowd", busy::collectives_pass_a_posted_receive),
    ("signals", busy::threads_block_signals),
    ("graph-memory", memory::graph_allocation),
    ("leaks", memory::graphs_withdraw_their_exports),
    ("leaks", memory::freed_while_a_peer_waits),
    ("leaks", memory::new_memory_at_a_registered_address),
    ("leaving", leaving::abort_after_the_stream),
    ("huge", collectives::past_four_gibibytes),
    ("disagreement", faults::disagreement),
    ("disagreement", groups::disagreement),
    ("abort", faults::abort),
    ("abort", faults::abort_behind_a_gate),
    ("abort", faults::abort_keeps_own_data),
    ("stall", faults::stall),
    ("unreceived", faults::unreceived_send),
    ("revoke", faults::revoked_zero_copy),
    ("share", faults::unfolded_share),
    ("cycles", faults::cycles),
    ("exit", leaving::exit_after_the_stream),
    ("death", faults::death),
    ("signaller-death", one_sided::dead_signaller),
    ("reset", faults::reset),
    ("fault", faults::kernel_fault),
];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Layout {
    Processes,
    Threads,
    OneThread,
    /// This process is one rank, whose launcher has described the job in the environment.
    Launched,
}

/// Rank r uses GPU r modulo the number of GPUs.
#[derive(Parser)]
struct Args {
    layout: Layout,
    ranks: usize,
    /// The checks to run.
    #[arg(default_values = ["slices", "reductions", "blanks", "aligned", "random", "transfers", "groups", "registered", "streams", "graphs", "subsets", "signals"])]
    checks: Vec<String>,
    /// Gives each run of this many processes a host of its own, so that they meet through proxies.
    #[arg(long)]
    per_host: Option<usize>,
    /// Shows each process only its own GPU, as Slurm does. There must be one for every rank.
    #[arg(long)]
    own_gpu: bool,
    #[command(flatten)]
    scale: Scale,
    /// How many seeded cases a check tries.
    #[arg(long, default_value_t = 100)]
    cases: usize,
    /// Set for a child process, which reads the job's id from its standard input.
    #[arg(long, hide = true)]
    rank: Option<usize>,
}

fn builder(rank: usize) -> Result<Builder> {
    let gpus = allfold::cudarc::driver::CudaContext::device_count()? as usize;
    Ok(Communicator::builder().gpu(rank % gpus).timeout(Some(TIMEOUT)))
}

/// Without an `id`, the rank joins the job that the environment describes.
fn run_rank(args: &Args, id: Option<&UniqueId>, index: usize) -> Result<()> {
    let join = || match id {
        Some(id) => Ok(builder(index)?.join(id, index, args.ranks)?),
        None => Ok(builder(index)?.from_env()?),
    };
    let mut rank = Rank::new(join, index, args.cases)?;
    ensure!(rank.world.size() == args.ranks, "the job has {} ranks", rank.world.size());
    for (name, check) in
        CHECKS.iter().filter(|(name, _)| args.checks.iter().any(|wanted| wanted == name))
    {
        let start = Instant::now();
        if let Err(error) = check(&mut rank) {
            println!("FAILED {name} on rank {index}: {error:#}");
            rank.world.abort();
            return Err(error);
        }
        if index == 0 {
            println!("ok {name} ({:.1?})", start.elapsed());
        }
    }
    Ok(())
}

fn run_processes(args: &Args, id: &UniqueId) -> Result<()> {
    let start = |rank: usize| -> Result<_> {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).arg(format!("--rank={rank}"));
        command.envs(args.per_host.map(|ranks| ("NCCL_HOSTID", format!("host{}", rank / ranks))));
        command.envs(args.own_gpu.then(|| ("CUDA_VISIBLE_DEVICES", rank.to_string())));
        let child = Process::start_with(&mut command, |line| println!("{line}"));
        child.tell(&to_hex(&id.to_bytes()));
        Ok(child)
    };
    let children = (0..args.ranks).map(start).collect::<Result<Vec<_>>>()?;
    let statuses: Vec<_> = children.into_iter().map(|mut child| child.wait()).collect();
    let dies = args.checks.iter().any(|check| check.ends_with("death"));
    ensure!(
        statuses.iter().rev().skip(dies.into()).all(|status| status.success()),
        "the ranks ended with {statuses:?}"
    );
    Ok(())
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let unknown = args.checks.iter().find(|wanted| CHECKS.iter().all(|(name, _)| name != wanted));
    ensure!(unknown.is_none(), "there is no check {unknown:?}");
    args.scale.apply();
    if let Some(rank) = args.rank {
        let id = from_hex(&io::stdin().lines().next().context("no id was given")??);
        return run_rank(&args, Some(&UniqueId::from_bytes(&id)?), rank)
            .map(|()| ExitCode::SUCCESS);
    }
    if Communicator::builder().current_gpu().local(1)?[0].gpu().is_none() {
        println!("SKIPPED: this machine has no GPU, so nothing was checked");
        return Ok(SKIPPED.into());
    }
    let id = UniqueId::new()?;
    match args.layout {
        Layout::Processes => run_processes(&args, &id)?,
        Layout::Launched => run_rank(&args, None, Job::from_env()?.rank())?,
        Layout::OneThread => one_thread::run(args.ranks, args.cases)?,
        Layout::Threads => thread::scope(|scope| {
            let (args, id) = (&args, Some(&id));
            let ranks: Vec<_> =
                (0..args.ranks).map(|rank| scope.spawn(move || run_rank(args, id, rank))).collect();
            ranks.into_iter().try_for_each(|rank| rank.join().expect("a rank panicked"))
        })?,
    }
    Ok(ExitCode::SUCCESS)
}
