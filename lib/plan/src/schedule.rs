//! Cutting a call into rounds, and finding a step's bytes in each.
//!
//! Sizes here are in *units*: elements in a reduction, bytes in a call that only moves data.

use allfold_fold::Form;

use crate::{Call, Plan, Span, Step};

/// What an executor's links and scratch can hold. The same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The largest message.
    pub message_bytes: usize,
    /// The largest message of partial results between domains. It is at least `message_bytes`.
    pub network_partial_bytes: usize,
    /// Half of what a rank can have in flight on mapped links. A payload for several peers counts
    /// once.
    pub round_bytes: usize,
    /// The scratch of one executor.
    pub scratch_bytes: usize,
    /// Cuts fall on multiples of this: a power of two, at least 8 and well below `message_bytes`.
    pub align_bytes: usize,
}

/// What a plan keeps in scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scratch {
    /// Of each chunk, the one of `shares` equal parts that starts here.
    pub from: u32,
    pub shares: u32,
    /// How many rounds at once, if fewer than are in flight.
    pub rounds: Option<u32>,
}

/// The units of each block that a step covers in one round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The first unit, counted from the start of the block.
    pub start: usize,
    /// The number of units.
    pub len: usize,
    /// The first unit, counted from the start of the scratch.
    pub scratch_start: usize,
}

/// How a plan covers one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// Units in a block.
    pub count: usize,
    /// Units of each block in a round; the last round may have fewer.
    pub chunk: usize,
    /// The number of rounds: at least 1.
    pub rounds: usize,
    /// Cuts fall on multiples of this many units.
    pub align: usize,
    /// Bytes in a unit.
    pub unit_bytes: usize,
    /// Bytes in a unit of partial results.
    pub partial_bytes: usize,
    /// By how many iterations the last stage lags: 0 unless the plan is pipelined.
    pub lag: usize,
    /// The scratch is a ring of this many rounds.
    pub scratch_rounds: usize,
    /// The units that it has for each.
    pub scratch_units: usize,
    /// Where in a chunk those start, as a bound of a [`Span`].
    pub scratch_from: u32,
}

/// Shares that are no power of two are rounded, so one may be a cut longer than its due.
#[inline]
fn slack(shares: u32, align: usize) -> usize {
    if shares.is_power_of_two() { 0 } else { align }
}

impl Plan {
    /// The schedule of a valid call.
    #[inline]
    pub fn schedule(&self, call: &Call) -> Schedule {
        self.schedule_across(call, 1)
    }

    /// A schedule whose rounds can be dealt out evenly to `workers`, each with links of its own.
    #[inline]
    pub fn schedule_across(&self, call: &Call, workers: usize) -> Schedule {
        self.schedule_by(call, |count, widest| {
            count.div_ceil(count.div_ceil(widest).next_multiple_of(workers))
        })
    }

    /// A schedule in which every round but the last is as long as the limits allow.
    pub fn schedule_in_full(&self, call: &Call) -> Schedule {
        self.schedule_by(call, usize::min)
    }

    /// `chunk` gets the units of a block, and the most that a round can take.
    #[inline(always)]
    fn schedule_by(&self, call: &Call, chunk: impl FnOnce(usize, usize) -> usize) -> Schedule {
        let (count, unit_bytes, partial_bytes) = if call.kind.reduces() {
            (call.count, call.data_type.size(), call.data_type.partial_size())
        } else {
            (call.block_bytes(), 1, 1)
        };
        let align = self.limits.align_bytes >> unit_bytes.trailing_zeros();
        let mut schedule = Schedule {
            count,
            chunk: align,
            rounds: 1,
            align,
            unit_bytes,
            partial_bytes,
            lag: self.lag(),
            scratch_rounds: 1,
            scratch_units: align,
            scratch_from: 0,
        };
        if count > align {
            let widest = self.widest_chunk([unit_bytes, partial_bytes], align);
            schedule.chunk = chunk(count, widest).next_multiple_of(align);
            schedule.rounds = count.div_ceil(schedule.chunk);
        }
        if let Some(scratch @ Scratch { from, shares, .. }) = self.scratch {
            let share = schedule.chunk.div_ceil(shares as usize).next_multiple_of(align);
            schedule.scratch_units = share + slack(shares, align);
            (schedule.scratch_rounds, schedule.scratch_from) = (self.scratch_rounds(scratch), from);
        }
        schedule
    }

    /// Where in a chunk the part starts that its scratch holds, as a bound of a [`Span`].
    pub fn scratch_from(&self) -> u32 {
        self.scratch.map_or(0, |scratch| scratch.from)
    }

    fn lag(&self) -> usize {
        if self.pipelined { self.hops as usize } else { 0 }
    }

    fn scratch_rounds(&self, scratch: Scratch) -> usize {
        scratch.rounds.map_or(self.lag() + 1, |rounds| rounds as usize)
    }

    /// In units, given the bytes that one takes as an element and as a partial result.
    #[inline(always)]
    pub(crate) fn widest_chunk(&self, [element, partial]: [usize; 2], align: usize) -> usize {
        let Limits { message_bytes, network_partial_bytes, round_bytes, scratch_bytes, .. } =
            self.limits;
        let whole = |units: usize| units & !(align - 1);
        let of_shares = |bytes: usize, unit: usize, shares: u32| {
            let share = whole(bytes >> unit.trailing_zeros()).saturating_sub(slack(shares, align));
            share * shares as usize
        };
        let widest = if self.widens { partial } else { element };
        let mut chunk = match self.maps_partials {
            true => of_shares(message_bytes, widest, self.shares),
            false => of_shares(message_bytes, element, self.shares).min(of_shares(
                network_partial_bytes,
                widest,
                self.shares,
            )),
        };
        chunk = chunk.min((round_bytes >> widest.trailing_zeros()) / self.volume as usize);
        if let Some(scratch) = self.scratch {
            let bytes = scratch_bytes / self.scratch_rounds(scratch);
            chunk = chunk.min(of_shares(bytes, widest, scratch.shares));
        }
        whole(chunk).max(align)
    }
}

impl Schedule {
    /// How many times an executor goes through the plan's steps.
    #[inline]
    pub fn iterations(&self) -> usize {
        self.rounds + self.lag
    }

    /// The round that `step` works on in `iteration`, or `None` if it sits that one out.
    #[inline]
    pub fn round_of(&self, step: &Step, iteration: usize) -> Option<usize> {
        let lag = if self.lag == 0 { 0 } else { step.stage as usize };
        iteration.checked_sub(lag).filter(|&round| round < self.rounds)
    }

    /// The units that `span` covers in `round`.
    #[inline]
    pub fn extent(&self, span: Span, round: usize) -> Extent {
        let base = round * self.chunk;
        let chunk = self.chunk.min(self.count - base);
        // Cutting a short chunk as it is would leave its last share longer than a full chunk's.
        let rounded = (chunk + self.align - 1) & !(self.align - 1);
        let cut = |bound: u32| match bound {
            Span::ONE => chunk,
            _ => {
                (rounded as u64 * u64::from(bound) / u64::from(Span::ONE)) as usize
                    & !(self.align - 1)
            }
        };
        let (from, to) = (cut(span.from), cut(span.to));
        let slot = if round < self.scratch_rounds { round } else { round % self.scratch_rounds };
        let within =
            if self.scratch_from == 0 { from } else { from.wrapping_sub(cut(self.scratch_from)) };
        let scratch_start = (slot * self.scratch_units).wrapping_add(within);
        Extent { start: base + from, len: to - from, scratch_start }
    }

    /// Bytes in a unit of this form.
    #[inline]
    pub fn bytes_of(&self, form: Form) -> usize {
        match form {
            Form::Input => self.unit_bytes,
            Form::Partial => self.partial_bytes,
        }
    }

    /// Where `extent` starts in the input or output, in bytes, for this block of it.
    #[inline]
    pub fn offset(&self, block: u32, extent: Extent) -> usize {
        // A step of an uneven call counts from an address that may have wrapped.
        let start = (block as usize).wrapping_mul(self.count).wrapping_add(extent.start);
        start.wrapping_mul(self.unit_bytes)
    }

    /// The scratch needed if the plan has any.
    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        self.rounds.min(self.scratch_rounds) * self.scratch_units * self.partial_bytes
    }
}
