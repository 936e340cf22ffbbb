//! A sender's account of buffers in a receiver's memory.
//!
//! The sender fills one buffer after another with messages, and may fill one anew once all of its
//! messages have been credited. With two buffers it can therefore always have two messages
//! unconsumed, and many more if they are short.

use allfold_transport::Region;

use super::signal::Grant;

/// Messages start on cache lines, and each takes at least one.
pub(super) const ALIGN: usize = 64;

struct Buffer {
    grant: Grant,
    /// The end of its last message.
    end: usize,
    uncredited: u32,
}

#[derive(Default)]
pub(super) struct Space {
    buffers: Vec<Buffer>,
    /// The buffers before this one have been replaced.
    first: usize,
    /// The one that is being filled.
    current: usize,
}

fn footprint(len: usize) -> usize {
    len.max(1).next_multiple_of(ALIGN)
}

impl Space {
    /// The region and offset for a message of `len` bytes, if there is room.
    pub(super) fn find(&mut self, len: usize) -> Option<(Region, usize)> {
        let fits = |buffer: &Buffer| buffer.end + footprint(len) <= buffer.grant.bytes;
        if !fits(self.buffers.get(self.current)?) {
            let mut usable = self.buffers[self.first..].iter();
            self.current = self.first + usable.position(|it| it.end == 0 && fits(it))?;
        }
        let Buffer { grant, end, .. } = self.buffers[self.current];
        Some((grant.region, grant.offset.wrapping_add(end)))
    }

    /// Takes the room that was last found, and gives the number of its buffer.
    pub(super) fn take(&mut self, len: usize) -> usize {
        let buffer = &mut self.buffers[self.current];
        buffer.end += footprint(len);
        buffer.uncredited += 1;
        self.current
    }

    /// Notes that a message in this buffer has been consumed.
    pub(super) fn free(&mut self, number: usize) {
        let buffer = &mut self.buffers[number];
        buffer.uncredited -= 1;
        if buffer.uncredited == 0 {
            buffer.end = 0;
        }
    }

    pub(super) fn add(&mut self, grant: Grant) {
        self.buffers.push(Buffer { grant, end: 0, uncredited: 0 });
    }

    /// Uses only this pair of buffers from now on.
    pub(super) fn replace(&mut self, pair: Grant) {
        (self.first, self.current) = (self.buffers.len(), self.buffers.len());
        self.add(pair);
        self.add(Grant { offset: pair.offset.wrapping_add(pair.bytes), ..pair });
    }
}
