//! Every collective gives the scalar reference's bits, wherever the ranks are.

use allfold::{
    Bool, Communicator, Counts, DataType, Group, ReduceOp,
    raw::{self, Kind, Memory, Operator},
};
use allfold_test_kit::{Case, Placement, Program, Rng};

#[test]
fn every_collective_type_and_operator() {
    let program = Program::new(|rank| {
        let (world, mut random) = (rank.join(), Rng::with_seed(1));
        for kind in Case::collectives().into_iter().filter(|&kind| kind != Kind::Barrier) {
            let operators = if kind.reduces() { &Operator::ALL[..] } else { &[Operator::Sum] };
            for (data_type, &operator) in DataType::ALL
                .into_iter()
                .flat_map(|it| operators.iter().map(move |op| (it, op)))
                .filter(|(it, op)| op.applies_to(*it))
            {
                let count = 64 + random.usize(..64);
                Case {
                    kind,
                    data_type,
                    operator,
                    count,
                    ..Case::random(&mut random, rank.size, 1)
                }
                .check(&world);
            }
        }
    });
    for placement in
        Placement::among([Placement::Shm, Placement::Network, Placement::Hosts("aaabb")])
    {
        program.launch(placement, 5, "").run();
    }
}

/// The argument is the number of calls.
fn random_calls() -> Program {
    Program::new(|rank| {
        let (world, mut random) = (rank.join(), Rng::with_seed(rank.size as u64));
        for _ in 0..rank.argument.parse().unwrap() {
            Case::random(&mut random, rank.size, 1 << 22).check(&world);
        }
    })
}

#[test]
fn random_calls_over_shared_memory() {
    let program = random_calls();
    (1..=9).for_each(|size| program.launch(Placement::Shm, size, 150).run());
}

/// So many exchange in fours even where they share cores.
#[test]
fn small_reductions_among_many_ranks() {
    let program = Program::new(|rank| {
        let (world, mut random) = (rank.join(), Rng::with_seed(4));
        for _ in 0..30 {
            let case = Case::random(&mut random, rank.size, 1);
            Case { kind: Kind::AllReduce, count: 1 + random.usize(..40), ..case }.check(&world);
        }
    });
    program.launch(Placement::Threads, 44, "").run();
}

#[test]
fn random_calls_over_the_network() {
    let program = random_calls();
    [2, 3, 4, 7].into_iter().for_each(|size| program.launch(Placement::Network, size, 150).run());
}

#[test]
fn random_calls_between_threads() {
    let program = random_calls();
    [2, 3, 6].into_iter().for_each(|size| program.launch(Placement::Threads, size, 150).run());
}

#[test]
fn random_calls_across_even_uneven_and_round_robin_hosts() {
    let program = random_calls();
    for hosts in ["aabb", "aaabbb", "abbbbcc", "ababa", "aaaabbbbcc"] {
        program.launch(Placement::Hosts(hosts), hosts.len(), 100).run();
    }
}

#[test]
fn the_typed_calls_mean_what_they_say() {
    let program = Program::new(|rank| {
        let world = rank.join();
        let (me, at_1) =
            (rank.rank as i32, |values: &[i32]| values.repeat((rank.rank == 1).into()));
        let row = [10 * me, 10 * me + 1, 10 * me + 2];
        let into = |len, call: &dyn Fn(&mut Vec<i32>) -> allfold::Result<()>| {
            let mut output = vec![-1; len];
            call(&mut output).map(|()| output).unwrap()
        };
        let within = |call: &dyn Fn(&mut [i32; 3]) -> allfold::Result<()>| {
            let mut buffer = row;
            call(&mut buffer).map(|()| buffer).unwrap()
        };
        let (column, rooted) = ([me, 10 + me, 20 + me], at_1(&row).len());
        assert_eq!(into(3, &|to| world.all_reduce(&row, to, ReduceOp::Avg)), [10, 11, 12]);
        assert_eq!(
            within(&|it| world.all_reduce_in_place(it, ReduceOp::PreMulSum(me))),
            [50, 53, 56]
        );
        assert_eq!(
            into(rooted, &|to| world.reduce(&row, to, ReduceOp::Max, 1)),
            at_1(&[20, 21, 22])
        );
        let reduced = within(&|it| world.reduce_in_place(it, ReduceOp::Prod, 1));
        assert_eq!(reduced, if me == 1 { [0, 231, 528] } else { row });
        assert_eq!(within(&|it| world.broadcast(it, 2)), [20, 21, 22]);
        assert_eq!(into(3, &|to| world.all_gather(&[me], to)), [0, 1, 2]);
        assert_eq!(within(&|it| world.all_gather_in_place(it)), [0, 11, 22]);
        assert_eq!(into(1, &|to| world.reduce_scatter(&row, to, ReduceOp::Min)), [me]);
        let scattered = within(&|it| world.reduce_scatter_in_place(it, ReduceOp::Sum));
        assert_eq!(scattered[rank.rank], 30 + 3 * me);
        assert_eq!(into(3, &|to| world.all_to_all(&row, to)), column);
        assert_eq!(within(&|it| world.all_to_all_in_place(it)), column);
        assert_eq!(into(rooted, &|to| world.gather(&[me], to, 1)), at_1(&[0, 1, 2]));
        assert_eq!(into(1, &|to| world.scatter(&at_1(&row), to, 1)), [10 + me]);

        let sums = [[-1; 3], [0, 1, 2], [10, 12, 14], [30, 33, 36]];
        assert_eq!(into(3, &|to| world.scan(&row, to, ReduceOp::Sum)), sums[rank.rank + 1]);
        assert_eq!(within(&|it| world.scan_in_place(it, ReduceOp::Sum)), sums[rank.rank + 1]);
        assert_eq!(into(3, &|to| world.exclusive_scan(&row, to, ReduceOp::Sum)), sums[rank.rank]);
        let below = within(&|it| world.exclusive_scan_in_place(it, ReduceOp::Sum));
        assert_eq!(below, sums[rank.rank.max(1)]);
        let mut flags = [me == 1, me > 0].map(Bool::from);
        world.all_reduce_in_place(&mut flags, ReduceOp::BitXor).unwrap();
        assert_eq!(flags.map(bool::from), [true, false]);

        // Rank r has r elements, or gets them.
        let (own, packed) = (&row[..rank.rank], Counts::new(&[0, 1, 2]));
        let (spread, share) = (packed.at(&[99, 3, 0]), [0..0, 0..1, 1..3][rank.rank].clone());
        assert_eq!(into(4, &|to| world.all_gather_uneven(own, to, spread)), [20, 21, -1, 10]);
        assert_eq!(
            into(rooted, &|to| world.gather_uneven(own, to, packed, 1)),
            at_1(&[10, 20, 21])
        );
        let scattered = into(own.len(), &|to| world.scatter_uneven(&at_1(&row), packed, to, 1));
        assert_eq!(scattered, [10, 11, 12][share.clone()]);
        let sum =
            into(own.len(), &|to| world.reduce_scatter_uneven(&row, packed, to, ReduceOp::Sum));
        assert_eq!(sum, sums[3][share.clone()]);
        let each = [rank.rank; 3];
        let swapped = into(3 * own.len(), &|to| {
            let mut group = Group::new();
            group.all_to_all_uneven(&world, &row, packed, to, Counts::new(&each))?;
            group.run()
        });
        let from = |peer: i32| share.clone().map(move |at| 10 * peer + at as i32);
        assert_eq!(swapped, Vec::from_iter((0..3).flat_map(from)));
        for (counts, words) in [
            (Counts::new(&[0, 1]), "counts add up to 1"),
            (Counts::new(&[1, 2]), "has 2 blocks or counts, and needs 3"),
            (Counts::new(&[usize::MAX, 2, 2]), "counts add up to 18446744073709551619"),
            (packed.at(&[0, 0]), "3 counts and 2 displacements"),
            (packed.at(&[0, 0, 2]), "its block 2 ends at 4"),
            (packed.at(&[0, 1, 0]), "output block 2 and output block 1 overlap"),
        ] {
            let error = world.all_gather_uneven(own, &mut [0; 3], counts).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
    });
    program.launch(Placement::Threads, 3, "").run();
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_come() {
    let program = Program::new(|rank| {
        let world = rank.join();
        for late in 0..rank.size {
            if rank.rank == late {
                std::thread::sleep(std::time::Duration::from_millis(30));
                rank.report("came", "");
            }
            world.barrier().unwrap();
            assert!(rank.folder.peek(&format!("came-{late}")).is_some());
        }
    });
    program.launch(Placement::Hosts("aabbc"), 5, "").run();
}

#[test]
fn every_pair_exchanges_messages_of_random_lengths_in_order() {
    let program = Program::new(|rank| {
        let world = rank.join();
        let message = |round: usize, from: usize, to: usize, index: usize| {
            let mut random = Rng::with_seed((((round * 16 + from) * 16 + to) * 2 + index) as u64);
            let (bits, seed) = (random.usize(..23), random.get_seed());
            let len = random.usize(..1 << bits);
            let mut bytes =
                raw::reference::sample(DataType::Uint8, 509, seed).repeat(len / 509 + 1);
            bytes.truncate(len);
            bytes
        };
        for round in 0..10 {
            let pairs = || (0..rank.size).flat_map(|peer| [(peer, 0), (peer, 1)]);
            let sent: Vec<_> =
                pairs().map(|(to, index)| message(round, rank.rank, to, index)).collect();
            let due: Vec<_> =
                pairs().map(|(from, index)| message(round, from, rank.rank, index)).collect();
            let mut received: Vec<_> = due.iter().map(|message| vec![0; message.len()]).collect();
            let mut group = Group::new();
            for (((peer, _), input), output) in pairs().zip(&sent).zip(&mut received) {
                group.receive(&world, output, peer).unwrap();
                group.send(&world, input, peer).unwrap();
            }
            group.run().unwrap();
            assert!(received == due, "round {round}");
        }
    });
    for placement in
        Placement::among([Placement::Shm, Placement::Network, Placement::Hosts("aabb")])
    {
        program.launch(placement, 4, "").run();
    }
}

/// Over 4 GiB of address space on few pages: one piece of memory over and over, and then a last
/// piece of its own, which starts at byte 2^32.
fn folded_memory() -> &'static mut [u8] {
    const PIECE: usize = 1 << 22;
    const LEN: usize = (1 << 32) + PIECE;
    // SAFETY: it maps only into a range that it has reserved, and never unmaps it.
    unsafe {
        let file = libc::memfd_create(c"piece".as_ptr(), 0);
        assert_eq!(libc::ftruncate(file, PIECE as i64), 0);
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_ANONYMOUS | libc::MAP_PRIVATE);
        let start =
            libc::mmap(std::ptr::null_mut(), LEN, access, flags | libc::MAP_NORESERVE, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        for piece in (0..1 << 32).step_by(PIECE).map(|offset| start.byte_add(offset)) {
            let flags = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE;
            assert_eq!(libc::mmap(piece, PIECE, access, flags, file, 0), piece);
        }
        std::slice::from_raw_parts_mut(start.cast(), LEN)
    }
}

#[test]
fn lengths_pass_four_gibibytes() {
    let program = Program::new(|rank| {
        let (world, input, output) = (rank.join(), folded_memory(), folded_memory());
        let (first, last) = (7, input.len() - 7);
        (input[first], input[last]) = (1 + rank.rank as u8, 10 + rank.rank as u8);
        let case = Case { data_type: DataType::Uint8, ..Case::sum(input.len()) };
        let call = case.call(input.as_ptr(), output.as_mut_ptr(), rank.rank);
        // SAFETY: both have `count` bytes.
        unsafe { raw::run(&world, &call, Memory::Host) }.unwrap();
        assert_eq!((output[first], output[last]), (3, 21));
        if rank.rank == 0 {
            world.send(input, 1).unwrap();
        } else {
            world.receive(output, 0).unwrap();
            assert_eq!((output[first], output[last]), (1, 10));
        }
    });
    program.launch(Placement::Shm, 2, "").run();
}

#[test]
fn many_communicators_work_side_by_side() {
    let program = Program::new(|rank| {
        let (world, mut random) = (rank.join(), Rng::with_seed(2));
        let all: Vec<Communicator> = (0..32).map(|_| world.duplicate().unwrap()).collect();
        drop(world);
        for _ in 0..200 {
            Case::random(&mut random, rank.size, 1 << 12).check(&all[random.usize(..all.len())]);
        }
        // In a group, the ranks need not take the communicators in the same order.
        let mut values: Vec<_> = (0..all.len()).map(|index| [index as u32]).collect();
        let mut calls: Vec<_> = all.iter().zip(&mut values).collect();
        calls.rotate_left(5 * rank.rank);
        let mut group = Group::new();
        for (world, value) in calls {
            group.all_reduce_in_place(world, value, ReduceOp::Sum).unwrap();
        }
        group.run().unwrap();
        assert!(values.iter().zip(0..).all(|(value, index)| *value == [3 * index]));
    });
    program.launch(Placement::Hosts("aab"), 3, "").run();
}
