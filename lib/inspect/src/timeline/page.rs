//! A timeline as one page that needs no other file.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, Write},
};

use serde_json::json;

use super::model::{Bar, Timeline};
use crate::report::Scope;

const TEMPLATE: &str = include_str!("page.html");
/// A browser redraws this many without a stutter.
const MOST_BARS: usize = 200_000;

impl Timeline {
    /// The page gets its data as JSON, and puts names only into text nodes and canvases.
    pub fn write_page(&self, mut to: impl Write) -> io::Result<()> {
        let (mut shown, mut notes): (Vec<&Bar>, _) =
            (self.bars.iter().collect(), self.notes.clone());
        if shown.len() > MOST_BARS {
            shown.sort_by_key(|it| (it.has_ended, -it.duration));
            shown.truncate(MOST_BARS);
            notes.push(format!("the timeline shows the {MOST_BARS} longest of {} calls; the other charts count all", self.bars.len()));
        }
        let (mut calls, mut indices) = (Vec::new(), HashMap::new());
        let bars: Vec<_> = shown
            .into_iter()
            .map(|it| {
                let call = *indices.entry((&it.call.kind, &it.call.text)).or_insert_with(|| {
                    calls.push([&it.call.kind, &it.call.text]);
                    calls.len() - 1
                });
                let (awaited, waited) = it.awaited.unzip();
                (
                    it.track,
                    it.start,
                    it.duration,
                    call,
                    it.call.number,
                    awaited,
                    waited.unwrap_or(0),
                    u8::from(it.has_ended),
                )
            })
            .collect();
        let data = json!({
            "actors": self.actors, "tracks": self.tracks, "calls": calls, "bars": bars, "marks": self.marks,
            "waits": self.waits(), "bandwidth": self.bandwidth(), "notes": notes,
        });
        let (before, after) = TEMPLATE.split_once("DATA").expect("the template has a place for it");
        // Only `<` could end the script's element, and in JSON it is always inside a string.
        write!(to, "{before}{}{after}", data.to_string().replace('<', r"\u003c"))
    }

    /// Who waited, for whom, and how long in all.
    fn waits(&self) -> Vec<(usize, usize, i64)> {
        let mut totals = BTreeMap::<_, i64>::new();
        for (bar, (awaited, time)) in self.bars.iter().filter_map(|it| Some((it, it.awaited?))) {
            let total = totals.entry((self.tracks[bar.track].actor, awaited)).or_default();
            *total = total.saturating_add(time);
        }
        totals.into_iter().map(|((waiter, awaited), time)| (waiter, awaited, time)).collect()
    }

    /// For each kind of call and size, the median gigabytes a second.
    fn bandwidth(&self) -> BTreeMap<String, Vec<(u64, f64)>> {
        let mut times = BTreeMap::<_, Vec<i64>>::new();
        // A send may end before its data has moved.
        for bar in self
            .bars
            .iter()
            .filter(|it| it.has_ended && it.call.bytes > 0 && it.call.scope != Scope::Send)
        {
            times
                .entry((&bar.call.kind, bar.call.memory, bar.call.bytes))
                .or_default()
                .push(bar.own.max(1));
        }
        let mut series = BTreeMap::<_, Vec<_>>::new();
        for ((kind, memory, bytes), mut times) in times {
            times.sort_unstable();
            series
                .entry(format!("{kind}, {memory}"))
                .or_default()
                .push((bytes, bytes as f64 / times[times.len() / 2] as f64));
        }
        series
    }
}
