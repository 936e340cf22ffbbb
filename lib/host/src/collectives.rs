//! A communicator's collectives, which run one at a time in the order that they were started.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use allfold_plan::{Call, Fingerprint, Kind, Plan, Planner, Topology};
use allfold_transport::{Outcome, Waiter, Worker};

use crate::{
    Progress, QUEUE_ROOM,
    profile::profile,
    queue::{Finished, Work},
    run::{Run, Workspace},
    short_cut::ShortCut,
    timer::{Journal, Stalled, Timer},
};

/// The stream that collectives are counted in.
pub(crate) const STREAM: usize = 0;

pub(crate) struct Collectives {
    worker: Worker,
    cache_bytes: usize,
    pub(crate) planner: Planner,
    workspace: Workspace,
    /// By kind.
    short_cuts: [ShortCut; Kind::ALL.len()],
    current: Option<(Arc<Plan>, Run)>,
    timer: Timer,
    journal: Arc<Journal>,
    queue: VecDeque<(Call, Fingerprint)>,
}

// SAFETY: the pointers are to buffers that belong to their calls, not to a thread.
unsafe impl Send for Collectives {}

impl Collectives {
    pub(crate) fn new(worker: Worker, cache_bytes: usize, journal: Arc<Journal>) -> Self {
        let bootstrap = worker.bootstrap();
        let topology = Topology::new((0..bootstrap.size()).map(|rank| bootstrap.peer(rank).domain));
        let profile = profile(&topology, worker.is_crowded());
        Self {
            planner: Planner::new(bootstrap.rank(), topology, profile),
            short_cuts: Default::default(),
            worker,
            cache_bytes,
            workspace: Workspace::default(),
            current: None,
            timer: Timer::default(),
            journal,
            queue: VecDeque::new(),
        }
    }

    /// # Safety
    /// The call is valid, and its buffers stay so until it has finished or the operation queue is
    /// halted.
    pub(crate) unsafe fn push(&mut self, call: &Call, fingerprint: Fingerprint) {
        self.queue.push_back((*call, fingerprint));
    }

    /// Runs a call while nothing else is pending, for as long as its waits are brief. Returns true
    /// if it finished, and otherwise leaves it pending.
    ///
    /// # Safety
    /// As for [`push`](Self::push).
    #[inline(always)]
    pub(crate) unsafe fn run_briefly(
        &mut self,
        call: &Call,
        fingerprint: Fingerprint,
    ) -> Outcome<bool> {
        self.timer.begin(call.block_bytes(), &self.journal);
        let short_cut = &mut self.short_cuts[call.kind as usize];
        let mut steps = None;
        if short_cut.serves(fingerprint) || short_cut.adapt(call, fingerprint, &mut self.planner) {
            // SAFETY: the caller's promise.
            let taken =
                unsafe { short_cut.run(call, fingerprint, &mut self.worker, &mut self.timer) }?;
            if taken.all && self.worker.flush()? {
                self.worker.wake_peers();
                self.timer.finish(fingerprint, None, &self.journal);
                return Ok(true);
            }
            steps = Some(taken.steps);
        }
        // SAFETY: the caller's promise.
        unsafe { self.interpret_briefly(call, fingerprint, steps) }
    }

    #[inline(never)]
    unsafe fn interpret_briefly(
        &mut self,
        call: &Call,
        fingerprint: Fingerprint,
        steps_taken: Option<usize>,
    ) -> Outcome<bool> {
        let Self { worker, cache_bytes, planner, workspace, timer, journal, .. } = self;
        let plan = planner.plan(call);
        // SAFETY: the caller's promise.
        let mut run = unsafe { Run::new(call, fingerprint, plan, worker, *cache_bytes) };
        run.skip(steps_taken.unwrap_or(0), plan);
        let mut waiter = Waiter::new();
        // A short cut that stopped has already waited for as long as is brief.
        while steps_taken.is_none() && waiter.is_brief() && !worker.bootstrap().has_failed() {
            let progress = run.advance(plan, worker, workspace)?;
            timer.note(progress.moved(), progress.holdout(), worker);
            match progress {
                Progress::Done => {
                    worker.wake_peers();
                    timer.finish(fingerprint, None, journal);
                    return Ok(true);
                }
                Progress::Paused | Progress::Stuck { moved: true, .. } => waiter.reset(),
                Progress::Stuck { moved: false, .. } => {
                    waiter.watch(worker)?;
                    waiter.pause(Duration::MAX);
                }
            }
        }
        self.current = Some((Arc::clone(plan), run));
        Ok(false)
    }
}

impl Work for Collectives {
    fn worker(&mut self) -> &mut Worker {
        &mut self.worker
    }

    fn is_idle(&self) -> bool {
        self.current.is_none() && self.queue.is_empty()
    }

    fn advance(&mut self, finished: &Finished) -> Outcome<bool> {
        if self.current.is_none()
            && let Some((call, fingerprint)) = self.queue.pop_front()
        {
            if self.queue.is_empty() {
                self.queue.shrink_to(QUEUE_ROOM);
            }
            self.timer.begin(call.block_bytes(), &self.journal);
            let plan = Arc::clone(self.planner.plan(&call));
            // SAFETY: the promise made to `push`.
            let run =
                unsafe { Run::new(&call, fingerprint, &plan, &self.worker, self.cache_bytes) };
            self.current = Some((plan, run));
        }
        let Some((plan, run)) = &mut self.current else { return Ok(false) };
        let progress = run.advance(plan, &mut self.worker, &mut self.workspace)?;
        self.timer.note(progress.moved(), progress.holdout(), &mut self.worker);
        if progress == Progress::Done {
            self.timer.finish(run.fingerprint, None, &self.journal);
            self.current = None;
            finished.count(STREAM);
        }
        Ok(progress.moved())
    }

    fn waits(&mut self, waits: &mut Vec<Stalled>) {
        waits.extend(
            self.current.as_ref().and_then(|(_, run)| self.timer.wait(run.fingerprint, false)),
        );
    }
}
