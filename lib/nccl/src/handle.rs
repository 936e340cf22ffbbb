//! `ncclComm_t` values: a tag and a ticket of the process's one table, packed as a pointer.
//!
//! The tag makes the value no valid address, so nothing that a program points at can be taken for
//! a communicator. The low bits are clear for clients that keep flags there.

use std::ptr;

use allfold::Error;

use crate::{
    Result,
    abi::ncclComm_t,
    argument::invalid,
    member::{CAPACITY, MEMBERS, Member},
    table::{GENERATION_BITS, Pinned, Ticket},
};

const INDEX_SHIFT: u32 = 4;
const GENERATION_SHIFT: u32 = INDEX_SHIFT + CAPACITY.ilog2();
const TAG: usize = 0x0af0 << (GENERATION_SHIFT + GENERATION_BITS);

/// A member that stays alive while this does, whoever aborts it meanwhile.
pub(crate) type Held = Pinned<'static, Member>;

pub(crate) fn create(member: Member) -> Result<(ncclComm_t, Held)> {
    let (ticket, held) = MEMBERS.insert(member).ok_or_else(|| {
        Error::InvalidUsage(format!("this process has {CAPACITY} communicators: destroy some"))
    })?;
    Ok((ptr::without_provenance_mut(pack(ticket)), held))
}

/// The member behind a live handle of this process.
#[inline(always)]
pub(crate) fn find(comm: ncclComm_t) -> Result<Held> {
    find_unless_inherited(comm)?.ok_or_else(|| {
        Error::InvalidUsage(
            "this communicator belongs to the process that this one was forked from: make a new one"
                .into(),
        )
    })
}

/// As [`find`], with `None` for a handle that came through `fork`. Such a member is never touched
/// or dropped, since its threads and the locks that they held stayed with the parent.
#[inline(always)]
pub(crate) fn find_unless_inherited(comm: ncclComm_t) -> Result<Option<Held>> {
    let ticket = unpack(comm);
    if pack(ticket) != comm.addr() {
        return Err(match comm.is_null() {
            true => invalid(format_args!("the communicator is NULL")),
            false => invalid(format_args!("{comm:p} is not a communicator that allfold made")),
        });
    }
    let held = MEMBERS.pin(ticket).ok_or_else(|| {
        invalid(format_args!("communicator {comm:p} has been destroyed or aborted"))
    })?;
    Ok(held.process.is_current().then_some(held))
}

#[inline]
pub(crate) fn unpack(comm: ncclComm_t) -> Ticket {
    Ticket {
        index: (comm.addr() >> INDEX_SHIFT) % CAPACITY,
        generation: (comm.addr() >> GENERATION_SHIFT) as u64 % (1 << GENERATION_BITS),
    }
}

#[inline]
fn pack(ticket: Ticket) -> usize {
    TAG | (ticket.generation as usize) << GENERATION_SHIFT | ticket.index << INDEX_SHIFT
}
