//! Revoking and growing, also while ranks die.

use std::{thread, time::Duration};

use allfold::{Communicator, Error, ReduceOp, Store, UniqueId};
use allfold_test_kit::{Case, Placement, Program, Rank, Rng, Signal, assert_contains, raise};

const OLD: usize = 3;

/// The first ranks' communicator, or `None` on a later rank.
fn founders(rank: &Rank, timeout: Duration) -> Option<Communicator> {
    let builder = Communicator::builder().timeout(Some(timeout));
    (rank.rank < OLD).then(|| builder.from_store(&rank.folder, "old", rank.rank, OLD).unwrap())
}

fn offer(rank: &Rank, world: &Communicator, key: &str) -> UniqueId {
    world.grow_id().inspect(|id| rank.folder.put(key, &id.to_bytes())).unwrap()
}

fn offered(rank: &Rank, key: &str) -> UniqueId {
    UniqueId::from_bytes(&rank.folder.get(key).unwrap()).unwrap()
}

/// A bit for each process that is in the communicator.
fn census(rank: &Rank, world: &Communicator) -> allfold::Result<u32> {
    let mut bits = [1 << rank.rank];
    world.all_reduce_in_place(&mut bits, ReduceOp::Sum).map(|()| bits[0])
}

#[test]
fn a_job_grows_twice_and_its_parents_still_work() {
    let program = Program::new(|rank| {
        let mut worlds = Vec::from_iter(founders(rank, Duration::from_secs(60)));
        // The second time, every old rank gives the id.
        for (size, maker, key) in [(5, 2, "first"), (6, 4, "second")] {
            let grown = match worlds.last() {
                Some(world) if rank.rank == maker => {
                    world.grow(size, Some(&offer(rank, world, key)))
                }
                Some(world) => world.grow(size, (size == 6).then(|| offered(rank, key)).as_ref()),
                None if rank.rank < size => Communicator::new(&offered(rank, key), rank.rank, size),
                None => continue,
            };
            worlds.push(grown.unwrap());
        }
        for world in worlds {
            assert_eq!(
                (world.rank(), census(rank, &world)),
                (rank.rank, Ok((1 << world.size()) - 1))
            );
            Case::sum(100_000).check(&world);
        }
    });
    for placement in Placement::among([
        Placement::Shm,
        Placement::Network,
        Placement::Threads,
        Placement::Hosts("aaabbc"),
    ]) {
        program.launch(placement, 6, "").run();
    }
}

#[test]
fn a_used_id_or_a_wrong_size_is_refused_and_touches_nothing() {
    Program::new(|_| {
        let world = Communicator::local(1).unwrap().remove(0);
        let grow = |id: &UniqueId| {
            thread::scope(|scope| {
                let newcomer = scope.spawn(|| Communicator::new(id, 1, 2).unwrap());
                (world.grow(2, Some(id)).unwrap(), newcomer.join().unwrap())
            })
        };
        let (replaced, id) = (world.grow_id().unwrap(), world.grow_id().unwrap());
        let refused = |outcome: allfold::Result<_>, words| match outcome {
            Err(Error::InvalidArgument(text)) => assert_contains(&text, &[words]),
            other => panic!("{other:?}"),
        };
        refused(world.grow(1, Some(&id)), "cannot grow to 1");
        refused(world.grow(2, None), "must give the id");
        refused(world.grow(2, Some(&replaced)), "used or replaced");
        let (grown, newcomer) = grow(&id);
        for parent in [&world, &grown, &newcomer] {
            refused(parent.grow(3, Some(&id)), "used or replaced");
            assert_eq!(parent.status(), Ok(()));
        }
        assert_contains(&Communicator::new(&id, 1, 2).unwrap_err().to_string(), &["cannot reach"]);
        assert_eq!(grow(&world.grow_id().unwrap()).0.size(), 2);
    })
    .run_alone();
}

#[test]
fn a_grow_that_nobody_joins_ends_on_every_rank_however_late() {
    let program = Program::new(|rank| {
        let world = founders(rank, Duration::from_secs(3)).unwrap();
        if rank.rank == 2 {
            rank.wait_for("failed", 1);
        }
        let id = (rank.rank == 1).then(|| world.grow_id().unwrap());
        assert!(world.grow(4, id.as_ref()).is_err());
        rank.meet("failed");
        assert_eq!(census(rank, &world), Ok(0b111));
    });
    program.launch(Placement::Shm, OLD, "").run();
}

#[test]
fn a_revoked_communicator_splits_and_grows() {
    let program = Program::new(|rank| {
        let Some(world) = founders(rank, Duration::from_secs(60)) else {
            let grown = Communicator::new(&offered(rank, "id"), OLD, OLD + 1).unwrap();
            return assert_eq!(census(rank, &grown), Ok(0b1111));
        };
        world.barrier().unwrap();
        rank.report("ready", "");
        (0..OLD).for_each(|other| _ = rank.wait_for("ready", other));
        thread::scope(|scope| {
            let stuck = scope.spawn(|| world.receive(&mut [0u8], (rank.rank + 1) % OLD));
            world.revoke();
            assert!(stuck.join().unwrap().is_err() && world.barrier().is_err());
        });
        for absent in 0..OLD {
            let child =
                world.split((rank.rank != absent).then_some(7), -(rank.rank as i32)).unwrap();
            assert_eq!(child.is_some(), rank.rank != absent);
            if let Some(child) = child {
                let above = (rank.rank + 1..OLD).filter(|&it| it != absent).count();
                assert_eq!((child.rank(), census(rank, &child)), (above, Ok(0b111 ^ 1 << absent)));
            }
        }
        let id = (rank.rank == 0).then(|| offer(rank, &world, "id"));
        assert_eq!(census(rank, &world.grow(OLD + 1, id.as_ref()).unwrap()), Ok(0b1111));
    });
    Placement::each_transport().for_each(|placement| program.launch(placement, OLD + 1, "").run());
}

/// Each process that lives reports whom it ends up with, or 0 if it never joined.
#[test]
fn a_death_at_any_moment_leaves_the_survivors_in_one_communicator() {
    let program = Program::new(|rank| {
        let words: Vec<u64> = rank.argument.split(' ').map(|it| it.parse().unwrap()).collect();
        let (victim, delay, grows) =
            (words[0] as usize, Duration::from_micros(words[1]), words[2] == 1);
        let timeout = Duration::from_secs(5);
        let old = founders(rank, timeout);
        let id = old.as_ref().filter(|_| rank.rank == 1).map(|old| offer(rank, old, "id"));
        rank.meet("ready");
        let killer = (rank.rank == victim).then(|| {
            thread::spawn(move || {
                thread::sleep(delay);
                raise(Signal::KILL);
            })
        });
        let made = match &old {
            Some(old) if grows => old.grow(rank.size, id.as_ref()),
            Some(old) => {
                old.revoke();
                old.duplicate()
            }
            None => Communicator::builder().timeout(Some(timeout)).join(
                &offered(rank, "id"),
                rank.rank,
                rank.size,
            ),
        };
        if killer.is_some() {
            rank.linger();
        }
        let Some(mut world) = made.ok().or(old) else { return rank.report("with", 0) };
        let with = loop {
            match census(rank, &world) {
                Ok(with) => break with,
                Err(_) => world = world.recover().unwrap().0,
            }
        };
        rank.report("with", with);
        rank.linger();
    });
    let rng = &mut Rng::with_seed(20);
    for round in 0..24 {
        let (grows, placement) = (round % 3 > 0, [Placement::Shm, Placement::Network][round % 2]);
        let size = if grows { OLD + 2 } else { OLD };
        let (victim, delay) = (rng.usize(..size), 100 << rng.u32(..11));
        let argument = format!("{victim} {} {}", delay + rng.u32(..delay), u8::from(grows));
        let mut job = program.launch(placement, size, &argument).start();
        let living = || (0..size).filter(|&rank| rank != victim);
        let with: Vec<u32> =
            living().map(|rank| job.report("with", rank).parse().unwrap()).collect();
        let joined = living().zip(&with).filter(|(_, with)| **with != 0);
        let all: u32 = joined.map(|(rank, _)| 1 << rank).sum();
        assert!(with.iter().all(|&it| it == all || it == 0), "{argument}: {with:?}");
        assert_eq!((all | 1 << victim) % (1 << OLD), 0b111, "{argument}: {with:?}");
    }
}
