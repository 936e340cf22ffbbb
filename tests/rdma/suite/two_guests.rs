//! Jobs across a cable. Two linked guests run this test together, each with two of the ranks.

use std::env;

use allfold::{Communicator, Group};

use crate::{
    collectives::check_every_call,
    harness::{Placement, Program, assert_contains},
    machine::{pinned_bytes, shell},
};

/// Drops the RoCE packets that arrive, without a word. TCP is not touched.
const CUT: &str = "ip rule add pref 1 iif eth0 ipproto udp blackhole";
const MEND: &str = "ip rule del pref 1";

#[test]
fn jobs_cross_the_cable_by_rdma_and_by_tcp_when_that_is_cut() {
    let program = Program::new(|_| {
        let world = Communicator::from_env().unwrap();
        match &*env::var("FABRIC").unwrap() {
            "sound" => {
                check_every_call(&world, &[1, 100_000, 1 << 20]);
                assert!(pinned_bytes() > 0);
            }
            _ => {
                // All links at once, so that the probes time out together.
                let (own, mut row, mut group) = ([world.rank() as u8], [9; 4], Group::new());
                for (peer, output) in row.chunks_mut(1).enumerate() {
                    group.send(&world, &own, peer).unwrap();
                    group.receive(&world, output, peer).unwrap();
                }
                group.run().unwrap();
                assert_eq!((row, pinned_bytes()), ([0, 1, 2, 3], 0));
            }
        }
    });
    let node: usize = env::var("RDMA_VM_NODE").expect("this needs two guests").parse().unwrap();
    let run = |fabric, port: u16| {
        let mut launch = program.launch(Placement::Network, 2, "").env("FABRIC", fabric);
        for (name, value) in [
            ("ALLFOLD_TRANSPORT", "auto"),
            ("ALLFOLD_LOG", "info"),
            ("ALLFOLD_ROOT", &format!("192.0.2.1:{port}")),
            ("NCCL_SOCKET_IFNAME", "=eth0"),
            ("WORLD_SIZE", "4"),
        ] {
            launch = launch.env(name, value);
        }
        for local in 0..2 {
            launch = launch.env_of(local, "RANK", &(2 * (node - 1) + local).to_string());
        }
        let mut job = launch.start();
        job.finish();
        job.log(0)
    };

    // The second guest gets a smaller MTU, and a table with a hole before its routable address.
    if node == 2 {
        shell(
            "ip link set eth0 mtu 1500; ip address del 192.0.2.2/24 dev eth0
             table=/sys/class/infiniband/rxe0/ports/1/gids
             while grep -q ffff:c000 $table/1; do sleep 0.05; done
             ip address add 169.254.0.1/32 dev eth0; ip address add 169.254.0.2/32 dev eth0
             ip address add 192.0.2.2/24 dev eth0
             until grep -q ffff:c000 $table/3; do sleep 0.05; done
             ip address del 169.254.0.2/32 dev eth0",
        );
    }
    let log = run("sound", 29_400);
    assert_contains(
        &log,
        &[&format!("GID {} (RoCE v2, 192.0.2.{node})", 2 * node - 1), "shm=1 rdma=2 tcp=0"],
    );
    assert!(!log.contains("WARN"), "{log}");

    shell(&format!("ip rule add pref 2 lookup local; ip rule del pref 0; {CUT}"));
    let log = run("cut", 29_401);
    shell(MEND);
    assert_contains(&log, &["uses TCP, not RDMA", "did not answer a probe"]);
}
