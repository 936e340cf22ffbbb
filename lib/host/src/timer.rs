//! Timing operations, and noting whom they wait for.
//!
//! Two looks at the clock would add a tenth to the shortest calls. So an operation's clock starts
//! only when it is long, when it has been refused a few times, or when all are to be timed.

use std::{
    collections::VecDeque,
    mem,
    ops::Range,
    sync::{Arc, Mutex},
    time::Instant,
};

use allfold_os::{lock, now};
use allfold_plan::{Fingerprint, Record, Wait};
use allfold_transport::Worker;

/// A call with blocks of this size takes long enough over TCP to hide the clock.
const TIMED_BYTES: usize = 16 << 10;
/// The faster transports need this much as well, in the blocks of all ranks together.
const TIMED_TOTAL_BYTES: usize = 256 << 10;
/// About a microsecond of trying. Where ranks outnumber cores, one try may take a time slice.
const UNTIMED_TRIES: u32 = 32;
/// The most records that wait for the watcher: usually, and when every call is timed.
const RECORDS: usize = 2048;
const TRACED_RECORDS: usize = 1 << 16;

/// A wait, and when the watcher first saw it since it last moved.
pub(crate) type Stalled = (Wait, Instant);

/// The records that the watcher has yet to take.
pub(crate) struct Journal {
    times_every_call: bool,
    /// A call with blocks of this size is timed from its start.
    timed_bytes: usize,
    /// With the number of older ones that had no room.
    records: Mutex<(VecDeque<Record>, u64)>,
}

impl Journal {
    pub(crate) fn new(times_every_call: bool, worker: &Worker) -> Arc<Self> {
        let timed_bytes = match (times_every_call, worker.uses_tcp()) {
            (true, _) => 0,
            (false, true) => TIMED_BYTES,
            (false, false) => {
                TIMED_BYTES.max(TIMED_TOTAL_BYTES / worker.bootstrap().size() as usize)
            }
        };
        Arc::new(Self {
            times_every_call,
            timed_bytes,
            records: Mutex::new((VecDeque::with_capacity(RECORDS), 0)),
        })
    }

    fn push(&self, record: Record) {
        let (records, lost) = &mut *lock(&self.records);
        if records.len() == if self.times_every_call { TRACED_RECORDS } else { RECORDS } {
            records.pop_front();
            *lost += 1;
        }
        records.push_back(record);
    }

    pub(crate) fn take(&self, into: &mut Vec<Record>) -> u64 {
        let (records, lost) = &mut *lock(&self.records);
        into.extend(records.drain(..));
        mem::take(lost)
    }
}

/// One operation's clock. Times are 0 until they are known.
#[derive(Default)]
pub(crate) struct Timer {
    start: u64,
    /// Whom the operation waits for, if it has been tried and has not moved since.
    holdout: Option<u32>,
    tries: u32,
    stuck_since: u64,
    seen_since: Option<Instant>,
    waited: u64,
    /// The longest wait so far, and for whom.
    longest: (u64, Option<u32>),
}

impl Timer {
    /// Call it as an operation begins, on a timer that is new or has been finished.
    #[inline(always)]
    pub(crate) fn begin(&mut self, block_bytes: usize, journal: &Journal) {
        if block_bytes >= journal.timed_bytes {
            self.start = now();
        }
    }

    /// Call it after each try.
    #[inline]
    pub(crate) fn note(&mut self, moved: bool, holdout: Option<u32>, worker: &mut Worker) {
        if moved || holdout != self.holdout {
            if self.stuck_since != 0 {
                self.end_wait(now(), worker);
            }
            (self.holdout, self.tries) = (holdout, 0);
            self.seen_since.take_if(|_| moved);
        }
        if holdout.is_some() && self.stuck_since == 0 {
            self.tries += 1;
            if self.tries >= UNTIMED_TRIES || worker.is_crowded() {
                self.begin_wait(now());
            }
        }
    }

    /// Stands for the notes of a whole wait that the caller has timed, and that goes on unless it
    /// `is_over`.
    pub(crate) fn note_wait(
        &mut self,
        peer: u32,
        time: Range<u64>,
        is_over: bool,
        worker: &mut Worker,
    ) {
        self.holdout = Some(peer);
        self.begin_wait(time.start);
        if is_over {
            self.end_wait(time.end, worker);
            self.holdout = None;
        }
    }

    fn begin_wait(&mut self, start: u64) {
        self.stuck_since = start;
        self.start = if self.start == 0 { start } else { self.start };
    }

    fn end_wait(&mut self, end: u64, worker: &mut Worker) {
        let time = end - mem::take(&mut self.stuck_since);
        self.holdout.inspect(|&peer| worker.count_wait(peer, time));
        (self.waited, self.longest) = (self.waited + time, self.longest.max((time, self.holdout)));
    }

    /// Call it after the operation's last try. `route` is the peer of a send or receive, and whether
    /// it is a send.
    #[inline(always)]
    pub(crate) fn finish(
        &mut self,
        call: Fingerprint,
        route: Option<(u32, bool)>,
        journal: &Journal,
    ) {
        if self.start != 0 {
            self.record(call, route, journal);
        }
    }

    #[inline(never)]
    fn record(&mut self, call: Fingerprint, route: Option<(u32, bool)>, journal: &Journal) {
        let (Self { start, waited, longest, .. }, end) = (mem::take(self), now());
        if end - start >= Record::TIMED_FROM || journal.times_every_call {
            let (peer, sends) =
                route.map_or((longest.1, false), |(peer, sends)| (Some(peer), sends));
            journal.push(Record { call, time: start..end, peer, sends, waited });
        }
    }

    /// For the watcher.
    pub(crate) fn wait(&mut self, call: Fingerprint, sends: bool) -> Option<Stalled> {
        let peer = self.holdout?;
        Some((Wait { call, peer, sends }, *self.seen_since.get_or_insert_with(Instant::now)))
    }
}
