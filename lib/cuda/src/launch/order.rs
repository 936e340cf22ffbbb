//! Keeping a sequence's launches in order, whatever their streams.
//!
//! Collectives are one sequence, and each peer's sends and receives are two more. So are puts, and waits
//! for signals. Recording an
//! event after every launch would slow small calls, and recording one later is not safe, as the
//! caller may have destroyed the stream. So kernels count their finished work in device memory, and
//! a launch on another stream than the last goes behind a gate that waits for the count. Replays of
//! a graph cannot be counted, so a sequence that has been captured is also chained through an
//! event.

use std::sync::atomic::Ordering::Acquire;

use super::Rig;
use super::chain::Chain;
use crate::geometry::Mode;
use crate::layout::{Gate, State};
use crate::memory::Pinned;
use crate::spares::SideStream;
use crate::stream::{Event, Target};
use crate::{Gpu, Result};

#[derive(Default)]
struct Sequence {
    /// The id of the stream of the last launch that was not captured.
    stream: Option<u64>,
    /// What the sequence's count will be when those launches have finished.
    total: u32,
    graphs: Option<Chain>,
}

pub(super) struct Order {
    sequences: Vec<Sequence>,
    /// The counts, as last copied from the device.
    counts: Pinned,
    copying: bool,
    copied: Event,
}

impl Order {
    pub(super) fn new(gpu: &Gpu, sequences: usize) -> Result<Self> {
        Ok(Self {
            sequences: (0..sequences).map(|_| Sequence::default()).collect(),
            counts: Pinned::new(gpu, 4 * sequences)?,
            copying: false,
            copied: Event::new(gpu)?,
        })
    }

    /// Makes `target` wait for the sequence's earlier launches.
    #[inline]
    pub(super) fn before(&mut self, rig: &Rig, index: u32, target: Target) -> Result<()> {
        let sequence = &mut self.sequences[index as usize];
        if target.capture.is_none() {
            if sequence.stream.is_some_and(|stream| stream != target.id) {
                gate(rig, index, sequence.total, target)?;
            }
        } else if sequence.graphs.is_none() {
            sequence.graphs = Some(start_chain(rig, index, sequence.total)?);
        }
        sequence.graphs.as_ref().map_or(Ok(()), |graphs| graphs.before(target))
    }

    /// Notes a launch that adds `work` to the sequence's count.
    #[inline]
    pub(super) fn after(&mut self, index: u32, target: Target, work: u32) -> Result<()> {
        let sequence = &mut self.sequences[index as usize];
        if target.capture.is_none() {
            sequence.stream = Some(target.id);
            sequence.total = sequence.total.wrapping_add(work);
        }
        sequence.graphs.as_mut().map_or(Ok(()), |graphs| graphs.after(target))
    }

    /// An event that follows the sequence's launches and replays so far, if there have been any.
    pub(super) fn marker(&self, rig: &Rig, index: u32) -> Result<Option<Event>> {
        let Sequence { stream, total, graphs } = &self.sequences[index as usize];
        if stream.is_none() && graphs.is_none() {
            return Ok(None);
        }
        let _inside = rig.gpu.enter()?;
        let (event, side) = (Event::new(&rig.gpu)?, SideStream::new(&rig.gpu)?);
        gate(rig, index, *total, side.target()?)?;
        graphs.iter().try_for_each(|graphs| graphs.finished.hold(side.target()?))?;
        event.record(side.target()?).map(|()| Some(event))
    }

    pub(super) fn has_graphs(&self) -> bool {
        self.sequences.iter().any(|sequence| sequence.graphs.is_some())
    }

    /// Whether all launches and replays have finished. It asks by a copy, which waits for no
    /// kernel.
    pub(super) fn is_idle(&mut self, rig: &Rig) -> Result<bool> {
        let _inside = rig.gpu.enter()?;
        if self.copying && !self.copied.is_done()? {
            return Ok(false);
        }
        let counts = self.counts.words(0, self.sequences.len());
        self.copying = self
            .sequences
            .iter()
            .zip(counts)
            .any(|(sequence, count)| sequence.total != count.load(Acquire));
        if self.copying {
            let service = rig.service.target()?;
            // SAFETY: both ranges are freed only once this has said yes.
            unsafe {
                service.copy(
                    &rig.gpu,
                    self.counts.address,
                    count_address(rig, 0),
                    size_of_val(counts),
                )
            }?;
            self.copied.record(service)?;
            return Ok(false);
        }
        self.sequences
            .iter()
            .flat_map(|sequence| &sequence.graphs)
            .try_fold(true, |idle, graphs| Ok(idle && graphs.finished.is_done()?))
    }
}

/// Starts a sequence's chain after what was launched before its first capture.
#[cold]
fn start_chain(rig: &Rig, sequence: u32, total: u32) -> Result<Chain> {
    let _inside = rig.gpu.enter()?;
    let (mut chain, side) = (Chain::new(&rig.gpu)?, SideStream::new(&rig.gpu)?);
    gate(rig, sequence, total, side.target()?)?;
    chain.after(side.target()?)?;
    Ok(chain)
}

fn count_address(rig: &Rig, sequence: u32) -> u64 {
    rig.context.state + size_of::<State>() as u64 + 4 * u64::from(sequence)
}

fn gate(rig: &Rig, sequence: u32, total: u32, target: Target) -> Result<()> {
    if rig.geometry.mode == Mode::TimeSliced {
        // A spinning gate would keep the GPU from the process that the sequence waits for.
        return target.wait_for_value(&rig.gpu, count_address(rig, sequence), total);
    }
    // SAFETY: the context's addresses outlive every launch.
    unsafe { rig.kernels.launch(&Gate { context: rig.context, sequence, total }, 1, 1, target) }
}
