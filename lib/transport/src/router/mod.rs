//! Which transport carries each peer's messages, and the fall back from RDMA to TCP.
//!
//! [`selection`] makes the first choice when a worker opens. A peer that is to use RDMA stays
//! [`pending`] until the two ranks first talk. Their handshake then proves the path, or else both
//! go on over TCP, on the handshake's socket and with the messages that were waiting.
//!
//! A further transport, such as a plug-in or a second rail, is a [`Route`], a field of the
//! [`Router`], a line in each of `network` and `networks`, and its rule in [`selection`].

mod pending;
mod selection;

use std::sync::Arc;

use allfold_bootstrap::{Bootstrap, Result, TrafficClass};
use allfold_os::SharedMemory;
use pending::Pending;
use selection::Selection;

use crate::{
    Outcome, Region,
    rdma::{Handshaken, Rdma},
    shm::{Shm, Slot},
    tcp::Tcp,
    traffic::{Link, Traffic},
    transport::{Interest, Staged, Terms, Transport},
    verdict,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// The rank itself.
    Own,
    /// The shared-memory endpoint of this number.
    Shm(u32),
    Tcp,
    Rdma,
    /// RDMA or TCP, as the handshake will decide.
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
    /// There is none if no peer could use RDMA.
    rdma: Option<(Pending, Rdma)>,
    pub(crate) tcp: Tcp,
    /// Whether any peer is reached otherwise than through shared memory.
    pub(crate) has_network: bool,
    regions: u32,
    pub(crate) traffic: Arc<Traffic>,
}

impl Router {
    /// Collective.
    pub(crate) fn open(bootstrap: &Bootstrap, class: TrafficClass) -> Result<Self> {
        let Selection { domain, has_shm_anywhere, crowded, port, by_rdma, by_tcp } =
            Selection::agree(bootstrap, class)?;
        let mut routes = vec![Route::Own; bootstrap.size() as usize];
        let neighbours = domain.iter().filter(|&&peer| peer != bootstrap.rank());
        for (endpoint, &peer) in (0..).zip(neighbours) {
            routes[peer as usize] = Route::Shm(endpoint);
        }
        by_rdma.iter().for_each(|&(peer, _)| routes[peer as usize] = Route::Pending);
        by_tcp.iter().for_each(|&peer| routes[peer as usize] = Route::Tcp);
        let traffic = Arc::new(Traffic::new(bootstrap.size()));
        by_rdma.iter().for_each(|&(peer, _)| traffic.set_link(peer, Link::Rdma));
        by_tcp.iter().for_each(|&peer| traffic.set_link(peer, Link::Tcp));
        domain.iter().for_each(|&peer| traffic.set_link(peer, Link::Shm));
        let rdma = port.filter(|_| !by_rdma.is_empty()).map(|port| -> Result<_> {
            let (manager, rdma) =
                port.start(bootstrap, class, &by_rdma, selection::fall_back_log(bootstrap))?;
            Ok((Pending::new(bootstrap, class, manager), rdma))
        });
        Ok(Self {
            bootstrap: bootstrap.clone(),
            has_network: domain.len() < routes.len(),
            routes,
            rdma: rdma.transpose()?,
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
        Ok(match (self.routes[peer as usize], &mut self.rdma) {
            (Route::Tcp, _) => &mut self.tcp,
            (Route::Rdma, Some((_, rdma))) => rdma,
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
        if let Some((pending, rdma)) = &mut self.rdma {
            act(pending)?;
            act(rdma)?;
        }
        act(&mut self.tcp)
    }

    /// Gives each peer whose handshake has ended its transport, and says whether there was any.
    #[inline(always)]
    fn reroute(&mut self) -> Outcome<bool> {
        match &self.rdma {
            Some((pending, _)) if pending.has_outcomes() => self.take_outcomes().map(|()| true),
            _ => Ok(false),
        }
    }

    #[cold]
    fn take_outcomes(&mut self) -> Outcome<()> {
        let Self { bootstrap, routes, rdma: Some((pending, rdma)), tcp, traffic, .. } = self else {
            return Ok(());
        };
        while let Some((peer, outcome)) = pending.take_outcome() {
            let (route, transport): (_, &mut dyn Transport) = match outcome {
                Handshaken::Agreed(connection) => {
                    rdma.adopt(peer, connection);
                    (Route::Rdma, rdma)
                }
                Handshaken::Refused(_, socket) if selection::allows_tcp(bootstrap, peer) => {
                    tcp.adopt(peer, socket);
                    traffic.set_link(peer, Link::Tcp);
                    (Route::Tcp, tcp)
                }
                // Either rank may be the only one that is calling its worker, so both report it.
                Handshaken::Refused(reason, _) => {
                    let error = selection::no_transport(bootstrap, peer, &reason);
                    return Err(verdict::local(bootstrap, error));
                }
                Handshaken::Lost(error) => {
                    pending.lose(peer, error.to_string());
                    continue;
                }
            };
            routes[peer as usize] = route;
            for (header, payload) in pending.take_messages(peer) {
                let (bytes, slot) = (&raw const payload[..], Slot::inline(payload.as_ptr()));
                // SAFETY: the payload outlives the call, and a new endpoint has room for as much as
                // a pending one holds.
                unsafe {
                    transport.send(peer, &header, Staged { bytes, terms: Terms::Transient, slot })
                }?;
            }
        }
        Ok(())
    }

    /// Registers `memory` with every transport, since any peer's route may lead to it.
    pub(crate) fn register(&mut self, memory: &Arc<SharedMemory>) -> Result<Region> {
        let (owner, index) = (self.bootstrap.rank(), self.regions);
        let mut region = Region { owner, index, bytes: memory.len(), rdma: None };
        // The index is spent whatever follows: shared memory, which alone can fail, comes last.
        self.regions += 1;
        self.networks(|transport| transport.register(memory, &mut region))?;
        self.shm.register(memory, &mut region)?;
        Ok(region)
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
