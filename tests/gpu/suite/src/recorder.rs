//! What the recorder knows of kernels that the host only replays.

use std::{thread, time::Duration};

use allfold::{Counters, Memory};
use anyhow::{Result, ensure};

use crate::case::Case;
use crate::ordering::capture;
use crate::rank::{Rank, on, run};
use crate::scale::limit;

/// The last rank is late for each replay, and the others' counters show the wait.
pub(crate) fn late_replays(rank: &mut Rank) -> Result<()> {
    const REPLAYS: u64 = 3;
    let lateness = limit(Duration::from_millis(100));
    let (image, stream) = (rank.image(&[Case::sum(1000)]), rank.arena.stream.clone());
    let graph = capture(&stream, || run(&rank.world, image.calls(rank.arena.base), on(&stream)))?;
    let is_late = rank.world.rank() == rank.world.size() - 1;
    rank.world.barrier()?;
    let before = rank.world.counters()?;
    for _ in 0..REPLAYS {
        thread::sleep(lateness * is_late.into());
        graph.launch()?;
        stream.synchronize()?;
    }
    let after = rank.world.counters()?;
    let on_gpu = |counters: &Counters| {
        let peers = counters.peers.iter().filter(|it| it.memory == Memory::Gpu);
        peers.fold((0, 0.0), |sum, it| (sum.0 + it.sent_bytes, sum.1 + it.waited_seconds))
    };
    let (sent, waited) =
        (on_gpu(&after).0 - on_gpu(&before).0, on_gpu(&after).1 - on_gpu(&before).1);
    ensure!(
        after.collectives - before.collectives == REPLAYS && sent >= REPLAYS * 2000,
        "{before:?}, then {after:?}"
    );
    ensure!(
        (waited > lateness.as_secs_f64() * REPLAYS as f64 / 2.0) != is_late,
        "it waited {waited} s: {after:?}"
    );
    Ok(rank.world.barrier()?)
}
