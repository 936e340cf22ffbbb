//! Ranks that disagree about a call are told so within two seconds, with both sets of arguments.

use std::ops::Range;

use allfold::{
    Communicator, DataType, Error,
    raw::{Kind, Operator},
};
use allfold_test_kit::{Case, Launch, Placement, Program, SECOND, assert_contains, assert_within};

const USUAL: Case = Case::sum(1000);
const BROADCAST: Case = Case { kind: Kind::Broadcast, count: 1, ..USUAL };
const GATHER: Case = Case { kind: Kind::Gather, ..BROADCAST };
const UNEVEN: Case = Case { kind: Kind::UnevenAllGather, rank: 3, ..USUAL };

/// What most ranks call, what the last rank calls, and the words for the two.
const DISAGREEMENTS: [(Case, Case, [&str; 2]); 11] = [
    (USUAL, Case { count: 1001, ..USUAL }, ["of 1000 float32", "of 1001 float32"]),
    (USUAL, Case { count: 0, ..USUAL }, ["of 1000 float32", "of 0 float32"]),
    (USUAL, Case { count: 1 << 21, ..USUAL }, ["of 1000 float32", "of 2097152 float32"]),
    (USUAL, Case { data_type: DataType::Int32, ..USUAL }, ["1000 float32", "1000 int32"]),
    (USUAL, Case { operator: Operator::Max, ..USUAL }, ["(sum)", "(max)"]),
    (USUAL, Case { kind: Kind::AllGather, ..USUAL }, ["all-reduce of", "all-gather of"]),
    (UNEVEN, Case { count: 1001, ..UNEVEN }, ["with 4000 bytes", "with 4004 bytes"]),
    (UNEVEN, Case { kind: Kind::AllGather, ..USUAL }, ["uneven all-gather", "all-gather of"]),
    (USUAL, Case { kind: Kind::Scan, ..USUAL }, ["all-reduce of", "scan of"]),
    // Each waits for the other, and no data moves.
    (Case { rank: 2, ..BROADCAST }, BROADCAST, ["root 2", "root 0"]),
    (GATHER, BROADCAST, ["gather of 4 bytes", "broadcast of 4 bytes"]),
];

/// A rank that only sent may have finished its call. Then the next one tells it.
fn first_error(world: &Communicator, outcome: allfold::Result<()>) -> Error {
    outcome.and_then(|()| world.barrier()).unwrap_err()
}

/// Each of `ranks` is told, within two seconds of the last one's call.
#[track_caller]
fn expect_disagreement(launch: impl Fn() -> Launch, ranks: Range<usize>, parts: &[&str]) {
    assert_within(2 * SECOND, || {
        let mut job = launch().start();
        let start = ranks.clone().map(|rank| job.time("calling", rank)).max().unwrap();
        let errors: Vec<_> = ranks.clone().map(|rank| job.error(rank)).collect();
        for error in &errors {
            assert_eq!(error.kind, "Disagreement", "{errors:#?}");
            assert_contains(&error.message, parts);
        }
        errors.iter().map(|error| error.time).max().unwrap() - start
    });
}

#[test]
fn every_argument_is_compared() {
    let program = Program::new(|rank| {
        let (most, last, _) = DISAGREEMENTS[rank.argument.parse::<usize>().unwrap()];
        let world = rank.join();
        (0..5).for_each(|_| world.barrier().unwrap());
        rank.meet("ready");
        let case = if rank.rank == 2 { last } else { most };
        let outcome = case.run_after(&world, || rank.report_time("calling"));
        let error = first_error(&world, outcome.map(|right| assert!(right, "a wrong success")));
        assert_eq!(error.kind().nccl_code(), 5);
        rank.report_error(&error);
    });
    for placement in Placement::each_transport() {
        for (index, (.., [most, last])) in DISAGREEMENTS.into_iter().enumerate() {
            let parts = ["call 5", "rank 2 (", most, last];
            expect_disagreement(|| program.launch(placement, 3, index), 0..3, &parts);
        }
    }
}

#[test]
fn a_receive_must_be_as_long_as_its_send() {
    let program = Program::new(|rank| {
        let (world, len) = (rank.join(), rank.argument.parse::<usize>().unwrap());
        let mut memory = vec![7u8; len + 64];
        rank.meet("ready");
        rank.report_time("calling");
        let error = match rank.rank {
            0 => first_error(&world, world.send(&[1u8; 100], 1)),
            _ => world.receive(&mut memory[..len], 0).unwrap_err(),
        };
        assert_eq!(memory[len..], [7; 64]);
        rank.report_error(&error);
    });
    for placement in Placement::each_transport() {
        for len in [0, 99, 101, 5 << 20] {
            let parts = ["of 100 bytes", &format!("of {len} bytes")];
            expect_disagreement(|| program.launch(placement, 2, len), 0..2, &parts);
        }
    }
}

#[test]
fn it_is_found_when_the_other_rank_has_moved_on_or_left() {
    let program = Program::new(|rank| {
        let world = rank.join();
        if rank.rank == 2 {
            (0..2).for_each(|other| _ = rank.wait_for("done", other));
            rank.report_time("calling");
            return rank.report_error(&Case { rank: 1, ..BROADCAST }.run(&world).unwrap_err());
        }
        (0..2).for_each(|_| BROADCAST.check(&world));
        if rank.argument == "left" {
            drop(world);
        }
        rank.report("done", "");
        rank.linger();
    });
    for placement in Placement::each_transport() {
        for way in ["moved on", "left"] {
            let parts = ["call 0", "root 0", "root 1"];
            expect_disagreement(|| program.launch(placement, 3, way), 2..3, &parts);
        }
    }
}

/// The watchers compare the calls of ranks that wait for a late one, and a scan's first rank leaves.
#[test]
fn unequal_counts_and_an_early_end_are_no_disagreement() {
    let program = Program::new(|rank| {
        let world = rank.join();
        for (kind, late) in [(Kind::UnevenAllToAll, 2), (Kind::Scan, 1)] {
            if rank.rank == late {
                std::thread::sleep(SECOND);
            }
            Case { kind, ..USUAL }.check(&world);
        }
    });
    program.launch(Placement::Shm, 3, "").run();
}
