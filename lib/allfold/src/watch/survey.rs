//! Answering `allfold status`: one rank asks all others for their reports.
//!
//! The question floods the control plane's own connections, and each reply goes back the way that the
//! question first came. So no new connection is made, and a stopped rank is on nobody's way. Each process
//! also reports on its other communicators that the asking one is not in, such as those within another host.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use allfold_bootstrap::{Topic, wire};
use allfold_inspect::report::{Place, Report, Survey};
use serde::{Deserialize, Serialize};

use crate::{inspect::Posted, state::State};

/// After this long without a reply, some of the missing ranks are asked directly: stopped ones may
/// surround them. After the longer time they are taken to be stopped too.
const ASK_AGAIN: Duration = Duration::from_millis(300);
const GIVE_UP: Duration = Duration::from_millis(800);
const MOST_ASKED_DIRECTLY: usize = 32;
const MOST_QUESTIONS: usize = 16;
/// How many ranks' places come with the report of another communicator, so that stopped ones are known.
const PLACES: u32 = 8;

/// The first number tells a question from others.
#[derive(Serialize, Deserialize)]
pub(super) enum Notice {
    /// With the process that asks.
    Question(u64, u64),
    /// These come before the reply.
    Sibling(u64, Box<Sibling>),
    Reply(u64, Box<Report>),
}

/// A rank of another communicator.
#[derive(Serialize, Deserialize)]
pub(super) struct Sibling {
    communicator: u64,
    last_rank: u16,
    /// Its own and those of the next ranks.
    places: Vec<(u32, Place)>,
    report: Report,
}

struct Asked {
    serial: u64,
    ticket: u64,
    reports: BTreeMap<u32, Report>,
    others: BTreeMap<u64, Survey>,
    last_reply: Instant,
    has_asked_again: bool,
}

pub(super) struct Surveys {
    posted: Posted,
    /// The latest questions, each with the rank that it came from.
    heard: VecDeque<(u64, u32)>,
    asked: Vec<Asked>,
}

/// A notice that cannot be sent is for a rank that is gone.
fn send(state: &State, peer: u32, notice: &Notice) {
    let _ = state.bootstrap().notify(peer, Topic::Status, notice);
}

fn report(state: &State) -> Box<Report> {
    Box::new(Report {
        rank: state.rank(),
        gpu: state.gpu().map(|engine| engine.gpu().ordinal() as u32),
        error: state.bootstrap().failure().map(|it| wire::shortened(&it.message, 1024).into()),
        is_suspended: state.is_suspended(),
        ..state.recorder.report(state.backends(), &state.tallies())
    })
}

fn place(state: &State, rank: u32) -> Place {
    let peer = state.bootstrap().peer(rank);
    Place {
        host: peer.host_name.clone(),
        pid: peer.pid,
        process: peer.process,
        is_gone: state.bootstrap().is_lost(rank),
    }
}

fn question(state: &State, ticket: u64) -> Notice {
    Notice::Question(ticket, state.bootstrap().peer(state.rank()).process)
}

fn sibling(state: &State, asker: u64) -> Option<Box<Sibling>> {
    let (bootstrap, size) = (state.bootstrap(), state.size());
    let ranks = (0..size.min(PLACES)).map(|step| (state.rank() + step) % size);
    (0..size).all(|rank| bootstrap.peer(rank).process != asker).then(|| {
        Box::new(Sibling {
            communicator: bootstrap.id(),
            last_rank: (size - 1) as u16,
            places: ranks.map(|rank| (rank, place(state, rank))).collect(),
            report: *report(state),
        })
    })
}

impl Asked {
    fn take(&mut self, notice: Notice) {
        self.last_reply = Instant::now();
        match notice {
            Notice::Reply(_, report) => _ = self.reports.insert(report.rank, *report),
            Notice::Sibling(_, it) => {
                let blank = || Survey::blank(it.communicator, u32::from(it.last_rank) + 1);
                let survey = self.others.entry(it.communicator).or_insert_with(blank);
                for (rank, place) in it.places {
                    survey
                        .places
                        .get_mut(rank as usize)
                        .into_iter()
                        .for_each(|it| *it = place.clone());
                }
                survey.reports.push(it.report);
            }
            Notice::Question(..) => {}
        }
    }

    fn conclude(self, state: &State) -> (Survey, Vec<Survey>) {
        let places: Vec<_> = (0..state.size()).map(|rank| place(state, rank)).collect();
        let silent = (0..).zip(&places).filter(|(rank, _)| !self.reports.contains_key(rank));
        let silent: HashSet<_> = silent.map(|(_, place)| place.process).collect();
        let mut others: Vec<_> = self.others.into_values().collect();
        // A rank of those that has not reported is stopped only if it was asked.
        for Survey { places, reports, .. } in &mut others {
            let reported: HashSet<_> = reports.iter().map(|it| it.rank).collect();
            for (_, place) in (0..).zip(places).filter(|(rank, _)| !reported.contains(rank)) {
                if !place.is_gone && !silent.contains(&place.process) {
                    *place = Place::default();
                }
            }
        }
        let reports = self.reports.into_values().collect();
        (Survey { communicator: state.bootstrap().id(), places, reports }, others)
    }
}

impl Surveys {
    pub(super) fn new(state: &Arc<State>) -> Self {
        Self { posted: Posted::new(state), heard: VecDeque::new(), asked: Vec::new() }
    }

    pub(super) fn receive(&mut self, state: &State, from: u32, notice: Notice) {
        let (Notice::Question(ticket, _) | Notice::Sibling(ticket, _) | Notice::Reply(ticket, _)) =
            notice;
        let origin = self.heard.iter().find(|it| it.0 == ticket).map(|it| it.1);
        match (notice, origin) {
            (question @ Notice::Question(_, asker), None) => {
                self.heard.truncate(MOST_QUESTIONS - 1);
                self.heard.push_front((ticket, from));
                let onward =
                    state.bootstrap().neighbours().into_iter().filter(|&rank| rank != from);
                onward.for_each(|rank| send(state, rank, &question));
                for sibling in self.posted.siblings(|other| sibling(other, asker)) {
                    self.receive(state, from, Notice::Sibling(ticket, sibling));
                }
                self.receive(state, from, Notice::Reply(ticket, report(state)));
            }
            (Notice::Question(..), _) | (_, None) => {}
            (reply, Some(origin)) if origin == state.rank() => {
                if let Some(asked) = self.asked.iter_mut().find(|it| it.ticket == ticket) {
                    asked.take(reply);
                }
                self.advance(state);
            }
            (reply, Some(origin)) => send(state, origin, &reply),
        }
    }

    /// Takes up the board's question, if there is one for this rank.
    pub(super) fn look(&mut self, state: &State) {
        if let Some(serial) = self.posted.take_question() {
            let (ticket, last_reply) = (serial ^ u64::from(state.rank()) << 48, Instant::now());
            self.asked.push(Asked {
                serial,
                ticket,
                reports: BTreeMap::new(),
                others: BTreeMap::new(),
                last_reply,
                has_asked_again: false,
            });
            self.receive(state, state.rank(), question(state, ticket));
        }
        self.advance(state);
    }

    fn advance(&mut self, state: &State) {
        let bootstrap = state.bootstrap();
        let is_over = |asked: &mut Asked| {
            let mut missing = (0..state.size())
                .filter(|&it| !asked.reports.contains_key(&it) && !bootstrap.is_lost(it))
                .peekable();
            let (is_whole, silence) = (missing.peek().is_none(), asked.last_reply.elapsed());
            if silence >= ASK_AGAIN && !std::mem::replace(&mut asked.has_asked_again, true) {
                missing
                    .take(MOST_ASKED_DIRECTLY)
                    .for_each(|rank| send(state, rank, &question(state, asked.ticket)));
            }
            is_whole || silence >= GIVE_UP
        };
        for asked in self.asked.extract_if(.., is_over) {
            let serial = asked.serial;
            let (survey, others) = asked.conclude(state);
            self.posted.answer(serial, survey, others);
        }
    }
}
