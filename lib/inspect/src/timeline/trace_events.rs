//! A timeline in the Trace Event format, which Perfetto opens.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::model::Timeline;

impl Timeline {
    /// Each actor is a process there, and each track a thread.
    pub fn write_trace_events(&self, mut to: impl Write) -> io::Result<()> {
        let micros = |time: i64| time as f64 / 1e3;
        // Perfetto takes a thread with its process's number for the main one, and 0 for the kernel's.
        let (pid, tid) = (|actor: usize| 1 + actor, |track: usize| 1 + self.actors.len() + track);
        let actors = self.actors.iter().enumerate().map(|(index, it)| {
            let name = format!("rank {} (host {}, process {})", it.rank, it.host, it.pid);
            json!({"ph": "M", "name": "process_name", "pid": pid(index), "args": {"name": name}})
        });
        let tracks = self.tracks.iter().enumerate().map(|(index, it)| {
            json!({"ph": "M", "name": "thread_name", "pid": pid(it.actor), "tid": tid(index), "args": {"name": it.name}})
        });
        let bars = self.bars.iter().map(|it| {
            let (awaited, waited) = it.awaited.map(|(actor, time)| (self.actors[actor].rank, micros(time))).unzip();
            let mut arguments = json!({
                "call": it.call.text, "number": it.call.number, "bytes": it.call.bytes, "finished": it.has_ended,
                "peer": it.peer.filter(|_| !it.call.scope.is_collective()), "waited_for": awaited, "waited_us": waited,
            });
            arguments.as_object_mut().into_iter().for_each(|all| all.retain(|_, value| !value.is_null()));
            json!({
                "ph": "X", "name": it.call.kind, "cat": it.call.memory, "ts": micros(it.start), "dur": micros(it.duration),
                "pid": pid(self.tracks[it.track].actor), "tid": tid(it.track), "args": arguments,
            })
        });
        let marks = self.marks.iter().map(|it| {
            json!({"ph": "i", "s": "p", "name": "failure", "ts": micros(it.time), "pid": pid(it.actor), "tid": pid(it.actor), "args": {"error": it.text}})
        });
        to.write_all(b"{\"traceEvents\":[")?;
        let events: &mut dyn Iterator<Item = Value> =
            &mut actors.chain(tracks).chain(bars).chain(marks);
        for (index, event) in events.enumerate() {
            write!(to, "{}\n{event}", if index == 0 { "" } else { "," })?;
        }
        let about = json!({"format": "allfold-timeline", "version": 1, "notes": self.notes});
        writeln!(to, "\n],\"displayTimeUnit\":\"ns\",\"otherData\":{about}}}")
    }
}
