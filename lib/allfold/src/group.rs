//! Calls that advance together.
//!
//! Nothing starts before `run`, which returns only when it has finished with every host buffer. So
//! a group that is dropped or leaked has touched nothing, and soundness needs no destructor.

use std::{fmt, time::Duration};

use allfold_plan::Call;
use cudarc::driver::CudaStream;

use crate::{Communicator, Result, backend::Memory, calls, operation::Operation};

/// Calls, on one communicator or several, that advance together so that none waits for another.
///
/// Use one to exchange messages without a deadlock, to drive several ranks from one thread, or to
/// make several GPU calls with one launch.
///
/// ```
/// use allfold::{Communicator, Group};
///
/// let ranks = Communicator::local(2)?;
/// let (mut at_0, mut at_1) = ([0.0f32], [0.0f32]);
/// let mut group = Group::new();
/// group.send(&ranks[0], &[0.5f32], 1)?;
/// group.receive(&ranks[0], &mut at_0, 1)?;
/// group.send(&ranks[1], &[1.5f32], 0)?;
/// group.receive(&ranks[1], &mut at_1, 0)?;
/// group.run()?;
/// assert_eq!((at_0, at_1), ([1.5], [0.5]));
/// # Ok::<(), allfold::Error>(())
/// ```
#[derive(Default)]
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    stream: Option<&'a CudaStream>,
    operations: Vec<(&'a Communicator, Operation<'a>)>,
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty group whose GPU calls run on `stream` and not on their buffers' own streams, for
    /// communication that overlaps with computation.
    pub fn on_stream(stream: &'a CudaStream) -> Self {
        Self { stream: Some(stream), operations: Vec::new() }
    }

    /// Queues the GPU calls, then runs the host calls to their end.
    pub fn run(self) -> Result<()> {
        // SAFETY: each operation borrows buffers of the right lengths. The host calls are over on
        // return, and the borrows order a GPU buffer's later uses after its call.
        unsafe { calls::run_group(&self.calls()) }
    }

    /// How long the cost model expects the group to take, once every rank has started it.
    pub fn estimate(&self) -> Result<Duration> {
        // SAFETY: each operation keeps its lists.
        unsafe { calls::estimate(&self.calls()) }
    }

    fn calls(&self) -> Vec<(&'a Communicator, Call, Memory)> {
        self.operations.iter().map(|(on, it)| (*on, it.call, it.memory)).collect()
    }

    pub(crate) fn stream(&self) -> Option<&'a CudaStream> {
        self.stream
    }

    pub(crate) fn add(&mut self, on: &'a Communicator, operation: Operation<'a>) -> Result<()> {
        self.operations.push((on, operation));
        Ok(())
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.operations.iter().map(|(_, it)| it.call.kind)).finish()
    }
}
