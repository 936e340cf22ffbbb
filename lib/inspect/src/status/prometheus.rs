//! A status in Prometheus's text format.

use std::fmt::Write;

use super::{
    Status,
    model::{Communicator, FindingKind, Rank},
};
use crate::report::{PeerCounters, Report};

fn label(name: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{name}=\"{}\"", value.replace(char::is_control, " "))
}

fn of_communicator(it: &Communicator) -> String {
    format!(
        "{},{}",
        label("communicator", &it.id),
        label("name", it.name.as_deref().unwrap_or_default())
    )
}

fn of_rank(communicator: &Communicator, rank: &Rank) -> String {
    let host = label("host", rank.host.as_deref().unwrap_or_default());
    format!("{},rank=\"{}\",{host}", of_communicator(communicator), rank.rank)
}

impl Status {
    /// Its metrics.
    pub fn prometheus(&self) -> String {
        let mut text = String::new();
        let mut metric = |name: &str, help: &str, samples: Vec<(String, f64)>| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            // Writing to a `String` cannot fail.
            let _ = writeln!(text, "# HELP allfold_{name} {help}\n# TYPE allfold_{name} {kind}");
            samples.iter().for_each(|(labels, value)| {
                _ = writeln!(text, "allfold_{name}{{{labels}}} {value}")
            });
        };
        let ranks =
            || self.communicators.iter().flat_map(|it| it.ranks.iter().map(move |rank| (it, rank)));
        let by_rank = |value: fn(&Communicator, &Rank) -> f64| {
            ranks().map(|(it, rank)| (of_rank(it, rank), value(it, rank))).collect()
        };
        let reports =
            || ranks().filter_map(|(it, rank)| Some((of_rank(it, rank), rank.report.as_ref()?)));
        let by_report =
            |value: fn(&Report) -> f64| reports().map(|(labels, it)| (labels, value(it))).collect();
        let by_peer = |value: fn(&PeerCounters) -> f64| {
            let samples = reports().flat_map(|(labels, report)| {
                report.counters.peers.iter().map(move |it| {
                    (
                        format!(
                            "{labels},peer=\"{}\",memory=\"{}\",{}",
                            it.peer,
                            it.memory,
                            label("link", &it.link)
                        ),
                        value(it),
                    )
                })
            });
            samples.collect()
        };
        metric(
            "ranks",
            "The size of the communicator.",
            self.communicators.iter().map(|it| (of_communicator(it), it.size.into())).collect(),
        );
        metric("up", "Whether the rank answered.", by_rank(|_, rank| rank.report.is_some().into()));
        metric(
            "late_seconds",
            "How late the rank is, if it is the straggler.",
            by_rank(|it, rank| {
                it.late_seconds.filter(|_| it.straggler == Some(rank.rank)).map_or(0.0, f64::from)
            }),
        );
        metric(
            "failed",
            "Whether the rank's communicator has failed.",
            by_report(|it| it.error.is_some().into()),
        );
        metric(
            "waiting_seconds",
            "The age of the rank's oldest wait.",
            by_report(|it| it.waits.first().map_or(0.0, |it| it.seconds)),
        );
        metric(
            "collectives_total",
            "Collectives finished.",
            by_report(|it| it.counters.collectives as f64),
        );
        metric(
            "sent_bytes_total",
            "Bytes of payload sent to the peer.",
            by_peer(|it| it.sent_bytes as f64),
        );
        metric(
            "waited_seconds_total",
            "Time that calls have waited for the peer.",
            by_peer(|it| it.waited_seconds),
        );
        let kinds = [FindingKind::Deadlock, FindingKind::Hang, FindingKind::Stall];
        let count = |kind| {
            (
                label("kind", &format!("{kind:?}").to_lowercase()),
                self.findings.iter().filter(|it| it.kind == kind).count() as f64,
            )
        };
        metric(
            "hangs",
            "Deadlocks, ranks at the root of a hang, and stalled links.",
            kinds.map(count).into(),
        );
        text
    }
}
