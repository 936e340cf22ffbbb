//! Windows in GPU memory, with puts and signals, called directly and in graphs.

use std::{ptr, thread, time::Duration};

use allfold::raw::{self, OneSidedCall, Put, Signals, WindowId};
use allfold::{Communicator, ErrorKind};
use anyhow::{Context, Result, ensure};

use crate::case::{Rng, length};
use crate::ordering::capture;
use crate::rank::{Arena, Rank, on};
use crate::scale::scaled;

fn call(world: &Communicator, arena: &Arena, call: OneSidedCall) -> allfold::Result<()> {
    // SAFETY: every source is in the arena, which is left alone until the stream has ended.
    unsafe { raw::run_one_sided(world, &call, on(&arena.stream), &mut || false) }
}

fn register(world: &Communicator, arena: &Arena, bytes: usize) -> allfold::Result<WindowId> {
    // SAFETY: the arena outlives the communicators.
    unsafe { raw::register_window(world, arena.base as *mut u8, bytes, true) }
}

/// The arena has a part of the window for each sender, and then the sources, from which every rank puts
/// to every rank at any alignment.
pub(crate) fn puts(rank: &mut Rank) -> Result<()> {
    let (own, size, part) = (rank.world.rank(), rank.world.size(), scaled(3 << 20));
    let window = register(&rank.world, &rank.arena, size * part)?;
    let sources = |rank: usize, round: usize| {
        let (mut bytes, mut rng) = (vec![0; part], Rng::with_seed((round << 8 | rank) as u64));
        rng.fill(&mut bytes);
        bytes
    };
    for case in 0..rank.cases.div_ceil(3) {
        let mut extent = |_| {
            let bytes = length(&mut rank.shared, 3 << 20);
            let mask = if rank.shared.bool() { !15 } else { !0 };
            [
                bytes,
                rank.shared.usize(..=part - bytes) & mask,
                rank.shared.usize(..=part - bytes) & mask,
            ]
        };
        let extents: Vec<_> = (0..size * size).map(&mut extent).collect();
        let (world, signal) = (&rank.world, case * 7 % 32);
        let launch = |arena: &Arena| {
            for peer in (0..size).map(|step| (own + step) % size) {
                let [bytes, from, to] = extents[own * size + peer];
                let source = (arena.base + size * part + from) as *const u8;
                let put = Put {
                    source,
                    bytes,
                    peer,
                    window: Some(window),
                    offset: own * part + to,
                    signal,
                };
                call(world, arena, OneSidedCall::Put(put))?;
                call(
                    world,
                    arena,
                    OneSidedCall::Put(Put {
                        source: ptr::null(),
                        bytes: 0,
                        window: None,
                        offset: 0,
                        ..put
                    }),
                )?;
            }
            call(
                world,
                arena,
                OneSidedCall::Wait(
                    (0..size).map(|peer| Signals { peer, signal, count: 2 }).collect(),
                ),
            )
        };
        let graph = (case % 3 == 2)
            .then(|| capture(&rank.arena.stream, || launch(&rank.arena)))
            .transpose()?;
        for round in 2 * case..2 * case + if graph.is_some() { 2 } else { 1 } {
            let mut expected = [vec![0; size * part], sources(own, round)].concat();
            rank.arena.upload(&expected)?;
            for peer in 0..size {
                let [bytes, from, to] = extents[peer * size + own];
                expected[peer * part + to..][..bytes]
                    .copy_from_slice(&sources(peer, round)[from..][..bytes]);
            }
            world.barrier()?;
            graph
                .as_ref()
                .map_or_else(|| anyhow::Ok(launch(&rank.arena)?), |graph| Ok(graph.launch()?))?;
            rank.arena
                .expect(&expected)
                .with_context(|| format!("round {round} of {extents:?}"))?;
            world.wait()?;
        }
    }
    rank.world.barrier()?;
    Ok(raw::deregister_window(&rank.world, window)?)
}

/// The safe interface, and a peer's part through its address.
pub(crate) fn owned_window(rank: &mut Rank) -> Result<()> {
    let (world, stream) = (&rank.world, &rank.arena.stream);
    let (own, size) = (world.rank(), world.size());
    let (right, left) = ((own + 1) % size, (own + size - 1) % size);
    let (input, mut output) =
        (stream.clone_htod(&[own as u32 + 1; 3])?, stream.alloc_zeros::<u32>(5)?);
    let window = world.gpu_window::<u32>(5, stream)?;
    ensure!(window.put(&input, right, 3, 0).is_err() && window.put(&[1], right, 0, 0).is_err());
    window.put(&input, right, 1, 0)?;
    window.wait(left, 0, 1)?;
    window.read(0, &mut output)?;
    let (found, sent) = (stream.clone_dtoh(&output)?, left as u32 + 1);
    stream.synchronize()?;
    ensure!(found == [0, sent, sent, sent, 0], "{found:?}");
    world.barrier()?;
    if let Some(address) = window.address(right)? {
        let mut theirs = [0_u32; 2];
        // SAFETY: the part has five elements, and the copy is waited for.
        unsafe {
            allfold::cudarc::driver::result::memcpy_dtoh_async(
                &mut theirs,
                address.as_ptr() as u64,
                stream.cu_stream(),
            )
        }?;
        stream.synchronize()?;
        ensure!(theirs == [0, own as u32 + 1], "{theirs:?}");
    }
    Ok(world.barrier()?)
}

/// A window ends as soon as its wait is queued, while the put is late. Another ends while suspended.
pub(crate) fn early_ends(rank: &mut Rank) -> Result<()> {
    rank.arena.upload(&[[0; 16], [7; 16]].concat())?;
    let (world, arena) = (&rank.world, &rank.arena);
    let (own, size) = (world.rank(), world.size());
    let [first, second] = [register(world, arena, 16)?, register(world, arena, 16)?];
    let put = Put {
        source: (arena.base + 16) as *const u8,
        bytes: 16,
        peer: (own + 1) % size,
        window: Some(first),
        offset: 0,
        signal: 0,
    };
    thread::sleep(Duration::from_millis(200) * (own == 0).into());
    call(world, arena, OneSidedCall::Put(put))?;
    call(
        world,
        arena,
        OneSidedCall::Wait(vec![Signals { peer: (own + size - 1) % size, signal: 0, count: 1 }]),
    )?;
    raw::deregister_window(world, first)?;
    arena.expect(&[7; 32])?;
    world.suspend()?;
    raw::deregister_window(world, second)?;
    thread::sleep(Duration::from_millis(50));
    world.resume()?;
    rank.check(&[crate::case::Case::sum(10)])
}

/// The last rank is killed while the others wait for its signal.
pub(crate) fn dead_signaller(rank: &mut Rank) -> Result<()> {
    let (world, victim) = (&rank.world, rank.world.size() - 1);
    register(world, &rank.arena, 4096)?;
    if world.rank() == victim {
        return crate::faults::die_soon();
    }
    let wait = OneSidedCall::Wait(vec![Signals { peer: victim, signal: 0, count: 1 }]);
    let error =
        call(world, &rank.arena, wait).and_then(|()| world.wait()).err().context("it succeeded")?;
    ensure!(error.kind() == ErrorKind::Remote && error.rank() == Some(victim), "{error}");
    Ok(rank.arena.stream.synchronize()?)
}
