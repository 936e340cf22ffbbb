//! Credits: the sender's account of the receiver's rings, which says where and when a record goes.
//!
//! A record is contiguous, so one that would cross the end of a ring starts at 0 instead. Its room
//! is free again once the device has sent it and the receiver has given credit for it.

use std::collections::VecDeque;

use super::wire::{RECORDS, Ring, footprint};

#[derive(Clone, Copy, Default)]
struct Cursor {
    next: usize,
    used: usize,
}

struct Outstanding {
    ring: Ring,
    body_bytes: usize,
    /// With whatever was skipped to reach its start.
    taken: usize,
    ends_message: bool,
    is_sent: bool,
}

#[derive(Default)]
pub(super) struct Credits {
    cursors: [Cursor; 2],
    /// Oldest first. `sent` and `credited` each count from its front, and one of them is 0.
    outstanding: VecDeque<Outstanding>,
    sent: usize,
    credited: usize,
    /// How many messages had their last record among those that are no longer outstanding.
    retired_messages: u64,
    /// The number of the oldest outstanding record.
    first_number: u8,
}

impl Credits {
    /// The offset for a record, and the bytes that it would take.
    fn place(&self, ring: Ring, body_bytes: usize) -> Option<(usize, usize)> {
        let Cursor { next, used } = self.cursors[ring as usize];
        let (bytes, to_end) = (footprint(body_bytes), ring.bytes() - next);
        let (offset, taken) = if bytes <= to_end { (next, bytes) } else { (0, to_end + bytes) };
        (self.outstanding.len() < RECORDS && used + taken <= ring.bytes())
            .then_some((offset, taken))
    }

    pub(super) fn fits(&self, ring: Ring, body_bytes: usize) -> bool {
        self.place(ring, body_bytes).is_some()
    }

    /// Takes room for a record, if there is any, and gives its offset and its number.
    pub(super) fn take(
        &mut self,
        ring: Ring,
        body_bytes: usize,
        ends_message: bool,
    ) -> Option<(usize, u8)> {
        let number = self.first_number.wrapping_add(self.outstanding.len() as u8);
        let (offset, taken) = self.place(ring, body_bytes)?;
        let cursor = &mut self.cursors[ring as usize];
        *cursor = Cursor { next: offset + footprint(body_bytes), used: cursor.used + taken };
        self.outstanding.push_back(Outstanding {
            ring,
            body_bytes,
            taken,
            ends_message,
            is_sent: false,
        });
        Some((offset, number))
    }

    /// A device has sent the record with this number. Earlier ones may still be on other paths.
    pub(super) fn sent(&mut self, number: u8) {
        self.outstanding[usize::from(number.wrapping_sub(self.first_number))].is_sent = true;
        self.sent += self.outstanding.range(self.sent..).take_while(|it| it.is_sent).count();
        self.retire();
    }

    /// False if that is more credit than there are records.
    #[must_use]
    pub(super) fn credit(&mut self, records: u32) -> bool {
        let valid = self.credited + records as usize <= self.outstanding.len();
        if valid {
            self.credited += records as usize;
            self.retire();
        }
        valid
    }

    fn retire(&mut self) {
        let count = self.sent.min(self.credited);
        (self.sent, self.credited) = (self.sent - count, self.credited - count);
        self.first_number = self.first_number.wrapping_add(count as u8);
        for Outstanding { ring, taken, ends_message, .. } in self.outstanding.drain(..count) {
            self.retired_messages += u64::from(ends_message);
            let cursor = &mut self.cursors[ring as usize];
            cursor.used -= taken;
            if cursor.used == 0 {
                cursor.next = 0;
            }
        }
    }

    /// How many whole messages are in the receiver's memory, or have been.
    pub(super) fn delivered_messages(&self) -> u64 {
        let delivered = self.outstanding.iter().take(self.sent.max(self.credited));
        self.retired_messages + delivered.filter(|record| record.ends_message).count() as u64
    }

    /// The bytes in the wide ring that the receiver has not given credit for.
    pub(super) fn unread_wide_bytes(&self) -> usize {
        let unread = self.outstanding.iter().skip(self.credited);
        unread.filter(|record| record.ring == Ring::Wide).map(|record| record.body_bytes).sum()
    }
}

/// The receiver's side: credit that it has yet to give.
///
/// Credit rides on any record going the other way, and is worth a message of its own only when
/// the sender might otherwise stall. Less than a quarter of the narrow ring is ever kept back, and
/// no record takes more than a quarter, so a sender whose records were all read always has room.
#[derive(Default)]
pub(super) struct Debt {
    records: u32,
    bytes: usize,
}

impl Debt {
    pub(super) fn add(&mut self, ring: Ring, body_bytes: usize) {
        self.records += 1;
        self.bytes += if ring == Ring::Wide { ring.bytes() } else { footprint(body_bytes) };
    }

    pub(super) fn is_due(&self) -> bool {
        self.records as usize >= RECORDS / 4 || self.bytes >= Ring::Narrow.bytes() / 4
    }

    pub(super) fn settle(&mut self) -> u32 {
        std::mem::take(self).records
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MAX_MESSAGE, rdma::wire::PIECE_BYTES, seeded::Seeded};

    #[test]
    fn records_never_overlap_and_a_sender_with_all_its_credits_always_has_room() {
        for seed in 0..100 {
            let mut random = Seeded::new(seed);
            let (mut credits, mut debt) = (Credits::default(), Debt::default());
            // Every record so far; the device has sent `sent` of them and `read` are read.
            let (mut records, mut sent, mut read) = (Vec::<(Ring, usize, usize)>::new(), 0, 0);
            let eagerness = 1 + random.below(4);
            for _ in 0..2000 {
                let (ring, most) = match random.below(1 + 20 * (seed as usize % 3)) {
                    1 => (Ring::Wide, MAX_MESSAGE),
                    _ => (Ring::Narrow, PIECE_BYTES),
                };
                let most = most >> random.below(1 + seed as usize % 12);
                let bytes = if random.below(4) == 0 { most } else { random.below(most + 1) };
                if let Some((offset, number)) = credits.take(ring, bytes, records.len() % 2 == 1) {
                    assert_eq!(number, records.len() as u8);
                    let end = offset + footprint(bytes);
                    assert!(end <= ring.bytes());
                    for &(other, start, bytes) in &records[usize::min(sent, read)..] {
                        assert!(
                            other != ring || end <= start || start + footprint(bytes) <= offset
                        );
                    }
                    records.push((ring, offset, bytes));
                } else {
                    assert!(sent.min(read) < records.len(), "stalled with everything read");
                }
                let count = random.below(1 + eagerness).min(records.len() - sent);
                (sent..sent + count).rev().for_each(|number| credits.sent(number as u8));
                sent += count;
                for _ in 0..random.below(1 + eagerness).min(records.len() - read) {
                    debt.add(records[read].0, records[read].2);
                    read += 1;
                    assert!(!debt.is_due() || credits.credit(debt.settle()));
                }
                let delivered = credits.delivered_messages() as usize;
                assert!((sent / 2..=sent.max(read) / 2).contains(&delivered));
            }
        }
    }

    #[test]
    fn the_wide_ring_holds_two_of_the_longest_messages() {
        let mut credits = Credits::default();
        let offsets = [(); 3].map(|()| credits.take(Ring::Wide, MAX_MESSAGE, true));
        assert_eq!(offsets, [Some((0, 0)), Some((footprint(MAX_MESSAGE), 1)), None]);
        assert_eq!(credits.unread_wide_bytes(), 2 * MAX_MESSAGE);
        assert!(!credits.credit(3), "credit for a record that was never sent");
        assert!(credits.credit(1) && !credits.fits(Ring::Wide, MAX_MESSAGE));
        credits.sent(0);
        assert_eq!(credits.take(Ring::Wide, MAX_MESSAGE, true), Some((0, 2)));
    }
}
