//! A rank that ends while it is needed is named to every survivor within a second. One that has
//! finished its calls is no error, however it ends.

use std::time::Duration;

use allfold::{Communicator, ReduceOp};
use allfold_test_kit::{Placement, Program, Rank, SECOND, Signal, assert_within, raise};

const WAYS: [&str; 5] = ["kill", "_exit", "exit", "abort", "drop"];

/// Ends this rank in the way that the job's argument names.
fn end(rank: &Rank, world: Communicator) -> ! {
    match &*rank.argument {
        "kill" => raise(Signal::KILL),
        // SAFETY: it takes no pointer.
        "_exit" => unsafe { libc::_exit(0) },
        "exit" => std::process::exit(0),
        "abort" => world.abort(),
        _ => drop(world),
    }
    rank.linger()
}

#[test]
fn a_rank_that_is_killed_in_mid_call_is_named() {
    let program = Program::new(|rank| {
        // SAFETY: it takes no pointer. A C program has this action, and would die of a SIGPIPE.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let (world, mut buffer) = (rank.join(), vec![0.0f32; rank.argument.parse().unwrap()]);
        world.barrier().unwrap();
        rank.report("running", "");
        let error = loop {
            if let Err(error) = world.all_reduce_in_place(&mut buffer, ReduceOp::Sum) {
                break error;
            }
        };
        rank.report_error(&error);
        assert_eq!(error.kind().nccl_code(), 6);
        assert_eq!((world.barrier(), world.status()), (Err(error.clone()), Err(error)));
    });
    for placement in
        Placement::among([Placement::Shm, Placement::Network, Placement::Hosts("aabb")])
    {
        for (victim, len) in [(0, 1), (0, 1 << 21), (3, 1), (2, 1 << 21)] {
            let survivors = || (0..4).filter(|&rank| rank != victim);
            assert_within(SECOND, || {
                let mut job = program.launch(placement, 4, len).start();
                (0..4).for_each(|rank| _ = job.report("running", rank));
                let delay = job.kill(victim, survivors());
                survivors().for_each(|rank| job.expect_success(rank));
                delay
            });
        }
    }
}

#[test]
fn a_rank_that_ends_early_in_any_way_is_named() {
    let program = Program::new(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        rank.meet("ready");
        if rank.rank != 0 {
            // Rank 2 waits only for rank 1, and must still learn the real cause.
            return rank.report_error(&world.receive(&mut [0u8], rank.rank - 1).unwrap_err());
        }
        rank.report_time("ending");
        end(rank, world);
    });
    for placement in Placement::each_transport() {
        for way in WAYS {
            assert_within(SECOND, || {
                let mut job = program.launch(placement, 3, way).start();
                job.expect_blame(1..3, "Remote", 0) - job.time("ending", 0)
            });
        }
    }
}

#[test]
fn a_small_send_to_a_rank_that_has_ended_fails() {
    let program = Program::new(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        rank.meet("ready");
        if rank.rank == 1 {
            end(rank, world);
        }
        // Its link would hold many more of them.
        let send = |_| {
            std::thread::sleep(SECOND);
            world.send(&[0u8], 1).err()
        };
        rank.report_error(&(0..3).find_map(send).unwrap());
    });
    for mut job in WAYS.map(|way| program.launch(Placement::Shm, 2, way).start()) {
        job.expect_blame([0], "Remote", 1);
    }
}

#[test]
fn a_rank_that_dies_while_joining_is_named() {
    let program = Program::new(|rank| {
        if rank.rank != 3 {
            rank.report("joining", "");
            rank.report_error(&rank.try_join(Communicator::builder()).unwrap_err());
        }
    });
    for (placement, victim) in Placement::each_transport().flat_map(|it| [(it, 0), (it, 2)]) {
        assert_within(SECOND, || {
            let mut job = program.launch(placement, 4, "").start();
            (0..3).for_each(|rank| _ = job.report("joining", rank));
            // Nothing shows when a rank has reached the root, so this leaves ample time for it.
            std::thread::sleep(2 * SECOND);
            job.kill(victim, (0..3).filter(|&rank| rank != victim))
        });
    }
}

#[test]
fn a_death_is_named_to_a_rank_that_waits_for_a_late_one() {
    let program = Program::new(|rank| {
        let world = rank.join();
        rank.meet("joined");
        if rank.rank == 0 {
            rank.report("calling", "");
            rank.report_error(&world.all_reduce_in_place(&mut [0u8], ReduceOp::Sum).unwrap_err());
        }
        rank.linger();
    });
    for (placement, victim) in Placement::each_transport().flat_map(|it| [(it, 1), (it, 2)]) {
        assert_within(SECOND, || {
            let mut job = program.launch(placement, 3, "").start();
            job.report("calling", 0);
            job.kill(victim, [0])
        });
    }
}

#[test]
fn slower_ranks_get_what_a_rank_sent_before_it_ended_in_any_way() {
    let program = Program::new(|rank| {
        let (world, mut data) = (rank.join(), vec![rank.rank as u8 + 5; 3 << 20]);
        world.broadcast(&mut data, 0).unwrap();
        assert!(data == vec![5; 3 << 20]);
        if rank.rank == 0 {
            world.broadcast(&mut [7u8; 100], 0).unwrap();
            world.send(&[8u8; 100], 2).unwrap();
            rank.report("ending", "");
            end(rank, world);
        }
        rank.wait_for("ending", 0);
        // Long enough for the news to arrive.
        std::thread::sleep(Duration::from_millis(200));
        let mut small = [0u8; 100];
        world.broadcast(&mut small, 0).unwrap();
        assert_eq!(small, [7; 100]);
        if rank.rank == 1 {
            world.send(&data, 2).unwrap();
        } else {
            world.receive(&mut small, 0).unwrap();
            assert_eq!(small, [8; 100]);
            world.receive(&mut data, 1).unwrap();
        }
        assert_eq!(world.status(), Ok(()));
    });
    for placement in Placement::among([Placement::Shm, Placement::Network, Placement::Hosts("abb")])
    {
        let jobs = WAYS.map(|way| program.launch(placement, 3, way).start());
        for mut job in jobs {
            job.expect_success(1);
            job.expect_success(2);
        }
    }
}
