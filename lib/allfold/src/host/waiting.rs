//! Waiting: briefly for one port, or for operations of any number of communicators, all of which
//! advance together.

use std::{
    ptr,
    time::{Duration, Instant},
};

use allfold_net::{Failure, Outcome, Port, Waiter};

use super::{Executor, Ticket};

const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// Repeats `attempt` until it succeeds, for as long as the wait is brief enough to hold a lock over.
#[inline(never)]
pub(super) fn soon<T>(
    port: &mut Port,
    mut attempt: impl FnMut(&mut Port) -> Outcome<Option<T>>,
) -> Outcome<Option<T>> {
    let mut waiter = Waiter::new();
    while waiter.is_brief() && !port.mesh().has_failed() {
        port.flush()?;
        waiter.watch(port)?;
        waiter.pause(Duration::MAX);
        if let Some(result) = attempt(port)? {
            return Ok(Some(result));
        }
    }
    Ok(None)
}

/// Waits until every operation has finished or failed, and reports the first that failed.
///
/// A long wait asks `interrupt` now and then. If that says true, this returns false and
/// the operations stay pending.
pub(crate) fn wait<'a>(
    operations: impl IntoIterator<Item = (&'a Executor, Ticket)> + Clone,
    interrupt: &mut dyn FnMut() -> bool,
) -> Result<bool, (usize, Box<Failure>)> {
    let (mut waiter, mut last_asked) = (Waiter::new(), None);
    // Operations before this one have finished.
    let mut first = 0;
    loop {
        let (mut moved, mut pending, mut failed) = (false, false, None);
        let mut advanced = ptr::null();
        for (index, (executor, ticket)) in operations.clone().into_iter().enumerate().skip(first) {
            let is_finished = || executor.finished.includes(ticket);
            if !is_finished() && !ptr::eq(advanced, executor) {
                match executor.advance(Some(&mut waiter)) {
                    Ok(any) => (moved, advanced) = (moved | any, executor),
                    Err(_) if is_finished() => {}
                    Err(failure) => {
                        failed.get_or_insert((index, failure));
                        continue;
                    }
                }
            }
            if !is_finished() {
                pending = true;
            } else if index == first {
                first += 1;
            }
        }
        if !pending {
            return failed.map_or(Ok(true), Err);
        }
        if moved || !waiter.is_brief() {
            let now = Instant::now();
            if now - *last_asked.get_or_insert(now) >= INTERRUPT_INTERVAL {
                if interrupt() {
                    return Ok(false);
                }
                last_asked = Some(now);
            }
        }
        if moved { waiter.reset() } else { waiter.pause(INTERRUPT_INTERVAL) }
    }
}
