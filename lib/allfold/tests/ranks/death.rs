//! A rank that dies is named to every survivor within a second. One that leaves is no error.

use std::time::Duration;

use allfold::{Communicator, ReduceOp};

use crate::harness::{Placement, Program, SECOND, assert_within, raise};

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
    for placement in [Placement::Shm, Placement::Network, Placement::Hosts("aabb")] {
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
        match &*rank.argument {
            "crash" => raise(libc::SIGILL),
            "exit" => std::process::exit(3),
            "abort" => world.abort(),
            _ => drop(world),
        }
        rank.linger();
    });
    for placement in Placement::LINKS {
        for way in ["crash", "exit", "abort", "drop"] {
            assert_within(SECOND, || {
                let mut job = program.launch(placement, 3, way).start();
                job.expect_blame(1..3, "Remote", 0) - job.time("ending", 0)
            });
        }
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
    for (placement, victim) in Placement::LINKS.into_iter().flat_map(|it| [(it, 0), (it, 2)]) {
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
fn the_others_go_on_after_a_rank_has_finished_and_left() {
    let program = Program::new(|rank| {
        let (world, mut data) = (rank.join(), vec![rank.rank as u8 + 5; 3 << 20]);
        if rank.rank != 0 {
            std::thread::sleep(Duration::from_millis(100));
        }
        world.broadcast(&mut data, 0).unwrap();
        assert!(data == vec![5; 3 << 20]);
        match rank.rank {
            0 if rank.argument == "exit" => std::process::exit(0),
            0 => {}
            1 => {
                rank.wait_for("gone", 0);
                world.send(&data, 2).unwrap();
            }
            _ => world.receive(&mut data, 1).unwrap(),
        }
        assert_eq!(world.status(), Ok(()));
    });
    for placement in Placement::LINKS {
        for way in ["drop", "exit"] {
            let mut job = program.launch(placement, 3, way).start();
            job.expect_success(0);
            job.folder.put("gone-0", b"");
            job.expect_success(1);
            job.expect_success(2);
        }
    }
}
