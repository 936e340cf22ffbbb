//! Planning for an executor that runs a call on several channels, between several domains.
//!
//! A channel has queues of its own, and takes every so-manyth round. More channels move data
//! faster within a host, but cut a short call into more network messages, and each needs buffers.
//! So the algorithm and the number of channels are chosen together. As in the [cost
//! model](crate::cost), every rank costs the first domain, and all choose alike.

mod load;

use std::collections::HashMap;
use std::sync::Arc;

use self::load::Load;
use crate::planner::variant_of;
use crate::{Algorithm, Call, Kind, Plan, Profile, Request, Schedule, Topology};

/// From this size on, a call's network messages are kept long even where the costs say otherwise,
/// since those know nothing of a large network's congestion.
const LARGE_CALL_BYTES: usize = 32 << 20;
const LONG_MESSAGE_BYTES: f64 = (128 << 10) as f64;
/// Buffers of this size have left every cache, and are taken to halve the speed.
const CACHE_BYTES: f64 = (128 << 20) as f64;
/// With this many rounds for each channel, a short last round does no harm.
const MANY_ROUNDS: usize = 4;

/// An executor's channels. The same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct Channels {
    /// How many there are.
    pub count: u32,
    /// How many threads work on the network. A channel and a peer are served by one.
    pub stripes: u32,
    /// The nanoseconds that one takes to read or write a byte.
    pub per_byte: f64,
    /// The network buffers that one call may use, unless a single channel needs more.
    pub buffer_budget: usize,
    /// The buffers that an end of a queue has for messages of this many bytes.
    pub buffer_bytes: fn(usize) -> usize,
}

/// How a call is dealt to the channels.
#[derive(Debug)]
pub struct Deal {
    /// One plan that all channels run, or one for each.
    pub plans: Vec<Arc<Plan>>,
    /// The most channels that it uses.
    pub channels: u32,
}

impl Deal {
    /// The schedule of a valid call that it was made for.
    pub fn schedule(&self, call: &Call) -> Schedule {
        schedule(&self.plans[0], call, self.channels)
    }
}

fn schedule(plan: &Plan, call: &Call, channels: u32) -> Schedule {
    let full = plan.schedule_in_full(call);
    match full.rounds >= MANY_ROUNDS * channels as usize {
        true => full,
        false => plan.schedule_across(call, channels as usize),
    }
}

struct Candidate {
    /// The first rank's, for what is the same on all.
    plan: Plan,
    /// By rank of the first domain, and then by channel if the channels' plans differ.
    loads: Vec<Vec<Load>>,
}

struct Estimate {
    nanoseconds: f64,
    buffer_bytes: usize,
    shortest_message: f64,
}

/// One rank's deals.
pub struct ChannelPlanner {
    rank: u32,
    topology: Topology,
    profile: Profile,
    channels: Channels,
    /// By kind and variant.
    candidates: HashMap<(Kind, usize), Vec<Candidate>>,
    /// By request, variant and size class.
    deals: HashMap<(Request, usize, u32), Arc<Deal>>,
    plans: HashMap<(Algorithm, Request), Arc<Plan>>,
}

impl ChannelPlanner {
    /// A planner for `rank`. All ranks must give the same topology, profile and channels.
    pub fn new(rank: u32, topology: Topology, profile: Profile, channels: Channels) -> Self {
        let (candidates, deals, plans) = Default::default();
        Self { rank, topology, profile, channels, candidates, deals, plans }
    }

    /// The deal for a valid collective call. Deals and their plans live as long as the planner.
    pub fn deal(&mut self, call: &Call) -> Arc<Deal> {
        // Ranks know different counts of an uneven call, which has one plan for all of them.
        let bytes = if call.kind.is_uneven() { LARGE_CALL_BYTES } else { call.block_bytes() };
        let key = (Request::from(call), variant_of(call), bytes.next_power_of_two().ilog2());
        if let Some(deal) = self.deals.get(&key) {
            return Arc::clone(deal);
        }
        let count = (1_usize << key.2).div_ceil(call.data_type.size());
        let deal = Arc::new(self.choose(&Call { count, ..*call }));
        let (kind, bytes, algorithm) = (call.kind, 1_u64 << key.2, deal.plans[0].algorithm);
        tracing::debug!(
            "rank {} plans {kind} of up to {bytes} bytes a block: {algorithm} on {} channels",
            self.rank,
            deal.channels
        );
        Arc::clone(self.deals.entry(key).or_insert(deal))
    }

    /// The nanoseconds that the cost model gives a valid even call, once every rank has started it.
    pub fn estimate(&mut self, call: &Call) -> f64 {
        if call.kind.is_point_to_point() {
            return self
                .profile
                .point_to_point(self.topology.is_mapped(self.rank, call.rank), call);
        }
        let (deal, variant) = (self.deal(call), variant_of(call));
        let is_chosen = |it: &&Candidate| it.plan.algorithm == deal.plans[0].algorithm;
        let chosen = self.candidates[&(call.kind, variant)].iter().filter(is_chosen);
        chosen
            .map(|it| it.estimate(call, deal.channels, &self.profile, &self.channels).nanoseconds)
            .sum()
    }

    #[cold]
    fn choose(&mut self, call: &Call) -> Deal {
        let Self { rank, topology, profile, channels, .. } = self;
        let (kind, request, variant) = (call.kind, Request::from(call), variant_of(call));
        let candidates = self.candidates.entry((kind, variant)).or_insert_with(|| {
            let candidate = |algorithm| {
                let request = Request { root: 0, ..request };
                Candidate::new(algorithm, request, 1 << (variant / 2), topology, profile, channels)
            };
            let algorithms = Algorithm::across_hosts(kind, topology, profile.widest_fold);
            algorithms.into_iter().map(candidate).collect()
        });
        let (read, written) = kind.blocks(true, topology.ranks());
        let is_large = read.max(written) as usize * call.block_bytes() >= LARGE_CALL_BYTES;
        let options = candidates
            .iter()
            .flat_map(|candidate| (1..=channels.count).map(move |count| (candidate, count)));
        let (.., algorithm, count) = options
            .map(|(candidate, count)| {
                let estimate = candidate.estimate(call, count, profile, channels);
                let excess = estimate.buffer_bytes.saturating_sub(channels.buffer_budget);
                let is_short = is_large && estimate.shortest_message < LONG_MESSAGE_BYTES;
                ((excess, is_short), estimate.nanoseconds, candidate.plan.algorithm, count)
            })
            .min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))
            .expect("every collective has an algorithm");
        let plan = |channel| {
            let algorithm = algorithm.for_channel(kind, channel);
            let build = || Arc::new(algorithm.plan(request, *rank, topology, profile.limits));
            Arc::clone(self.plans.entry((algorithm, request)).or_insert_with(build))
        };
        let plans = (0..turns(algorithm, kind, count)).map(plan).collect();
        Deal { plans, channels: count }
    }
}

/// How many different plans these channels run.
fn turns(algorithm: Algorithm, kind: Kind, channels: u32) -> u32 {
    if algorithm.for_channel(kind, 1) == algorithm { 1 } else { channels }
}

impl Candidate {
    fn new(
        algorithm: Algorithm,
        request: Request,
        widening: usize,
        topology: &Topology,
        profile: &Profile,
        channels: &Channels,
    ) -> Self {
        let plan = |rank, channel| {
            algorithm.for_channel(request.kind, channel).plan(
                request,
                rank,
                topology,
                profile.limits,
            )
        };
        let loads = topology.domains()[0].iter().map(|&rank| {
            let load = |channel| Load::of(&plan(rank, channel), rank, topology, widening);
            (0..turns(algorithm, request.kind, channels.count)).map(load).collect()
        });
        Self { plan: plan(0, 0), loads: loads.collect() }
    }

    fn estimate(
        &self,
        call: &Call,
        count: u32,
        profile: &Profile,
        channels: &Channels,
    ) -> Estimate {
        let (schedule, link) = (schedule(&self.plan, call, count), profile.queued);
        let used = schedule.rounds.min(count as usize);
        let (chunk, turns) = (
            schedule.chunk.min(schedule.count) * schedule.unit_bytes,
            schedule.rounds as f64 / used as f64,
        );
        let chunk = chunk as f64;
        let mut estimate =
            Estimate { nanoseconds: 0.0, buffer_bytes: 0, shortest_message: f64::INFINITY };
        let (mut slowest, mut of_domain) = (0.0_f64, 0.0);
        for loads in &self.loads {
            let loads = || loads.iter().cycle().take(used);
            let work = |load: &Load| {
                load.messages * link.per_message + load.network * chunk * link.per_byte
            };

            let stripes =
                loads().map(|load| load.peers).sum::<usize>().clamp(1, channels.stripes as usize);
            let network = loads().map(work).sum::<f64>() / stripes as f64;
            let moved = loads().map(|load| load.moved).fold(0.0, f64::max);
            slowest = slowest.max(network + moved * chunk * channels.per_byte);
            of_domain += loads().map(work).sum::<f64>();
            let ends = loads().flat_map(|load| &load.queue_ends);
            let buffers = ends.map(|share| (channels.buffer_bytes)((share * chunk) as usize)).sum();
            estimate.buffer_bytes = estimate.buffer_bytes.max(buffers);
            let shortest = loads().map(|load| load.shortest * chunk);
            estimate.shortest_message = shortest.fold(estimate.shortest_message, f64::min);
        }
        // A domain's ranks may share one adapter, which is taken to be several times as fast as one
        // thread that feeds it.
        let round = slowest + of_domain / 8.0;
        let round = round * (1.0 + estimate.buffer_bytes as f64 / CACHE_BYTES);
        // Only the first and the last hop can be within a domain, where they cost little.
        let local = if self.loads.len() > 1 { self.plan.hops.saturating_sub(1).min(2) } else { 0 };
        let hops = f64::from(self.plan.hops - local) + f64::from(local) / 8.0;
        // The first round passes through the stages one after another.
        let shortest =
            if estimate.shortest_message.is_finite() { estimate.shortest_message } else { 0.0 };
        let latency = hops * link.latency + (hops - 1.0).max(0.0) * shortest * link.per_byte;
        estimate.nanoseconds =
            turns * round + latency * if self.plan.pipelined { 1.0 } else { turns };
        estimate
    }
}
