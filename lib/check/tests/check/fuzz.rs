//! Seeded mutations of headers and libraries. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer run.
//!
//! No input may panic, and none may pass as a version that it does not contain.

use std::fs;

use allfold_check::{Check, Verdict};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::fixture::{Tree, header, nvidia};
use crate::libraries::archive;

/// Pieces that mean something to the header reader.
const WORDS: &[&str] = &[
    "/*",
    "*/",
    "//",
    "\\\n",
    "\\",
    "\"",
    "'",
    "\r",
    "\n",
    "#",
    "(",
    ")",
    "{",
    "}",
    ";",
    "\u{feff}",
    "é",
    "0x",
    "9",
    "\n#if 0\n",
    "\n#ifdef X\n",
    "\n#else\n",
    "\n#elif\n",
    "\n#endif\n",
    "\n#define ",
    "\n#undef NCCL_MAJOR\n",
    "NCCL_MINOR",
    "NCCL_VERSION(",
    "extern \"C\"",
    "ncclX(",
    "4294967295",
];

fn run<S: Strategy>(strategy: S, test: impl Fn(S::Value)) {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = 2000;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(22707);
    }
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        test(value);
        Ok(())
    });
    outcome.unwrap();
}

fn contains(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

#[test]
fn mutated_headers() {
    let tree = Tree::new();
    let check = Check::new().prefix(tree.install("p", [2, 18, 1]));
    let insertion =
        prop_oneof![select(WORDS).prop_map(Vec::from), prop::collection::vec(any::<u8>(), 0..3)];
    run(prop::collection::vec((any::<Index>(), 0..12_usize, insertion), 1..5), |edits| {
        let mut source = header([2, 18, 1]).into_bytes();
        for (at, removed, inserted) in edits {
            let start = at.index(source.len());
            source.splice(start..source.len().min(start + removed), inserted);
        }
        tree.write("p/include/nccl.h", &source);
        let report = check.report();
        let spliced = String::from_utf8_lossy(&source).replace(['\\', '\n', '\r'], "");
        assert!(
            report.verdict != Verdict::Agree || spliced.contains("18") && spliced.contains("NCCL_")
        );
        assert!(report.header.is_some() || report.verdict == Verdict::Unknown);
    });
}

#[test]
fn comments_never_change_a_header() {
    let tree = Tree::new();
    let check = Check::new().prefix(tree.install("p", [2, 18, 1]));
    let clean = header([2, 18, 1]).replace("/* A header for tests. */", "");
    let expected = check.report();
    let gaps: Vec<_> = clean.match_indices([' ', '\n']).map(|(at, _)| at).collect();
    run((select(gaps), prop::collection::vec(select(WORDS), 0..8)), |(gap, words)| {
        let comment = words.join(" ").replace("*/", "");
        tree.write(
            "p/include/nccl.h",
            format!("{}/* {comment} */{}", &clean[..gap], &clean[gap..]),
        );
        assert_eq!(check.report(), expected);
    });
}

fn mutate_library(tree: &Tree, original: &[u8]) {
    let path = tree.path("mutant");
    let check = Check::new().header(tree.write("nccl.h", header([2, 18, 1]))).library(&path);
    // The tables are at the two ends of an ELF file, and its offsets go wrong at round values.
    let length = original.len();
    let position = prop_oneof![0..length, 0..1200_usize, length - 1200..length];
    let value = prop_oneof![
        any::<u64>(),
        0..70_u64,
        select(&[u64::MAX, 1 << 63, u32::MAX as u64, 0xff00][..])
    ];
    let edits = prop::collection::vec((position, value, select(&[1_usize, 2, 4, 8][..])), 0..6);
    run((edits, prop::option::weighted(0.1, 0..length)), |(edits, cut)| {
        let mut bytes = original.to_vec();
        let is_only_cut = edits.is_empty() && cut.is_some();
        for (at, value, width) in edits {
            bytes[at - at % width..]
                .iter_mut()
                .take(width)
                .zip(value.to_le_bytes())
                .for_each(|(old, new)| *old = new);
        }
        bytes.truncate(cut.unwrap_or(length));
        fs::write(&path, &bytes).unwrap();
        let verdict = check.report().verdict;
        assert!(!is_only_cut || verdict == Verdict::Unknown);
        assert!(
            verdict != Verdict::Agree
                || contains(&bytes, "NCCL version 2.18.1") && contains(&bytes, "ncclAllReduce")
        );
        let as_binary = check.clone().binary(&path).report().verdict;
        assert!(as_binary >= verdict);
    });
}

#[test]
fn mutated_shared_libraries() {
    let tree = Tree::new();
    let flags = ["-Wl,-z,noseparate-code,-z,max-page-size=4096,-rpath,$ORIGIN"];
    mutate_library(
        &tree,
        &fs::read(tree.shared("original", &nvidia([2, 18, 1], "12.1"), &flags)).unwrap(),
    );
}

#[test]
fn mutated_static_libraries() {
    let tree = Tree::new();
    let sources = [&nvidia([2, 18, 1], "12.1"), "void ncclSend(void) {}"];
    mutate_library(&tree, &fs::read(archive(&tree, "original", &sources)).unwrap());
}
