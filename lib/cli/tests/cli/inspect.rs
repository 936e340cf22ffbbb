//! `allfold status` and `allfold trace` on one machine, and NVTX ranges. tests/network has the faults.

use std::{
    fs,
    path::Path,
    process::{Command, Output},
};

use allfold::{Communicator, ReduceOp};
use allfold_test_kit::{
    Placement, Process, Program, SECOND, assert_contains, assert_within, eventually, time_less_load,
};
use serde_json::Value;
use tempfile::TempDir;

const ALLFOLD: &str = env!("CARGO_BIN_EXE_allfold");
const NAME: &str = "</script>\"\x1b[2J\n{x}";

fn allfold(arguments: &[&str]) -> Output {
    Command::new(ALLFOLD).args(arguments).output().unwrap()
}

/// What it prints, and what it warns of.
#[track_caller]
fn succeed(arguments: &[&str]) -> [String; 2] {
    let Output { status, stdout, stderr } = allfold(arguments);
    let texts = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.success(), "{texts:?}");
    texts
}

#[track_caller]
fn refuse(arguments: &[&str], words: &str) {
    let output = allfold(arguments);
    assert!(!output.status.success());
    assert_contains(&String::from_utf8_lossy(&output.stderr), &[words]);
}

/// Three sums of which rank 1 is late, and then one more if the argument says so, which it never makes.
fn late_job() -> Program {
    Program::new(|rank| {
        let world = rank.try_join(Communicator::builder().name(NAME)).unwrap();
        for _ in 0..3 {
            std::thread::sleep(if rank.rank == 1 { SECOND / 10 } else { SECOND / 1000 });
            world.all_reduce_in_place(&mut [1.0_f32; 256], ReduceOp::Sum).unwrap();
        }
        rank.meet("summed");
        match (&*rank.argument, rank.rank) {
            ("hang", 1) => rank.linger(),
            ("hang", _) => rank.report_error(&world.barrier().unwrap_err()),
            _ => {}
        }
    })
}

#[test]
fn a_status_has_three_forms_in_which_names_stay_text() {
    let mut job = late_job().launch(Placement::Shm, 3, "hang").start();
    job.report("summed", 2);
    let pid = job.pid(2).to_string();
    let status = eventually(20 * SECOND, || {
        let status: Value = serde_json::from_str(&succeed(&["status", &pid, "--json"])[0]).unwrap();
        (status["findings"][0]["kind"] == "hang").then_some(status)
    });
    let world = &status["communicators"][0];
    assert_eq!(
        (&world["name"], &status["findings"][0]["ranks"][0]["rank"]),
        (&NAME.into(), &1.into())
    );
    assert_eq!(world["ranks"][0]["recent"][2]["call"]["bytes"], 1024, "{status}");

    let [screen, _] = succeed(&["status"]);
    assert_contains(
        &screen,
        &[&format!("process {}) is running, but has not made the call", job.pid(1))],
    );
    assert!(!screen.contains('\x1b'));
    let [metrics, _] = succeed(&["status", &pid, "--prometheus"]);
    let counted = metrics
        .lines()
        .filter(|it| it.starts_with("allfold_collectives_total{") && it.ends_with("} 3"));
    assert_eq!(counted.count(), 3, "{metrics}");
    assert!(metrics.lines().all(|it| it.starts_with("allfold_") || it.starts_with("# ")));

    let mut watch =
        Process::start(Command::new(ALLFOLD).args(["status", &pid, "--watch", "--json"]));
    (0..2).for_each(|_| assert_contains(&watch.line(), &["\"straggler\""]));
    // Both commands are among these processes, and hold the ranks' boards open.
    assert_within(3 * SECOND / 2, || {
        time_less_load(|| drop(succeed(&["status", &std::process::id().to_string()])))
    });
    job.kill(1, [0, 2]);
    assert!(watch.wait().success());
}

#[test]
fn a_process_without_a_job_is_an_error() {
    let idle = Process::start(&mut Command::new("cat"));
    refuse(&["status", &idle.pid().to_string()], "has an allfold communicator");
    refuse(&["status", "4000000000"], "there is no process");
}

fn merge(folder: &Path, name: &str) -> [String; 2] {
    let output = folder.join(name);
    let [_, notes] =
        succeed(&["trace", folder.to_str().unwrap(), "--output", output.to_str().unwrap()]);
    [fs::read_to_string(output).unwrap(), notes]
}

#[test]
fn traces_merge_into_one_timeline_whole_or_not() {
    let (program, folder) = (late_job(), TempDir::new().unwrap());
    let path = folder.path().join("made by the job");
    refuse(&["trace", folder.path().to_str().unwrap(), "-o", "/nowhere.json"], "holds no trace");
    program
        .launch(Placement::Hosts("aab"), 3, "")
        .env("ALLFOLD_TRACE", path.to_str().unwrap())
        .run();
    let mut files: Vec<_> = fs::read_dir(&path).unwrap().map(|it| it.unwrap().path()).collect();
    files.sort();

    let [json, notes] = merge(&path, "all.json");
    assert!(!notes.contains("warning"), "{notes}");
    let json: Value = serde_json::from_str(&json).unwrap();
    let sums =
        json["traceEvents"].as_array().unwrap().iter().filter(|it| it["name"] == "all-reduce");
    let mut times: Vec<_> =
        sums.map(|it| ["ts", "dur"].map(|field| it[field].as_f64().unwrap())).collect();
    times.sort_by(|a, b| (a[0] + a[1]).total_cmp(&(b[0] + b[1])));
    assert_eq!(times.len(), 9);
    for call in times.chunks(3) {
        // No rank ends a sum before the last has begun it.
        assert!(call.iter().all(|it| it[0] <= call[0][0] + call[0][1]), "{call:?}");
    }
    assert!(times.iter().filter(|it| it[1] > 5e4).count() >= 4, "{times:?}");
    assert!(!merge(&path, "all.HTML")[0].contains(&NAME[..10]));

    fs::remove_file(&files[0]).unwrap();
    let bytes = fs::read(&files[1]).unwrap();
    fs::write(&files[1], &bytes[..bytes.len() - 60]).unwrap();
    let [page, notes] = merge(&path, "part.html");
    [&page, &notes]
        .into_iter()
        .for_each(|it| assert_contains(it, &["missing the trace of rank 0", "is truncated"]));
    refuse(
        &["trace", path.to_str().unwrap(), "-o", files[2].to_str().unwrap()],
        "traces end in .jsonl",
    );
}

#[test]
fn a_failed_job_leaves_its_traces() {
    let (program, folder) = (late_job(), TempDir::new().unwrap());
    let mut job = program
        .launch(Placement::Shm, 3, "hang")
        .env("ALLFOLD_TRACE", folder.path().to_str().unwrap())
        .start();
    job.report("summed", 1);
    std::thread::sleep(SECOND);
    job.kill(1, [0, 2]);
    [0, 2].into_iter().for_each(|rank| job.expect_success(rank));
    let [json, notes] = merge(folder.path(), "failed.json");
    assert_contains(&notes, &["(rank 1 of", "is truncated", "11 calls of 3 ranks"]);
    assert_contains(&json, &["barrier", &format!("process {})", job.pid(1))]);
}

/// A stand-in for a profiler, which prints the ranges. The numbers are those of NVTX 3's headers.
const PROFILER: &str = r#"
#include <stdio.h>
typedef void (*Function)(void);
static int push(const char *text) { return fprintf(stderr, "push %s\n", text); }
static int pop(void) { return fprintf(stderr, "pop\n"); }
int InitializeInjectionNvtx2(const void *(*exports)(unsigned)) {
    const struct { size_t size; int (*module)(int, Function ***, unsigned *); } *callbacks = exports(1);
    Function **table;
    unsigned size;
    if (!callbacks->module(1, &table, &size) || size < 12) return 0;
    *table[9] = (Function)push, *table[11] = (Function)pop;
    return 1;
}
"#;

#[test]
fn a_profiler_gets_a_range_for_each_call() {
    let (program, folder) = (late_job(), TempDir::new().unwrap());
    let [source, library] = ["profiler.c", "profiler.so"].map(|name| folder.path().join(name));
    fs::write(&source, PROFILER).unwrap();
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source])
            .status()
            .unwrap()
            .success()
    );
    let mut job = program
        .launch(Placement::Shm, 2, "")
        .env("NVTX_INJECTION64_PATH", library.to_str().unwrap())
        .start();
    job.finish();
    let log = job.log(0);
    assert_eq!(
        ["push allfold all-reduce", "pop\n"].map(|it| log.matches(it).count()),
        [3, 3],
        "{log}"
    );
}
