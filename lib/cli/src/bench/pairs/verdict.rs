//! Telling slow hosts and links from the rest.
//!
//! The yardstick is the quartile on the good side, since one bad host among few spoils most links.

use std::{collections::BTreeSet, fmt};

use serde::Serialize;

use super::timing::BYTES;

/// A link is slow below this part of the usual bandwidth.
const BANDWIDTH: f64 = 0.5;
/// Or at this many times the usual latency, if that adds more microseconds than a few switches do.
const LATENCY: f64 = 4.0;
const LATENCY_US: f64 = 100.0;
/// A host is slow if this part of its pairs are, and more than one.
const HOST: f64 = 0.75;

#[derive(Serialize)]
pub(super) struct Host {
    pub(super) name: String,
    /// The rank that stands for it.
    pub(super) rank: usize,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (rank {})", self.name, self.rank)
    }
}

/// One direction between two hosts, which are given by their places in the list.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Link {
    from: usize,
    to: usize,
    pub(super) latency_us: f64,
    pub(super) gb_s: f64,
}

#[derive(Default, Serialize)]
pub(super) struct Verdict {
    slow_hosts: Vec<usize>,
    /// Other than those of slow hosts.
    slow_links: Vec<[usize; 2]>,
    pub(super) findings: Vec<String>,
}

pub(super) struct Links {
    hosts: usize,
    by_ends: Vec<Option<Link>>,
}

impl Links {
    pub(super) fn new(hosts: usize) -> Self {
        Self { hosts, by_ends: vec![None; hosts * hosts] }
    }

    /// Takes the seconds of a small and a large round trip. Of two timings it keeps the better.
    pub(super) fn record(&mut self, from: usize, to: usize, [small, large]: [f64; 2]) {
        let (latency_us, gb_s) = (small / 2.0 * 1e6, BYTES as f64 / large / 1e9);
        let link =
            self.by_ends[from * self.hosts + to].get_or_insert(Link { from, to, latency_us, gb_s });
        (link.latency_us, link.gb_s) = (link.latency_us.min(latency_us), link.gb_s.max(gb_s));
    }

    pub(super) fn get(&self, from: usize, to: usize) -> Option<&Link> {
        self.by_ends[from * self.hosts + to].as_ref()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Link> {
        self.by_ends.iter().flatten()
    }

    /// The usual latency and bandwidth.
    fn usual(&self) -> (f64, f64) {
        let quartile = |badness: fn(&Link) -> f64| {
            let mut all: Vec<_> = self.all().map(badness).collect();
            all.sort_by(f64::total_cmp);
            all[all.len() / 4]
        };
        (quartile(|it| it.latency_us), -quartile(|it| -it.gb_s))
    }

    fn slow(&self) -> impl Iterator<Item = &Link> {
        let (latency, bandwidth) = self.usual();
        self.all().filter(move |it| {
            it.gb_s < BANDWIDTH * bandwidth
                || it.latency_us > (LATENCY * latency).max(latency + LATENCY_US)
        })
    }

    /// The pairs that are slow in some direction.
    pub(super) fn suspects(&self) -> BTreeSet<[usize; 2]> {
        self.slow().map(|it| [it.from.min(it.to), it.from.max(it.to)]).collect()
    }

    pub(super) fn judge(&self, hosts: &[Host]) -> Verdict {
        let (suspects, (latency, bandwidth)) = (self.suspects(), self.usual());
        let usual = format!("{bandwidth:.2} GB/s and {latency:.0} us");
        let figures = |links: Vec<&Link>| {
            let gb_s = links.iter().map(|it| it.gb_s).fold(f64::MAX, f64::min);
            let latency_us = links.iter().map(|it| it.latency_us).fold(0.0, f64::max);
            format!("{gb_s:.3} GB/s and {latency_us:.0} us, where {usual} are usual")
        };
        let mut counts = vec![0_usize; self.hosts];
        suspects.iter().flatten().for_each(|&host| counts[host] += 1);
        let (mut verdict, slow): (_, Vec<_>) = (Verdict::default(), self.slow().collect());
        for (host, &count) in counts.iter().enumerate() {
            if count > 1 && count as f64 >= HOST * (self.hosts - 1) as f64 {
                let worst = figures(
                    slow.iter().copied().filter(|it| it.from == host || it.to == host).collect(),
                );
                verdict.findings.push(format!(
                    "Slow host: {}, with {count} of {} others: at worst {worst}.",
                    hosts[host],
                    self.hosts - 1
                ));
                verdict.slow_hosts.push(host);
            }
        }
        let slow_ends: BTreeSet<_> = slow.iter().map(|it| [it.from, it.to]).collect();
        for &[a, b] in
            suspects.iter().filter(|pair| !pair.iter().any(|it| verdict.slow_hosts.contains(it)))
        {
            let ends: Vec<_> =
                [[a, b], [b, a]].into_iter().filter(|it| slow_ends.contains(it)).collect();
            let which = match ends[..] {
                [[from, to]] => format!("from {} to {}", hosts[from], hosts[to]),
                _ => format!("between {} and {}", hosts[a], hosts[b]),
            };
            let worst = figures(ends.iter().filter_map(|&[from, to]| self.get(from, to)).collect());
            verdict.findings.push(format!("Slow link: {which}: {worst}."));
            verdict.slow_links.extend(ends);
        }
        if verdict.findings.is_empty() {
            verdict.findings.push(format!("No host or link is slow: {usual} are usual."));
        }
        verdict
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(count: usize, seconds: impl Fn(usize, usize) -> [f64; 2]) -> Verdict {
        let mut links = Links::new(count);
        let ends = (0..count * count).map(|at| (at / count, at % count)).filter(|(a, b)| a != b);
        ends.for_each(|(from, to)| links.record(from, to, seconds(from, to)));
        links.judge(
            &(0..count).map(|rank| Host { name: format!("h{rank}"), rank }).collect::<Vec<_>>(),
        )
    }

    #[test]
    fn a_slow_host_or_link_is_named_among_any_number_of_hosts() {
        const GOOD: [f64; 2] = [2e-5, 1e-3];
        for (count, bad) in (3..10).flat_map(|count| [(count, [2e-5, 5e-3]), (count, [1e-3, 1e-3])])
        {
            let only = |is_bad: fn(usize, usize) -> bool| {
                let verdict = judge(count, |from, to| if is_bad(from, to) { bad } else { GOOD });
                (verdict.slow_hosts, verdict.slow_links)
            };
            assert_eq!(only(|_, _| false), (vec![], vec![]));
            assert_eq!(only(|from, _| from == 1), (vec![1], vec![]));
            assert_eq!(only(|from, to| from == 2 || to == 2), (vec![2], vec![]));
            assert_eq!(only(|from, to| (from, to) == (2, 0)), (vec![], vec![[2, 0]]));
            assert_eq!(only(|from, to| from + to == 1), (vec![], vec![[0, 1], [1, 0]]));
        }
    }
}
