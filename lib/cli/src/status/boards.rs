//! Finding this user's [boards](allfold_inspect::board) through `/proc`.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    iter,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    path::Path,
};

use allfold_inspect::board::{LINES, Line, NAME, Question};
use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

/// One process's.
pub(super) struct Board {
    pub(super) pid: u32,
    /// Whether a signal or a debugger has stopped the process. A frozen one only fails to answer.
    pub(super) is_stopped: bool,
    pub(super) file: File,
}

impl Board {
    /// A board that cannot be read or written belongs to a process that does not answer.
    pub(super) fn lines(&self) -> Vec<Line> {
        let (mut file, mut bytes) = (&self.file, Vec::new());
        let _ = file.seek(SeekFrom::Start(LINES)).and_then(|_| file.read_to_end(&mut bytes));
        Line::decode_all(&bytes).collect()
    }

    pub(super) fn ask(&self, question: &Question) {
        let _ = self.file.write_all_at(&question.encode(), 0);
    }
}

/// A process's state letter, and its parent.
fn stat(pid: u32) -> Option<(char, u32)> {
    let text = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let mut fields = text.rsplit_once(')')?.1.split_whitespace();
    Some((fields.next()?.chars().next()?, fields.next()?.parse().ok()?))
}

pub(super) fn is_alive(pid: u32) -> bool {
    stat(pid).is_some_and(|(state, _)| state != 'Z')
}

pub(super) fn check_owner(pid: u32) -> Result<()> {
    let process = fs::metadata(format!("/proc/{pid}")).ok();
    let owner = process.with_context(|| format!("there is no process {pid}"))?.uid();
    ensure!(
        owner == geteuid().as_raw(),
        "process {pid} is another user's, and only its own can ask"
    );
    Ok(())
}

/// Those of `root` and its descendants, or else all, in an order that every command agrees on.
pub(super) fn find(root: Option<u32>) -> Result<Vec<Board>> {
    let entries = fs::read_dir("/proc").context("cannot list /proc")?;
    let pids = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let processes: BTreeMap<u32, _> = pids.filter_map(|pid| Some((pid, stat(pid)?))).collect();
    let is_wanted = |pid: u32| {
        let line = iter::successors(Some(pid), |it| Some(processes.get(it)?.1));
        root.is_none_or(|root| line.take(processes.len()).any(|it| it == root))
    };
    let wanted = processes.iter().filter(|(pid, _)| {
        **pid != std::process::id() && is_wanted(**pid) && check_owner(**pid).is_ok()
    });
    let mut boards = Vec::new();
    for (&pid, &(state, _)) in wanted {
        let files = open(pid).with_context(|| format!("cannot reach process {pid}"))?;
        boards.extend(files.into_iter().map(|file| Board {
            pid,
            is_stopped: matches!(state, 'T' | 't'),
            file,
        }));
    }
    Ok(boards)
}

/// Whether an `allfold status` holds this descriptor. They mark theirs with `O_NONBLOCK`.
fn is_a_commands(pid: u32, descriptor: &OsStr) -> bool {
    let info = fs::read_to_string(Path::new(&format!("/proc/{pid}/fdinfo")).join(descriptor))
        .unwrap_or_default();
    let flags = info
        .lines()
        .find_map(|line| i32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
    flags.is_some_and(|flags| flags & libc::O_NONBLOCK != 0)
}

/// A process has one for each copy of the library that it has loaded.
fn open(pid: u32) -> std::io::Result<Vec<File>> {
    let name = format!("/memfd:{NAME} (deleted)");
    let is_board = |path: &Path| fs::read_link(path).is_ok_and(|it| it.as_os_str() == &*name);
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let mut files = Vec::new();
    for entry in entries.filter(|it| is_board(&it.path()) && !is_a_commands(pid, &it.file_name())) {
        match File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(entry.path())
        {
            // The process may have given the number to another file since.
            Ok(file) => {
                let ours = format!("/proc/self/fd/{}", file.as_raw_fd());
                files.extend(is_board(Path::new(&ours)).then_some(file));
            }
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Err(error),
            Err(_) => {}
        }
    }
    Ok(files)
}
