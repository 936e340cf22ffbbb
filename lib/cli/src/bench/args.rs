//! The options of `allfold bench`, and the calls that they ask for.

use std::iter;

use allfold::{DataType, raw::Operator, settings::parse_size};
use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};

use super::collective::Collective;

/// Time a collective over a range of sizes, and check every result
#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to time
    #[arg(value_enum, default_value_t = Collective::AllReduce, ignore_case = true)]
    pub(super) collective: Collective,

    /// How many ranks to start [default: join the launcher's job, or else 2]
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::run::rank_count())]
    pub(super) ranks: Option<u32>,

    /// Where the buffers live
    #[arg(long, value_enum, default_value_t = Device::Cpu, ignore_case = true)]
    pub(super) device: Device,

    /// The first size in bytes; K, M and G are powers of 1024
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "8", value_parser = parse_size)]
    min_bytes: usize,

    /// The limit on sizes [default: 32M, or the first size if that is larger]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = parse_size)]
    max_bytes: Option<usize>,

    /// Each size is this many times the one before
    #[arg(short = 'f', long, value_name = "N", default_value_t = 4)]
    #[arg(value_parser = value_parser!(u32).range(2..))]
    step_factor: u32,

    /// A list of sizes in place of a range, as in 8,1K,16M
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = parse_size)]
    #[arg(conflicts_with_all = ["min_bytes", "max_bytes", "step_factor"])]
    sizes: Vec<usize>,

    /// The element type: int8, uint8, int16, uint16, int32, uint32, int64, uint64, float16, float32,
    /// float64, bfloat16, float8e4m3, float8e5m2 or bool
    #[arg(short = 'd', long = "type", value_name = "TYPE", default_value = "float32")]
    pub(super) data_type: DataType,

    /// The operator: sum, prod, max, min, avg, premulsum, and, or, xor
    #[arg(short = 'o', long = "op", value_name = "OP", default_value = "sum")]
    pub(super) operator: Operator,

    /// The root, for a collective that has one
    #[arg(short = 'r', long, value_name = "RANK", default_value_t = 0)]
    pub(super) root: u32,

    /// Use one buffer for input and output
    #[arg(long)]
    pub(super) in_place: bool,

    /// Take the buffers from allfold's allocator
    #[arg(long)]
    pub(super) allocator: bool,

    /// Take the GPU buffers from allfold's allocator, and register them with the communicator
    #[arg(long)]
    pub(super) register: bool,

    /// Check a cluster: time the link between every two hosts, and name the slow host or link
    #[arg(long, conflicts_with_all = ["collective", "device", "min_bytes", "max_bytes", "step_factor", "sizes"])]
    #[arg(conflicts_with_all = ["data_type", "operator", "root", "in_place", "allocator", "register"])]
    pub(super) pairs: bool,

    /// How long to sample each size, or each pair
    #[arg(long, value_name = "SECONDS", default_value = "0.2", value_parser = seconds)]
    pub(super) seconds: f64,

    /// Print one JSON object in place of the table
    #[arg(long)]
    pub(super) json: bool,

    /// This process is one of the ranks that the command started
    #[arg(long, hide = true)]
    pub(super) as_rank: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Device {
    #[value(alias = "host")]
    Cpu,
    #[value(alias = "gpu")]
    Cuda,
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('s').parse().ok();
    number.filter(|seconds| (0.0..=3600.0).contains(seconds)).ok_or("give a number from 0 to 3600")
}

impl Args {
    /// Checks the options against each other, and gives each call's elements per block.
    ///
    /// A size is that of the larger buffer. It is rounded down to whole elements in every block, but
    /// not to none.
    pub(super) fn counts(&self, ranks: u32) -> Result<Vec<usize>> {
        ensure!(self.root < ranks, "--root {} is not one of {ranks} ranks", self.root);
        ensure!(
            self.operator.applies_to(self.data_type),
            "--op {} does not apply to {}",
            self.operator,
            self.data_type
        );
        ensure!(!self.register || self.device == Device::Cuda, "--register needs --device cuda");
        ensure!(
            !self.in_place || self.collective != Collective::SendReceive,
            "send-receive cannot be --in-place: a receive would overwrite what is being sent"
        );
        let last = self.max_bytes.unwrap_or(self.min_bytes.max(32 << 20));
        ensure!(self.min_bytes <= last, "--min-bytes is more than --max-bytes");
        let next = |&size: &usize| Some(size.saturating_mul(self.step_factor as usize).max(1));
        let range = iter::successors(Some(self.min_bytes), next).take_while(|&size| size <= last);
        let sizes = if self.sizes.is_empty() { range.collect() } else { self.sizes.clone() };

        let unit = self.size_of(1, ranks);
        let count = |size: usize| size.checked_div(unit).map_or(0, |count| count.max(size.min(1)));
        let mut counts: Vec<usize> = sizes.into_iter().map(count).collect();
        counts.dedup();
        Ok(counts)
    }

    /// The size that the table shows for `count` elements per block.
    pub(super) fn size_of(&self, count: usize, ranks: u32) -> usize {
        let [input, output] = self.collective.blocks(true, ranks);
        input.max(output) * count * self.data_type.size()
    }

    /// The bytes to allocate for input and for output. In place, the first buffer is both.
    pub(super) fn buffer_bytes(&self, counts: &[usize], ranks: u32) -> [usize; 2] {
        let count = counts.iter().copied().max().unwrap_or(0);
        if self.in_place {
            return [self.size_of(count, ranks), 0];
        }
        self.collective.blocks(true, ranks).map(|blocks| blocks * count * self.data_type.size())
    }
}
