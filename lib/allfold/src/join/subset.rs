//! A new communicator from some of an old one's ranks, for split and shrink.
//!
//! The first member makes a unique id and sends it to the others over the old control plane, which
//! outlives failures. No rank outside the subset takes part.

use std::{
    sync::{Arc, Condvar, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use allfold_net::Mesh;

use super::{Attempt, Recipe, net_config};
use crate::{Communicator, Error, Result, UniqueId, state::State};

const TOPIC: u8 = 1;
const POLL: Duration = Duration::from_millis(50);
/// How long the news of a death may take to reach every rank.
const NEWS_TIME: Duration = Duration::from_secs(1);

/// The ids that have arrived, each with its sender, until their joins take them.
pub(crate) struct Invitations(Arc<(Mutex<Vec<Invitation>>, Condvar)>);

/// A sender, and a ticket followed by an id, or by the reason that there is none.
type Invitation = (u32, Vec<u8>);

impl Invitations {
    pub(super) fn listen(mesh: &Mesh) -> Self {
        let shared = Arc::new((Mutex::new(Vec::new()), Condvar::new()));
        let inbox = Arc::clone(&shared);
        let receive = move |from, bytes: &[u8]| {
            inbox.0.lock().expect("its holders do not panic").push((from, bytes.to_vec()));
            inbox.1.notify_all();
        };
        mesh.on_notice(TOPIC, Box::new(receive));
        Self(shared)
    }

    /// Waits a moment for what `sender` sent with `ticket`.
    fn take(&self, sender: u32, ticket: u64) -> Option<Vec<u8>> {
        let (inbox, arrived) = &*self.0;
        let ticket = ticket.to_le_bytes();
        let wanted = |(from, bytes): &Invitation| *from == sender && bytes.starts_with(&ticket);
        let inbox = inbox.lock().expect("its holders do not panic");
        let waited = arrived.wait_timeout_while(inbox, POLL, |inbox| !inbox.iter().any(wanted));
        let mut inbox = waited.expect("its holders do not panic").0;
        // Earlier ones are for tries that this rank gave up.
        let (_, mut latest) = inbox.extract_if(.., |invitation| wanted(invitation)).last()?;
        Some(latest.split_off(ticket.len()))
    }
}

pub(crate) struct Subset {
    parent: Arc<State>,
    /// The old ranks in their new order. This rank is one.
    members: Vec<u32>,
    /// Tells this subset's id from others that its first member sends.
    ticket: u64,
    needs_healthy_parent: bool,
}

impl Subset {
    /// The ranks that gave this rank's colour in split number `number`, from each one's colour and
    /// key.
    pub(crate) fn of_split(parent: Arc<State>, number: u64, choices: &[[i64; 2]]) -> Self {
        let color = choices[parent.rank as usize][0];
        let mut members: Vec<_> =
            (0..parent.size).filter(|&rank| choices[rank as usize][0] == color).collect();
        members.sort_by_key(|&rank| choices[rank as usize][1]);
        Self { parent, members, ticket: number, needs_healthy_parent: true }
    }

    pub(crate) fn without(parent: Arc<State>, excluded: &[usize]) -> Result<Self> {
        let (rank, size) = (parent.rank as usize, parent.size as usize);
        let mut stays = vec![true; size];
        for &gone in excluded {
            *stays.get_mut(gone).filter(|_| gone != rank).ok_or_else(|| {
                Error::InvalidArgument(format!(
                    "shrink: rank {rank} of {size} cannot exclude rank {gone}"
                ))
            })? = false;
        }
        let members: Vec<_> = (0..parent.size).filter(|&rank| stays[rank as usize]).collect();
        // Ranks have not all seen the same shrinks, so the members name it, and not a count.
        let mix = |hash: u64, &rank| (hash ^ u64::from(rank)).wrapping_mul(0x100_0000_01B3);
        let ticket = members.iter().fold(0xCBF2_9CE4_8422_2325, mix) | 1 << 63;
        Ok(Self { parent, members, ticket, needs_healthy_parent: false })
    }

    pub(crate) fn join(&self, attempt: &Attempt, recipe: Recipe) -> Result<Communicator> {
        let rank = self.members.iter().position(|&member| member == self.parent.rank);
        let rank = rank.expect("a subset holds the rank that makes it") as u32;
        let (joining, running) = mpsc::channel::<()>();
        // No member can finish before this rank has a mesh, so one that is gone will never come.
        let supervise = move || {
            while running.recv_timeout(POLL) == Err(mpsc::RecvTimeoutError::Timeout) {
                if let Err(error) = self.check_members() {
                    return attempt.end(error);
                }
            }
        };
        let joined = thread::scope(|scope| {
            let _until_this_returns = joining;
            let supervisor = thread::Builder::new().spawn_scoped(scope, supervise);
            supervisor.map_err(|error| allfold_net::Error::system("start a thread", error))?;
            let id = if rank == 0 { self.invite(&recipe) } else { self.accept(attempt, &recipe) }?;
            attempt.join(&id, rank, self.members.len() as u32, &recipe)
        });
        super::finish(joined.map_err(|error| self.first_cause(error, attempt))?, recipe)
    }

    /// A member that hears of a death gives up, and we may hear of that before we hear of the death.
    fn first_cause(&self, error: Error, attempt: &Attempt) -> Error {
        let start = Instant::now();
        let may_be_an_echo = matches!(error, Error::Remote { .. } | Error::System(_));
        while may_be_an_echo && attempt.check().is_ok() && start.elapsed() < NEWS_TIME {
            if let Err(cause) = self.check_members() {
                return cause;
            }
            thread::sleep(POLL);
        }
        error
    }

    fn check_members(&self) -> Result<()> {
        let mesh = &self.parent.mesh;
        if self.needs_healthy_parent {
            self.parent.status()?;
        }
        // One that has left may have done so because another died.
        let lost = self.members.iter().copied().filter(|&member| mesh.is_lost(member));
        let Some(lost) = lost.min_by_key(|&member| mesh.has_left(member)) else { return Ok(()) };
        let message =
            format!("{} is gone, and cannot join a new communicator", mesh.describe(lost));
        Err(Error::Remote { rank: lost as usize, message })
    }

    fn invite(&self, recipe: &Recipe) -> Result<UniqueId> {
        let id = UniqueId::listen(&recipe.values);
        let mut notice = self.ticket.to_le_bytes().to_vec();
        match &id {
            Ok(id) => notice.extend(id.to_bytes()),
            Err(error) => notice.extend(error.to_string().bytes()),
        }
        for &member in &self.members[1..] {
            self.parent.mesh.notify(member, TOPIC, &notice)?;
        }
        id
    }

    fn accept(&self, attempt: &Attempt, recipe: &Recipe) -> Result<UniqueId> {
        let (first, start) = (self.members[0], Instant::now());
        let (rank, who) = (first as usize, self.parent.mesh.describe(first));
        let timeout = net_config(&recipe.values).join_timeout;
        loop {
            if let Some(bytes) = self.parent.invitations.take(first, self.ticket) {
                return UniqueId::from_bytes(&bytes).map_err(|_| {
                    let message = format!("{who} failed: {}", String::from_utf8_lossy(&bytes));
                    Error::Remote { rank, message }
                });
            }
            attempt.check()?;
            if let Some(timeout) = timeout.filter(|&timeout| start.elapsed() >= timeout) {
                let message = format!(
                    "{who} has not begun a new communicator of the same ranks in {timeout:?}"
                );
                return Err(Error::Timeout { rank: Some(rank), message });
            }
        }
    }
}
