//! The one-shot and two-shot kernels get only plans that are proved, and that they would follow.

use allfold_fold::DataType;
use allfold_plan::simulator::{Links, Trial, prove};
use allfold_plan::{
    Algorithm, Call, Kernel, Kind, Lowering, Place, Plan, Profile, Request, Topology,
};

fn plans(algorithm: Algorithm, request: Request, topology: &Topology) -> Vec<Plan> {
    let plan = |rank| algorithm.plan(request, rank, topology, Profile::HOST.limits);
    (0..topology.ranks()).map(plan).collect()
}

fn request(kind: Kind, rank: u32) -> Request {
    Request::from(&Call { kind, rank, data_type: DataType::Float32, ..Call::BARRIER })
}

#[test]
fn every_plan_that_is_lowered_is_proved_and_its_ranks_fit_together() {
    use Kind::*;
    let kinds = [AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, AllToAll, Gather, Scatter];
    for (ranks, kind) in
        (1..=8).chain([12, 17, 72]).flat_map(|ranks| kinds.map(|kind| (ranks, kind)))
    {
        let topology = Topology::new(vec![0; ranks as usize]);
        let roots = (0..ranks).filter(|&root| ranks <= 8 || root == ranks - 1);
        for request in roots.map(|root| request(kind, root)) {
            let mut kernels = Vec::new();
            for algorithm in Algorithm::lowerable(kind, &topology) {
                let plans = plans(algorithm, request, &topology);
                for kernel in [Kernel::OneShot, Kernel::TwoShot] {
                    let Some(lowerings) = Lowering::of_all(kernel, kind, &plans) else { continue };
                    kernels.push(kernel);
                    let trial = Trial {
                        links: Links::Device,
                        count: 300,
                        in_place: false,
                        zero_copy: false,
                        reversed: false,
                    };
                    assert_eq!(prove(&plans, request, &topology, trial), Ok(()));
                    for (from, to) in (0..ranks).flat_map(|a| (0..ranks).map(move |b| (a, b))) {
                        let sent = lowerings[from as usize].sends >> to & 1;
                        let received = lowerings[to as usize].receives >> from & 1;
                        assert!(from == to || sent == received, "{algorithm}, {request:?}");
                    }
                }
            }
            assert!(kernels.contains(&Kernel::OneShot), "{request:?} among {ranks}");
            assert_eq!(kernels.contains(&Kernel::TwoShot), kind.reduces(), "{request:?}");
        }
    }
}

#[test]
fn scans_and_uneven_calls_are_left_to_the_interpreter() {
    let topology = Topology::new([0; 3]);
    for kind in Kind::ALL.into_iter().filter(|kind| kind.is_scan() || kind.is_uneven()) {
        for algorithm in Algorithm::lowerable(kind, &topology) {
            let plans = plans(algorithm, request(kind, 0), &topology);
            let lowered =
                [Kernel::OneShot, Kernel::TwoShot].map(|it| Lowering::of_all(it, kind, &plans));
            assert_eq!(lowered, [None, None], "{kind}");
        }
    }
}

#[test]
fn a_plan_that_differs_from_what_a_kernel_does_is_not_lowered() {
    let (topology, request) = (Topology::new([0; 3]), request(Kind::AllReduce, 0));
    let damages: [fn(&mut Plan); 5] = [
        |plan| {
            plan.steps
                .iter_mut()
                .filter(|it| it.sources.len() > 1)
                .for_each(|it| it.sources.swap(0, 2))
        },
        |plan| plan.steps[0].span.to -= 1,
        |plan| plan.steps[0].sources[0].place = Place::Input(1),
        |plan| plan.steps.last_mut().unwrap().destinations[0] = Place::Scratch,
        |plan| plan.steps.push(plan.steps[0].clone()),
    ];
    for (kernel, algorithm) in [
        (Kernel::OneShot, Algorithm::Tree { radix: 8 }),
        (Kernel::TwoShot, Algorithm::Tree { radix: 8 }),
        (Kernel::TwoShot, Algorithm::TwoShot { radix: 8 }),
    ] {
        let mut plans = plans(algorithm, request, &topology);
        let sound = plans[1].clone();
        assert!(Lowering::of_all(kernel, request.kind, &plans).is_some());
        for damage in damages {
            plans[1] = sound.clone();
            damage(&mut plans[1]);
            assert_eq!(Lowering::of_all(kernel, request.kind, &plans), None, "{:?}", plans[1]);
        }
    }
}
