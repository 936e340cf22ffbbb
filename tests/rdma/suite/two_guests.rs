//! Jobs across a cable. Two linked guests run this test together, each with two of the ranks.

use std::{env, thread, time::Duration};

use allfold::{Communicator, Group};
use allfold_test_kit::{Job, Placement, Program, Rank, assert_contains};

use crate::{
    collectives::check_every_call,
    host::{pinned_bytes, shell},
};

/// Drops the RoCE packets that arrive, without a word. TCP is not touched.
const CUT: &str = "ip rule add pref 1 iif eth0 ipproto udp blackhole";
const MEND: &str = "ip rule del pref 1";

fn body(rank: &Rank) {
    let world = Communicator::from_env().unwrap();
    match &*rank.argument {
        "sound" => {
            check_every_call(&world, &[1, 400_000]);
            assert!(pinned_bytes() > 0);
        }
        "cut later" => loop {
            let outcome = world.barrier();
            rank.report("running", "");
            match outcome {
                Ok(()) => thread::sleep(Duration::from_millis(100)),
                Err(error) => return rank.report_error(&error),
            }
        },
        _ => {
            // All connections at once, so that the probes time out together.
            let (own, mut row, mut group) = ([world.rank() as u8], [9u8; 4], Group::new());
            for (peer, output) in row.chunks_mut(1).enumerate() {
                group.send(&world, &own, peer).unwrap();
                group.receive(&world, output, peer).unwrap();
            }
            group.run().unwrap();
            assert_eq!((row, pinned_bytes()), ([0, 1, 2, 3], 0));
        }
    }
}

fn start(program: &Program, guest: usize, fabric: &str, port: u16) -> Job {
    let first = 2 * (guest - 1);
    (program.launch(Placement::Network, 2, fabric))
        .env("ALLFOLD_TRANSPORT", "auto")
        .env("ALLFOLD_LOG", "info")
        .env("ALLFOLD_ROOT", &format!("192.0.2.1:{port}"))
        .env("ALLFOLD_SECRET", "the guests share no home")
        .env("NCCL_SOCKET_IFNAME", "=eth0")
        .env("WORLD_SIZE", "4")
        .env_of(0, "RANK", &first.to_string())
        .env_of(1, "RANK", &(first + 1).to_string())
        .start()
}

#[test]
fn jobs_cross_the_cable_by_rdma_and_notice_when_that_is_cut() {
    let program = Program::new(body);
    let guest: usize = env::var("RDMA_VM_NODE").expect("this needs two guests").parse().unwrap();

    // The second guest gets a smaller MTU, and a table with a hole before its routable address.
    if guest == 2 {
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
    let mut job = start(&program, guest, "sound", 29_400);
    job.finish();
    let (log, address) = (job.log(0), format!("GID {} (RoCE v2, 192.0.2.{guest})", 2 * guest - 1));
    assert_contains(&log, &[&address, "shm=1 rdma=2 tcp=0"]);
    assert!(!log.contains("WARN"), "{log}");

    let mut running = start(&program, guest, "cut later", 29_401);
    (0..2).for_each(|rank| _ = running.report("running", rank));
    shell(CUT);
    let mut job = start(&program, guest, "cut before", 29_402);
    job.finish();
    assert_contains(&job.log(0), &["uses TCP, not RDMA", "did not answer a probe"]);
    for rank in 0..2 {
        let error = running.error(rank);
        assert_eq!(error.kind, "Remote", "{error:?}");
        assert_contains(&error.message, &["lost its link to rank ", "over RDMA"]);
    }
    shell(MEND);
}
