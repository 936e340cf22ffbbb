//! The bootstrap client: a rank's side of the rendezvous, on the thread that joins. It reaches the
//! root, sends the rank's card, and waits to be told that all ranks have come.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    ROOT, SECRET_ADVICE, UniqueId,
    id::{NO_PORT, Place},
    job::version_clash,
    locate::Search,
    root::collapse_since,
};
use crate::{
    Cancel, Cause, Config, Error, Failure, Interface, Result,
    card::{Card, Identity},
    connection::{
        Address, Connection, Dial, Dialled, End, Outcome, Parcel, Poller, Purpose, Report, Token,
        WIRE_VERSION, earliest,
    },
    frame::{Frame, Setting, longest_frame},
};

/// How long to wait for the root's last message after this rank has given up.
const PARTING: Duration = Duration::from_millis(500);
/// How long a listener with another secret may hold an agreed address. It may be the root of a job
/// that is ending.
const STRANGER_TIMEOUT: Duration = Duration::from_secs(10);
const WARN_AFTER: Duration = Duration::from_secs(60);

pub(crate) struct Client<'a> {
    pub(crate) id: &'a UniqueId,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    pub(crate) config: &'a Config,
    pub(crate) interfaces: &'a [Interface],
    pub(crate) card: &'a Card,
    pub(crate) poller: &'a Arc<Poller>,
    pub(crate) cancel: &'a Cancel,
    pub(crate) deadline: Option<Instant>,
    /// Whether a root that is not there yet may still come.
    pub(crate) waits_for_root: bool,
}

/// What a rank learns from the root.
pub(crate) struct Admission {
    pub(crate) root: RootConnection,
    pub(crate) session: [u8; 16],
    pub(crate) neighbours: Vec<(u32, Card)>,
}

/// The connection to the root, and the process to blame if that connection ends.
pub(crate) struct RootConnection {
    pub(crate) connection: Connection,
    host: Option<(Identity, Option<u32>)>,
}

impl RootConnection {
    fn name(&self) -> String {
        match &self.host {
            Some((identity, Some(rank))) => identity.describe(*rank),
            Some((Identity { host, pid, .. }, None)) => {
                format!("the id's maker, normally rank 0 (host {host}, process {pid}),")
            }
            None => "the id's maker, normally rank 0,".into(),
        }
    }

    pub(crate) fn blame(&self, end: &End, reporter: u32) -> Failure {
        let who = self.name();
        let culprit = self.host.as_ref().and_then(|(_, rank)| *rank).unwrap_or(0);
        let message = format!("while the job was forming, {who} {end}");
        Failure { cause: end.cause(), culprit, reporter, message }
    }
}

impl Client<'_> {
    pub(crate) fn run(&self) -> Result<Admission> {
        let start = Instant::now();
        let mut search = Search::new(self);
        let mut stranger_since = None;
        let mut warn_at = start + WARN_AFTER;
        loop {
            let report = match self.dial(search.addresses(self))? {
                Ok(connection) => match self.attend(connection)? {
                    Some(admission) => return Ok(admission),
                    None => Report::default(),
                },
                Err(report) => report,
            };
            let now = Instant::now();
            let stranger = (report.0.iter())
                .any(|(_, outcome)| matches!(outcome, Outcome::Stranger | Outcome::OtherUser));
            stranger_since = stranger.then(|| stranger_since.unwrap_or(now));
            let mut tried = match report.0.is_empty() {
                true => format!("{}; it has finished with this id", self.root_name()),
                false => format!("{}; tried {report}{}", self.root_name(), search.trouble),
            };
            if stranger && self.id.is_agreed() {
                tried += &format!(
                    "; if that is this job's rank 0, {SECRET_ADVICE}, and install the same release \
                     of allfold everywhere"
                );
            } else if stranger {
                tried += "; check that all ranks have the same release of allfold";
            }
            if self.is_overdue() {
                let message =
                    format!("joining timed out after {} s: no word from {tried}", self.limit());
                let reporter = self.rank;
                return Err(Failure { cause: Cause::Timeout, culprit: 0, reporter, message }.into());
            }
            if !self.waits_for_root
                || stranger_since.is_some_and(|since| now - since > STRANGER_TIMEOUT)
            {
                let unreachable = || Error::Unreachable(format!("cannot reach {tried}"));
                return Err(collapse_since(start).unwrap_or_else(unreachable));
            }
            if now >= warn_at {
                warn_at = now + 5 * WARN_AFTER;
                tracing::warn!("rank {} is still waiting for {tried}", self.rank);
            }
            let pause = ((now - start) / 8).min(Duration::from_millis(250));
            let until = now + pause.max(Duration::from_micros(500));
            while Instant::now() < until && !search.has_news() && !self.is_overdue() {
                self.sleep(Some(until))?;
            }
            search.refresh(self)?;
        }
    }

    fn root_name(&self) -> String {
        match &self.id.place {
            Place::Running { pid, .. } => format!(
                "the id's maker, normally rank 0 (process {pid}), which must be alive and must not \
                 have served this id before"
            ),
            Place::Agreed { implicit, .. } if self.id.port == NO_PORT => format!(
                "rank 0 on this host, which must have the same launcher's variables and {}",
                if *implicit { "user, or else be given an ALLFOLD_SECRET" } else { "secret" }
            ),
            Place::Agreed { host, .. } => format!("rank 0 at host {host}, port {}", self.id.port),
        }
    }

    fn limit(&self) -> u32 {
        self.config.join_timeout.unwrap_or_default().as_secs_f64().ceil() as u32
    }

    fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    fn sleep(&self, until: Option<Instant>) -> Result<()> {
        if self.cancel.is_cancelled() {
            return Err(Error::Cancelled);
        }
        self.poller.wait(earliest([until, self.deadline]));
        Ok(())
    }

    fn dial(&self, addresses: Vec<Address>) -> Result<Result<Connection, Report>> {
        let (version, job) = (WIRE_VERSION, self.id.job());
        let purpose = Purpose { version, job, from: self.rank, to: ROOT, class: 0 };
        let mut dial = Dial::new(self.id.key(), purpose, addresses, Token::Root);
        loop {
            match dial.advance(self.poller) {
                Some(Dialled::Connected { socket, address, version: WIRE_VERSION }) => {
                    tracing::debug!("rank {} reached the root at {address}", self.rank);
                    let (local, longest) = (address.is_local(), longest_frame(0));
                    return Connection::new(socket, local, longest, self.poller, Token::Root)
                        .map(Ok);
                }
                Some(Dialled::Connected { version, .. }) => {
                    return Err(version_clash(self.rank, WIRE_VERSION, version).into());
                }
                // A rank that waits for the root dials again by itself, and looks the name up anew.
                Some(Dialled::Failed(report)) => {
                    let may_be_an_outage =
                        !self.waits_for_root && report.is_unanswered(self.interfaces);
                    match dial.again().filter(|_| may_be_an_outage && !self.is_overdue()) {
                        Some(again) => dial = again,
                        None => return Ok(Err(report)),
                    }
                }
                Some(Dialled::Exhausted(error)) => {
                    return Err(Error::system("connect to the root", error));
                }
                None if self.is_overdue() => return Ok(Err(dial.report())),
                None => self.sleep(dial.deadline())?,
            }
        }
    }

    /// Asks the root to admit this rank. Gives `None` if the root turned it away and another root
    /// may take that one's place.
    fn attend(&self, mut connection: Connection) -> Result<Option<Admission>> {
        self.cancel.note_contact();
        let agree = self.config.agree.iter().cloned().map(|(name, value)| Setting { name, value });
        let (card, agree) = (self.card.clone(), agree.collect());
        connection.send(Parcel::new(&Frame::Join { size: self.size, card, agree }));
        let mut root = RootConnection { connection, host: None };
        // Set once we have told the root that we are giving up.
        let mut parting = None;
        loop {
            let (frames, end) = root.connection.advance();
            let mut start = None;
            for (frame, _) in frames {
                match frame {
                    Frame::Welcome { identity, rank } => root.host = Some((identity, rank)),
                    Frame::Start { session, neighbours } => start = Some((session, neighbours)),
                    Frame::Failure(_) if self.cancel.is_cancelled() => {
                        return Err(Error::Cancelled);
                    }
                    Frame::Failure(failure) => return Err(failure.into()),
                    Frame::TooLate => return Ok(None),
                    _ => return Err(root.blame(&End::Garbled, self.rank).into()),
                }
            }
            match (end, start) {
                (Some(End::Exhausted(error)), _) => return Err(error),
                (Some(end), _) => return Err(root.blame(&end, self.rank).into()),
                (None, Some((session, neighbours))) if !self.cancel.is_cancelled() => {
                    return Ok(Some(Admission { root, session, neighbours }));
                }
                _ => {}
            }
            let now = Instant::now();
            match parting {
                Some(until) if until <= now && self.cancel.is_cancelled() => {
                    return Err(Error::Cancelled);
                }
                Some(until) if until <= now => {
                    let mut failure = root.blame(&End::Silent, self.rank);
                    failure.cause = Cause::Timeout;
                    failure.message = format!(
                        "joining timed out after {} s, and {} does not say who is missing",
                        self.limit(),
                        root.name()
                    );
                    return Err(failure.into());
                }
                None if self.cancel.is_cancelled() || self.is_overdue() => {
                    root.connection.send(Parcel::new(&self.last_word()));
                    parting = Some(now + PARTING);
                }
                _ => {
                    _ = self
                        .poller
                        .wait(earliest([parting.or(self.deadline), root.connection.deadline()]))
                }
            }
        }
    }

    fn last_word(&self) -> Frame {
        match self.cancel.is_cancelled() {
            true => Frame::Failure(cancelled(self.rank, &self.card.identity)),
            false => Frame::Overdue { seconds: self.limit() },
        }
    }
}

/// What the other ranks are told when one stops joining.
pub(crate) fn cancelled(rank: u32, identity: &Identity) -> Failure {
    let message = format!("{} aborted while the job was forming", identity.describe(rank));
    Failure { cause: Cause::Left, culprit: rank, reporter: rank, message }
}
