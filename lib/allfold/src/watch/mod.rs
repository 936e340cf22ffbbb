//! The thread that watches a communicator's waits, on the host and on the GPU alike.
//!
//! Calls only publish what they wait for, so watching costs them nothing. When a wait lasts, the
//! watcher asks the peer to compare calls, later warns of who is behind, and at last times out.
//! Every verdict goes through the bootstrap, which ends the wait on all ranks. The watcher also fills
//! the recorder and answers `allfold status`, which goes on after a failure.

mod notice;
mod roll_call;
mod survey;

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use allfold_bootstrap::{Cause, Topic, TrafficClass};
use allfold_os::spawn_background;
use allfold_plan::{Memory, Wait};

use self::{
    notice::{Notice, Presence},
    roll_call::RollCall,
    survey::Surveys,
};
use crate::{Result, history, state::State};

const TICK: Duration = Duration::from_millis(100);
/// While tracing, so that the backends' journals do not fill.
const TRACING_TICK: Duration = Duration::from_millis(10);
/// For a while after a death on this machine, which kernels cannot notice by themselves.
const HURRIED_TICK: Duration = Duration::from_millis(1);
const HURRY: Duration = Duration::from_secs(2);
/// How often after such a death a kernel is asked whether it still waits. That hides its wait until it
/// answers, so a kernel that is slow to must be left alone at last, or its wait would never age.
const PROBES: u32 = 3;
/// How long a wait lasts before each comparison. The peer may reach its call at any time.
const COMPARE_EVERY: Duration = Duration::from_millis(400);
/// How long a kernel may take to see the last data of a rank that has left, once that is here.
const LAST_DATA: Duration = Duration::from_millis(500);

/// Stops and joins its thread when dropped.
pub(crate) struct Watcher {
    events: Sender<Event>,
    thread: Option<JoinHandle<()>>,
}

enum Event {
    Notice(u32, Notice),
    Survey(u32, survey::Notice),
    /// A failure, a departure or a connection.
    News,
    Stop,
}

struct Age {
    since: Instant,
    compared: Instant,
    peer_left: Option<Instant>,
}

impl Watcher {
    pub(crate) fn start(state: &Arc<State>) -> Result<Self> {
        let (events, inbox) = mpsc::channel();
        let ([notices, surveys, failures, news], size) =
            ([(); 4].map(|()| events.clone()), state.size());
        let receive = move |from, notice: Notice| {
            if notice.names_only_ranks_below(size) {
                let _ = notices.send(Event::Notice(from, notice));
            }
        };
        let watch = Watch {
            state: Arc::clone(state),
            waits: HashMap::new(),
            awake_since: Instant::now(),
            roll_call: RollCall::default(),
            warned: None,
            surveys: Surveys::new(state),
            deaths: (0, None),
            probes_left: PROBES,
        };
        let thread = spawn_background("allfold-watch", move || watch.run(&inbox))?;
        state.bootstrap().on_notice(Topic::Watch, receive);
        state
            .bootstrap()
            .on_notice(Topic::Status, move |from, it| drop(surveys.send(Event::Survey(from, it))));
        state.bootstrap().on_failure(Box::new(move |_| drop(failures.send(Event::News))));
        state.bootstrap().on_event(Box::new(move || drop(news.send(Event::News))));
        // The communicator outlives the bootstrap's thread, so this is never the last reference.
        let weak = Arc::downgrade(state);
        let farewell = move || {
            let state = weak.upgrade().inspect(|it| it.recorder.conclude(it.backends(), None));
            state.map(|it| it.history().farewell()).unwrap_or_default()
        };
        state.bootstrap().set_farewell(farewell);
        Ok(Self { events, thread: Some(thread) })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.events.send(Event::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Watch {
    state: Arc<State>,
    waits: HashMap<Wait, Age>,
    awake_since: Instant,
    roll_call: RollCall,
    /// The start of the latest wait that was warned of, and how long it had lasted then.
    warned: Option<(Instant, Duration)>,
    surveys: Surveys,
    /// How many ranks of this machine have died, and when the last was seen to.
    deaths: (usize, Option<Instant>),
    probes_left: u32,
}

impl Watch {
    fn run(mut self, inbox: &Receiver<Event>) {
        let (mut last_look, mut has_failed) = (Instant::now(), false);
        loop {
            let next_look = last_look + self.tick();
            match inbox.recv_timeout(next_look.saturating_duration_since(Instant::now())) {
                Ok(Event::Notice(from, notice)) if !has_failed => self.receive(from, notice),
                Ok(Event::Survey(from, notice)) => self.surveys.receive(&self.state, from, notice),
                Ok(Event::News) => self.count_deaths(),
                Ok(Event::Notice(..)) | Err(RecvTimeoutError::Timeout) => {}
                Ok(Event::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            }
            if let Some(failure) = (!has_failed).then(|| self.state.bootstrap().failure()).flatten()
            {
                self.state.stop(failure);
                self.waits.clear();
                has_failed = true;
            }
            let now = Instant::now();
            if now >= next_look {
                if !has_failed {
                    self.look(now, now - next_look);
                    // Calls that a failure has just ended are missing from that look, and the trace needs their waits.
                    if self.state.bootstrap().has_failed() {
                        continue;
                    }
                }
                let waits = self
                    .waits
                    .iter()
                    .map(|(&wait, age)| (wait, now.saturating_duration_since(age.since)));
                self.state.recorder.look(self.state.backends(), &self.state.host_tally(), waits);
                self.surveys.look(&self.state);
                last_look = now;
            }
        }
    }

    fn tick(&self) -> Duration {
        if self.deaths.1.is_some_and(|it| it.elapsed() < HURRY)
            && !self.state.bootstrap().has_failed()
        {
            HURRIED_TICK
        } else if self.state.recorder.is_tracing {
            TRACING_TICK
        } else {
            TICK
        }
    }

    fn count_deaths(&mut self) {
        let ranks = self.state.gpu().map_or(0, |_| self.state.size());
        let deaths = (0..ranks).filter(|&rank| has_died_here(&self.state, rank)).count();
        if deaths > self.deaths.0 {
            (self.deaths, self.probes_left) = ((deaths, Some(Instant::now())), PROBES);
        }
    }

    fn receive(&mut self, from: u32, notice: Notice) {
        match notice {
            Notice::Compare(theirs) => self.state.history().compare(from, theirs),
            Notice::CallRoll => {
                self.roll_call.heard_call();
                notice::send(&self.state, from, &Notice::Present(self.presence()));
            }
            Notice::Present(presence) => self.roll_call.mark(from, presence),
            Notice::Report(report) => self.roll_call.adopt(report),
        }
    }

    fn presence(&self) -> Presence {
        Presence { last: self.state.history().last(), wait: self.oldest().map(|it| it.0) }
    }

    fn oldest(&self) -> Option<(Wait, Instant)> {
        self.waits.iter().map(|(&wait, age)| (wait, age.since)).min_by_key(|&(_, since)| since)
    }

    /// `late` is how long after its time this look comes.
    fn look(&mut self, now: Instant, late: Duration) {
        self.state.history().check_mismatches();
        self.state.backends().all().for_each(|backend| backend.tend());
        let current = self.state.waits();
        // A process that was stopped itself has not been waiting for the others all that time.
        if late > Duration::from_secs(1) {
            self.awake_since = now;
        }
        let lasting: HashSet<_> = current.iter().map(|it| it.0).collect();
        self.waits.retain(|wait, _| lasting.contains(wait));
        for (wait, moved) in current {
            let since = moved.unwrap_or(now);
            let age =
                self.waits.entry(wait).or_insert(Age { since, compared: since, peer_left: None });
            age.since = moved.unwrap_or(age.since).max(self.awake_since);
            age.check(&self.state, wait, now, &mut self.probes_left);
        }
        if let Some((wait, since)) = self.oldest() {
            self.check_stall(wait, since, now - since);
        }
    }

    fn check_stall(&mut self, wait: Wait, since: Instant, waited: Duration) {
        let timeouts = self.state.timeouts();
        let timeout = timeouts.call.filter(|&timeout| waited >= timeout);
        // Each warning about one wait comes after twice as long as the one before.
        let again = self.warned.filter(|it| it.0 == since).map(|it| it.1 * 2);
        let warn = again.or(timeouts.stall_warning).is_some_and(|after| waited >= after);
        if timeout.is_none() && !warn {
            return;
        }
        let Some(report) = self.roll_call.report(&self.state, self.presence()) else { return };
        let (rank, call, who) = (self.state.rank(), history::words(wait.call), &report.text);
        if let Some(timeout) = timeout {
            let origin = timeouts.origin();
            let message =
                format!("rank {rank} timed out after {timeout:?} ({origin}) in {call}: {who}");
            self.state.bootstrap().blame(Cause::Timeout, report.culprit, message);
        } else {
            let seconds = waited.as_secs_f32();
            tracing::warn!("rank {rank} has waited {seconds:.1} s in {call}: {who}");
            self.warned = Some((since, waited));
        }
    }
}

/// Whether `rank` was on this machine and ended without a goodbye, so that all that it ever sends to a
/// kernel is in the mailbox.
fn has_died_here(state: &State, rank: u32) -> bool {
    let bootstrap = state.bootstrap();
    bootstrap.has_left(rank)
        && bootstrap.peer(rank).host == bootstrap.peer(state.rank()).host
        && !bootstrap.said_goodbye(rank)
}

impl Age {
    fn check(&mut self, state: &State, wait: Wait, now: Instant, probes_left: &mut u32) {
        let (Wait { call, peer, .. }, bootstrap) = (wait, state.bootstrap());
        if !bootstrap.has_left(peer) {
            if now - self.compared >= COMPARE_EVERY && call.is_collective() {
                self.compared = now;
                notice::send(state, peer, &Notice::Compare(call));
            }
            return;
        }
        // The host's executor knows when a link has run dry. A kernel or a wait for signals cannot.
        let is_draining = match (call.is_one_sided(), call.memory()) {
            (true, memory) => state.one_sided().is_draining(peer, memory),
            (false, Memory::Device) => {
                TrafficClass::DEVICE.into_iter().any(|class| bootstrap.is_draining(peer, class))
            }
            (false, Memory::Host) => return,
        };
        self.peer_left.take_if(|_| is_draining);
        let left = *self.peer_left.get_or_insert(now);
        let mut is_in_vain = || {
            let may_probe =
                *probes_left > 0 && !bootstrap.has_failed() && has_died_here(state, peer);
            *probes_left -= u32::from(may_probe);
            may_probe && state.gpu().is_some_and(|it| it.persists(wait))
        };
        if now - left.max(self.since) >= LAST_DATA || is_in_vain() {
            state.history().blame_departure(peer, state.rank(), call);
        }
    }
}
