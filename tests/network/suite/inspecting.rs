//! `allfold status` and `allfold bench --pairs` name what is wrong with a job on several hosts.
//!
//! The hosts share one list of processes, so each question names one process. All that it learns of the
//! others then comes over the network.

use std::{process::Stdio, thread, time::Instant};

use allfold_test_kit::{Process, SECOND, Signal, assert_contains, eventually};
use serde_json::{Value, json};

use crate::{
    host::{Host, Switch, cluster},
    job::{Job, allfold},
};

pub(crate) fn status(host: &Host, of: &Process, option: &[&str]) -> String {
    let output = host
        .command(allfold())
        .args(["status", &of.pid().to_string()])
        .args(option)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn json(host: &Host, of: &Process) -> Value {
    serde_json::from_str(&status(host, of, &["--json"])).unwrap()
}

/// Waits for a finding of this kind, and gives the status that has it.
fn finding(host: &Host, of: &Process, kind: &str) -> Value {
    eventually(30 * SECOND, || Some(json(host, of)).filter(|it| it["findings"][0]["kind"] == kind))
}

fn three_hosts() -> ([Host; 3], Switch) {
    cluster([&["10.1.0.1/24"], &["10.1.0.2/24"], &["10.1.0.3/24"]])
}

fn column(communicator: &Value, field: &str) -> Value {
    communicator["ranks"].as_array().unwrap().iter().map(|rank| rank[field].clone()).collect()
}

#[test]
fn a_slow_rank_is_the_straggler_and_a_healthy_job_has_none() {
    let ([a, b, c], _switch) = three_hosts();
    let [slow, healthy] = [(); 2].map(|()| Job::start(&[&a, &a, &b, &c], ""));
    healthy.works().tell("steps 20");
    for (rank, process) in slow.works().ranks.iter().enumerate() {
        process.tell(if rank == 2 { "steps 120" } else { "steps 20" });
    }
    thread::sleep(3 * SECOND);
    let found = json(&a, &slow.ranks[0]);
    let [world] = &found["communicators"].as_array().unwrap()[..] else { panic!("{found}") };
    assert_eq!(world["straggler"], 2, "{found}");
    assert!((0.07..0.13).contains(&world["late_seconds"].as_f64().unwrap()), "{found}");
    assert_eq!(column(world, "host"), json!(["node-0", "node-0", "node-1", "node-2"]));
    let culprit = format!("Straggler: rank 2 (host node-1, process {})", slow.ranks[2].pid());
    assert_contains(&status(&c, &slow.ranks[3], &[]), &[&culprit, "shm,tcp", "all-reduce"]);

    let found = json(&a, &healthy.ranks[0]);
    assert_eq!(
        (&found["communicators"][0]["straggler"], &found["findings"]),
        (&Value::Null, &json!([]))
    );
}

#[test]
fn a_stopped_rank_is_named_within_two_seconds() {
    let ([a, b, c], _switch) = three_hosts();
    let job = Job::start(&[&a, &b, &b, &c], "");
    job.works().ranks[1].signal(Signal::STOP);
    job.tell("sum 3");
    finding(&a, &job.ranks[0], "hang");
    let start = Instant::now();
    let found = json(&c, &job.ranks[3]);
    assert!(start.elapsed() < 2 * SECOND, "{:?}", start.elapsed());
    let world = &found["communicators"][0];
    assert_eq!(column(world, "state"), json!(["waiting", "stopped", "waiting", "waiting"]));
    assert_eq!(column(world, "waits_for"), json!([[1], [], [1], [1]]));
    assert_contains(
        found["findings"][0]["text"].as_str().unwrap(),
        &["rank 1 (host node-1", "is stopped"],
    );
    // Asked itself, it can say nothing of the others.
    assert_eq!(
        column(&json(&b, &job.ranks[1])["communicators"][0], "state"),
        json!(["unknown", "stopped", "unknown", "unknown"])
    );
    job.ranks[1].signal(Signal::CONT);
    job.expect("done");
}

/// Two ranks on each of two hosts, and a communicator for each host besides.
fn split_job(a: &Host, b: &Host) -> Job {
    let job = Job::start(&[a, a, b, b], "");
    job.works()
        .ranks
        .iter()
        .enumerate()
        .for_each(|(rank, it)| it.tell(&format!("split {}", rank / 2)));
    job.expect("done");
    job
}

#[test]
fn a_deadlock_across_two_communicators_is_named_from_another_host() {
    let ([a, b, _], _switch) = three_hosts();
    let job = split_job(&a, &b);
    job.ranks
        .iter()
        .zip(["sum 3", "sum 3", "sum 3", "sum-in-part 3"])
        .for_each(|(it, order)| it.tell(order));
    let found = finding(&a, &job.ranks[0], "deadlock");
    let [finding] = &found["findings"].as_array().unwrap()[..] else { panic!("{found}") };
    let processes = [2, 3].map(|rank| format!("process {})", job.ranks[rank].pid()));
    assert_contains(finding["text"].as_str().unwrap(), &[&processes[0], &processes[1]]);
    let [one, other] = &finding["ranks"].as_array().unwrap()[..] else { panic!("{found}") };
    assert_ne!(one["communicator"], other["communicator"]);
    assert_eq!(found["communicators"].as_array().unwrap().len(), 3);
}

#[test]
fn a_hang_is_followed_through_another_hosts_communicator_to_its_root() {
    let ([a, b, _], _switch) = three_hosts();
    let job = split_job(&a, &b);
    job.ranks
        .iter()
        .zip(["sum 3", "sum 3", "sum-in-part 3"])
        .for_each(|(it, order)| it.tell(order));
    thread::sleep(2 * SECOND);
    let found = finding(&a, &job.ranks[0], "hang");
    let [finding] = &found["findings"].as_array().unwrap()[..] else { panic!("{found}") };
    let root = format!("process {}) is running, but has not made the call", job.ranks[3].pid());
    assert_contains(finding["text"].as_str().unwrap(), &[&root]);
}

/// The verdict of four hosts, of which the last sends slowly to the addresses in `range`.
fn pairs(range: &str) -> Value {
    let (hosts, _switch) =
        cluster([&["10.1.0.1/24"], &["10.1.0.2/24"], &["10.1.0.3/24"], &["10.1.0.4/24"]]);
    // All links have a limit, which the load of this machine then does not change.
    for (index, host) in hosts.iter().enumerate() {
        host.sh(&format!(
            "tc qdisc add dev eth0 root handle 1: htb default 1
             tc class add dev eth0 parent 1: classid 1:1 htb rate 800mbit
             tc class add dev eth0 parent 1: classid 1:2 htb rate 100mbit
             [ {index} != 3 ] || tc filter add dev eth0 parent 1: u32 match ip dst {range} flowid 1:2"
        ));
    }
    // With two ranks to a core, a rank yields where it would spin and hold up another host's.
    // SAFETY: it has no preconditions.
    let core = unsafe { libc::sched_getcpu() }.to_string();
    let start = |rank: usize| {
        let mut command = hosts[rank / 2].command("taskset");
        command.args(["--cpu-list", &core]).arg(allfold());
        command.args(["bench", "--pairs", "--json"]).env("RANK", rank.to_string());
        command.envs([
            ("WORLD_SIZE", "8"),
            ("ALLFOLD_ROOT", "10.1.0.1:7000"),
            ("ALLFOLD_TIMEOUT", "60"),
        ]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let ranks: Vec<_> = (0..8).map(start).collect();
    let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
    assert!(outputs.iter().all(|it| it.status.success()), "{outputs:?}");
    assert_contains(&String::from_utf8_lossy(&outputs[0].stderr), &["####] 6/6 pairs"]);
    serde_json::from_slice(&outputs[0].stdout).unwrap()
}

#[test]
fn a_slow_link_and_a_slow_host_are_named() {
    let link = pairs("10.1.0.2/32");
    assert_eq!(
        (&link["slow_hosts"], &link["slow_links"]),
        (&json!([]), &json!([[3, 1]])),
        "{link}"
    );
    assert_contains(
        link["findings"][0].as_str().unwrap(),
        &["Slow link: from node-3 (rank 6) to node-1 (rank 2)"],
    );
    let host = pairs("10.1.0.0/24");
    assert_eq!((&host["slow_hosts"], &host["slow_links"]), (&json!([3]), &json!([])), "{host}");
}
