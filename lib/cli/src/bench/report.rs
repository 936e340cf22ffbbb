//! Rank 0's output: a table with the columns of nccl-tests, or one JSON object.

use std::io::{self, Write};

use allfold::Communicator;
use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use super::{
    args::{Args, Device},
    collective::Collective,
    measure::Measurement,
};

pub(super) struct Report<'a> {
    args: &'a Args,
    /// The table's destination, and the JSON's: standard output for one of them, on rank 0.
    table: Box<dyn Write>,
    json: Box<dyn Write>,
    run: Run,
}

#[derive(Serialize)]
struct Run {
    version: &'static str,
    collective: Collective,
    device: Device,
    ranks: u32,
    r#type: String,
    op: Option<String>,
    root: Option<u32>,
    in_place: bool,
    allocator: bool,
    register: bool,
    pinned: bool,
    init_ms: f64,
    results: Vec<Row>,
    wrong: u64,
}

#[derive(Serialize)]
struct Row {
    bytes: usize,
    count: usize,
    median_us: f64,
    min_us: f64,
    samples: usize,
    algbw_gb_s: f64,
    busbw_gb_s: f64,
    wrong: u64,
}

const HEADING: &str = "\
#
#       size         count        type      redop  root         time    algbw    busbw  #wrong
#        (B)    (elements)                                      (us)   (GB/s)   (GB/s)";

impl<'a> Report<'a> {
    pub(super) fn begin(
        args: &'a Args,
        world: &Communicator,
        init_seconds: f64,
        pinned: bool,
    ) -> Result<Self> {
        let kind = args.collective.kind();
        let run = Run {
            version: allfold::VERSION,
            collective: args.collective,
            device: args.device,
            ranks: world.size() as u32,
            r#type: args.data_type.to_string(),
            op: kind.reduces().then(|| args.operator.to_string()),
            root: kind.has_root().then_some(args.root),
            in_place: args.in_place,
            allocator: args.allocator,
            register: args.register,
            pinned,
            init_ms: init_seconds * 1e3,
            results: Vec::new(),
            wrong: 0,
        };
        let output = |wanted: bool| -> Box<dyn Write> {
            if wanted && world.rank() == 0 { Box::new(io::stdout()) } else { Box::new(io::sink()) }
        };
        let mut table = output(!args.json);
        let (collective, device) = (name(&run.collective), name(&run.device));
        write!(table, "# allfold {}: {collective}, {device}, ranks: {}", run.version, run.ranks)?;
        for (applies, remark) in [
            (pinned, "pinned"),
            (run.in_place, "in place"),
            (run.allocator, "allfold's allocator"),
            (run.register, "registered"),
        ] {
            if applies {
                write!(table, ", {remark}")?;
            }
        }
        writeln!(table, ", init: {:.1} ms\n{HEADING}", run.init_ms)?;
        Ok(Self { args, table, json: output(args.json), run })
    }

    pub(super) fn add(&mut self, Measurement { count, samples, wrong }: Measurement) -> Result<()> {
        let (run, median) = (&mut self.run, samples[samples.len() / 2]);
        let bytes = self.args.size_of(count, run.ranks);
        let algbw = if bytes == 0 { 0.0 } else { bytes as f64 / median / 1e9 };
        let busbw = algbw * run.collective.bus_factor(run.ranks);
        let (op, root) = (run.op.as_deref().unwrap_or("none"), run.root.map_or(-1, i64::from));
        let (data_type, time) = (&run.r#type, median * 1e6);
        writeln!(
            self.table,
            "{bytes:12} {count:13} {data_type:>11} {op:>10} {root:5} {time:12.2} {algbw:8.2} \
             {busbw:8.2} {wrong:7}"
        )?;
        run.wrong += wrong;
        run.results.push(Row {
            bytes,
            count,
            median_us: time,
            min_us: samples[0] * 1e6,
            samples: samples.len(),
            algbw_gb_s: algbw,
            busbw_gb_s: busbw,
            wrong,
        });
        Ok(())
    }

    /// Returns the number of wrong elements.
    pub(super) fn end(mut self) -> Result<u64> {
        let Run { ref results, wrong, .. } = self.run;
        let mean = results.iter().map(|row| row.busbw_gb_s).sum::<f64>() / results.len() as f64;
        let verdict = if wrong == 0 { "OK" } else { "FAILED" };
        writeln!(self.table, "# Wrong elements    : {wrong} {verdict}")?;
        writeln!(self.table, "# Avg bus bandwidth : {mean:.2}")?;
        writeln!(self.json, "{}", serde_json::to_string_pretty(&self.run)?)?;
        Ok(wrong)
    }
}

fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is skipped").get_name().to_owned()
}
