//! Waiting: briefly for one worker, or for operations of any number of communicators, all of which
//! advance together.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Deref,
    ptr,
    time::{Duration, Instant},
};

use allfold_bootstrap::Failure;
use allfold_transport::{Outcome, Waiter, Worker};

use crate::{Executor, Few, Ticket, timer::Timer};

const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);
/// Looking at this many tickets in every turn costs less than sorting them out.
const MOST_UNSORTED: usize = 64;

/// Repeats `attempt` until it succeeds, for as long as the wait is brief enough to hold a lock
/// over.
#[inline(never)]
pub(crate) fn soon<T>(
    worker: &mut Worker,
    timer: &mut Timer,
    mut attempt: impl FnMut(&mut Worker) -> Outcome<Option<T>>,
) -> Outcome<Option<T>> {
    let (mut waiter, mut result, mut noted_until) = (Waiter::new(), None, 0);
    while result.is_none() && waiter.is_brief() && !worker.bootstrap().has_failed() {
        let holdout = worker.holdout();
        worker.flush()?;
        waiter.watch(worker)?;
        waiter.pause(Duration::MAX);
        result = attempt(worker)?;
        let is_over = result.is_some() || worker.holdout() != holdout;
        // The waiter has looked at the clock, and where ranks outnumber cores each further look counts.
        if (is_over || !waiter.is_brief())
            && let Some(span) = waiter.span()
        {
            timer.note_wait(holdout, span.start.max(noted_until)..span.end, is_over, worker);
            noted_until = span.end;
        }
    }
    Ok(result)
}

/// Operations that have been started, each with an `H` that holds its executor.
///
/// A turn finishes at most one operation of each stream, so its cost must not grow with how many
/// there are. A stream finishes in order, and its last ticket stands for the others.
pub struct Awaited<H> {
    unfinished: Few<(H, Ticket)>,
    /// How many operations there were at first.
    calls: usize,
}

impl<H: Deref<Target: AsRef<Executor>>> Awaited<H> {
    /// The tickets of a stream come in the order that they were given out.
    #[inline]
    pub fn new(operations: Few<(H, Ticket)>) -> Self {
        let calls = operations.len();
        let unfinished =
            if calls > MOST_UNSORTED { Self::last_of_each_stream(operations) } else { operations };
        Self { unfinished, calls }
    }

    /// An executor's tickets end up side by side, so that they share its turn.
    fn last_of_each_stream(operations: Few<(H, Ticket)>) -> Few<(H, Ticket)> {
        let (mut places, mut last) = (HashMap::new(), BTreeMap::new());
        for (holder, ticket) in operations {
            let next = places.len();
            let place = *places.entry(ptr::from_ref((*holder).as_ref())).or_insert(next);
            last.insert((place, ticket.stream), (holder, ticket));
        }
        last.into_values().collect()
    }

    /// The holders of the operations that have neither finished nor failed.
    pub fn unfinished(&self) -> impl Iterator<Item = &H> {
        self.unfinished.iter().map(|(holder, _)| holder)
    }

    /// Advances the operations without waiting, by at most one turn for each, and says whether all
    /// have finished or failed. `fail` is told of each failure.
    pub fn test(&mut self, fail: &mut impl FnMut(&H, Box<Failure>)) -> bool {
        for _ in 0..self.calls {
            if !self.take_turn(None, fail) {
                break;
            }
        }
        self.unfinished.is_empty()
    }

    /// Waits until every operation has finished or failed. `fail` is told of each failure.
    ///
    /// A long wait asks `interrupt` now and then. If that says true, this returns false and
    /// the operations stay pending.
    pub fn wait(
        &mut self,
        interrupt: &mut dyn FnMut() -> bool,
        fail: &mut impl FnMut(&H, Box<Failure>),
    ) -> bool {
        let (mut waiter, mut last_asked) = (Waiter::new(), None);
        loop {
            let moved = self.take_turn(Some(&mut waiter), fail);
            if self.unfinished.is_empty() {
                return true;
            }
            if moved || !waiter.is_brief() {
                let now = Instant::now();
                if now - *last_asked.get_or_insert(now) >= INTERRUPT_INTERVAL {
                    if interrupt() {
                        return false;
                    }
                    last_asked = Some(now);
                }
            }
            if moved { waiter.reset() } else { waiter.pause(INTERRUPT_INTERVAL) }
        }
    }

    /// Advances the executors, forgets what has ended, and says whether anything moved.
    fn take_turn(
        &mut self,
        mut waiter: Option<&mut Waiter>,
        fail: &mut impl FnMut(&H, Box<Failure>),
    ) -> bool {
        let (mut moved, mut advanced) = (false, ptr::null());
        self.unfinished.retain(|(holder, ticket)| {
            let executor = (**holder).as_ref();
            let is_finished = || executor.finished.includes(*ticket);
            if !is_finished() && !ptr::eq(advanced, executor) {
                match executor.advance(waiter.as_deref_mut()) {
                    Ok(any) => (moved, advanced) = (moved | any, executor),
                    Err(_) if is_finished() => {}
                    Err(failure) => {
                        fail(holder, failure);
                        return false;
                    }
                }
            }
            !is_finished()
        });
        moved
    }
}

impl<H> Default for Awaited<H> {
    fn default() -> Self {
        Self { unfinished: Few::new(), calls: 0 }
    }
}
