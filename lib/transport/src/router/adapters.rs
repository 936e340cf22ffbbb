//! Which kind of adapters a rank uses, if any: its RDMA ports, or a plug-in's devices.

use allfold_bootstrap::{Bootstrap, Result, TrafficClass};
use allfold_topology::{adapters, sysfs};
use serde::{Deserialize, Serialize};

use crate::{
    assignment::Seat,
    handshake::NewAttempt,
    plugin::{LocalPlugin, NoPlugin},
    rdma::{LocalPorts, RdmaOffer},
    traffic::Link,
    transport::Adapters,
};

/// What a rank tells the others of its adapters.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum AdapterOffer {
    Rdma(RdmaOffer),
    /// The name that the plug-in gives itself.
    Plugin(String),
}

impl AdapterOffer {
    /// Why two ranks cannot use their adapters together, if they cannot.
    pub(super) fn meets(&self, theirs: &Self) -> Result<(), &'static str> {
        match (self, theirs) {
            (Self::Rdma(ours), Self::Rdma(theirs)) if ours.meets(theirs) => Ok(()),
            (Self::Rdma(_), Self::Rdma(_)) => Err(
                "their RDMA ports have no kind of address in common (InfiniBand, IPv4, IPv6), or under NCCL_CROSS_NIC=0 no rail",
            ),
            (Self::Plugin(ours), Self::Plugin(theirs)) if ours == theirs => Ok(()),
            _ => Err("they do not use the same network plug-in"),
        }
    }
}

pub(super) enum LocalAdapters {
    Rdma(LocalPorts),
    Plugin(LocalPlugin),
}

impl LocalAdapters {
    /// A plug-in comes first if it was asked for, and otherwise serves where RDMA does not. The
    /// error is the reason why the rank has neither.
    pub(super) fn open(bootstrap: &Bootstrap, class: TrafficClass) -> Result<Self, String> {
        let (rank, config, seat) = (bootstrap.rank(), bootstrap.config(), Seat::of(bootstrap));
        if config.encryption.is_some() {
            return Err("the job encrypts its data, which an RDMA adapter would not".into());
        }
        // The other traffic classes would say the same.
        let warns = config.transports.tcp && class == TrafficClass::Collective;
        let mut plugin_failure = None;
        let mut plugin = || {
            let reason = match config.transports.plugin.then(|| LocalPlugin::open(config, &seat))? {
                Ok(plugin) => {
                    tracing::info!(rank, ?class, "the network plug-in is {plugin}");
                    return Some(Self::Plugin(plugin));
                }
                Err(NoPlugin::Failed(reason)) => reason,
                Err(NoPlugin::Absent) if config.plugin.is_preferred => {
                    "the loader finds no libnccl-net.so".into()
                }
                Err(NoPlugin::Absent) => return None,
            };
            if warns {
                tracing::warn!("rank {rank} goes on without a network plug-in: {reason}");
            }
            plugin_failure = Some(reason);
            None
        };
        if let Some(plugin) = config.plugin.is_preferred.then(&mut plugin).flatten() {
            return Ok(plugin);
        }
        let all = if config.transports.rdma { adapters(sysfs()) } else { Vec::new() };
        let reason =
            match config.transports.rdma.then(|| LocalPorts::open(&all, &config.rdma, &seat)) {
                Some(Ok(ports)) => {
                    tracing::info!(rank, ?class, "RDMA by {ports}");
                    return Ok(Self::Rdma(ports));
                }
                Some(Err(reason)) => reason,
                None => "it is turned off by ALLFOLD_TRANSPORT, NCCL_NET or NCCL_IB_DISABLE".into(),
            };
        if let Some(plugin) = (!config.plugin.is_preferred).then(plugin).flatten() {
            return Ok(plugin);
        }
        if warns && !all.is_empty() {
            tracing::warn!("rank {rank} uses TCP, not RDMA: {reason}");
        } else {
            tracing::debug!(rank, ?class, "no RDMA: {reason}");
        }
        Err(plugin_failure.map_or(reason.clone(), |why| format!("{why}; and {reason}")))
    }

    pub(super) fn offer(&self) -> AdapterOffer {
        match self {
            Self::Rdma(ports) => AdapterOffer::Rdma(ports.offer.clone()),
            Self::Plugin(plugin) => AdapterOffer::Plugin(plugin.name().into()),
        }
    }

    pub(super) fn link(&self) -> Link {
        match self {
            Self::Rdma(_) => Link::Rdma,
            Self::Plugin(_) => Link::Plugin,
        }
    }

    /// `peers` are those whose offers it meets.
    pub(super) fn start(
        self,
        bootstrap: &Bootstrap,
        peers: &[(u32, AdapterOffer)],
    ) -> Result<(NewAttempt, Box<dyn Adapters>)> {
        let offers = peers.iter().filter_map(|(peer, offer)| match offer {
            AdapterOffer::Rdma(offer) => Some((*peer, offer)),
            AdapterOffer::Plugin(_) => None,
        });
        match self {
            Self::Rdma(ports) => Ok(ports.start(bootstrap, offers)),
            Self::Plugin(plugin) => plugin.start(bootstrap),
        }
    }
}
