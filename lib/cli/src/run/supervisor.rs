//! Watches the ranks of a job, passes signals on, and ends the job when one rank fails.
//!
//! Each rank leads a process group, so that what it starts ends with it. We adopt the ranks' orphans
//! and so learn when a group empties; only then can its id be reused, and it is never used again.

use std::{
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    sys::{
        prctl,
        signal::{Signal, killpg, raise},
    },
    unistd::{Pid, getppid},
};

use super::{reaper::Reaper, signals::Signals};

/// The time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);

/// Dropping it kills whatever is left of the job.
pub(super) struct Supervisor {
    signals: Signals,
    reaper: Reaper,
    /// By rank, the processes that have not ended.
    ranks: Vec<Option<Pid>>,
    /// The groups that may still have members.
    groups: Vec<Pid>,
    /// The exit code of the first rank that failed.
    failure: Option<u8>,
    /// When SIGKILL is due, once SIGTERM has been sent.
    deadline: Option<Instant>,
}

impl Supervisor {
    pub(super) fn new() -> io::Result<Self> {
        let signals = Signals::block()?;
        let reaper = Reaper::start()?;
        match prctl::set_child_subreaper(true) {
            // QEMU's user mode may not pass it on. Init then adopts the orphans, and we learn a
            // poll later that their group has emptied.
            Ok(()) | Err(Errno::EINVAL) => {}
            Err(error) => return Err(error.into()),
        }
        let (ranks, groups) = Default::default();
        Ok(Self { signals, reaper, ranks, groups, failure: None, deadline: None })
    }

    /// Starts the next rank.
    pub(super) fn start(&mut self, mut command: Command) -> io::Result<()> {
        let (parent, mask, enlist) = (Pid::this(), self.signals.before, self.reaper.enlister()?);
        let prepare = move || {
            enlist()?;
            // For when the reaper is killed along with us.
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != parent {
                return Err(io::ErrorKind::Interrupted.into());
            }
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: `prepare` only makes system calls.
        let child = unsafe { command.process_group(0).pre_exec(prepare) }.spawn()?;
        let pid = Pid::from_raw(child.id() as i32);
        self.ranks.push(Some(pid));
        self.groups.push(pid);
        Ok(())
    }

    /// Returns when no process of the job is left, with the exit code of the first rank to fail.
    pub(super) fn wait(mut self) -> ExitCode {
        loop {
            self.reap();
            let running = self.ranks.iter().flatten().count();
            if running == 0 && self.groups.is_empty() {
                break;
            }
            match self.deadline {
                None if running == 0 || self.failure.is_some() => {
                    self.send(Signal::SIGTERM);
                    self.send(Signal::SIGCONT);
                    self.deadline = Some(Instant::now() + GRACE);
                }
                // What outlives SIGKILL this long is stuck in a driver, and would hold us forever.
                Some(deadline) if Instant::now() > deadline + GRACE => {
                    say(format_args!("gave up on process groups {:?}", self.groups));
                    self.failure.get_or_insert(1);
                    break;
                }
                Some(deadline) if Instant::now() > deadline => self.send(Signal::SIGKILL),
                _ => {}
            }
            let patience = Duration::from_millis(if self.deadline.is_some() { 50 } else { 1000 });
            match self.signals.next(patience) {
                None | Some(Signal::SIGCHLD) => {}
                Some(Signal::SIGTSTP) => {
                    self.send(Signal::SIGTSTP);
                    _ = raise(Signal::SIGSTOP);
                }
                Some(signal) => self.send(signal),
            }
        }
        self.failure.unwrap_or(0).into()
    }

    fn send(&self, signal: Signal) {
        for &group in &self.groups {
            // A group that has just emptied is dropped by the next `reap`.
            _ = killpg(group, signal);
        }
    }

    /// Collects the processes that have ended. Ranks that end after SIGTERM are not to blame.
    fn reap(&mut self) {
        let mut status = 0;
        // SAFETY: it only writes `status`. (nix's version fails on a real-time signal.)
        while let pid @ 1.. = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) } {
            let rank = self.ranks.iter().position(|&rank| rank == Some(Pid::from_raw(pid)));
            let Some(rank) = rank else { continue };
            self.ranks[rank] = None;
            if status != 0 && self.deadline.is_none() {
                let (how, code) = describe(status);
                say(format_args!("rank {rank} (pid {pid}) {how}; ending the job"));
                self.failure.get_or_insert(code);
            }
        }
        for group in self.groups.extract_if(.., |group| killpg(*group, None).is_err()) {
            self.reaper.forget(group);
        }
    }
}

/// A wait status in words, and as a shell's exit code.
fn describe(status: i32) -> (String, u8) {
    if libc::WIFEXITED(status) {
        let code = libc::WEXITSTATUS(status);
        return (format!("exited with status {code}"), code as u8);
    }
    let number = libc::WTERMSIG(status);
    let name = Signal::try_from(number).map_or(format!("signal {number}"), |s| s.to_string());
    (format!("was killed by {name}"), 128 + number as u8)
}

/// One write, so that the ranks' output cannot split it; and a closed terminal does not stop us.
fn say(message: std::fmt::Arguments) {
    _ = io::stderr().write_all(format!("allfold: {message}\n").as_bytes());
}
