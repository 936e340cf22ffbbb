//! A child that is forked in mid-transfer neither crashes nor harms its parent.

use std::{
    fs,
    hint::black_box,
    os::unix::process::CommandExt,
    process::{self, Command},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use allfold::{Communicator, ErrorKind, Group, HostBuffer, ReduceOp};
use allfold_test_kit::{Placement, Program, SECOND, assert_within, until};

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

fn status(pid: i32) -> i32 {
    let mut status = -1;
    // SAFETY: the pointer is to an integer.
    assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
    status
}

#[track_caller]
fn expect_success(pid: i32) {
    assert_eq!(status(pid), 0);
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
    for placement in Placement::each_transport() {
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
    for placement in Placement::each_transport() {
        assert_within(SECOND, || {
            let mut job = program.launch(placement, 2, "").start();
            job.report("forked", 0);
            let delay = job.kill(0, [1]);
            job.report("outlived", 0);
            delay
        });
    }
}

#[test]
fn each_child_keeps_what_a_buffer_held_when_it_was_forked() {
    let program = Program::new(|rank| {
        let (world, mut buffer) = (rank.join(), HostBuffer::<u32>::zeroed(LEN + 1).unwrap());
        // The middle has no pages until the first sum.
        (buffer[0], buffer[LEN]) = (1, 1);
        let mut expected = vec![0; LEN + 1];
        (expected[0], expected[LEN]) = (1, 1);
        let mut children = Vec::new();
        for round in 0..4 {
            children.push(fork(|| {
                rank.wait_for("freed", rank.rank);
                assert!(*buffer == expected, "in round {round}");
                buffer.fill(99);
                let grandchild = fork(|| assert!(buffer.iter().all(|&value| value == 99)));
                buffer.fill(0);
                expect_success(grandchild);
            }));
            (buffer[LEN / 2 + round], expected[LEN / 2 + round]) = (5, 5);
            world.all_reduce_in_place(&mut buffer, ReduceOp::Sum).unwrap();
            expected.iter_mut().for_each(|value| *value *= 2);
            assert!(*buffer == expected);
        }
        drop(buffer);
        rank.report("freed", "");
        children.into_iter().for_each(expect_success);
    });
    program.launch(Placement::Shm, 2, "").run();
}

/// A line of this process's memory totals, in MiB.
fn mebibytes(name: &str) -> usize {
    let totals = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = totals.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.trim_matches(|it: char| !it.is_ascii_digit()).parse::<usize>().unwrap() >> 10
}

#[test]
fn workers_share_one_copy_of_the_pages_in_use_and_the_parent_keeps_none() {
    const USED: usize = 32;
    let program = Program::new(|rank| {
        let mut buffer = HostBuffer::<u8>::zeroed(1 << 30).unwrap();
        buffer[100 << 20..][..USED << 20].fill(1);
        let before = mebibytes("Anonymous:");
        let workers = [0, 1, 2].map(|worker| {
            buffer[0] = worker;
            fork(|| {
                rank.wait_for("measure", 0);
                assert_eq!((buffer[0], buffer[100 << 20], buffer[500 << 20]), (worker, 1, 0));
                assert!((USED..2 * USED).contains(&mebibytes("Anonymous:")));
                assert!(mebibytes("Private_Dirty:") < USED / 2);
                rank.report(&format!("measured-{worker}"), "");
                (0..3).for_each(|worker| _ = rank.wait_for(&format!("measured-{worker}"), 0));
            })
        });
        until("the parent drops its copy", || mebibytes("Anonymous:") < before + USED / 2);
        rank.report("measure", "");
        workers.into_iter().for_each(expect_success);
    });
    program.launch(Placement::Shm, 1, "").run();
}

#[test]
fn a_child_that_there_was_no_room_for_cannot_reach_its_parents_buffer() {
    let program = Program::new(|_| {
        let mut buffer = HostBuffer::<u8>::zeroed(1 << 30).unwrap();
        let limit = |bytes| libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
        // SAFETY: the pointers are to limits.
        unsafe {
            assert_eq!(libc::setrlimit(libc::RLIMIT_DATA, &limit(1 << 29)), 0);
            assert_eq!(libc::setrlimit(libc::RLIMIT_CORE, &limit(0)), 0);
        }
        expect_success(fork(|| ()));
        let status = status(fork(|| black_box(&mut buffer)[0] = 1));
        assert_eq!((libc::WTERMSIG(status), buffer[0]), (libc::SIGSEGV, 0));
    });
    program.launch(Placement::Shm, 1, "").run();
}
