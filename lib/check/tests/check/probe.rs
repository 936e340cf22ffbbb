//! The probe passes only a library that loads, answers and exits.

use allfold_check::Check;
use allfold_check::Verdict::{Agree, Disagree, Unknown};

use crate::expect;
use crate::fixture::{Tree, nvidia, source};
use crate::libraries::archive;

#[test]
fn it_confirms_contradicts_or_supplies_the_version() {
    let tree = Tree::new();
    let check = Check::new().prefix(tree.install("p", [2, 18, 1])).probe(true);
    expect(check.clone(), Agree, &["ncclGetVersion gave 2.18.1"]);
    let archive = archive(&tree, "libnccl_static.a", &[&nvidia([2, 18, 1], "12.1")]);
    expect(check.clone().library(archive), Agree, &["ncclGetVersion gave 2.18.1"]);

    tree.shared("p/lib/libnccl.so.2", &source("NCCL version 2.18.1+cuda12.1", 2708), &[]);
    expect(check.clone(), Disagree, &["gives 2708 (NCCL 2.7.8)"]);
    tree.shared("p/lib/libnccl.so.2", &source("", 21801), &[]);
    expect(check.clone(), Agree, &[]);
    tree.shared("p/lib/libnccl.so.2", &source("", 21903), &[]);
    expect(check, Disagree, &["is NCCL 2.19.3"]);
}

#[test]
fn a_library_that_does_not_run_is_no_match_and_is_not_run_unasked() {
    let tree = Tree::new();
    let check = Check::new().prefix(tree.install("p", [2, 18, 1]));
    for (on_load, why) in [
        ("raise(SIGKILL)", "SIGKILL"),
        ("exit(0)", "before it had an answer"),
        ("cudaAbsent()", "cudaAbsent"),
    ] {
        let source = format!(
            "#include <signal.h>\n#include <stdlib.h>\n{} void cudaAbsent(void);\n\
             __attribute__((constructor)) static void load(void) {{ {on_load}; }}",
            nvidia([2, 18, 1], "12.1")
        );
        tree.shared("p/lib/libnccl.so.2", &source, &[]);
        expect(check.clone(), Agree, &[]);
        expect(check.clone().probe(true), Unknown, &["could not be run", why]);
    }
}
