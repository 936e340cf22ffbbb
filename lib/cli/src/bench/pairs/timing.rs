//! Timing one link: each side in turn sends messages, which the other acknowledges.

use std::time::Instant;

use allfold::Communicator;
use anyhow::Result;

/// The size that bandwidth is timed at.
pub(super) const BYTES: usize = 4 << 20;
const SMALL: usize = 8;
const MIN_SAMPLES: usize = 3;

/// The seconds from this rank to `peer` and back: the least for a small message, which a busy host does
/// not change, and the median for one of [`BYTES`], which lost packets do.
pub(super) fn time(
    world: &Communicator,
    peer: usize,
    goes_first: bool,
    seconds: f64,
) -> Result<[f64; 2]> {
    let (mut buffer, mut times) = (vec![0; BYTES], [0.0; 2]);
    for (time, bytes) in times.iter_mut().zip([SMALL, BYTES]) {
        for is_sender in [goes_first, !goes_first] {
            if is_sender {
                let samples = send(world, peer, &mut buffer[..bytes], seconds / 4.0)?;
                *time = samples[if bytes == SMALL { 0 } else { samples.len() / 2 }];
            } else {
                acknowledge(world, peer, &mut buffer[..bytes])?;
            }
        }
    }
    Ok(times)
}

/// Gives the times in ascending order. A message's first byte says whether another follows.
fn send(world: &Communicator, peer: usize, message: &mut [u8], seconds: f64) -> Result<Vec<f64>> {
    let (begun, mut samples) = (Instant::now(), Vec::new());
    loop {
        message[0] =
            (samples.len() + 1 < MIN_SAMPLES || begun.elapsed().as_secs_f64() < seconds).into();
        let start = Instant::now();
        world.send(message, peer)?;
        world.receive(&mut [0_u8; SMALL], peer)?;
        samples.push(start.elapsed().as_secs_f64());
        if message[0] == 0 {
            samples.sort_by(f64::total_cmp);
            return Ok(samples);
        }
    }
}

fn acknowledge(world: &Communicator, peer: usize, message: &mut [u8]) -> Result<()> {
    loop {
        world.receive(message, peer)?;
        world.send(&[0_u8; SMALL], peer)?;
        if message[0] == 0 {
            return Ok(());
        }
    }
}
