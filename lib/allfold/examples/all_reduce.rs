//! Averages a vector over the ranks of a job: `allfold run -n 4 -- target/debug/examples/all_reduce`.

use allfold::{Communicator, ReduceOp};

fn main() -> allfold::Result<()> {
    let world = Communicator::from_env()?;
    let mut gradient = vec![world.rank() as f32; 1 << 20];
    world.all_reduce_in_place(&mut gradient, ReduceOp::Avg)?;
    println!("rank {} of {}: the average is {}", world.rank(), world.size(), gradient[0]);
    Ok(())
}
