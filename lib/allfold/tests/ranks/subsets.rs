//! Split, and shrink with and without a failure.

use allfold::{Communicator, ErrorKind};
use allfold_test_kit::{Case, Placement, Program, Rng, SECOND, Signal, assert_contains, raise};

use crate::guest::hoard_descriptors;

/// Checks that `world` works, and returns the `label` of each of its ranks.
fn members(world: &Communicator, label: usize) -> Vec<u64> {
    let mut random = Rng::with_seed(3);
    (0..10).for_each(|_| Case::random(&mut random, world.size(), 1 << 18).check(world));
    let mut labels = vec![0; world.size()];
    world.all_gather(&[label as u64], &mut labels).unwrap();
    labels
}

#[test]
fn split_groups_by_colour_and_orders_by_key_then_rank() {
    let program = Program::new(|rank| {
        let world = rank.join();
        let colors = [Some(7), Some(u32::MAX), Some(7), None, Some(7), Some(0)];
        let part = world.split(colors[rank.rank], [5, 0, -1, 0, 5, 0][rank.rank]).unwrap();
        let expected = [&[2, 0, 4][..], &[1], &[2, 0, 4], &[], &[2, 0, 4], &[5]][rank.rank];
        assert_eq!(members(&world, rank.rank), [0, 1, 2, 3, 4, 5]);
        drop(world);
        let nested = part.map(|part| part.duplicate().unwrap());
        assert_eq!(nested.map(|it| members(&it, rank.rank)).unwrap_or_default(), expected);
    });
    for placement in
        Placement::among([Placement::Threads, Placement::Network, Placement::Hosts("aabbcc")])
    {
        program.launch(placement, 6, "").run();
    }
}

#[test]
fn survivors_shrink_and_carry_on_after_each_death() {
    let program = Program::new(|rank| {
        let mut world = rank.join();
        let mut alive = vec![0, 1, 2, 3, 4];
        for (victim, abort) in [(0, false), (3, true), (1, false)] {
            if rank.rank as u64 == victim {
                alive
                    .iter()
                    .filter(|&&it| it != victim)
                    .for_each(|&it| _ = rank.wait_for(&format!("ready{victim}"), it as usize));
                raise(Signal::KILL);
            }
            rank.report(&format!("ready{victim}"), "");
            let dead = world.barrier().unwrap_err().rank().unwrap();
            assert_eq!(alive.remove(dead), victim);
            abort.then(|| world.abort());
            world = world.shrink(&[dead]).unwrap();
            assert_eq!(members(&world, rank.rank), alive);
        }
    });
    for placement in
        Placement::among([Placement::Shm, Placement::Network, Placement::Hosts("aabbc")])
    {
        let mut job = program.launch(placement, 5, "").start();
        job.expect_success(2);
        job.expect_success(4);
    }
}

#[test]
fn shrink_needs_nothing_from_a_stopped_rank_and_leaves_the_parent_working() {
    let program = Program::new(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        rank.meet("ready");
        if rank.rank == 0 {
            rank.report("stopping", "");
            raise(Signal::STOP);
        } else {
            rank.wait_for("stopping", 0);
            assert_eq!(members(&world.shrink(&[0, 0]).unwrap(), rank.rank), [1, 2, 3]);
            rank.report("shrunk", "");
        }
        assert_eq!(members(&world, rank.rank), [0, 1, 2, 3]);
        rank.report("done", "");
    });
    for placement in Placement::each_transport() {
        let mut job = program.launch(placement, 4, "").start();
        (1..4).for_each(|rank| _ = job.report("shrunk", rank));
        job.until("rank 0 to go on", |job| {
            job.signal(0, Signal::CONT);
            job.folder.peek("done-0")
        });
        job.finish();
    }
}

#[test]
fn a_shrink_that_keeps_a_dead_rank_names_it_and_can_be_made_again() {
    let program = Program::new(|rank| {
        let (world, second) = (rank.join(), rank.argument.parse().unwrap());
        rank.meet("joined");
        if rank.rank == 3 || rank.rank == second {
            raise(Signal::KILL);
        }
        world.barrier().unwrap_err();
        let error = world.shrink(&[3]).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Remote, Some(second)), "{error}");
        assert_eq!(
            members(&world.shrink(&[3, second]).unwrap(), rank.rank),
            if second == 2 { [0, 1] } else { [1, 2] }
        );
    });
    for second in [0, 2] {
        program.launch(Placement::Shm, 4, second).start().expect_success(1);
    }
}

#[test]
fn recovering_leaves_out_the_dead_and_the_stopped_who_cannot_then_go_on_alone() {
    let program = Program::new(|rank| {
        let world = rank.try_join(Communicator::builder().timeout(Some(5 * SECOND))).unwrap();
        // A shrink of the healthy communicator must not count as its successor.
        drop(world.shrink(&[]).unwrap());
        rank.meet("joined");
        match rank.rank {
            0 => raise(Signal::KILL),
            2 => raise(Signal::STOP),
            _ => {
                world.barrier().unwrap_err();
                let (survivors, gone) = world.recover().unwrap();
                drop(world);
                assert_eq!((members(&survivors, rank.rank), gone), (vec![1, 3, 4], vec![0, 2]));
                return rank.report("recovered", "");
            }
        }
        world.barrier().unwrap_err();
        let errors = [world.shrink(&[0, 1, 3, 4]).unwrap_err(), world.recover().unwrap_err()];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::NoQuorum; 2]);
        world.overrule_quorum();
        assert_eq!(world.recover().unwrap().1, [0, 1, 3, 4]);
    });
    let jobs =
        Vec::from_iter(Placement::each_transport().map(|it| program.launch(it, 5, "").start()));
    for mut job in jobs {
        [1, 3, 4].into_iter().for_each(|rank| job.expect_success(rank));
        job.signal(2, Signal::CONT);
        job.expect_success(2);
    }
}

#[test]
fn a_rank_out_of_descriptors_fails_a_split_or_shrink_for_all_and_is_named_as_the_parent_numbers_it()
{
    let program = Program::new(|rank| {
        let [culprit, spare, splits] =
            [0, 1, 2].map(|at| usize::from(rank.argument.as_bytes()[at] - b'0'));
        let world = rank.join();
        members(&world, rank.rank);
        rank.meet("joined");
        let hoard = (rank.rank == culprit).then(|| hoard_descriptors(spare));
        let made = match (splits, rank.rank) {
            (0, 0) => return rank.meet("tried"),
            (0, _) => world.shrink(&[0]).map(drop),
            _ => world.split(Some(0), -(rank.rank as i32)).map(drop),
        };
        drop(hoard);
        let error = made.unwrap_err();
        if rank.rank == culprit {
            assert_contains(&error.to_string(), &["ulimit -n"]);
        } else {
            assert_eq!(error.rank(), Some(culprit), "{error}");
            assert_contains(&error.to_string(), &[&format!("rank {culprit} (")]);
        }
        rank.meet("tried");
    });
    for case in ["100", "300", "120", "330", "101", "301", "121", "331"] {
        Placement::each_transport().for_each(|placement| program.launch(placement, 4, case).run());
    }
}

#[test]
fn a_rank_that_was_given_up_stays_so_when_it_aborts() {
    let program = Program::new(|rank| {
        let world = rank.try_join(Communicator::builder().timeout(Some(2 * SECOND))).unwrap();
        rank.meet("joined");
        if rank.rank == 1 {
            rank.wait_for("gave up", 0);
        }
        world.barrier().unwrap_err();
        let error = world.recover().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoQuorum, "{error}");
        assert_contains(&error.to_string(), &[["no majority", "take it for lost"][rank.rank]]);
        drop(world);
        rank.report("gave up", "");
    });
    Placement::each_transport().for_each(|placement| program.launch(placement, 2, "").run());
}
