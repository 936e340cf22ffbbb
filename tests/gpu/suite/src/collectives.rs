//! Every call gives the host's bits.

use std::thread;
use std::time::Duration;

use allfold::cudarc::driver::{CudaSlice, result};
use allfold::raw::{self, Kind, Operator};
use allfold::{DataType, ReduceOp};
use anyhow::{Context, Result, ensure};

use crate::case::{self, Case, Image, RankSet};
use crate::ordering::capture;
use crate::rank::{ARENA_BYTES, Rank, on, run};
use crate::scale::scaled;

/// The safe interface, against arithmetic that needs no reference.
pub(crate) fn slices(rank: &mut Rank) -> Result<()> {
    let (index, ranks) = (rank.world.rank() as u8, rank.world.size() as u8);
    rank.arena.upload(&[index + 1; 1000])?;
    let (input, mut output) = rank.arena.memory.split_at_mut(1000);
    rank.world.all_reduce(&input, &mut output.slice_mut(..1000), ReduceOp::Sum)?;
    rank.world.wait()?;
    rank.arena.expect(&[[index + 1; 1000], [ranks * (ranks + 1) / 2; 1000]].concat())
}

/// Little enough for the sanitizer's slowest tools.
pub(crate) fn one_of_each_kernel(rank: &mut Rank) -> Result<()> {
    let (own, ranks) = (rank.world.rank(), rank.world.size());
    let ring = [(Kind::Send, own + 1), (Kind::Receive, own + ranks - 1)];
    rank.check(&ring.map(|(kind, peer)| Case::point_to_point(kind, peer % ranks, 300_001)))?;
    let integers = Case { data_type: DataType::Int32, ..Case::sum(300_001) };
    let small = Case { operator: Operator::PreMulSum, ..Case::sum(1001) };

    rank.check(&[Case::sum(1001), Case::sum(300_001), small, integers, small, Case::sum(9)])?;
    rank.check(&[Case { count: scaled(2 << 20), ..small }])
}

/// A size that the two-shot kernel takes, where there is one.
fn two_shot_bytes(ranks: usize) -> usize {
    scaled(2200 << 10) / ranks.max(2)
}

/// Every type and operator in each reducing collective, by each kernel that serves it.
pub(crate) fn every_reduction(rank: &mut Rank) -> Result<()> {
    let ranks = rank.world.size();
    for (data_type, operator) in DataType::ALL.into_iter().flat_map(|data_type| {
        data_type.operators().into_iter().map(move |operator| (data_type, operator))
    }) {
        let kinds = [Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter];
        // The last size reaches the plans' kernel in any mode, and is slow to check.
        let sizes = [4000, two_shot_bytes(ranks), scaled(17 << 20) / ranks.max(2)];
        let is_tried_large =
            matches!(operator, Operator::Sum | Operator::PreMulSum | Operator::Min);
        let sizes = &sizes[..if is_tried_large { 3 } else { 2 }];
        let calls = kinds.into_iter().flat_map(|kind| sizes.iter().map(move |&size| (kind, size)));
        for (kind, bytes) in calls {
            let (count, root, in_place) = (
                bytes / data_type.size() + rank.shared.usize(..9),
                rank.shared.usize(..ranks),
                RankSet::random(&mut rank.shared),
            );
            rank.check(&[Case {
                kind,
                count,
                data_type,
                operator,
                rank: root,
                in_place,
                ..Case::sum(0)
            }])?;
        }
    }
    Ok(())
}

/// The two-shot kernel takes one pattern for no data, in inputs and in results.
pub(crate) fn blanks(rank: &mut Rank) -> Result<()> {
    let (ranks, blank) = (rank.world.size(), 0xFFF5_FFA7_u32.to_le_bytes().repeat(9));
    for data_type in DataType::ALL {
        for operator in [Operator::Sum, Operator::Max] {
            let count = two_shot_bytes(ranks) / data_type.size() + 1;
            let case = Case { data_type, operator, ..Case::sum(count) };
            let mut image = rank.image(&[case]);
            let input = image.calls(0).next().context("there is a call")?.input.addr();
            let input = &mut image.bytes[input..][..case.count * data_type.size()];
            // Some runs are one rank's alone, and others are the maximum because all ranks have them.
            for run in input.chunks_exact_mut(blank.len()) {
                if (rank.shared.u8(..50) == 0) | (rank.own.usize(..50 * ranks) == 0) {
                    run.copy_from_slice(&blank);
                }
            }
            rank.compare(&image).with_context(|| format!("{case:?}"))?;
        }
    }
    Ok(())
}

/// Any collective, length and alignment, alone and in groups.
pub(crate) fn random_calls(rank: &mut Rank) -> Result<()> {
    let ranks = rank.world.size();
    rank.check(&[Case::sum(0)])?;
    // Long enough for every channel to take several rounds in any mode.
    rank.check(&[Case::sum(scaled(100 << 20) / 4 / ranks.div_ceil(2) + 1)])?;
    for _ in 0..rank.cases {
        let (calls, most) = if rank.shared.u8(..4) == 0 { (3, 2 << 20) } else { (1, 16 << 20) };
        let cases: Vec<_> =
            (0..calls).map(|_| case::random(&mut rank.shared, ranks, most)).collect();
        rank.check(&cases)?;
    }
    Ok(())
}

/// Buffers that start equally far into a vector on every rank, as slices of equal tensors do.
pub(crate) fn skewed_alike(rank: &mut Rank) -> Result<()> {
    let (own, ranks) = (rank.world.rank(), rank.world.size());
    let kinds = [Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter, Kind::Broadcast];
    for kind in kinds.into_iter().cycle().take(rank.cases) {
        let case = Case::random_of_size(&mut rank.shared, ranks, 0);
        let count = scaled(12 << 20) / ranks / case.data_type.size() + rank.shared.usize(..999);
        let case = Case { kind, count, ..case };
        let image =
            case::image(&[case], own, ranks, &mut rank.shared.fork(), rank.own.u64(..1 << 40));
        rank.compare(&image).with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}

/// Float sums and copies on aligned buffers that end within a vector, or that meet a skewed peer.
pub(crate) fn partly_aligned(rank: &mut Rank) -> Result<()> {
    let (own, ranks) = (rank.world.rank(), rank.world.size());
    let kinds =
        [Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter, Kind::Broadcast, Kind::AllGather];
    for data_type in [DataType::Float32, DataType::Bfloat16, DataType::Float16] {
        let (size, bytes) = (data_type.size(), scaled(17 << 20) / ranks.max(2));
        for (kind, ends_within) in kinds.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let tail = if ends_within { rank.shared.usize(1..16 / size) } else { 0 };
            let (root, skewed) = (rank.shared.usize(..ranks), rank.shared.usize(..ranks));
            let case = Case {
                kind,
                data_type,
                rank: root,
                in_place: RankSet::random(&mut rank.shared),
                seed: rank.own.u64(..1 << 40),
                ..Case::sum(bytes.next_multiple_of(16) / size + tail)
            };
            let skew = if !ends_within && own == skewed { size } else { 0 };
            let image = Image::with_skew(case, own, ranks, skew, &mut rank.own);
            rank.compare(&image).with_context(|| format!("{case:?} with a skew of {skew}"))?;
        }
    }
    Ok(())
}

/// Sums whose blocks start within a vector. Whether a rank aligns them depends on its own output.
pub(crate) fn odd_blocks(rank: &mut Rank) -> Result<()> {
    let types = [DataType::Float32, DataType::Bfloat16, DataType::Float16];
    for data_type in types.into_iter().cycle().take(6) {
        let count = scaled(17 << 20) / rank.world.size().max(2) / data_type.size();
        let count = (count + rank.shared.usize(..99)) | 1;
        rank.check(&[Case { kind: Kind::ReduceScatter, data_type, ..Case::sum(count) }])?;
    }
    Ok(())
}

/// Each of them empty, short and in many rounds, then as one graph.
pub(crate) fn scans_and_uneven_calls(rank: &mut Rank) -> Result<()> {
    let ranks = rank.world.size();
    let kinds = Kind::ALL.into_iter().filter(|kind| kind.is_scan() || kind.is_uneven());
    let mut cases = Vec::new();
    for bytes in [0, scaled(16 << 20), 5000] {
        cases.clear();
        for kind in kinds.clone() {
            let case = Case::random_of_size(&mut rank.shared, ranks, 0);
            cases.push(Case { kind, count: bytes / ranks / case.data_type.size(), ..case });
            rank.check(&cases[cases.len() - 1..])?;
        }
    }
    // The order of folding shows only in floats, which the draws above may lack.
    cases.push(Case { kind: Kind::UnevenReduceScatter, ..Case::sum(3000) });
    cases.push(Case { kind: Kind::Scan, operator: Operator::Avg, ..Case::sum(3000) });
    let (image, expected) = rank.prepare(&cases)?;
    let stream = rank.arena.stream.clone();
    let graph = capture(&stream, || run(&rank.world, image.calls(rank.arena.base), on(&stream)))?;
    for _ in 0..2 {
        rank.arena.upload(&image.bytes)?;
        rank.world.barrier()?;
        graph.launch()?;
        rank.world.wait()?;
        rank.arena.expect(&expected).with_context(|| format!("a graph of {cases:?}"))?;
    }
    Ok(rank.world.barrier()?)
}

/// Groups of sends and receives between any ranks, oneself too, up to more than one launch holds.
pub(crate) fn transfers(rank: &mut Rank) -> Result<()> {
    let (own, ranks) = (rank.world.rank(), rank.world.size());
    for round in 0..rank.cases.div_ceil(4) {
        let (pairs, most) =
            [(1, 64 << 20), (ranks * ranks, 4 << 20), (50 * ranks, 64 << 10)][round % 3];
        let mut cases = vec![Case::sum(3); round % 2];
        for _ in 0..pairs {
            let (from, to, bytes) = (
                rank.shared.usize(..ranks),
                rank.shared.usize(..ranks),
                case::length(&mut rank.shared, most),
            );
            cases.extend((to == own).then(|| Case::point_to_point(Kind::Receive, from, bytes)));
            cases.extend((from == own).then(|| Case::point_to_point(Kind::Send, to, bytes)));
        }
        rank.check(&cases)?;
    }
    Ok(())
}

/// With every rank's buffers registered, then with every other rank's.
pub(crate) fn registered(rank: &mut Rank) -> Result<()> {
    let start = rank.arena.base as *mut u8;
    for registers in [true, rank.world.rank().is_multiple_of(2)] {
        if registers {
            // SAFETY: the arena outlives the communicator.
            unsafe { raw::register(&rank.world, start, ARENA_BYTES) }?;
        }
        // A capture has the peers map it. Compute Sanitizer knows nothing of what is mapped while a kernel runs.
        let (image, stream) = (rank.image(&[case::zero_copy(8 << 20)]), &rank.arena.stream);
        capture(stream, || run(&rank.world, image.calls(rank.arena.base), on(stream)))?;
        rank.world.barrier()?;
        random_calls(rank)?;
        // Deregistered while a call is queued, and before the last rank has made it.
        let (image, expected) = rank.prepare(&[case::zero_copy(4 << 20)])?;
        if rank.world.rank() + 1 == rank.world.size() {
            thread::sleep(Duration::from_millis(50));
        }
        run(&rank.world, image.calls(rank.arena.base), on(&rank.arena.stream))?;
        raw::deregister(&rank.world, start)?;
        rank.world.wait()?;
        rank.arena.expect(&expected)?;
        rank.world.barrier()?;
    }
    Ok(())
}

/// Offsets past 2^32, where a 32-bit one would land on the other value.
pub(crate) fn past_four_gibibytes(rank: &mut Rank) -> Result<()> {
    const HEAD: usize = 1 << 32;
    const LEN: usize = HEAD + (1 << 20) + 3;
    let (world, stream) = (&rank.world, &rank.arena.stream);
    let (index, ranks) = (world.rank(), world.size());
    // SAFETY: it is filled before it is read.
    let mut buffer: CudaSlice<u8> =
        unsafe { stream.upgrade_device_ptr(result::malloc_sync(LEN)?, LEN) };
    let fill = |buffer: &mut CudaSlice<u8>, head: u8, tail: u8| -> Result<()> {
        let start = allfold::cudarc::driver::DevicePtrMut::device_ptr_mut(buffer, stream).0;
        // SAFETY: both ranges lie in the buffer.
        unsafe {
            result::memset_d8_async(start, head, HEAD, stream.cu_stream())?;
            result::memset_d8_async(start + HEAD as u64, tail, LEN - HEAD, stream.cu_stream())?;
        }
        stream.synchronize()?;
        Ok(world.barrier()?)
    };
    let expect = |buffer: &CudaSlice<u8>, head: u8, tail: u8| -> Result<()> {
        world.wait()?;
        for (range, value) in
            [(0..2 << 20, head), (HEAD - (2 << 20)..HEAD, head), (HEAD..LEN, tail)]
        {
            let found = stream.clone_dtoh(&buffer.slice(range.clone()))?;
            stream.synchronize()?;
            ensure!(found.iter().all(|&byte| byte == value), "bytes {range:?} are not all {value}");
        }
        Ok(())
    };
    fill(&mut buffer, 1, 3)?;
    world.all_reduce_in_place(&mut buffer, ReduceOp::Sum)?;
    expect(&buffer, ranks as u8, 3 * ranks as u8)?;
    fill(&mut buffer, 10 + index as u8, 30 + index as u8)?;
    match index {
        0 => world.send(&buffer, 1)?,
        1 => world
            .receive(&mut buffer, 0)
            .map_err(Into::into)
            .and_then(|()| expect(&buffer, 10, 30))?,
        _ => {}
    }
    world.wait()?;
    Ok(world.barrier()?)
}
