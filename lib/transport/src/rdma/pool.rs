//! A worker's open ports, memory that is registered with several of them, and its allowance of
//! locked memory.
//!
//! Wide rings, registered regions and further paths only save time. The allowance keeps them from
//! using up the locked-memory limit, which every new connection needs a little of.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

use allfold_bootstrap::RdmaConfig;
use allfold_os::lock;
use serde::{Deserialize, Serialize};

use super::{
    choice::Choice,
    paths::MOST_PORTS,
    verbs::{self, Access, Address, CompletionQueues, Device, Memory, MemoryRegion, Path, Remote},
    wire::Ring,
};

/// Enough for 16 peers in both directions.
const WIDE_RINGS: usize = 32;
/// Other traffic classes, communicators and libraries share the locked-memory limit.
const SHARE_OF_LIMIT: u64 = 8;
/// The keys of more would not fit a short message.
pub(super) const MOST_OPEN_PORTS: usize = 8;

pub(super) struct Port {
    pub(super) choice: Choice,
    pub(super) queues: Arc<CompletionQueues>,
}

impl Port {
    pub(super) fn open(choice: &Choice) -> verbs::Result<Self> {
        let queues = CompletionQueues::new(&Device::open(&choice.adapter.device)?)?;
        Ok(Self { choice: choice.clone(), queues })
    }

    /// From its best address of these kinds.
    pub(super) fn path(&self, reaches: u8, config: &RdmaConfig) -> Option<Path> {
        let (gid, adapter) = (self.choice.towards(reaches)?, &self.choice.adapter);
        let RdmaConfig { partition_index, service_level, traffic_class, timeout, retries, .. } =
            *config;
        Some(Path {
            port: adapter.port,
            gid_index: gid.index,
            address: Address { gid: gid.address.octets(), lid: adapter.lid },
            partition_index,
            service_level,
            traffic_class,
            timeout,
            retries,
        })
    }
}

/// What a peer needs to write into some memory, through each of its owner's ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Keys {
    address: u64,
    /// A bit for each port that has a key.
    ports: u16,
    keys: [u32; MOST_PORTS],
}

impl Keys {
    pub(super) fn remote(&self, port: usize, offset: usize) -> Option<Remote> {
        let key = *self.keys.get(port).filter(|_| self.ports >> port & 1 != 0)?;
        Some(Remote { address: self.address, key }.at(offset))
    }
}

#[derive(Clone, Copy, Default)]
struct Allowance {
    bytes: usize,
    wide_rings: usize,
}

/// One piece of memory, as each of several ports knows it.
pub(super) struct Registered {
    regions: Vec<(usize, MemoryRegion)>,
    spent: Allowance,
    left: Arc<Mutex<Allowance>>,
}

impl Registered {
    pub(super) fn on(&self, port: usize) -> Option<&MemoryRegion> {
        self.regions.iter().find(|(its, _)| *its == port).map(|(_, region)| region)
    }

    pub(super) fn keys(&self) -> Keys {
        let mut keys = Keys { address: 0, ports: 0, keys: [0; MOST_PORTS] };
        for (port, region) in &self.regions {
            Remote { address: keys.address, key: keys.keys[*port] } = region.remote();
            keys.ports |= 1 << port;
        }
        keys
    }

    pub(super) fn get(&self, range: Range<usize>) -> &[u8] {
        self.regions[0].1.get(range)
    }

    pub(super) fn get_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        self.regions[0].1.get_mut(range)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // A forked child may have caught the lock held.
        if self.regions.iter().any(|(_, region)| region.is_ours()) {
            let mut left = lock(&self.left);
            left.bytes += self.spent.bytes;
            left.wide_rings += self.spent.wide_rings;
        }
    }
}

pub(super) struct Pool {
    /// In the order of the rank's offer. Those that no peer needs are not open.
    pub(super) ports: Vec<Option<Port>>,
    pub(super) config: RdmaConfig,
    left: Arc<Mutex<Allowance>>,
}

impl Pool {
    pub(super) fn new(ports: Vec<Option<Port>>, config: &RdmaConfig) -> Self {
        let bytes = (verbs::locked_memory_limit().unwrap_or(u64::MAX) / SHARE_OF_LIMIT) as usize;
        let left = Arc::new(Mutex::new(Allowance { bytes, wide_rings: WIDE_RINGS }));
        Self { ports, config: config.clone(), left }
    }

    pub(super) fn open_ports(&self) -> impl Iterator<Item = (usize, &Port)> {
        self.ports.iter().enumerate().filter_map(|(place, port)| Some((place, port.as_ref()?)))
    }

    /// A ring that every connection needs, for its first port outside the allowance.
    pub(super) fn narrow_ring(
        &self,
        bytes: usize,
        port: usize,
        is_exposed: bool,
    ) -> verbs::Result<Registered> {
        let region = self.region(&Memory::new(bytes)?, port, is_exposed)?;
        let (spent, left) = (Allowance::default(), Arc::clone(&self.left));
        Ok(Registered { regions: vec![(port, region)], spent, left })
    }

    /// Registers such a ring with one more port, or says why not.
    pub(super) fn extend(
        &self,
        ring: &mut Registered,
        port: usize,
        is_exposed: bool,
    ) -> Result<(), String> {
        if ring.on(port).is_none() {
            let memory = ring.regions[0].1.memory().clone();
            let mut more = self.spend(&memory, &[port], is_exposed, 0)?;
            ring.spent.bytes += std::mem::take(&mut more.spent.bytes);
            ring.regions.push((port, more.regions.swap_remove(0).1));
        }
        Ok(())
    }

    /// A connection that gets no wide ring is slower, and no less right.
    pub(super) fn wide_ring(&self, ports: &[usize], is_exposed: bool) -> Option<Registered> {
        let memory = Memory::new(Ring::Wide.bytes()).map_err(|error| error.to_string());
        let ring = memory.and_then(|memory| self.spend(&memory, ports, is_exposed, 1));
        ring.inspect_err(|why| tracing::info!("an RDMA connection gets no wide ring: {why}")).ok()
    }

    /// Registers `memory` with every open port, or says why not.
    pub(super) fn register(&self, memory: &Memory, is_exposed: bool) -> Result<Registered, String> {
        let ports: Vec<_> = self.open_ports().map(|(place, _)| place).collect();
        self.spend(memory, &ports, is_exposed, 0)
    }

    fn region(
        &self,
        memory: &Memory,
        port: usize,
        is_exposed: bool,
    ) -> verbs::Result<MemoryRegion> {
        let device = &self.ports[port].as_ref().expect("a path's port is open").queues.device;
        MemoryRegion::new(
            device,
            memory,
            Access { is_exposed, is_relaxed: self.config.relaxed_ordering },
        )
    }

    fn spend(
        &self,
        memory: &Memory,
        ports: &[usize],
        is_exposed: bool,
        wide_rings: usize,
    ) -> Result<Registered, String> {
        // The kernel counts the pages for each device, and a GPU's not at all.
        let bytes = if memory.on_gpu.is_some() { 0 } else { memory.bytes * ports.len() };
        let mut left = lock(&self.left);
        if wide_rings > left.wide_rings {
            return Err(format!("this traffic class has made all {WIDE_RINGS}"));
        }
        if bytes > left.bytes {
            return Err(format!(
                "with {bytes} more bytes a traffic class would lock over 1/{SHARE_OF_LIMIT} of the \
                 locked-memory limit; raise `ulimit -l` (Docker: --ulimit memlock=-1)"
            ));
        }
        let regions = ports.iter().map(|&port| Ok((port, self.region(memory, port, is_exposed)?)));
        let regions = regions.collect::<verbs::Result<_>>().map_err(|error| error.to_string())?;
        left.bytes -= bytes;
        left.wide_rings -= wide_rings;
        Ok(Registered {
            regions,
            spent: Allowance { bytes, wide_rings },
            left: Arc::clone(&self.left),
        })
    }
}
