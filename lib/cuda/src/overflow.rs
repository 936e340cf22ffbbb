//! Making room for sends whose receiver, on this machine, has not called yet.
//!
//! Programs that send before they receive rely on NCCL's buffers, which are large. A mailbox holds
//! two messages a channel, so a send that is seen held up gets a ring behind them, which lasts until
//! the communicator is suspended or ends. `kernels/overflow.cuh` has the kernels' side.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use allfold_os::SharedMemory;

use crate::geometry::PAGE;
use crate::mapper::{Mapper, Shareable};
use crate::memory::{Pinned, Region};
use crate::status::StatusPage;
use crate::virtual_memory::Physical;
use crate::{Result, lock};

pub(crate) struct Overflow {
    mapper: Arc<Mapper>,
    status: Arc<StatusPage>,
    /// Of the rings for one peer.
    bytes: usize,
    /// Whether peers map this rank's virtual memory. If not, the rings are in host memory.
    on_device: bool,
    /// By peer: the rings' id once they are made, and their bytes if those are on the GPU.
    served: Mutex<HashMap<u32, Option<(u64, usize)>>>,
}

impl Overflow {
    pub(crate) fn new(
        mapper: &Arc<Mapper>,
        status: &Arc<StatusPage>,
        bytes: usize,
        on_device: bool,
    ) -> Arc<Self> {
        let (mapper, status) = (Arc::clone(mapper), Arc::clone(status));
        let bytes = bytes.next_multiple_of(PAGE as usize);
        Arc::new(Self { mapper, status, bytes, on_device, served: Mutex::default() })
    }

    /// Starts to make rings for the sends that are held up now. It does not call the driver.
    pub(crate) fn relieve(self: &Arc<Self>) {
        let bootstrap = &self.mapper.bootstrap;
        let is_near =
            |&peer: &u32| bootstrap.peer(peer).host == bootstrap.peer(bootstrap.rank()).host;
        for peer in self.status.held_up_sends().into_iter().filter(is_near) {
            match lock(&self.served).entry(peer) {
                Entry::Occupied(_) => continue,
                Entry::Vacant(place) => _ = place.insert(None),
            }
            let overflow = Arc::clone(self);
            self.mapper.run(move |mapped| match overflow.make(peer) {
                Ok((id, region)) => {
                    let device_bytes = region.mapping().map_or(0, |mapping| mapping.bytes);
                    lock(&overflow.served).insert(peer, Some((id, device_bytes)));
                    mapped.insert((overflow.mapper.bootstrap.rank(), id), region);
                }
                Err(error) => warn_of(peer, error),
            });
        }
    }

    pub(crate) fn device_bytes(&self) -> usize {
        lock(&self.served).values().flatten().map(|(_, bytes)| bytes).sum()
    }

    /// Frees the rings for `peer`, which hold no message. No kernel of either rank may be running.
    pub(crate) fn release(self: &Arc<Self>, peer: u32) -> Result<()> {
        let overflow = Arc::clone(self);
        self.status.set_overflow(peer, 0, 0);
        self.mapper.run_now(move |mapped| {
            if let Some((id, _)) = lock(&overflow.served).remove(&peer).flatten() {
                overflow.mapper.withdraw(peer, id);
                mapped.remove(&(overflow.mapper.bootstrap.rank(), id));
            }
            Ok(())
        })
    }

    fn make(&self, peer: u32) -> Result<(u64, Region)> {
        let gpu = &self.mapper.gpu;
        let offer = |memory: Shareable<'_>, region: Region| {
            let (status, address) = (Arc::downgrade(&self.status), region.address);
            let on_mapped = move |peer, at_peer| match status.upgrade() {
                Some(status) if at_peer != 0 => status.set_overflow(peer, address, at_peer),
                _ => warn_of(peer, "it cannot map the memory"),
            };
            tracing::info!("sends to rank {peer} get a buffer of {} bytes", self.bytes);
            Ok((self.mapper.offer([peer].into_iter(), memory, on_mapped)?, region))
        };
        if let Some(Ok(physical)) = self.on_device.then(|| Physical::new(gpu, self.bytes)) {
            return offer(Shareable::Device(&physical), physical.map()?.into());
        }
        let segment = SharedMemory::new(self.bytes)?;
        offer(Shareable::Host(&segment), Pinned::of_segment(gpu, &segment)?.into())
    }
}

fn warn_of(peer: u32, why: impl std::fmt::Display) {
    tracing::warn!(
        "sends to rank {peer} get no further buffer, and wait for their receives: {why}"
    );
}
