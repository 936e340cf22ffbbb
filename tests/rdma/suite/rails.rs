//! Jobs over several devices. Two linked guests run this test together, and each of their two
//! further cables is a rail: no packet gets from one to the other.

use std::{env, fs};

use allfold::{Communicator, ReduceOp};
use allfold_test_kit::{Job, Placement, Program, Rank, assert_contains};

use crate::{collectives::check_every_call, host::shell};

const LEN: usize = 150_000;

fn sent_on_rails() -> [u64; 2] {
    let read = |rail| fs::read_to_string(format!("/sys/class/net/eth{rail}/statistics/tx_bytes"));
    [1, 2].map(|rail| read(rail).unwrap().trim().parse().unwrap())
}

/// Sums with different numbers each time, and gives the bytes that each rail has carried for that.
fn sum(world: &Communicator, rounds: u32) -> [u64; 2] {
    let before = sent_on_rails();
    for round in 0..rounds {
        let mut values: Vec<u32> = (round..).take(LEN).collect();
        world.all_reduce_in_place(&mut values, ReduceOp::Sum).unwrap();
        assert!(values.into_iter().eq((round..).map(|it| 2 * it).take(LEN)));
    }
    let after = sent_on_rails();
    [0, 1].map(|rail| after[rail] - before[rail])
}

/// The argument is what the first guest does to its first rail, while data is on its way.
fn body(rank: &Rank) {
    let world = Communicator::from_env().unwrap();
    if rank.argument.is_empty() {
        return check_every_call(&world, &[1, 200_000]);
    }
    let [first, second] = sum(&world, 6);
    assert!(
        first < 3 * second && second < 3 * first,
        "the rails carried {first} and {second} bytes"
    );
    std::thread::scope(|scope| {
        if world.rank() == 0 {
            scope.spawn(|| shell(&rank.argument));
        }
        sum(&world, 12);
    });
    sum(&world, 2);
    let [first, second] = sum(&world, 2);
    assert!(
        first < 10_000 && second > 8 * LEN as u64,
        "the rails carried {first} and {second} bytes"
    );
    world.barrier().unwrap();
}

fn run(program: &Program, guest: usize, ranks: usize, argument: &str, port: u16) -> Job {
    let launch = (program.launch(Placement::Network, ranks, argument))
        .env("ALLFOLD_TRANSPORT", "shm,rdma")
        .env("ALLFOLD_LOG", "info")
        .env("ALLFOLD_ROOT", &format!("192.0.2.1:{port}"))
        .env("ALLFOLD_SECRET", "the guests share no home")
        .env("NCCL_SOCKET_IFNAME", "=eth0")
        .env("NCCL_IB_HCA", "^rxe0")
        .env("NCCL_IB_TIMEOUT", "16")
        .env("WORLD_SIZE", &(2 * ranks).to_string());
    let first = ranks * (guest - 1);
    let mut job = (0..ranks)
        .fold(launch, |it, rank| it.env_of(rank, "RANK", &(first + rank).to_string()))
        .start();
    job.finish();
    job
}

#[test]
fn jobs_stripe_over_rails_keep_to_them_and_outlive_one() {
    let program = Program::new(body);
    let guest: usize = env::var("RDMA_VM_NODE").expect("this needs two guests").parse().unwrap();
    for (rail, subnet) in [(1, "198.51.100"), (2, "203.0.113")] {
        shell(&format!(
            "echo 1 >/proc/sys/net/ipv4/conf/eth{rail}/arp_ignore
             ip address add {subnet}.{guest}/24 dev eth{rail}; ip link set eth{rail} mtu 4200 up
             rdma link add rxe{rail} type rxe netdev eth{rail}
             until grep -q ffff /sys/class/infiniband/rxe{rail}/ports/1/gids/1; do sleep 0.05; done"
        ));
    }

    // Each rank has a rail of its own, and needs its peer's to reach half of the others.
    let job = run(&program, guest, 2, "", 29_420);
    assert_contains(&job.log(0), &["RDMA by rxe1:1", "shm=1 rdma=2 tcp=0"]);
    assert_contains(&job.log(1), &["RDMA by rxe2:1", "shm=1 rdma=2 tcp=0"]);

    let silently = "ip rule add pref 1 iif eth1 ipproto udp blackhole";
    for (port, harm, mend) in
        [(29_421, silently, "ip rule del pref 1"), (29_422, "ip link set eth1 down", "true")]
    {
        let job = run(&program, guest, 1, harm, port);
        assert_contains(
            &job.log(0),
            &["gives up its path", "by rxe1:1, and carries on over another"],
        );
        shell(if guest == 1 { mend } else { "true" });
    }
    shell("rdma link delete rxe1; rdma link delete rxe2");
}
