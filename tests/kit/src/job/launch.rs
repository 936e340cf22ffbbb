//! The test's side of a job: its processes, what they report, and their end.

use std::{
    env,
    fs::File,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use super::Folder;
use crate::{
    Process, Signal, assert_contains, now,
    process::{FINISHED, HANG_TIMEOUT},
    rerun,
};

/// Where a job's ranks are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    /// Processes of one host, over shared memory.
    Shm,
    /// Processes of one host, over the network.
    Network,
    /// Threads of one process.
    Threads,
    /// Processes, each on the host with the letter at its rank.
    Hosts(&'static str),
}

impl Placement {
    /// The placements to try. `NETWORK_ONLY=1` leaves out those that use no network, for a run that
    /// repeats the tests on another one.
    pub fn among<const N: usize>(all: [Self; N]) -> impl Iterator<Item = Self> {
        let network_only = env::var("NETWORK_ONLY").is_ok_and(|it| it == "1");
        let is_wanted = move |it: &Self| !network_only || !matches!(it, Self::Shm | Self::Threads);
        assert!(all.iter().any(is_wanted), "none of {all:?} uses a network");
        all.into_iter().filter(is_wanted)
    }

    /// One placement for each way in which processes talk, as [`Self::among`] chooses them.
    pub fn each_transport() -> impl Iterator<Item = Self> {
        Self::among([Self::Shm, Self::Network])
    }

    fn transports(self) -> String {
        let network = env::var("ALLFOLD_TRANSPORT").unwrap_or("tcp".into());
        match self {
            Self::Shm | Self::Threads => "shm".into(),
            Self::Network => network,
            Self::Hosts(_) => format!("shm,{network}"),
        }
    }
}

/// A job that has not been started.
pub struct Launch {
    commands: Vec<Command>,
    title: String,
    folder: TempDir,
}

impl Launch {
    pub(super) fn new(test: &str, placement: Placement, size: usize, argument: String) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let ranks: Vec<_> = (0..size).map(|rank| rank.to_string()).collect();
        let processes = if placement == Placement::Threads { vec![ranks.join(",")] } else { ranks };
        let command = |(index, ranks): (usize, &String)| {
            let log = File::create(folder.path().join(format!("log-{index}"))).unwrap();
            let role = format!("{ranks}\n{size}\n{}\n{argument}", folder.path().display());
            let mut command = rerun(test, &role);
            command.stderr(log);
            command
                .env("ALLFOLD_TRANSPORT", placement.transports())
                .env("NCCL_SOCKET_IFNAME", "=lo");
            if let Placement::Hosts(hosts) = placement {
                command.env("NCCL_HOSTID", &hosts[index..=index]);
            }
            command
        };
        let commands = processes.iter().enumerate().map(command).collect();
        Self { commands, title: format!("{size} ranks, {placement:?}, {argument:?}"), folder }
    }

    /// Sets an environment variable in every process.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.commands.iter_mut().for_each(|command| _ = command.env(name, value));
        self
    }

    /// Sets an environment variable in one process.
    pub fn env_of(mut self, rank: usize, name: &str, value: &str) -> Self {
        self.commands[rank].env(name, value);
        self
    }

    /// Starts the processes.
    pub fn start(mut self) -> Job {
        let processes = self.commands.iter_mut().map(Process::start).collect();
        let folder = Folder(self.folder.path().into());
        Job { processes, title: self.title, folder, _files: self.folder }
    }

    /// Runs the job, which must succeed.
    pub fn run(self) {
        self.start().finish();
    }
}

/// A running job. Dropping it kills what is left, and shows the logs if the test is failing.
pub struct Job {
    processes: Vec<Process>,
    title: String,
    /// What the ranks and the test share.
    pub folder: Folder,
    _files: TempDir,
}

/// An error as a rank reported it.
#[derive(Debug)]
pub struct Reported {
    /// When the rank got the error.
    pub time: Duration,
    /// The name of the error's kind.
    pub kind: String,
    /// The rank that the error blames.
    pub rank: Option<usize>,
    /// The error's text.
    pub message: String,
}

impl Job {
    /// Waits for every process to run its closure to the end.
    pub fn finish(&mut self) {
        for index in 0..self.processes.len() {
            self.expect_success(index);
            assert_contains(&self.log(index), &[FINISHED]);
        }
    }

    /// Waits for one process to exit with success.
    pub fn expect_success(&mut self, rank: usize) {
        let exit = self.until("an exit", |job| job.processes[rank].exit_status());
        assert!(exit.success(), "process {rank} failed");
    }

    /// The process id of `rank`.
    pub fn pid(&self, rank: usize) -> u32 {
        self.processes[rank].pid()
    }

    /// Sends a signal to the process of `rank`.
    pub fn signal(&self, rank: usize, signal: Signal) {
        self.processes[rank].signal(signal);
    }

    /// What `rank` has written to its standard error so far.
    pub fn log(&self, rank: usize) -> String {
        self.folder.peek(&format!("log-{rank}")).unwrap()
    }

    /// Waits for a [report](super::Rank::report) of `rank`.
    pub fn report(&mut self, key: &str, rank: usize) -> String {
        self.until(key, |job| job.folder.peek(&format!("{key}-{rank}")))
    }

    /// Waits for a time that `rank` reports.
    pub fn time(&mut self, key: &str, rank: usize) -> Duration {
        Duration::from_micros(self.report(key, rank).parse().unwrap())
    }

    /// Waits for the error that `rank` reports.
    pub fn error(&mut self, rank: usize) -> Reported {
        let report = self.report("error", rank);
        let [time, kind, rank, message] = report.splitn(4, '\n').collect::<Vec<_>>()[..] else {
            panic!("a report of {report:?}");
        };
        let rank = rank.trim_matches(|it: char| !it.is_ascii_digit()).parse().ok();
        let time = Duration::from_micros(time.parse().unwrap());
        Reported { time, kind: kind.into(), rank, message: message.into() }
    }

    /// Checks that each of `ranks` got an error of this kind, naming the culprit's process. Returns
    /// the time at which the last one did.
    #[track_caller]
    pub fn expect_blame(
        &mut self,
        ranks: impl IntoIterator<Item = usize>,
        kind: &str,
        culprit: usize,
    ) -> Duration {
        let process = format!("process {})", self.pid(culprit));
        let errors: Vec<_> = ranks.into_iter().map(|rank| self.error(rank)).collect();
        for error in &errors {
            assert_eq!((&*error.kind, error.rank), (kind, Some(culprit)), "{errors:#?}");
            assert_contains(&error.message, &[&format!("rank {culprit} (host "), &process]);
        }
        errors.iter().map(|error| error.time).max().unwrap()
    }

    /// Kills `victim`, checks that each of `ranks` names it, and returns how long that took.
    #[track_caller]
    pub fn kill(&mut self, victim: usize, ranks: impl IntoIterator<Item = usize>) -> Duration {
        let start = now();
        self.signal(victim, Signal::KILL);
        self.expect_blame(ranks, "Remote", victim).saturating_sub(start)
    }

    /// Waits for `ready`, but not once a rank has failed an assertion.
    pub fn until<T>(&mut self, what: &str, mut ready: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = ready(self) {
                return value;
            }
            let mut exits = self.processes.iter_mut().filter_map(|it| it.exit_status());
            assert!(!exits.any(|exit| exit.code() == Some(101)), "a rank panicked");
            assert!(start.elapsed() < HANG_TIMEOUT, "hung, waiting for {what}");
            thread::sleep(Duration::from_millis(3));
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let exits: Vec<_> = self.processes.iter_mut().map(Process::end).collect();
        for (index, exit) in exits.into_iter().enumerate() {
            if thread::panicking() {
                eprintln!("--- process {index} of {} ({exit})\n{}", self.title, self.log(index));
            }
        }
    }
}
