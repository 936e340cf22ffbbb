//! Joining a job: meet the other ranks at the root, connect to the neighbours that the root names,
//! all-gather the cards, and find out by handshake which ranks share a host.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use allfold_os::Process;

use super::{Bootstrap, Member, PeerInfo, collective::Participant, loopback};
use crate::{
    Cancel, Cause, Config, Error, MAX_RANKS, Result, UniqueId,
    card::Card,
    connection::{Acceptor, Address, Poller, connect, listen_for_peers, listen_local},
    control::{Control, PeerStatus, Plane, Setup, overlay},
    error::is_exhaustion,
    frame::{MAX_SETTING, MAX_SETTINGS},
    interfaces,
    rendezvous::{Admission, Client, HostedRoot, cancelled},
};

impl Bootstrap {
    /// Joins the job that `id` names, and blocks until all `size` ranks have.
    pub fn join(
        id: &UniqueId,
        rank: u32,
        size: u32,
        config: &Config,
        cancel: &Cancel,
    ) -> Result<Self> {
        check(rank, size, config)?;
        let one_host = config.one_host || size == 1 || id.keeps_to_one_host();
        let mut config = Config { one_host, ..config.clone() };
        // An adapter would send in the clear.
        config.transports.rdma &= config.encryption.is_none();
        config.transports.plugin &= config.encryption.is_none();
        config
            .agree
            .extend(config.encryption.as_ref().map(|it| ("encryption".into(), it.describe(id))));
        let config = &config;
        let joining = |waits_for_root| Joining { id, rank, size, config, cancel, waits_for_root };
        match HostedRoot::start(id, rank, config) {
            Ok(None) => joining(id.is_agreed()).run(),
            Ok(Some(root)) => joining(false).run().inspect_err(|_| root.wait_for_stragglers()),
            // If a second rank 0 holds the port, joining its root tells the whole job what is
            // wrong.
            Err(taken @ Error::System(_)) if is_in_use(&taken) => {
                let limit = Some(Duration::from_secs(2));
                let config = &Config { join_timeout: limit, ..config.clone() };
                match (Joining { config, ..joining(false) }).run() {
                    Err(Error::Failed(failure)) if failure.cause == Cause::Disagreement => {
                        Err(failure.into())
                    }
                    _ => Err(taken),
                }
            }
            Err(error) => Err(error),
        }
    }
}

fn is_in_use(error: &Error) -> bool {
    matches!(error, Error::System(system) if system.error.kind() == io::ErrorKind::AddrInUse)
}

fn check(rank: u32, size: u32, config: &Config) -> Result<()> {
    let too_long = |(name, value): &(String, String)| name.len().max(value.len()) > MAX_SETTING;
    let complaint = if !(1..=MAX_RANKS).contains(&size) {
        format!("the world size is {size}; it must be from 1 to {MAX_RANKS}")
    } else if rank >= size {
        format!("rank {rank} is outside a world of size {size}, whose ranks are 0 to {}", size - 1)
    } else if config.agree.len() >= MAX_SETTINGS || config.agree.iter().any(too_long) {
        format!("ranks can agree on fewer than {MAX_SETTINGS} settings of {MAX_SETTING} bytes each")
    } else {
        return Ok(());
    };
    Err(Error::Invalid(complaint))
}

struct Joining<'a> {
    id: &'a UniqueId,
    rank: u32,
    size: u32,
    config: &'a Config,
    cancel: &'a Cancel,
    /// Whether to wait for a root that is not there yet.
    waits_for_root: bool,
}

impl Joining<'_> {
    fn run(&self) -> Result<Bootstrap> {
        let Self { rank, size, config, cancel, .. } = *self;
        let deadline = config.join_timeout.and_then(|limit| Instant::now().checked_add(limit));
        let (control, card) = self.meet(deadline)?;
        let peer_status = Arc::clone(&control.setup.peer_status);
        // From here on, dropping `member` leaves the job in good order.
        let mut member = Member {
            rank,
            id: u64::from_le_bytes(control.setup.key.digest("id", &[])),
            config: config.clone(),
            peers: Vec::new(),
            owner: Process::current(),
            peer_status,
            plane: Plane::start(control)?,
            turn: Mutex::new(()),
        };
        let (plane, failure) = (Arc::clone(&member.plane), cancelled(rank, &card.identity));
        let _watch = cancel.watch(move || plane.with(|control| control.fail(failure.clone())));
        let participant = Participant { plane: &member.plane, rank, size, deadline };
        let connected = connect_to_neighbours(&participant, &card).and_then(|peers| {
            loopback::keep_to_one_host(&participant, &peers, &mut member.config).map(|()| peers)
        });
        match connected {
            _ if cancel.is_cancelled() => Err(Error::Cancelled),
            Ok(peers) => {
                member.peers = peers;
                Ok(Bootstrap(Arc::new(member)))
            }
            Err(error) => {
                member.plane.with(|control| control.fail_locally(&error));
                Err(error)
            }
        }
    }

    /// Opens this rank's listeners, and waits at the root until all ranks have come. Neighbours
    /// that are quicker wait in the listeners' queues.
    fn meet(&self, deadline: Option<Instant>) -> Result<(Control, Card)> {
        let Self { id, rank, size, config, cancel, waits_for_root } = *self;
        let interfaces = interfaces(config)?;
        let (tcp, port) = listen_for_peers(config, &interfaces)?;
        let card = Card::ours(config, &interfaces, port)?;
        let local = listen_local(card.name)?;
        let poller = Arc::new(Poller::new()?);
        let doorbell = Arc::clone(&poller);
        let _watch = cancel.watch(move || doorbell.wake());
        let client = Client {
            id,
            rank,
            size,
            config,
            interfaces: &interfaces,
            card: &card,
            poller: &poller,
            cancel,
            deadline,
            waits_for_root,
        };
        let Admission { root, session, neighbours } = client.run()?;
        let acceptor = Acceptor::new(local, tcp, &poller)?;
        let setup = Setup {
            rank,
            size,
            // Ranks of the last job at this address hold the same secret, but not this key.
            key: id.key().derive(
                "session",
                &[&session, config.encryption.as_ref().map_or(&[], |it| it.key())],
            ),
            family: config.family,
            filter: config.interfaces.clone(),
            interfaces,
            cards: neighbours.into_iter().chain([(rank, card.clone())]).collect(),
            poller,
            peer_status: Arc::new(PeerStatus::new(size)),
        };
        Ok((Control::new(setup, acceptor, root), card))
    }
}

fn connect_to_neighbours(participant: &Participant, card: &Card) -> Result<Vec<PeerInfo>> {
    let Participant { plane, rank, size, deadline } = *participant;
    let neighbours = overlay::neighbours(rank, size);
    let lower = neighbours.iter().filter(|&&neighbour| neighbour < rank);
    plane.with(|control| lower.for_each(|&neighbour| control.connect_to(neighbour)));
    for neighbour in neighbours {
        plane.wait_for(neighbour, deadline, |control| control.connection_is_local(neighbour))?;
    }
    let cards = participant.all_gather(card)?;
    plane.with(|control| {
        control.setup.cards = (0..).zip(cards.iter().cloned()).collect();
        control.release_root();
    });

    let companion = find_companion(participant, &cards)?.unwrap_or(rank);
    let companions = participant.all_gather(&companion)?;
    if let Some(peer) = (0..size).find(|&peer| companions[peer as usize] > peer) {
        return Err(participant.out_of_step(peer));
    }
    let peers = place(&cards, &companions, card);
    let here = peers[rank as usize].host;
    plane.with(|control| {
        control.on_this_host = peers.iter().map(|peer| peer.host == here).collect();
    });
    Ok(peers)
}

/// This rank's *companion*: the nearest lower rank that completes a handshake over a Unix socket,
/// and so is on this host. It is usually the previous rank, whose connection has shown as much
/// already.
fn find_companion(participant: &Participant, cards: &[Card]) -> Result<Option<u32>> {
    let Participant { plane, rank, deadline, .. } = *participant;
    let hint = cards[rank as usize].host_hint;
    for peer in (0..rank).rev().filter(|&peer| cards[peer as usize].host_hint == hint) {
        if plane.with(|control| control.connection_is_local(peer)).is_none() {
            // Try the Unix socket first, or a container on this host would be dialled over TCP for
            // nothing.
            match connect(Address::Local(cards[peer as usize].name)) {
                Err(error) if is_exhaustion(&error) => {
                    return Err(Error::system(format!("connect to rank {peer}"), error));
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => continue,
                _ => plane.with(|control| control.connect_to(peer)),
            }
        }
        if plane.wait_for(peer, deadline, |control| control.connection_is_local(peer))? {
            return Ok(Some(peer));
        }
    }
    Ok(None)
}

/// Numbers the hosts and their shared-memory domains. Each rank's companion is a lower rank on its
/// host, or the rank itself if there is none.
fn place(cards: &[Card], companions: &[u32], ours: &Card) -> Vec<PeerInfo> {
    let mut peers: Vec<PeerInfo> = Vec::with_capacity(cards.len());
    let (mut hosts, mut domains) = (0.., 0..);
    let mut domain_of_host = HashMap::new();
    for (card, &companion) in cards.iter().zip(companions) {
        let known = peers.get(companion as usize).map(|companion| companion.host);
        let host = known.or_else(|| hosts.next()).unwrap_or_default();
        let mut new_domain = || domains.next().unwrap_or_default();
        let domain = match card.transports.shm {
            true => *domain_of_host.entry(host).or_insert_with(new_domain),
            false => new_domain(),
        };
        peers.push(PeerInfo {
            host_name: card.identity.host.clone(),
            pid: card.identity.pid,
            domain,
            host,
            process: card.identity.token,
            same_process: card.identity.token == ours.identity.token,
            transports: card.transports,
        });
    }
    peers
}
