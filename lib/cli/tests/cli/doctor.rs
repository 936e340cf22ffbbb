//! `allfold doctor` and `allfold config`, in an installation whose library is a stand-in.
//!
//! The doctor's all-reduce runs in the command itself, so that part is the real thing.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::check::fixture::{Tree, header, source, succeed, text};

fn install(tree: &Tree) -> PathBuf {
    let version = env!("CARGO_PKG_VERSION");
    let numbers = ["MAJOR", "MINOR", "PATCH"].into_iter().zip(version.split(['.', '-']));
    let macros: String =
        numbers.map(|(part, number)| format!("#define ALLFOLD_{part} {number}\n")).collect();
    tree.write("p/include/allfold.h", macros);
    tree.write("p/include/nccl.h", header([2, 27, 7]));
    tree.shared(
        "p/lib/libnccl.so.2",
        &source(&format!("allfold {version} implements NCCL 2.27.7"), 22707),
        &[],
    );
    // A copy made by this process could still be open in another test's child when it is run.
    succeed(Command::new("cp").arg(env!("CARGO_BIN_EXE_allfold")).arg(tree.path("p/bin/allfold")));
    fs::canonicalize(tree.path("p")).unwrap()
}

fn allfold(prefix: &Path, variables: &[(&str, &str)], arguments: &[&str]) -> Output {
    let mut command = Command::new(prefix.join("bin/allfold"));
    command.env_clear().env("NCCL_SOCKET_IFNAME", "lo").envs(variables.iter().copied());
    command.args(arguments).output().unwrap()
}

fn doctor(prefix: &Path, variables: &[(&str, &str)]) -> Value {
    let output = allfold(prefix, variables, &["doctor", "--json"]);
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["healthy"], output.status.success());
    report
}

#[track_caller]
fn assert_problem(report: &Value, severity: &str, words: &str) {
    let is_it = |problem: &Value| {
        problem["severity"] == severity && problem["message"].as_str().unwrap().contains(words)
    };
    assert!(
        report["problems"].as_array().unwrap().iter().any(is_it),
        "no {severity} with {words:?} in {report:#}"
    );
}

#[test]
fn a_sound_installation_is_healthy_and_a_rival_is_a_warning() {
    let tree = Tree::new();
    let (prefix, rival) = (install(&tree), tree.install("rival", [2, 18, 1]).join("lib"));
    let report =
        doctor(&prefix, &[("LD_LIBRARY_PATH", text(&rival)), ("NCCL_ROOT", text(&prefix))]);
    assert_eq!(report["healthy"], true, "{report:#}");
    assert_eq!(report["network"]["interface"], "lo");
    assert_eq!(
        (&report["all_reduce"][0]["memory"], &report["all_reduce"][0]["ok"]),
        (&json!("host"), &json!(true))
    );
    let others = report["other_nccl"].to_string();
    assert!(others.contains(text(&rival)) && !others.contains(text(&prefix)), "{others}");
    assert_problem(&report, "warning", "in place of allfold");

    let screen = String::from_utf8(allfold(&prefix, &[], &["doctor"]).stdout).unwrap();
    assert!(screen.contains("host, size 2: right"), "{screen}");
}

#[test]
fn what_stops_allfold_is_an_error() {
    let tree = Tree::new();
    let prefix = install(&tree);
    assert_problem(&doctor(&prefix, &[("ALLFOLD_TIMEOUT", "soon")]), "error", "ALLFOLD_TIMEOUT");
    assert_problem(&doctor(&prefix, &[("NCCL_SOCKET_IFNAME", "=absent0")]), "error", "absent0");
    tree.write("p/include/nccl.h", header([2, 18, 1]));
    assert_problem(&doctor(&prefix, &[]), "error", "is NCCL 2.18.1, but library");
}

#[test]
fn config_gives_flags_only_for_files_that_agree() {
    let tree = Tree::new();
    let prefix = install(&tree);
    let output = allfold(&prefix, &[], &["config", "--cflags", "--libs", "--prefix"]);
    let (root, quoted) = (text(&prefix), text(&prefix).replace(' ', "\\ "));
    let expected =
        format!("-I{quoted}/include -L{quoted}/lib -Wl,-rpath,{quoted}/lib -lnccl\n{root}\n");
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);

    tree.write("p/include/nccl.h", header([2, 18, 1]));
    let output = allfold(&prefix, &[], &["config", "--libs"]);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
}
