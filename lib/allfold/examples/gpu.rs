//! Sums GPU buffers, with one thread driving two ranks: `cargo run -p allfold --example gpu`.
//!
//! Both ranks use GPU 0, unless the command line gives other ordinals.

use std::error::Error;

use allfold::{Communicator, Group, ReduceOp, cudarc::driver::CudaContext};

fn main() -> Result<(), Box<dyn Error>> {
    let given = std::env::args().skip(1).map(|text| text.parse()).collect::<Result<Vec<_>, _>>()?;
    let gpus = if given.is_empty() { vec![0, 0] } else { given };
    let ranks = Communicator::builder().local_gpus(&gpus)?;

    let mut buffers = Vec::new();
    for (rank, &gpu) in gpus.iter().enumerate() {
        let stream = CudaContext::new(gpu)?.new_stream()?;
        buffers.push(stream.clone_htod(&vec![rank as f32 + 1.0; 1 << 20])?);
    }

    let mut group = Group::new();
    for (rank, buffer) in ranks.iter().zip(&mut buffers) {
        group.all_reduce_in_place(rank, buffer, ReduceOp::Sum)?;
    }
    group.run()?;

    for (rank, buffer) in ranks.iter().zip(&buffers) {
        rank.wait()?;
        println!("rank {}: the sum is {}", rank.rank(), buffer.stream().clone_dtoh(buffer)?[0]);
    }
    Ok(())
}
