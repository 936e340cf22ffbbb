//! Which of a host's adapters this rank takes, be they RDMA ports or a plug-in's devices.

use allfold_bootstrap::Bootstrap;
use allfold_topology::{Assignment, Candidate, Client, Distance, Place, assign, gpus, sysfs};

/// Where a rank is on its host.
pub(crate) struct Seat {
    /// Its GPU and all GPUs of the host, if sysfs shows it.
    gpu: Option<(Place, Vec<Place>)>,
    /// How many ranks of its host come before it, and how many there are.
    turn: (usize, usize),
}

impl Seat {
    pub(crate) fn new(gpu: Option<&str>, turn: (usize, usize)) -> Self {
        let gpu = gpu.and_then(|address| Place::of_address(sysfs(), address));
        Self { gpu: gpu.map(|gpu| (gpu, gpus(sysfs()))), turn }
    }

    pub(crate) fn of(bootstrap: &Bootstrap) -> Self {
        let host = bootstrap.peer(bootstrap.rank()).host;
        let here = |end| (0..end).filter(|&rank| bootstrap.peer(rank).host == host).count();
        Self::new(
            bootstrap.config().gpu.as_ref().map(|gpu| &*gpu.address),
            (here(bootstrap.rank()), here(bootstrap.size())),
        )
    }

    pub(crate) fn assign(&self, candidates: &[Candidate]) -> Assignment {
        let by_turn = Client::Rank(self.turn.0, self.turn.1);
        assign(candidates, self.gpu.as_ref().map_or(by_turn, |(gpu, all)| Client::Gpu(gpu, all)))
    }

    /// How far its GPU is from an adapter. What is not known counts as farthest.
    pub(crate) fn distance(&self, adapter: Option<&Place>) -> Distance {
        self.gpu.as_ref().zip(adapter).map_or(Distance::Sys, |((gpu, _), it)| gpu.distance(it))
    }
}
