//! One thread for many ranks, and many threads for one.

use std::{
    thread,
    time::{Duration, Instant},
};

use allfold::{
    Builder, Communicator, Error, Group, ReduceOp, UniqueId,
    raw::{self, Kind, Memory, Pending},
};
use allfold_test_kit::{Case, Placement, Program, SECOND, Signal, assert_within};

#[test]
fn one_thread_joins_splits_and_drives_all_ranks() {
    Program::new(|_| {
        let finish = |all: Vec<Pending>| -> Vec<Communicator> {
            all.iter().map(|rank| rank.wait(&mut || false).unwrap().unwrap()).collect()
        };
        let id = UniqueId::new().unwrap();
        let join = |rank| Pending::join(&Builder::default(), &id, rank, 5).unwrap();
        let worlds = finish((0..5).map(join).collect());
        let split =
            |it: &Communicator| Pending::split(it, Some(it.rank() as u32 % 2), 0, None).unwrap();
        let halves = finish(worlds.iter().map(split).collect());
        for len in [0, 1, 3 << 20] {
            let mut buffers: Vec<_> = (0..10u32).map(|index| vec![index; len]).collect();
            let mut group = Group::new();
            for (world, buffer) in worlds.iter().chain(&halves).zip(&mut buffers) {
                group.all_reduce_in_place(world, buffer, ReduceOp::Sum).unwrap();
                group.barrier(world).unwrap();
            }
            group.run().unwrap();
            let sums = [10, 10, 10, 10, 10, 21, 14, 21, 14, 21];
            assert!(buffers.iter().zip(sums).all(|(buffer, sum)| *buffer == vec![sum; len]));
        }
    })
    .run_alone();
}

#[test]
fn a_blocked_receive_holds_up_no_other_thread() {
    let program = Program::new(|rank| {
        let (world, peer) = (rank.join(), 1 - rank.rank);
        thread::scope(|scope| {
            let receiver = scope.spawn(|| {
                let mut message = vec![9u8; 20 << 20];
                world.receive(&mut message, peer).map(|()| message)
            });
            thread::sleep(Duration::from_millis(50));
            world.barrier().unwrap();
            world.send(&vec![rank.rank as u8; 20 << 20], peer).unwrap();
            assert!(receiver.join().unwrap() == Ok(vec![peer as u8; 20 << 20]));
        });
    });
    Placement::each_transport().for_each(|placement| program.launch(placement, 2, "").run());
}

#[test]
fn abort_ends_every_kind_of_wait_without_the_peers_help() {
    let program = Program::new(|rank| {
        let world = rank.join();
        rank.meet("joined");
        if rank.rank == 1 {
            rank.linger();
        }
        rank.wait_for("stopped", 1);
        thread::scope(|scope| {
            let waits = [
                scope.spawn(|| world.receive(&mut [0u8], 1)),
                scope.spawn(|| world.send(&vec![0u8; 100 << 20], 1)),
                scope.spawn(|| world.barrier()),
                scope.spawn(|| world.duplicate().map(drop)),
            ];
            thread::sleep(Duration::from_millis(200));
            rank.report_time("aborting");
            world.abort();
            waits.into_iter().for_each(|it| assert_eq!(it.join().unwrap(), Err(Error::Aborted)));
        });
        world.abort();
        assert_eq!([world.barrier(), world.status()], [Err(Error::Aborted), Err(Error::Aborted)]);
        drop(world);
        rank.report_time("freed");
    });
    for placement in Placement::each_transport() {
        assert_within(SECOND, || {
            let mut job = program.launch(placement, 2, "").start();
            (0..2).for_each(|rank| _ = job.report("joined", rank));
            job.signal(1, Signal::STOP);
            job.folder.put("stopped-1", b"");
            job.expect_success(0);
            job.time("freed", 0) - job.time("aborting", 0)
        });
    }
}

#[test]
fn a_join_can_be_interrupted_and_cancelled() {
    let cancel = || {
        let pending = Pending::join(&Builder::default(), &UniqueId::new().unwrap(), 0, 2).unwrap();
        assert_eq!(pending.wait(&mut || true).err(), Some(Error::Interrupted));
        assert!(!pending.is_ready());
        let start = Instant::now();
        pending.cancel();
        assert_eq!(pending.wait(&mut || false).err(), Some(Error::Aborted));
        start.elapsed()
    };
    Program::new(|_| assert_within(SECOND, cancel)).run_alone();
}

#[test]
fn a_request_can_be_interrupted_resumed_and_dropped() {
    Program::new(|_| {
        let ranks = Communicator::local(2).unwrap();
        let case = Case::point_to_point(Kind::Receive, 1, 1);
        let mut byte = 0;
        let receive = [(&ranks[0], case.call(std::ptr::null(), &raw mut byte, 0), Memory::Host)];
        // SAFETY: `byte` outlives the request.
        let mut request = unsafe { raw::start(&receive) }.unwrap();
        assert_eq!(
            (request.test(), request.wait(&mut || true)),
            (Ok(false), Err(Error::Interrupted))
        );
        thread::scope(|scope| {
            scope.spawn(|| ranks[1].send(&[7u8], 0).unwrap());
            assert_eq!(request.wait(&mut || false), Ok(()));
        });
        assert_eq!((request.test(), byte), (Ok(true), 7));
        // SAFETY: dropping the request ends the call.
        drop(unsafe { raw::start(&receive) });
        assert_eq!(ranks[0].status(), Err(Error::Aborted));
    })
    .run_alone();
}
