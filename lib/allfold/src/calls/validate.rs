//! The checks that every call passes before it touches memory or takes a number.

use std::{collections::HashMap, mem, sync::Arc};

use allfold_plan::{Call, Kind, Scalar};

use crate::{Communicator, Error, Result, backend::Memory, ranks::check_rank};

/// Refuses a call that is made in a forked child or while suspended, or that has a root or peer out of range, a size
/// of 2^48 bytes or more, an operator that its type lacks, a null buffer, or buffers that overlap
/// other than in place.
///
/// In place, the shorter buffer is this rank's block of the longer one.
#[inline(always)]
pub fn validate(communicator: &Communicator, call: &Call) -> Result<()> {
    let state = &*communicator.state;
    state.check_usable()?;
    if call.kind.has_root() || call.kind.is_point_to_point() {
        check_rank(call.kind, call.rank as usize, state.size() as usize)?;
    }
    check_buffers(call, state.rank(), state.size()).map_err(|flaw| flaw.describe(call))
}

/// No other rank can take up a send to oneself, so it would wait for ever without its receive.
pub(super) fn check_sends_to_self(calls: &[(&Communicator, Call, Memory)]) -> Result<()> {
    let to_self = |kind| {
        let own =
            calls.iter().filter(move |it| it.1.kind == kind && it.1.rank == it.0.state.rank());
        own.map(|(on, call, memory)| {
            ((Arc::as_ptr(&on.state), mem::discriminant(memory)), call.block_bytes())
        })
    };
    // They pair off in the group's own order, unless it mixes communicators or kinds of memory.
    if to_self(Kind::Send).eq(to_self(Kind::Receive)) {
        return Ok(());
    }
    let mut lengths = HashMap::<_, [Vec<usize>; 2]>::new();
    for (side, kind) in [Kind::Send, Kind::Receive].into_iter().enumerate() {
        to_self(kind).for_each(|(key, bytes)| lengths.entry(key).or_default()[side].push(bytes));
    }
    let Some([sent, received]) = lengths.values().find(|[sent, received]| sent != received) else {
        return Ok(());
    };
    let index = sent.iter().zip(received).take_while(|(sent, received)| sent == received).count();
    let [sent, received] = [sent, received]
        .map(|it| it.get(index).map_or("is missing".into(), |bytes| format!("has {bytes} bytes")));
    Err(Error::InvalidUsage(format!(
        "a rank's send to itself needs its receive in the same group, but send {index} {sent} and \
         receive {index} {received}"
    )))
}

#[derive(Clone, Copy)]
enum Flaw {
    TooLong,
    Counted,
    Operator,
    Null(&'static str),
    Wraps,
    Overlap,
}

#[inline(always)]
fn check_buffers(call: &Call, rank: u32, size: u32) -> Result<(), Flaw> {
    // Every rank gives the same verdict on a size, whichever of them is the root.
    let (read, written) = call.kind.blocks(true, size);
    let most = u128::from(read.max(written).max(1)) * call.data_type.size() as u128;
    if call.count as u128 * most >= u128::from(Call::BYTE_LIMIT) {
        return Err(Flaw::TooLong);
    }
    if call.kind == Kind::Barrier && call.count != 0 {
        return Err(Flaw::Counted);
    }
    if call.kind.reduces() && !call.operator.applies_to(call.data_type) {
        return Err(Flaw::Operator);
    }
    let (read, written) = call.buffer_bytes(rank, size);
    let (input, output) = (call.input.addr(), call.output.addr());
    if read != 0 && input == 0 {
        return Err(Flaw::Null("input"));
    }
    if written != 0 && output == 0 {
        return Err(Flaw::Null("output"));
    }
    if call.is_premultiplied() && call.scalar == Scalar::At(0) {
        return Err(Flaw::Null("scalar's address"));
    }
    let ends = input.checked_add(read).zip(output.checked_add(written));
    let (input_end, output_end) = ends.ok_or(Flaw::Wraps)?;
    let apart = read == 0 || written == 0 || input_end <= output || output_end <= input;
    let own = |blocks: usize| blocks + rank as usize * call.block_bytes();
    let in_place = || match call.kind {
        Kind::AllGather | Kind::Gather => input == own(output),
        Kind::ReduceScatter | Kind::Scatter => output == own(input),
        _ => input == output,
    };
    if apart || in_place() { Ok(()) } else { Err(Flaw::Overlap) }
}

impl Flaw {
    #[cold]
    fn describe(self, call: &Call) -> Error {
        let Call { kind, count, data_type, input, output, .. } = *call;
        let reason = match self {
            Self::TooLong => "a buffer must be shorter than 2^48 bytes".into(),
            Self::Counted => "a barrier's count is 0".into(),
            Self::Operator => {
                let names: Vec<_> = data_type.operators().iter().map(|it| it.to_string()).collect();
                let (given, names) = (call.operator, names.join(", "));
                format!("the operator \"{given}\" is not among those of {data_type}: {names}")
            }
            Self::Null(what) => format!("the {what} is null"),
            Self::Wraps => "a buffer runs past the end of the address space".into(),
            Self::Overlap => {
                let rule = match kind {
                    Kind::AllGather | Kind::Gather => {
                        "the input is this rank's block of the output"
                    }
                    Kind::ReduceScatter | Kind::Scatter => {
                        "the output is this rank's block of the input"
                    }
                    _ => "they are the same",
                };
                format!("input {input:p} and output {output:p} overlap; in place, {rule}")
            }
        };
        Error::InvalidArgument(format!("{kind} of {count} {data_type}: {reason}"))
    }
}
