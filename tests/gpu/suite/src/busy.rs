//! A process with many communicators, or with a kernel that waits, can still do all else.

use std::time::{Duration, Instant};
use std::{fs, thread};

use allfold::Communicator;

use allfold::raw::{self, Kind};
use anyhow::{Context, Result, ensure};

use crate::case::{self, Case, RankSet};
use crate::ordering::capture;
use crate::rank::{Rank, on, run};
use crate::scale::{limit, scaled};

const REGISTERED_BYTES: usize = 64 << 20;

/// Rank 1 has posted a receive, whose send needs a collective that both launch only after `meanwhile`.
fn with_receive_pending(
    rank: &mut Rank,
    what: &str,
    meanwhile: impl FnOnce(&Communicator) -> Result<()>,
) -> Result<()> {
    let (own, pipeline) = (rank.world.rank(), rank.world.duplicate()?);
    let transfer =
        (own < 2).then(|| Case::point_to_point([Kind::Send, Kind::Receive][own], 1 - own, 64));
    let cases: Vec<_> = [Case::sum(4)].into_iter().chain(transfer).collect();
    let (image, expected) = rank.prepare(&cases)?;
    let calls = || image.calls(rank.arena.base);
    if own == 1 {
        run(&pipeline, calls().skip(1), on(&rank.arena.other_stream))?;
    }
    rank.world.barrier()?;
    thread::sleep(Duration::from_millis(100));
    let start = Instant::now();
    meanwhile(&rank.world).context(what.to_owned())?;
    // Whatever it has set off in the background must be under way.
    thread::sleep(Duration::from_millis(300));
    run(&rank.world, calls().take(1), on(&rank.arena.stream))?;
    rank.world.wait()?;
    if own == 0 {
        run(&pipeline, calls().skip(1), on(&rank.arena.stream))?;
    }
    pipeline.wait().context(what.to_owned())?;
    ensure!(start.elapsed() < limit(Duration::from_secs(3)), "{what} took {:?}", start.elapsed());
    rank.arena.expect(&expected)
}

/// Without virtual memory, freeing would wait for the receive.
pub(crate) fn zero_copy_beside_a_receive(rank: &mut Rank) -> Result<()> {
    let memory = raw::allocate(REGISTERED_BYTES)?.as_ptr();
    let image = rank.image(&[Case { in_place: RankSet::ALL, ..case::zero_copy(4 << 20) }]);
    let stream = rank.arena.stream.clone();
    let zero_copy = |world: &Communicator| {
        // SAFETY: it is deregistered before it is freed.
        unsafe { raw::register(world, memory, REGISTERED_BYTES) }?;
        run(world, image.calls(memory as usize), on(&stream))?;
        Ok(world.wait()?)
    };
    with_receive_pending(rank, "zero-copy", zero_copy)?;
    with_receive_pending(rank, "deregistering and freeing", |world| {
        // SAFETY: its one call has ended.
        Ok(raw::deregister(world, memory).and_then(|()| unsafe { raw::free(memory) })?)
    })
}

pub(crate) fn joining_beside_a_receive(rank: &mut Rank) -> Result<()> {
    let mut spare = None;
    with_receive_pending(rank, "joining", |world| {
        Ok(world.duplicate().map(|it| spare = Some(it))?)
    })?;
    with_receive_pending(rank, "destroying", |_| Ok(spare.context("it was made")?.close()?))?;
    let spare = rank.world.duplicate()?;
    with_receive_pending(rank, "aborting", |_| {
        spare.abort();
        drop(spare);
        Ok(())
    })
}

/// `--cases` communicators, each on its own stream, which all ranks call in one order but at their own pace.
pub(crate) fn many_communicators(rank: &mut Rank) -> Result<()> {
    let (own, ranks) = (rank.world.rank(), rank.world.size());
    let context = rank.arena.stream.context().clone();
    let make = |_| Ok((rank.world.duplicate()?, context.new_stream()?));
    let worlds = (0..rank.cases).map(make).collect::<Result<Vec<_>>>()?;
    let pair = |index: usize| match index % 5 {
        4 => [(Kind::Send, own + 1), (Kind::Receive, own + ranks - 1)]
            .map(|(kind, peer)| Case::point_to_point(kind, peer % ranks, scaled(1 << 20))),
        3 => [Case::sum(100), Case::sum(60_000)],
        _ => [
            Case { kind: Kind::Broadcast, ..Case::sum(scaled(200_000)) },
            Case::sum(scaled(600_000)),
        ],
    };
    let (image, expected) = rank.prepare(&(0..worlds.len()).flat_map(pair).collect::<Vec<_>>())?;
    let launch = |index: usize, base| {
        run(&worlds[index].0, image.calls(base).skip(2 * index).take(2), on(&worlds[index].1))
    };
    let mut graphs = Vec::new();
    for round in 0..8 {
        if round == 4 {
            let graph = |index: usize| capture(&worlds[index].1, || launch(index, rank.arena.base));
            graphs = (0..worlds.len()).map(graph).collect::<Result<_>>()?;
        }
        rank.arena.upload(&image.bytes)?;
        rank.world.barrier()?;
        thread::sleep(Duration::from_millis(20 * ((own + round) % ranks) as u64));
        for index in (0..3).flat_map(|_| 0..worlds.len()) {
            match graphs.get(index) {
                Some(graph) => graph.launch()?,
                None => launch(index, rank.arena.base)?,
            }
        }
        let finished = worlds.iter().try_for_each(|(world, _)| world.wait());
        finished.with_context(|| format!("round {round}"))?;
        rank.arena.expect(&expected)?;
    }
    Ok(rank.world.barrier()?)
}

/// Rank 1 has posted a receive whose send comes after collectives on three more streams, which have
/// each had a transfer of their own before.
pub(crate) fn collectives_pass_a_posted_receive(rank: &mut Rank) -> Result<()> {
    let (own, context) = (rank.world.rank(), rank.arena.stream.context().clone());
    let make = |_| Ok((rank.world.duplicate()?, context.new_stream()?));
    let worlds = (0..4).map(make).collect::<Result<Vec<_>>>()?;
    let late =
        (own < 2).then(|| Case::point_to_point([Kind::Send, Kind::Receive][own], 1 - own, 64));
    let to_self = [Kind::Send, Kind::Receive].map(|kind| Case::point_to_point(kind, own, 8));
    let cases: Vec<_> =
        to_self.into_iter().chain([Case::sum(scaled(4 << 20)); 3]).chain(late).collect();
    let (image, expected) = rank.prepare(&cases)?;
    let launch = |index: usize, skip, take| {
        let (world, stream) = &worlds[index];
        run(world, image.calls(rank.arena.base).skip(skip).take(take), on(stream))
    };
    if own == 1 {
        launch(3, 5, 1)?;
    }
    for (index, (world, _)) in worlds[..3].iter().enumerate() {
        launch(index, 0, 2).and_then(|()| world.wait())?;
    }
    // Rank 1's are then unfinished as it launches the next.
    thread::sleep(Duration::from_millis(if own == 1 { 0 } else { 100 }));
    (0..3).try_for_each(|index| launch(index, 2 + index, 1))?;
    worlds[..3].iter().try_for_each(|(world, _)| world.wait())?;
    if own == 0 {
        launch(3, 5, 1)?;
    }
    worlds[3].0.wait()?;
    rank.arena.expect(&expected)
}

/// A signal to the process must reach one of the program's own threads.
pub(crate) fn threads_block_signals(_: &mut Rank) -> Result<()> {
    let mut ours = 0;
    for task in fs::read_dir("/proc/self/task")? {
        // A thread may have ended meanwhile.
        let Ok(status) = fs::read_to_string(task?.path().join("status")) else { continue };
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let name = field("Name:").context("a thread has a name")?;
        if name.starts_with("allfold-") && !name.starts_with("allfold-gpu") {
            let blocked = u64::from_str_radix(field("SigBlk:").context("and a mask")?, 16)?;
            ensure!(blocked >> (libc::SIGTERM - 1) & 1 == 1, "{name} takes signals");
            ours += 1;
        }
    }
    ensure!(ours > 0, "no thread of the library was found");
    Ok(())
}
