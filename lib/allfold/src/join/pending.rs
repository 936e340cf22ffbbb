//! A communicator that is being made, on a thread of its own.
//!
//! The environment and the current GPU are read before that thread starts, and a split takes its
//! place among the parent's calls then too.

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Condvar, Mutex, MutexGuard, mpsc},
    thread::JoinHandle,
    time::Duration,
};

use allfold_os::{Process, spawn_background};

use super::{attempt::Attempt, growth::Growth, recovery, set_up, split::Split, subset::Subset};
use crate::{
    Builder, Communicator, Error, Result, UniqueId, log, ranks::check_size, recipe::Recipe,
};

const POLL: Duration = Duration::from_millis(50);

/// A join, split, shrink or grow that is under way. One thread may have many, one for each of its ranks.
/// Dropping it cancels it.
#[must_use = "dropping it cancels the join"]
pub struct Pending {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    process: Process,
}

#[derive(Default)]
struct Shared {
    attempt: Attempt,
    outcome: Mutex<Option<Outcome>>,
    ready: Condvar,
}

type Outcome = Result<Option<Communicator>>;

impl Pending {
    /// Starts [`Builder::join`].
    pub fn join(builder: &Builder, id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        check_size(rank, size)?;
        let (recipe, id) = (Recipe::new(builder)?, id.clone());
        Self::spawn(move |attempt| {
            let bootstrap = attempt.join(&id, rank as u32, size as u32, &recipe)?;
            set_up::finish(bootstrap, recipe).inspect(|it| it.as_parent.grows.spend(&id)).map(Some)
        })
    }

    /// Starts [`Communicator::split`]. What `builder` does not choose is as in the parent.
    pub fn split(
        parent: &Communicator,
        color: Option<u32>,
        key: i32,
        builder: Option<&Builder>,
    ) -> Result<Self> {
        let recipe = inherit(parent, builder)?;
        let split = Split::begin(parent, color, key)?;
        Self::spawn(move |attempt| {
            split.finish(attempt, &recipe)?.map(|it| it.join(attempt, &recipe)).transpose()
        })
    }

    /// Starts [`Communicator::grow`]. What `builder` does not choose is as in the parent.
    pub fn grow(
        parent: &Communicator,
        size: usize,
        id: Option<&UniqueId>,
        builder: Option<&Builder>,
    ) -> Result<Self> {
        let recipe = inherit(parent, builder)?.opened()?;
        let growth = Arc::new(Growth::new(Arc::clone(&parent.as_parent), size, id)?);
        let joining = Arc::clone(&growth);
        Self::spawn(move |attempt| joining.join(attempt, &recipe).map(Some))
            .inspect_err(|error| growth.withdraw(error))
    }

    /// Starts [`Communicator::shrink`]. What `builder` does not choose is as in the parent.
    pub fn shrink(
        parent: &Communicator,
        excluded: &[usize],
        builder: Option<&Builder>,
    ) -> Result<Self> {
        let recipe = inherit(parent, builder)?;
        let subset = Arc::new(Subset::without(Arc::clone(&parent.as_parent), excluded)?);
        let joining = Arc::clone(&subset);
        Self::spawn(move |attempt| joining.join(attempt, &recipe).map(Some))
            .inspect_err(|error| subset.drop_out(error))
    }

    fn spawn(work: impl FnOnce(&Attempt) -> Outcome + Send + 'static) -> Result<Self> {
        let shared = Arc::new(Shared::default());
        let theirs = Arc::clone(&shared);
        let thread = spawn_background("allfold-join", move || {
            let work = AssertUnwindSafe(|| log::scoped(|| work(&theirs.attempt)));
            let panicked = |_| Err(Error::Internal("joining panicked".into()));
            let outcome = panic::catch_unwind(work).unwrap_or_else(panicked);
            *theirs.outcome() = Some(outcome);
            theirs.ready.notify_all();
        })?;
        Ok(Self { shared, thread: Some(thread), process: Process::current() })
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        !self.process.is_current() || self.shared.outcome().is_some()
    }

    /// Makes it end soon with [`Error::Aborted`], unless it has ended. A split that is still
    /// waiting for the other ranks' colours takes its parent with it.
    pub fn cancel(&self) {
        if !self.is_ready() {
            self.shared.attempt.end(Error::Aborted);
        }
    }

    /// Waits for the communicator, and hands it over once. A split with no colour gives none.
    /// `interrupt` is as for [`Request::wait`](crate::raw::Request::wait).
    pub fn wait(&self, interrupt: &mut dyn FnMut() -> bool) -> Result<Option<Communicator>> {
        if !self.process.is_current() {
            return Err(allfold_bootstrap::Error::Forked.into());
        }
        self.wait_until_ready(interrupt);
        match &mut *self.shared.outcome() {
            None => Err(Error::Interrupted),
            Some(Err(error)) => Err(error.clone()),
            Some(outcome) => {
                let taken = Error::InvalidUsage("the communicator has been handed over".into());
                mem::replace(outcome, Err(taken))
            }
        }
    }

    pub(crate) fn communicator(&self) -> Result<Communicator> {
        self.joined(&mut || false)
    }

    /// As [`wait`](Self::wait), for a join.
    pub(crate) fn joined(&self, interrupt: &mut dyn FnMut() -> bool) -> Result<Communicator> {
        self.wait(interrupt).map(|made| made.expect("only a split with no colour gives none"))
    }

    pub(crate) fn attempt(&self) -> &Attempt {
        &self.shared.attempt
    }

    pub(crate) fn has_failed(&self) -> bool {
        matches!(*self.shared.outcome(), Some(Err(_)))
    }

    pub(crate) fn wait_until_ready(&self, interrupt: &mut dyn FnMut() -> bool) {
        while !self.is_ready_within(POLL) && !interrupt() {}
    }

    fn is_ready_within(&self, time: Duration) -> bool {
        let waited =
            self.shared.ready.wait_timeout_while(self.shared.outcome(), time, |it| it.is_none());
        waited.expect("its holders do not panic").0.is_some()
    }
}

/// [`Communicator::recover`], with `interrupt` as for [`Pending::wait`]. An interrupt cancels it.
pub fn recover(
    parent: &Communicator,
    builder: Option<&Builder>,
    interrupt: &mut dyn FnMut() -> bool,
) -> Result<(Communicator, Vec<usize>)> {
    let (recipe, state) = (inherit(parent, builder)?, Arc::clone(&parent.as_parent));
    let (tell, gone) = mpsc::channel();
    let pending = Pending::spawn(move |attempt| {
        let (survivors, gone) = recovery::recover(&state, attempt, &recipe)?;
        let _ = tell.send(gone);
        Ok(Some(survivors))
    })?;
    let survivors = pending.joined(interrupt)?;
    Ok((survivors, gone.recv().expect("it was sent first")))
}

fn inherit(parent: &Communicator, builder: Option<&Builder>) -> Result<Recipe> {
    parent.state.bootstrap().check_process()?;
    let mut recipe = parent.as_parent.recipe.clone();
    recipe.gpu = parent.state.gpu().map(|engine| engine.gpu().clone());
    recipe.with(builder.unwrap_or(&Builder::default()))
}

impl Shared {
    fn outcome(&self) -> MutexGuard<'_, Option<Outcome>> {
        self.outcome.lock().expect("its holders do not panic")
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return mem::forget((Arc::clone(&self.shared), self.thread.take()));
        }
        self.cancel();
        // Nothing can cut a name lookup short. A thread that is in one cleans up by itself.
        if self.is_ready_within(10 * POLL) {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}
