//! What two proxies say to each other, in the headers of their puts and messages.

use allfold_plan::Fingerprint;
use allfold_transport::{Header, Region};
use serde::{Deserialize, Serialize};

/// How many messages of a queue a kernel can be shown, or have posted, at once.
pub(super) const SLOTS: u32 = 2;

/// A tag holds the kind, the queue and a length, from its top down.
const KIND_SHIFT: u32 = 29;
const QUEUE_SHIFT: u32 = 21;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Signal {
    /// The queue's next message has been put into one of the receiver's buffers.
    Data { queue: u32, call: Fingerprint, len: u32 },
    /// Kernels have consumed so many of the queue's messages, whose memory may be used again.
    Credit { queue: u32, consumed: u32 },
    /// The payload is a [`Grant`] of two buffers, which take the place of the queue's earlier ones.
    Buffers { queue: u32 },
    /// Please make one more overflow buffer, for a message of this length. This is never answered
    /// if the answer is no.
    Request { len: u32 },
    /// The payload is a [`Grant`] of one more overflow buffer.
    Overflow,
}

/// Where a buffer starts, and its size. A second one follows it directly.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Grant {
    pub region: Region,
    pub offset: usize,
    pub bytes: usize,
}

impl From<Signal> for Header {
    fn from(signal: Signal) -> Self {
        let (kind, queue, len, fingerprint) = match signal {
            Signal::Data { queue, call, len } => (0, queue, len, call.0),
            Signal::Credit { queue, consumed } => (1, queue, 0, [consumed.into(), 0]),
            Signal::Buffers { queue } => (2, queue, 0, [0; 2]),
            Signal::Request { len } => (3, 0, len, [0; 2]),
            Signal::Overflow => (4, 0, 0, [0; 2]),
        };
        Self { fingerprint, tag: kind << KIND_SHIFT | queue << QUEUE_SHIFT | len }
    }
}

impl From<Header> for Signal {
    fn from(Header { fingerprint, tag }: Header) -> Self {
        let (queue, len) = ((tag % (1 << KIND_SHIFT)) >> QUEUE_SHIFT, tag % (1 << QUEUE_SHIFT));
        match tag >> KIND_SHIFT {
            0 => Self::Data { queue, call: Fingerprint(fingerprint), len },
            1 => Self::Credit { queue, consumed: fingerprint[0] as u32 },
            2 => Self::Buffers { queue },
            3 => Self::Request { len },
            _ => Self::Overflow,
        }
    }
}
