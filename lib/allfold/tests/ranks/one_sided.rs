//! Windows, puts and signals in host memory, and suspension.

use std::thread;

use allfold::{Communicator, Error, raw};
use allfold_test_kit::{Case, Placement, Program, Rng, SECOND, assert_contains};

const PLACEMENTS: [Placement; 4] =
    [Placement::Shm, Placement::Network, Placement::Threads, Placement::Hosts("aab")];
const PART: usize = 700_000;

/// Where in its part of `to`'s window `from` puts what, in a round.
fn message(from: usize, to: usize, round: u64) -> (usize, Vec<u32>) {
    let mut rng = Rng::with_seed(round << 16 | (from << 8 | to) as u64);
    let len = rng.usize(..=PART) >> rng.u32(..20);
    let (offset, first) = (rng.usize(..=PART - len), rng.u32(..1 << 30));
    (from * PART + offset, (first..).take(len).collect())
}

#[test]
fn every_rank_puts_into_every_window() {
    let program = Program::new(|rank| {
        let (world, own) = (rank.join(), rank.rank);
        let window = world.window::<u32>(3 * PART).unwrap();
        let (mut expected, mut found) = (vec![0; 3 * PART], vec![1; 3 * PART]);
        for round in 0..12 {
            let signal = round as usize * 5 % 32;
            for peer in 0..3 {
                let (offset, elements) = message(own, peer, round);
                let (head, tail) = elements.split_at(elements.len() / 3);
                window.put(head, peer, offset, 31 - signal).unwrap();
                window.put(tail, peer, offset + head.len(), signal).unwrap();
            }
            for peer in 0..3 {
                // The second signal vouches for both puts.
                window.wait(peer, signal, 1).unwrap();
                let (offset, elements) = message(peer, own, round);
                expected[offset..][..elements.len()].copy_from_slice(&elements);
            }
            window.read(0, &mut found).unwrap();
            assert!(found == expected, "round {round}");
            (0..3).for_each(|peer| window.wait(peer, 31 - signal, 1).unwrap());
            world.barrier().unwrap();
        }
        let is_near = |peer| raw::host_of(&world, peer).1 == raw::host_of(&world, own).1;
        assert!(window.address(own).unwrap().is_some());
        assert!((0..3).all(|peer| is_near(peer) || window.address(peer).unwrap().is_none()));
    });
    Placement::among(PLACEMENTS).for_each(|placement| program.launch(placement, 3, "").run());
}

#[test]
fn a_put_needs_no_call_of_its_target_and_outlives_its_sender() {
    let program = Program::new(|rank| {
        let world = rank.join();
        let window = world.window::<u8>(40 << 20).unwrap();
        if rank.rank == 0 {
            window.put(&vec![5; 40 << 20], 1, 0, 0).unwrap();
            (0..5000).for_each(|_| window.signal(1, 0).unwrap());
            drop(window);
            world.close().unwrap();
            return rank.report("left", "");
        }
        rank.wait_for("left", 0);
        window.wait(0, 0, 5001).unwrap();
        let mut found = vec![0; 40 << 20];
        window.read(0, &mut found).unwrap();
        assert!(found == vec![5; 40 << 20]);
        assert_eq!(window.wait(0, 0, 1).unwrap_err().rank(), Some(0));
    });
    Placement::each_transport().for_each(|placement| program.launch(placement, 2, "").run());
}

#[test]
fn waiting_for_a_dead_ranks_signal_names_it() {
    let program = Program::new(|rank| {
        let world = rank.join();
        let window = world.window::<u8>(8).unwrap();
        rank.meet("ready");
        if rank.rank == 2 {
            rank.linger();
        }
        rank.report_error(&window.wait(2, 0, 1).unwrap_err());
    });
    for placement in Placement::each_transport() {
        let mut job = program.launch(placement, 3, "").start();
        (0..3).for_each(|rank| drop(job.report("ready", rank)));
        assert!(job.kill(2, 0..2) < 5 * SECOND);
    }
}

#[test]
fn calls_out_of_place_are_refused_and_touch_nothing() {
    let program = Program::new(|rank| {
        let (world, other) = (rank.join(), 1 - rank.rank);
        let window = world.window::<u16>(4 + 4 * rank.rank).unwrap();
        let refused = |outcome: allfold::Result<()>, words| match outcome {
            Err(Error::InvalidArgument(text) | Error::InvalidUsage(text)) => {
                assert_contains(&text, &[words])
            }
            other => panic!("{other:?}"),
        };
        refused(window.put(&[1; 5], 0, 0, 0), "outside the 8 bytes that rank 0 has");
        refused(window.put(&[1], 1, 8, 0), "outside the 16 bytes");
        refused(window.put(&[1], other, usize::MAX, 0), "outside");
        refused(window.put(&[1], 2, 0, 0), "peer 2");
        refused(window.signal(other, 32), "signal 32");
        refused(window.wait(other, 0, usize::MAX), "fewer than");
        refused(window.read(9, &mut [0; 0]), "outside");
        refused(world.resume(), "not suspended");

        world.suspend().unwrap();
        refused(window.put(&[1], other, 0, 0), "suspended");
        refused(world.window::<u8>(1).map(drop), "suspended");
        refused(world.barrier(), "suspended");
        world.resume().unwrap();

        window.put(&[9], other, 3, 1).unwrap();
        window.wait(other, 1, 1).unwrap();
        let mut found = [7; 4];
        window.read(0, &mut found).unwrap();
        assert_eq!(found, [0, 0, 0, 9]);
        Case::sum(1000).check(&world);
    });
    Placement::each_transport().for_each(|placement| program.launch(placement, 2, "").run());
}

#[test]
fn the_counters_have_bytes_and_waits_by_peer() {
    Program::new(|_| {
        let [first, second] = Communicator::local(2).unwrap().try_into().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(SECOND / 4);
                second.send(&[0_u8; 3000], 0).and_then(|()| second.barrier()).unwrap();
            });
            first.receive(&mut [0_u8; 3000], 1).and_then(|()| first.barrier()).unwrap();
        });
        let [first, second] = [&first, &second].map(|it| it.counters().unwrap());
        assert_eq!((first.collectives, first.sent_bytes, second.sent_bytes), (1, 0, 3000));
        assert!(first.peers[0].peer == 1 && first.peers[0].waited_seconds > 0.1, "{first:?}");
    })
    .run_alone();
}
