//! Small collectives of a group share a launch, and behave as if each had its own.

use std::ptr;

use allfold::cudarc::driver::{result, sys};
use allfold::raw::{self, Kind, Operator};
use allfold::{DataType, ErrorKind};
use anyhow::{Context, Result, bail, ensure};

use crate::case::{Case, RankSet};
use crate::ordering::capture;
use crate::rank::{Rank, on, run, run_each};
use crate::scale::scaled;

/// Any mix of small calls, which each rank cuts into groups in its own way.
pub(crate) fn grouped_differently(rank: &mut Rank) -> Result<()> {
    let ranks = rank.world.size();
    for calls in [2, 7, 3 * rank.cases.min(90)] {
        let cases: Vec<_> =
            (0..calls).map(|_| Case::random(&mut rank.shared, ranks, 8 << 10)).collect();
        let (image, expected) = rank.prepare(&cases)?;
        let calls: Vec<_> = image.calls(rank.arena.base).collect();
        for group in calls.chunks([usize::MAX, 1, 5][rank.world.rank() % 3]) {
            run(&rank.world, group.iter().copied(), on(&rank.arena.stream))?;
        }
        rank.world.wait()?;
        rank.arena.expect(&expected).with_context(|| format!("{} calls", calls.len()))?;
    }
    Ok(())
}

/// Calls that read or overwrite each other's buffers and multipliers.
pub(crate) fn dependent_calls(rank: &mut Rank) -> Result<()> {
    const BYTES: usize = 1000;
    let whole = Case { data_type: DataType::Uint8, ..Case::sum(8 * BYTES) };
    let image = rank.image(&[whole]);
    let start = image.calls(0).next().context("there is a call")?.input.addr();
    let mut places = || start + BYTES * rank.own.usize(..8);
    let places: Vec<_> = (0..40).map(|_| [places(), places(), places()]).collect();
    let calls = |base: usize| {
        places.iter().enumerate().map(move |(index, &[input, output, scalar])| {
            let operator = if index % 3 == 0 { Operator::PreMulSum } else { Operator::Sum };
            let case = Case { count: BYTES, operator, ..whole };
            let call = case.call((base + input) as _, (base + output) as _, 0);
            // A call must not overwrite its own multiplier.
            let scalar = if scalar == output { start + 8 * BYTES } else { scalar };
            raw::Call { scalar: raw::Scalar::At(base + scalar), ..call }
        })
    };
    let mut expected = image.bytes.clone();
    rank.arena.upload(&expected)?;
    run_each(&rank.world, calls(expected.as_mut_ptr() as usize), raw::Memory::Host)?;
    run(&rank.world, calls(rank.arena.base), on(&rank.arena.stream))?;
    rank.world.wait()?;
    rank.arena.expect(&expected)
}

/// For ranks of one host whose kernels run side by side.
pub(crate) fn one_launch(rank: &mut Rank) -> Result<()> {
    let kinds = [Kind::AllReduce, Kind::AllGather, Kind::Broadcast, Kind::ReduceScatter];
    let cases: Vec<_> = (0..100).map(|at| Case { kind: kinds[at % 4], ..Case::sum(200) }).collect();
    let (image, expected) = rank.prepare(&cases)?;
    let (stream, mode) =
        (&rank.arena.stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    stream.begin_capture(mode)?;
    run(&rank.world, image.calls(rank.arena.base), on(stream))?;
    let mut nodes = 0;
    // SAFETY: the stream is being captured, and the graph is used only here.
    unsafe {
        let graph = result::stream::end_capture(stream.cu_stream())?;
        sys::cuGraphGetNodes(graph, ptr::null_mut(), &mut nodes).result()?;
        result::graph::destroy(graph)?;
    }
    // The others keep replays in order.
    ensure!((1..=3).contains(&nodes), "100 calls made {nodes} nodes");
    run(&rank.world, image.calls(rank.arena.base), on(stream))?;
    rank.world.wait()?;
    rank.arena.expect(&expected)
}

/// The last rank's call 20 is longer, which puts all later meetings out of step.
pub(crate) fn disagreement(rank: &mut Rank) -> Result<()> {
    let world = rank.world.duplicate()?;
    let mut cases = vec![Case { in_place: RankSet::ALL, ..Case::sum(600) }; 40];
    cases[20].count = if world.rank() + 1 == world.size() { 1100 } else { 100 };
    let image = rank.image(&cases);
    rank.arena.upload(&image.bytes)?;
    rank.world.barrier()?;
    let launched = run(&world, image.calls(rank.arena.base), on(&rank.arena.stream));
    let Err(error) = launched.clone().and_then(|()| world.wait()) else { bail!("it succeeded") };
    let text = error.to_string();
    let names_it = ["call 20", "of 100 ", "of 1100 "].iter().all(|part| text.contains(part));
    ensure!(error.kind() == ErrorKind::Disagreement && names_it, "{text}");
    let found = rank.arena.download(image.bytes.len())?;
    for call in image.calls(0).skip(20).filter(|_| launched.is_ok()) {
        let output = &found[call.output.addr()..][..call.block_bytes()];
        ensure!(output.iter().all(|&byte| byte == 0xFF), "an output is not spoilt");
    }
    Ok(rank.world.barrier()?)
}

/// Only the root's second call reads what its first writes, so the other ranks could launch both
/// before the large calls of the other communicators.
pub(crate) fn among_many_communicators(rank: &mut Rank) -> Result<()> {
    let worlds = (0..5).map(|_| Ok(rank.world.duplicate()?)).collect::<Result<Vec<_>>>()?;
    let small = |kind| Case { kind, ..Case::sum(3000) };
    let mut cases = vec![small(Kind::Reduce), small(Kind::Broadcast)];
    cases.extend([Case::sum(scaled(2 << 20)); 4]);
    let image = rank.image(&cases);
    let run_on = |base: usize, memory| {
        let mut calls: Vec<_> = image.calls(base).collect();
        calls[1].input = calls[0].output;
        let on = |(index, call): (usize, _)| (&worlds[index.saturating_sub(1)], call, memory);
        // SAFETY: an image's calls lie within it, and its copies outlive them.
        unsafe { raw::run_group(&Vec::from_iter(calls.into_iter().enumerate().map(on))) }
    };
    let mut expected = image.bytes.clone();
    run_on(expected.as_mut_ptr() as usize, raw::Memory::Host)?;
    let (stream, base) = (rank.arena.stream.clone(), rank.arena.base);
    let graph = capture(&stream, || run_on(base, on(&stream)))?;
    for replays in [false, true] {
        rank.arena.upload(&image.bytes)?;
        rank.world.barrier()?;
        if replays {
            graph.launch()?
        } else {
            run_on(base, on(&stream))?
        }
        worlds.iter().try_for_each(|world| world.wait())?;
        rank.arena.expect(&expected)?;
    }
    Ok(rank.world.barrier()?)
}
