//! The simulator proves every algorithm, and is itself shown to catch broken ones.

use allfold_fold::DataType;
use allfold_plan::simulator::{Flaw, Links, Traffic, Trial, prove};
use allfold_plan::{
    Algorithm, Call, Kind, Limits, Place, Plan, Planner, Profile, Request, Topology,
};

const TRIAL: Trial =
    Trial { links: Links::Host, count: 64, in_place: false, zero_copy: false, reversed: false };

/// Limits so tight that a short call takes several rounds and fills every queue.
fn limits(ranks: u32) -> Limits {
    let round_bytes = 64 * ranks.next_power_of_two() as usize;
    Limits {
        message_bytes: 64,
        network_partial_bytes: 96,
        round_bytes,
        scratch_bytes: 8 * round_bytes,
        align_bytes: 8,
    }
}

fn plans(algorithm: Algorithm, request: Request, topology: &Topology, limits: Limits) -> Vec<Plan> {
    (0..topology.ranks()).map(|rank| algorithm.plan(request, rank, topology, limits)).collect()
}

fn placed(ranks: u32, domain_of: impl Fn(u32) -> u32) -> Topology {
    Topology::new((0..ranks).map(domain_of))
}

fn call(kind: Kind, count: usize, data_type: DataType) -> Call {
    Call { kind, count, data_type, ..Call::BARRIER }
}

/// Proves every algorithm of every collective, with roots and options that vary with the rank count.
fn prove_all(domain_of: impl Fn(u32, u32) -> u32) {
    for ranks in 1..=64 {
        let topology = placed(ranks, |rank| domain_of(rank, ranks));
        // An uneven call has the plan of an even one, which is proved for every number of ranks.
        for kind in Kind::ALL.into_iter().filter(|kind| !kind.is_uneven() || ranks <= 17) {
            let on_the_host = Algorithm::candidates(kind, &topology, 64);
            let mut on_channels = Algorithm::across_hosts(kind, &topology, 16);
            on_channels.retain(|it| topology.domains().len() > 1 && !on_the_host.contains(it));
            for (index, &algorithm) in (0..).zip(on_the_host.iter().chain(&on_channels)) {
                let runs_on_the_host = on_the_host.contains(&algorithm);
                let algorithm = algorithm.for_channel(kind, (ranks * 7 + index * 3) % 16);
                let root = if kind.has_root() { (ranks * 5 / 7 + index) % ranks } else { 0 };
                let request = Request {
                    kind,
                    root,
                    premultiplied: kind.reduces() && (ranks + index) % 3 == 0,
                };
                let plans = plans(algorithm, request, &topology, limits(ranks));
                // Five rounds and a short one, where a round is as long as the limits allow.
                let chunk = plans[0].schedule(&call(kind, 1 << 20, DataType::Bfloat16)).chunk;
                for (links, flip) in [(Links::Host, false), (Links::Device, true)] {
                    let links = if runs_on_the_host { links } else { Links::Device };
                    let count =
                        if flip && ranks % 4 == 1 { ranks as usize % 7 } else { 5 * chunk + 3 };
                    let (in_place, zero_copy) = (flip == (ranks % 2 == 0), flip == (ranks % 4 < 2));
                    let trial = Trial { links, count, in_place, zero_copy, reversed: flip };
                    let proof = prove(&plans, request, &topology, trial);
                    assert_eq!(
                        proof,
                        Ok(()),
                        "{algorithm}, {request:?}, {trial:?}, domains {:?}",
                        topology.domains()
                    );
                }
            }
        }
    }
}

#[test]
fn one_domain() {
    prove_all(|_, _| 0);
}

#[test]
fn a_domain_per_rank() {
    prove_all(|rank, _| rank);
}

#[test]
fn consecutive_domains() {
    prove_all(|rank, ranks| rank / [4, 6, 8][ranks as usize / 4 % 3]);
}

#[test]
fn scattered_and_uneven_domains() {
    prove_all(
        |rank, ranks| if ranks % 2 == 0 { rank % 3 } else { (rank * rank / 11 + rank / 5) % 7 },
    );
}

/// A chunk that falls just short of full has the longest last share.
#[test]
fn every_length_keeps_within_its_messages_and_its_scratch() {
    for (ranks, per_domain) in [(2, 2), (4, 2), (6, 3), (8, 4)] {
        let (topology, limits) =
            (placed(ranks, |rank| rank / per_domain), Limits { align_bytes: 16, ..limits(ranks) });
        let request = Request::from(&call(Kind::AllReduce, 0, DataType::Float32));
        for algorithm in Algorithm::across_hosts(request.kind, &topology, 16) {
            let plans = plans(algorithm, request, &topology, limits);
            for count in 1..300 {
                let proof = prove(
                    &plans,
                    request,
                    &topology,
                    Trial { count, links: Links::Device, ..TRIAL },
                );
                assert_eq!(proof, Ok(()), "{algorithm} of {count} among {ranks}");
            }
        }
    }
}

#[test]
fn a_thousand_ranks() {
    let limits = Limits { message_bytes: 4096, network_partial_bytes: 4096, ..limits(1024) };
    for topology in [placed(1024, |rank| rank / 8), placed(1000, |rank| rank / 6)] {
        for (kind, algorithm, count) in [
            (Kind::AllReduce, Algorithm::Tree { radix: 8 }, 3),
            (Kind::AllReduce, Algorithm::TwoShot { radix: 8 }, 4099),
            (Kind::Broadcast, Algorithm::Relay { fan_out: 2, by_domain: true }, 5000),
            (Kind::Scan, Algorithm::Tree { radix: 8 }, 3),
            (Kind::ExclusiveScan, Algorithm::Tree { radix: 8 }, 3),
        ] {
            let request = Request { kind, root: 0, premultiplied: false };
            let plans = plans(algorithm, request, &topology, limits);
            assert_eq!(
                prove(&plans, request, &topology, Trial { count, in_place: true, ..TRIAL }),
                Ok(()),
                "{algorithm}"
            );
        }
    }
}

#[test]
fn broken_plans_are_caught() {
    let request = Request { kind: Kind::AllReduce, root: 0, premultiplied: false };
    let topology = placed(3, |_| 0);
    let broken = |trial, damage: fn(&mut Plan)| {
        let mut plans = plans(Algorithm::Tree { radix: 8 }, request, &topology, limits(3));
        plans.iter_mut().for_each(damage);
        prove(&plans, request, &topology, trial).unwrap_err()
    };
    assert!(matches!(
        broken(TRIAL, |plan| plan.steps[1].sources.swap(1, 2)),
        Flaw::WrongResult { .. }
    ));
    assert!(matches!(broken(TRIAL, |plan| drop(plan.steps.remove(0))), Flaw::Deadlock { .. }));
    assert!(matches!(broken(TRIAL, |plan| plan.steps[0].span.to /= 2), Flaw::BadMessage { .. }));
    assert!(matches!(
        broken(TRIAL, |plan| plan.steps[1].destinations[0] = Place::Scratch),
        Flaw::ScratchOverrun { .. }
    ));
    assert!(matches!(broken(TRIAL, |plan| plan.steps[1].stage = 2), Flaw::OutOfStep { .. }));
    let zero_copy = Trial { in_place: true, zero_copy: true, ..TRIAL };
    assert!(matches!(
        broken(zero_copy, |plan| plan.zero_copy_in_place = true),
        Flaw::WrongResult { .. }
    ));
}

#[test]
fn an_uneven_plan_that_mixes_up_its_blocks_is_caught() {
    let request = Request { kind: Kind::UnevenAllToAll, root: 0, premultiplied: false };
    let topology = placed(3, |_| 0);
    let mut plans = plans(Algorithm::Direct, request, &topology, limits(3));
    plans[0].steps[0].sources[0].place = Place::Input(2);
    assert_eq!(prove(&plans, request, &topology, TRIAL), Err(Flaw::BadMessage { from: 0, to: 1 }));
}

#[test]
fn large_calls_cross_the_network_as_little_as_the_order_allows() {
    let bytes = 256 << 20;
    for (per_domain, data_type, of_a_ring) in
        [(8, DataType::Float32, 1.0), (8, DataType::Bfloat16, 1.5), (6, DataType::Float32, 1.5)]
    {
        let topology = placed(16 * per_domain, |rank| rank / per_domain);
        let traffic = Traffic::of(
            &call(Kind::AllReduce, bytes / data_type.size(), data_type),
            &topology,
            Profile::HOST,
        );
        assert!(
            traffic.domain_bytes as f64 <= of_a_ring * 2.0 * bytes as f64 * 1.02,
            "{per_domain} {data_type}: {traffic:?}"
        );
    }
    let topology = placed(128, |rank| rank / 8);
    for kind in [Kind::AllGather, Kind::ReduceScatter] {
        let traffic =
            Traffic::of(&call(kind, bytes / 4 / 128, DataType::Float32), &topology, Profile::HOST);
        assert!(traffic.domain_bytes <= bytes as u64, "{kind}: {traffic:?}");
    }
}

#[test]
fn small_calls_take_few_hops_and_connections() {
    for topology in [placed(256, |rank| rank / 8), placed(257, |rank| rank)] {
        for kind in [Kind::AllReduce, Kind::Reduce, Kind::Broadcast, Kind::Barrier] {
            let traffic = Traffic::of(&call(kind, 2, DataType::Float32), &topology, Profile::HOST);
            assert!(traffic.hops <= 8 && traffic.connections <= 32, "{kind}: {traffic:?}");
        }
    }
}

#[test]
fn small_calls_of_few_ranks_are_plain_for_as_long_as_they_take_one_round() {
    for topology in [placed(1, |_| 0), placed(2, |rank| rank), placed(7, |_| 0)] {
        let mut planner = Planner::new(0, topology, Profile::HOST);
        for kind in Kind::ALL.into_iter().take_while(|kind| !kind.is_point_to_point()) {
            for data_type in [DataType::Bfloat16, DataType::Float64] {
                let plan = planner.plan(&call(kind, 0, data_type));
                let counts = Vec::from_iter(1..1 << 18);
                let plain = counts.partition_point(|count| plan.is_plain(count * data_type.size()));
                let rounds = |count| plan.schedule(&call(kind, count, data_type)).rounds;
                assert_eq!([plain, plain + 1].map(rounds), [1, 2], "{kind} of {data_type}");
            }
        }
    }
}

#[test]
fn sixteen_ranks_of_a_domain_exchange_in_fours_up_to_1_kib() {
    let mut planner = Planner::new(0, placed(16, |_| 0), Profile::HOST);
    let mut algorithm =
        |count| planner.plan(&call(Kind::AllReduce, count, DataType::Float32)).algorithm;
    assert_eq!([2, 256].map(&mut algorithm), [Algorithm::Tree { radix: 4 }; 2]);
    assert_ne!(algorithm(512), Algorithm::Tree { radix: 4 });
}
