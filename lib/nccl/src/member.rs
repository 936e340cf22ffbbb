//! What a handle stands for: one rank's communicator, from while it is still joining.

use std::{
    cell::Cell,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use allfold::{
    Communicator, Error,
    raw::{self, Pending, Process},
};

use crate::{
    Result,
    config::Config,
    operators::Operators,
    progress::Progress,
    table::{Table, Ticket},
};

pub(crate) const CAPACITY: usize = 1 << 14;
/// Every member of this process, and those that it inherited through `fork`.
pub(crate) static MEMBERS: Table<Member, CAPACITY> = Table::new();

thread_local! {
    /// Whether this thread's open group makes communicators.
    pub(crate) static GROUP_IS_JOINING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) struct Member {
    /// The process that made it.
    pub(crate) process: Process,
    pub(crate) config: Config,
    pub(crate) operators: Operators,
    /// A split with no colour: the caller never learns this handle, so we must retire it.
    pub(crate) unnamed: bool,
    pending: Option<Pending>,
    /// How joining ended. A rank that takes part in a split with no colour gets `None`.
    joined: OnceLock<Result<Option<Communicator>>>,
    /// The non-blocking splits and shrinks that the caller has yet to see end.
    children: Mutex<Vec<Ticket>>,
    finalizing: AtomicBool,
    /// The caller has revoked it, or stopped it in order to shrink it.
    abandoned: AtomicBool,
}

impl Member {
    pub(crate) fn joining(pending: Pending, config: Config, unnamed: bool) -> Self {
        Self::new(Some(pending), OnceLock::new(), config, unnamed)
    }

    pub(crate) fn joined(communicator: Communicator, config: Config) -> Self {
        Self::new(None, Ok(Some(communicator)).into(), config, false)
    }

    fn new(
        pending: Option<Pending>,
        joined: OnceLock<Result<Option<Communicator>>>,
        config: Config,
        unnamed: bool,
    ) -> Self {
        let (operators, children, finalizing, abandoned) = Default::default();
        Self {
            process: Process::current(),
            config,
            operators,
            unnamed,
            pending,
            joined,
            children,
            finalizing,
            abandoned,
        }
    }

    /// The communicator, waiting for it if it is still joining.
    #[inline]
    pub(crate) fn communicator(&self) -> Result<&Communicator> {
        match self.joined.get() {
            Some(Ok(Some(communicator))) => Ok(communicator),
            _ => self.late_communicator(),
        }
    }

    #[cold]
    fn late_communicator(&self) -> Result<&Communicator> {
        // The ranks that it waits for may be ones that this thread has yet to make.
        if GROUP_IS_JOINING.get() && self.poll()? == Progress::Underway {
            return Err(Error::InvalidUsage(
                "a communicator cannot be used in the group that makes it: call ncclGroupEnd first"
                    .into(),
            ));
        }
        self.wait()?.ok_or_else(|| Error::InvalidUsage("this rank joined no communicator".into()))
    }

    /// Waits for joining to end.
    pub(crate) fn wait(&self) -> Result<Option<&Communicator>> {
        let joined = self.joined.get_or_init(|| match &self.pending {
            Some(pending) => pending.wait(&mut || false),
            None => Ok(None),
        });
        joined.as_ref().map(Option::as_ref).map_err(Error::clone)
    }

    /// Whether joining has ended, without waiting.
    pub(crate) fn poll(&self) -> Result<Progress> {
        if self.joined.get().is_none() && self.pending.as_ref().is_some_and(|p| !p.is_ready()) {
            return Ok(Progress::Underway);
        }
        self.wait().map(|_| Progress::Done)
    }

    /// Stops joining, if that is still going on, and gives the communicator if there is one.
    pub(crate) fn cancel(&self) -> Option<&Communicator> {
        if let (None, Some(pending)) = (self.joined.get(), &self.pending) {
            pending.cancel();
        }
        self.wait().ok().flatten()
    }

    /// The error that ended this member, if one has.
    pub(crate) fn failure(&self) -> Option<Error> {
        match self.joined.get()? {
            Ok(communicator) => communicator.as_ref()?.status().err(),
            Err(error) => Some(error.clone()),
        }
    }

    /// What `ncclCommGetAsyncError` reports.
    pub(crate) fn state(&self) -> Result<Progress> {
        // Children come first, since a failed parent may be shrinking.
        if self.poll()? == Progress::Underway || self.poll_children()? == Progress::Underway {
            return Ok(Progress::Underway);
        }
        if !self.abandoned.load(Ordering::Relaxed) {
            self.failure().map_or(Ok(()), Err)?;
        }
        let draining =
            self.finalizing.load(Ordering::Relaxed) && !raw::is_idle(self.communicator()?);
        Ok(if draining { Progress::Underway } else { Progress::Done })
    }

    /// Stops its work, and keeps the handle. Clients then poll it to learn how a shrink went, so its
    /// own end is no longer what [`Self::state`] reports. Calls on it still fail.
    pub(crate) fn abandon(&self) -> Result {
        self.abandoned.store(true, Ordering::Relaxed);
        self.communicator().map(Communicator::abort)
    }

    /// Waits for queued GPU work, or leaves the caller to poll for its end.
    pub(crate) fn finalize(&self) -> Result<Progress> {
        if self.config.blocking {
            return self.communicator()?.wait().map(|()| Progress::Done);
        }
        self.finalizing.store(true, Ordering::Relaxed);
        self.state()
    }

    /// Makes this member count as in progress until `child` has joined: clients poll the parent.
    pub(crate) fn adopt(&self, child: Ticket) {
        self.children().push(child);
    }

    fn poll_children(&self) -> Result<Progress> {
        let mut failure = None;
        let mut children = self.children();
        children.retain(|&child| {
            let Some(child) = MEMBERS.pin(child) else { return false };
            let progress = child.poll().map_err(|error| failure = Some(error));
            if progress != Ok(Progress::Underway) && child.unnamed {
                child.retire();
            }
            progress == Ok(Progress::Underway)
        });
        let progress = if children.is_empty() { Progress::Done } else { Progress::Underway };
        failure.map_or(Ok(progress), Err)
    }

    fn children(&self) -> MutexGuard<'_, Vec<Ticket>> {
        self.children.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        for &child in self.children().iter() {
            if let Some(child) = MEMBERS.pin(child)
                && child.unnamed
            {
                child.retire();
            }
        }
    }
}
