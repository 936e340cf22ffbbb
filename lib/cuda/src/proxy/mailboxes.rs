//! The host's view of the mailboxes that kernels share with the proxy.
//!
//! They hold only the queues' controls. Every header gives the address of its payload.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use allfold_plan::Fingerprint;

use crate::geometry::Geometry;
use crate::layout::{HEADER_BYTES, QUEUE_CREDIT, QUEUE_PROXIED_SLOTS};
use crate::memory::Pages;
use crate::status::{fingerprint_of, words_of};

/// The inbox for one remote peer, which its outbox follows.
#[derive(Clone)]
pub(super) struct Mailboxes(pub Pages);

/// One queue of one mailbox.
#[derive(Clone, Copy)]
pub(super) struct Queue<'a> {
    pages: &'a Pages,
    control: usize,
}

/// What a header says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Posted {
    pub call: Fingerprint,
    /// Where kernels find the payload.
    pub address: u64,
    pub len: u32,
}

impl Mailboxes {
    pub(super) fn bytes(queues: u32) -> usize {
        2 * Geometry::control(queues) as usize
    }

    /// The incoming and the outgoing queue with this index.
    pub(super) fn queues(&self, index: u32) -> [Queue<'_>; 2] {
        let control = Geometry::control(index) as usize;
        [0, self.0.len() / 2].map(|start| Queue { pages: &self.0, control: start + control })
    }
}

impl<'a> Queue<'a> {
    /// How many of the opposite queue's messages have left their slots.
    pub(super) fn credit(self) -> &'a AtomicU32 {
        self.pages.word(self.control + QUEUE_CREDIT as usize)
    }

    /// Gives the opposite queue's sender two slots, of a size that is a power of two. A kernel that
    /// is running may go on with its earlier ones.
    pub(super) fn set_slots(self, address: u64, bytes: usize) {
        let word = self.pages.long_word(self.control + QUEUE_PROXIED_SLOTS as usize);
        word.store(address + u64::from(bytes.ilog2()), Release);
    }

    fn header(self, message: u32) -> &'a [AtomicU32] {
        let offset = self.control + (message % 2 * HEADER_BYTES) as usize;
        self.pages.words(offset, HEADER_BYTES as usize / 4)
    }

    /// This message, if it has been posted. Acquiring a flag pairs with the kernel's fence.
    pub(super) fn posted(self, message: u32) -> Option<Posted> {
        let header = self.header(message);
        let is_complete =
            header.chunks(2).all(|pair| pair[1].load(Acquire) == message.wrapping_add(1));
        let word = |index: usize| header[2 * index].load(Relaxed);
        is_complete.then(|| Posted {
            call: fingerprint_of(std::array::from_fn(word)),
            address: u64::from(word(4)) | u64::from(word(5)) << 32,
            len: word(6),
        })
    }

    /// Writes a message's header, as a kernel would.
    pub(super) fn post(self, message: u32, Posted { call, address, len }: Posted) {
        let words =
            words_of(call).into_iter().chain([address as u32, (address >> 32) as u32, len, 0]);
        for (pair, word) in self.header(message).chunks(2).zip(words) {
            pair[0].store(word, Relaxed);
            pair[1].store(message.wrapping_add(1), Release);
        }
    }
}
