//! A small all-reduce among ranks in this process, on host memory and on the GPUs.
//!
//! Each trial has a thread and a time limit, so that the report is printed even if it hangs or panics.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use allfold::cudarc::driver::CudaContext;
use allfold::system::Survey;
use allfold::{Communicator, Group, ReduceOp};
use anyhow::{Result, anyhow, ensure};
use serde_json::json;

use super::findings::Findings;

const ELEMENTS: i32 = 4096;
const TIME_LIMIT: Duration = Duration::from_secs(60);
/// The oldest driver on which `cudarc`'s contexts and slices work. allfold itself does without them.
const OLDEST_FOR_SLICES: (u32, u32) = (11, 4);

/// An all-reduce among this many ranks.
type Trial = fn(usize) -> Result<()>;

pub(super) fn run(survey: &Survey, findings: &mut Findings) {
    let mut trials: Vec<(&str, usize, Trial)> = vec![("host", 2, on_host)];
    let mut lines = Vec::new();
    if survey.driver.as_ref().is_ok_and(|version| *version >= OLDEST_FOR_SLICES)
        && !survey.gpus.is_empty()
    {
        trials.push(("gpu", survey.gpus.len(), on_gpus));
    } else if !survey.gpus.is_empty() {
        lines.push("gpu: not tried on a driver this old".into());
    }
    let mut values = Vec::new();
    for (memory, ranks, trial) in trials {
        let start = Instant::now();
        let outcome = within_limit(move || trial(ranks));
        let (word, elapsed) = (if outcome.is_ok() { "right" } else { "failed" }, start.elapsed());
        lines.push(format!(
            "{memory}, size {ranks}: {word}, in {} ms with set-up",
            elapsed.as_millis()
        ));
        values.push(json!({"memory": memory, "ranks": ranks, "ok": outcome.is_ok(), "seconds": elapsed.as_secs_f64()}));
        if let Err(error) = outcome {
            let mend = "mend what is listed above; ALLFOLD_LOG=debug shows each step";
            findings.error(format!("an all-reduce of {memory} memory failed: {error:#}"), mend);
        }
    }
    findings.topic("all_reduce", lines, values.into());
}

fn within_limit(trial: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(trial()));
    receiver.recv_timeout(TIME_LIMIT).map_err(|error| match error {
        RecvTimeoutError::Timeout => anyhow!("it did not end in {TIME_LIMIT:?}"),
        RecvTimeoutError::Disconnected => anyhow!("it panicked"),
    })?
}

fn input(rank: usize) -> Vec<i32> {
    (0..ELEMENTS).map(|index| index * (rank as i32 + 1)).collect()
}

fn verify(outputs: &[Vec<i32>]) -> Result<()> {
    let factor = (1..=outputs.len() as i32).sum::<i32>();
    for (rank, output) in outputs.iter().enumerate() {
        ensure!(
            output.iter().copied().eq((0..ELEMENTS).map(|index| index * factor)),
            "rank {rank} got a wrong sum"
        );
    }
    Ok(())
}

fn on_host(ranks: usize) -> Result<()> {
    let communicators = Communicator::local(ranks)?;
    let mut buffers: Vec<_> = (0..ranks).map(input).collect();
    let mut group = Group::new();
    for (communicator, buffer) in communicators.iter().zip(&mut buffers) {
        group.all_reduce_in_place(communicator, buffer, ReduceOp::Sum)?;
    }
    group.run()?;
    verify(&buffers)
}

fn on_gpus(gpus: usize) -> Result<()> {
    let communicators = Communicator::builder().local_gpus(&Vec::from_iter(0..gpus))?;
    // Allocating can wait for a running kernel, so all of it is done before any rank starts.
    let mut ranks = Vec::new();
    for ordinal in 0..gpus {
        let stream = CudaContext::new(ordinal)?.new_stream()?;
        let buffer = stream.clone_htod(&input(ordinal))?;
        ranks.push((stream, buffer));
    }
    let mut group = Group::new();
    for (communicator, (_, buffer)) in communicators.iter().zip(&mut ranks) {
        group.all_reduce_in_place(communicator, buffer, ReduceOp::Sum)?;
    }
    group.run()?;
    communicators.iter().try_for_each(Communicator::wait)?;
    let outputs: Result<Vec<_>, _> =
        ranks.iter().map(|(stream, buffer)| stream.clone_dtoh(buffer)).collect();
    verify(&outputs?)
}
