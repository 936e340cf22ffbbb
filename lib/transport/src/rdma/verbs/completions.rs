//! The completion queues of one worker on one device, which its queue pairs share.
//!
//! Whoever polls takes a batch, and files each completion under its queue pair. So finding the
//! peers that have news costs one poll for dozens of them, and a thread that is still setting a
//! connection up may poll beside the worker.

use std::{
    collections::{HashMap, VecDeque},
    ffi::CStr,
    mem::MaybeUninit,
    os::fd::RawFd,
    ptr,
    sync::{Arc, Mutex},
};

use allfold_os::{between_forks, lock};

use super::{Device, Error, Result, created, never_block, queue_pair::provided, status, sys::*};

const BATCH: usize = 16;
/// Each queue is four times as long as the last, up to what every device allows.
const LONGEST_QUEUE: u32 = 32_000;

/// A finished transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Completion {
    /// The other end's device has acknowledged the oldest transfer that was to be reported.
    Sent,
    /// Its bytes are in our memory, and it has used up one receive. This is its immediate value.
    Received(u32),
}

/// A work request's id holds its queue pair's id, and in its last bit whether it is a receive.
pub(super) fn work_id(pair: u32, is_receive: bool) -> u64 {
    u64::from(pair) << 1 | u64::from(is_receive)
}

struct Queue {
    queue: *mut ibv_cq,
    entries: u32,
    unclaimed: u32,
}

struct Filed {
    tag: u32,
    is_listed: bool,
    completions: VecDeque<Result<Completion>>,
}

#[derive(Default)]
struct State {
    queues: Vec<Queue>,
    /// By the queue pair's id, which is never used again.
    filed: HashMap<u32, Filed>,
    next_id: u32,
    /// The queue pairs that have had a completion since `take_tags`.
    listed: Vec<u32>,
}

pub(crate) struct CompletionQueues {
    pub(crate) device: Arc<Device>,
    channel: *mut ibv_comp_channel,
    state: Mutex<State>,
}

// SAFETY: libibverbs' objects may be used from any thread, and the rest is behind the mutex.
unsafe impl Send for CompletionQueues {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueues {}

/// A queue pair's share of one queue.
pub(super) struct Claim {
    pub(super) id: u32,
    pub(super) queue: *mut ibv_cq,
    entries: u32,
}

impl CompletionQueues {
    pub(crate) fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let channel = allfold_os::above_standard_streams(|| unsafe {
            created(
                "ibv_create_comp_channel",
                device.library.ibv_create_comp_channel(device.context),
            )
        })?;
        let queues = Self { device: Arc::clone(device), channel, state: Mutex::default() };
        never_block(queues.descriptor()).map(|()| Arc::new(queues))
    }

    /// Readable once an armed queue has a completion, until the next [`Self::arm`].
    pub(crate) fn descriptor(&self) -> RawFd {
        // SAFETY: the channel lives as long as `self`.
        unsafe { (*self.channel).fd }
    }

    /// Makes the descriptor readable at the next completion. One that is already queued does not
    /// count, so poll after this and before sleeping.
    pub(crate) fn arm(&self) -> Result<()> {
        let (mut queue, mut context, verbs) =
            (ptr::null_mut(), ptr::null_mut(), self.device.library);
        let notify = provided(self.device.operations().req_notify_cq);
        // SAFETY: the channel and its queues live as long as `self`.
        unsafe {
            while verbs.ibv_get_cq_event(self.channel, &mut queue, &mut context) == 0 {
                verbs.ibv_ack_cq_events(queue, 1);
            }
            let queues = &lock(&self.state).queues;
            queues.iter().try_for_each(|it| status("ibv_req_notify_cq", notify(it.queue, 0)))
        }
    }

    /// Polls, and gives `each` the tag of every queue pair that has had a completion since the last
    /// call.
    pub(crate) fn take_tags(&self, mut each: impl FnMut(u32)) -> Result<()> {
        let state = &mut *lock(&self.state);
        (0..state.queues.len()).try_for_each(|it| self.file(state.queues[it].queue, state))?;
        for id in state.listed.drain(..) {
            if let Some(filed) = state.filed.get_mut(&id) {
                filed.is_listed = false;
                each(filed.tag);
            }
        }
        Ok(())
    }

    pub(super) fn claim(&self, entries: u32, tag: u32) -> Result<Claim> {
        let state = &mut *lock(&self.state);
        if state.queues.iter().all(|queue| queue.unclaimed < entries) {
            let longer = state.queues.last().map_or(0, |last| 4 * last.entries);
            let length = longer.min(LONGEST_QUEUE).max(entries);
            // SAFETY: the context and the channel are live.
            let queue = between_forks(|| unsafe {
                let Device { library, context, .. } = &*self.device;
                let queue = library.ibv_create_cq(
                    *context,
                    length as i32,
                    ptr::null_mut(),
                    self.channel,
                    0,
                );
                created("ibv_create_cq", queue)
            })?;
            state.queues.push(Queue { queue, entries: length, unclaimed: length });
        }
        let queue =
            state.queues.iter_mut().find(|it| it.unclaimed >= entries).expect("one has room");
        queue.unclaimed -= entries;
        state.next_id += 1;
        state
            .filed
            .insert(state.next_id, Filed { tag, is_listed: false, completions: VecDeque::new() });
        Ok(Claim { id: state.next_id, queue: queue.queue, entries })
    }

    /// For a queue pair that has been destroyed.
    pub(super) fn release(&self, claim: &Claim) {
        let state = &mut *lock(&self.state);
        // Some devices leave its completions in the queue.
        let _ = self.file(claim.queue, state);
        state.filed.remove(&claim.id);
        let queues = state.queues.iter_mut().filter(|it| it.queue == claim.queue);
        queues.for_each(|queue| queue.unclaimed += claim.entries);
    }

    pub(super) fn next(&self, claim: &Claim) -> Result<Option<Completion>> {
        let state = &mut *lock(&self.state);
        let pop = |state: &mut State| state.filed.get_mut(&claim.id)?.completions.pop_front();
        pop(state)
            .or_else(|| self.file(claim.queue, state).err().map(Err).or_else(|| pop(state)))
            .transpose()
    }

    /// Empties one queue.
    fn file(&self, queue: *mut ibv_cq, state: &mut State) -> Result<()> {
        let poll = provided(self.device.operations().poll_cq);
        loop {
            let mut batch = [const { MaybeUninit::<ibv_wc>::zeroed() }; BATCH];
            // SAFETY: the queue is live, and the call fills in at most the batch.
            let count = unsafe { poll(queue, BATCH as i32, batch.as_mut_ptr().cast()) };
            status("ibv_poll_cq", count.min(0))?;
            for done in &batch[..count as usize] {
                // SAFETY: all zeros is a valid completion too.
                let done = unsafe { done.assume_init_ref() };
                let id = (done.wr_id >> 1) as u32;
                let Some(filed) = state.filed.get_mut(&id) else { continue };
                filed.completions.push_back(self.read(done));
                if !std::mem::replace(&mut filed.is_listed, true) {
                    state.listed.push(id);
                }
            }
            if (count as usize) < BATCH {
                return Ok(());
            }
        }
    }

    fn read(&self, done: &ibv_wc) -> Result<Completion> {
        // SAFETY: either member of the union is a plain integer, and status texts are static.
        unsafe {
            if done.status != IBV_WC_SUCCESS {
                let text = CStr::from_ptr(self.device.library.ibv_wc_status_str(done.status));
                let (text, code) = (text.to_string_lossy(), done.vendor_err);
                let why = format!("{text} (vendor code {code:#x})");
                return Err(Error::Transfer { why, is_receive: done.wr_id & 1 != 0 });
            }
            Ok(match done.wr_id & 1 {
                0 => Completion::Sent,
                _ => Completion::Received(u32::from_be(*done.__bindgen_anon_1.imm_data)),
            })
        }
    }
}

impl Drop for CompletionQueues {
    fn drop(&mut self) {
        // SAFETY: the queue pairs have gone, having held an `Arc` of us.
        self.device.tear_down(|verbs| unsafe {
            lock(&self.state).queues.iter().for_each(|it| _ = verbs.ibv_destroy_cq(it.queue));
            verbs.ibv_destroy_comp_channel(self.channel);
        });
    }
}
