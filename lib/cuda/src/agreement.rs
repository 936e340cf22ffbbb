//! What the ranks tell each other before they set up any memory, and what follows from it.

use std::collections::HashMap;

use allfold_bootstrap::Bootstrap;
use allfold_plan::Topology;
use bytemuck::Zeroable;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, CU_DEVICE_ATTRIBUTE_MPS_ENABLED,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};
use serde::{Deserialize, Serialize};

use crate::distance::{is_near, nvlinks};
use crate::geometry::{Geometry, Mode, Share};
use crate::launch::Claim;
use crate::layout::TurnBarrier;
use crate::{Config, Distance, Gpu, Result};

/// What a rank tells the others first. All zero if it has no GPU.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Offer {
    identity: [u8; 24],
    bus_id: String,
    multiprocessors: u32,
    cache_bytes: u32,
    /// The most ranks that it knows, from its other communicators, to run side by side on its GPU.
    sharers: u32,
    max_blocks: u32,
    p2p_level: Option<Distance>,
    virtual_memory: u32,
    /// Whether its process takes turns with others on its GPU, and can sleep meanwhile.
    can_sleep: u32,
}

/// Whether every rank says yes.
pub(crate) fn all(bootstrap: &Bootstrap, yes: bool) -> Result<bool> {
    Ok(!bootstrap.all_gather(&yes)?.contains(&false))
}

/// Which ranks share a host.
pub(crate) fn topology(bootstrap: &Bootstrap) -> Topology {
    Topology::new((0..bootstrap.size()).map(|rank| bootstrap.peer(rank).host))
}

/// What all ranks have agreed on.
pub(crate) struct Agreement {
    pub geometry: Geometry,
    /// The ranks of this machine whose GPUs are too far away to be mapped. `None` if no rank may map
    /// any.
    pub far: Option<Vec<u32>>,
    /// Whether the driver's virtual memory calls may be used.
    pub virtual_memory: bool,
    /// Whether there are several GPUs.
    pub spans_gpus: bool,
    /// This rank's claim on its own GPU.
    pub claim: Claim,
}

impl Agreement {
    /// `None` on every rank if any has no GPU.
    pub(crate) fn reach(
        bootstrap: &Bootstrap,
        gpu: Option<&Gpu>,
        config: &Config,
    ) -> Result<Option<Self>> {
        let offer = |gpu: &Gpu| -> Result<_> {
            let takes_turns = gpu.attribute(CU_DEVICE_ATTRIBUTE_MPS_ENABLED) == Some(0);
            Ok(Offer {
                identity: gpu.identity(bootstrap.peer(bootstrap.rank()).host)?,
                bus_id: gpu.bus_id()?,
                multiprocessors: gpu
                    .attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
                    .unwrap_or(1)
                    .max(1) as u32,
                cache_bytes: gpu.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE).unwrap_or(0) as u32,
                sharers: Claim::known_sharers(gpu),
                max_blocks: config.max_blocks.unwrap_or(u32::MAX),
                p2p_level: config.p2p_level,
                virtual_memory: config.virtual_memory.into(),
                can_sleep: (config.stream_waits
                    && takes_turns
                    && gpu.driver.wait_for_value.is_some())
                .into(),
            })
        };
        let offers = bootstrap.all_gather(&gpu.map_or(Ok(Offer::default()), offer)?)?;
        if offers.iter().any(|offer| offer.multiprocessors == 0) {
            return Ok(None);
        }
        let mut ranks_on: HashMap<_, u32> = HashMap::new();
        offers.iter().for_each(|offer| *ranks_on.entry(offer.identity).or_default() += 1);
        let everyone = |holds: fn(&allfold_bootstrap::PeerInfo) -> bool| {
            (0..bootstrap.size()).all(|rank| holds(bootstrap.peer(rank)))
        };
        let fits_the_turn_barrier =
            bootstrap.size() as usize <= TurnBarrier::zeroed().doorbells.len();
        let mode = if !everyone(|peer| peer.host == 0) {
            Mode::Networked
        } else if ranks_on.len() == 1
            && fits_the_turn_barrier
            && !everyone(|peer| peer.same_process)
            && offers.iter().all(|offer| offer.can_sleep != 0)
        {
            Mode::TimeSliced
        } else {
            Mode::Concurrent
        };
        let sharers = |offer: &Offer| match mode {
            Mode::TimeSliced => 1,
            _ => ranks_on[&offer.identity].max(offer.sharers),
        };
        let least = |value: &dyn Fn(&Offer) -> u32| offers.iter().map(value).min().unwrap_or(1);
        let share = Share {
            multiprocessors: least(&|offer| offer.multiprocessors / sharers(offer)),
            cache_bytes: least(&|offer| offer.cache_bytes / sharers(offer)),
        };
        let neighbours = topology(bootstrap).largest_domain();
        let geometry = Geometry::new(
            mode,
            [bootstrap.size(), neighbours],
            share,
            least(&|offer| offer.max_blocks),
        );
        let own = &offers[bootstrap.rank() as usize];
        let is_beside = |&rank: &u32| {
            bootstrap.peer(rank).same_process && offers[rank as usize].identity == own.identity
        };
        let claim = Claim {
            multiprocessors: own.multiprocessors,
            sharers: sharers(own),
            blocks: geometry.blocks,
            place: (0..bootstrap.rank()).filter(is_beside).count(),
            has_company: (0..bootstrap.size()).filter(is_beside).count() > 1,
        };
        let level = offers.iter().filter_map(|offer| offer.p2p_level).min();
        let far = (level != Some(Distance::Loc)).then(|| far_neighbours(bootstrap, &offers, level));
        let virtual_memory = least(&|offer| offer.virtual_memory) != 0;
        Ok(Some(Self { geometry, far, virtual_memory, spans_gpus: ranks_on.len() > 1, claim }))
    }
}

fn far_neighbours(bootstrap: &Bootstrap, offers: &[Offer], level: Option<Distance>) -> Vec<u32> {
    let (own, host) =
        (&*offers[bootstrap.rank() as usize].bus_id, bootstrap.peer(bootstrap.rank()).host);
    let neighbours = (0..bootstrap.size()).filter(|&rank| bootstrap.peer(rank).host == host);
    let gpus: Vec<_> = neighbours.clone().map(|rank| &*offers[rank as usize].bus_id).collect();
    let is_far = |&(place, _): &(usize, u32)| {
        !is_near(allfold_topology::sysfs(), [own, gpus[place]], level, || {
            nvlinks(own, &gpus)[place]
        })
    };
    neighbours.enumerate().filter(is_far).map(|(_, rank)| rank).collect()
}
