//! `allfold exec`: becomes a command that has allfold as its NCCL.
//!
//! The loader skips a preload that it cannot use with no more than a warning, and the command
//! would then run on NVIDIA's library. So whatever can be checked is checked before it starts.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::{ErrorKind, Read},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt, symlink},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::{getegid, geteuid};

use crate::prefix::Prefix;

/// Run a command with allfold as its NCCL
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let program = &args.command[0];
    let mut command = Command::new(program);
    command.args(&args.command[1..]);
    if allfold::settings::enabled()? {
        let library = usable(nameable(Prefix::find()?.library)?)?;
        let folder = library.parent().unwrap_or(&library);
        command.env("LD_PRELOAD", first_in("LD_PRELOAD", &library));
        // For clients that open `libnccl.so`: the loader knows the preloaded copy by its SONAME only.
        command.env("LD_LIBRARY_PATH", first_in("LD_LIBRARY_PATH", folder));
        if let Some(reason) = locate(program).and_then(|path| ignores_preloads(&path)) {
            eprintln!("allfold: warning: {} {reason}", program.display());
        }
    } else {
        eprintln!("allfold: ALLFOLD_ENABLE is off, so {} runs without allfold", program.display());
    }
    let error = command.exec();
    eprintln!("allfold: cannot run {}: {error}", program.display());
    // As shells report it.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}

/// `path`, once the library there has been seen to load and to be ours.
pub(crate) fn usable(path: PathBuf) -> Result<PathBuf> {
    // SAFETY: the library runs no code when it is loaded, and the symbol is not used.
    let probe = unsafe {
        libloading::Library::new(&path)
            .and_then(|l| l.get::<*const ()>(b"allfoldGetVersion").map(drop))
    };
    probe.with_context(|| {
        format!("{} is not a working allfold: install it again", path.display())
    })?;
    Ok(path)
}

/// The list in the variable `name`, with `entry` put in front.
fn first_in(name: &str, entry: &Path) -> OsString {
    let mut list = entry.as_os_str().to_owned();
    if let Some(rest) = env::var_os(name).filter(|rest| !rest.is_empty()) {
        list.push(":");
        list.push(rest);
    }
    list
}

/// Whether the loader's variables can hold `path`. They have no quoting.
fn is_plain(path: &Path) -> bool {
    path.is_absolute() && !path.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte))
}

/// `library`, or a link to it from a folder that the loader's variables can name.
fn nameable(library: PathBuf) -> Result<PathBuf> {
    if is_plain(&library) {
        return Ok(library);
    }
    // The cache comes first: a long job's later processes need the link, and /tmp gets swept.
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let home = env::var_os("HOME").map(|home| Path::new(&home).join(".cache"));
    let parents = [cache, home, Some(env::temp_dir()), Some("/tmp".into())];
    let mut outcome = Err(anyhow!("no folder with a plain name"));
    for parent in parents.into_iter().flatten().filter(|parent| is_plain(parent)) {
        outcome = outcome.or_else(|_| link_from(&parent, &library));
    }
    outcome.with_context(|| {
        format!(
            "LD_PRELOAD cannot name {}, and no link to it could be made: set XDG_CACHE_HOME to a \
             writable folder with no space, colon, semicolon or $ in its path",
            library.display()
        )
    })
}

fn link_from(parent: &Path, library: &Path) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let folder = parent.join(format!("allfold-{}-{:016x}", geteuid(), hasher.finish()));
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    // Whoever can write here chooses the code that the command runs.
    let found = fs::symlink_metadata(&folder)?;
    let private = found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0;
    ensure!(private, "{} is not ours alone", folder.display());
    for link in ["libnccl.so", "libnccl.so.2"].map(|name| folder.join(name)) {
        // Ranks that start together race to make it, and all want the same.
        let made = symlink(library, &link);
        if fs::read_link(&link).ok().as_deref() != Some(library) {
            made.with_context(|| format!("cannot make {}", link.display()))?;
        }
    }
    Ok(folder.join("libnccl.so.2"))
}

fn locate(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let folders = env::var_os("PATH")?;
    env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// Why the loader will not preload anything into this program, if that can be seen.
fn ignores_preloads(program: &Path) -> Option<&'static str> {
    let file = fs::metadata(program).ok()?;
    let changes_user = file.mode() & 0o4000 != 0 && file.uid() != geteuid().as_raw();
    let changes_group = file.mode() & 0o2000 != 0 && file.gid() != getegid().as_raw();
    if changes_user || changes_group {
        return Some("changes user, which drops allfold: put `allfold exec` after it, not before");
    }
    is_static(program)?.then_some("is statically linked: only programs that it starts get allfold")
}

/// Whether a 64-bit ELF program names no loader. `None` for any other file.
fn is_static(program: &Path) -> Option<bool> {
    use object::{Endianness, elf, read::elf::FileHeader, read::elf::ProgramHeader};
    let mut start = Vec::new();
    fs::File::open(program).ok()?.take(4096).read_to_end(&mut start).ok()?;
    let header = elf::FileHeader64::<Endianness>::parse(&*start).ok()?;
    let endian = header.endian().ok()?;
    let segments = header.program_headers(endian, &*start).ok()?;
    Some(segments.iter().all(|segment| segment.p_type(endian) != elf::PT_INTERP))
}
