//! Sends that come before their receives, and groups of any length.

use std::thread;
use std::time::{Duration, Instant};

use allfold::raw::{self, Kind, Probed};
use anyhow::{Context, Result, ensure};

use crate::case::{self, Case};
use crate::ordering::capture;
use crate::rank::{Rank, on, run, run_each};
use crate::scale::scaled;

/// Sends of these lengths to the next rank, then their receives from the one before.
fn ring(rank: &Rank, lengths: &[usize]) -> Vec<Case> {
    let (own, ranks) = (rank.world.rank(), rank.world.size());
    let half = |kind, peer| {
        lengths.iter().map(move |&bytes| Case::point_to_point(kind, peer % ranks, bytes))
    };
    half(Kind::Send, own + 1).chain(half(Kind::Receive, own + ranks - 1)).collect()
}

/// No rank receives before its sends have ended. NCCL 2.32 takes eight of them, of 8 MiB in all.
pub(crate) fn sends_before_receives(rank: &mut Rank) -> Result<()> {
    let fixed = [vec![8; 3], vec![8; 8], vec![1 << 20; 8], vec![8 << 20], vec![(1 << 20) - 1; 8]];
    let random: Vec<Vec<_>> =
        (0..6).map(|_| (0..8).map(|_| case::length(&mut rank.shared, 1 << 20)).collect()).collect();
    for (round, lengths) in fixed.iter().chain(&random).enumerate() {
        let (image, expected) = rank.prepare(&ring(rank, lengths))?;
        let stream = &rank.arena.stream;
        let launch = || run_each(&rank.world, image.calls(rank.arena.base), on(stream));
        let graph = (round % 3 == 2).then(|| capture(stream, launch)).transpose()?;
        rank.world.barrier()?;
        graph.as_ref().map_or_else(|| anyhow::Ok(launch()?), |graph| Ok(graph.launch()?))?;
        rank.world.wait().with_context(|| format!("{lengths:?}"))?;
        rank.arena.expect(&expected).with_context(|| format!("{lengths:?}"))?;
    }
    Ok(())
}

/// A receiver that stops and starts makes the sender fill its buffers, wrap round them and leave them.
pub(crate) fn sends_behind_a_slow_receiver(rank: &mut Rank) -> Result<()> {
    let own = rank.world.rank();
    let lengths: Vec<_> = (0..150).map(|_| case::length(&mut rank.shared, 3 << 20)).collect();
    let case = |&bytes| Case::point_to_point([Kind::Send, Kind::Receive][own], 1 - own, bytes);
    let cases: Vec<_> = lengths.iter().filter(|_| own < 2).map(case).collect();
    let (image, expected) = rank.prepare(&cases)?;
    for (index, call) in image.calls(rank.arena.base).enumerate() {
        if index % [70, 25][own] == [69, 0][own] {
            thread::sleep(Duration::from_millis([400, 120][own]));
        }
        run(&rank.world, [call].into_iter(), on(&rank.arena.stream))?;
    }
    rank.world.wait()?;
    rank.arena.expect(&expected)
}

/// Rank 0 makes one group. The others receive everything, and only then send, one call at a time.
pub(crate) fn long_group(rank: &mut Rank) -> Result<()> {
    let long = scaled(1 << 20);
    for (count, bytes, captures) in [(40, long, false), (33, long, true), (300, 5000, false)] {
        let (image, expected) = rank.prepare(&ring(rank, &vec![bytes; count]))?;
        let (stream, calls) = (&rank.arena.stream, || image.calls(rank.arena.base));
        let launch = || match rank.world.rank() {
            0 => run(&rank.world, calls(), on(stream)),
            _ => run_each(&rank.world, calls().skip(count).chain(calls().take(count)), on(stream)),
        };
        let graph = captures.then(|| capture(stream, launch)).transpose()?;
        rank.world.barrier()?;
        graph.as_ref().map_or_else(|| anyhow::Ok(launch()?), |graph| Ok(graph.launch()?))?;
        rank.world.wait()?;
        rank.arena.expect(&expected).with_context(|| format!("{count} each way"))?;
    }
    let mut cases = ring(rank, &vec![24; scaled(20_000)]);
    let own = rank.world.rank();
    cases.extend([Kind::Send, Kind::Receive].map(|kind| Case::point_to_point(kind, own, 70_000)));
    rank.check(&cases)
}

/// A probe shows just the sends that no receive has taken, in a slot or behind it, of any length.
pub(crate) fn probes(rank: &mut Rank) -> Result<()> {
    let (own, ranks) = (rank.world.rank(), rank.world.size());
    let peers: Vec<u32> = (0..ranks as u32).filter(|&peer| peer as usize != own).collect();
    let left = Probed::Sent(((own + ranks - 1) % ranks) as u32);
    for lengths in [vec![0], vec![8; 5], vec![scaled(4 << 20), 3]] {
        let (image, expected) = rank.prepare(&ring(rank, &lengths))?;
        let (world, stream) = (&rank.world, on(&rank.arena.stream));
        ensure!(raw::probe_gpu(world, &peers)?.is_empty(), "a send shows before {lengths:?}");
        world.barrier()?;
        let mut calls = image.calls(rank.arena.base);
        run_each(world, calls.by_ref().take(lengths.len()), stream)?;
        world.wait()?;
        for receive in calls {
            let (start, mut found) = (Instant::now(), Vec::new());
            while found.is_empty() && start.elapsed() < crate::TIMEOUT {
                found = raw::probe_gpu(world, &peers)?;
            }
            ensure!(found == [left], "a probe gives {found:?} among {lengths:?}");
            run(world, [receive].into_iter(), stream)?;
            world.wait()?;
        }
        rank.arena.expect(&expected)?;
    }
    Ok(rank.world.barrier()?)
}
