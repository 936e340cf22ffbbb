//! One rank of a test job. It joins, prints `joined`, and then obeys the lines on its input,
//! printing `done` after each. An error is printed as `error KIND RANK: TEXT`.
//!
//! It joins from the launcher's variables, or by a unique id passed through the folder `$STORE`.

use std::{env, io, process::ExitCode, thread, time::Duration};

use allfold::{Communicator, Job, ReduceOp, Result};
use allfold_test_kit::Folder;

fn join() -> Result<Communicator> {
    let Some(folder) = env::var_os("STORE") else { return Communicator::from_env() };
    let job = Job::from_env()?;
    Communicator::builder().from_store(&Folder(folder.into()), "id", job.rank(), job.size())
}

fn sum(world: &Communicator, count: usize) -> Result<()> {
    let (rank, size) = (world.rank() as u32, world.size() as u32);
    let mut values: Vec<_> = (0..count as u32).map(|index| index + rank).collect();
    world.all_reduce_in_place(&mut values[..], ReduceOp::Sum)?;
    assert!((0..).zip(values).all(|(index, sum)| sum == size * index + size * (size - 1) / 2));
    Ok(())
}

fn run() -> Result<()> {
    let (mut world, mut part) = (join()?, None);
    println!("joined");
    for line in io::stdin().lines().map_while(io::Result::ok) {
        let mut words = line.split(' ');
        let order = words.next().unwrap_or_default();
        let mut number = || words.next().and_then(|word| word.parse().ok()).expect("a number");
        match order {
            "sum" => sum(&world, number())?,
            "sum-for-ever" => loop {
                sum(&world, 1000)?;
                thread::sleep(Duration::from_millis(10));
            },
            // Each step takes this many milliseconds before its sum.
            "steps" => {
                let pause = Duration::from_millis(number() as u64);
                loop {
                    thread::sleep(pause);
                    sum(&world, 1000)?;
                }
            }
            "split" => part = world.split(Some(number() as u32), 0)?,
            "sum-in-part" => sum(part.as_ref().expect("a split"), number())?,
            "send" => {
                let peer = number();
                world.send(&vec![7u8; number()][..], peer)?;
            }
            "receive" => {
                let (peer, mut bytes) = (number(), vec![0u8; number()]);
                world.receive(&mut bytes[..], peer)?;
                assert!(bytes == vec![7; bytes.len()]);
            }
            "recover" => {
                let gone;
                (world, gone) = world.recover()?;
                println!("without {gone:?}");
            }
            "fail" => assert!(world.barrier().is_err()),
            "close" => return world.close().inspect(|()| println!("done")),
            "exit" => std::process::exit(0),
            _ => panic!("unknown order: {line}"),
        }
        println!("done");
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    let rank = error.rank().map_or("-".into(), |rank| rank.to_string());
    println!("error {:?} {rank}: {error}", error.kind());
    ExitCode::FAILURE
}
