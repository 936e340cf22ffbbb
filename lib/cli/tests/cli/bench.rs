//! `allfold bench`. Times are only checked against each other, never against a clock.

use std::process::{Command, Output};

use serde_json::{Value, json};

const ALLFOLD: &str = env!("CARGO_BIN_EXE_allfold");

fn allfold(arguments: &str) -> Command {
    let mut command = Command::new(ALLFOLD);
    command.args(arguments.split_whitespace()).env("ALLFOLD_TIMEOUT", "120");
    command
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[track_caller]
fn report(command: &mut Command) -> Value {
    let output = command.args(["--json", "--seconds", "0"]).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", stderr(&output));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["wrong"], 0);
    report
}

fn column(report: &Value, name: &str) -> Vec<f64> {
    report["results"].as_array().unwrap().iter().map(|row| row[name].as_f64().unwrap()).collect()
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let output = allfold("bench -e 128 --seconds 0").output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    let table = String::from_utf8(output.stdout).unwrap();
    let rows: Vec<Vec<&str>> =
        table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert!(table.contains("all-reduce, cpu, ranks: 2") && table.contains(": 0 OK"), "{table}");
    assert_eq!(rows[2].join(" "), "# size count type redop root time algbw busbw #wrong");
    let data = rows.iter().filter(|row| row[0] != "#");
    let fixed: Vec<String> = data.map(|row| [&row[..5], &row[8..]].concat().join(" ")).collect();
    assert_eq!(fixed, ["8 2", "32 8", "128 32"].map(|size| format!("{size} float32 sum -1 0")));
}

#[test]
fn every_collective_is_right_and_has_its_bus_factor() {
    for (collective, factor, blocks) in [
        ("all-reduce", 4.0 / 3.0, 1.0),
        ("reduce", 1.0, 1.0),
        ("broadcast", 1.0, 1.0),
        ("all-gather", 2.0 / 3.0, 3.0),
        ("reduce-scatter", 2.0 / 3.0, 3.0),
        ("all-to-all", 2.0 / 3.0, 3.0),
        ("gather", 2.0 / 3.0, 3.0),
        ("scatter", 2.0 / 3.0, 3.0),
        ("send-receive", 1.0, 1.0),
    ] {
        let in_place = if collective == "send-receive" { "" } else { "--in-place" };
        for options in ["", &format!("{in_place} --allocator")] {
            let arguments = format!("bench {collective} -n 3 -r 1 --sizes 0,13,1200000 {options}");
            let report = report(&mut allfold(&arguments));
            assert_eq!(report["collective"], collective);
            assert_eq!(column(&report, "bytes"), [0.0, 12.0, 1.2e6]);
            assert_eq!(column(&report, "count")[2], 3e5 / blocks);
            let [time, algbw, busbw] =
                ["median_us", "algbw_gb_s", "busbw_gb_s"].map(|name| column(&report, name)[2]);
            assert!((algbw * time / 1200.0 - 1.0).abs() < 1e-9);
            assert!((busbw / algbw - factor).abs() < 1e-9);
        }
    }
    assert_eq!(column(&report(&mut allfold("bench barrier")), "bytes"), [0.0]);
}

#[test]
fn other_types_operators_and_spellings() {
    let report_of =
        |arguments: &str| report(&mut allfold(&format!("bench {arguments} -b 1K -e 1kib")));
    for (arguments, expected) in [
        ("AllReduce -n 5 -d BF16 -o avg", json!(["all-reduce", "bfloat16", "avg"])),
        (
            "reduce_scatter -d e4m3 -o premulsum",
            json!(["reduce-scatter", "float8e4m3", "premulsum"]),
        ),
        ("reduce --type double --op premulsum", json!(["reduce", "float64", "premulsum"])),
        ("sendrecv -n 1 -d int8", json!(["send-receive", "int8", null])),
    ] {
        let report = report_of(arguments);
        assert_eq!(json!([report["collective"], report["type"], report["op"]]), expected);
    }
}

#[test]
fn it_joins_a_launchers_job() {
    let report = report(allfold("run -n 3 --").args([ALLFOLD, "bench", "--sizes", "8"]));
    assert_eq!(report["ranks"], 3);
}

#[test]
fn wrong_elements_fail_the_command() {
    // A broadcast may mix types of one size, so only the check can see that the patterns differ.
    let script = r#"[ $RANK = 0 ] && type=float32 || type=int32
                    exec "$0" bench broadcast --sizes 4K --seconds 0 --type $type"#;
    let output = allfold("run -n 2 -- sh -c").args([script, ALLFOLD]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let table = String::from_utf8_lossy(&output.stdout);
    let wrong = table.split_once(" FAILED").unwrap().0.rsplit(' ').next().unwrap();
    // The patterns agree in a few elements, such as zeros.
    assert!((1000..=1024).contains(&wrong.parse::<u32>().unwrap()), "{table}");
    assert!(stderr(&output).contains(&format!("{wrong} elements were wrong")));
}

#[test]
fn bad_requests_are_refused() {
    for (arguments, message) in [
        ("all-sort", "possible values: all-reduce"),
        ("-d float128", "choose one of int8"),
        ("-b 1M -e 1K", "--min-bytes is more than --max-bytes"),
        ("--sizes 8,lots", "write a size as"),
        ("--sizes 1T -n 64", "ask for smaller sizes"),
        ("--sizes 8 -e 1K", "cannot be used with"),
        ("-f 1", "--step-factor"),
        ("-o xor", "--op xor does not apply to float32"),
        ("--seconds nan", "from 0 to 3600"),
        ("reduce -n 2 --root 2", "--root 2 is not one of 2 ranks"),
        ("--register", "--register needs --device cuda"),
        ("send-receive --in-place", "cannot be --in-place"),
        ("--device cuda", "--device cuda needs an NVIDIA GPU"),
    ] {
        let mut command = allfold(&format!("bench {arguments}"));
        let output = command.env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
        assert!(!output.status.success() && output.stdout.is_empty(), "{arguments}");
        assert!(stderr(&output).contains(message), "{arguments}: {}", stderr(&output));
    }
}

#[test]
fn on_one_host_the_pairs_are_of_ranks() {
    let output = allfold("bench --pairs -n 3 --seconds 0").output().unwrap();
    assert!(
        output.status.success() && stderr(&output).contains("3/3 pairs"),
        "{}",
        stderr(&output)
    );
    let table = String::from_utf8(output.stdout).unwrap();
    assert_eq!(
        table.lines().filter(|line| line.contains(" (rank 2) ") && line.ends_with('-')).count(),
        2,
        "{table}"
    );
    for refused in ["bench --pairs -n 1", "bench --pairs --device cuda"] {
        assert!(!allfold(refused).output().unwrap().status.success());
    }
}
