//! The choices that a caller makes. This crate never reads the environment.

use std::{ops::RangeInclusive, time::Duration};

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
    /// Whether data over TCP is encrypted, as the control plane always is. RDMA is then not used.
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
}

impl Default for Transports {
    fn default() -> Self {
        Self { shm: true, tcp: true, rdma: true }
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
#[derive(Clone, Debug, Default, PartialEq, Eq)]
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
}
