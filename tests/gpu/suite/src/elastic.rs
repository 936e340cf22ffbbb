//! Suspending and growing a communicator that has a GPU.

use allfold::raw::Kind;
use allfold::{ErrorKind, UniqueId};
use anyhow::{Context, Result, ensure};

use crate::case::Case;
use crate::ordering::capture;
use crate::rank::{Rank, on, on_host, run, run_each};
use crate::scale::scaled;

/// Memory is given back, a graph from before replays after it, and an unreceived send is kept.
pub(crate) fn suspension(rank: &mut Rank) -> Result<()> {
    let (own, size) = (rank.world.rank(), rank.world.size());
    let cases = [
        Case::sum(10),
        Case::sum(scaled(1 << 20)),
        Case { kind: Kind::AllToAll, ..Case::sum(scaled(1 << 16)) },
    ];
    let (image, stream) = (rank.image(&cases), rank.arena.stream.clone());
    let graph =
        capture(&stream, || run_each(&rank.world, image.calls(rank.arena.base), on(&stream)))?;
    let expected = on_host(&rank.world, &image)?;
    let ring = [
        Case::point_to_point(Kind::Send, (own + 1) % size, 1000),
        Case::point_to_point(Kind::Receive, (own + size - 1) % size, 1000),
    ];
    for _ in 0..3 {
        let (exchange, exchanged) = rank.prepare(&ring)?;
        run(&rank.world, exchange.calls(rank.arena.base).take(1), on(&stream))?;
        rank.world.wait()?;
        let (before, used) = (rank.free_bytes()?, rank.world.memory_use());
        let others = rank.world.duplicate()?;
        let before = before.min(rank.free_bytes()?);

        rank.world.suspend()?;
        others.barrier()?;
        let (after, _) = allfold::cudarc::driver::result::mem_get_info()?;
        others.barrier()?;
        ensure!(
            after >= before + used.suspendable,
            "{used:?}, but free memory went from {before} to {after}"
        );
        if own == 0 {
            println!("suspending gave back {} bytes of {used:?}", after - before);
        }
        let refused = run(&rank.world, image.calls(rank.arena.base), on(&stream)).err();
        ensure!(refused.context("a call ran")?.kind() == ErrorKind::InvalidUsage);
        rank.world.resume()?;

        run(&rank.world, exchange.calls(rank.arena.base).skip(1), on(&stream))?;
        rank.arena.expect(&exchanged).context("a message from before")?;
        rank.arena.upload(&image.bytes)?;
        graph.launch()?;
        rank.arena.expect(&expected).context("a graph from before")?;
        rank.check(&cases)?;
    }
    Ok(())
}

/// All but the last rank make a communicator, which then grows by that one.
pub(crate) fn growth(rank: &mut Rank) -> Result<()> {
    let (own, size) = (rank.world.rank(), rank.world.size());
    let old = rank.world.split((own < size - 1).then_some(0), 0)?;
    let mut id = [0; 128];
    if let Some(old) = old.as_ref().filter(|_| own == 0) {
        id = old.grow_id()?.to_bytes();
    }
    rank.world.broadcast(&mut id, 0)?;
    let id = UniqueId::from_bytes(&id)?;
    let grown = match &old {
        Some(old) => old.grow(size, Some(&id))?,
        None => crate::builder(own)?.join(&id, own, size)?,
    };
    let world = std::mem::replace(&mut rank.world, grown);
    rank.check(&[Case::sum(10), Case::sum(scaled(1 << 20))])?;
    rank.world.barrier()?;
    rank.world = world;
    Ok(())
}
