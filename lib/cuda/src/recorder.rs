//! The host's side of what kernels [record](crate::layout::JournalEntry) of their calls.
//!
//! The journal is read as it fills, without the driver. The totals are in device memory, and are
//! copied only when somebody asks. That copy may be stuck behind a kernel, so nothing waits for it long.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use allfold_os::now;
use allfold_plan::{PeerTally, Record, Tally};
use bytemuck::Pod;

use crate::kernels::Kernels;
use crate::layout::{
    Clock, Context, Endpoint, IS_SEND, JOURNAL_ENTRIES, JournalEntry, State, Timed, Traffic,
};
use crate::mapper::Mapper;
use crate::memory::{Pages, Pinned};
use crate::status::{StatusPage, fingerprint_of};
use crate::stream::OwnStream;
use crate::{Gpu, Result, lock};

const COPY_PATIENCE: Duration = Duration::from_millis(150);
/// In the copy, which starts with the state: a word that is 1 until the copy has ended, and the
/// peers' traffic.
const IS_COPYING: usize = size_of::<State>();
const TRAFFIC: usize = IS_COPYING + 16;

pub(crate) struct Recorder {
    status: Arc<StatusPage>,
    context: Context,
    service: Arc<OwnStream>,
    copy: Pinned,
    /// Held while a copy is queued. False while the device memory is not there.
    may_copy: Mutex<bool>,
    reader: Mutex<Reader>,
}

#[derive(Default)]
struct Reader {
    next: u32,
    read_at: u64,
    /// What turns a time of the GPU's clock into the host's, modulo 2^64.
    offset: u64,
    latest: Tally,
}

fn read<T: Pod>(pages: &Pages, offset: usize) -> T {
    let words: Vec<_> =
        pages.words(offset, size_of::<T>() / 4).iter().map(|it| it.load(Acquire)).collect();
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words))
}

fn is_whole(entry: &JournalEntry) -> bool {
    let words: [u32; 12] = bytemuck::cast(*entry);
    let terms = words[..11].iter().zip((1..).step_by(2));
    terms.fold(1_u32, |sum, (word, odd)| sum.wrapping_add(word.wrapping_mul(odd))) == entry.check
}

impl Recorder {
    pub(crate) fn new(
        gpu: &Gpu,
        kernels: &Kernels,
        service: Arc<OwnStream>,
        status: Arc<StatusPage>,
        context: Context,
    ) -> Result<Self> {
        let copy = Pinned::new(gpu, TRAFFIC + context.ranks as usize * size_of::<Traffic>())?;
        // SAFETY: the address outlives the synchronisation.
        unsafe { kernels.launch(&Clock { time: copy.address }, 1, 1, service.target()?) }?;
        service.synchronize()?;
        let (read_at, theirs) = (now(), copy.long_word(0).swap(0, Acquire));
        let reader = Reader { read_at, offset: read_at.wrapping_sub(theirs), ..Reader::default() };
        Ok(Self { status, context, service, copy, may_copy: true.into(), reader: reader.into() })
    }

    /// Moves the journal's new entries to `records`, and says how many others were lost.
    pub(crate) fn take_records(&self, records: &mut Vec<Record>) -> u64 {
        let (reader, began) = (&mut *lock(&self.reader), now());
        let (mut entries, mut lost) = (Vec::new(), 0);
        while entries.len() < JOURNAL_ENTRIES as usize {
            let entry: JournalEntry =
                read(&self.status.page, self.status.journal_entry(reader.next));
            let ahead = entry.index.wrapping_sub(reader.next) as i32;
            if !is_whole(&entry) || ahead < 0 {
                break;
            }
            // If kernels have come round, the entries behind this one are the oldest that may be left.
            let skipped = (ahead as u32).saturating_sub(JOURNAL_ENTRIES - 1);
            entries.extend((ahead == 0).then_some(entry));
            reader.next = reader.next.wrapping_add(skipped.max(1));
            lost += u64::from(skipped);
        }
        // The clocks drift apart, but the newest entry was written since the last look.
        if let Some(newest) = entries.iter().map(|entry| entry.timed.end).max() {
            let earliest = reader.read_at.saturating_sub(1_000_000);
            reader.offset =
                newest.wrapping_add(reader.offset).clamp(earliest, now()).wrapping_sub(newest);
        }
        reader.read_at = began;
        records.extend(entries.iter().map(|entry| Record {
            call: fingerprint_of(entry.timed.fingerprint),
            time: entry.timed.start.wrapping_add(reader.offset)
                ..entry.timed.end.wrapping_add(reader.offset),
            peer: (entry.peer & !IS_SEND).checked_sub(1),
            sends: entry.peer & IS_SEND != 0,
            waited: 1000 * u64::from(entry.waited),
        }));
        lost
    }

    /// The totals as they are now, or as they last were if they cannot be had soon.
    pub(crate) fn tally(
        self: &Arc<Self>,
        mapper: &Mapper,
        link: impl Fn(u32) -> &'static str,
    ) -> Tally {
        let (is_copying, start) = (self.copy.word(IS_COPYING), Instant::now());
        if is_copying.swap(1, Relaxed) == 0 {
            let (this, gpu) = (Arc::clone(self), mapper.gpu.clone());
            let give_up = |this: &Self| this.copy.word(IS_COPYING).store(0, Relaxed);
            let copy = move |_: &mut _| {
                if !this.queue_copy(&gpu).unwrap_or(false) {
                    give_up(&this);
                }
            };
            if !mapper.run(copy) {
                give_up(self);
            }
        }
        while is_copying.load(Acquire) != 0 {
            if start.elapsed() > COPY_PATIENCE {
                return lock(&self.reader).latest.clone();
            }
            thread::sleep(Duration::from_micros(50));
        }
        let (state, reader) = (read::<State>(&self.copy, 0), &mut *lock(&self.reader));
        let (offset, before) = (reader.offset, reader.latest.collectives);
        let mut recent: Vec<_> =
            state.recent.into_iter().filter(|it| it.start != 0 && it.start <= it.end).collect();
        recent.sort_by_key(|it| (it.start, it.fingerprint[2]));
        let time = |it: &Timed| it.start.wrapping_add(offset)..it.end.wrapping_add(offset);
        let peers = (0..self.context.ranks).map(|peer| {
            let Traffic { sent, waited } =
                read(&self.copy, TRAFFIC + peer as usize * size_of::<Traffic>());
            PeerTally { peer, link: link(peer), sent, waited }
        });
        let active = recent.last().map_or(0, |it| it.end).max(state.active);
        reader.latest = Tally {
            collectives: before + u64::from(state.calls.wrapping_sub(before as u32)),
            recent: recent
                .iter()
                .map(|it| (fingerprint_of(it.fingerprint), Some(time(it))))
                .collect(),
            peers: peers
                .filter(|it| it.peer != self.context.rank && (it.sent > 0 || it.waited > 0))
                .collect(),
            active: (active != 0).then(|| active.wrapping_add(offset)),
        };
        reader.latest.clone()
    }

    /// False if there is nothing to copy from.
    fn queue_copy(&self, gpu: &Gpu) -> Result<bool> {
        let (may_copy, _inside) = (lock(&self.may_copy), gpu.enter()?);
        let (Context { state, endpoints, ranks, .. }, stream) =
            (self.context, self.service.target()?);
        let traffic = endpoints + u64::from(ranks) * size_of::<Endpoint>() as u64;
        let parts = [
            (0, state, size_of::<State>()),
            (TRAFFIC, traffic, ranks as usize * size_of::<Traffic>()),
            (IS_COPYING, state + offset_of!(State, zero) as u64, 4),
        ];
        for (to, from, bytes) in parts.into_iter().filter(|_| *may_copy) {
            // SAFETY: `allow_copies` waits for the copy before either range goes.
            unsafe { stream.copy(gpu, self.copy.address + to as u64, from, bytes) }?;
        }
        Ok(*may_copy)
    }

    /// Forbid them before the device memory goes.
    pub(crate) fn allow_copies(&self, gpu: &Gpu, allowed: bool) -> Result<()> {
        *lock(&self.may_copy) = allowed;
        if self.copy.word(IS_COPYING).load(Acquire) == 0 {
            return Ok(());
        }
        gpu.enter().and_then(|_inside| self.service.synchronize())
    }
}
