//! The collectives that an executor has started, as seen from the watcher's thread.
//!
//! That costs the calling thread no lock and no look at the clock.

use std::sync::atomic::{AtomicU64, Ordering};

use allfold_plan::Fingerprint;

/// A rank that only sends can be this far ahead of one that is stuck.
const RECENT: usize = 1024;

/// The second word of an entry that is being written. No root has this number.
const UNSETTLED: u64 = u64::MAX;

/// The fingerprints of the latest collectives. One thread writes at a time.
pub(crate) struct Ledger {
    started: AtomicU64,
    recent: Box<[[AtomicU64; 2]; RECENT]>,
}

impl Ledger {
    pub(crate) fn new() -> Self {
        let recent =
            Box::new(std::array::from_fn(|_| [AtomicU64::new(0), AtomicU64::new(UNSETTLED)]));
        Self { started: AtomicU64::new(0), recent }
    }

    /// How many collectives have been recorded, which is the number of the next.
    #[inline]
    pub(crate) fn started(&self) -> u64 {
        self.started.load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn record(&self, fingerprint: Fingerprint) {
        let [first, second] = &self.recent[fingerprint.number() as usize % RECENT];
        // A sequence lock, with the second word, which holds the number, as the sequence.
        second.store(UNSETTLED, Ordering::Relaxed);
        first.store(fingerprint.0[0], Ordering::Release);
        second.store(fingerprint.0[1], Ordering::Release);
        self.started.store(self.started() + 1, Ordering::Release);
    }

    pub(crate) fn recorded(&self, number: u32) -> Option<Fingerprint> {
        let [first, second] = &self.recent[number as usize % RECENT];
        let before = second.load(Ordering::Acquire);
        let fingerprint =
            Fingerprint([first.load(Ordering::Acquire), second.load(Ordering::Relaxed)]);
        let settled = before != UNSETTLED && before == fingerprint.0[1];
        (settled && fingerprint.number() == number).then_some(fingerprint)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_calls_are_found_by_number_and_older_ones_are_forgotten() {
        let ledger = Ledger::new();
        let fingerprint = |number: u32| Fingerprint([u64::from(number) * 7, number.into()]);
        assert_eq!(ledger.recorded(0), None);
        assert_eq!(ledger.recorded(u32::MAX), None);
        (0..2000).for_each(|number| ledger.record(fingerprint(number)));
        for number in 0..3000 {
            let remembered = (2000 - RECENT as u32..2000).contains(&number);
            assert_eq!(ledger.recorded(number), remembered.then(|| fingerprint(number)));
        }
    }
}
