//! One rank's handle on a communicator, and its leaving. It is made in `join`, and its calls are in
//! `collectives`.

use std::{
    fmt,
    mem::{self, ManuallyDrop},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use crate::{
    Counters, Result, inspect, lineage::Parent, log, recipe::Recipe, state::State, watch::Watcher,
};

/// One rank of a group that makes collective calls together.
///
/// Threads may share it: one that is blocked in a receive does not hold up another's send,
/// collective or [`abort`](Self::abort). Dropping it waits for its GPU calls, and for its data to
/// reach the other hosts. It then leaves, which is no error for ranks that no longer need this one.
pub struct Communicator {
    pub(crate) state: Arc<State>,
    pub(crate) as_parent: Arc<Parent>,
    watcher: ManuallyDrop<Watcher>,
}

impl Communicator {
    pub(crate) fn start(state: State, recipe: Recipe) -> Result<Self> {
        let state = Arc::new(state);
        let as_parent = Arc::new(Parent::new(Arc::clone(&state), recipe));
        Ok(Self { watcher: ManuallyDrop::new(Watcher::start(&state)?), state, as_parent })
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.state.rank() as usize
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.state.size() as usize
    }

    /// The ordinal of the GPU whose buffers it serves, if any.
    #[inline]
    pub fn gpu(&self) -> Option<usize> {
        self.state.gpu().map(|engine| engine.gpu().ordinal())
    }

    /// The error that ended this communicator, if one has. It does not wait.
    pub fn status(&self) -> Result<()> {
        self.state.status()
    }

    /// This rank's totals since it joined, as `allfold status` shows them.
    pub fn counters(&self) -> Result<Counters> {
        self.state.bootstrap().check_process()?;
        Ok(inspect::counters(&self.state.tallies()))
    }

    /// Waits for the GPU calls that are queued, and reports how they ended. After a failure, what
    /// they had not finished is filled with `0xFF` bytes (NaN).
    pub fn wait(&self) -> Result<()> {
        self.state.poll(&mut || (), &|| Ok(self.state.is_idle()))
    }

    /// Leaves, as dropping does, but returns the error if data that this rank sent cannot arrive.
    pub fn close(self) -> Result<()> {
        // A failure of GPU work has been printed, and concerns no data that is still under way.
        let _ = self.wait();
        self.state.settle()
    }

    /// Ends every call at once, from any thread and without any other rank's help. They, and later
    /// calls, return [`Error::Aborted`](crate::Error::Aborted). To the others this rank has left.
    pub fn abort(&self) {
        if self.state.bootstrap().check_process().is_ok() {
            self.state.abort();
        }
    }

    /// [Aborts](Self::abort), and gives its kernels half a second to end. The communicator can then
    /// still be split, shrunk, grown or recovered.
    pub fn revoke(&self) {
        self.abort();
        let start = Instant::now();
        // They may be queued behind other work that is stuck. Whenever they run, they end at once.
        while !self.state.is_idle() && start.elapsed() < Duration::from_millis(500) {
            thread::sleep(Duration::from_micros(100));
        }
    }

    /// Lets [`shrink`](Self::shrink) and [`recover`](Self::recover) go on where they would give
    /// [`NoQuorum`](crate::Error::NoQuorum). The caller then makes sure that no other ranks do.
    pub fn overrule_quorum(&self) {
        self.as_parent.quorum.overrule();
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Communicator");
        fields.field("rank", &self.rank()).field("size", &self.size()).field("gpu", &self.gpu());
        fields.finish()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // A forked child has none of the threads and mappings, and the rest is its parent's.
        if self.state.bootstrap().check_process().is_err() {
            return mem::forget(Arc::clone(&self.as_parent));
        }
        if thread::panicking() {
            self.abort();
        }
        // A failure has been printed if it touched GPU work, and there is nobody to return it to.
        let _ = self.wait();
        if let Err(error) = self.state.settle() {
            log::print_always(
                tracing::Level::ERROR,
                &format!("rank {}: {error}", self.state.rank()),
            );
        }
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.watcher) };
        self.state.leave();
    }
}
