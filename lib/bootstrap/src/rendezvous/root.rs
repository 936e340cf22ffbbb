//! The root: a thread at which ranks meet, for the ids that its process made.
//!
//! An id's secret is derived from its number, so an id costs nothing until a rank presents it. The
//! listeners close when no id is left to serve, before the last job is told to start. The thread
//! ends when its last client has gone.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::SocketAddr,
    ops::RangeInclusive,
    sync::{Arc, Condvar, Mutex, Weak},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use allfold_os::{Descriptor, PerProcess, lock, spawn_background};

use super::{
    UniqueId,
    id::{NO_PORT, Place, server_name},
    job::{ClientState, Job},
    locate::loopback_named,
};
use crate::{
    Config, Error, Family, Interface, Result,
    card::{Identity, draw},
    connection::{
        Acceptor, Arrival, Connection, Poller, Purpose, Token, WIRE_VERSION, earliest,
        listen_for_peers, listen_local, listen_tcp,
    },
    frame::longest_frame,
    interface::places_to_listen,
    interfaces,
    key::Key,
};

/// The root's stand-in for a rank number, in handshakes.
pub(crate) const ROOT: u32 = u32::MAX;
/// When more ids than this are open, the oldest is withdrawn.
const MAX_OPEN_IDS: usize = 1 << 16;
/// How long rank 0 keeps its root after a failed join, for ranks that are between two dials.
const LAST_CALL: Duration = Duration::from_millis(300);

/// How long the root may be unable to accept any connection before it closes its listeners.
const STARVATION: Duration = Duration::from_secs(1);

/// When a root of this process last closed for want of descriptors or memory, and the error number.
static COLLAPSE: PerProcess<Mutex<Option<(Instant, i32)>>> = PerProcess::new();

/// Why a root of this process has closed since `start`. That root had no means to tell its clients.
pub(super) fn collapse_since(start: Instant) -> Option<Error> {
    let (_, code) = lock(COLLAPSE.get()).filter(|&(when, _)| when >= start)?;
    Some(Error::system("accept the ranks' connections", io::Error::from_raw_os_error(code)))
}

/// The configuration that two ids must share to be served by the same root.
type Site = (Vec<Interface>, Vec<SocketAddr>, Option<RangeInclusive<u16>>, Option<String>);

struct Server {
    poller: Poller,
    state: Mutex<State>,
    finished: Condvar,
}

enum Secrets {
    /// Each id's secret comes from this key and its number.
    Issued(Key),
    Agreed(UniqueId),
}

struct State {
    identity: Identity,
    secrets: Secrets,
    acceptor: Option<Acceptor>,
    /// Closed when descriptors run out, so that one rank can be accepted and told of that.
    spare: Option<Descriptor>,
    /// Since when every attempt to accept has failed.
    starved_since: Option<Instant>,
    /// The ids that ranks may present.
    open: BTreeSet<u64>,
    issued: u32,
    jobs: HashMap<u64, Job>,
    /// The job of each client.
    clients: HashMap<u32, u64>,
    admitted: u32,
}

struct Running {
    site: Site,
    server: Weak<Server>,
    master: Key,
    name: u64,
    port: u16,
}

fn secret_of(master: &Key, job: u64) -> [u8; 16] {
    master.digest("id", &[&job.to_le_bytes()])
}

static RUNNING: PerProcess<Mutex<Vec<Running>>> = PerProcess::new();

/// The root in this process that issued `id`, while it runs.
fn issuer(id: &UniqueId) -> Option<Arc<Server>> {
    let Place::Running { server, .. } = id.place else { return None };
    lock(RUNNING.get()).iter().find(|root| root.name == server)?.server.upgrade()
}

pub(super) fn is_open(id: &UniqueId) -> bool {
    issuer(id).is_some_and(|server| lock(&server.state).open.contains(&id.job()))
}

pub(super) fn withdraw(id: &UniqueId) {
    if let Some(server) = issuer(id) {
        lock(&server.state).withdraw(id.job());
        server.poller.wake();
    }
}

/// Makes an id, and a root for it unless one is running.
pub(super) fn issue(config: &Config) -> Result<UniqueId> {
    let offered = interfaces(config)?;
    let places = places_to_listen(config, &offered);
    let site = (offered, places, config.ports.clone(), config.host_id.clone());
    let id = |root: &Running, job: u32| {
        let addresses = site.0.iter().map(|interface| interface.address);
        let secret = secret_of(&root.master, job.into());
        UniqueId::running(secret, root.port, root.name, job, addresses)
    };
    let mut running = lock(RUNNING.get());
    running.retain(|root| root.server.strong_count() > 0);
    for root in running.iter().filter(|root| root.site == site) {
        if let Some(job) = root.server.upgrade().and_then(|server| lock(&server.state).open_one()) {
            return Ok(id(root, job));
        }
    }
    let (master, name) = (Key::from_secret(&draw::<32>()?), u64::from_le_bytes(draw()?));
    let (tcp, port) = listen_for_peers(config, &site.0)?;
    let (server, _detached) =
        Server::start(Secrets::Issued(master), server_name(name, config), tcp)?;
    let root = Running { site: site.clone(), server: Arc::downgrade(&server), master, name, port };
    let first = id(&root, 0);
    running.push(root);
    Ok(first)
}

/// The root of an agreed address. It lives as long as rank 0's join.
pub(crate) struct HostedRoot {
    server: Arc<Server>,
    thread: Option<JoinHandle<()>>,
}

impl HostedRoot {
    /// Starts the root if that falls to this rank.
    pub(crate) fn start(id: &UniqueId, rank: u32, config: &Config) -> Result<Option<Self>> {
        let (Place::Agreed { host, .. }, 0) = (&id.place, rank) else { return Ok(None) };
        // A name may stand for any of our addresses, or for a forwarder's, so listen on them all.
        let places: Vec<_> = loopback_named(host).into_iter().map(|ip| (ip, 0).into()).collect();
        let tcp = match id.port {
            NO_PORT => Vec::new(),
            port => listen_tcp(&places, Family::Any, Some(&(port..=port)))?.0,
        };
        let (server, thread) =
            Server::start(Secrets::Agreed(id.clone()), id.local_name(config), tcp)?;
        Ok(Some(Self { server, thread: Some(thread) }))
    }

    /// After a failure, gives ranks that are on their way a moment to hear the reason.
    pub(crate) fn wait_for_stragglers(&self) {
        let state = lock(&self.server.state);
        drop(self.server.finished.wait_timeout_while(state, LAST_CALL, |state| !state.is_done()));
    }
}

impl Drop for HostedRoot {
    fn drop(&mut self) {
        let mut state = lock(&self.server.state);
        state.acceptor = None;
        state.jobs.clear();
        drop(state);
        self.server.poller.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Server {
    /// Starts a root with its first id open.
    fn start(
        secrets: Secrets,
        name: [u8; 16],
        tcp: Vec<Descriptor>,
    ) -> Result<(Arc<Self>, JoinHandle<()>)> {
        let poller = Poller::new()?;
        let first = if let Secrets::Agreed(id) = &secrets { id.job() } else { 0 };
        let state = Mutex::new(State {
            identity: Identity::ours()?,
            secrets,
            acceptor: Some(Acceptor::new(listen_local(name)?, tcp, &poller)?),
            spare: Some(poller.placeholder()?),
            starved_since: None,
            open: BTreeSet::from([first]),
            issued: 0,
            jobs: HashMap::new(),
            clients: HashMap::new(),
            admitted: 0,
        });
        let server = Arc::new(Self { poller, state, finished: Condvar::new() });
        let own = Arc::clone(&server);
        Ok((server, spawn_background("allfold-root", move || own.serve())?))
    }

    fn serve(&self) {
        let mut deadline = None;
        loop {
            let tokens = self.poller.wait(deadline);
            let mut state = lock(&self.state);
            tokens.into_iter().for_each(|token| state.answer(token, &self.poller));
            deadline = state.keep_time(&self.poller);
            if state.is_done() {
                return self.finished.notify_all();
            }
        }
    }
}

impl State {
    fn is_done(&self) -> bool {
        self.acceptor.is_none() && self.jobs.is_empty()
    }

    fn open_one(&mut self) -> Option<u32> {
        self.acceptor.as_ref()?;
        self.issued = self.issued.checked_add(1)?;
        self.open.insert(self.issued.into());
        if self.open.len() > MAX_OPEN_IDS {
            self.open.pop_first();
        }
        Some(self.issued)
    }

    fn answer(&mut self, token: Token, poller: &Poller) {
        let key_for = |purpose: &Purpose| {
            (purpose.to == ROOT && self.open.contains(&purpose.job)).then(|| match &self.secrets {
                Secrets::Issued(master) => Key::from_secret(&secret_of(master, purpose.job)),
                Secrets::Agreed(id) => id.key(),
            })
        };
        let outcome = match (token, &mut self.acceptor) {
            (Token::Listener, Some(acceptor)) => acceptor.accept(poller, &key_for),
            (Token::Pending(number), Some(acceptor)) => match acceptor.advance(number, &key_for) {
                Some(arrival) => self.admit(arrival, poller),
                None => Ok(()),
            },
            (Token::Connection(number), _) => return self.hear(number),
            _ => Ok(()),
        };
        if let Some(claim) = self.acceptor.as_mut().and_then(Acceptor::take_refused) {
            let agreed = if let Secrets::Agreed(id) = &self.secrets { Some(id) } else { None };
            match self.jobs.get_mut(&agreed.map_or(claim.job, UniqueId::job)) {
                Some(job) if claim.version != WIRE_VERSION => {
                    job.note_other_release(claim.from, claim.version)
                }
                Some(job)
                    if agreed
                        .is_some_and(|id| claim.job == id.job() && id.has_implicit_secret()) =>
                {
                    job.note_refusal(claim.from)
                }
                _ => {}
            }
        }
        match outcome {
            Err(error) => self.starve(&error),
            Ok(()) if token != Token::Woken => self.starved_since = None,
            Ok(()) => {}
        }
    }

    fn starve(&mut self, error: &Error) {
        self.spare = None;
        self.jobs.values_mut().for_each(|job| job.fail_at_root(error));
        // Another thread may have taken the spare descriptor's number. Closing the listeners at
        // least wakes the ranks in their queues.
        if self.starved_since.get_or_insert_with(Instant::now).elapsed() > STARVATION {
            tracing::error!("the root gives up on its unused ids: {error}");
            if let Error::System(allfold_os::Error { error, .. }) = error {
                *lock(COLLAPSE.get()) = error.raw_os_error().map(|code| (Instant::now(), code));
            }
            self.open.clear();
            self.acceptor = None;
        }
    }

    fn admit(&mut self, arrival: Arrival, poller: &Poller) -> Result<()> {
        let (purpose, local) = (arrival.purpose, arrival.local);
        if !self.open.contains(&purpose.job) {
            return Ok(());
        }
        self.admitted = self.admitted.wrapping_add(1);
        let token = Token::Connection(self.admitted);
        let connection = Connection::new(arrival.keep(), local, longest_frame(0), poller, token)?;
        let job = self.jobs.entry(purpose.job);
        let job = job.or_insert_with(|| Job::new(self.identity.clone()));
        job.admit(self.admitted, ClientState::new(connection, purpose.from), purpose.version);
        self.clients.insert(self.admitted, purpose.job);
        if self.spare.is_none() {
            self.spare = Some(poller.placeholder()?);
        }
        Ok(())
    }

    fn hear(&mut self, number: u32) {
        let Some(&id) = self.clients.get(&number) else { return };
        if !self.jobs.get_mut(&id).is_some_and(|job| job.hear(number)) {
            self.clients.remove(&number);
        }
        if self.jobs.get(&id).is_some_and(Job::is_ready) {
            // Close first, so that a rank that goes on to its next job cannot reach this job's
            // root.
            self.close(id);
            self.jobs.get_mut(&id).map(Job::start);
        }
    }

    fn withdraw(&mut self, id: u64) {
        self.close(id);
        self.jobs.get_mut(&id).map(Job::withdraw);
    }

    fn close(&mut self, id: u64) {
        if self.open.remove(&id) && self.open.is_empty() {
            self.acceptor = None;
        }
    }

    /// Does the work whose deadline has passed, and returns the next deadline.
    fn keep_time(&mut self, poller: &Poller) -> Option<Instant> {
        let now = Instant::now();
        self.acceptor.iter_mut().for_each(|acceptor| acceptor.keep_time(now, poller));
        let due: Vec<_> = self.jobs.values_mut().flat_map(|job| job.keep_time(now)).collect();
        due.into_iter().for_each(|number| self.hear(number));
        let over: Vec<_> = self.jobs.extract_if(|_, job| job.is_over(now)).collect();
        for (id, job) in over {
            job.clients().for_each(|number| _ = self.clients.remove(&number));
            self.close(id);
        }
        let accepting = self.acceptor.as_ref().and_then(Acceptor::deadline);
        earliest(self.jobs.values().map(Job::deadline).chain([accepting]))
    }
}
