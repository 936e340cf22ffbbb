//! Making communicators: joining, splitting, shrinking and growing.
//!
//! Each starts at once in the background, and its handle is written before anyone waits. That one
//! path serves blocking and non-blocking communicators, groups, and abort from another thread.

use std::{
    ffi::c_int,
    ptr::{self, NonNull},
    sync::atomic::{AtomicPtr, Ordering},
};

use allfold::{
    Builder, UniqueId,
    raw::{self, Pending},
};

use crate::{
    Result,
    abi::*,
    argument::{invalid, list, natural, present, store},
    config::Config,
    group, handle,
    member::Member,
    progress::Progress,
};

pub(crate) unsafe fn unique_id(id: *mut ncclUniqueId) -> Result {
    present("id", id)?;
    let internal = UniqueId::new()?.to_bytes();
    // SAFETY: the caller's contract.
    unsafe { store("id", id, ncclUniqueId { internal }) }
}

pub(crate) unsafe fn join(
    comm: *mut ncclComm_t,
    size: c_int,
    id: ncclUniqueId,
    rank: c_int,
) -> Result<Progress> {
    // SAFETY: the caller's contract.
    unsafe { join_with_config(comm, size, id, rank, ptr::null()) }
}

pub(crate) unsafe fn join_with_config(
    comm: *mut ncclComm_t,
    size: c_int,
    id: ncclUniqueId,
    rank: c_int,
    config: *const ncclConfig_t,
) -> Result<Progress> {
    // SAFETY: the caller's contract, and one id is there.
    unsafe { join_with_ids(comm, size, rank, 1, &id, config) }
}

pub(crate) unsafe fn join_with_ids(
    comm: *mut ncclComm_t,
    size: c_int,
    rank: c_int,
    id_count: c_int,
    ids: *const ncclUniqueId,
    config: *const ncclConfig_t,
) -> Result<Progress> {
    // SAFETY: the caller's contract.
    let (place, ids, config) = unsafe {
        (Place::cleared("comm", comm)?, list("ids", ids, id_count)?, Config::read(config)?)
    };
    let (size, rank) = (natural("the number of ranks", size)?, natural("rank", rank)?);
    let id = ids.first().ok_or_else(|| invalid(format_args!("at least one id is needed")))?;
    let id = UniqueId::from_bytes(&id.internal)?;
    let config = config.unwrap_or_default();

    let pending = Pending::join(&config.builder()?.current_gpu(), &id, rank, size)?;
    launch(Member::joining(pending, config, false), None, &place)
}

pub(crate) unsafe fn all(comms: *mut ncclComm_t, size: c_int, devices: *const c_int) -> Result {
    let comms = present("comms", comms)?;
    let count = natural("the number of ranks", size)?;

    let builder = Config::default().builder()?;
    let communicators = if !devices.is_null() {
        // SAFETY: the caller's contract.
        let devices = unsafe { list("devices", devices, size)? }.iter();
        builder
            .local_gpus(&devices.map(|&d| natural("a device", d)).collect::<Result<Vec<_>>>()?)?
    } else if allfold::system::survey()?.gpus.is_empty() {
        builder.local(count)?
    } else {
        builder.local_gpus(&Vec::from_iter(0..count))?
    };
    for (rank, communicator) in communicators.into_iter().enumerate() {
        let (comm, _) = handle::create(Member::joined(communicator, Config::default()))?;
        // SAFETY: the caller has room for `size` handles.
        unsafe { comms.add(rank).write(comm) };
    }
    Ok(())
}

pub(crate) unsafe fn split(
    comm: ncclComm_t,
    color: c_int,
    key: c_int,
    child: *mut ncclComm_t,
    config: *const ncclConfig_t,
) -> Result<Progress> {
    let parent = handle::find(comm)?;
    // SAFETY: the caller's contract.
    let (place, config) = unsafe { (Place::cleared("child", child)?, Config::read(config)?) };
    // As in NCCL, any other negative number is a colour like the rest.
    let colour = (color != NCCL_SPLIT_NOCOLOR).then_some(color as u32);
    let (config, builder) = inherit(&parent, config)?;
    let pending = Pending::split(parent.communicator()?, colour, key, Some(&builder))?;
    let member = Member::joining(pending, config, colour.is_none());
    launch(member, Some(&parent), &place)
}

pub(crate) unsafe fn shrink(
    comm: ncclComm_t,
    excluded: *const c_int,
    excluded_count: c_int,
    child: *mut ncclComm_t,
    config: *const ncclConfig_t,
    flags: c_int,
) -> Result<Progress> {
    let parent = handle::find(comm)?;
    // SAFETY: the caller's contract.
    let (place, excluded, config) = unsafe {
        let excluded = list("the excluded ranks", excluded, excluded_count)?;
        (Place::cleared("child", child)?, excluded, Config::read(config)?)
    };
    let excluded = excluded.iter().map(|&rank| natural("an excluded rank", rank));
    let excluded = excluded.collect::<Result<Vec<_>>>()?;
    if flags != NCCL_SHRINK_DEFAULT && flags != NCCL_SHRINK_ABORT {
        return Err(invalid(format_args!("flags is {flags}, not one of the NCCL_SHRINK_ values")));
    }

    let (config, builder) = inherit(&parent, config)?;
    let pending = Pending::shrink(parent.communicator()?, &excluded, Some(&builder))?;
    if flags == NCCL_SHRINK_ABORT {
        parent.abandon()?;
    }
    launch(Member::joining(pending, config, false), Some(&parent), &place)
}

pub(crate) unsafe fn grow_id(comm: ncclComm_t, id: *mut ncclUniqueId) -> Result {
    let member = handle::find(comm)?;
    present("id", id)?;
    let internal = member.communicator()?.grow_id()?.to_bytes();
    // SAFETY: the caller's contract.
    unsafe { store("id", id, ncclUniqueId { internal }) }
}

pub(crate) unsafe fn grow(
    comm: ncclComm_t,
    size: c_int,
    id: *const ncclUniqueId,
    rank: c_int,
    child: *mut ncclComm_t,
    config: *const ncclConfig_t,
) -> Result<Progress> {
    if comm.is_null() {
        // SAFETY: the caller's contract.
        return unsafe { join_with_ids(child, size, rank, 1, id, config) };
    }
    let parent = handle::find(comm)?;
    // SAFETY: the caller's contract.
    let (place, id, config) =
        unsafe { (Place::cleared("child", child)?, id.as_ref(), Config::read(config)?) };
    if rank != -1 {
        return Err(invalid(format_args!(
            "rank is {rank}, but a rank of the parent keeps its own, and gives -1"
        )));
    }
    let id = id.map(|id| UniqueId::from_bytes(&id.internal)).transpose()?;
    let (size, (config, builder)) =
        (natural("the number of ranks", size)?, inherit(&parent, config)?);
    let pending = Pending::grow(parent.communicator()?, size, id.as_ref(), Some(&builder))?;
    launch(Member::joining(pending, config, false), Some(&parent), &place)
}

pub(crate) unsafe fn recover(
    comm: ncclComm_t,
    survivors: *mut ncclComm_t,
    gone: *mut c_int,
    count: *mut c_int,
) -> Result {
    let parent = handle::find(comm)?;
    // SAFETY: the caller's contract.
    let place = unsafe { Place::cleared("survivors", survivors)? };
    if group::is_open() {
        return Err(allfold::Error::InvalidUsage("recovery cannot be part of a group".into()));
    }

    let (config, builder) = inherit(&parent, None)?;
    parent.abandon()?;
    let (communicator, ranks) =
        raw::recover(parent.communicator()?, Some(&builder), &mut || false)?;
    place.set(handle::create(Member::joined(communicator, config))?.0);
    let ranks: Vec<_> = ranks.into_iter().map(|rank| rank as c_int).collect();
    // SAFETY: the caller's contract.
    unsafe {
        NonNull::new(gone).inspect(|gone| gone.as_ptr().copy_from(ranks.as_ptr(), ranks.len()));
        NonNull::new(count).inspect(|count| count.write(ranks.len() as c_int));
    }
    Ok(())
}

pub(crate) fn overrule_quorum(comm: ncclComm_t) -> Result {
    handle::find(comm)?.communicator().map(allfold::Communicator::overrule_quorum)
}

/// A child's configuration, and the choices in which it departs from its parent's.
fn inherit(parent: &Member, config: Option<Config>) -> Result<(Config, Builder)> {
    let builder = config.clone().unwrap_or_default().builder()?;
    Ok((config.unwrap_or_else(|| parent.config.clone()), builder))
}

/// Gives a joining member its handle, then waits for it unless a group or the caller will.
fn launch(member: Member, parent: Option<&Member>, place: &Place) -> Result<Progress> {
    let blocking = parent.unwrap_or(&member).config.blocking;
    let (comm, member) = handle::create(member)?;
    if !member.unnamed {
        place.set(comm);
    }
    if let (false, Some(parent)) = (blocking, parent) {
        parent.adopt(handle::unpack(comm));
    }
    if group::is_open() {
        group::add_joiner(member, blocking)?;
        return Ok(Progress::Done);
    }
    if !blocking {
        return Ok(Progress::Underway);
    }
    let outcome = member.wait().map(|_| Progress::Done);
    if outcome.is_err() || member.unnamed {
        member.retire();
        place.set(ptr::null_mut());
    }
    outcome
}

/// Where the caller wants a new handle.
struct Place(NonNull<ncclComm_t>);

impl Place {
    /// # Safety
    /// `place` is NULL, or writable for as long as the result lives.
    unsafe fn cleared(name: &str, place: *mut ncclComm_t) -> Result<Self> {
        let place = Self(present(name, place)?);
        place.set(ptr::null_mut());
        Ok(place)
    }

    fn set(&self, comm: ncclComm_t) {
        // SAFETY: writable, by `cleared`. Atomic, as another thread may be watching for the handle.
        let place = unsafe { AtomicPtr::from_ptr(self.0.as_ptr()) };
        place.store(comm, Ordering::Release);
    }
}
