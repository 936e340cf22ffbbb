//! `allfold bench --pairs`: times the link between every two hosts, and names the slow ones.
//!
//! Each host is stood for by its lowest rank. In a job on one host, every rank counts as a host.

mod timing;
mod verdict;

use std::{
    collections::HashSet,
    io::{self, IsTerminal, Write},
};

use allfold::{Communicator, ReduceOp, raw::host_of};
use allfold_inspect::printable;
use anyhow::{Result, ensure};
use serde::Serialize;

use self::verdict::{Host, Link, Links, Verdict};
use super::args::Args;

/// A table of more hosts would not fit a screen.
const MOST_COLUMNS: usize = 12;

#[derive(Serialize)]
struct Run<'a> {
    version: &'static str,
    bytes: usize,
    hosts: &'a [Host],
    links: Vec<&'a Link>,
    #[serde(flatten)]
    verdict: &'a Verdict,
}

pub(super) fn run(args: &Args, world: &Communicator) -> Result<()> {
    ensure!(world.size() > 1, "--pairs needs two ranks or more");
    let hosts = hosts(world);
    let count = hosts.len();
    let mut links = Links::new(count);
    let rounds = rounds(count);
    time(args, world, &hosts, &rounds, "pairs", &mut links)?;
    // Pairs that were timed together may have slowed each other.
    let alone: Vec<_> =
        links.suspects().into_iter().take(2 * count).map(|pair| vec![pair]).collect();
    time(args, world, &hosts, &alone, "slow pairs, alone", &mut links)?;
    if world.rank() == 0 {
        let verdict = links.judge(&hosts);
        let mut stdout = io::stdout().lock();
        if args.json {
            let links = links.all().collect();
            let run = Run {
                version: allfold::VERSION,
                bytes: timing::BYTES,
                hosts: &hosts,
                links,
                verdict: &verdict,
            };
            writeln!(stdout, "{}", serde_json::to_string_pretty(&run)?)?;
        } else {
            table(&mut stdout, &hosts, &links)?;
            verdict.findings.iter().try_for_each(|it| writeln!(stdout, "{}", printable(it)))?;
        }
    }
    // None may leave before rank 0 has printed.
    Ok(world.barrier()?)
}

fn hosts(world: &Communicator) -> Vec<Host> {
    let is_one_host = (0..world.size()).all(|rank| host_of(world, rank).1 == host_of(world, 0).1);
    let mut seen = HashSet::new();
    let ranks =
        (0..world.size()).filter(|&rank| is_one_host || seen.insert(host_of(world, rank).1));
    ranks.map(|rank| Host { name: host_of(world, rank).0.into(), rank }).collect()
}

/// A round-robin tournament: every two meet once, and nobody twice in a round.
fn rounds(count: usize) -> Vec<Vec<[usize; 2]>> {
    let circle = count.next_multiple_of(2) - 1;
    let round = |round: usize| {
        let across = (1..=circle / 2)
            .map(|step| [(round + step) % circle, (round + circle - step) % circle]);
        across.chain((circle < count).then_some([round, circle])).collect()
    };
    (0..circle).map(round).collect()
}

fn time(
    args: &Args,
    world: &Communicator,
    hosts: &[Host],
    rounds: &[Vec<[usize; 2]>],
    what: &str,
    links: &mut Links,
) -> Result<()> {
    let (total, mut done) = (rounds.iter().map(Vec::len).sum(), 0);
    for round in rounds {
        let mut results = vec![[[0.0; 2]; 2]; round.len()];
        for (pair, result) in round.iter().zip(&mut results) {
            let ranks = pair.map(|host| hosts[host].rank);
            if let Some(side) = ranks.iter().position(|&rank| rank == world.rank()) {
                result[side] = timing::time(world, ranks[1 - side], side == 0, args.seconds)?;
            }
        }
        world.all_reduce_in_place(results.as_flattened_mut().as_flattened_mut(), ReduceOp::Sum)?;
        for (&[a, b], [forth, back]) in round.iter().zip(results) {
            links.record(a, b, forth);
            links.record(b, a, back);
        }
        if world.rank() == 0 {
            progress(done, done + round.len(), total, what);
        }
        done += round.len();
    }
    Ok(())
}

/// Launchers pass output through pipes, and there the bar gets a line for each step that it grows.
fn progress(before: usize, done: usize, total: usize, what: &str) {
    const WIDTH: usize = 20;
    let filled = WIDTH * done / total;
    let bar = format!("[{:WIDTH$}] {done}/{total} {what}", "#".repeat(filled));
    if io::stderr().is_terminal() {
        eprint!("\r{bar}{}", if done == total { "\n" } else { "" });
    } else if filled > WIDTH * before / total {
        eprintln!("{bar}");
    }
}

fn table(to: &mut impl Write, hosts: &[Host], links: &Links) -> io::Result<()> {
    let (count, mebibytes) = (hosts.len(), timing::BYTES >> 20);
    writeln!(
        to,
        "# allfold {}: {} pairs, 8 B and {mebibytes} MiB",
        allfold::VERSION,
        count * (count - 1) / 2
    )?;
    if count > MOST_COLUMNS {
        return writeln!(to, "# --json lists every link");
    }
    let names: Vec<_> = hosts.iter().map(|host| printable(&host.to_string())).collect();
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).max(22);
    let cells: [fn(&Link) -> f64; 2] = [|it| it.gb_s, |it| it.latency_us];
    for (heading, cell) in ["GB/s, to rank", "latency in us, to rank"].into_iter().zip(cells) {
        let ranks = hosts.iter().map(|host| format!(" {:>8}", host.rank));
        writeln!(to, "\n{heading:width$}{}", ranks.collect::<String>())?;
        for (from, name) in names.iter().enumerate() {
            let row = (0..count).map(|at| {
                links
                    .get(from, at)
                    .map_or(format!(" {:>8}", "-"), |it| format!(" {:8.2}", cell(it)))
            });
            writeln!(to, "{name:width$}{}", row.collect::<String>())?;
        }
    }
    writeln!(to)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_two_hosts_meet_once_and_none_twice_in_a_round() {
        for count in 2..20 {
            let mut met = HashSet::new();
            for round in rounds(count) {
                let busy: HashSet<_> =
                    round.as_flattened().iter().filter(|&&it| it < count).collect();
                assert_eq!(busy.len(), 2 * round.len());
                assert!(round.iter().all(|&[a, b]| met.insert((a.min(b), a.max(b)))));
            }
            assert_eq!(met.len(), count * (count - 1) / 2);
        }
    }
}
