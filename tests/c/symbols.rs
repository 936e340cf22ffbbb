//! What the library exports, and that each client finds its symbols in the way that it looks.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use crate::{
    bindings::bindings,
    toolchain::{LINK, client, compiler, fail, fixture, library, source, succeed, workshop},
};

/// The words of each line that is not a comment.
fn rows(path: &Path) -> Vec<Vec<String>> {
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().filter(|line| !line.starts_with('#') && !line.is_empty());
    lines.map(|line| line.split_whitespace().map(String::from).collect()).collect()
}

/// The names in `symbols.txt`, of one status or of all.
fn listed(status: Option<&str>) -> BTreeSet<String> {
    let rows = rows(&source("symbols.txt")).into_iter();
    rows.filter(|row| status.is_none_or(|it| row[1] == it)).map(|row| row[0].clone()).collect()
}

/// The symbols that `name` needs, from `clients.txt`.
fn needed_by(name: &str) -> Vec<String> {
    let rows = rows(&fixture("clients.txt")).into_iter();
    let needed: Vec<_> = rows.filter(|row| row[1..].iter().any(|it| it == name)).collect();
    assert!(needed.len() > 10, "{name}");
    needed.into_iter().map(|row| row[0].clone()).collect()
}

fn binutil(tool: &str, flags: &[&str]) -> String {
    succeed(Command::new(tool).args(flags).arg(library("libnccl.so")))
}

#[test]
fn the_exports_are_the_listed_ones() {
    let exports = binutil("nm", &["--dynamic", "--defined-only", "--portability"]);
    let exports: BTreeSet<_> =
        exports.lines().map(|it| it.split(' ').next().unwrap().to_owned()).collect();
    assert_eq!(exports, listed(None));
    for name in exports.iter().filter(|name| name.starts_with("nccl")) {
        assert!(exports.contains(&format!("p{name}")), "{name} has no profiling name");
    }
    for declared in bindings().split("pub fn ").skip(1).map(|rest| rest.split(' ').next().unwrap())
    {
        assert!(exports.contains(declared), "{declared} is declared, but not exported");
    }
}

#[test]
fn the_manual_gives_each_symbol_its_status() {
    let manual = fs::read_to_string(source("../../docs/compatibility.md")).unwrap();
    let (implemented, refused) = manual.split_once("### Refused").unwrap();
    for (status, section) in [("implemented", implemented), ("refused", refused)] {
        for name in listed(Some(status)).iter().filter(|name| name.starts_with("nccl")) {
            assert!(section.contains(&format!("`{name}`")), "{name} is not given as {status}");
        }
    }
}

#[test]
fn the_library_has_nccls_name_stays_loaded_and_needs_no_cuda() {
    let dynamic = binutil("readelf", &["--dynamic"]);
    assert!(dynamic.contains("[libnccl.so.2]") && dynamic.contains("NODELETE"), "{dynamic}");
    assert!(!dynamic.contains("cuda") && !dynamic.contains("verbs"), "{dynamic}");
}

#[test]
fn both_libraries_carry_the_version_marker() {
    let marker = format!("allfold {} implements NCCL 2.27.7", env!("CARGO_PKG_VERSION"));
    for name in ["libnccl.so", "libnccl.a"] {
        succeed(Command::new("grep").args(["-qzxF", &marker]).arg(library(name)));
    }
}

/// Builds a stand-in for NVIDIA's library in `theirs/`, whose functions return their last argument.
fn build_theirs(folder: &Path) {
    let parameters = (0..11).map(|n| format!("long a{n}")).collect::<Vec<_>>().join(", ");
    let define = |name: &String| match &**name {
        "ncclGetVersion" => format!("int {name}(int *version) {{ *version = 99999; return 0; }}\n"),
        "ncclAllReduce" => format!("int {name}({parameters}) {{ return (int)a6; }}\n"),
        _ => format!("int {name}({parameters}) {{ return (int)a10; }}\n"),
    };
    let text: String =
        listed(None).iter().filter(|it| it.starts_with("nccl")).map(define).collect();
    fs::write(folder.join("theirs.c"), text).unwrap();
    fs::create_dir(folder.join("theirs")).unwrap();
    let flags = ["-w", "-shared", "-Wl,-soname,libnccl.so.2", "-o", "theirs/libnccl.so.2"];
    succeed(compiler(folder).arg("theirs.c").args(flags));
}

const TIED_TO_THEIRS: [&str; 2] =
    ["theirs/libnccl.so.2", "-Wl,-z,now,--disable-new-dtags,-rpath,$ORIGIN/theirs"];

#[test]
fn clients_that_bind_at_load_get_every_symbol_from_a_preload() {
    let folder = workshop("linked");
    build_theirs(&folder);
    for name in ["torch", "cupy", "nccl-tests", "horovod"] {
        let needed = needed_by(name);
        let declarations: String = needed.iter().map(|it| format!("void {it}(void);\n")).collect();
        let text = format!(
            "{declarations}void (*needed[])(void) = {{{}}};
            int main(void) {{
                int version = 0;
                ((int (*)(int *))ncclGetVersion)(&version);
                return version != 22707;
            }}
            ",
            needed.join(", ")
        );
        fs::write(folder.join("client.c"), format!("void ncclGetVersion(void);\n{text}")).unwrap();
        succeed(compiler(&folder).args(["-w", "client.c", "-o", name]).args(TIED_TO_THEIRS));
        fail(&mut client(&folder.join(name)));
        succeed(client(&folder.join(name)).env("LD_PRELOAD", library("libnccl.so")));
    }
}

#[test]
fn clients_that_open_the_library_find_every_symbol() {
    let folder = workshop("opened");
    build_theirs(&folder);
    succeed(compiler(&folder).arg(fixture("opener.c")).args(["-o", "opener", "-ldl"]));
    let (ours, theirs) = (folder.join("lib/libnccl.so.2"), folder.join("theirs/libnccl.so.2"));
    let opener = |client_name: &str, how: &str, name: &Path| {
        let mut opener = client(&folder.join("opener"));
        opener.arg(how).arg(name).args(needed_by(client_name));
        opener
    };
    let on_path = ("LD_LIBRARY_PATH", folder.join("lib"));
    succeed(opener("paddle", "lazy", "libnccl.so".as_ref()).envs([on_path.clone()]));
    succeed(opener("cudarc", "lazy", "libnccl.so".as_ref()).envs([on_path]));
    succeed(&mut opener("vllm", "now", &ours));
    succeed(&mut opener("xgboost", "close", &ours));
    let mut jax = opener("jax", "lazy", "libnccl.so.2".as_ref());
    succeed(jax.env("OPEN_FIRST", &theirs).env("LD_PRELOAD", &ours));
    assert!(fail(&mut opener("vllm", "now", &theirs)).contains("not allfold's"));
}

#[test]
fn a_refused_function_says_so() {
    let folder = workshop("refused");
    succeed(compiler(&folder).arg(fixture("opener.c")).args(["-o", "opener", "-ldl"]));
    let refused = listed(Some("refused"));
    let mut opener = client(&folder.join("opener"));
    let said = succeed(opener.arg("call").arg(library("libnccl.so")).args(&refused));
    assert_eq!(said.lines().count(), refused.len());
    for (name, line) in refused.iter().zip(said.lines()) {
        let start = format!("5 allfold: {}: ", name.trim_start_matches('p'));
        assert!(line.starts_with(&start) && line.contains("is not implemented"), "{line}");
    }
}

#[test]
fn a_tool_can_wrap_a_function_through_its_profiling_name() {
    let folder = workshop("profiler");
    let text = "#include <nccl.h>
        static int calls;
        ncclResult_t ncclGroupStart(void) { return ++calls > 1 ? ncclInternalError : pncclGroupStart(); }
        int main(void) { return ncclGroupStart() || ncclGroupEnd() || calls != 1; }\n";
    fs::write(folder.join("tool.c"), text).unwrap();
    succeed(compiler(&folder).args(["tool.c", "-rdynamic", "-o", "tool"]).args(LINK));
    succeed(&mut client(&folder.join("tool")));
}

#[test]
fn switched_off_it_passes_calls_on_or_says_why_it_cannot() {
    let folder = workshop("off");
    build_theirs(&folder);
    let text = r#"#include <nccl.h>
        #include <stdio.h>
        int ncclPutSignal(long, long, long, long, long, long, long, long, long, long, long);
        int main(void) {
            int version = 0, code = (int)ncclGetVersion(&version);
            printf("%d %d ", code, version);
            printf("%d ", (int)ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, NULL, (cudaStream_t)77));
            printf("%d", ncclPutSignal(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 88));
            return 0;
        }
        "#;
    fs::write(folder.join("client.c"), text).unwrap();
    succeed(compiler(&folder).args(["client.c", "-o", "client"]).args(TIED_TO_THEIRS));
    let run = |setting| {
        let mut client = client(&folder.join("client"));
        client.env("LD_PRELOAD", library("libnccl.so")).env("ALLFOLD_ENABLE", setting);
        let output = client.output().unwrap();
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
    };
    assert_eq!(run("1")[0], "0 22707 4 4");
    assert_eq!(run("0"), ["0 99999 77 88", ""]);
    let [codes, complaint] = run("maybe");
    assert!(codes == "4 0 4 4" && complaint.contains("ALLFOLD_ENABLE"), "{codes} {complaint}");

    fs::remove_file(folder.join("theirs/libnccl.so.2")).unwrap();
    let [codes, complaint] = run("0");
    // A machine may have a real one in its system folders.
    let found_another = codes.starts_with("0 2") && !codes.starts_with("0 22707 4 4");
    assert!(found_another || complaint.contains("no other libnccl.so.2"), "{codes} {complaint}");
}
