//! Setting up the mailboxes between all ranks, which they do together.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use allfold_bootstrap::Bootstrap;
use allfold_os::SharedMemory;
use bytemuck::Zeroable;

use crate::agreement::{Agreement, all};
use crate::geometry::{Geometry, Mode, PAGE};
use crate::kernels::Kernels;
use crate::layout::{BLANK, Endpoint, Probe, WAYS};
use crate::mapper::Mapper;
use crate::memory::{Pinned, Region};
use crate::proxy::{GpuDirect, Proxy};
use crate::stream::OwnStream;
use crate::virtual_memory::Physical;
use crate::{Config, Gpu, Result, ipc};

/// How many bytes of sends to one peer NCCL 2.32 takes before their receives, and at most over
/// NVLink.
const BUFFERED: u32 = 8 << 20;
const BUFFERED_BETWEEN_GPUS: u32 = 128 << 20;

/// Where the mailboxes between the ranks of one machine are, but for the pairs that are [`Apart`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    VirtualMemory,
    Ipc,
    Host,
}

/// This rank's links, with whatever keeps their memory in place.
pub(crate) struct Fabric {
    pub endpoints: Vec<Endpoint>,
    pub medium: Medium,
    pub apart: Apart,
    /// The GPU memory that this rank's inbox takes.
    pub device_bytes: usize,
    /// Where this rank's multicast buffer is, as each rank sees it. All 0 if there is none.
    pub multicast_buffer: [u64; WAYS as usize],
    pub turn_barrier: Option<Arc<Pinned>>,
    /// Cells in each [overflow ring](crate::overflow).
    pub overflow_depth: u32,
    pub proxy: Option<Proxy>,
    /// The inboxes of this machine's ranks in their order, if they are in GPU memory, and then the
    /// mailboxes in host memory.
    pub regions: Vec<Region>,
}

/// The ranks of this host. An inbox has a mailbox for each of them but its owner, then the
/// multicast buffer.
struct Neighbours<'a> {
    bootstrap: &'a Bootstrap,
    gpu: &'a Gpu,
    kernels: &'a Kernels,
    stream: &'a OwnStream,
    ranks: Vec<u32>,
    own: u32,
    geometry: Geometry,
}

/// The neighbours' inboxes in rank order, ours among them. One that is not mapped is empty.
type Inboxes = Vec<Region>;

/// The pairs of neighbours that do not reach each other's GPU memory, and so use the host's.
#[derive(Clone, Default)]
pub(crate) struct Apart {
    /// Those that this rank is in.
    pub peers: BTreeSet<u32>,
    /// How many the job has.
    pairs: usize,
}

impl Apart {
    /// These pairs, and those of each rank with the peers that it names. Collective.
    fn and(&self, bootstrap: &Bootstrap, peers: impl IntoIterator<Item = u32>) -> Result<Self> {
        let named =
            bootstrap.all_gather(&self.peers.iter().copied().chain(peers).collect::<Vec<_>>())?;
        let pairs = (0..).zip(named).flat_map(|(rank, peers)| {
            peers.into_iter().map(move |peer| (peer.min(rank), peer.max(rank)))
        });
        let (pairs, own): (BTreeSet<(u32, u32)>, _) = (pairs.collect(), bootstrap.rank());
        let peers = pairs
            .iter()
            .filter(|(a, b)| own == *a || own == *b)
            .map(|(a, b)| a + b - own)
            .collect();
        Ok(Self { peers, pairs: pairs.len() })
    }

    /// Whether no two neighbours are left that could use GPU memory.
    fn is_total(&self, bootstrap: &Bootstrap) -> bool {
        let mut hosts: Vec<_> =
            (0..bootstrap.size()).map(|rank| bootstrap.peer(rank).host).collect();
        hosts.sort_unstable();
        let all = hosts.chunk_by(u32::eq).map(|ranks| ranks.len() * (ranks.len() - 1) / 2);
        self.pairs > 0 && self.pairs == all.sum::<usize>()
    }
}

impl Fabric {
    pub(crate) fn build(
        mapper: &Arc<Mapper>,
        agreement: &Agreement,
        kernels: &Kernels,
        stream: &OwnStream,
        config: &Config,
    ) -> Result<Self> {
        let (bootstrap, gpu) = (&mapper.bootstrap, &mapper.gpu);
        let (geometry, own) = (agreement.geometry, bootstrap.rank());
        let is_near = |&rank: &u32| bootstrap.peer(rank).host == bootstrap.peer(own).host;
        let ranks = (0..bootstrap.size()).filter(is_near).collect();
        let neighbours = Neighbours { bootstrap, gpu, kernels, stream, ranks, own, geometry };
        let mut endpoints = vec![Endpoint::zeroed(); bootstrap.size() as usize];
        let mapped = agreement
            .far
            .as_ref()
            .map(|far| neighbours.map_device_inboxes(far, agreement.virtual_memory));
        let (medium, mut regions, apart) = match mapped.transpose()?.flatten() {
            Some(mapped) => mapped,
            None => (
                Medium::Host,
                Vec::new(),
                Apart { peers: neighbours.peers().collect(), pairs: usize::MAX },
            ),
        };
        for peer in neighbours.peers().filter(|peer| !apart.peers.contains(peer)) {
            endpoints[peer as usize] = neighbours.endpoint(&regions, peer);
        }
        let device_bytes = regions.get(neighbours.place(own)).map_or(0, |inbox| inbox.bytes);
        let mut multicast_buffer = Default::default();
        if apart.pairs == 0 {
            multicast_buffer = neighbours.multicast_buffer(&regions)?;
        } else {
            regions.extend(neighbours.map_host_mailboxes(&apart, &mut endpoints)?);
        }
        let turn_barrier = (geometry.mode == Mode::TimeSliced).then(|| {
            let turn_barrier =
                share(bootstrap, PAGE as usize)?.swap_remove(0).ok_or_else(unshared)?;
            Pinned::of_shared(gpu, &turn_barrier, 0, PAGE as usize).map(Arc::new)
        });
        let turn_barrier = turn_barrier.transpose()?;
        let proxy = (geometry.mode == Mode::Networked)
            .then(|| {
                Proxy::start(
                    mapper,
                    geometry.queues(),
                    geometry.first_point_to_point_queue(),
                    &GpuDirect { gpu, kernels, stream, config },
                )
            })
            .transpose()?;
        let between_gpus = agreement.spans_gpus && apart.pairs == 0;
        let overflow_depth =
            geometry.overflow_depth(if between_gpus { BUFFERED_BETWEEN_GPUS } else { BUFFERED });
        Ok(Self {
            endpoints,
            medium,
            apart,
            device_bytes,
            multicast_buffer,
            turn_barrier,
            overflow_depth,
            proxy,
            regions,
        })
    }

    /// Whether every two neighbours of the job have their mailboxes in GPU memory.
    pub(crate) fn is_all_on_gpus(&self) -> bool {
        self.apart.pairs == 0
    }

    /// Whether they can also map any further virtual memory of each other.
    pub(crate) fn shares_virtual_memory(&self) -> bool {
        self.is_all_on_gpus() && self.medium == Medium::VirtualMemory
    }
}

impl Neighbours<'_> {
    fn peers(&self) -> impl Iterator<Item = u32> {
        self.ranks.iter().copied().filter(|&rank| rank != self.own)
    }

    fn place(&self, rank: u32) -> usize {
        self.ranks.partition_point(|&other| other < rank)
    }

    fn inbox_bytes(&self) -> usize {
        self.geometry.inbox_bytes(self.ranks.len() as u32).max(PAGE as usize)
    }

    /// Where in the inbox of `reader` the mailbox of `writer` starts.
    fn offset(&self, reader: u32, writer: u32) -> usize {
        (self.place(writer) - usize::from(reader < writer)) * self.geometry.mailbox_bytes()
    }

    fn endpoint(&self, inboxes: &Inboxes, peer: u32) -> Endpoint {
        let mailbox = |reader, writer| {
            inboxes[self.place(reader)].address + self.offset(reader, writer) as u64
        };
        Endpoint { inbox: mailbox(self.own, peer), outbox: mailbox(peer, self.own) }
    }

    fn multicast_buffer(&self, inboxes: &Inboxes) -> Result<[u64; WAYS as usize]> {
        let mut multicast_buffer = [0; WAYS as usize];
        if self.geometry.multicast_buffer_bytes() > 0 {
            let offset = (self.ranks.len() - 1) * self.geometry.mailbox_bytes();
            let here: [u64; WAYS as usize] =
                std::array::from_fn(|rank| inboxes.get(rank).map_or(0, |inbox| inbox.address));
            for (multicast_buffer, seen) in
                multicast_buffer.iter_mut().zip(self.bootstrap.all_gather(&here)?)
            {
                *multicast_buffer = seen[self.own as usize] + offset as u64;
            }
        }
        Ok(multicast_buffer)
    }

    /// `None` on every rank if no two neighbours reach each other's inboxes.
    fn map_device_inboxes(
        &self,
        far: &[u32],
        virtual_memory: bool,
    ) -> Result<Option<(Medium, Inboxes, Apart)>> {
        let far = Apart::default().and(self.bootstrap, far.iter().copied())?;
        if far.is_total(self.bootstrap) {
            return Ok(None);
        }
        let shared = if virtual_memory { self.share_virtual_memory(&far)? } else { None };
        let (medium, (inboxes, unmapped)) = match shared {
            Some(shared) if shared.1.pairs == far.pairs => (Medium::VirtualMemory, shared),
            shared => match (shared, self.share_by_ipc(&far)?) {
                (Some(shared), by_ipc) if shared.1.pairs <= by_ipc.1.pairs => {
                    (Medium::VirtualMemory, shared)
                }
                (_, by_ipc) => (Medium::Ipc, by_ipc),
            },
        };
        let apart = self.prove(&inboxes, &unmapped)?;
        Ok((!apart.is_total(self.bootstrap)).then_some((medium, inboxes, apart)))
    }

    fn clear(&self, inbox: &Region) -> Result<()> {
        // SAFETY: it is new, and no peer has it yet.
        unsafe { self.stream.fill(inbox.address, self.inbox_bytes(), 0) }?;
        let vectors = self.geometry.vectors() as usize..self.geometry.slots() as usize;
        for peer in self.peers().filter(|_| !vectors.is_empty()) {
            let start = self.offset(self.own, peer) + vectors.start;
            // SAFETY: the range is part of it.
            unsafe { self.stream.fill(inbox.address + start as u64, vectors.len(), BLANK) }?;
        }
        self.stream.synchronize()
    }

    fn share_virtual_memory(&self, far: &Apart) -> Result<Option<(Inboxes, Apart)>> {
        let made = Physical::new(self.gpu, self.inbox_bytes())
            .and_then(|physical| Ok((Region::from(physical.map()?), physical.export()?)))
            .inspect_err(|error| tracing::info!("cannot share virtual memory: {error}"));
        if let Ok((inbox, _)) = &made {
            self.clear(inbox)?;
        }
        let sizes =
            self.bootstrap.all_gather(&made.as_ref().map_or(0, |(inbox, _)| inbox.bytes as u64))?;
        let (Ok((inbox, file)), false) = (made, sizes.contains(&0)) else { return Ok(None) };
        let mut mapped = vec![(self.own, Ok(inbox))];
        self.bootstrap.pass_round(file.as_fd(), &mut |rank, file| {
            if rank != self.own && !far.peers.contains(&rank) {
                let physical = Physical::import(self.gpu, file, sizes[rank as usize] as usize);
                mapped.push((rank, physical.and_then(|physical| physical.map()).map(Region::from)));
            }
            Ok(())
        })?;
        self.in_order(mapped, far).map(Some)
    }

    fn share_by_ipc(&self, far: &Apart) -> Result<(Inboxes, Apart)> {
        let (inbox, handle) = ipc::export(self.gpu, self.inbox_bytes())?;
        self.clear(&inbox)?;
        let handles = self.bootstrap.all_gather(&handle)?;
        let import = |peer: u32| {
            let same_process = self.bootstrap.peer(peer).same_process;
            (peer, ipc::import(self.gpu, handles[peer as usize], self.inbox_bytes(), same_process))
        };
        let near = self.peers().filter(|peer| !far.peers.contains(peer));
        self.in_order(near.map(import).chain([(self.own, Ok(inbox))]).collect(), far)
    }

    /// Collective.
    fn in_order(
        &self,
        mapped: Vec<(u32, Result<Region>)>,
        far: &Apart,
    ) -> Result<(Inboxes, Apart)> {
        let mut inboxes: Inboxes = self.ranks.iter().map(|_| Region::new(0, 0, ())).collect();
        let mut unmapped = Vec::new();
        for (rank, inbox) in mapped {
            match inbox {
                Ok(inbox) => inboxes[self.place(rank)] = inbox,
                Err(error) => {
                    tracing::info!("cannot map the GPU memory of rank {rank}: {error}");
                    unmapped.push(rank);
                }
            }
        }
        Ok((inboxes, far.and(self.bootstrap, unmapped)?))
    }

    /// Adds the pairs whose kernels do not really reach each other. Under ACS or an IOMMU a mapping
    /// can succeed while its writes vanish.
    fn prove(&self, inboxes: &Inboxes, unmapped: &Apart) -> Result<Apart> {
        let mapped = || self.peers().filter(|peer| !unmapped.peers.contains(peer));
        let verdicts = Pinned::new(self.gpu, 4 * self.ranks.len())?;
        let probe = |checks: bool| {
            for peer in mapped() {
                let verdict =
                    if checks { verdicts.address + 4 * self.place(peer) as u64 } else { 0 };
                let probe = Probe { endpoint: self.endpoint(inboxes, peer), verdict };
                // SAFETY: the addresses outlive the synchronisation.
                unsafe { self.kernels.launch(&probe, 1, 1, self.stream.target()?) }?;
            }
            self.stream.synchronize()
        };
        probe(false)?;
        all(self.bootstrap, true)?;
        probe(true)?;
        let lost =
            || mapped().filter(|&peer| verdicts.word(4 * self.place(peer)).load(Acquire) == 0);
        if let Some(peer) = lost().next() {
            tracing::warn!(
                "the GPUs of rank {} and {} map each other's memory, but data does not get through, as \
                 happens under ACS or an IOMMU. It goes through host memory instead, which is slower",
                self.own,
                self.bootstrap.describe(peer)
            );
        }
        unmapped.and(self.bootstrap, lost())
    }

    fn map_host_mailboxes(&self, apart: &Apart, endpoints: &mut [Endpoint]) -> Result<Vec<Region>> {
        let (inboxes, mut regions) = (share(self.bootstrap, self.inbox_bytes())?, Vec::new());
        let mut pin = |reader: u32, writer| -> Result<u64> {
            let inbox = inboxes[reader as usize].as_ref().ok_or_else(unshared)?;
            let (offset, bytes) = (self.offset(reader, writer), self.geometry.mailbox_bytes());
            let mailbox = Region::from(Pinned::of_shared(self.gpu, inbox, offset, bytes)?);
            let address = mailbox.address;
            regions.push(mailbox);
            Ok(address)
        };
        for &peer in &apart.peers {
            endpoints[peer as usize] =
                Endpoint { inbox: pin(self.own, peer)?, outbox: pin(peer, self.own)? };
        }
        Ok(regions)
    }
}

/// Makes a segment, and maps those of all ranks on this machine.
fn share(bootstrap: &Bootstrap, bytes: usize) -> Result<Vec<Option<Arc<SharedMemory>>>> {
    Ok(bootstrap
        .share(&SharedMemory::new(bytes)?)?
        .into_iter()
        .map(|segment| segment.map(Arc::new))
        .collect())
}

fn unshared() -> crate::Error {
    allfold_bootstrap::Error::Invalid("a rank on this machine did not share its memory".into())
        .into()
}
