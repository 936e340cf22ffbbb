//! A child that is forked in mid-transfer neither crashes nor harms its parent.

use std::{
    hint::black_box,
    os::unix::process::CommandExt,
    process::{self, Command},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use allfold::{Communicator, ErrorKind, Group, HostBuffer, ReduceOp};

use crate::harness::{Placement, Program, SECOND, assert_within};

const LEN: usize = 1 << 18;

/// Runs `child` in a forked process, which then exits normally.
fn fork(child: impl FnOnce()) -> i32 {
    // SAFETY: what a child of a threaded process can do is the subject of these tests.
    match unsafe { libc::fork() } {
        0 => {
            // SAFETY: it takes no pointer. A child that hangs ends by itself.
            unsafe { libc::alarm(60) };
            child();
            process::exit(0)
        }
        pid => pid,
    }
}

#[track_caller]
fn expect_success(pid: i32) {
    let mut status = -1;
    // SAFETY: the pointer is to an integer.
    assert_eq!((unsafe { libc::waitpid(pid, &mut status, 0) }, status), (pid, 0));
}

fn use_what_was_inherited(world: &Communicator, way: &str) {
    let mut value = [1u32];
    let outcomes = [
        world.all_reduce_in_place(&mut value, ReduceOp::Sum),
        world.wait(),
        world.duplicate().map(drop),
    ];
    assert_eq!(outcomes.map(|it| it.unwrap_err().kind()), [ErrorKind::InvalidUsage; 3]);
    match way {
        "exec" => panic!("{}", Command::new("true").exec()),
        "close" => {
            world.abort();
            // SAFETY: this process exits without using the original again.
            drop(unsafe { std::ptr::read(world) });
        }
        "new" => {
            let (ranks, mut other) = (Communicator::local(2).unwrap(), [2u32]);
            let mut group = Group::new();
            group.all_reduce_in_place(&ranks[0], &mut value, ReduceOp::Sum).unwrap();
            group.all_reduce_in_place(&ranks[1], &mut other, ReduceOp::Sum).unwrap();
            group.run().unwrap();
            assert_eq!((value, other), ([3], [3]));
        }
        "live" => thread::sleep(Duration::from_millis(200)),
        _ => {}
    }
}

#[test]
fn children_do_as_they_like_while_transfers_are_in_flight() {
    let program = Program::new(|rank| {
        let (world, done) = (rank.join(), AtomicBool::new(false));
        // Calls use the middle of the heap's block, whose pages they share with their neighbours.
        let mut heap = vec![1u32; 3 * LEN];
        let mut shared = HostBuffer::<u32>::zeroed(LEN).unwrap();
        let starts = [(heap.as_mut_ptr() as usize, 3 * LEN), (shared.as_mut_ptr() as usize, LEN)];
        thread::scope(|scope| {
            scope.spawn(|| {
                let (input, mut all_done) = (&mut heap[LEN + 1..][..LEN], [0]);
                let expected = vec![2; LEN];
                while all_done == [0] {
                    world.all_reduce(input, &mut shared, ReduceOp::Sum).unwrap();
                    assert!(*shared == expected);
                    world.all_reduce(&shared, input, ReduceOp::Avg).unwrap();
                    assert!(*input == expected);
                    input.fill(1);
                    world
                        .all_reduce(&[u8::from(done.load(Relaxed))], &mut all_done, ReduceOp::Min)
                        .unwrap();
                }
            });
            for way in ["exit", "exec", "close", "new", "live"].repeat(2) {
                expect_success(fork(|| {
                    for (start, len) in starts {
                        // SAFETY: the thread that borrows them does not exist in this process.
                        let memory =
                            unsafe { std::slice::from_raw_parts_mut(start as *mut u32, len) };
                        assert!(black_box(&*memory).iter().step_by(64).all(|&value| value <= 2));
                        memory.fill(99);
                    }
                    use_what_was_inherited(&world, way);
                }));
            }
            done.store(true, Relaxed);
        });
    });
    for placement in Placement::LINKS {
        program.launch(placement, 2, "").run();
        program.launch(placement, 2, "").env("RDMAV_FORK_SAFE", "1").run();
    }
}

#[test]
fn a_living_child_does_not_hide_its_parents_death() {
    let program = Program::new(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        rank.meet("ready");
        if rank.rank == 1 {
            return rank.report_error(&world.barrier().unwrap_err());
        }
        fork(|| {
            rank.report("forked", "");
            rank.wait_for("error", 1);
            rank.report("outlived", "");
        });
        rank.linger();
    });
    for placement in Placement::LINKS {
        assert_within(SECOND, || {
            let mut job = program.launch(placement, 2, "").start();
            job.report("forked", 0);
            let delay = job.kill(0, [1]);
            job.report("outlived", 0);
            delay
        });
    }
}
