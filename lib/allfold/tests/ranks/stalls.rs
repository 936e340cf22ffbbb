//! A slow rank is not a dead rank: it is named in a warning, and in the error at the timeout.

use std::{thread, time::Duration};

use allfold::{Communicator, ReduceOp};
use allfold_test_kit::{
    Placement, Program, SECOND, Signal, assert_contains, assert_within, cpu_time, raise,
};

#[test]
fn a_late_rank_is_named_in_a_warning_and_the_call_still_succeeds() {
    let program = Program::new(|rank| {
        let (world, mut sum) = (rank.join(), [1]);
        world.barrier().unwrap();
        if rank.rank == 2 {
            rank.wait_for("go", 2);
        }
        world.all_reduce_in_place(&mut sum, ReduceOp::Sum).unwrap();
        assert_eq!(sum, [4]);
    });
    for placement in Placement::each_transport() {
        let mut job =
            program.launch(placement, 4, "").env("ALLFOLD_STALL_WARNING", "300ms").start();
        let late = format!("process {}) last reached call 0 (barrier)", job.pid(2));
        let others = "each of ranks 0-1, 3 waits in call 1 (all-reduce of 1 int32 (sum))";
        for rank in [0, 1, 3] {
            // On a busy machine an earlier warning may catch other ranks on their way.
            let is_due = |line: &&str| line.contains(&late) && line.contains(others);
            let line =
                job.until("a warning", |job| job.log(rank).lines().find(is_due).map(String::from));
            assert_contains(&line, &[&format!("WARN rank {rank} has waited")]);
        }
        job.folder.put("go-2", b"");
        job.finish();
    }
}

#[test]
fn a_stopped_or_late_rank_is_named_at_the_timeout() {
    let program = Program::new(|rank| {
        rank.meet("started");
        let world = rank.join();
        world.barrier().unwrap();
        rank.meet("ready");
        let (culprit, way) = rank.argument.split_once(' ').unwrap();
        if rank.rank.to_string() == culprit {
            (way == "stopped").then(|| raise(Signal::STOP));
            rank.linger();
        }
        rank.report_time("calling");
        rank.report_error(&world.barrier().unwrap_err());
    });
    let ways = [(0, "stopped", "does not answer"), (3, "late", "last reached call 0")];
    let run = |placement, (culprit, way, words)| {
        let launch = program.launch(placement, 4, format!("{culprit} {way}"));
        let mut job = launch.env("ALLFOLD_TIMEOUT", "5s").start();
        let others = || (0..4).filter(|&rank| rank != culprit);
        let timeout = others().map(|rank| job.time("calling", rank)).min().unwrap() + 5 * SECOND;
        for error in others().map(|rank| job.error(rank)) {
            assert_contains(&error.message, &["ALLFOLD_TIMEOUT", "call 1 (barrier)", words]);
            assert!(error.time >= timeout);
        }
        job.expect_blame(others(), "Timeout", culprit) - timeout
    };
    thread::scope(|scope| {
        for (placement, way) in Placement::each_transport().flat_map(|it| ways.map(|way| (it, way)))
        {
            scope.spawn(move || assert_within(2 * SECOND, || run(placement, way)));
        }
    });
}

#[test]
fn a_join_that_times_out_lists_the_missing_ranks() {
    let program = Program::new(|rank| {
        if rank.rank.is_multiple_of(2) {
            let builder = Communicator::builder().timeout(Some(Duration::from_secs(3)));
            rank.report_error(&rank.try_join(builder).unwrap_err());
        }
    });
    let mut job = program.launch(Placement::Threads, 4, "").start();
    for rank in [0, 2] {
        let error = job.error(rank);
        assert_eq!(error.kind, "Timeout", "{error:?}");
        assert_contains(&error.message, &["1, 3"]);
    }
}

#[test]
fn waiting_five_seconds_takes_under_a_twentieth_of_a_core() {
    let program = Program::new(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        if rank.rank == 1 {
            thread::sleep(Duration::from_secs(5));
        }
        let before = cpu_time();
        world.barrier().unwrap();
        let used = cpu_time() - before;
        assert!(used < Duration::from_millis(250), "{used:?}");
    });
    let jobs = [Placement::Shm, Placement::Network, Placement::Hosts("aab")];
    jobs.map(|placement| program.launch(placement, 3, "").start())
        .iter_mut()
        .for_each(|job| job.finish());
}
