//! Reading traces, whole or not.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;

use crate::{
    report::{Memory, Scope},
    text,
    trace::{FORMAT, Header, Line, Span, VERSION},
};

/// As the library has it.
const MOST_RANKS: u32 = 1 << 16;

/// One rank's trace.
#[derive(Default)]
pub(super) struct Trace {
    pub(super) header: Header,
    /// With whether each call ended.
    pub(super) spans: Vec<(Span, bool)>,
    pub(super) failure: Option<(u64, String)>,
}

/// The traces of a folder, by communicator and rank.
#[derive(Default)]
pub struct Traces {
    pub(super) all: BTreeMap<(String, u32), Trace>,
    pub(super) notes: Vec<String>,
}

/// Tells a rank's calls apart.
pub(super) fn key(span: &Span) -> (Memory, Scope, u32, Option<u32>) {
    let Span { call, peer, .. } = span;
    (call.memory, call.scope, call.number, peer.filter(|_| !call.scope.is_collective()))
}

/// Every version starts with this much.
#[derive(Deserialize)]
struct Start {
    header: Mark,
}

#[derive(Deserialize)]
struct Mark {
    format: String,
    version: u32,
}

fn header(line: &[u8]) -> Result<Header, String> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    match (serde_json::from_slice(line), serde_json::from_slice(line)) {
        (Ok(Start { header: Mark { format, version } }), _)
            if format == FORMAT && version != VERSION =>
        {
            Err(format!("has format version {version}, and this allfold reads version {VERSION}"))
        }
        (_, Ok(Line::Header(it)))
            if it.format == FORMAT && it.rank < it.size && it.size <= MOST_RANKS =>
        {
            Ok(it)
        }
        _ => Err("does not start as a trace does".into()),
    }
}

impl Traces {
    /// Takes what it can of the file called `name`, and notes what is wrong with it.
    pub fn add(&mut self, name: &str, mut lines: impl Iterator<Item = Vec<u8>>) {
        let header = match header(&lines.next().unwrap_or_default()) {
            Ok(header) => header,
            Err(why) => return self.note(format!("{name} {why}, and is left out")),
        };
        let (mut trace, mut waits) = (Trace { header, ..Trace::default() }, BTreeMap::new());
        let (mut unreadable, mut lost, mut has_ended) = (0, 0_u64, false);
        for line in lines.filter(|line| !line.trim_ascii().is_empty()) {
            match serde_json::from_slice(&line) {
                Ok(Line::Call(span)) if span.start <= span.end => trace.spans.push((span, true)),
                Ok(Line::Waiting(span)) if span.start <= span.end => {
                    drop(waits.insert(key(&span), span))
                }
                Ok(Line::Lost(calls)) => lost = lost.saturating_add(calls),
                Ok(Line::Failure(time, error)) => trace.failure = Some((time, error)),
                Ok(Line::End(_)) => has_ended = true,
                _ => unreadable += 1,
            }
        }
        let ended: HashSet<_> = trace
            .spans
            .iter()
            .map(|(span, _)| key(span))
            .filter(|it| waits.contains_key(it))
            .collect();
        trace.spans.extend(
            waits
                .into_iter()
                .filter(|(key, _)| !ended.contains(key))
                .map(|(_, span)| (span, false)),
        );

        let Header { communicator, name: called, rank, .. } = &trace.header;
        let who = format!(
            "{name} (rank {rank} of communicator {})",
            text::title(communicator, called.as_deref())
        );
        let flaws = [
            (!has_ended).then(|| {
                "is truncated: its rank was killed or is still running, or the file was cut".into()
            }),
            (unreadable > 0).then(|| format!("has {unreadable} lines that cannot be read")),
            (lost > 0)
                .then(|| format!("lacks {lost} calls that came faster than they could be written")),
        ];
        self.notes.extend(flaws.into_iter().flatten().map(|flaw| format!("{who} {flaw}")));
        if self.all.insert((communicator.clone(), *rank), trace).is_some() {
            self.note(format!("{who} takes the place of another file of that rank"));
        }
    }

    /// Adds to what the reader is told.
    pub fn note(&mut self, note: String) {
        self.notes.push(note);
    }

    /// Whether no file was a trace.
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn note_missing_ranks(&mut self) {
        let headers: Vec<_> = self.all.values().map(|trace| &trace.header).collect();
        for ranks in headers.chunk_by(|a, b| a.communicator == b.communicator) {
            let Header { communicator, name, size, .. } = ranks[0];
            let missing: Vec<_> = (0..*size)
                .filter(|rank| ranks.binary_search_by_key(rank, |it| it.rank).is_err())
                .collect();
            if !missing.is_empty() {
                let title = text::title(communicator, name.as_deref());
                self.notes.push(format!(
                    "communicator {title} is missing the trace of rank {}",
                    text::ranks(&missing)
                ));
            }
        }
    }
}
