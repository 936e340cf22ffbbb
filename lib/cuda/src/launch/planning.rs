//! Which plans a call runs, and between hosts the buffers that they need first.

use std::collections::HashMap;
use std::sync::Arc;

use allfold_bootstrap::Bootstrap;
use allfold_plan::{
    Call, ChannelPlanner, Deal, Lowering, Place, Planner, Schedule, Span, Step, Topology,
};

use crate::Result;
use crate::agreement::topology;
use crate::fabric::Fabric;
use crate::geometry::Geometry;
use crate::proxy::{Connector, Need};

pub(super) enum Planning {
    OneHost(Planners),
    Networked(Box<Networked>),
}

/// One for each size of message in use, since calls differ in how large theirs are best.
pub(super) struct Planners {
    made: Vec<(u32, Planner)>,
    rank: u32,
    topology: Topology,
    geometry: Geometry,
    maps_peers: bool,
}

impl Planners {
    #[inline]
    pub(super) fn of(&mut self, call: &Call) -> &mut Planner {
        let bytes = self.geometry.message_bytes(call);
        let index =
            self.made.iter().position(|it| it.0 == bytes).unwrap_or_else(|| self.add(bytes));
        &mut self.made[index].1
    }

    #[cold]
    fn add(&mut self, message_bytes: u32) -> usize {
        let profile = self.geometry.profile(message_bytes, self.maps_peers);
        self.made.push((message_bytes, Planner::new(self.rank, self.topology.clone(), profile)));
        self.made.len() - 1
    }
}

pub(super) struct Networked {
    pub planner: ChannelPlanner,
    connector: Connector,
    /// By the deal's address.
    served: HashMap<usize, Served>,
}

/// The launches of a deal that have their buffers, and the stripes that they use.
#[derive(Default)]
struct Served {
    channels: u32,
    chunk_bytes: usize,
    stripes: u32,
}

impl Planning {
    pub(super) fn new(bootstrap: &Bootstrap, geometry: &Geometry, fabric: &Fabric) -> Self {
        let (rank, topology) = (bootstrap.rank(), topology(bootstrap));
        let Some(proxy) = &fabric.proxy else {
            let (geometry, maps_peers) = (*geometry, fabric.is_all_on_gpus());
            return Self::OneHost(Planners {
                made: Vec::new(),
                rank,
                topology,
                geometry,
                maps_peers,
            });
        };
        let (profile, channels) = geometry.across_hosts(proxy.directory().1, proxy.over_tcp);
        let planner = ChannelPlanner::new(rank, topology, profile, channels);
        let connector = proxy.connector();
        Self::Networked(Box::new(Networked { planner, connector, served: HashMap::new() }))
    }

    #[inline]
    pub(super) fn lowering(&mut self, call: &Call) -> Option<Lowering> {
        match self {
            Self::OneHost(planners) => planners.of(call).lowering(call),
            Self::Networked(_) => None,
        }
    }

    pub(super) fn estimate(&mut self, call: &Call) -> f64 {
        match self {
            Self::OneHost(planners) => planners.of(call).estimate(call),
            Self::Networked(networked) => networked.planner.estimate(call),
        }
    }

    #[inline]
    pub(super) fn connector(&mut self) -> Option<&mut Connector> {
        match self {
            Self::OneHost(_) => None,
            Self::Networked(networked) => Some(&mut networked.connector),
        }
    }
}

impl Networked {
    /// Gives the deal's queues to other hosts their buffers, for a launch on so many channels whose
    /// chunks have at most so many bytes, and has the proxy expect that launch.
    pub(super) fn serve(
        &mut self,
        deal: &Arc<Deal>,
        schedule: &Schedule,
        (channels, chunk_bytes): (u32, usize),
        is_captured: bool,
    ) -> Result<()> {
        let served = self.served.entry(Arc::as_ptr(deal).addr()).or_default();
        if served.channels < channels || served.chunk_bytes < chunk_bytes {
            let (channels, chunk_bytes) =
                (served.channels.max(channels), served.chunk_bytes.max(chunk_bytes));
            let needs: Vec<_> = needs(deal, schedule, (channels, chunk_bytes)).collect();
            *served = Served { channels, chunk_bytes, stripes: self.connector.provide(&needs)? };
        }
        self.connector.summon(served.stripes, is_captured);
        Ok(())
    }
}

fn needs(
    deal: &Deal,
    schedule: &Schedule,
    (channels, chunk_bytes): (u32, usize),
) -> impl Iterator<Item = Need> {
    let align = schedule.align * schedule.unit_bytes;
    let of_step = move |channel: u32, step: &Step| {
        let part = chunk_bytes * (step.span.to - step.span.from) as usize;
        let units = part.div_ceil(Span::ONE as usize).next_multiple_of(align) / schedule.unit_bytes;
        let need = move |(place, form, sends)| match place {
            Place::Peer(peer, track) => {
                let (queue, bytes) = (2 * channel + track as u32, units * schedule.bytes_of(form));
                Some(Need { peer, queue, channel, sends, bytes })
            }
            _ => None,
        };
        step.operands().filter_map(need).collect::<Vec<_>>()
    };
    let plans = (0..channels).zip(deal.plans.iter().cycle());
    plans
        .flat_map(move |(channel, plan)| plan.steps.iter().flat_map(move |it| of_step(channel, it)))
}

#[cfg(test)]
mod tests {
    use allfold_fold::DataType;
    use allfold_plan::Kind;

    use super::*;
    use crate::geometry::{Mode, Share, network_buffer_bytes};
    use crate::launch::private_layout;

    const MIB: usize = 1 << 20;

    /// For the rank that has the most of each: its GPU and pinned memory, its shortest network
    /// message and the least that it can have in flight.
    fn figures(call: &Call, [ranks, per_host]: [u32; 2], over_tcp: bool) -> [usize; 3] {
        let geometry = Geometry::new(Mode::Networked, [ranks, per_host], Share::H100, u32::MAX);
        let (profile, channels) = geometry.across_hosts(1, over_tcp);
        let topology = Topology::new((0..ranks).map(|rank| rank / per_host));
        let mut worst = [0, usize::MAX, usize::MAX];
        for rank in [0, ranks / 3, ranks - 1] {
            let deal = ChannelPlanner::new(rank, topology.clone(), profile, channels).deal(call);
            let schedule = deal.schedule(call);
            let wanted = (deal.channels, schedule.chunk * schedule.unit_bytes);
            let mut ends = HashMap::new();
            for need in
                needs(&deal, &schedule, wanted).filter(|it| !topology.is_mapped(rank, it.peer))
            {
                let bytes = ends.entry((need.peer, need.queue, need.sends)).or_insert(0);
                *bytes = need.bytes.max(*bytes);
                worst[1] = worst[1].min(need.bytes);
            }
            let buffers: usize = ends.values().map(|&it| 2 * network_buffer_bytes(it)).sum();
            let in_flight = ends.iter().filter(|(end, _)| end.2).map(|(_, bytes)| 2 * bytes).sum();
            // The directory, the mailboxes, the status page and what is left of the last arena.
            let rest = 7 * MIB;
            let memory = geometry.inbox_bytes(per_host)
                + private_layout(&geometry)[6] as usize
                + buffers
                + rest;
            (worst[0], worst[2]) = (worst[0].max(memory), worst[2].min(in_flight));
            let widest =
                deal.plans.iter().flat_map(|it| &it.steps).map(|it| it.places().count()).max();
            assert!(widest < Some(256), "{widest:?}");
        }
        worst
    }

    #[test]
    fn large_calls_keep_long_messages_and_bounded_memory_up_to_4096_ranks() {
        let placements =
            [[2, 1], [9, 1], [8, 4], [64, 8], [96, 6], [200, 8], [1024, 4], [4096, 8], [4096, 1]];
        let kinds = [Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter];
        for (index, placement) in placements.into_iter().enumerate() {
            for (kind, data_type) in kinds
                .map(|it| (it, DataType::Bfloat16))
                .into_iter()
                .chain([(Kind::AllReduce, DataType::Float32)])
            {
                // A block of a size that is no power of two, and holds a long message.
                let bytes = if kind == Kind::AllReduce {
                    1000 * MIB
                } else {
                    (1000 * MIB / placement[0] as usize).max(9 * MIB)
                };
                let call =
                    Call { kind, data_type, count: bytes / data_type.size(), ..Call::BARRIER };
                let [memory, shortest, in_flight] = figures(&call, placement, index % 2 == 0);
                let case = format!(
                    "{kind} of {data_type} at {placement:?}: {memory} {shortest} {in_flight}"
                );
                println!("{case}");
                assert!(
                    memory <= 128 * MIB || kind != Kind::AllReduce && memory <= 160 * MIB,
                    "{case}"
                );
                assert!(shortest >= 128 << 10 && in_flight >= MIB, "{case}");
            }
        }
    }
}
