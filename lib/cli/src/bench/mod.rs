//! `allfold bench`: times a collective over a range of sizes, and checks every result.

mod args;
mod buffer;
mod collective;
mod measure;
mod pairs;
mod pattern;
mod report;

use std::{env, process::ExitCode, time::Instant};

use allfold::{Communicator, ErrorKind, Job};
use anyhow::{Context, Result, ensure};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    sys::sysinfo::sysinfo,
    unistd::Pid,
};

pub(crate) use self::args::Args;
use self::{
    args::Device,
    buffer::{Gpu, gpu_count},
    measure::{Bench, across_ranks},
    report::Report,
};

const DEFAULT_RANKS: u32 = 2;

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    if let Some(ranks) = args.ranks.filter(|_| !args.as_rank) {
        return start_ranks(&args, ranks);
    }
    match Job::from_env() {
        Ok(job) => run_rank(&args, &job).with_context(|| format!("rank {}", job.rank())),
        Err(no_launcher) if no_launcher.kind() == ErrorKind::InvalidUsage && !args.as_rank => {
            start_ranks(&args, DEFAULT_RANKS)
        }
        Err(error) => Err(error.into()),
    }
}

/// Refuses once what every rank would refuse, and runs this command again as each rank.
fn start_ranks(args: &Args, ranks: u32) -> Result<ExitCode> {
    let counts = args.counts(ranks)?;
    allfold::settings::Settings::load()?;
    if args.device == Device::Cuda {
        // The driver starts threads, and the launcher must have none: leave the counting to ranks.
        buffer::require_driver()?;
    } else {
        let [input, output] = args.buffer_bytes(&counts, ranks);
        let needed = (input + output) as u128 * u128::from(ranks);
        let present = u128::from(sysinfo()?.ram_total());
        ensure!(
            needed < present,
            "the buffers need {} MiB and this machine has {}: ask for smaller sizes or fewer ranks",
            needed >> 20,
            present >> 20
        );
    }
    let mut command: Vec<_> = env::args_os().collect();
    command[0] = env::current_exe()?.into();
    command.insert(2, "--as-rank".into());
    crate::run::launch(ranks, &command, false)
}

fn run_rank(args: &Args, job: &Job) -> Result<ExitCode> {
    let counts = args.counts(job.size() as u32)?;
    let (mut builder, mut gpu) = (Communicator::builder(), None);
    if args.device == Device::Cuda {
        let ordinal = job.rank() % gpu_count()?;
        (builder, gpu) = (builder.gpu(ordinal), Some(Gpu::open(ordinal)?));
    }
    let start = Instant::now();
    let world = builder.from_env()?;
    let init_seconds = start.elapsed().as_secs_f64();
    let init_seconds = across_ranks(&world, init_seconds, allfold::ReduceOp::Max)?;
    let pinned = args.as_rank && pin(job)?;

    if args.pairs {
        return pairs::run(args, &world).map(|()| ExitCode::SUCCESS);
    }
    let mut bench = Bench::new(args, &world, gpu.as_ref(), &counts)?;
    let mut report = Report::begin(args, &world, init_seconds, pinned)?;
    for count in counts {
        report.add(bench.measure(count)?)?;
    }
    let wrong = report.end()?;
    // A rank that fails ends the job, so none may leave before rank 0 has printed.
    across_ranks(&world, 0, allfold::ReduceOp::Max)?;
    ensure!(wrong == 0 || job.rank() > 0, "{wrong} elements were wrong");
    Ok(ExitCode::SUCCESS)
}

/// Binds this thread to a CPU of its own, if there is one for every rank.
fn pin(job: &Job) -> Result<bool> {
    let this_thread = Pid::from_raw(0);
    // It fails on a machine with more CPUs than the set can hold.
    let Ok(allowed) = sched_getaffinity(this_thread) else { return Ok(false) };
    let cpus: Vec<usize> =
        (0..CpuSet::count()).filter(|&i| allowed.is_set(i) == Ok(true)).collect();
    if cpus.len() < job.size() {
        return Ok(false);
    }
    let mut own = CpuSet::new();
    own.set(cpus[job.rank()])?;
    sched_setaffinity(this_thread, &own).context("cannot bind to a CPU")?;
    Ok(true)
}
