//! What has come for this rank: parts of puts, and signals.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
};

use allfold_cuda::{Part, RelayRings, SIGNALS};
use allfold_plan::Memory;
use allfold_transport::Header;

const NONE: u32 = u32::MAX;

/// How a part travels. Its peer is the message's own.
pub(super) fn header(Part { window, place, signal, .. }: Part, memory: Memory) -> Header {
    Header {
        fingerprint: [place, u64::from(window) << 32 | u64::from(signal.unwrap_or(NONE))],
        tag: memory as u32,
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    /// This rank's own parts of the windows, by number.
    pub(super) windows: HashMap<u32, (Memory, Range<usize>)>,
    /// By peer and index: the host's signals that no wait has used up.
    pub(super) signals: HashMap<(u32, u32), u64>,
    /// Parts for the GPU that the ring has had no room for. They are taken however many they are,
    /// since their senders must not depend on this rank's calls.
    backlog: VecDeque<(Part, Vec<u8>)>,
}

impl Inbox {
    /// `None` if the peer has broken the protocol.
    pub(super) fn take(
        &mut self,
        peer: u32,
        Header { fingerprint: [offset, rest], tag }: Header,
        bytes: &[u8],
        rings: Option<&RelayRings>,
    ) -> Option<()> {
        let (window, signal) = ((rest >> 32) as u32, Some(rest as u32).filter(|&it| it != NONE));
        let memory = *Memory::ALL
            .get(tag as usize)
            .filter(|_| signal < Some(SIGNALS) && bytes.len() <= Part::BYTES)?;
        let (address, bytes) = match self.windows.get(&window).filter(|_| !bytes.is_empty()) {
            Some((kind, range)) => {
                let fits = *kind == memory
                    && offset.checked_add(bytes.len() as u64)? <= range.len() as u64;
                (fits.then(|| range.start + offset as usize)?, bytes)
            }
            // The window has been deregistered.
            None => (0, &[][..]),
        };
        if memory == Memory::Host {
            if !bytes.is_empty() {
                // SAFETY: the bytes lie in a window, which its owner keeps until it is out of the table.
                unsafe {
                    (address as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
                };
            }
            signal.inspect(|&signal| *self.signals.entry((peer, signal)).or_default() += 1);
            return Some(());
        }
        let part = Part { peer, window, place: address as u64, signal };
        // SAFETY: as above, and `forget` tells the rings.
        if !(self.backlog.is_empty() && rings.is_some_and(|it| unsafe { it.deliver(part, bytes) }))
        {
            self.backlog.push_back((part, bytes.into()));
        }
        Some(())
    }

    /// Gives kernels what they have room for. True if that was anything.
    pub(super) fn deliver(&mut self, rings: &RelayRings) -> bool {
        // SAFETY: as in `take`.
        let count = self
            .backlog
            .iter()
            .take_while(|(part, bytes)| unsafe { rings.deliver(*part, bytes) })
            .count();
        self.backlog.drain(..count).len() > 0
    }

    pub(super) fn holds_parts_of(&self, peer: u32) -> bool {
        self.backlog.iter().any(|(part, _)| part.peer == peer)
    }

    /// Nothing is written to the window after this. The signals of puts that are under way still count.
    pub(super) fn forget(&mut self, window: u32, rings: Option<&RelayRings>) {
        self.windows.remove(&window);
        self.backlog.iter_mut().filter(|it| it.0.window == window).for_each(|it| it.1 = Vec::new());
        rings.inspect(|rings| rings.forget(window));
    }
}
