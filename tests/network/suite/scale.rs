//! Many ranks, all over TCP. The stage runs this by itself, since it measures time.

use std::{fs, time::Instant};

use allfold_test_kit::{Process, SECOND, assert_within};

use crate::{
    host::Host,
    inspecting::{json, status},
    job::{RANK, start_rank},
};

const SIZE: usize = 128;

/// The seconds that the machine's cores have spent idle, summed, and how many cores there are.
fn idleness() -> (f64, f64) {
    let uptime = fs::read_to_string("/proc/uptime").unwrap();
    let cores = fs::read_to_string("/proc/stat").unwrap().matches("\ncpu").count();
    (uptime.split_whitespace().nth(1).unwrap().parse().unwrap(), cores as f64)
}

fn processor_seconds(rank: &Process) -> f64 {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each call is given a place for its result.
    unsafe {
        assert_eq!(libc::clock_getcpuclockid(rank.pid() as i32, &mut clock), 0);
        assert_eq!(libc::clock_gettime(clock, &mut time), 0);
    }
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

#[test]
fn a_job_of_128_ranks_joins_in_five_seconds_under_1024_descriptors() {
    let host = Host::new("big");
    let launch = |rank: usize| {
        let mut command = host.command("prlimit");
        command.args(["--nofile=1024", RANK]).env("ALLFOLD_ROOT", "127.0.0.1:7000");
        start_rank(command.env("NCCL_HOSTID", rank.to_string()), rank, SIZE)
    };
    let (start, (idle_before, cores)) = (Instant::now(), idleness());
    let ranks: Vec<_> = (0..SIZE).map(launch).collect();
    ranks.iter().for_each(|rank| assert_eq!(rank.line(), "joined"));
    let (elapsed, idle) = (start.elapsed().as_secs_f64(), idleness().0 - idle_before);
    let busy: f64 = ranks.iter().map(processor_seconds).sum();
    let open = |rank: &Process| fs::read_dir(format!("/proc/{}/fd", rank.pid())).unwrap().count();
    let descriptors = ranks.iter().map(open).max().unwrap();
    println!(
        "{SIZE} ranks started and joined in {elapsed:.2} s, using {busy:.2} s of processor time \
         and up to {descriptors} descriptors each"
    );
    // Time that went to other programs does not count; time that went to nobody does.
    assert!(elapsed.min((busy + idle) / cores) < 5.0);
    assert!(descriptors < 40);

    ranks.iter().for_each(|rank| rank.tell("sum 3"));
    ranks.iter().for_each(|rank| assert_eq!(rank.line(), "done"));
}

#[test]
fn the_status_of_200_ranks_comes_within_a_second() {
    const SIZE: usize = 200;
    let host = Host::new("big");
    let launch = |rank: usize| {
        let mut command = host.command(RANK);
        command.env("ALLFOLD_ROOT", "127.0.0.1:7000").env("NCCL_HOSTID", (rank / 8).to_string());
        start_rank(&mut command, rank, SIZE)
    };
    let ranks: Vec<_> = (0..SIZE).map(launch).collect();
    ranks.iter().for_each(|rank| assert_eq!(rank.line(), "joined"));
    ranks.iter().for_each(|rank| rank.tell("sum 3"));
    ranks.iter().for_each(|rank| assert_eq!(rank.line(), "done"));
    assert_within(SECOND, || {
        let start = Instant::now();
        let found = json(&host, &ranks[77]);
        println!("{SIZE} ranks answered in {:.2?}", start.elapsed());
        let ranks = found["communicators"][0]["ranks"].as_array().unwrap();
        assert_eq!(ranks.iter().filter(|it| it["counters"]["collectives"] == 1).count(), SIZE);
        start.elapsed()
    });
    assert!(status(&host, &ranks[0], &[]).lines().count() < 24);
}
