//! One job as the root sees it: its clients, which are the ranks that are joining, and what to tell
//! them.
//!
//! The first failure goes to every client, and is kept for a while for ranks that come later.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use super::{SECRET_ADVICE, cancelled, membership::Membership};
use crate::{
    Cause, Error, Failure,
    card::{Card, Identity, draw},
    connection::{Connection, End, Parcel, WIRE_VERSION, earliest},
    control::overlay,
    frame::{Frame, Setting},
};

const WARN_AFTER: Duration = Duration::from_secs(60);
const REMEMBER_FAILURE: Duration = Duration::from_secs(60);
/// How long a rank has to come with the right secret, after a caller with a wrong secret claimed to
/// be that rank.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(12);
/// How often the connections are checked for hosts that have gone silent with data on its way.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3);

pub(super) struct ClientState {
    connection: Connection,
    rank: u32,
    /// Whether the client has been entered in the job's membership, so that its loss fails the job.
    entered: bool,
    /// Whether the client lives in the root's process.
    in_root_process: bool,
}

impl ClientState {
    pub(super) fn new(connection: Connection, rank: u32) -> Self {
        Self { connection, rank, entered: false, in_root_process: false }
    }
}

impl Drop for ClientState {
    /// A client that the root never entered must not take the close for the root's death.
    fn drop(&mut self) {
        if !self.entered {
            self.connection.send(Parcel::new(&Frame::TooLate));
        }
    }
}

enum Phase {
    Gathering { warn_at: Instant },
    Started,
    Failed { failure: Parcel, until: Instant },
}

pub(super) struct Job {
    host: Identity,
    /// A rank that lives in the root's process.
    host_rank: Option<u32>,
    membership: Membership,
    clients: HashMap<u32, ClientState>,
    phase: Phase,
    /// Every rank that has come, with its process, and the largest world that one of them claimed.
    seen: HashSet<(u32, u64)>,
    ranks_seen: HashSet<u32>,
    largest: u32,
    sweep_at: Instant,
    /// The ranks that somebody with another secret has claimed to be, and when that was.
    refused: HashMap<u32, Instant>,
    /// The first caller that was refused and had another wire version, as a sentence.
    other_release: Option<String>,
}

impl Job {
    pub(super) fn new(host: Identity) -> Self {
        let now = Instant::now();
        Self {
            host,
            host_rank: None,
            membership: Membership::default(),
            clients: HashMap::new(),
            phase: Phase::Gathering { warn_at: now + WARN_AFTER },
            seen: HashSet::new(),
            ranks_seen: HashSet::new(),
            largest: 1,
            sweep_at: now + SWEEP_INTERVAL,
            refused: HashMap::new(),
            other_release: None,
        }
    }

    pub(super) fn clients(&self) -> impl Iterator<Item = u32> {
        self.clients.keys().copied()
    }

    pub(super) fn admit(&mut self, number: u32, mut client: ClientState, version: u32) {
        if version == WIRE_VERSION {
            client.connection.send(self.welcome());
            self.clients.insert(number, client);
        } else {
            self.ranks_seen.insert(client.rank);
            self.largest = self.largest.max(client.rank.saturating_add(1)).max(2);
            self.fail(version_clash(client.rank, version, WIRE_VERSION));
        }
    }

    fn welcome(&self) -> Parcel {
        Parcel::new(&Frame::Welcome { identity: self.host.clone(), rank: self.host_rank })
    }

    fn tell_all(&mut self, parcel: &Parcel) {
        let mut clients: Vec<_> = self.clients.values_mut().collect();
        // A client in this process hears last, since on a failure it may end the process, and the
        // root with it.
        clients.sort_by_key(|client| client.in_root_process);
        clients.into_iter().for_each(|client| client.connection.send(parcel.clone()));
    }

    fn fail(&mut self, failure: Failure) {
        if !matches!(self.phase, Phase::Failed { .. }) {
            let failure = Parcel::new(&Frame::Failure(failure));
            self.tell_all(&failure);
            self.phase = Phase::Failed { failure, until: Instant::now() + REMEMBER_FAILURE };
        }
    }

    /// Fails the job, if it is still gathering, for something that went wrong in the root.
    pub(super) fn fail_at_root(&mut self, error: &Error) {
        if let Phase::Gathering { .. } = self.phase {
            let Identity { host, pid, .. } = &self.host;
            let message = format!(
                "the root (host {host}, process {pid}), which needs a descriptor for each rank, \
                 {error}"
            );
            let culprit = self.host_rank.unwrap_or(0);
            self.fail(Failure { cause: Cause::Local, culprit, reporter: culprit, message });
        }
    }

    /// Ends a job that has not started, and forgets its failure.
    pub(super) fn withdraw(&mut self) {
        if !matches!(self.phase, Phase::Started) {
            self.fail(cancelled(self.host_rank.unwrap_or(0), &self.host));
        }
        if let Phase::Failed { until, .. } = &mut self.phase {
            *until = Instant::now();
        }
    }

    /// Notes that a caller knew this job's identity and claimed `rank`, but had another secret.
    pub(super) fn note_refusal(&mut self, rank: u32) {
        if rank < self.membership.size() {
            self.refused.entry(rank).or_insert_with(Instant::now);
        }
    }

    /// Warns of a caller with another wire version that could not prove the key. Releases may
    /// differ in their handshakes. The claim is unproved, so it must not fail the job.
    pub(super) fn note_other_release(&mut self, rank: u32, version: u32) {
        self.other_release.get_or_insert_with(|| {
            let clash = versions(version, WIRE_VERSION);
            let sentence = format!("a refused caller that claimed to be rank {rank} {clash}");
            tracing::warn!("{sentence}");
            sentence
        });
    }

    /// Fails the job if a rank that was refused has not come with the right secret in time.
    fn give_up_on_refused(&mut self, now: Instant) {
        self.refused.retain(|&rank, _| self.membership.card(rank).is_none());
        let overdue = self.refused.iter().filter(|(_, since)| now - **since > REFUSAL_TIMEOUT);
        if let (Phase::Gathering { .. }, Some((&rank, _))) = (&self.phase, overdue.min()) {
            let message =
                format!("rank {rank} has no secret in common with rank 0; {SECRET_ADVICE}");
            self.fail(Failure { cause: Cause::Disagreement, culprit: rank, reporter: 0, message });
        }
    }

    /// Reads from a client. Returns false if the client has gone.
    pub(super) fn hear(&mut self, number: u32) -> bool {
        let Some(client) = self.clients.get_mut(&number) else { return false };
        let rank = client.rank;
        let (frames, mut end) = client.connection.advance();
        for (frame, _) in frames {
            match frame {
                Frame::Join { size, card, agree } => self.enter(number, size, card, agree),
                Frame::Overdue { seconds } => self.time_out(rank, seconds),
                Frame::Failure(failure) => self.fail(failure),
                Frame::Joined if !matches!(self.phase, Phase::Gathering { .. }) => {
                    self.clients.remove(&number);
                }
                _ => end = Some(End::Garbled),
            }
        }
        if let Some(end) = end
            && self.clients.remove(&number).is_some_and(|client| client.entered)
        {
            let message =
                format!("while the job was forming, {} {end}", self.membership.describe(rank));
            let reporter = self.host_rank.unwrap_or(0);
            self.fail(Failure { cause: end.cause(), culprit: rank, reporter, message });
        }
        self.clients.contains_key(&number)
    }

    fn enter(&mut self, number: u32, size: u32, card: Card, agree: Vec<Setting>) {
        let Some(client) = self.clients.get_mut(&number) else { return };
        let (rank, token) = (client.rank, card.identity.token);
        let again = !self.seen.insert((rank, token));
        self.ranks_seen.insert(rank);
        self.largest = self.largest.max(size);
        match &self.phase {
            // This rank has heard of the failure, and has come for its next job. It will dial
            // again.
            Phase::Failed { .. } if again => _ = self.clients.remove(&number),
            Phase::Failed { failure, .. } => client.connection.send(failure.clone()),
            // This is one rank too many, which connected just before the job started.
            Phase::Started => _ = self.clients.remove(&number),
            Phase::Gathering { .. } => {
                (client.entered, client.in_root_process) = (true, token == self.host.token);
                if let Err(failure) = self.membership.enter(rank, size, card, agree) {
                    self.fail(failure);
                } else if token == self.host.token && self.host_rank.is_none() {
                    self.host_rank = Some(rank);
                    self.tell_all(&self.welcome());
                }
            }
        }
    }

    fn time_out(&mut self, reporter: u32, seconds: u32) {
        // If no rank is missing, `Start` is on its way to the reporter.
        if let Some((culprit, missing)) = self.membership.missing() {
            let mut message = format!("joining timed out after {seconds} s: {missing}");
            message.extend(self.other_release.iter().flat_map(|sentence| ["; ", sentence]));
            self.fail(Failure { cause: Cause::Timeout, culprit, reporter, message });
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        matches!(self.phase, Phase::Gathering { .. })
            && self.membership.size() > 0
            && self.membership.is_complete()
    }

    pub(super) fn start(&mut self) {
        let session = match draw() {
            Ok(session) => session,
            Err(error) => return self.fail_at_root(&error),
        };
        self.phase = Phase::Started;
        for client in self.clients.values_mut().filter(|client| client.entered) {
            let neighbours = overlay::neighbours(client.rank, self.membership.size()).into_iter();
            let cards =
                neighbours.filter_map(|rank| Some((rank, self.membership.card(rank)?.clone())));
            client
                .connection
                .send(Parcel::new(&Frame::Start { session, neighbours: cards.collect() }));
        }
    }

    /// Does the work whose deadline has passed, and returns the clients whose connections are due
    /// for a check.
    pub(super) fn keep_time(&mut self, now: Instant) -> Vec<u32> {
        if let Phase::Gathering { warn_at } = &mut self.phase
            && *warn_at <= now
        {
            *warn_at = now + 5 * WARN_AFTER;
            if let Some((_, missing)) = self.membership.missing() {
                tracing::warn!("still waiting for the job to form: {missing}");
            }
        }
        if now < self.sweep_at {
            return Vec::new();
        }
        self.sweep_at = now + SWEEP_INTERVAL;
        self.give_up_on_refused(now);
        let due = |client: &ClientState| client.connection.deadline().is_some_and(|at| at <= now);
        self.clients.iter().filter(|(_, client)| due(client)).map(|(&number, _)| number).collect()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let phase = match self.phase {
            Phase::Gathering { warn_at } => Some(warn_at),
            Phase::Started => None,
            Phase::Failed { until, .. } => Some(until),
        };
        earliest([phase, (!self.clients.is_empty()).then_some(self.sweep_at)])
    }

    pub(super) fn is_over(&self, now: Instant) -> bool {
        match self.phase {
            Phase::Gathering { .. } => false,
            Phase::Started => self.clients.is_empty(),
            Phase::Failed { until, .. } => {
                until <= now
                    || (self.clients.is_empty() && self.ranks_seen.len() >= self.largest as usize)
            }
        }
    }
}

/// What is said of a rank whose wire version is not the root's.
fn versions(its: u32, roots: u32) -> String {
    format!(
        "speaks wire version {its} and the root speaks version {roots}; \
         install the same release of allfold everywhere"
    )
}

pub(super) fn version_clash(rank: u32, its: u32, roots: u32) -> Failure {
    let message = format!("rank {rank} {}", versions(its, roots));
    Failure { cause: Cause::Disagreement, culprit: rank, reporter: rank, message }
}
