//! The choices that a caller makes. This crate never reads the environment.

use std::{any::Any, ops::RangeInclusive, sync::Arc, time::Duration};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{InterfaceFilter, UniqueId, key::Key};

/// How a rank finds and talks to the others.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The transports that may carry data.
    pub transports: Transports,
    /// The network interfaces that may be used.
    pub interfaces: InterfaceFilter,
    /// The IP versions that may be used.
    pub family: Family,
    /// Whether all ranks are known to be on this host, so that only loopback is listened on.
    pub one_host: bool,
    /// Ranks whose host ids differ are treated as being on different hosts.
    pub host_id: Option<String>,
    /// The TCP ports that may be listened on; any free one if `None`.
    pub ports: Option<RangeInclusive<u16>>,
    /// The choice of RDMA device.
    pub rdma: RdmaConfig,
    /// The choice of network plug-in.
    pub plugin: PluginConfig,
    /// The rank's GPU, whose nearest adapters it takes.
    pub gpu: Option<RankGpu>,
    /// Whether data over TCP is encrypted, as the control plane always is. Adapters are then not used.
    pub encryption: Option<Encryption>,
    /// How long joining may take; for ever if `None`.
    pub join_timeout: Option<Duration>,
    /// Names and values that must be equal on all ranks, or joining fails on every one.
    pub agree: Vec<(String, String)>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            transports: Transports::default(),
            interfaces: InterfaceFilter::default(),
            family: Family::Any,
            one_host: false,
            host_id: None,
            ports: None,
            rdma: RdmaConfig::default(),
            plugin: PluginConfig::default(),
            gpu: None,
            encryption: None,
            join_timeout: Some(Duration::from_secs(30 * 60)),
            agree: Vec::new(),
        }
    }
}

/// A request to encrypt data. Connections between ranks need its key as well as the job's secret.
#[derive(Clone, Copy)]
pub struct Encryption(Key);

impl Encryption {
    /// `key` is the same on every rank, and may be empty.
    pub fn new(key: &[u8]) -> Self {
        Self(Key::from_secret(key))
    }

    pub(crate) fn key(&self) -> &[u8] {
        self.0.pre_shared()
    }

    /// Enough of a digest to tell the ranks that their keys differ, and too little to search by.
    pub(crate) fn describe(&self, id: &UniqueId) -> String {
        format!(
            "it on (key check {:04x})",
            u16::from_le_bytes(id.key().digest("check", &[self.key()]))
        )
    }
}

impl std::fmt::Debug for Encryption {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Encryption(..)")
    }
}

/// A set of transports. The default has them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transports {
    /// Shared memory.
    pub shm: bool,
    /// TCP.
    pub tcp: bool,
    /// InfiniBand or RoCE verbs.
    pub rdma: bool,
    /// One of NCCL's network plug-ins.
    pub plugin: bool,
}

impl Default for Transports {
    fn default() -> Self {
        Self { shm: true, tcp: true, rdma: true, plugin: true }
    }
}

/// IP versions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Family {
    /// Whichever works.
    #[default]
    Any,
    /// IPv4 only.
    V4,
    /// IPv6 only.
    V6,
}

impl Family {
    /// Whether an address is of these versions.
    pub fn allows(self, address: std::net::IpAddr) -> bool {
        self == Self::Any || (self == Self::V4) == address.is_ipv4()
    }
}

/// The choice of RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RdmaConfig {
    /// The devices and their ports, written as for `NCCL_IB_HCA`.
    pub devices: Option<String>,
    /// The entry of the GID table to use; chosen automatically if `None`.
    pub gid_index: Option<u32>,
    /// The IP version that a RoCE address must have, unless `gid_index` is given.
    pub address_family: Family,
    /// The range that a RoCE address must be in, unless `gid_index` is given.
    pub address_range: Option<IpNet>,
    /// The version of RoCE to use, 1 or 2, unless `gid_index` is given.
    pub roce_version: Option<u8>,
    /// The entry of the port's table of partition keys to use.
    pub partition_index: u16,
    /// The priority of packets on InfiniBand, or on a VLAN.
    pub service_level: u8,
    /// The IP traffic class of packets, by which RoCE fabrics pick their lossless queue.
    pub traffic_class: u8,
    /// A packet is sent again after 4.096 µs times 2 to this power, or never for 0.
    pub timeout: u8,
    /// How often it is sent again before its path is given up, at most 7.
    pub retries: u8,
    /// How many queue pairs join each two ports that data is striped over.
    pub queue_pairs: u8,
    /// Whether an adapter's writes to memory may pass each other on the PCI bus.
    pub relaxed_ordering: bool,
    /// Whether ports of different rails may talk to each other.
    pub crosses_rails: bool,
}

impl Default for RdmaConfig {
    fn default() -> Self {
        Self {
            devices: None,
            gid_index: None,
            address_family: Family::Any,
            address_range: None,
            roce_version: None,
            partition_index: 0,
            service_level: 0,
            traffic_class: 0,
            timeout: 20,
            retries: 6,
            queue_pairs: 1,
            relaxed_ordering: true,
            crosses_rails: true,
        }
    }
}

/// The choice of network plug-in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PluginConfig {
    /// The ones to try, written as for `NCCL_NET_PLUGIN`. With none, it is `libnccl-net.so`.
    pub names: Vec<String>,
    /// Whether it is used even where RDMA works.
    pub is_preferred: bool,
}

/// What the transports need of a rank's GPU.
#[derive(Clone)]
pub struct RankGpu {
    /// Its PCI address.
    pub address: String,
    /// Makes its context the calling thread's, until the result is dropped.
    pub enter: Arc<dyn Fn() -> Box<dyn Any> + Send + Sync>,
}

impl RankGpu {
    /// Calls the field of this name.
    pub fn enter(&self) -> Box<dyn Any> {
        (self.enter)()
    }
}

impl std::fmt::Debug for RankGpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RankGpu({})", self.address)
    }
}
