//! Faults end in an error that names the cause, soon, and leave NaN where no result was computed.

use std::thread;
use std::time::{Duration, Instant};

use allfold::cudarc::driver::sys;
use allfold::raw::{self, Kind, Operator, Pending};
use allfold::{Communicator, DataType, Error, ErrorKind};
use allfold_test_kit::cpu_time;
use anyhow::{Context, Result, bail, ensure};

use crate::case::{Case, RankSet, zero_copy};
use crate::ordering::capture;
use crate::rank::{ARENA_BYTES, Rank, on, run, run_each};
use crate::scale::{limit, scaled};

const SMALL: Case = Case::sum(100);
const MIDDLING: Case = Case::sum(100_001);
const LARGE: Case = Case::sum(3 << 20);

#[derive(Clone, Copy, PartialEq)]
enum How {
    Direct,
    Replayed,
    ReplayedByAll,
}

/// Queues `case` on `world`, directly or as a graph, does `meanwhile`, and returns how it ended.
fn attempt(
    rank: &mut Rank,
    world: &Communicator,
    case: Case,
    how: How,
    meanwhile: impl FnOnce(),
) -> Result<(Error, Duration)> {
    let image = rank.image(&[case]);
    rank.arena.upload(&image.bytes)?;
    let launch = || run(world, image.calls(rank.arena.base), on(&rank.arena.stream));
    let graph = (how != How::Direct).then(|| capture(&rank.arena.stream, launch)).transpose()?;
    if how == How::ReplayedByAll {
        // The fault must not reach a rank that is still capturing.
        rank.world.barrier()?;
    }
    let start = Instant::now();
    let launched = match &graph {
        Some(graph) => Ok(graph.launch()?),
        None => launch(),
    };
    meanwhile();
    let Err(error) = launched.clone().and_then(|()| world.wait()) else {
        bail!("{case:?} succeeded")
    };
    let found = rank.arena.download(image.bytes.len())?;
    let output = image.calls(0).next().context("there is a call")?.output as usize;
    let spoilt =
        found[output..][..case.count * case.data_type.size()].iter().all(|&byte| byte == 0xFF);
    ensure!(spoilt || launched.is_err(), "{case:?} failed, but its output is not all 0xFF");
    Ok((error, start.elapsed()))
}

pub(crate) fn disagreement(rank: &mut Rank) -> Result<()> {
    let is_last = rank.world.rank() + 1 == rank.world.size();
    let integers = |case| Case { data_type: DataType::Int32, ..case };
    let pairs = [
        (SMALL, integers(SMALL)),
        (LARGE, integers(LARGE)),
        (SMALL, LARGE),
        (SMALL, Case::sum(101)),
        (MIDDLING, Case::sum(120_000)),
        (MIDDLING, SMALL),
        (LARGE, MIDDLING),
    ];
    for (index, (usual, odd)) in pairs.into_iter().enumerate() {
        let world = rank.world.duplicate()?;
        let (error, took) = attempt(
            rank,
            &world,
            if is_last { odd } else { usual },
            [How::Direct, How::ReplayedByAll][index % 2],
            || {},
        )?;
        let text = error.to_string();
        ensure!(
            text.contains("call 0")
                && text.contains(&usual.count.to_string())
                && text.contains(&odd.count.to_string()),
            "{text}"
        );
        ensure!(took < limit(Duration::from_secs(2)), "{text}: after {took:?}");
        rank.world.barrier()?;
    }

    // The first block has all of the count, and the last rank takes it for one element more.
    let world = rank.world.duplicate()?;
    let case = Case { kind: Kind::UnevenAllGather, ..Case::sum(1000 + usize::from(is_last)) };
    let image = rank.image(&[case]);
    rank.arena.upload(&image.bytes)?;
    rank.world.barrier()?;
    let ended = run(&world, image.calls(rank.arena.base), on(&rank.arena.stream));
    let Err(error) = ended.and_then(|()| world.wait()).and_then(|()| world.barrier()) else {
        bail!("{case:?} succeeded")
    };
    let text = error.to_string();
    ensure!(text.contains("with 4000 bytes") && text.contains("with 4004 bytes"), "{text}");
    rank.world.barrier()?;

    let world = rank.world.duplicate()?;
    if world.rank() == 0 {
        let (error, _) = attempt(
            rank,
            &world,
            Case::point_to_point(Kind::Receive, 1, 1000),
            How::Direct,
            || {},
        )?;
        ensure!(
            error.kind() == ErrorKind::Disagreement && error.to_string().contains("2000 bytes"),
            "{error}"
        );
    } else if world.rank() == 1 {
        run(
            &world,
            rank.image(&[Case::point_to_point(Kind::Send, 0, 2000)]).calls(rank.arena.base),
            on(&rank.arena.stream),
        )?;
    }
    Ok(rank.world.barrier()?)
}

/// Rank 0 waits alone, and gives up without any peer's help.
pub(crate) fn abort(rank: &mut Rank) -> Result<()> {
    for (case, how) in [
        (SMALL, How::Direct),
        (MIDDLING, How::Direct),
        (LARGE, How::Direct),
        (LARGE, How::Replayed),
        (Case::point_to_point(Kind::Receive, 1, 1 << 20), How::Replayed),
    ] {
        let world = rank.world.duplicate()?;
        if world.rank() == 0 {
            let abort = || {
                thread::sleep(Duration::from_millis(100));
                world.abort();
            };
            let (error, took) = attempt(rank, &world, case, how, abort)?;
            ensure!(
                error.kind() == ErrorKind::Aborted && took < limit(Duration::from_secs(1)),
                "{error}: after {took:?}"
            );
        }
        rank.world.barrier()?;
    }
    rank.check(&[SMALL, MIDDLING, LARGE])
}

/// Rank 0 may hold the only copy of what it was to pass on in place, and needs it to try again.
pub(crate) fn abort_keeps_own_data(rank: &mut Rank) -> Result<()> {
    let even = [Kind::Broadcast, Kind::AllGather, Kind::Gather, Kind::Scatter];
    let uneven = [Kind::UnevenAllGather, Kind::UnevenGather, Kind::UnevenScatter];
    let world = rank.world.duplicate()?;
    if world.rank() == 0 {
        let of_size = |count| {
            let case = move |kind| Case { kind, in_place: RankSet::ALL, ..Case::sum(count) };
            even.into_iter().chain(uneven).map(case)
        };
        // The first waits for a peer, and the others start after the abort. The last go as a group.
        let counts = [scaled(1 << 20), 4, 2000, 100];
        let image = rank.image(&Vec::from_iter(counts.into_iter().flat_map(of_size)));
        rank.arena.upload(&image.bytes)?;
        let (mut calls, stream) = (image.calls(rank.arena.base), on(&rank.arena.stream));
        run_each(&world, calls.by_ref().take(3 * of_size(0).count()), stream)?;
        run(&world, calls, stream)?;
        world.abort();
        let found = rank.arena.download(image.bytes.len())?;
        ensure!(found != image.bytes, "nothing was spoilt");
        ensure!(image.has_its_inputs(&found), "the rank's own data was spoilt");
    }
    Ok(rank.world.barrier()?)
}

pub(crate) fn stall(rank: &mut Rank) -> Result<()> {
    wait_in_vain(rank, LARGE)
}

/// A send that is longer than any buffer on its way.
pub(crate) fn unreceived_send(rank: &mut Rank) -> Result<()> {
    wait_in_vain(rank, Case::point_to_point(Kind::Send, 1, scaled(200 << 20).max(32 << 20)))
}

/// Rank 0 waits for rank 1, which never calls. That costs it under a twentieth of a core, and the
/// timeout names the late rank.
fn wait_in_vain(rank: &mut Rank, case: Case) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(5);
    let builder = Communicator::builder().timeout(Some(TIMEOUT));
    let world = Pending::split(&rank.world, Some(0), 0, Some(&builder))?.wait(&mut || false)?;
    let world = world.context("it has a colour")?;
    if world.rank() == 0 {
        let (image, before) = (rank.image(&[case]), cpu_time());
        run(&world, image.calls(rank.arena.base), on(&rank.arena.stream))?;
        let error = world.wait().err().context("it succeeded")?;
        let used = cpu_time() - before;
        ensure!(error.kind() == ErrorKind::Timeout && error.rank() == Some(1), "{error}");
        ensure!(used < limit(TIMEOUT / 20), "the wait took {used:?} of a core");
    }
    Ok(rank.world.barrier()?)
}

/// Only ranks whose kernels run side by side use zero-copy.
pub(crate) fn revoked_zero_copy(rank: &mut Rank) -> Result<()> {
    // Rank 0 posts two rounds at most, which for some of these are all that there are.
    for count in [400_000, 1_500_000, 3_000_000, 6_000_000] {
        desert(rank, Case { kind: Kind::AllGather, ..zero_copy(count) })?;
    }
    // Its peers fold its spoilt input, and that must not stay in their output.
    desert(rank, Case { in_place: RankSet::ALL, ..zero_copy(24 << 20) })
}

/// Among more than two ranks, rank 0 has sent its input but never folds its share.
pub(crate) fn unfolded_share(rank: &mut Rank) -> Result<()> {
    // Long enough to be cut into shares, however many blocks there are.
    desert(rank, Case::sum(2 * MIDDLING.count))
}

/// Rank 0 starts a call on registered buffers and aborts before the others call. They must fail,
/// not hang or succeed. They register nothing, so that they wait for no reader of their own.
fn desert(rank: &mut Rank, case: Case) -> Result<()> {
    let world = rank.world.duplicate()?;
    if world.rank() == 0 {
        // SAFETY: the arena outlives the communicator.
        unsafe { raw::register(&world, rank.arena.base as *mut u8, ARENA_BYTES) }?;
    }
    rank.world.barrier()?;
    if world.rank() == 0 {
        run(&world, rank.image(&[case]).calls(rank.arena.base), on(&rank.arena.stream))?;
        thread::sleep(Duration::from_millis(100));
        world.abort();
        rank.arena.stream.synchronize()?;
        raw::deregister(&world, rank.arena.base as *mut u8)?;
    }
    rank.world.barrier()?;
    if world.rank() != 0 {
        let (error, _) = attempt(rank, &world, case, How::Direct, || {})?;
        ensure!(error.kind() == ErrorKind::Remote && error.rank() == Some(0), "{error}");
    }
    Ok(rank.world.barrier()?)
}

/// An abort finds a long kernel waiting, and a short one behind a gate on another stream. Both must end.
pub(crate) fn abort_behind_a_gate(rank: &mut Rank) -> Result<()> {
    let world = rank.world.duplicate()?;
    if world.rank() == 0 {
        let short = Case { operator: Operator::PreMulSum, ..SMALL };
        let images = [rank.image(&[Case::sum(scaled(16 << 20))]), rank.image(&[short])];
        for (image, stream) in images.iter().zip([&rank.arena.stream, &rank.arena.other_stream]) {
            run(&world, image.calls(rank.arena.base), on(stream))?;
        }
        thread::sleep(Duration::from_millis(50));
        world.abort();
        let start = Instant::now();
        while !raw::is_idle(&world) {
            ensure!(
                start.elapsed() < limit(Duration::from_secs(1)),
                "a kernel was not counted as finished"
            );
        }
    }
    Ok(rank.world.barrier()?)
}

/// Creating and ending communicators leaves the GPU's free memory as it was. Nothing else may use the GPU.
pub(crate) fn cycles(rank: &mut Rank) -> Result<()> {
    let before = rank.free_bytes()?;
    for cycle in 0..rank.cases {
        let world = rank.world.duplicate()?;
        if cycle == 0 {
            let each = (before - rank.free_bytes()?) / world.size();
            ensure!(each <= 64 << 20, "a communicator holds {each} bytes a rank");
        }
        if cycle % 2 == 1 {
            rank.world.barrier()?;
            world.abort();
        }
    }
    let after = rank.free_bytes()?;
    ensure!(after + (8 << 20) >= before, "free GPU memory fell from {before} to {after} bytes");
    Ok(())
}

/// Kills this process once the other ranks have had time to wait for it.
pub(crate) fn die_soon() -> Result<()> {
    thread::sleep(Duration::from_millis(500));
    allfold_test_kit::raise(allfold_test_kit::Signal::KILL);
    bail!("it survived")
}

/// The last rank is killed while the others replay a graph, and they carry on without it.
pub(crate) fn death(rank: &mut Rank) -> Result<()> {
    let victim = rank.world.size() - 1;
    let world = rank.world.duplicate()?;
    if world.rank() == victim {
        return die_soon();
    }
    let (error, took) = attempt(rank, &world, LARGE, How::Replayed, || {})?;
    ensure!(error.kind() == ErrorKind::Remote && error.rank() == Some(victim), "{error}");
    ensure!(took < limit(Duration::from_millis(1500)), "{error}: after {took:?}");
    rank.world = world.shrink(&[victim])?;
    rank.check(&[SMALL, MIDDLING, LARGE])
}

/// A call on memory that does not exist ends the context, and must not pass for finished.
pub(crate) fn kernel_fault(rank: &mut Rank) -> Result<()> {
    let image = rank.image(&[SMALL]);
    run(&rank.world, image.calls(1 << 12), on(&rank.arena.stream))?;
    let error = rank.world.wait().err().context("it succeeded")?;
    ensure!(error.to_string().contains("CUDA error"), "{error}");
    Ok(())
}

/// The program resets the device under a communicator that it never ends, and makes another.
pub(crate) fn reset(rank: &mut Rank) -> Result<()> {
    rank.check(&[SMALL, LARGE])?;
    drop(rank.world.duplicate()?);
    // SAFETY: nothing of the old context is used or dropped afterwards.
    unsafe { sys::cuDevicePrimaryCtxReset_v2(0) }.result()?;
    let join = || Ok(Communicator::builder().local_gpus(&[0])?.remove(0));
    std::mem::forget(std::mem::replace(rank, Rank::new(join, 0, rank.cases)?));
    rank.check(&[SMALL, LARGE])
}
