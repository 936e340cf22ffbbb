//! The checker against small headers and libraries that the tests write and compile.

mod binaries;
mod fixture;
mod fuzz;
mod headers;
mod libraries;
mod probe;

use allfold_check::{Check, Report, Verdict};

/// Does the check, and demands this verdict and all these words in the report's text.
#[track_caller]
fn expect(check: Check, verdict: Verdict, words: &[&str]) -> Report {
    let report = check.report();
    let text = report.to_string();
    assert_eq!(report.verdict, verdict, "{text}");
    for word in words {
        assert!(text.contains(word), "no {word:?} in:\n{text}");
    }
    report
}
