//! Jobs that encrypt their data. `tests/network` looks at what they put on the wire.

use allfold::Communicator;
use allfold_test_kit::{Case, Placement, Program, Rng, assert_contains};

#[test]
fn calls_of_every_size_give_the_same_bits_when_encrypted() {
    let program = Program::new(|rank| {
        let (world, rng) = (rank.join(), &mut Rng::with_seed(1));
        let child = world.duplicate().unwrap();
        for bytes in [0, 1, 100, 64_000, 64_512, 65_000, 300_000, 3 << 20] {
            Case::random_of_size(rng, world.size(), bytes).check(&world);
            Case::random_of_size(rng, world.size(), bytes).check(&child);
        }
    });
    for placement in [Placement::Network, Placement::Hosts("aab")] {
        let launch = program.launch(placement, 3, "").env("ALLFOLD_ENCRYPT", "on");
        launch
            .env("ALLFOLD_TRANSPORT", if placement == Placement::Network { "tcp" } else { "auto" })
            .run();
    }
}

#[test]
fn a_rank_with_another_key_or_none_joins_no_job() {
    let program = Program::new(|rank| {
        let builder = match (rank.rank, &*rank.argument) {
            (1, "") => Communicator::builder(),
            (1, key) => Communicator::builder().encrypt(key.as_bytes()),
            _ => Communicator::builder().encrypt(b"the key"),
        };
        rank.report_error(&rank.try_join(builder).unwrap_err());
    });
    for key in ["", "another key"] {
        let mut job = program.launch(Placement::Network, 2, key).start();
        (0..2).for_each(|rank| assert_contains(&job.error(rank).message, &["encryption"]));
    }
}

#[test]
fn a_job_that_may_use_only_rdma_does_not_encrypt_by_sending_in_the_clear() {
    let program = Program::new(|rank| {
        rank.report_error(&rank.try_join(Communicator::builder().encrypt(b"")).unwrap_err());
    });
    let mut job =
        program.launch(Placement::Network, 2, "").env("ALLFOLD_TRANSPORT", "rdma").start();
    (0..2).for_each(|rank| assert_contains(&job.error(rank).message, &["encrypts its data"]));
}
