//! Each thread's open group: calls wait here for the outermost `ncclGroupEnd`.
//!
//! The lists keep their room from one group to the next, so a steady program allocates nothing.

use std::{
    cell::{Cell, RefCell},
    mem::offset_of,
    ptr, thread,
    time::Duration,
};

use allfold::{
    Communicator, Error,
    raw::{self, Call, Memory, OneSidedCall, Stream, UnevenCall},
};

use crate::{
    Result,
    abi::ncclSimInfo_t,
    handle::Held,
    member::GROUP_IS_JOINING,
    placement::{self, Placement},
    progress::Progress,
    versioned::Versioned,
};

/// The most calls that the lists keep room for, so that one huge group holds no memory.
const ROOM: usize = 4096;

/// Something that every rank does together, and that waits for the others.
type Meeting = Box<dyn Fn(&Communicator) -> Result + Send + Sync>;

#[derive(Default)]
struct Group {
    /// The references last as long as `members`, which is cleared after them.
    calls: Vec<(&'static Communicator, Call, Memory)>,
    /// What its host calls must wait for.
    streams: Vec<(&'static Communicator, Stream)>,
    members: Vec<Held>,
    /// What its uneven calls point to.
    lists: Vec<UnevenCall>,
    one_sided: Vec<(Held, OneSidedCall, Memory)>,
    meetings: Vec<(Held, Meeting)>,
    /// Members that this group makes, and whether its end waits for them.
    joiners: Vec<(Held, bool)>,
    /// The first error of a call in the group.
    error: Option<Error>,
}

thread_local! {
    /// Apart from the rest, so that a call outside any group reads one plain word.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static GROUP: RefCell<Group> = RefCell::default();
}

#[inline]
pub(crate) fn is_open() -> bool {
    DEPTH.get() > 0
}

pub(crate) fn start() -> Result {
    if DEPTH.replace(DEPTH.get() + 1) == 0 {
        placement::forget_allocations();
    }
    Ok(())
}

/// Queues a call. Its arguments are checked now, where the caller can tell which call was wrong.
///
/// # Safety
/// The call's buffers and stream are valid until the group has run.
#[inline(always)]
pub(crate) unsafe fn add_call(member: Held, call: Call, placement: Placement) -> Result {
    let communicator = member.communicator()?;
    raw::validate(communicator, &call)?;
    // SAFETY: the communicator lives in the member's box, which stays pinned beside this reference.
    let communicator = unsafe { &*ptr::from_ref(communicator) };
    with_group(|group| {
        group.members.push(member);
        group.calls.push((communicator, call, placement.memory));
        if let Some(stream) = placement.after {
            group.streams.push((communicator, stream));
        }
        Ok(())
    })
}

/// Runs a one-sided call, or queues it if a group is open.
///
/// # Safety
/// As for [`add_call`].
pub(crate) unsafe fn one_sided(member: Held, call: OneSidedCall, memory: Memory) -> Result {
    if !is_open() {
        // SAFETY: the caller's promise.
        return unsafe { raw::run_one_sided(member.communicator()?, &call, memory, &mut || false) };
    }
    raw::validate_one_sided(member.communicator()?, &call, memory)?;
    with_group(|group| {
        group.one_sided.push((member, call, memory));
        Ok(())
    })
}

/// Holds a meeting, or queues it if a group is open, since this thread may have other ranks of it.
pub(crate) fn meet(
    member: Held,
    meeting: impl Fn(&Communicator) -> Result + Send + Sync + 'static,
) -> Result {
    let communicator = member.communicator()?;
    if !is_open() {
        return meeting(communicator);
    }
    with_group(|group| {
        group.meetings.push((member, Box::new(meeting)));
        Ok(())
    })
}

/// Keeps the lists of a call that has been queued, if a group is open, until that group ends.
pub(crate) fn keep(call: UnevenCall) -> Result {
    if !is_open() {
        return Ok(());
    }
    with_group(|group| {
        group.lists.push(call);
        Ok(())
    })
}

pub(crate) fn add_joiner(member: Held, blocking: bool) -> Result {
    with_group(|group| {
        group.joiners.push((member, blocking));
        GROUP_IS_JOINING.set(true);
        Ok(())
    })
}

/// Makes the open group, if there is one, end in `error` without running: the rest of its calls
/// would wait for the one that was refused.
pub(crate) fn spoil(error: &Error) {
    if is_open() {
        let _ = with_group(|group| {
            group.error.get_or_insert_with(|| error.clone());
            Ok(())
        });
    }
}

pub(crate) fn end() -> Result<Progress> {
    let depth = DEPTH.get().checked_sub(1).ok_or_else(|| {
        Error::InvalidUsage("this thread has no open group: ncclGroupStart comes first".into())
    })?;
    DEPTH.set(depth);
    if depth > 0 {
        return Ok(Progress::Done);
    }
    GROUP_IS_JOINING.set(false);
    // A thread whose storage has gone can have queued nothing. Exit handlers end such groups.
    GROUP.try_with(|group| Ending(&mut group.borrow_mut()).run()).unwrap_or(Ok(Progress::Done))
}

/// Ends the group without running its calls, and gives the microseconds that they should take.
pub(crate) unsafe fn simulate_end(info: *mut ncclSimInfo_t) -> Result<Progress> {
    let estimate = match DEPTH.get() {
        1 => with_group(|group| {
            group.one_sided.clear();
            // SAFETY: the group keeps the lists of its calls.
            let time = unsafe { raw::estimate(&std::mem::take(&mut group.calls)) };
            time.map(|time| time.as_secs_f32() * 1e6)
        }),
        // An inner group's calls are left to the outermost.
        _ => Ok(-1.0),
    };
    let progress = end()?;
    // SAFETY: the caller's contract.
    unsafe {
        Versioned::new("info", info)?.set(offset_of!(ncclSimInfo_t, estimatedTime), estimate?)
    };
    Ok(progress)
}

#[inline(always)]
fn with_group<T>(action: impl FnOnce(&mut Group) -> Result<T>) -> Result<T> {
    GROUP.try_with(|group| action(&mut group.borrow_mut())).unwrap_or_else(|_| {
        Err(Error::InvalidUsage("a thread that is exiting cannot queue calls in a group".into()))
    })
}

/// Holds each communicator's meetings in order, on a thread of its own.
fn hold(meetings: &[(Held, Meeting)]) -> Result {
    let mut all = meetings
        .iter()
        .map(|(member, it)| Ok((member.communicator()?, it)))
        .collect::<Result<Vec<_>>>()?;
    all.sort_by_key(|it| ptr::from_ref(it.0));
    thread::scope(|scope| {
        let threads = all.chunk_by(|a, b| ptr::eq(a.0, b.0)).map(|own| {
            let started = thread::Builder::new()
                .spawn_scoped(scope, || own.iter().try_for_each(|(on, meeting)| meeting(on)));
            // The others would wait for this rank.
            started
                .inspect_err(|_| own[0].0.abort())
                .map_err(|error| Error::System(format!("cannot start a thread: {error}")))
        });
        let outcome = |thread: Result<thread::ScopedJoinHandle<_>>| {
            thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.collect::<Vec<_>>().into_iter().try_for_each(outcome)
    })
}

/// Leaves the group empty however it ends, a panic included.
struct Ending<'a>(&'a mut Group);

impl Ending<'_> {
    fn run(self) -> Result<Progress> {
        let outcome = self.0.error.take().map_or_else(|| self.await_joiners(), Err);
        if outcome.is_err() {
            // They keep their handles, with the error, for the caller to destroy.
            for (member, _) in &self.0.joiners {
                member.cancel();
            }
        } else {
            // SAFETY: those who queued the calls vouched for the buffers and streams.
            unsafe { self.run_calls() }?;
        }
        outcome
    }

    /// Puts come first and waits last, so that no wait holds up what it waits for.
    unsafe fn run_calls(&self) -> Result {
        let Group { calls, streams, one_sided, meetings, .. } = &*self.0;
        let run_one_sided = |waits: bool| {
            let mut due =
                one_sided.iter().filter(|it| matches!(it.1, OneSidedCall::Wait(_)) == waits);
            // SAFETY: the caller's promise.
            due.try_for_each(|(member, call, memory)| unsafe {
                raw::run_one_sided(member.communicator()?, call, *memory, &mut || false)
            })
        };
        if !meetings.is_empty() {
            hold(meetings)?;
        }
        run_one_sided(false)?;
        if !calls.is_empty() {
            // SAFETY: the caller's promise, and `add_call` has validated each call.
            unsafe {
                streams.iter().try_for_each(|&(on, stream)| raw::wait_for_stream(on, stream))?;
                raw::run_valid_group(calls)?;
            }
        }
        run_one_sided(true)
    }

    /// Watches them all at once, since one that has failed may be what the others wait for.
    fn await_joiners(&self) -> Result<Progress> {
        loop {
            let (mut waiting, mut progress) = (false, Progress::Done);
            for (member, blocking) in &self.0.joiners {
                if !blocking {
                    progress = Progress::Underway;
                } else if member.poll()? == Progress::Underway {
                    waiting = true;
                }
            }
            if !waiting {
                return Ok(progress);
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.calls.clear();
        self.0.streams.clear();
        self.0.members.clear();
        self.0.lists = Vec::new();
        self.0.one_sided = Vec::new();
        self.0.meetings = Vec::new();
        self.0.calls.shrink_to(ROOM);
        self.0.streams.shrink_to(ROOM);
        self.0.members.shrink_to(ROOM);
        for (member, blocking) in self.0.joiners.drain(..) {
            if blocking && member.unnamed {
                member.retire();
            }
        }
    }
}
