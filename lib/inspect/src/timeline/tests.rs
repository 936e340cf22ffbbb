use serde_json::Value;

use super::{Timeline, Traces};
use crate::{
    report::{Call, Scope},
    trace::{FORMAT, Header, Line, Span, VERSION},
};

const MILLISECOND: u64 = 1_000_000;

/// A trace of three ranks' calls, one a second, to which rank 1 comes 100 ms late. `clock` gives
/// this rank's reading of a true time.
fn trace(rank: u32, scope: Scope, clock: impl Fn(u64) -> u64) -> Vec<u8> {
    let header = Header {
        format: FORMAT.into(),
        version: VERSION,
        communicator: "c0ffee".into(),
        name: Some("</script><b>".into()),
        rank,
        size: 3,
        process: rank.to_string(),
        epoch: 1 << 60,
        ..Header::default()
    };
    let calls = (0..60).map(|number| {
        let step = 1000 * MILLISECOND * u64::from(10 + number);
        let late = if rank == 1 || number % 7 == 0 { 100 } else { 0 };
        let call =
            Call { number, scope, kind: "all-reduce".into(), bytes: 1 << 20, ..Call::default() };
        Line::Call(Span {
            call,
            start: clock(step + late * MILLISECOND),
            end: clock(step + 101 * MILLISECOND),
            peer: Some(rank ^ 1),
            waited: 0,
        })
    });
    [Line::Header(header)]
        .into_iter()
        .chain(calls)
        .chain([Line::End(0)])
        .flat_map(|it| it.encode())
        .collect()
}

fn merge(files: &[Vec<u8>]) -> Timeline {
    let mut traces = Traces::default();
    for file in files {
        traces.add("file", file.split(|&byte| byte == b'\n').map(Vec::from));
    }
    traces.merge()
}

/// The most by which the ranks' ends of one call differ.
fn misalignment(timeline: &Timeline) -> u64 {
    let ends = |number| {
        timeline
            .bars
            .iter()
            .filter(move |it| it.call.number == number)
            .map(|it| it.start + it.duration)
    };
    (0..60).map(|it| ends(it).max().unwrap().abs_diff(ends(it).min().unwrap())).max().unwrap()
}

#[test]
fn clocks_that_differ_and_drift_are_aligned_and_true_ones_are_left_alone() {
    let every = |rank, clock: fn(u64) -> u64| trace(rank, Scope::EveryRank, clock);
    assert_eq!(misalignment(&merge(&[0, 1, 2].map(|rank| every(rank, |it| it)))), 0);
    let skewed = merge(&[
        every(0, |it| it),
        every(1, |it| it + 3_600_000 * MILLISECOND),
        every(2, |it| it - 5000 * MILLISECOND + it / 10_000),
    ]);
    assert!(
        misalignment(&skewed) <= 2 * MILLISECOND && skewed.notes.is_empty(),
        "{}",
        misalignment(&skewed)
    );
    let blamed = skewed.bars.iter().filter_map(|it| it.awaited).filter(|it| it.1 > 50_000_000);
    assert_eq!(blamed.map(|it| skewed.actors[it.0].rank).collect::<Vec<_>>(), [1; 2 * 51]);

    let exchange = merge(&[
        trace(1, Scope::Send, |it| it),
        trace(0, Scope::Receive, |it| it - 700 * MILLISECOND),
    ]);
    assert!(misalignment(&exchange) <= MILLISECOND);
}

#[test]
fn a_file_that_is_cut_anywhere_gives_its_whole_lines_and_a_note() {
    let [whole, other] = [0, 2].map(|rank| trace(rank, Scope::EveryRank, |it| it));
    for length in (0..whole.len() - 1).step_by(97) {
        let timeline = merge(&[whole[..length].into(), other.clone()]);
        let lines = whole[..=length].iter().filter(|&&byte| byte == b'\n').count();
        assert_eq!(timeline.bars.len(), 60 + lines.saturating_sub(1).min(60));
        assert!(timeline.notes[0].contains(if lines == 0 { "left out" } else { "truncated" }));
        assert!(timeline.notes.last().unwrap().contains("missing the trace of rank"));
    }
}

#[test]
fn a_trace_of_version_1_opens_and_a_later_version_is_named() {
    let text = include_str!("version-1.jsonl");
    for saved in [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        let timeline = merge(&[saved.into()]);
        assert_eq!(
            timeline.bars.iter().map(|it| it.has_ended).collect::<Vec<_>>(),
            [true, true, false]
        );
        assert_eq!((timeline.marks.len(), timeline.notes.len()), (1, 1), "{:?}", timeline.notes);
    }
    let later = merge(&[text.replace(r#""version":1"#, r#""version":2"#).into()]);
    assert!(later.notes[0].contains("format version 2"));
}

#[test]
fn names_stay_text_in_both_outputs() {
    let timeline = merge(&[0, 1, 2].map(|rank| trace(rank, Scope::EveryRank, |it| it)));
    let (mut events, mut page) = (Vec::new(), Vec::new());
    timeline.write_trace_events(&mut events).unwrap();
    timeline.write_page(&mut page).unwrap();
    let events: Value = serde_json::from_slice(&events).unwrap();
    assert_eq!(events["traceEvents"][3]["args"]["name"], "</script><b> (c0ffee): rank 0 host");
    let page = String::from_utf8(page).unwrap();
    assert!(!page.contains("<b>") && page.matches("</script>").count() == 2);
}
