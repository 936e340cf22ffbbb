//! Host calls that are started now and waited for later.

use std::{mem, sync::Arc};

use allfold_bootstrap::Failure;
use allfold_host::{Awaited, Few, Ticket};

use crate::{Error, Result, state::State};

/// Host calls that have been started. They advance while a thread tests or waits for them.
///
/// Dropping it before they end aborts their communicators, so that their buffers are free again.
#[must_use = "the calls advance only while they are tested or waited for"]
pub struct Request {
    awaited: Awaited<Arc<State>>,
    error: Option<Error>,
}

/// Hands each failure over, and keeps the first in `error`.
fn keep_first(error: &mut Option<Error>) -> impl FnMut(&Arc<State>, Box<Failure>) {
    |state, failure| _ = error.get_or_insert(state.answer(failure.into()))
}

impl Request {
    #[inline]
    pub(super) fn new(tickets: Few<(Arc<State>, Ticket)>, error: Option<Error>) -> Self {
        Self { awaited: Awaited::new(tickets), error }
    }

    /// Advances the calls as far as they go without waiting, and says whether all have ended.
    pub fn test(&mut self) -> Result<bool> {
        self.check_process()?;
        let ended = self.awaited.test(&mut keep_first(&mut self.error));
        if ended { self.outcome().map(|()| true) } else { Ok(false) }
    }

    /// Waits until all the calls have ended. `interrupt` is asked about ten times a second; if it
    /// says yes, the result is [`Error::Interrupted`] and the wait can be taken up again.
    pub fn wait(&mut self, interrupt: &mut dyn FnMut() -> bool) -> Result<()> {
        self.check_process()?;
        let _range =
            self.awaited.unfinished().next().and_then(|it| it.nvtx).map(|it| it.range("wait"));
        let ended = self.awaited.wait(interrupt, &mut keep_first(&mut self.error));
        if ended { self.outcome() } else { Err(Error::Interrupted) }
    }

    fn outcome(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    fn check_process(&self) -> Result<()> {
        Ok(self.awaited.unfinished().try_for_each(|state| state.bootstrap().check_process())?)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            return mem::forget(mem::take(&mut self.awaited));
        }
        self.awaited.test(&mut |_, _| ());
        self.awaited.unfinished().for_each(|state| state.abort());
    }
}
