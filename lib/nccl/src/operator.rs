//! `ncclRedOp_t` values: the five fixed ones, and pre-multiplied sums made at run time.
//!
//! A call takes a copy of its operator, which may therefore be destroyed while the call is queued.

use std::{
    ffi::{c_int, c_void},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
};

use allfold::{
    DataType,
    raw::{Operator, Scalar},
};

use crate::{
    Result,
    abi::*,
    argument::{self, invalid, present},
    handle,
};

/// The pre-multiplied sums of one communicator.
#[derive(Default)]
pub(crate) struct Operators(Mutex<Vec<(ncclRedOp_t, DataType, Scalar)>>);

impl Operators {
    /// What `op` means in a call on elements of `data_type`.
    #[inline]
    pub(crate) fn get(&self, op: ncclRedOp_t, data_type: DataType) -> Result<(Operator, Scalar)> {
        if op < ncclNumOps {
            return Ok((Operator::ALL[op as usize], Scalar::UNUSED));
        }
        match self.list().iter().find(|(code, ..)| *code == op) {
            Some(&(_, made_for, scalar)) if made_for == data_type => {
                Ok((Operator::PreMulSum, scalar))
            }
            Some((_, made_for, _)) => {
                Err(invalid(format_args!("operator {op} was made for {made_for}, not {data_type}")))
            }
            None => Err(unknown(op)),
        }
    }

    fn list(&self) -> MutexGuard<'_, Vec<(ncclRedOp_t, DataType, Scalar)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[allow(non_upper_case_globals)]
pub(crate) unsafe fn create(
    op: *mut ncclRedOp_t,
    scalar: *const c_void,
    data_type: ncclDataType_t,
    residence: ncclScalarResidence_t,
    comm: ncclComm_t,
) -> Result {
    /// One count for the process, so that a destroyed operator, or another communicator's, is unknown.
    static MADE: AtomicU32 = AtomicU32::new(0);

    let member = handle::find(comm)?;
    let (op, source) = (present("op", op)?, present("scalar", scalar)?);
    let data_type = argument::data_type(data_type)?;
    let scalar = match residence {
        ncclScalarDevice => Scalar::At(source.as_ptr().expose_provenance()),
        ncclScalarHostImmediate => {
            let mut bytes = [0; 8];
            // SAFETY: the caller has one element there, and none is larger than the array.
            unsafe { source.cast::<u8>().as_ptr().copy_to(bytes.as_mut_ptr(), data_type.size()) };
            Scalar::Value(bytes)
        }
        _ => return Err(invalid(format_args!("{} is not a residence", residence as c_int))),
    };
    let code = ncclNumOps + MADE.fetch_add(1, Ordering::Relaxed) % (ncclMaxRedOp - ncclNumOps);
    member.operators.list().push((code, data_type, scalar));
    // SAFETY: the caller's contract.
    unsafe { op.write(code) };
    Ok(())
}

pub(crate) fn destroy(op: ncclRedOp_t, comm: ncclComm_t) -> Result {
    let member = handle::find(comm)?;
    let mut list = member.operators.list();
    list.iter().position(|(code, ..)| *code == op).ok_or_else(|| unknown(op)).map(|index| {
        list.swap_remove(index);
    })
}

fn unknown(op: ncclRedOp_t) -> allfold::Error {
    invalid(format_args!(
        "{} is not a live operator that ncclRedOpCreatePreMulSum made for this communicator",
        op as c_int
    ))
}
