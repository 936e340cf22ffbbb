//! What a communicator shares with its watcher and its unfinished requests.
//!
//! The bootstrap holds the job's first failure. This turns it into the sticky error, and is the one
//! place that stops the backends because of it.

use std::{
    sync::{
        Mutex, Once, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use allfold_bootstrap::{Bootstrap, Cause, Failure};
use allfold_cuda::Engine;
use allfold_host::Executor;
use allfold_os::lock;
use allfold_plan::{Memory, PeerTally, Tally, Wait};

use crate::{
    Error, Result,
    backend::{Backend, Backends, Stop},
    history::History,
    inspect::{Nvtx, Recorder},
    log,
    one_sided::OneSided,
    recipe::{Recipe, Timeouts},
};

pub(crate) struct State {
    rank: u32,
    size: u32,
    backends: Backends,
    bootstrap: Bootstrap,
    timeouts: Mutex<Timeouts>,
    error: OnceLock<Error>,
    concluded: Once,
    is_aborted: AtomicBool,
    is_suspended: AtomicBool,
    one_sided: OnceLock<OneSided>,
    pub(crate) recorder: Recorder,
    pub(crate) nvtx: Option<&'static Nvtx>,
}

impl AsRef<Executor> for State {
    fn as_ref(&self) -> &Executor {
        &self.backends.host
    }
}

impl State {
    pub(crate) fn new(bootstrap: Bootstrap, backends: Backends, recipe: &Recipe) -> Result<Self> {
        Ok(Self {
            rank: bootstrap.rank(),
            size: bootstrap.size(),
            backends,
            timeouts: recipe.timeouts().into(),
            error: OnceLock::new(),
            concluded: Once::new(),
            is_aborted: false.into(),
            is_suspended: false.into(),
            one_sided: OnceLock::new(),
            recorder: Recorder::new(&bootstrap, recipe)?,
            nvtx: recipe.values.nvtx_tool.as_deref().and_then(Nvtx::get),
            bootstrap,
        })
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

    /// Refuses a call in a forked child, or while the communicator is suspended.
    #[inline]
    pub(crate) fn check_usable(&self) -> Result<()> {
        self.bootstrap.check_process()?;
        if self.is_suspended() { Err(suspended()) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn is_suspended(&self) -> bool {
        self.is_suspended.load(Relaxed)
    }

    pub(crate) fn set_suspended(&self, is_suspended: bool) {
        self.is_suspended.store(is_suspended, Relaxed);
    }

    pub(crate) fn one_sided(&self) -> &OneSided {
        self.one_sided.get_or_init(|| OneSided::new(&self.bootstrap))
    }

    /// What the calls are waiting for, each with when it last moved, where that is known.
    pub(crate) fn waits(&self) -> Vec<(Wait, Option<Instant>)> {
        let one_sided = self.one_sided.get().into_iter().flat_map(OneSided::waits);
        let all = self
            .backends
            .all()
            .flat_map(Backend::waits)
            .chain(one_sided.map(|(wait, since)| (wait, Some(since))));
        all.filter(|(wait, _)| wait.peer < self.size).collect()
    }

    pub(crate) fn host_tally(&self) -> Tally {
        let mut tally = self.backends.host.tally();
        let traffic = self.one_sided.get().map(|it| lock(&it.traffic).clone());
        for (peer, [sent, waited]) in traffic.into_iter().flatten() {
            let place =
                tally.peers.binary_search_by_key(&peer, |it| it.peer).unwrap_or_else(|place| {
                    tally.peers.insert(
                        place,
                        PeerTally { peer, link: self.backends.host.link(peer), sent: 0, waited: 0 },
                    );
                    place
                });
            tally.peers[place].sent += sent;
            tally.peers[place].waited += waited;
        }
        tally
    }

    /// The totals on each kind of memory.
    pub(crate) fn tallies(&self) -> Vec<(Memory, Tally)> {
        let on_gpu = self.gpu().map(|engine| (Memory::Device, engine.tally()));
        [(Memory::Host, self.host_tally())].into_iter().chain(on_gpu).collect()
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
        // The program may end at once when it has the error.
        self.concluded.call_once(|| {
            if *error != Error::Aborted {
                self.recorder.conclude(&self.backends, Some(error.to_string()))
            }
        });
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
        const LONGEST_NAP: Duration = Duration::from_millis(25);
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
        self.one_sided.get().filter(|_| why == Stop::Closed).inspect(|it| it.close());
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
fn suspended() -> Error {
    Error::InvalidUsage("this communicator is suspended: resume it first (ncclCommResume)".into())
}

#[cold]
pub(crate) fn no_gpu() -> Error {
    let text = "this communicator serves host memory only: every rank must join with a GPU";
    Error::InvalidUsage(text.into())
}
