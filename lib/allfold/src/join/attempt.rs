//! A join that another thread can end at any stage.

use std::sync::{
    Mutex, OnceLock,
    atomic::{AtomicBool, Ordering::SeqCst},
    mpsc,
};
use std::{thread, time::Duration};

use allfold_bootstrap::{Bootstrap, Cancel, WeakBootstrap};

use crate::{
    Error, Result, UniqueId,
    recipe::{Recipe, net_config},
};

/// How often a join that waits for others looks for a reason to give up.
pub(super) const POLL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct Attempt {
    cancel: Cancel,
    /// The bootstrap's own calls are ended by aborting it.
    bootstrap: Mutex<Option<WeakBootstrap>>,
    reason: OnceLock<Error>,
    found_no_root: AtomicBool,
}

impl Attempt {
    pub(crate) fn join(
        &self,
        id: &UniqueId,
        rank: u32,
        size: u32,
        with: &Recipe,
    ) -> Result<Bootstrap> {
        let mut config = net_config(&with.values);
        config.gpu = with.gpu.as_ref().map(|gpu| gpu.for_transports()).transpose()?;
        let joined = Bootstrap::join(&id.0, rank, size, &config, &self.cancel);
        self.found_no_root
            .store(matches!(joined, Err(allfold_bootstrap::Error::Unreachable(_))), SeqCst);
        let bootstrap = joined.map_err(|error| self.check().err().unwrap_or(error.into()))?;
        *self.bootstrap.lock().expect("it is only assigned") = Some(bootstrap.downgrade());
        self.check().map(|()| bootstrap)
    }

    /// Whether it has reached a root, which now counts on this rank.
    pub(crate) fn has_made_contact(&self) -> bool {
        self.cancel.has_made_contact()
    }

    /// Whether it failed because no root took the id.
    pub(crate) fn found_no_root(&self) -> bool {
        self.found_no_root.load(SeqCst)
    }

    pub(crate) fn end(&self, reason: Error) {
        let _ = self.reason.set(reason);
        self.cancel.cancel();
        let bootstrap = self.bootstrap.lock().expect("it is only assigned").take();
        bootstrap.and_then(|bootstrap| bootstrap.upgrade()).inspect(Bootstrap::abort);
    }

    /// Ends it only if it has no bootstrap yet, so that no other rank can have finished.
    pub(crate) fn end_unless_joined(&self, reason: Error) {
        let bootstrap = self.bootstrap.lock().expect("it is only assigned");
        if bootstrap.is_none() {
            let _ = self.reason.set(reason);
            self.cancel.cancel();
        }
    }

    /// Does `work`, and ends this attempt if the caller's ends or `check` finds that a rank will never
    /// come.
    pub(crate) fn supervise<T>(
        &self,
        caller: &Self,
        check: impl Fn() -> Result<()> + Send,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        check()?;
        let (working, running) = mpsc::channel::<()>();
        let supervise = move || {
            while running.recv_timeout(POLL) == Err(mpsc::RecvTimeoutError::Timeout) {
                match (caller.check(), check()) {
                    (Err(reason), _) => return self.end(reason),
                    (_, Err(reason)) => self.end_unless_joined(reason),
                    _ => {}
                }
            }
        };
        thread::scope(|scope| {
            let _until_this_returns = working;
            let supervisor = thread::Builder::new().spawn_scoped(scope, supervise);
            supervisor
                .map_err(|error| allfold_bootstrap::Error::system("start a thread", error))?;
            work()
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.reason.get().cloned().map_or(Ok(()), Err)
    }
}
