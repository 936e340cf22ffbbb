//! What a communicator shares with its watcher and its unfinished requests.
//!
//! The bootstrap holds the job's first failure. This turns it into the sticky error, and is the one
//! place that stops the backends because of it.

use std::{
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use allfold_bootstrap::{Bootstrap, Cause, Failure};
use allfold_cuda::Engine;
use allfold_host::Executor;
use allfold_os::lock;

use crate::{
    Error, Result,
    backend::{Backend, Backends, Stop},
    history::History,
    log,
    recipe::Timeouts,
};

pub(crate) struct State {
    rank: u32,
    size: u32,
    backends: Backends,
    bootstrap: Bootstrap,
    timeouts: Mutex<Timeouts>,
    error: OnceLock<Error>,
    is_aborted: AtomicBool,
}

impl AsRef<Executor> for State {
    fn as_ref(&self) -> &Executor {
        &self.backends.host
    }
}

impl State {
    pub(crate) fn new(bootstrap: Bootstrap, backends: Backends, timeouts: Timeouts) -> Self {
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        Self {
            rank,
            size,
            backends,
            bootstrap,
            timeouts: timeouts.into(),
            error: OnceLock::new(),
            is_aborted: false.into(),
        }
    }

    #[inline]
    pub(crate) fn rank(&self) -> u32 {
        self.rank
    }

    #[inline]
    pub(crate) fn size(&self) -> u32 {
        self.size
    }

    #[inline]
    pub(crate) fn bootstrap(&self) -> &Bootstrap {
        &self.bootstrap
    }

    #[inline]
    pub(crate) fn backends(&self) -> &Backends {
        &self.backends
    }

    #[inline]
    pub(crate) fn gpu(&self) -> Option<&Engine> {
        self.backends.gpu.get()
    }

    /// The GPU's backend, unless there is none or the job has failed.
    #[inline]
    pub(crate) fn healthy_gpu(&self) -> Result<&Engine> {
        if self.bootstrap.has_failed() {
            self.status()?;
        }
        self.gpu().ok_or_else(no_gpu)
    }

    pub(crate) fn history(&self) -> History<'_> {
        History { bootstrap: &self.bootstrap, backends: &self.backends }
    }

    pub(crate) fn timeouts(&self) -> Timeouts {
        *lock(&self.timeouts)
    }

    pub(crate) fn set_call_timeout(&self, timeout: Option<Duration>) {
        lock(&self.timeouts).set_by_program(timeout);
    }

    /// The sticky error. A kernel may have met a disagreement since the watcher last looked.
    pub(crate) fn status(&self) -> Result<()> {
        self.bootstrap.check_process()?;
        self.history().check_mismatches();
        let Some(failure) = self.bootstrap.failure() else { return Ok(()) };
        let error = self.stop(failure);
        self.quiesce(Stop::Reported);
        Err(error)
    }

    /// Makes the backends give up, and settles the sticky error.
    pub(crate) fn stop(&self, failure: Failure) -> Error {
        let error = self.error.get_or_init(|| {
            let error = self.explain(failure);
            // A GPU call has returned before it can fail, and some callers never ask.
            if error != Error::Aborted && self.gpu().is_some_and(Engine::has_launched) {
                log::print_always(tracing::Level::ERROR, &format!("rank {}: {error}", self.rank));
            }
            error
        });
        self.quiesce(Stop::Failed);
        error.clone()
    }

    /// What to tell the caller when a backend gives `error`. A call that was refused has done
    /// nothing. After any other error the peers would wait for this rank, so the job fails.
    #[cold]
    pub(crate) fn answer(&self, error: Error) -> Error {
        match error {
            Error::InvalidArgument(_) | Error::InvalidUsage(_) => error,
            _ => self.fail_here(error),
        }
    }

    /// Fails the job because of something that this rank has met, unless it has failed already.
    #[cold]
    pub(crate) fn fail_here(&self, error: Error) -> Error {
        if !self.bootstrap.has_failed() {
            let _ = self.error.set(error.clone());
            let message = format!("{} failed: {error}", self.bootstrap.describe(self.rank));
            self.bootstrap.blame(Cause::Local, self.rank, message);
        }
        self.status().err().unwrap_or(error)
    }

    /// Whether the program has aborted it, whatever failure came first.
    pub(crate) fn is_aborted(&self) -> bool {
        self.is_aborted.load(Relaxed)
    }

    pub(crate) fn abort(&self) {
        self.is_aborted.store(true, Relaxed);
        self.bootstrap.abort();
        let _ = self.status();
        self.quiesce(Stop::Closed);
    }

    pub(crate) fn leave(&self) {
        self.bootstrap.leave();
        self.quiesce(Stop::Closed);
    }

    /// Whether all queued work has ended. It does not wait.
    pub(crate) fn is_idle(&self) -> bool {
        self.bootstrap.check_process().is_err() || self.backends.all().all(Backend::is_idle)
    }

    /// Waits until `is_over` says yes or the job fails, and calls `meanwhile` ten times a second.
    pub(crate) fn poll(
        &self,
        meanwhile: &mut dyn FnMut(),
        is_over: &dyn Fn() -> Result<bool>,
    ) -> Result<()> {
        const YIELD_FOR: Duration = Duration::from_millis(1);
        const LONGEST_NAP: Duration = Duration::from_millis(10);
        const MEANWHILE_EVERY: Duration = Duration::from_millis(100);
        let (start, mut calls) = (Instant::now(), 0);
        // Looking first means that a failure which ended the work is seen.
        while !is_over()? {
            self.status()?;
            let waited = start.elapsed();
            if waited > MEANWHILE_EVERY * (calls + 1) {
                calls += 1;
                meanwhile();
            }
            // Oversleeping by a sixteenth at most keeps short waits short and long ones cheap.
            if waited < YIELD_FOR {
                thread::yield_now()
            } else {
                thread::sleep(LONGEST_NAP.min(waited / 16))
            }
        }
        self.status()
    }

    /// See [`raw::settle`](crate::raw::settle).
    pub(crate) fn settle(&self) -> Result<()> {
        let Err(error @ allfold_bootstrap::Error::Failed(_)) = self.bootstrap.settle() else {
            return Ok(());
        };
        // The links go, so that the loss is reported once.
        self.quiesce(Stop::Closed);
        Err(self.fail_here(error.into()))
    }

    fn quiesce(&self, why: Stop) {
        self.backends.all().for_each(|backend| backend.quiesce(why));
    }

    fn explain(&self, failure: Failure) -> Error {
        match failure.cause {
            Cause::Left => {
                self.history().disagreement_at_farewell(failure.culprit).unwrap_or(failure)
            }
            Cause::Local if failure.culprit == self.rank => return Error::System(failure.message),
            _ => failure,
        }
        .into()
    }
}

#[cold]
pub(crate) fn no_gpu() -> Error {
    let text = "this communicator serves host memory only: every rank must join with a GPU";
    Error::InvalidUsage(text.into())
}
