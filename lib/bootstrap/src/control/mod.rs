//! The control plane: a sparse network of connections, apart from the data path, that carries news
//! of failures and departures.
//!
//! [`Control`] is one rank's state. It sits behind a lock, never blocks, and runs no callback. Any
//! thread may drive it, and a background thread ([`Plane`]) does so whenever a socket is ready.
//!
//! The invariant is that ranks that are not lost stay connected and come to know the same news.
//! Each rank keeps a connection to the next such rank round the ring, passes news on over all its
//! connections, and starts a new connection by telling all that it knows.

mod connect;
mod data_sockets;
mod handlers;
mod news;
pub(crate) mod overlay;
mod peer_status;
mod plane;

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use handlers::Handlers;
pub(crate) use peer_status::PeerStatus;
pub(crate) use plane::Plane;

use allfold_os::Descriptor;

use crate::{
    Cause, Error, Failure, Family, Interface, Topic,
    card::Card,
    cipher::Cipher,
    connection::{Acceptor, Connection, Dial, End, Parcel, Poller, Token, earliest},
    frame::{Departure, Frame, Part},
    key::Key,
    rendezvous::RootConnection,
};

/// The number that the control plane's own connections have in place of a traffic class.
const CONTROL: u8 = u8::MAX;
/// How often a leaving rank checks whether its last messages have been acknowledged.
const DRAIN_INTERVAL: Duration = Duration::from_millis(5);

/// What a [`Control`] starts from.
pub(crate) struct Setup {
    pub(crate) rank: u32,
    pub(crate) size: u32,
    pub(crate) key: Key,
    pub(crate) family: Family,
    pub(crate) filter: crate::InterfaceFilter,
    pub(crate) interfaces: Vec<Interface>,
    pub(crate) cards: HashMap<u32, Card>,
    pub(crate) poller: Arc<Poller>,
    pub(crate) peer_status: Arc<PeerStatus>,
}

struct Neighbour {
    connection: Connection,
    /// Whether the peer has sent a frame. Until then the peer may not know that it has the
    /// connection, so a close without a goodbye is no sign of death.
    greeted: bool,
}

/// A notice on its way to its handler.
pub(crate) struct Notice {
    pub(crate) from: u32,
    pub(crate) topic: Topic,
    pub(crate) bytes: Vec<u8>,
    pub(crate) descriptor: Option<Descriptor>,
}

/// A message of a set-up collective.
pub(crate) type Step = (Vec<Part>, Option<Descriptor>);

pub(crate) struct Control {
    pub(crate) setup: Setup,
    /// Whether each rank is proved to be on this host; empty until that is known.
    pub(crate) on_this_host: Vec<bool>,
    /// `None` once the control plane has closed.
    pub(crate) acceptor: Option<Acceptor>,
    /// `None` once our neighbours watch this rank in place of the root.
    root: Option<RootConnection>,
    neighbours: HashMap<u32, Neighbour>,
    /// What is to be sent to peers that are still being dialled.
    unsent: HashMap<u32, Vec<Parcel>>,
    dials: HashMap<(u32, u8), Dial>,
    /// Every data connection that was made; `None` once it has been taken or closed.
    data_connections: HashMap<(u32, u8), Option<(Descriptor, Cipher)>>,
    data_sockets: data_sockets::DataSockets,
    /// Whether this rank has aborted, so that no worker will take a data connection any more.
    aborted: bool,
    /// The first failure, encoded, which all ranks are to hear of.
    failure: Option<Parcel>,
    /// The latest error of this process's own, and when it happened.
    pub(crate) trouble: Option<(Instant, String)>,
    departures: BTreeMap<u32, Departure>,
    /// Failures that are held back for a moment, in case a better explanation is on its way.
    suspicions: Vec<(Instant, Failure)>,
    repair_at: Option<Instant>,
    /// When the control plane closes at the latest, once this rank is leaving.
    close_by: Option<Instant>,
    steps: HashMap<u32, VecDeque<Step>>,
    /// The neighbours that have said that they too have waited past the timeout in set-up.
    overdue: HashSet<u32>,
    notices: Vec<Notice>,
    /// Whether something has happened that waiting threads on the data path must be woken for.
    eventful: bool,
}

impl Control {
    pub(crate) fn new(setup: Setup, acceptor: Acceptor, root: RootConnection) -> Self {
        Self {
            setup,
            on_this_host: Vec::new(),
            acceptor: Some(acceptor),
            root: Some(root),
            neighbours: HashMap::new(),
            unsent: HashMap::new(),
            dials: HashMap::new(),
            data_connections: HashMap::new(),
            data_sockets: Default::default(),
            aborted: false,
            failure: None,
            trouble: None,
            departures: BTreeMap::new(),
            suspicions: Vec::new(),
            repair_at: None,
            close_by: None,
            steps: HashMap::new(),
            overdue: HashSet::new(),
            notices: Vec::new(),
            eventful: false,
        }
    }

    pub(crate) fn describe(&self, rank: u32) -> String {
        let card = self.setup.cards.get(&rank);
        card.map_or_else(|| format!("rank {rank}"), |card| card.identity.describe(rank))
    }

    /// A failure whose message is the culprit's name followed by `what`.
    pub(crate) fn accuse(
        &self,
        cause: Cause,
        culprit: u32,
        what: impl std::fmt::Display,
    ) -> Failure {
        let message = format!("{} {what}", self.describe(culprit));
        Failure { cause, culprit, reporter: self.setup.rank, message }
    }

    /// Fails the job for something that went wrong here.
    pub(crate) fn fail_locally(&mut self, error: &Error) {
        self.trouble = Some((Instant::now(), error.to_string()));
        self.fail(self.accuse(Cause::Local, self.setup.rank, format_args!("failed: {error}")));
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.close_by.is_some()
    }

    fn is_closed(&self) -> bool {
        self.acceptor.is_none()
    }

    /// Whether the connection to `peer` is a Unix socket, once both ends are known to have it.
    pub(crate) fn connection_is_local(&self, peer: u32) -> Option<bool> {
        self.neighbours.get(&peer).filter(|one| one.greeted).map(|one| one.connection.is_local())
    }

    /// Whether `peer` is lost, and all that it sent has been read. A peer that said goodbye may
    /// still be dialling us to deliver its last message.
    fn is_spent(&self, peer: u32) -> bool {
        self.setup.peer_status.is_lost(peer)
            && !self.neighbours.contains_key(&peer)
            && self.farewell(peer).is_none()
    }

    /// Sends to any other rank, dialling it if need be. Frames for a lost rank are dropped.
    pub(crate) fn send(&mut self, peer: u32, parcel: Parcel) {
        if self.is_leaving() || self.setup.peer_status.is_lost(peer) {
            return;
        }
        match self.neighbours.get_mut(&peer) {
            Some(neighbour) => neighbour.connection.send(parcel),
            None => {
                self.unsent.entry(peer).or_default().push(parcel);
                self.connect_to(peer);
            }
        }
    }

    pub(crate) fn deliver(&mut self, notice: Notice) {
        if !self.is_leaving() {
            self.notices.push(notice);
        }
    }

    pub(crate) fn take_step(&mut self, peer: u32) -> Option<Step> {
        self.steps.get_mut(&peer)?.pop_front()
    }

    /// Tells the root that our neighbours watch us now, and hangs up.
    pub(crate) fn release_root(&mut self) {
        if let Some(mut root) = self.root.take() {
            root.connection.send(Parcel::new(&Frame::Joined));
        }
    }

    fn answer(&mut self, token: Token) {
        match token {
            Token::Woken => {}
            Token::Listener | Token::Pending(_) => self.accept(token),
            Token::Root => self.hear_root(),
            Token::Dial(peer, class) => self.advance_dial(peer, class),
            Token::Connection(peer) => self.hear(peer),
        }
    }

    /// Reads what the neighbours have sent, without waiting for the control thread to.
    pub(crate) fn catch_up(&mut self) {
        let peers: Vec<_> = self.neighbours.keys().copied().collect();
        peers.into_iter().for_each(|peer| self.hear(peer));
        // The control thread wakes whoever waits for these, and will not see them arrive now.
        self.eventful |= self.steps.values().any(|it| !it.is_empty()) || !self.overdue.is_empty();
    }

    fn hear_root(&mut self) {
        let Some(root) = &mut self.root else { return };
        let (frames, end) = root.connection.advance();
        let told = frames.into_iter().find_map(|(frame, _)| match frame {
            Frame::Failure(failure) => Some(failure),
            _ => None,
        });
        if let Some(failure) = told.or(end.map(|end| root.blame(&end, self.setup.rank))) {
            self.root = None;
            self.fail(failure);
        }
    }

    fn hear(&mut self, peer: u32) {
        let Some(neighbour) = self.neighbours.get_mut(&peer) else { return };
        let (frames, mut end) = neighbour.connection.advance();
        neighbour.greeted |= !frames.is_empty();
        // A rank that was cut off reports the ranks that it could not hear as lost, and must not be
        // believed.
        let is_believed = !self.setup.peer_status.is_silent(peer);
        for (frame, descriptor) in frames.into_iter().filter(|_| is_believed) {
            match frame {
                Frame::Failure(failure) => self.spread_failure(failure, Some(peer)),
                Frame::Departures(news) if news.iter().all(|one| one.rank < self.setup.size) => {
                    // A rank's own report that it is lost is the last frame on its connection.
                    if news.iter().any(|one| one.rank == peer && one.lost) {
                        self.neighbours.remove(&peer);
                    }
                    self.learn(news, Some(peer));
                }
                Frame::Notice { topic, bytes } => {
                    self.deliver(Notice { from: peer, topic, bytes, descriptor });
                }
                Frame::Step(parts) => {
                    self.steps.entry(peer).or_default().push_back((parts, descriptor))
                }
                Frame::Overdue { .. } => _ = self.overdue.insert(peer),
                _ => end = Some(End::Garbled),
            }
        }
        if let Some(End::Exhausted(error)) = &end {
            // Fail while the connection is still open, so that the peer hears why it closes.
            self.fail_locally(error);
        }
        if let Some(End::Corrupt) = end {
            // The frame's content is lost, so the job cannot go on. The peer hears of this too.
            self.fail(self.lost_connection(peer, crate::cipher::FORGED));
        }
        if let Some(end @ End::Silent) = &end
            && self.neighbours.contains_key(&peer)
            && !self.is_leaving()
        {
            // Tell the peer first: if it can still hear us, it would take a bare close for our
            // death.
            self.lose(self.accuse(end.cause(), peer, end));
        }
        match end.and_then(|end| Some((end, self.neighbours.remove(&peer)?.greeted))) {
            None | Some((End::Exhausted(_), _)) => {}
            // Hanging up is how a peer answers our goodbye.
            Some(_) if self.is_leaving() => {}
            Some((End::Closed, false)) => self.connect_to(peer),
            Some((end, _)) => self.lose(self.accuse(end.cause(), peer, &end)),
        }
    }

    /// Does the work whose deadline has passed.
    fn keep_time(&mut self) {
        let now = Instant::now();
        let due = |deadline: Option<Instant>| deadline.is_some_and(|at| at <= now);
        if let Some(acceptor) = &mut self.acceptor {
            acceptor.keep_time(now, &self.setup.poller);
        }
        let dials = self.dials.iter().filter(|(_, dial)| due(dial.deadline()));
        let connections = self.neighbours.iter().filter(|(_, one)| due(one.connection.deadline()));
        let root = self.root.iter().filter(|root| due(root.connection.deadline()));
        let tokens: Vec<_> = (dials.map(|(&(peer, class), _)| Token::Dial(peer, class)))
            .chain(connections.map(|(&peer, _)| Token::Connection(peer)))
            .chain(root.map(|_| Token::Root))
            .collect();
        tokens.into_iter().for_each(|token| self.answer(token));
        self.check_data_sockets(now);
        self.settle_suspicions(now);
        if self.repair_at.take_if(|at| *at <= now).is_some() {
            self.repair();
        }
        if self.is_leaving() {
            self.neighbours.retain(|_, neighbour| !neighbour.connection.is_drained());
            if due(self.close_by) || (self.neighbours.is_empty() && self.dials.is_empty()) {
                self.close();
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let own = [
            self.acceptor.as_ref().and_then(Acceptor::deadline),
            self.root.as_ref().and_then(|root| root.connection.deadline()),
            self.suspicions.first().map(|(at, _)| *at),
            self.repair_at,
            self.data_sockets.check_at,
            self.close_by.map(|_| Instant::now() + DRAIN_INTERVAL),
        ];
        let connections = self.neighbours.values().map(|neighbour| neighbour.connection.deadline());
        earliest(own.into_iter().chain(connections).chain(self.dials.values().map(Dial::deadline)))
    }

    fn close(&mut self) {
        (self.acceptor, self.root) = (None, None);
        self.neighbours.clear();
        self.unsent.clear();
        self.dials.clear();
        self.steps.clear();
        self.notices.clear();
        self.data_connections.clear();
    }
}
