//! Writing one rank's trace.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use allfold_bootstrap::Bootstrap;
use allfold_inspect::trace::{EXTENSION, FORMAT, Header, Line, VERSION};
use allfold_os::{Descriptor, now};
use rustix::{
    fs::{Mode, OFlags},
    io::{Errno, retry_on_intr},
    process::{Resource, getrlimit},
};

use crate::{Error, Result};

pub(super) struct Tracer {
    path: PathBuf,
    file: Descriptor,
    written: u64,
}

impl Tracer {
    pub(super) fn open(
        folder: &Path,
        bootstrap: &Bootstrap,
        name: Option<String>,
        thread: u32,
    ) -> Result<Self> {
        // No shell has expanded a `~` that was quoted, or set by a container's manifest.
        let at_home = folder.strip_prefix("~").ok().zip(env::home_dir());
        let folder = at_home.map_or(folder.into(), |(rest, home)| home.join(rest));
        let (rank, communicator) = (bootstrap.rank(), format!("{:016x}", bootstrap.id()));
        let (path, us) =
            (folder.join(format!("{communicator}-{rank}.{EXTENSION}")), bootstrap.peer(rank));
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64;
        let header = Header {
            epoch: since_1970 - now() as i64,
            format: FORMAT.into(),
            version: VERSION,
            communicator,
            name,
            rank,
            size: bootstrap.size(),
            host: us.host_name.clone(),
            pid: us.pid,
            process: format!("{:016x}", us.process),
            thread,
        };
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let start = || -> io::Result<Self> {
            fs::create_dir_all(&folder)?;
            let file = Descriptor::open(|| rustix::fs::open(&path, flags, Mode::from(0o666)))?;
            let mut tracer = Self { path: path.clone(), file, written: 0 };
            tracer.append(&Line::Header(header).encode()).map(|()| tracer)
        };
        start().map_err(|error| {
            Error::InvalidArgument(format!(
                "ALLFOLD_TRACE: cannot write {}: {error}",
                path.display()
            ))
        })
    }

    /// `None`, after a warning, if the file takes no more.
    pub(super) fn write(mut self, lines: impl Iterator<Item = Line>) -> Option<Self> {
        let mut bytes = Vec::new();
        lines.for_each(|line| bytes.extend(line.encode()));
        let written = self.append(&bytes);
        written
            .inspect_err(|error| {
                tracing::warn!("the trace {} ends here: {error}", self.path.display())
            })
            .ok()
            .map(|()| self)
    }

    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.written += bytes.len() as u64;
        // Past this limit a write raises SIGXFSZ, which ends the process.
        if !bytes.is_empty()
            && getrlimit(Resource::Fsize).current.is_some_and(|limit| self.written > limit)
        {
            return Err(Errno::FBIG.into());
        }
        while !bytes.is_empty() {
            bytes = &bytes[retry_on_intr(|| rustix::io::write(&self.file, bytes))?..];
        }
        Ok(())
    }
}
