//! The test's side of a job: its processes, what they report, and their end.

use std::{
    env,
    fs::File,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use super::{Folder, IDENTITY, assert_contains, folder::PATIENCE, now};

pub(super) const FINISHED: &str = "the ranks of this process have finished";

/// Where a job's ranks are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Placement {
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
    pub(crate) const LINKS: [Self; 2] = [Self::Shm, Self::Network];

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
pub(crate) struct Launch {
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
            let mut command = Command::new(env::current_exe().unwrap());
            command.args([test, "--exact", "--nocapture"]).stdout(Stdio::null()).stderr(log);
            command
                .env(IDENTITY, format!("{ranks}\n{size}\n{}\n{argument}", folder.path().display()));
            command
                .env("ALLFOLD_TRANSPORT", placement.transports())
                .env("NCCL_SOCKET_IFNAME", "=lo");
            if let Placement::Hosts(hosts) = placement {
                command.env("NCCL_HOSTID", &hosts[index..=index]);
            }
            let signal = Some(rustix::process::Signal::KILL);
            // SAFETY: it makes one system call. With it, no rank outlives a test that is killed.
            unsafe {
                command
                    .pre_exec(move || Ok(rustix::process::set_parent_process_death_signal(signal)?))
            };
            command
        };
        let commands = processes.iter().enumerate().map(command).collect();
        Self { commands, title: format!("{size} ranks, {placement:?}, {argument:?}"), folder }
    }

    pub(crate) fn env(mut self, name: &str, value: &str) -> Self {
        self.commands.iter_mut().for_each(|command| _ = command.env(name, value));
        self
    }

    pub(crate) fn env_of(mut self, rank: usize, name: &str, value: &str) -> Self {
        self.commands[rank].env(name, value);
        self
    }

    pub(crate) fn start(mut self) -> Job {
        let processes = self.commands.iter_mut().map(|command| command.spawn().unwrap()).collect();
        let folder = Folder(self.folder.path().into());
        Job { processes, title: self.title, folder, _files: self.folder }
    }

    /// Runs the job, which must succeed.
    pub(crate) fn run(self) {
        self.start().finish();
    }
}

/// A running job. Dropping it kills what is left, and shows the logs if the test is failing.
pub(crate) struct Job {
    processes: Vec<Child>,
    title: String,
    pub(crate) folder: Folder,
    _files: TempDir,
}

/// An error as a rank reported it.
#[derive(Debug)]
pub(crate) struct Reported {
    pub(crate) time: Duration,
    pub(crate) kind: String,
    pub(crate) rank: Option<usize>,
    pub(crate) message: String,
}

impl Job {
    pub(crate) fn finish(&mut self) {
        for index in 0..self.processes.len() {
            self.expect_success(index);
            assert_contains(&self.log(index), &[FINISHED]);
        }
    }

    pub(crate) fn expect_success(&mut self, rank: usize) {
        let exit = self.until("an exit", |job| job.processes[rank].try_wait().unwrap());
        assert!(exit.success(), "process {rank} failed");
    }

    pub(crate) fn pid(&self, rank: usize) -> u32 {
        self.processes[rank].id()
    }

    pub(crate) fn signal(&self, rank: usize, signal: i32) {
        // SAFETY: it takes no pointer.
        assert_eq!(unsafe { libc::kill(self.pid(rank) as i32, signal) }, 0);
    }

    pub(crate) fn log(&self, rank: usize) -> String {
        self.folder.peek(&format!("log-{rank}")).unwrap()
    }

    pub(crate) fn report(&mut self, key: &str, rank: usize) -> String {
        self.until(key, |job| job.folder.peek(&format!("{key}-{rank}")))
    }

    pub(crate) fn time(&mut self, key: &str, rank: usize) -> Duration {
        Duration::from_micros(self.report(key, rank).parse().unwrap())
    }

    pub(crate) fn error(&mut self, rank: usize) -> Reported {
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
    pub(crate) fn expect_blame(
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
    pub(crate) fn kill(
        &mut self,
        victim: usize,
        ranks: impl IntoIterator<Item = usize>,
    ) -> Duration {
        let start = now();
        self.signal(victim, libc::SIGKILL);
        self.expect_blame(ranks, "Remote", victim).saturating_sub(start)
    }

    /// Waits for `ready`, but not once a rank has failed an assertion.
    pub(crate) fn until<T>(
        &mut self,
        what: &str,
        mut ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = ready(self) {
                return value;
            }
            let mut exits = self.processes.iter_mut().filter_map(|it| it.try_wait().unwrap());
            assert!(!exits.any(|exit| exit.code() == Some(101)), "a rank panicked");
            assert!(start.elapsed() < PATIENCE, "hung, waiting for {what}");
            thread::sleep(Duration::from_millis(3));
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.processes.iter_mut().for_each(|process| _ = process.kill());
        for index in 0..self.processes.len() {
            let exit = self.processes[index].wait().unwrap();
            if thread::panicking() {
                eprintln!("--- process {index} of {} ({exit})\n{}", self.title, self.log(index));
            }
        }
    }
}
