//! `allfold default`: makes allfold the NCCL of a whole Python environment, or stops doing so.
//!
//! The switch is one `.pth` file of our own, which loads the library as the interpreter starts.
//! The loader then takes it for the `libnccl.so.2` that any framework asks for.

use std::{
    env,
    ffi::OsString,
    fs, io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    process::{self, Command, ExitCode, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{exec::usable, prefix::Prefix};

const FILE: &str = "allfold-default.pth";

/// Make allfold the NCCL of a whole Python environment, or undo that
#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(value_enum, ignore_case = true, default_value = "status")]
    action: Action,
    /// The environment's interpreter [default: the one that allfold is installed for, else python3]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Every Python process of the environment gets allfold
    On,
    /// Go back to NVIDIA's library
    Off,
    /// Say which it is; the exit status is 0 if it is on and works, else 1
    Status,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let python = args.python.unwrap_or_else(interpreter);
    let file = ask(&python, "import sysconfig; answer = sysconfig.get_path('purelib')")?.join(FILE);
    match args.action {
        Action::On => turn_on(&python, &file)?,
        Action::Off => turn_off(&file)?,
        Action::Status => {}
    }
    let is_on = file.exists();
    if is_on {
        println!("on: {} loads {}", file.display(), loaded_library(&python)?.display());
    } else {
        println!("off: there is no {}", file.display());
    }
    Ok(ExitCode::from(u8::from(matches!(args.action, Action::Status) && !is_on)))
}

/// The wheel's command says which interpreter it was started by. A tarball's has none of its own.
fn interpreter() -> OsString {
    let in_wheel = Prefix::find().is_ok_and(|prefix| prefix.root.join("__init__.py").is_file());
    env::var_os("_ALLFOLD_PYTHON").filter(|_| in_wheel).unwrap_or_else(|| "python3".into())
}

fn turn_on(python: &OsString, file: &Path) -> Result<()> {
    let library = usable(Prefix::find()?.library)?;
    // Renamed into place, since interpreters may be starting now.
    let draft = file.with_extension(process::id().to_string());
    let written = fs::write(&draft, hook(&library, file)).and_then(|()| fs::rename(&draft, file));
    written.inspect_err(|_| drop(fs::remove_file(&draft))).with_context(|| {
        format!("cannot write {}: use a virtual environment, or `allfold exec`", file.display())
    })?;
    loaded_library(python).map(drop).inspect_err(|_| drop(fs::remove_file(file)))
}

fn turn_off(file: &Path) -> Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", file.display())),
    }
}

/// The file's text. `site` runs only single lines that start with `import`.
///
/// `_ctypes` is a tenth of the cost of `ctypes`. The library itself also obeys `ALLFOLD_ENABLE`,
/// wherever that is set; not loading it at all is the surer way back.
fn hook(library: &Path, file: &Path) -> String {
    let (library, file) = (bytes_literal(library), bytes_literal(file));
    let code = format!(
        "if os.environ.get('ALLFOLD_ENABLE', '').lower() not in ('0', 'false', 'off', 'no'):\n \
           try: import _ctypes; _ctypes.dlopen({library}, os.RTLD_GLOBAL)\n \
           except (ImportError, OSError) as error: sys.stderr.write(\
             'allfold is NOT in use: %s. Install it again, or delete %s\\n' % (error, os.fsdecode({file})))"
    );
    let code = code.replace('\\', "\\\\").replace('\n', "\\n");
    format!(
        "# Written by `allfold default on`. `allfold default off` removes it.\nimport os, sys; exec(\"{code}\")\n"
    )
}

/// A Python literal in which no byte of the path can be taken for code.
fn bytes_literal(path: &Path) -> String {
    let spell = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"/._-".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("\\x{byte:02x}"),
    };
    format!("b'{}'", path.as_os_str().as_bytes().iter().map(spell).collect::<String>())
}

/// The allfold that a fresh interpreter finds under NCCL's name, as a framework would.
fn loaded_library(python: &OsString) -> Result<PathBuf> {
    let code = "import ctypes\n\
        nccl = ctypes.CDLL('libnccl.so.2', os.RTLD_NOLOAD)\n\
        found = (ctypes.c_char_p * 4)()\n\
        ctypes.CDLL('libdl.so.2').dladdr(nccl.allfoldGetVersion, found)\n\
        answer = found[0]";
    ask(python, code).with_context(|| format!("{} does not load allfold", python.display()))
}

/// Runs `code`, which leaves a path in `answer`. Start-up hooks may print before it.
fn ask(python: &OsString, code: &str) -> Result<PathBuf> {
    let code = format!("import os\n{code}\nos.write(1, b'\\0' + os.fsencode(answer) + b'\\0')");
    let mut command = Command::new(python);
    // Isolated, so that the answer is about the environment and not about this folder or shell.
    command.args(["-I", "-c", &code]).stdin(Stdio::null());
    let output = command.env_remove("ALLFOLD_ENABLE").env_remove("LD_PRELOAD").output();
    let output = output.with_context(|| {
        format!("cannot run {}: name the interpreter with --python", python.display())
    })?;
    let answer = output.stdout.split(|&byte| byte == 0).nth(1).filter(|_| output.status.success());
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(answer.is_some(), "{} failed: {}", python.display(), complaint.trim());
    Ok(OsString::from_vec(answer.unwrap_or_default().to_vec()).into())
}
