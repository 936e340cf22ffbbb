//! Giving a communicator's memory back while it is not needed.

use allfold_cuda::{Engine, MemoryUse};
use allfold_plan::Call;

use crate::{
    Communicator, Error, Result,
    backend::{Backend, Memory},
    log,
};

impl Communicator {
    /// Waits for the queued calls, and gives back the GPU and pinned memory that calls go through. Every
    /// rank calls it, with no call of its own under way. Calls are then refused until
    /// [`resume`](Self::resume), and no graph that holds one may be launched.
    pub fn suspend(&self) -> Result<()> {
        self.state.check_usable()?;
        self.wait()?;
        self.change(Engine::suspend).map(|()| self.state.set_suspended(true))
    }

    /// Undoes [`suspend`](Self::suspend). Every rank calls it. Graphs from before can be launched again, and
    /// what was sent and not received is still there. If a GPU has too little memory free, all ranks get
    /// [`InvalidUsage`](Error::InvalidUsage) and stay suspended.
    pub fn resume(&self) -> Result<()> {
        self.status()?;
        if !self.is_suspended() {
            return Err(Error::InvalidUsage("this communicator is not suspended".into()));
        }
        self.change(Engine::resume).map(|()| self.state.set_suspended(false))
    }

    /// Whether it is suspended.
    pub fn is_suspended(&self) -> bool {
        self.state.is_suspended()
    }

    /// The GPU memory that it has allocated for itself.
    pub fn memory_use(&self) -> MemoryUse {
        self.state
            .gpu()
            .filter(|_| self.state.bootstrap().check_process().is_ok())
            .map(Engine::memory_use)
            .unwrap_or_default()
    }

    fn change(&self, change: fn(&Engine) -> allfold_cuda::Result<()>) -> Result<()> {
        let state = &self.state;
        // After it no peer's kernel writes here. It also has an absent rank named.
        // SAFETY: a barrier has no buffers.
        let met = unsafe { state.backends().host.submit(&Call::BARRIER, Memory::Host) };
        let changed = met.and_then(|()| Ok(log::scoped(|| state.gpu().map_or(Ok(()), change))?));
        changed.map_err(|error| state.answer(error))
    }
}
