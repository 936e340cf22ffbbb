//! This host's side of RDMA: opening the port that a rank will use, and reporting on it.

use std::sync::Arc;

use allfold_bootstrap::{Bootstrap, Error, RdmaConfig, Result, TrafficClass};
use allfold_os::Descriptor;
use rustix::event::{EventfdFlags, eventfd};

use super::{
    ConnectionManager, Rdma,
    choice::{self, Choice, Reaches},
    connection::{PINNED_BYTES, RdmaConnection},
    inventory::{self, Adapter, Gid},
    pool::Pool,
    verbs::{self, Address, Device, Path},
};

/// An open port, on which one connection has been made and unmade to see that it can be done.
pub(crate) struct LocalPort {
    choice: Choice,
    pool: Arc<Pool>,
}

impl LocalPort {
    /// Opens a port, if this rank is allowed to and has peers that it is `needed` for. The error is
    /// the reason why it has none.
    pub(crate) fn open(
        bootstrap: &Bootstrap,
        class: TrafficClass,
        needed: bool,
    ) -> Result<Self, String> {
        let (rank, config) = (bootstrap.rank(), bootstrap.config());
        if config.encryption.is_some() {
            return Err("the job encrypts its data, which an RDMA adapter would not".into());
        }
        if !needed || !config.transports.rdma {
            return Err("it is turned off by ALLFOLD_TRANSPORT, NCCL_NET or NCCL_IB_DISABLE".into());
        }
        let (adapters, host) = (adapters(), bootstrap.peer(rank).host);
        // The other traffic classes would say the same.
        let warns =
            !adapters.is_empty() && config.transports.tcp && class == TrafficClass::Collective;
        let turn = (0..rank).filter(|&other| bootstrap.peer(other).host == host).count();
        let port = open(adapters, &config.rdma, turn);
        match &port {
            Ok(Self { choice, .. }) => tracing::info!(rank, ?class, "RDMA by {choice}"),
            Err(reason) if warns => tracing::warn!("rank {rank} uses TCP, not RDMA: {reason}"),
            Err(reason) => tracing::debug!(rank, ?class, "no RDMA: {reason}"),
        }
        port
    }

    /// The kinds of address that the port has.
    pub(crate) fn reaches(&self) -> Reaches {
        self.choice.reaches()
    }

    /// Starts to answer the handshakes of `peers`, each of which comes with the kinds of address
    /// that it shares with this port. The transport has no peer until it adopts one.
    pub(crate) fn start(
        self,
        bootstrap: &Bootstrap,
        class: TrafficClass,
        peers: &[(u32, Reaches)],
        on_refusal: impl FnMut(u32, &str) + Send + 'static,
    ) -> Result<(ConnectionManager, Rdma)> {
        let Self { choice, pool } = self;
        let paths = peers.iter().filter_map(|&(peer, reaches)| {
            Some((peer, path(&choice.adapter, choice.towards(reaches)?, &bootstrap.config().rdma)))
        });
        let rdma = Rdma::new(bootstrap, Arc::clone(&pool));
        Ok((ConnectionManager::start(bootstrap, class, pool, paths.collect(), on_refusal)?, rdma))
    }
}

fn path(adapter: &Adapter, gid: Gid, config: &RdmaConfig) -> Path {
    let address = Address { gid: gid.address.octets(), lid: adapter.lid };
    let RdmaConfig { partition_index, service_level, traffic_class, .. } = *config;
    Path {
        port: adapter.port,
        gid_index: gid.index,
        address,
        partition_index,
        service_level,
        traffic_class,
    }
}

fn adapters() -> Vec<Adapter> {
    inventory::read(inventory::SYSFS.as_ref())
}

/// Opens the best port that works. A container often sees more devices than it may open.
fn open(mut adapters: Vec<Adapter>, config: &RdmaConfig, turn: usize) -> Result<LocalPort, String> {
    let mut first_error = None;
    loop {
        let choice = match choice::choose(&adapters, config, turn) {
            Ok(choice) => choice,
            Err(refusal) => return Err(descriptor_shortage().or(first_error).unwrap_or(refusal)),
        };
        match try_out(&choice, config) {
            Ok(pool) => return Ok(LocalPort { choice, pool }),
            Err(error) => _ = first_error.get_or_insert(format!("{}: {error}", choice.adapter)),
        }
        adapters.retain(|adapter| *adapter != choice.adapter);
    }
}

fn try_out(choice: &Choice, config: &RdmaConfig) -> Result<Arc<Pool>, String> {
    let pool = Pool::new(Device::open(&choice.adapter.device).map_err(|error| error.to_string())?);
    RdmaConnection::new(&pool, path(&choice.adapter, choice.gids[0], config))?;
    Ok(pool)
}

/// A process that is short of descriptors sees no device, or an empty list from libibverbs.
fn descriptor_shortage() -> Option<String> {
    const NEEDED: usize = 4;
    let spare = (0..NEEDED).map(|_| Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC)));
    Some(
        Error::system("open an RDMA device", spare.collect::<Result<Vec<_>, _>>().err()?)
            .to_string(),
    )
}

/// What this host has for RDMA.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RdmaSurvey {
    /// A line for each port of each device: its speed and address, or why it would not be used.
    pub ports: Vec<String>,
    /// The port and address that a host's first rank would use, or why it would use none.
    pub choice: Result<String, String>,
    /// This process's `ulimit -l` in bytes, if it has one.
    pub locked_memory_limit: Option<u64>,
    /// The bytes that each connection locks at the least.
    pub locked_bytes_per_link: usize,
}

impl RdmaSurvey {
    /// Lists the ports, and opens the chosen one to see that it works. Sends nothing.
    pub fn new(config: &RdmaConfig) -> Self {
        let adapters = adapters();
        let line = |adapter| {
            choice::judge(adapter, config)
                .map_or_else(|refusal| format!("{adapter} {refusal}"), |choice| choice.to_string())
        };
        Self {
            ports: adapters.iter().map(line).collect(),
            choice: open(adapters.clone(), config, 0).map(|port| port.choice.to_string()),
            locked_memory_limit: verbs::locked_memory_limit(),
            locked_bytes_per_link: PINNED_BYTES,
        }
    }
}
