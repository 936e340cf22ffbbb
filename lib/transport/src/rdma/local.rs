//! This host's side of RDMA: choosing and opening the ports that a rank will use.

use std::{collections::HashMap, fmt, sync::Arc};

use allfold_bootstrap::{Bootstrap, Error, RdmaConfig};
use allfold_os::Descriptor;
use allfold_topology::{Adapter, Candidate, Distance};
use rustix::event::{EventfdFlags, eventfd};

use super::{
    choice::{self, Choice},
    connection::RdmaConnection,
    paths::{MOST_PORTS, PortOffer, PortPair, RdmaOffer},
    pool::{MOST_OPEN_PORTS, Pool, Port},
    setup::Setup,
    transport::Rdma,
    verbs,
};
use crate::{assignment::Seat, handshake::NewAttempt, transport::Adapters};

/// A rank's usable ports. Its nearest are open, and have each made and unmade one connection to see
/// that it can be done.
pub(crate) struct LocalPorts {
    choices: Vec<Choice>,
    open: Vec<Option<Port>>,
    pub(crate) offer: RdmaOffer,
    /// From the rank's GPU to the farthest of its nearest ports.
    distance: Distance,
}

impl LocalPorts {
    /// The error is the reason why none can be used.
    pub(crate) fn open(all: &[Adapter], config: &RdmaConfig, seat: &Seat) -> Result<Self, String> {
        let mut choices = choice::usable(all, config).map_err(or_shortage)?;
        let first = choices[0].adapter.to_string();
        let names =
            verbs::device_names().map_err(|error| or_shortage(format!("{first}: {error}")))?;
        let unlisted = verbs::Error::Unlisted(choices[0].adapter.device.clone());
        choices.retain(|choice| names.contains(&choice.adapter.device));
        choices.truncate(MOST_PORTS);
        let mut first_error = None;
        while !choices.is_empty() {
            match Self::try_out(all, &choices, config, seat) {
                Ok(ports) => return Ok(ports),
                Err((place, error)) => {
                    first_error
                        .get_or_insert(format!("{}: {error}", choices.remove(place).adapter));
                }
            }
        }
        Err(or_shortage(first_error.unwrap_or_else(|| format!("{first}: {unlisted}"))))
    }

    /// The error is the place of a port that does not work, and why.
    fn try_out(
        all: &[Adapter],
        choices: &[Choice],
        config: &RdmaConfig,
        seat: &Seat,
    ) -> Result<Self, (usize, String)> {
        let adapters = || choices.iter().map(|choice| &choice.adapter);
        let candidates: Vec<_> = adapters()
            .map(|it| Candidate { place: it.place.as_ref(), megabits: it.megabits })
            .collect();
        let assignment = seat.assign(&candidates);
        let mut open: Vec<_> = choices.iter().map(|_| None).collect();
        for &place in &assignment.near {
            open[place] =
                Some(Port::open(&choices[place]).map_err(|error| (place, error.to_string()))?);
            let pool = Arc::new(Pool::new(open, config));
            let path = PortPair {
                ours: place,
                theirs: 0,
                reaches: u8::MAX,
                tier: 0,
                is_on_one_rail: true,
            };
            RdmaConnection::new(&pool, 0, &[path]).map_err(|error| (place, error))?;
            open = Arc::into_inner(pool).expect("the connection has gone").ports;
        }
        let port = |choice: &Choice| PortOffer {
            rail: all.iter().position(|adapter| *adapter == choice.adapter).unwrap_or(0) as u16,
            reaches: choice.reaches(),
            address: choice.gids[0].address.to_bits(),
        };
        let distance = assignment.near.iter().map(|&it| seat.distance(candidates[it].place)).max();
        let offer = RdmaOffer {
            ports: choices.iter().map(port).collect(),
            near: assignment.near,
            spare: assignment.spare,
            queue_pairs: config.queue_pairs,
            crosses_rails: config.crosses_rails,
        };
        Ok(Self {
            choices: choices.to_vec(),
            open,
            offer,
            distance: distance.unwrap_or(Distance::Sys),
        })
    }

    /// Opens the further ports that lead to `peers`. The transport has no peer until it adopts one.
    pub(crate) fn start<'a>(
        mut self,
        bootstrap: &Bootstrap,
        peers: impl Iterator<Item = (u32, &'a RdmaOffer)>,
    ) -> (NewAttempt, Box<dyn Adapters>) {
        let paths =
            peers.map(|(peer, theirs)| (peer, self.offer.paths(theirs, bootstrap.rank() < peer)));
        let paths: HashMap<_, _> = paths.collect();
        let mut wanted: Vec<_> =
            paths.values().flatten().map(|path| (path.tier, path.ours)).collect();
        wanted.sort_unstable();
        wanted.dedup();
        for (_, place) in wanted {
            if self.open[place].is_none() && self.open.iter().flatten().count() < MOST_OPEN_PORTS {
                let choice = &self.choices[place];
                let port = Port::open(choice);
                self.open[place] = port
                    .inspect_err(|why| tracing::info!("{} is not used: {why}", choice.adapter))
                    .ok();
            }
        }
        let pool = Arc::new(Pool::new(self.open, &bootstrap.config().rdma));
        let rdma = Rdma::new(bootstrap, Arc::clone(&pool), self.distance);
        (
            Box::new(move |peer| Box::new(Setup::new(&pool, peer, paths[&peer].clone()))),
            Box::new(rdma),
        )
    }
}

impl fmt::Display for LocalPorts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let near: Vec<_> = self.offer.near.iter().map(|&it| self.choices[it].to_string()).collect();
        f.write_str(&near.join(" and "))?;
        self.offer.spare.map_or(Ok(()), |it| write!(f, "; spare {}", self.choices[it].adapter))
    }
}

/// A process that is short of descriptors sees no device, or an empty list from libibverbs.
fn or_shortage(reason: String) -> String {
    const NEEDED: usize = 4;
    let spare = (0..NEEDED).map(|_| Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC)));
    let shortage = spare.collect::<Result<Vec<_>, _>>().err();
    shortage.map_or(reason, |error| Error::system("open an RDMA device", error).to_string())
}
