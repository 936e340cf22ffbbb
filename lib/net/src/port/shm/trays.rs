//! Blocks that go back and forth between two ranks.
//!
//! A tray goes with its message and stays with the receiver, who sends a later payload on it. So a
//! rank writes to cache lines that it has just read, and each line crosses between the cores once
//! for a message. An arena's lines cross twice: back to their writer, then to their reader.
//!
//! Every tray is with one of the two ranks or in a message. Where traffic goes one way only, the
//! sender runs out of them and uses its arenas.

/// The most trays of one link. The lower rank's are numbered from 0, and the other's from the half.
const MOST: usize = 8;
const HALF: usize = MOST / 2;

/// The trays that one of the two ranks starts with, side by side in its segment.
#[derive(Clone, Copy)]
pub(super) struct Rack {
    pub(super) trays: usize,
    pub(super) tray_bytes: usize,
}

impl Rack {
    pub(super) fn bytes(self) -> usize {
        self.trays * self.tray_bytes
    }
}

/// The trays of one link, and those of them that this rank holds.
pub(super) struct Trays {
    /// By number.
    starts: [*mut u8; MOST],
    tray_bytes: usize,
    /// The numbers held, oldest first, from `first` to `end` in a circle.
    queue: [u8; MOST],
    first: usize,
    end: usize,
    /// A bit for each tray that the peer holds or that is in a message.
    away: u8,
}

// SAFETY: the racks are in shared memory, which belongs to no thread.
unsafe impl Send for Trays {}

impl Trays {
    /// `ours` and `theirs` are where the two racks start.
    pub(super) fn new(rack: Rack, ours: *mut u8, theirs: *mut u8, is_lower: bool) -> Self {
        assert!(rack.trays <= HALF);
        let racks = if is_lower { [ours, theirs] } else { [theirs, ours] };
        let start =
            |number: usize| racks[number / HALF].wrapping_add(number % HALF * rack.tray_bytes);
        let mut trays = Self {
            starts: std::array::from_fn(start),
            tray_bytes: rack.tray_bytes,
            queue: [0; MOST],
            first: 0,
            end: 0,
            away: ((1 << rack.trays) - 1) * (1 | 1 << HALF),
        };
        let own = if is_lower { 0 } else { HALF };
        (own..own + rack.trays).for_each(|number| trays.keep(number));
        trays
    }

    /// The number and start of the tray to send `bytes` on.
    #[inline]
    pub(super) fn next(&self, bytes: usize) -> Option<(usize, *mut u8)> {
        let number = usize::from(self.queue[self.first % MOST]);
        (self.first != self.end && bytes <= self.tray_bytes)
            .then(|| (number, self.starts[number % MOST]))
    }

    /// Gives up the tray that [`next`](Self::next) named.
    #[inline]
    pub(super) fn give(&mut self) {
        self.away |= 1 << self.queue[self.first % MOST];
        self.first += 1;
    }

    /// Where a message's payload starts, if the peer can have sent that much on that tray.
    #[inline]
    pub(super) fn admit(&self, number: usize, bytes: usize) -> Option<*mut u8> {
        (number < MOST && self.away & 1 << number != 0 && bytes <= self.tray_bytes)
            .then(|| self.starts[number])
    }

    /// Takes in a tray that was [admitted](Self::admit), once its payload has been read.
    #[inline]
    pub(super) fn keep(&mut self, number: usize) {
        self.queue[self.end % MOST] = number as u8;
        self.end += 1;
        self.away &= !(1 << number);
    }
}
