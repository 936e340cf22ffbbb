//! Jobs that suffer several faults at once, in any phase, and recover.
//!
//! `CHAOS_JOBS=10000` runs more of them, and `CHAOS_JOBS=17..18` one again. The jobs over RDMA need a
//! guest of tests/rdma/rdma-vm.

mod scenario;
mod verdict;

use std::{
    collections::BTreeMap,
    env, fs,
    process::Command,
    sync::{Barrier, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use allfold_test_kit::{Process, Signal, until};

use self::{
    scenario::{Cut, Kind, Scenario},
    verdict::{FAULTS, judge},
};
use crate::host::{Host, Switch, cluster};

const HANG: Duration = Duration::from_secs(200);

/// Three hosts, which serve one job after another.
enum Cluster {
    Namespaces([Host; 3], Switch),
    /// They differ only in their ids, and share one adapter.
    Rdma,
}

impl Cluster {
    fn cut(&self, cut: &Cut, is_cut: bool) {
        let Self::Namespaces(hosts, switch) = self else { panic!("these hosts have no cables") };
        let host = &hosts[cut.host];
        match (cut.is_one_way, is_cut) {
            (false, true) => switch.cut_off(host),
            (false, false) => switch.reconnect(host),
            (true, _) => host.deafen(is_cut),
        }
    }

    fn command(&self, scenario: &Scenario, folder: &std::path::Path, rank: usize) -> Command {
        let (program, host) = (env!("CARGO_BIN_EXE_chaos-rank"), scenario.hosts[rank]);
        let mut command = match self {
            Self::Namespaces(hosts, _) => hosts[host].command(program),
            Self::Rdma => Command::new(program),
        };
        command.envs(matches!(self, Self::Rdma).then(|| ("NCCL_HOSTID", format!("host{host}"))));
        command.arg(folder).args([rank, scenario.hosts.len()].map(|it| it.to_string()));
        command.arg(if scenario.uses_shrink { "shrink" } else { "recover" });
        command.args(scenario.faults.get(&rank).iter().flat_map(|fault| fault.split(' ')));
        command.env("ALLFOLD_TIMEOUT", scenario.timeout().as_secs().to_string());
        command.env("ALLFOLD_TRANSPORT", scenario.transport).env("ALLFOLD_LOG", "off");
        command
    }

    /// What each rank printed, and how long a host was cut off. A rank that hung has no last line.
    fn run(&self, scenario: &Scenario) -> (Vec<Vec<String>>, Duration) {
        let (folder, (sender, lines)) = (tempfile::tempdir().unwrap(), mpsc::channel());
        let start = |rank| {
            let (command, sender) =
                (&mut self.command(scenario, folder.path(), rank), sender.clone());
            Process::start_with(command, move |line| _ = sender.send((rank, line)))
        };
        let ranks: Vec<_> = (0..scenario.hosts.len()).map(start).collect();
        drop(sender);
        let (start, mut said) = (Instant::now(), vec![Vec::new(); ranks.len()]);
        let (mut uncut, mut cut_until, mut stopped) = (scenario.cut.as_ref(), None, Vec::new());
        let (mut cut_at, mut outage) = (start, Duration::ZERO);
        while start.elapsed() < scenario.stretch * HANG {
            if uncut.is_none() && cut_until.is_none() {
                fs::write(folder.path().join("calm"), "").unwrap();
            }
            match lines.recv_timeout(Duration::from_millis(100)) {
                Ok((rank, line)) => {
                    if line == "fault" && scenario.stops(rank) {
                        stopped.push((rank, Instant::now() + scenario.stop));
                    }
                    let is_late = start.elapsed() > Duration::from_secs(5);
                    if let Some(cut) =
                        uncut.take_if(|cut| is_late || line == format!("phase {}", cut.phase))
                    {
                        cut_at = Instant::now();
                        self.cut(cut, true);
                        cut_until = Some(Instant::now() + cut.lasts);
                    }
                    said[rank].push(line);
                }
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
            }
            if cut_until.take_if(|end| *end <= Instant::now()).is_some() {
                scenario.cut.iter().for_each(|cut| self.cut(cut, false));
                outage = cut_at.elapsed();
            }
            for (rank, _) in stopped.extract_if(.., |(_, end)| *end <= Instant::now()) {
                ranks[rank].signal(Signal::CONT);
            }
        }
        drop(ranks);
        cut_until.and(scenario.cut.as_ref()).inspect(|cut| self.cut(cut, false));
        (said, if cut_until.is_some() { cut_at.elapsed() } else { outage })
    }

    /// Runs a job and judges it. It tells the story of one that goes wrong.
    fn try_out(&self, mut scenario: Scenario) -> (Kind, &'static str) {
        scenario.allow_for_load();
        let (said, outage) = self.run(&scenario);
        scenario.note_outage(outage);
        let verdict = judge(&scenario, &said);
        if FAULTS.contains(&verdict) {
            let story = said.iter().map(|lines| lines.iter().filter(|it| *it != "phase call"));
            eprintln!("{verdict}: {scenario:?}\n{:#?}", Vec::from_iter(story.map(Vec::from_iter)));
        }
        (scenario.kind, verdict)
    }
}

fn scenarios(usual: &str) -> impl Iterator<Item = Scenario> {
    let jobs = env::var("CHAOS_JOBS").unwrap_or(usual.into());
    let (first, end) = jobs.split_once("..").unwrap_or(("0", &jobs));
    (first.parse().unwrap()..end.parse().unwrap()).map(Scenario::draw)
}

fn conclude(outcomes: Vec<(Kind, &str)>) {
    let mut counts = BTreeMap::<_, u32>::new();
    outcomes.into_iter().for_each(|outcome| *counts.entry(outcome).or_default() += 1);
    counts.iter().for_each(|((kind, verdict), jobs)| println!("{kind:?}: {jobs} {verdict}"));
    assert!(!counts.is_empty() && counts.keys().all(|(_, verdict)| !FAULTS.contains(verdict)));
}

#[test]
fn over_rdma_ranks_that_are_killed_or_stopped_do_no_more_harm() {
    let on_rdma = |mut scenario: Scenario| {
        scenario.transport = if scenario.transport == "tcp" { "rdma" } else { "shm,rdma" };
        Cluster::Rdma.try_out(scenario)
    };
    let crosses = |it: &Scenario| it.transport == "tcp" || it.hosts.iter().any(|&host| host > 0);
    conclude(scenarios("16").filter(|it| it.cut.is_none() && crosses(it)).map(on_rdma).collect());
}

#[test]
fn no_hang_no_wrong_success_no_wrong_culprit_and_no_split_job() {
    let (quick, slow): (Vec<_>, Vec<_>) = scenarios("150").partition(|it| it.kind == Kind::Kills);
    // Slow jobs mostly wait.
    let workers = [5.min(quick.len()), 48.min(slow.len())];
    let (queues, outcomes) = ([quick, slow].map(Mutex::new), Mutex::new(Vec::new()));
    let built = Barrier::new(workers.iter().sum());
    let work = |queue: &Mutex<Vec<Scenario>>| {
        let (hosts, switch) = cluster([&["10.1.0.1/24"], &["10.1.0.2/24"], &["10.1.0.3/24"]]);
        // The kernel brings so many links up over some seconds.
        until("the links are up", || {
            hosts.iter().all(|it| it.sh("ip link show eth0").contains("state UP"))
        });
        let cluster = Cluster::Namespaces(hosts, switch);
        built.wait();
        while let Some(scenario) = { queue.lock().unwrap().pop() } {
            let outcome = cluster.try_out(scenario);
            outcomes.lock().unwrap().push(outcome);
        }
    };
    thread::scope(|scope| {
        for (queue, workers) in queues.iter().zip(workers) {
            (0..workers).for_each(|_| _ = scope.spawn(|| work(queue)));
        }
    });
    conclude(outcomes.into_inner().unwrap());
}
