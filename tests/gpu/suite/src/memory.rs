//! Buffers that come and go: those of graphs, and registered ones. Nothing else may use the GPU.

use std::thread;
use std::time::{Duration, Instant};

use allfold::cudarc::driver::result;
use allfold::raw;
use anyhow::{Result, ensure};

use crate::case::{self, Case};
use crate::ordering::capture;
use crate::rank::{Rank, on, run};
use crate::scale::limit;

const SEGMENT_BYTES: usize = 1 << 30;

/// The driver knows nothing of a graph's own allocation until the graph has been launched.
pub(crate) fn graph_allocation(rank: &mut Rank) -> Result<()> {
    let (image, expected) = rank.prepare(&[Case::sum(1024)])?;
    let (stream, base, bytes) =
        (rank.arena.stream.cu_stream(), rank.arena.base as u64, image.bytes.len());
    let mut is_stream_ordered = false;
    // SAFETY: the copies lie within the image's length, and the allocation is freed behind them.
    let graph = capture(&rank.arena.stream, || unsafe {
        let own = result::malloc_async(stream, bytes).expect("a capture may allocate");
        is_stream_ordered = raw::is_stream_ordered(own as *const u8);
        result::memcpy_dtod_async(own, base, bytes, stream).expect("and copy");
        run(&rank.world, image.calls(own as usize), on(&rank.arena.stream))?;
        result::memcpy_dtod_async(base, own, bytes, stream).expect("and copy");
        result::free_async(own, stream).expect("and free");
        Ok(())
    })?;
    ensure!(is_stream_ordered, "it was taken for host memory");
    ensure!(!raw::is_stream_ordered(image.bytes.as_ptr()), "host memory was taken for the GPU's");
    rank.world.barrier()?;
    graph.launch()?;
    rank.world.wait()?;
    rank.arena.expect(&expected)
}

/// A new registered segment, after a call on it that has given the right result.
fn used_segment(rank: &mut Rank, captures: bool) -> Result<*mut u8> {
    let segment = raw::allocate(SEGMENT_BYTES)?.as_ptr();
    // SAFETY: the callers deregister it before they end the communicator.
    unsafe { raw::register(&rank.world, segment, SEGMENT_BYTES) }?;
    sum_in(rank, segment, captures).map(|()| segment)
}

fn sum_in(rank: &mut Rank, segment: *mut u8, captures: bool) -> Result<()> {
    let (image, expected) = rank.prepare(&[case::zero_copy(8 << 20)])?;
    let stream = &rank.arena.stream;
    // SAFETY: both are longer than the image.
    let copy = |to, from| unsafe {
        result::memcpy_dtod_async(to as u64, from as u64, image.bytes.len(), stream.cu_stream())
    };
    let launch = || run(&rank.world, image.calls(segment as usize), on(stream));
    let graph = captures.then(|| capture(stream, launch)).transpose()?;
    copy(segment as usize, rank.arena.base)?;
    graph.as_ref().map_or_else(|| anyhow::Ok(launch()?), |graph| Ok(graph.launch()?))?;
    copy(rank.arena.base, segment as usize)?;
    rank.world.wait()?;
    rank.arena.expect(&expected)
}

fn free(rank: &Rank, segment: *mut u8) -> Result<()> {
    raw::deregister(&rank.world, segment)?;
    // SAFETY: its calls have ended.
    Ok(unsafe { raw::free(segment) }?)
}

/// Waits until every rank has seen about this much free again. One that went on sooner would take
/// the next segment under the others' eyes.
fn await_free(rank: &Rank, bytes: usize) -> Result<()> {
    let start = Instant::now();
    while let missing @ 1.. = (bytes - SEGMENT_BYTES / 8).saturating_sub(result::mem_get_info()?.0)
    {
        ensure!(
            start.elapsed() < limit(Duration::from_secs(2)),
            "over {missing} bytes are still in use"
        );
        thread::sleep(Duration::from_millis(5));
    }
    Ok(rank.world.barrier()?)
}

pub(crate) fn graphs_withdraw_their_exports(rank: &mut Rank) -> Result<()> {
    let before = rank.free_bytes()?;
    for _ in 0..3 {
        let segment = used_segment(rank, true)?;
        free(rank, segment)?;
    }
    await_free(rank, before)
}

pub(crate) fn freed_while_a_peer_waits(rank: &mut Rank) -> Result<()> {
    let before = rank.free_bytes()?;
    let segment = used_segment(rank, false)?;
    let (image, expected) = rank.prepare(&[Case::sum(4)])?;
    let launch = || run(&rank.world, image.calls(rank.arena.base), on(&rank.arena.stream));
    if rank.world.rank() != 0 {
        launch()?;
    }
    rank.world.barrier()?;
    free(rank, segment)?;
    await_free(rank, before)?;
    if rank.world.rank() == 0 {
        launch()?;
    }
    rank.world.wait()?;
    rank.arena.expect(&expected)
}

/// An allocator may unmap and map behind a registration's back. Peers must not read the old memory.
pub(crate) fn new_memory_at_a_registered_address(rank: &mut Rank) -> Result<()> {
    let old = used_segment(rank, false)?;
    // SAFETY: its call has ended.
    unsafe { raw::free(old) }?;
    let new = raw::allocate(SEGMENT_BYTES)?.as_ptr();
    ensure!(new == old, "the driver did not reuse the address, so this would test nothing");
    sum_in(rank, new, false)?;
    free(rank, new)
}
