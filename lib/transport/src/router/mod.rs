//! Which transport carries each peer's messages, and the fall back to TCP.
//!
//! [`selection`] makes the first choice when a worker opens. A peer that is to use adapters stays
//! [`pending`] until the two ranks first talk. Their handshake then proves the path, or else both
//! go on over TCP, on the handshake's socket and with the messages that were waiting.
//!
//! A further kind of adapter implements [`Adapters`], and has its rule in [`adapters`].

mod adapters;
mod pending;
mod selection;

use std::sync::Arc;

use allfold_bootstrap::{Bootstrap, Result, TrafficClass};

use pending::Pending;
use selection::Selection;

use crate::{
    Outcome, Region,
    handshake::{ConnectionManager, Handshaken},
    region::Memory,
    shm::{Shm, Slot},
    tcp::Tcp,
    traffic::{Link, Traffic},
    transport::{Adapters, Interest, Staged, Transport},
    verdict,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// The rank itself.
    Own,
    /// The shared-memory endpoint of this number.
    Shm(u32),
    Tcp,
    Adapters,
    /// Adapters or TCP, as the handshake will decide.
    Pending,
}

/// Evaluates `$call` with the [`Transport`] and the endpoint that lead to `$peer`. Shared memory
/// gets an arm of its own with a static type, so that its methods are inlined.
macro_rules! dispatch {
    ($router:expr, $peer:expr, |$transport:ident, $endpoint:ident| $call:expr) => {
        match $router.shm_endpoint($peer) {
            Some($endpoint) => {
                let $transport = &mut $router.shm;
                $call
            }
            None => {
                let ($transport, $endpoint) = ($router.network($peer)?, $peer);
                $call
            }
        }
    };
}
pub(crate) use dispatch;

pub(crate) struct Router {
    bootstrap: Bootstrap,
    /// By rank.
    pub(crate) routes: Vec<Route>,
    pub(crate) shm: Shm,
    /// There are none if no peer could use them.
    adapters: Option<(Pending, Box<dyn Adapters>)>,
    /// What they are.
    link: Link,
    pub(crate) tcp: Tcp,
    /// Whether any peer is reached otherwise than through shared memory.
    pub(crate) has_network: bool,
    regions: u32,
    pub(crate) traffic: Arc<Traffic>,
}

impl Router {
    /// Collective.
    pub(crate) fn open(bootstrap: &Bootstrap, class: TrafficClass) -> Result<Self> {
        let Selection { domain, has_shm_anywhere, crowded, adapters, by_adapters, by_tcp } =
            Selection::agree(bootstrap, class)?;
        let mut routes = vec![Route::Own; bootstrap.size() as usize];
        let neighbours = domain.iter().filter(|&&peer| peer != bootstrap.rank());
        for (endpoint, &peer) in (0..).zip(neighbours) {
            routes[peer as usize] = Route::Shm(endpoint);
        }
        by_adapters.iter().for_each(|&(peer, _)| routes[peer as usize] = Route::Pending);
        by_tcp.iter().for_each(|&peer| routes[peer as usize] = Route::Tcp);
        let traffic = Arc::new(Traffic::new(bootstrap.size()));
        let link = adapters.as_ref().map_or(Link::Tcp, |it| it.link());
        let hoped = if link == Link::Rdma { Link::UnprovedRdma } else { link };
        by_adapters.iter().for_each(|&(peer, _)| traffic.set_link(peer, hoped));
        by_tcp.iter().for_each(|&peer| traffic.set_link(peer, Link::Tcp));
        domain.iter().for_each(|&peer| traffic.set_link(peer, Link::Shm));
        let adapters = adapters.filter(|_| !by_adapters.is_empty()).map(|local| -> Result<_> {
            let (attempt, transport) = local.start(bootstrap, &by_adapters)?;
            let (peers, log) = (
                by_adapters.iter().map(|it| it.0).collect(),
                selection::fall_back_log(bootstrap, link),
            );
            let rehearses = link == Link::Plugin && class.stripe().is_some();
            let manager =
                ConnectionManager::start(bootstrap, class, peers, attempt, rehearses, log)?;
            Ok((Pending::new(bootstrap, class, manager), transport))
        });
        Ok(Self {
            bootstrap: bootstrap.clone(),
            has_network: domain.len() < routes.len(),
            routes,
            adapters: adapters.transpose()?,
            link,
            shm: Shm::open(bootstrap, class, &domain, has_shm_anywhere, crowded)?,
            tcp: Tcp::new(bootstrap, class, by_tcp),
            regions: 0,
            traffic,
        })
    }

    #[inline(always)]
    pub(crate) fn shm_endpoint(&self, peer: u32) -> Option<u32> {
        if let Route::Shm(endpoint) = self.routes[peer as usize] { Some(endpoint) } else { None }
    }

    /// The transport of a peer that shares no memory with this rank.
    pub(crate) fn network(&mut self, peer: u32) -> Outcome<&mut dyn Transport> {
        self.reroute()?;
        Ok(match (self.routes[peer as usize], &mut self.adapters) {
            (Route::Tcp, _) => &mut self.tcp,
            (Route::Adapters, Some((_, adapters))) => &mut **adapters,
            (Route::Pending, Some((pending, _))) => pending,
            _ => panic!("a worker carries nothing from a rank to itself"),
        })
    }

    /// Calls `act` on each transport but shared memory, up to the first error.
    #[inline(always)]
    fn networks<E>(
        &mut self,
        mut act: impl FnMut(&mut dyn Transport) -> Result<(), E>,
    ) -> Result<(), E> {
        if let Some((pending, adapters)) = &mut self.adapters {
            act(pending)?;
            act(&mut **adapters)?;
        }
        act(&mut self.tcp)
    }

    /// Gives each peer whose handshake has ended its transport, and says whether there was any.
    #[inline(always)]
    fn reroute(&mut self) -> Outcome<bool> {
        match &self.adapters {
            Some((pending, _)) if pending.has_outcomes() => self.take_outcomes().map(|()| true),
            _ => Ok(false),
        }
    }

    #[cold]
    fn take_outcomes(&mut self) -> Outcome<()> {
        let Self {
            bootstrap, routes, adapters: Some((pending, adapters)), link, tcp, traffic, ..
        } = self
        else {
            return Ok(());
        };
        while let Some((peer, outcome)) = pending.take_outcome() {
            let (route, transport): (_, &mut dyn Transport) = match outcome {
                Handshaken::Agreed(connection) => {
                    adapters.adopt(peer, connection);
                    traffic.set_link(peer, *link);
                    (Route::Adapters, &mut **adapters)
                }
                Handshaken::Refused { socket, .. } if selection::allows_tcp(bootstrap, peer) => {
                    tcp.adopt(peer, socket);
                    traffic.set_link(peer, Link::Tcp);
                    (Route::Tcp, tcp)
                }
                // Either rank may be the only one that is calling its worker, so both report it.
                Handshaken::Refused { by, reason, .. } => {
                    let error = selection::no_transport(bootstrap, peer, &reason);
                    return Err(verdict::lacking(bootstrap, by, error));
                }
                Handshaken::Lost(error) => {
                    pending.lose(peer, error.to_string());
                    continue;
                }
            };
            routes[peer as usize] = route;
            for (header, payload, terms) in pending.take_messages(peer) {
                let (bytes, slot) = (&raw const payload[..], Slot::inline(payload.as_ptr()));
                // SAFETY: the payload outlives the call, and a new endpoint has room for as much as
                // a pending one holds.
                unsafe { transport.send(peer, &header, Staged { bytes, terms, slot }) }?;
            }
        }
        Ok(())
    }

    /// The error is why there are none.
    pub(crate) fn adapters(&mut self) -> Result<&mut dyn Adapters, String> {
        Ok(&mut *self.adapters.as_mut().ok_or("it uses no adapter")?.1)
    }

    /// Registers `memory` with every transport, since any peer's route may lead to it.
    pub(crate) fn register(&mut self, memory: &Memory) -> Result<Region> {
        let (owner, index) = (self.bootstrap.rank(), self.regions);
        let mut region = Region { owner, index, bytes: memory.len(), rdma: None };
        // Every transport spends the index, whichever of them fails.
        self.regions += 1;
        let mut outcome = self.shm.register(memory, &mut region);
        self.each_network(|transport| {
            let registered = transport.register(memory, &mut region);
            if outcome.is_ok() {
                outcome = registered;
            }
        });
        outcome.map(|()| region)
    }

    /// [`Transport::progress`] of all transports.
    pub(crate) fn progress(&mut self) -> Outcome<Option<u32>> {
        self.reroute()?;
        let mut incomplete = None;
        self.networks(|transport| {
            transport.progress().map(|peer| incomplete = peer.or(incomplete))
        })?;
        if incomplete.is_some() { Ok(incomplete) } else { self.shm.progress() }
    }

    /// [`Transport::ready_peers`] of all transports.
    pub(crate) fn ready_peers(&mut self, peers: &mut Vec<u32>) -> Outcome<()> {
        self.reroute()?;
        self.shm.ready_peers(peers)?;
        self.networks(|transport| transport.ready_peers(peers))
    }

    /// [`Transport::arm`] of all transports.
    pub(crate) fn arm(&mut self) -> Outcome<()> {
        loop {
            self.each_network(|transport| transport.arm());
            // Arming has cleared the event of a handshake that had ended, and missed its endpoint.
            if !self.reroute()? {
                return Ok(());
            }
        }
    }

    /// [`Transport::interests`] of all transports.
    #[must_use]
    pub(crate) fn interests(&mut self, interests: &mut Vec<Interest>) -> bool {
        let mut may_sleep = true;
        self.each_network(|transport| may_sleep &= transport.interests(interests));
        may_sleep
    }

    /// [`Transport::copied_bytes`] of all transports.
    pub(crate) fn copied_bytes(&mut self) -> u64 {
        let mut bytes = 0;
        self.each_network(|transport| bytes += transport.copied_bytes());
        bytes
    }

    fn each_network(&mut self, mut act: impl FnMut(&mut dyn Transport)) {
        let Ok(()) = self.networks(|transport| {
            act(transport);
            Ok::<_, std::convert::Infallible>(())
        });
    }
}
