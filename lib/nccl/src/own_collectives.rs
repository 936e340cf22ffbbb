//! The collectives that `allfold.h` adds to NCCL's: scans, uneven forms, and reductions of any type
//! with any operator.
#![allow(clippy::too_many_arguments)]

use std::{
    ffi::{c_int, c_void},
    ptr, slice,
};

use allfold::{
    Counts, DataType,
    raw::{Call, Kind, Operator, Scalar, Stream, UnevenCall},
};

use crate::{
    Result,
    abi::*,
    argument::{data_type_among, list, natural},
    collective::dispatch,
    group, handle,
    member::Member,
    placement::Placement,
};

/// The element type, the operator and the root. A call without the last two passes 0.
type Codes = (allfoldDataType_t, allfoldRedOp_t, c_int);

/// One buffer of an uneven call.
enum Side {
    Whole(usize),
    /// Counts and displacements, for each rank.
    Cut(*const usize, *const usize),
}

use Side::{Cut, Whole};

/// Defines functions that take the C arguments on the left, then a communicator and a stream.
macro_rules! calls {
    ($($name:ident($($argument:ident: $type:ty),*) = $submit:ident($($meaning:expr),*);)*) => {$(
        pub(crate) unsafe fn $name(
            $($argument: $type,)*
            comm: ncclComm_t,
            stream: cudaStream_t,
        ) -> Result {
            // SAFETY: the caller's contract.
            unsafe { $submit($($meaning,)* comm, Stream(stream.cast())) }
        }
    )*};
}

type Input = *const c_void;
type Output = *mut c_void;
type Sizes = *const usize;
type Type = allfoldDataType_t;
type Op = allfoldRedOp_t;

calls! {
    all_reduce(input: Input, output: Output, count: usize, element: Type, op: Op)
        = even(Kind::AllReduce, input, output, count, (element, op, 0));
    reduce(input: Input, output: Output, count: usize, element: Type, op: Op, root: c_int)
        = even(Kind::Reduce, input, output, count, (element, op, root));
    reduce_scatter(input: Input, output: Output, count: usize, element: Type, op: Op)
        = even(Kind::ReduceScatter, input, output, count, (element, op, 0));
    scan(input: Input, output: Output, count: usize, element: Type, op: Op)
        = even(Kind::Scan, input, output, count, (element, op, 0));
    exclusive_scan(input: Input, output: Output, count: usize, element: Type, op: Op)
        = even(Kind::ExclusiveScan, input, output, count, (element, op, 0));

    all_gather_v(input: Input, count: usize, output: Output, counts: Sizes, at: Sizes, element: Type)
        = uneven(Kind::UnevenAllGather, input, output, [Whole(count), Cut(counts, at)], (element, 0, 0));
    reduce_scatter_v(input: Input, counts: Sizes, at: Sizes, output: Output, count: usize, element: Type, op: Op)
        = uneven(Kind::UnevenReduceScatter, input, output, [Cut(counts, at), Whole(count)], (element, op, 0));
    all_to_all_v(input: Input, sent: Sizes, from: Sizes, output: Output, received: Sizes, to: Sizes, element: Type)
        = uneven(Kind::UnevenAllToAll, input, output, [Cut(sent, from), Cut(received, to)], (element, 0, 0));
    gather_v(input: Input, count: usize, output: Output, counts: Sizes, at: Sizes, element: Type, root: c_int)
        = uneven(Kind::UnevenGather, input, output, [Whole(count), Cut(counts, at)], (element, 0, root));
    scatter_v(input: Input, counts: Sizes, at: Sizes, output: Output, count: usize, element: Type, root: c_int)
        = uneven(Kind::UnevenScatter, input, output, [Cut(counts, at), Whole(count)], (element, 0, root));
}

unsafe fn even(
    kind: Kind,
    input: Input,
    output: Output,
    count: usize,
    codes: Codes,
    comm: ncclComm_t,
    stream: Stream,
) -> Result {
    let member = handle::find(comm)?;
    let call = Call { count, ..describe(&member, kind, input, output, codes)? };
    // SAFETY: the caller's contract.
    unsafe {
        let placement = Placement::of(member.communicator()?, &call, stream, group::is_open())?;
        dispatch(member, call, placement)
    }
}

unsafe fn uneven(
    kind: Kind,
    input: Input,
    output: Output,
    sides: [Side; 2],
    codes: Codes,
    comm: ncclComm_t,
    stream: Stream,
) -> Result {
    let member = handle::find(comm)?;
    let (communicator, call) =
        (member.communicator()?, describe(&member, kind, input, output, codes)?);
    let has_lists = !kind.has_root() || call.rank as usize == communicator.rank();
    let ranks = communicator.size() as c_int;
    // SAFETY: the caller's contract, for the lists, the buffers and the stream. The group keeps `uneven`.
    unsafe {
        let [read, written] = sides.each_ref().map(|side| match *side {
            Whole(ref count) => Ok(Counts::new(slice::from_ref(count))),
            Cut(..) if !has_lists => Ok(Counts::default()),
            Cut(counts, at) if at.is_null() => list("counts", counts, ranks).map(Counts::new),
            Cut(counts, at) => Ok(Counts::new(list("counts", counts, ranks)?).at(list(
                "displacements",
                at,
                ranks,
            )?)),
        });
        let uneven = UnevenCall::cut(communicator, &call, [read?, written?], [None; 2])?;
        let placement = Placement::of(communicator, &sample(&uneven), stream, group::is_open())?;
        dispatch(member, uneven.call(), placement)?;
        group::keep(uneven)
    }
}

/// An even call that is in the same memory: on a block of each buffer. Other ranks may have data where
/// this one has none, and then its pointers still say which memory they all use.
fn sample(uneven: &UnevenCall) -> Call {
    let lists = uneven.lists();
    let mut blocks = lists.map(|list| list.iter().find(|block| block.count > 0));
    if blocks == [None; 2] {
        blocks = lists.map(<[_]>::first);
    }
    let [input, output] = blocks.map(|block| block.map_or(ptr::null_mut(), |it| it.start));
    let (call, count) = (uneven.call(), usize::from(!input.is_null() || !output.is_null()));
    Call { kind: call.kind.even(), input, output, count, ..call }
}

fn describe(
    member: &Member,
    kind: Kind,
    input: Input,
    output: Output,
    codes: Codes,
) -> Result<Call> {
    let (element, op, root) = codes;
    let data_type = data_type_among(element, DataType::ALL.len() as u32)?;
    let (operator, scalar) = match Operator::from_code(op) {
        Some(Operator::PreMulSum) | None => member.operators.get(op, data_type)?,
        Some(operator) => (operator, Scalar::UNUSED),
    };
    let (input, output, rank) = (input.cast(), output.cast(), natural("root", root)? as u32);
    Ok(Call { kind, input, output, count: 0, data_type, operator, scalar, rank })
}
