//! The backend for host memory.

use std::time::Instant;

use allfold_host::{Executor, Ticket};
use allfold_plan::{Call, Fingerprint, Record, Wait};

use super::interface::{Backend, Memory, Stop};
use crate::Result;

impl Backend for Executor {
    #[inline]
    unsafe fn submit(&self, call: &Call, _: Memory) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.run(call) }?)
    }

    #[inline]
    unsafe fn submit_group<'a, T>(
        calls: impl Iterator<Item = (T, &'a Self, &'a Call, Memory)>,
        mut started: impl FnMut(T, Result<Ticket>),
    ) -> Result<()> {
        // Other communicators' calls go on if one has failed.
        for (owner, executor, call, _) in calls {
            // SAFETY: the caller's promise.
            started(owner, unsafe { executor.start(call) }.map_err(Into::into));
        }
        Ok(())
    }

    fn waits(&self) -> Vec<(Wait, Option<Instant>)> {
        Self::waits(self).into_iter().map(|(wait, since)| (wait, Some(since))).collect()
    }

    fn recorded(&self, number: u32) -> Option<Fingerprint> {
        Self::recorded(self, number)
    }

    fn take_records(&self, records: &mut Vec<Record>) -> u64 {
        Self::take_records(self, records)
    }

    fn last(&self) -> Option<Fingerprint> {
        Self::last(self)
    }

    /// A thread in a call sees a failure by itself.
    fn quiesce(&self, why: Stop) {
        if why == Stop::Closed {
            self.close();
        }
    }
}
