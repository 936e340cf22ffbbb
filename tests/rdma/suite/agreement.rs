//! When one end cannot use RDMA, both use TCP and say why; or fail, if TCP is not allowed.

use std::{fs, thread, time::Duration};

use allfold::{Communicator, Group};
use allfold_test_kit::{Case, Job, Launch, Placement, Program, Rng, assert_contains};

use crate::host::{limit_locked_memory, pinned_bytes};

const CONNECTION_BYTES: usize = 264 << 10;

/// All ranks talk to each other, and report how many connections they pin. The argument is rank 1's
/// locked-memory limit.
fn program() -> Program {
    Program::new(|rank| {
        if let (1, Ok(limit)) = (rank.rank, rank.argument.parse()) {
            limit_locked_memory(limit);
        }
        let work = |world: Communicator| {
            let own = [rank.rank as u8; 50_000];
            let (mut received, mut group) = (vec![[9u8; 50_000]; rank.size], Group::new());
            for (peer, output) in received.iter_mut().enumerate() {
                group.send(&world, &own, peer)?;
                group.receive(&world, output, peer)?;
            }
            group.run()?;
            assert!(received.iter().zip(0..).all(|(bytes, peer)| *bytes == [peer; 50_000]));
            rank.report("connections", pinned_bytes() / CONNECTION_BYTES);
            // A quicker rank's collective would add a link before it is counted.
            while (0..rank.size)
                .any(|other| rank.folder.peek(&format!("connections-{other}")).is_none())
            {
                world.status()?;
                thread::sleep(Duration::from_millis(10));
            }
            let mut random = Rng::with_seed(5);
            (0..6).try_for_each(|_| {
                Case::random(&mut random, rank.size, 1 << 18)
                    .run(&world)
                    .map(|right| assert!(right))
            })?;
            world.barrier()
        };
        if let Err(error) = rank.try_join(Communicator::builder()).and_then(work) {
            rank.report_error(&error);
        }
    })
}

/// Runs three ranks to a good end, and gives the number of RDMA connections of each.
fn succeed(launch: Launch) -> (Job, [usize; 3]) {
    let mut job = launch.env("ALLFOLD_TRANSPORT", "rdma,tcp").start();
    job.finish();
    (0..3).for_each(|rank| assert_eq!(job.folder.peek(&format!("error-{rank}")), None));
    let connections = [0, 1, 2].map(|rank| job.report("connections", rank).parse().unwrap());
    (job, connections)
}

/// Rank 1 has no RDMA, for a reason that holds these `words`.
fn expect_fall_back(launch: Launch, words: &[&str]) {
    let (job, connections) = succeed(launch);
    assert_eq!(connections, [1, 0, 1]);
    for rank in 0..3 {
        assert_contains(&job.log(rank), &[&format!("WARN rank {rank} uses TCP, not RDMA")]);
        assert_contains(&job.log(rank), words);
    }
}

fn expect_refusal(launch: Launch, words: &[&str]) {
    let mut job = launch.env("ALLFOLD_TRANSPORT", "rdma").start();
    for rank in 0..3 {
        let message = job.error(rank).message;
        assert_contains(&message, &["ALLFOLD_TRANSPORT", "at rank 1, "]);
        assert_contains(&message, words);
    }
}

#[test]
fn rdma_is_preferred_and_the_settings_steer_it() {
    let launch = program().launch(Placement::Network, 3, "").env("ALLFOLD_LOG", "info");
    let launch = launch.env("NCCL_IB_HCA", "=mlx5_0,rxe0:1").env("NCCL_IB_TC", "106");
    // The others follow rank 1 to its link-local IPv6 address.
    let (job, connections) =
        succeed(launch.env("NCCL_IB_SL", "3").env_of(1, "NCCL_IB_GID_INDEX", "0"));
    assert_eq!(connections, [2; 3]);
    assert_contains(&job.log(0), &["RDMA by rxe0:1", "(RoCE v2, 192.0.2."]);
    assert_contains(&job.log(1), &["RDMA by rxe0:1", "GID 0 (RoCE v2, fe80::"]);
    assert!(!job.log(0).contains("WARN"));
}

#[test]
fn a_rank_that_is_told_not_to_use_rdma_gets_tcp() {
    let launch = program().launch(Placement::Network, 3, "");
    let (job, connections) = succeed(launch.env_of(1, "NCCL_IB_DISABLE", "1"));
    assert_eq!(connections, [1, 0, 1]);
    assert_contains(&job.log(0), &["at rank 1, ", "NCCL_IB_DISABLE"]);
    assert!(!job.log(1).contains("WARN"));
}

#[test]
fn a_rank_whose_settings_match_nothing_gets_tcp_or_an_error() {
    let program = program();
    let launch = |name, value| program.launch(Placement::Network, 3, "").env_of(1, name, value);
    expect_fall_back(launch("NCCL_IB_HCA", "^rxe"), &["rxe0:1 is ruled out by NCCL_IB_HCA=^rxe"]);
    expect_refusal(launch("NCCL_IB_GID_INDEX", "9"), &["nothing at NCCL_IB_GID_INDEX=9"]);
}

#[test]
fn a_rank_without_the_library_gets_tcp() {
    let (program, folder) = (program(), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
    let launch = program.launch(Placement::Network, 3, "");
    let launch = launch.env_of(1, "LD_LIBRARY_PATH", folder.path().to_str().unwrap());
    expect_fall_back(launch, &["cannot load libibverbs", "install rdma-core"]);
}

#[test]
fn a_rank_that_may_lock_too_little_gets_tcp_and_is_told_how_much_it_needs() {
    let needed = format!("cannot lock {CONNECTION_BYTES} more bytes");
    expect_fall_back(program().launch(Placement::Network, 3, 65536), &[&needed, "limit of 65536"]);
}

#[test]
fn a_connection_that_cannot_be_made_in_mid_job_goes_over_tcp_or_is_an_error() {
    let program = program();
    let launch = || program.launch(Placement::Network, 3, CONNECTION_BYTES * 3 / 2);
    let (job, connections) = succeed(launch());
    assert!(connections == [2, 1, 1] || connections == [1, 1, 2], "{connections:?}");
    for rank in [1, if connections[0] == 1 { 0 } else { 2 }] {
        assert_contains(&job.log(rank), &["uses TCP, not RDMA, to ", "at rank 1, cannot lock"]);
    }
    expect_refusal(launch(), &["cannot lock", "ulimit -l"]);
}
