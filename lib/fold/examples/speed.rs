//! Prints the speed of the kernels on one core, for each instruction set that this CPU has.
//!
//! `cargo run --release -p allfold-fold --example speed`

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use allfold_fold::{
    DataType, Form, InstructionSet, Operator, Output, Reduction, Source, copy, reference,
};

const LARGE: usize = 64 << 20;

/// The nanoseconds that `work` takes in the fastest of many short batches.
fn nanoseconds(bytes: usize, mut work: impl FnMut()) -> f64 {
    let calls = ((1 << 20) / bytes).clamp(1, 1000);
    let (start, mut best) = (Instant::now(), Duration::MAX);
    while start.elapsed() < Duration::from_millis(if bytes == LARGE { 150 } else { 10 }) {
        let batch = Instant::now();
        (0..calls).for_each(|_| work());
        best = best.min(batch.elapsed());
    }
    best.as_nanos() as f64 / calls as f64
}

fn main() {
    use DataType::*;
    // Sources, the bytes of each, and whether to stream.
    let columns = [
        (2, 1024, false),
        (2, 64 << 10, false),
        (8, 32 << 10, false),
        (16, 16 << 10, false),
        (2, LARGE, false),
        (2, LARGE, true),
        (16, LARGE / 8, true),
    ];
    let mut result = vec![1_u8; LARGE];
    let destinations = [result.as_mut_ptr()];
    print!("{:20}{:>8}", "GB/s read, summing", "2x8B ns");
    for (ranks, bytes, streaming) in columns {
        print!("{:>12}", format!("{ranks}x{}K{}", bytes >> 10, if streaming { "s" } else { "" }));
    }
    for data_type in [Float32, Bfloat16, Float16, Float8E4M3, Float64, Int8] {
        let input = reference::sample(data_type, 4096 / data_type.size(), 0).repeat(LARGE / 2048);
        let time = |set, ranks: usize, bytes: usize, streaming| {
            let source = |data: &[u8]| Source { data: data.as_ptr(), form: Form::Input, level: 0 };
            let sources: Vec<Source> = input.chunks(bytes).take(ranks).map(source).collect();
            let reduction = Reduction::new(data_type, Operator::Sum, ranks as u32, [0; 8]);
            let (reduction, count) =
                (reduction.using(set).streaming(streaming), bytes / data_type.size());
            // SAFETY: every buffer has `bytes` bytes.
            nanoseconds(bytes, || unsafe {
                black_box(&reduction).fold(&sources, Output::Final, &destinations, count);
            })
        };
        for set in InstructionSet::available() {
            print!("\n{data_type:11}{set:9}{:8.1}", time(set, 2, 8, false));
            for (ranks, bytes, streaming) in columns {
                print!("{:12.1}", (ranks * bytes) as f64 / time(set, ranks, bytes, streaming));
            }
        }
    }
    let input = vec![1_u8; LARGE];
    for streaming in [false, true] {
        // SAFETY: both buffers have `LARGE` bytes.
        let work = || unsafe { copy(input.as_ptr(), destinations[0], LARGE, streaming) };
        print!(
            "\ncopy, streaming {streaming}: {:.1} GB/s",
            LARGE as f64 / nanoseconds(LARGE, work)
        );
    }
    let make =
        || _ = black_box(Reduction::new(black_box(Float32), black_box(Operator::Sum), 2, [0; 8]));
    println!("\nReduction::new: {:.1} ns", nanoseconds(1, make));
}
