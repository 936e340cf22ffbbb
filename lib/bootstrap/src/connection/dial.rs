//! Making one authenticated connection to a peer that may be at any of several addresses.
//!
//! The addresses are raced, each with a short head start over the next. The first at which a
//! process proves the key wins, and only that process is sent our proof. The dial gives up on a
//! host that does not answer, but not on a process that does not answer, since the process may
//! merely be stopped.

use std::{
    collections::VecDeque,
    fmt, io,
    time::{Duration, Instant},
};

use allfold_os::Descriptor;
use rustix::io::Errno;

use super::{
    Address, Poller, Purpose, Token, earliest,
    handshake::{self, CHALLENGE, Greeting, VERDICT},
    socket::{self, Expected},
};
use crate::{Interface, cipher::Cipher, error::is_exhaustion, key::Key};

const HEAD_START: Duration = Duration::from_millis(30);
/// The head start of an address whose host has answered, which is very likely the right address.
const HEAD_START_ONCE_CONNECTED: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const OUTAGE_PAUSE: Duration = Duration::from_millis(500);
/// How often a dropped connection is dialled again. An acceptor that is swamped by strangers may
/// drop ours with theirs.
const RETRIES: u32 = 8;
/// How long to wait before dialling again, when the peer says that its own connection to us is on
/// its way.
const REDUNDANT_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Dial {
    key: Key,
    purpose: Purpose,
    token: Token,
    addresses: Vec<Address>,
    began: Instant,
    untried: VecDeque<Address>,
    /// The peer's local socket, until it has been looked for again after the peer answered over TCP.
    /// The peer may have started in between, and TCP could not tell which user runs it.
    local: Option<Address>,
    next_start: Instant,
    attempts: Vec<Attempt>,
    retries: u32,
    report: Report,
}

/// How a dial ended.
pub(crate) enum Dialled {
    Connected {
        socket: (Descriptor, Cipher),
        address: Address,
        version: u32,
    },
    Failed(Report),
    /// This process is out of descriptors or memory.
    Exhausted(io::Error),
}

/// What became of each address.
#[derive(Default)]
pub(crate) struct Report(pub(crate) Vec<(Address, Outcome)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// A host answered, but nothing listens at the address, or the listener hung up.
    Refused,
    /// Something listens there that does not hold the key.
    Stranger,
    /// Another user listens there, who may not use this key.
    OtherUser,
    /// No host answered.
    NoPath(Errno),
}

impl Report {
    /// Whether the dial failed without any host saying that the peer is not there. A refusal at an
    /// address that this host has too (loopback, a container bridge) counts as saying so only if no
    /// other address went unanswered.
    pub(crate) fn is_unanswered(&self, ours: &[Interface]) -> bool {
        let is_ours = |address: &Address| match address {
            Address::Local(_) => true,
            Address::Tcp(address) => {
                address.ip().is_loopback() || ours.iter().any(|one| one.address == address.ip())
            }
        };
        let answered = |outcome: &Outcome| !matches!(outcome, Outcome::NoPath(_));
        !self.0.iter().any(|(address, outcome)| answered(outcome) && !is_ours(address))
            && (self.0.is_empty() || self.0.iter().any(|(_, outcome)| !answered(outcome)))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("nothing, as it has no address of an IP version in use here");
        }
        for (index, (address, outcome)) in self.0.iter().enumerate() {
            let outcome = match outcome {
                Outcome::Refused => "refused".into(),
                Outcome::Stranger => "another job, or a different secret".into(),
                Outcome::OtherUser => "another user".into(),
                Outcome::NoPath(Errno::TIMEDOUT) => "no answer".into(),
                Outcome::NoPath(error) => error.kind().to_string(),
            };
            write!(f, "{}{address} ({outcome})", if index == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}

struct Attempt {
    address: Address,
    socket: Descriptor,
    greeting: Greeting,
    stage: Stage,
}

enum Stage {
    Connecting { until: Instant },
    Greeted(Expected<CHALLENGE>),
    Proved { version: u32, cipher: Cipher, verdict: Expected<VERDICT> },
}

enum Step {
    Waiting,
    Kept,
    Redundant,
    Stranger,
    OtherUser,
    LocalAfterAll,
}

fn may_listen(local: Address) -> bool {
    !socket::connect(local).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

impl Attempt {
    fn advance(
        &mut self,
        key: &Key,
        local: &mut Option<Address>,
        now: Instant,
    ) -> Result<Step, Errno> {
        loop {
            self.stage = match &mut self.stage {
                // A new socket's buffer is empty, so these short messages are never split.
                Stage::Connecting { until } => {
                    match socket::send(&self.socket, &self.greeting.hello, None) {
                        Ok(_) => Stage::Greeted(Expected::new()),
                        Err(Errno::AGAIN) if now < *until => return Ok(Step::Waiting),
                        Err(Errno::AGAIN) => return Err(Errno::TIMEDOUT),
                        Err(error) => return Err(error),
                    }
                }
                Stage::Greeted(expected) => {
                    let Some(challenge) = expected.read(&self.socket)? else {
                        return Ok(Step::Waiting);
                    };
                    let Some((version, mut cipher)) = self.greeting.finish(&challenge) else {
                        return Ok(Step::Stranger);
                    };
                    if self.address.is_local() && !key.admits_user(&self.socket) {
                        return Ok(Step::OtherUser);
                    }
                    if !self.address.is_local() && local.take().is_some_and(may_listen) {
                        return Ok(Step::LocalAfterAll);
                    }
                    socket::send(&self.socket, &handshake::proof(&mut cipher), None)?;
                    Stage::Proved { version, cipher, verdict: Expected::new() }
                }
                Stage::Proved { cipher, verdict, .. } => {
                    let Some(verdict) = verdict.read(&self.socket)? else {
                        return Ok(Step::Waiting);
                    };
                    let is_kept = handshake::is_kept(cipher, &verdict).ok_or(Errno::CONNRESET)?;
                    return Ok(if is_kept { Step::Kept } else { Step::Redundant });
                }
            };
        }
    }

    fn is_proved(&self) -> bool {
        matches!(self.stage, Stage::Proved { .. })
    }
}

impl Dial {
    /// Nothing happens until the first [`Dial::advance`].
    pub(crate) fn new(key: Key, purpose: Purpose, addresses: Vec<Address>, token: Token) -> Self {
        Self {
            key,
            purpose,
            token,
            untried: addresses.clone().into(),
            local: addresses.iter().copied().find(|address| address.is_local()),
            addresses,
            began: Instant::now(),
            next_start: Instant::now(),
            attempts: Vec::new(),
            retries: RETRIES,
            report: Report::default(),
        }
    }

    /// Restarts the dial, unless it has been tried for longer than an outage of the network may
    /// last.
    pub(crate) fn again(self) -> Option<Self> {
        let Self { key, purpose, token, addresses, began, .. } = self;
        let next_start = Instant::now() + OUTAGE_PAUSE;
        (began.elapsed() < socket::OUTAGE + 2 * OUTAGE_PAUSE && !addresses.is_empty())
            .then(|| Self { began, next_start, ..Self::new(key, purpose, addresses, token) })
    }

    /// Whether our proof is on its way, so that the peer may already be using the connection.
    pub(crate) fn is_committed(&self) -> bool {
        self.attempts.iter().any(Attempt::is_proved)
    }

    /// What has been tried so far, counting attempts that are still open as unanswered.
    pub(crate) fn report(&self) -> Report {
        let open = self.attempts.iter().map(|one| (one.address, Outcome::NoPath(Errno::TIMEDOUT)));
        Report(self.report.0.iter().copied().chain(open).collect())
    }

    /// A Unix socket is never raced against TCP: peers that can use one must do so, to be able to
    /// pass descriptors.
    fn may_start_another(&self) -> bool {
        !self.untried.is_empty()
            && !self.attempts.iter().any(|one| one.address.is_local() || one.is_proved())
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let timeouts = self.attempts.iter().map(|attempt| match attempt.stage {
            Stage::Connecting { until } => Some(until),
            _ => None,
        });
        earliest(timeouts.chain([self.may_start_another().then_some(self.next_start)]))
    }

    pub(crate) fn advance(&mut self, poller: &Poller) -> Option<Dialled> {
        loop {
            let now = Instant::now();
            if let Some(connected) = self.advance_attempts(now) {
                return Some(connected);
            }
            if self.attempts.is_empty() && self.untried.is_empty() {
                return Some(Dialled::Failed(std::mem::take(&mut self.report)));
            }
            if !self.may_start_another() || now < self.next_start {
                return None;
            }
            let address = self.untried.pop_front()?;
            self.next_start = now + HEAD_START;
            match self.start(address, poller, now) {
                Ok(attempt) => self.attempts.push(attempt),
                Err(error) if is_exhaustion(&error) => return Some(Dialled::Exhausted(error)),
                // A local listener's queue is full.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && address.is_local() => {
                    self.untried.push_front(address);
                }
                Err(error) => {
                    self.note_error(
                        address,
                        Errno::from_io_error(&error).unwrap_or(Errno::IO),
                        now,
                    );
                }
            }
        }
    }

    fn start(&self, address: Address, poller: &Poller, now: Instant) -> io::Result<Attempt> {
        let socket = socket::connect(address)?;
        poller.watch(&socket, self.token)?;
        let greeting = Greeting::new(&self.key, self.purpose, address.is_local());
        let greeting = greeting.map_err(|error| io::Error::other(error.to_string()))?;
        let stage = Stage::Connecting { until: now + CONNECT_TIMEOUT };
        Ok(Attempt { address, socket, greeting, stage })
    }

    fn advance_attempts(&mut self, now: Instant) -> Option<Dialled> {
        let mut attempts = std::mem::take(&mut self.attempts).into_iter();
        while let Some(mut attempt) = attempts.next() {
            let address = attempt.address;
            let was_connecting = matches!(attempt.stage, Stage::Connecting { .. });
            match attempt.advance(&self.key, &mut self.local, now) {
                Ok(Step::Kept) => {
                    let Stage::Proved { version, cipher, .. } = attempt.stage else { continue };
                    return Some(Dialled::Connected {
                        socket: (attempt.socket, cipher),
                        address,
                        version,
                    });
                }
                Ok(Step::Waiting) if attempt.is_proved() => {
                    attempts.by_ref().for_each(drop);
                    self.attempts = vec![attempt];
                }
                Ok(Step::Waiting) => {
                    if was_connecting && matches!(attempt.stage, Stage::Greeted(_)) {
                        self.next_start = now + HEAD_START_ONCE_CONNECTED;
                    }
                    self.attempts.push(attempt);
                }
                Ok(Step::Redundant) => {
                    attempts.by_ref().for_each(drop);
                    self.attempts.clear();
                    self.retry(address, now + REDUNDANT_PAUSE);
                }
                Ok(Step::LocalAfterAll) => {
                    attempts.by_ref().for_each(drop);
                    self.attempts.clear();
                    self.report.0.clear();
                    (self.untried, self.next_start) = (self.addresses.clone().into(), now);
                }
                Ok(Step::Stranger) => self.note(address, Outcome::Stranger, now),
                Ok(Step::OtherUser) => {
                    // TCP would reach the same process, and could not tell which user runs it.
                    self.untried.clear();
                    self.note(address, Outcome::OtherUser, now);
                }
                Err(error) => self.note_error(address, error, now),
            }
        }
        None
    }

    fn note_error(&mut self, address: Address, error: Errno, now: Instant) {
        match error {
            Errno::CONNRESET | Errno::PIPE => self.retry(address, now),
            Errno::CONNREFUSED => self.note(address, Outcome::Refused, now),
            _ => self.note(address, Outcome::NoPath(error), now),
        }
    }

    fn retry(&mut self, address: Address, when: Instant) {
        match self.retries.checked_sub(1) {
            Some(retries) => {
                (self.retries, self.next_start) = (retries, when);
                self.untried.push_front(address);
            }
            None => self.note(address, Outcome::Refused, when),
        }
    }

    fn note(&mut self, address: Address, outcome: Outcome, next_start: Instant) {
        self.report.0.push((address, outcome));
        self.next_start = next_start;
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::{
        Family,
        card::draw,
        connection::{Acceptor, WIRE_VERSION, listen_local, listen_tcp},
    };

    /// Whether a dial ends on the local socket, if the peer opens its own only after the dial has
    /// found none.
    fn ends_local(dialled_name: [u8; 16], peers_name: [u8; 16]) -> bool {
        let (key, poller) = (Key::from_secret(b"ours"), Poller::new().unwrap());
        let loopback = Ipv4Addr::LOCALHOST;
        let (tcp, port) = listen_tcp(&[(loopback, 0).into()], Family::Any, None).unwrap();
        let addresses = vec![Address::Local(dialled_name), Address::Tcp((loopback, port).into())];
        let purpose = Purpose { version: WIRE_VERSION, job: 0, from: 1, to: 0, class: 0 };
        let mut dial = Dial::new(key, purpose, addresses, Token::Root);
        assert!(dial.advance(&poller).is_none());
        assert_eq!(dial.report.0[0].1, Outcome::Refused);

        let mut acceptor = Acceptor::new(listen_local(peers_name).unwrap(), tcp, &poller).unwrap();
        let (mut kept, deadline) = (Vec::new(), Instant::now() + CONNECT_TIMEOUT);
        while Instant::now() < deadline {
            for token in poller.wait(Some(deadline)) {
                match token {
                    Token::Pending(number) => {
                        kept.extend(acceptor.advance(number, &|_| Some(key)).map(|it| it.keep()));
                    }
                    _ => acceptor.accept(&poller, &|_| Some(key)).unwrap(),
                }
            }
            if let Some(Dialled::Connected { address, .. }) = dial.advance(&poller) {
                assert_eq!(kept.len(), 1);
                return address.is_local();
            }
        }
        panic!("the dial did not connect: {}", dial.report());
    }

    #[test]
    fn a_peer_that_starts_during_the_dial_is_reached_over_tcp_only_if_it_is_elsewhere() {
        let [ours, elsewhere] = [(); 2].map(|()| draw().unwrap());
        assert!(ends_local(ours, ours));
        assert!(!ends_local(ours, elsewhere));
    }
}
