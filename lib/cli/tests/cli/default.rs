use std::{
    fs,
    path::PathBuf,
    process::{Command, Output},
};

use crate::install::{Install, said};

/// A virtual environment, and an extension in it that comes with its own NCCL.
struct Environment {
    install: Install,
    python: PathBuf,
    extension: PathBuf,
}

impl Environment {
    fn new() -> Self {
        let install = Install::new("it's \"here\\\" é\n%s");
        let folder = install.scratch.path().join("my 'venv'");
        said(Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(&folder).output());
        let extension = install.client("extension.so", &["-shared", "-fPIC"]);
        Self { install, python: folder.join("bin/python"), extension }
    }

    fn default(&self, action: &str) -> Output {
        let mut allfold = self.install.allfold();
        allfold.args(["default", action, "--python"]).arg(&self.python).output().unwrap()
    }

    fn framework(&self) -> Command {
        let mut python = Command::new(&self.python);
        let code = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).version(), end='')";
        python.args(["-c", code]).arg(&self.extension).env_remove("LD_LIBRARY_PATH");
        python
    }

    fn files(&self) -> String {
        said(Command::new("find").arg(self.python.ancestors().nth(2).unwrap()).output())
    }
}

#[test]
fn on_then_off_swaps_the_library_and_leaves_no_trace() {
    let environment = Environment::new();
    let before = environment.files();
    assert_eq!(environment.default("status").status.code(), Some(1));
    assert_eq!(said(environment.framework().output()), "99999");

    for action in ["on", "ON", "status"] {
        let report = said(Ok(environment.default(action)));
        let library = environment.install.prefix.join("lib/libnccl.so.2");
        assert!(
            report.starts_with("on: ") && report.contains(library.to_str().unwrap()),
            "{report}"
        );
    }
    assert_eq!(said(environment.framework().output()), "22707");
    for off in ["0", "False", "'no'"] {
        assert_eq!(said(environment.framework().env("ALLFOLD_ENABLE", off).output()), "99999");
    }

    for _ in 0..2 {
        assert!(said(Ok(environment.default("off"))).starts_with("off: "));
    }
    assert_eq!(said(environment.framework().output()), "99999");
    assert_eq!(environment.files(), before);
}

#[test]
fn a_library_that_has_gone_is_reported_and_python_still_starts() {
    let environment = Environment::new();
    said(Ok(environment.default("on")));
    fs::remove_dir_all(environment.install.prefix.join("lib")).unwrap();
    let output = environment.framework().output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(complaint.contains("NOT in use") && complaint.contains(".pth"), "{complaint}");
    assert_eq!(said(Ok(output)), "99999");
    assert!(!environment.default("status").status.success());
    said(Ok(environment.default("off")));
}
