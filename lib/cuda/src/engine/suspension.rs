//! Giving an idle communicator's memory back, and taking it again at the same addresses.
//!
//! Graphs hold those addresses. So the addresses stay reserved, and what the memory held, sends that
//! have not been received among it, waits in ordinary host memory.

use std::os::fd::AsFd;

use allfold_bootstrap::Bootstrap;

use super::{Engine, Parts};
use crate::fabric::{Fabric, Medium};
use crate::launch::Launcher;
use crate::memory::Region;
use crate::virtual_memory::{Mapping, Physical};
use crate::{Error, Result, lock};

/// The bytes of GPU memory that a communicator has allocated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// Those that a suspension gives back, or has given back.
    pub suspendable: usize,
    /// Those that it keeps.
    pub persistent: usize,
}

/// The place of a rank of this machine among the fabric's inboxes.
fn place(bootstrap: &Bootstrap, rank: u32) -> usize {
    (0..rank).filter(|&lower| bootstrap.peer(lower).host == bootstrap.peer(rank).host).count()
}

/// The virtual memory that this rank has allocated, its inbox first.
pub(super) fn own_mappings<'a>(
    bootstrap: &Bootstrap,
    fabric: &'a Fabric,
    launcher: &'a Launcher,
) -> impl Iterator<Item = &'a Mapping> + use<'a> {
    let inbox = fabric.regions.get(place(bootstrap, bootstrap.rank()));
    inbox.into_iter().chain([&launcher.private]).filter_map(Region::mapping)
}

impl Engine {
    /// Its GPU memory.
    pub fn memory_use(&self) -> MemoryUse {
        let Parts { device_bytes, suspendable_bytes, overflow, fabric, .. } = &*self.parts;
        MemoryUse {
            suspendable: suspendable_bytes + overflow.device_bytes(),
            persistent: device_bytes - suspendable_bytes
                + fabric.proxy.as_ref().map_or(0, |it| it.device_bytes()),
        }
    }

    /// Gives its memory back. Collective, for ranks that are all idle. A refusal changes nothing.
    pub fn suspend(&self) -> Result<()> {
        let (parts, _inside) = (&*self.parts, self.gpu().enter()?);
        let Parts { bootstrap, fabric, gpu, .. } = parts;
        let launcher = lock(&parts.launcher);
        let own: Vec<_> = own_mappings(bootstrap, fabric, &launcher).collect();
        let room = own.iter().map(|mapping| {
            let mut room = Vec::new();
            room.try_reserve_exact(mapping.bytes).ok().map(|()| room)
        });
        let mut saved = unless_any_lacks(
            bootstrap,
            room.collect::<Option<Vec<_>>>(),
            "host memory to suspend",
        )?;
        for (mapping, bytes) in own.iter().zip(&mut saved) {
            bytes.resize(mapping.bytes, 0);
            // SAFETY: the mapping is as long.
            unsafe { parts.service.read(mapping.address, bytes) }?;
        }
        for peer in (0..bootstrap.size()).filter(|&peer| parts.status.has_overflow(peer)) {
            if !launcher.has_unread_overflow(peer, fabric.endpoints[peer as usize])? {
                parts.overflow.release(peer)?;
            }
        }
        parts.retired.settle();
        // The last copy serves until the memory is back.
        self.tally();
        parts.recorder.allow_copies(gpu, false)?;
        let all = fabric.regions.iter().chain([&launcher.private]);
        all.filter_map(Region::mapping).try_for_each(Mapping::vacate)?;
        *lock(&parts.saved) = saved;
        drop(launcher);
        // An inbox is free once every rank has let it go.
        bootstrap.barrier()?;
        let mut unpinned = Ok(());
        parts.tenant.unless_busy(|| unpinned = parts.set_pinned(false));
        unpinned
    }

    /// Undoes [`suspend`](Self::suspend). Collective. A refusal changes nothing.
    pub fn resume(&self) -> Result<()> {
        let (parts, _inside) = (&*self.parts, self.gpu().enter()?);
        let Parts { bootstrap, fabric, gpu, .. } = parts;
        let launcher = lock(&parts.launcher);
        let own: Vec<_> = own_mappings(bootstrap, fabric, &launcher).collect();
        let made: Option<Vec<_>> = own.iter().map(|it| Physical::new(gpu, it.bytes).ok()).collect();
        let made = unless_any_lacks(bootstrap, made, "GPU memory to resume")?;
        for ((mapping, physical), bytes) in
            own.iter().zip(&made).zip(std::mem::take(&mut *lock(&parts.saved)))
        {
            mapping.occupy(physical)?;
            // SAFETY: the bytes came from this mapping.
            unsafe { parts.service.write(mapping.address, &bytes) }?;
        }
        if fabric.medium == Medium::VirtualMemory {
            let mut mapped = Ok(());
            bootstrap.pass_round(made[0].export()?.as_fd(), &mut |rank, file| {
                let inbox = fabric.regions[place(bootstrap, rank)].mapping();
                if let Some(inbox) = inbox.filter(|_| rank != bootstrap.rank() && mapped.is_ok()) {
                    mapped =
                        Physical::import(gpu, file, inbox.bytes).and_then(|it| inbox.occupy(&it));
                }
                Ok(())
            })?;
            mapped?;
        }
        parts.set_pinned(true)?;
        parts.recorder.allow_copies(gpu, true)?;
        Ok(bootstrap.barrier()?)
    }
}

impl Parts {
    /// For the mailboxes and buffers in host memory.
    fn set_pinned(&self, pinned: bool) -> Result<()> {
        let mailboxes = self.fabric.regions.iter().filter_map(Region::pinned);

        let rings = self.relay_rings.get().map(|rings| &rings.0);
        mailboxes.chain(rings).try_for_each(|it| it.set_pinned(pinned))?;
        self.fabric.proxy.iter().try_for_each(|proxy| proxy.set_pinned(pinned))?;
        self.mapper.run_now(move |mapped| {
            mapped.values().filter_map(Region::pinned).try_for_each(|it| it.set_pinned(pinned))
        })
    }
}

/// Collective. Refuses on every rank if any has not got `what` it needs.
fn unless_any_lacks<T>(bootstrap: &Bootstrap, ours: Option<T>, what: &str) -> Result<T> {
    match (bootstrap.all_gather(&ours.is_some())?.iter().position(|has| !has), ours) {
        (None, Some(ours)) => Ok(ours),
        (rank, _) => {
            let who = bootstrap.describe(rank.map_or(bootstrap.rank(), |rank| rank as u32));
            Err(Error::Refused(format!("{who} has too little free {what}; nothing has changed")))
        }
    }
}
