//! The host's side of the page through which kernels report and are told to stop.
//!
//! Nothing here calls the driver or takes a lock, so it works while launches are blocked.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use allfold_plan::{Fingerprint, Kind, Wait};

use crate::layout::{
    HISTORY, JOURNAL_ENTRIES, JournalEntry, PUBLISHED, PeerStatus, SEQUENCE_COLLECTIVE,
    SEQUENCE_RECEIVE, SEQUENCE_SEND, SEQUENCES, Status, TurnBarrier,
};
use crate::memory::Pinned;
use crate::{Gpu, Result};

const RECORD_BYTES: usize = size_of::<Fingerprint>();

/// What the kernels of one rank are stuck on.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// Waits that have lasted a millisecond or so. One may have just ended.
    pub waiting: Vec<Wait>,
    /// The first message from another call that a kernel met. That kernel waits to be stopped.
    pub mismatch: Option<Mismatch>,
}

/// Two calls that should have been the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mismatch {
    /// The other rank.
    pub peer: u32,
    /// This rank's call.
    pub ours: Fingerprint,
    /// The other rank's.
    pub theirs: Fingerprint,
}

pub(crate) fn words_of(Fingerprint([first, second]): Fingerprint) -> [u32; 4] {
    [first as u32, (first >> 32) as u32, second as u32, (second >> 32) as u32]
}

pub(crate) fn fingerprint_of(words: [u32; 4]) -> Fingerprint {
    Fingerprint([0, 2].map(|low| u64::from(words[low]) | u64::from(words[low + 1]) << 32))
}

/// Where a peer's [`PeerStatus`] starts.
fn peer_status(peer: u32) -> usize {
    size_of::<Status>() + peer as usize * size_of::<PeerStatus>()
}

fn wait_record(peer: u32, sequence: u32) -> usize {
    peer_status(peer) + offset_of!(PeerStatus, waits) + sequence as usize * RECORD_BYTES
}

pub(crate) struct StatusPage {
    pub page: Pinned,
    turn_barrier: Option<Arc<Pinned>>,
    rank: u32,
    ranks: u32,
}

impl StatusPage {
    pub(crate) fn new(
        gpu: &Gpu,
        rank: u32,
        ranks: u32,
        turn_barrier: Option<Arc<Pinned>>,
    ) -> Result<Self> {
        let page = Pinned::new(
            gpu,
            peer_status(ranks) + JOURNAL_ENTRIES as usize * size_of::<JournalEntry>(),
        )?;
        Ok(Self { page, turn_barrier, rank, ranks })
    }

    pub(crate) fn stop(&self) {
        // Sequentially consistent, to pair with the fence in the kernel's `arrive`: either it sees
        // the stop word after clearing its doorbell, or the doorbell is rung after that.
        self.page.word(offset_of!(Status, stop)).store(1, SeqCst);
        if let Some(turn_barrier) = &self.turn_barrier {
            turn_barrier
                .word(offset_of!(TurnBarrier, doorbells) + 4 * self.rank as usize)
                .store(1, SeqCst);
        }
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.page.word(offset_of!(Status, stop)).load(Relaxed) != 0
    }

    pub(crate) fn ticket(&self) -> u32 {
        self.page.word(offset_of!(Status, ticket)).load(Relaxed)
    }

    pub(crate) fn returned(&self) -> u32 {
        self.page.word(offset_of!(Status, returned)).load(Acquire)
    }

    /// Where the journal's entry with this index is.
    pub(crate) fn journal_entry(&self, index: u32) -> usize {
        peer_status(self.ranks) + (index % JOURNAL_ENTRIES) as usize * size_of::<JournalEntry>()
    }

    pub(crate) fn set_relay(&self, rings: u64) {
        self.page.long_word(offset_of!(Status, relay)).store(rings, Release);
    }

    pub(crate) fn has_overflow(&self, peer: u32) -> bool {
        self.page.long_word(peer_status(peer) + offset_of!(PeerStatus, overflow)).load(Relaxed) != 0
    }

    /// Gives the kernels the overflow rings for sends to `peer`, as this rank and that one see
    /// them.
    pub(crate) fn set_overflow(&self, peer: u32, own: u64, at_peer: u64) {
        let field = |offset| self.page.long_word(peer_status(peer) + offset);
        field(offset_of!(PeerStatus, overflow_at_peer)).store(at_peer, Relaxed);
        // Pairs with the fence in the kernel's `start_run`.
        field(offset_of!(PeerStatus, overflow)).store(own, Release);
    }

    /// The peers whose receives a launch waits for, and for nothing else. One that waits for data
    /// too would not end any sooner if its sends had more room.
    pub(crate) fn held_up_sends(&self) -> Vec<u32> {
        let waiting = |sequence: u32| {
            let launch = move |peer| {
                let offset = offset_of!(PeerStatus, launches) + 4 * sequence as usize;
                (peer, self.page.word(peer_status(peer) + offset).load(Relaxed))
            };
            (0..self.ranks).filter(move |&peer| self.wait(peer, sequence).is_some()).map(launch)
        };
        let receiving: Vec<_> = waiting(SEQUENCE_RECEIVE).map(|(_, launch)| launch).collect();
        let only_sends = waiting(SEQUENCE_SEND).filter(|(_, launch)| !receiving.contains(launch));
        only_sends.map(|(peer, _)| peer).collect()
    }

    pub(crate) fn release(&self) {
        self.page.word(offset_of!(Status, release)).store(1, SeqCst);
    }

    /// A kernel writes a record with one store, but it is read in four, so it is read until it
    /// holds still.
    fn record(&self, offset: usize) -> [u32; 4] {
        let read = || std::array::from_fn(|index| self.page.word(offset + 4 * index).load(Acquire));
        let mut words = read();
        loop {
            match read() {
                again if again == words => return words,
                again => words = again,
            }
        }
    }

    fn published(&self, offset: usize) -> Option<Fingerprint> {
        let [a, b, c, d] = self.record(offset);
        (b & PUBLISHED != 0).then(|| fingerprint_of([a, b & !PUBLISHED, c, d]))
    }

    fn wait(&self, peer: u32, sequence: u32) -> Option<Wait> {
        Some(Wait {
            call: self.published(wait_record(peer, sequence))?,
            peer,
            sends: sequence == SEQUENCE_SEND,
        })
    }

    /// Whether a collective, send or receive still finds nothing from its peer, on polls that all began
    /// after this was called. A kernel renews the record of its wait, so this clears it a few times.
    pub(crate) fn persists(&self, wait: Wait) -> bool {
        const PATIENCE: Duration = Duration::from_millis(20);
        let sequence = match wait.call.kind() {
            None => return false,
            Some(Kind::Send) if wait.sends => SEQUENCE_SEND,
            Some(Kind::Send) => SEQUENCE_RECEIVE,
            Some(_) => SEQUENCE_COLLECTIVE,
        };
        if self.wait(wait.peer, sequence) != Some(wait) {
            // At the turn barrier, the peer's own count is read.
            return self.waits().contains(&wait);
        }
        let start = Instant::now();
        (0..3).all(|_| {
            self.page.word(wait_record(wait.peer, sequence) + 4).store(0, SeqCst);
            while self.wait(wait.peer, sequence).is_none() && start.elapsed() < PATIENCE {
                thread::sleep(PATIENCE / 400);
            }
            self.wait(wait.peer, sequence) == Some(wait)
        })
    }

    fn waits(&self) -> Vec<Wait> {
        let spinning = (0..self.ranks * SEQUENCES)
            .filter_map(|index| self.wait(index / SEQUENCES, index % SEQUENCES));
        let mut waits: Vec<_> = spinning.collect();
        if let Some(turn_barrier) = &self.turn_barrier {
            // Read first, so that the call is at least as recent as the arrival.
            let arrivals: Vec<_> = turn_barrier
                .words(offset_of!(TurnBarrier, arrivals), self.ranks as usize)
                .iter()
                .map(|word| word.load(Acquire))
                .collect();
            let behind = (0..self.ranks).filter(|&peer| {
                (arrivals[peer as usize].wrapping_sub(arrivals[self.rank as usize]) as i32) < 0
            });
            if let Some(fingerprint) = self.published(offset_of!(Status, paused)) {
                waits.extend(behind.map(|peer| Wait { call: fingerprint, peer, sends: false }));
            }
        }
        waits
    }

    pub(crate) fn observe(&self) -> Observation {
        // Pairs with the fence in the kernel's `report_mismatch`.
        let culprit = self.page.word(offset_of!(Status, culprit)).load(Acquire).checked_sub(1);
        let call = |offset| fingerprint_of(self.record(offset));
        let mismatch = culprit.map(|peer| Mismatch {
            peer,
            ours: call(offset_of!(Status, ours)),
            theirs: call(offset_of!(Status, theirs)),
        });
        Observation { waiting: self.waits(), mismatch }
    }

    /// The collectives that kernels have told of. The one-shot kernel tells only if it has to wait:
    /// one that ends has been compared with every rank's.
    pub(crate) fn collectives(&self) -> impl Iterator<Item = Fingerprint> {
        let history = (0..HISTORY as usize)
            .filter_map(|index| self.published(offset_of!(Status, history) + index * RECORD_BYTES));
        history.chain(
            self.waits().into_iter().map(|wait| wait.call).filter(|call| call.is_collective()),
        )
    }
}
