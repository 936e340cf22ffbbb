//! Receives signals in the supervisor's own loop: they stay blocked, and there are no handlers.

use std::{io, ptr, time::Duration};

use nix::sys::{
    signal::{SigHandler, SigSet, SigmaskHow, Signal, Signal::*, signal},
    time::TimeSpec,
};

/// A child's end, and the signals that people and schedulers send to a job.
const WATCHED: [Signal; 9] =
    [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];

pub(super) struct Signals {
    /// The mask that we were started with, and that ranks get.
    pub(super) before: SigSet,
}

impl Signals {
    pub(super) fn block() -> io::Result<Self> {
        // SAFETY: no handler is installed. If SIGCHLD came ignored, exit codes would be lost.
        unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
        Ok(Self { before: SigSet::from_iter(WATCHED).thread_swap_mask(SigmaskHow::SIG_BLOCK)? })
    }

    pub(super) fn next(&self, patience: Duration) -> Option<Signal> {
        let (set, patience) = (SigSet::from_iter(WATCHED), TimeSpec::from(patience));
        // SAFETY: it only reads the two values.
        let number =
            unsafe { libc::sigtimedwait(set.as_ref(), ptr::null_mut(), patience.as_ref()) };
        Signal::try_from(number).ok()
    }
}
