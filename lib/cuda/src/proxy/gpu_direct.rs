//! GPUDirect RDMA: buffers in the GPU's memory, which the adapters read and write.
//!
//! A registration can succeed while its writes vanish, as under ACS or an IOMMU. So a rank uses its
//! GPU's memory only once each of its adapters has written a word there that a kernel has seen, and
//! has read one that a kernel wrote.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use allfold_transport::{DeviceMemory, Worker};
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;

use super::MakeArena;
use super::arena::{Arena, Storage};
use crate::kernels::Kernels;
use crate::layout::{Endpoint, MAILBOX_PROOF, Probe};
use crate::memory::{Pinned, Region};
use crate::stream::OwnStream;
use crate::{Config, Gpu, Result};

/// What the proof moves through each adapter: a mailbox, as far as the probe's word.
const PART: usize = (MAILBOX_PROOF as usize + 4).next_multiple_of(64);
/// The first part is the source, and there is one more for each adapter.
const PARTS: usize = 17;

pub(crate) struct GpuDirect<'a> {
    pub gpu: &'a Gpu,
    pub kernels: &'a Kernels,
    pub stream: &'a OwnStream,
    pub config: &'a Config,
}

impl GpuDirect<'_> {
    /// A way to make arenas that every worker's adapters have proved, and the arena of the proof.
    pub(super) fn prove(&self, workers: &mut [Worker]) -> Option<(MakeArena, Arc<Arena>)> {
        let (rank, level) = (workers[0].bootstrap().rank(), self.config.gpu_direct_level);
        match workers[0].gpu_distance() {
            Ok(distance) if distance <= level => {}
            outcome => {
                let why = outcome.map_or_else(
                    |why| why,
                    |it| format!("its adapters are at {it}, beyond NCCL_NET_GDR_LEVEL={level}"),
                );
                tracing::info!("rank {rank} does without GPUDirect RDMA: {why}");
                return None;
            }
        }
        let has_dma_buf = self.gpu.attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == Some(1);
        let mut reasons = Vec::new();
        for (by_dma_buf, way) in
            [(true, "dma-buf"), (false, "nvidia-peermem")].into_iter().skip((!has_dma_buf).into())
        {
            let make = self.arenas(by_dma_buf);
            let proved = make(PARTS * PART).map(Arc::new).and_then(|arena| {
                workers
                    .iter_mut()
                    .try_for_each(|worker| self.try_out(&arena, worker))
                    .map(|()| arena)
            });
            match proved {
                Ok(arena) => {
                    tracing::info!("rank {rank} uses GPUDirect RDMA, by {way}");
                    return Some((make, arena));
                }
                Err(why) => reasons.push(format!("by {way}, {why}")),
            }
        }
        tracing::warn!(
            "rank {rank} sends through pinned host memory, which is slower, as GPUDirect RDMA does not work: {}",
            reasons.join("; ")
        );
        None
    }

    fn arenas(&self, by_dma_buf: bool) -> MakeArena {
        let (gpu, virtual_memory) = (self.gpu.clone(), self.config.virtual_memory);
        // From Hopper on, a kernel that has seen a later write sees an adapter's too, unless the two
        // come by different ways, as where the CPU has an NVLink of its own.
        let needs_flush =
            self.config.force_flush || gpu.architecture() < 90 || !cfg!(target_arch = "x86_64");
        Box::new(move |bytes| {
            // The driver exports whole pages of the GPU.
            let region = Region::private(&gpu, bytes.next_multiple_of(2 << 20), virtual_memory)?;
            let (address, bytes) = (region.address, region.bytes);
            let dma_buf = by_dma_buf.then(|| region.dma_buf(&gpu)).transpose()?;
            let memory =
                DeviceMemory { address, bytes, dma_buf, needs_flush, keeps: Box::new(region) };
            Ok(Arena {
                storage: Storage::Gpu(Arc::new(memory)),
                address: address.into(),
                memory: None,
            })
        })
    }

    fn try_out(&self, arena: &Arena, worker: &mut Worker) -> Result<()> {
        let refused = crate::Error::Refused;
        let (host, start) =
            (Pinned::new(self.gpu, PARTS * PART)?, arena.address.get().expect("it is a GPU's"));
        let (on_host, on_gpu) = (worker.register(host.mapping())?, arena.register(worker)?);
        let word = |part: usize| host.word(part * PART + MAILBOX_PROOF as usize);
        let probe = |part: usize, verdict: u64| {
            let mailbox = start + (part * PART) as u64;
            let probe = Probe { endpoint: Endpoint { inbox: mailbox, outbox: mailbox }, verdict };
            // SAFETY: the addresses outlive the synchronisation.
            unsafe { self.kernels.launch(&probe, 1, 1, self.stream.target()?) }?;
            self.stream.synchronize()
        };
        let mut copy = |from: allfold_transport::Region, to: allfold_transport::Region| {
            let (from, to) = (from.slice(0, PART)?, to.slice(PART, (PARTS - 1) * PART)?);
            // SAFETY: no kernel is using either.
            unsafe { worker.copy_by_adapters(from, to) }.map_err(refused)
        };
        // SAFETY: the arena is new.
        unsafe { self.stream.fill(*start, PARTS * PART, 0) }?;
        probe(0, 0)?;
        let adapters = copy(on_gpu, on_host)?;
        if !(1..=adapters).all(|part| word(part).swap(0, Acquire) == 1) {
            return Err(refused("an adapter does not read what a kernel has written".into()));
        }
        word(0).store(1, Release);
        copy(on_host, on_gpu)?;
        for part in 1..=adapters {
            probe(part, host.address + (part * PART) as u64 + u64::from(MAILBOX_PROOF))?;
            if word(part).load(Acquire) != 1 {
                return Err(refused("a kernel does not see what an adapter has written".into()));
            }
        }
        Ok(())
    }
}
