//! `ncclRedOp_t` values: the five fixed ones, and pre-multiplied sums made at run time.
//!
//! A call takes a copy of its operator, which may therefore be destroyed while the call is queued.

use std::{
    ffi::c_int,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
};

use allfold::{
    DataType,
    raw::{Operator, Scalar},
};

use crate::{Result, abi::*, argument::invalid};

/// The codes below this are left to the fixed operators of NCCL and of `allfold.h`.
const FIRST_MADE: ncclRedOp_t = 64;

/// The pre-multiplied sums of one communicator.
#[derive(Default)]
pub(crate) struct Operators(Mutex<Vec<(ncclRedOp_t, DataType, Scalar)>>);

impl Operators {
    /// What `op` means in a call on elements of `data_type`.
    #[inline(always)]
    pub(crate) fn get(&self, op: ncclRedOp_t, data_type: DataType) -> Result<(Operator, Scalar)> {
        if op < ncclNumOps {
            return Ok((Operator::ALL[op as usize], Scalar::UNUSED));
        }
        Ok((Operator::PreMulSum, self.multiplier(op, data_type)?))
    }

    #[inline(never)]
    fn multiplier(&self, op: ncclRedOp_t, data_type: DataType) -> Result<Scalar> {
        match self.list().iter().find(|(code, ..)| *code == op) {
            Some(&(_, made_for, scalar)) if made_for == data_type => Ok(scalar),
            Some((_, made_for, _)) => {
                Err(invalid(format_args!("operator {op} was made for {made_for}, not {data_type}")))
            }
            None => Err(unknown(op)),
        }
    }

    pub(crate) fn add(&self, data_type: DataType, scalar: Scalar) -> ncclRedOp_t {
        /// One count for the process, so that a destroyed operator, or another communicator's, is unknown.
        static MADE: AtomicU32 = AtomicU32::new(0);

        let code = FIRST_MADE + MADE.fetch_add(1, Ordering::Relaxed) % (ncclMaxRedOp - FIRST_MADE);
        self.list().push((code, data_type, scalar));
        code
    }

    pub(crate) fn remove(&self, op: ncclRedOp_t) -> Result {
        let mut list = self.list();
        let index = list.iter().position(|(code, ..)| *code == op).ok_or_else(|| unknown(op))?;
        list.swap_remove(index);
        Ok(())
    }

    fn list(&self) -> MutexGuard<'_, Vec<(ncclRedOp_t, DataType, Scalar)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn unknown(op: ncclRedOp_t) -> allfold::Error {
    invalid(format_args!(
        "{} is not a live operator that ncclRedOpCreatePreMulSum made for this communicator",
        op as c_int
    ))
}
