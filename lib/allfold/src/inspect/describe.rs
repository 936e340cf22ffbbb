//! From the backends' terms to those of reports and traces.

use allfold_inspect::report::{self, Counters, PeerCounters, Scope};
use allfold_plan::{Fingerprint, Kind, Memory, Tally};

pub(super) fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

pub(super) fn memory(memory: Memory) -> report::Memory {
    match memory {
        Memory::Host => report::Memory::Host,
        Memory::Device => report::Memory::Gpu,
    }
}

pub(super) fn call(call: Fingerprint, sends: bool, ranks: u32) -> report::Call {
    let (scope, kind) = match call.kind() {
        None => (Scope::OneSided, "one-sided".into()),
        Some(Kind::Send) if sends => (Scope::Send, Kind::Send.to_string()),
        Some(Kind::Send) => (Scope::Receive, Kind::Receive.to_string()),
        Some(kind) if call.needs_every_rank() => (Scope::EveryRank, kind.to_string()),
        Some(kind) => (Scope::SomeRanks, kind.to_string()),
    };
    let text = call.to_string().replace("send/receive", &kind);
    report::Call {
        number: call.number(),
        memory: memory(call.memory()),
        scope,
        kind,
        bytes: call.bytes(ranks),
        text,
    }
}

pub(crate) fn counters(tallies: &[(Memory, Tally)]) -> Counters {
    let peers = tallies.iter().flat_map(|(on, tally)| {
        tally.peers.iter().map(|it| PeerCounters {
            peer: it.peer,
            memory: memory(*on),
            link: it.link.into(),
            sent_bytes: it.sent,
            waited_seconds: seconds(it.waited),
        })
    });
    let peers: Vec<_> = peers.collect();
    Counters {
        collectives: tallies.iter().map(|(_, tally)| tally.collectives).sum(),
        sent_bytes: peers.iter().map(|it| it.sent_bytes).sum(),
        waited_seconds: peers.iter().fold(0.0, |sum, it| sum + it.waited_seconds),
        peers,
    }
}
