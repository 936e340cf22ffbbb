//! Launching the kernels that put, signal and wait for signals.
//!
//! Puts are one sequence and waits another, so no put is held up by a wait on another stream.

use allfold_plan::{Fingerprint, Memory};
use bytemuck::Zeroable;

use super::{Demand, Launcher};
use crate::Result;
use crate::layout::{
    self, AwaitedSignals, SEQUENCE_PUT, SEQUENCE_SIGNAL_WAIT, SignalWait, TEAM_THREADS, WARP,
};
use crate::status::words_of;
use crate::stream::{Event, Target};

/// What a block's warps copy in one go between them.
const PIECE_BYTES: usize = 64 << 10;

/// A put and its signal. With no bytes it is a signal alone.
#[derive(Clone, Copy, Debug)]
pub struct Put {
    /// The address of the bytes.
    pub source: u64,
    /// Their number.
    pub bytes: usize,
    /// The rank that gets them.
    pub peer: u32,
    /// Where they go.
    pub target: PutTarget,
    /// The signal's index.
    pub signal: u32,
}

/// The way of a put.
#[derive(Clone, Copy, Debug)]
pub enum PutTarget {
    /// To this address, for a peer on this machine.
    Mapped(u64),
    /// Through the [relay](crate::RelayRings).
    Relayed {
        /// The window's number.
        window: u32,
        /// The offset in it.
        offset: u64,
    },
}

impl Launcher {
    /// # Safety
    /// The context is current, and the put's addresses stay valid until its kernel ends.
    pub(crate) unsafe fn launch_put(&mut self, put: &Put, target: Target) -> Result<()> {
        let rig = &self.rig;
        // Its blocks wait for no peer, so they need no admission, and may fill the GPU.
        let (address, window, blocks) = match put.target {
            PutTarget::Mapped(address) => {
                (address, 0, put.bytes.div_ceil(PIECE_BYTES).clamp(1, self.most_put_blocks))
            }
            PutTarget::Relayed { window, offset } => (offset, window, 1),
        };
        let arguments = layout::Put {
            context: rig.context(target, put.bytes),
            fingerprint: words_of(Fingerprint::of_put(put.bytes, Memory::Device)),
            signals: self.signals,
            source: put.source,
            target: address,
            bytes: put.bytes as u64,
            piece_bytes: PIECE_BYTES as u32,
            peer: put.peer,
            window,
            signal: put.signal,
            is_relayed: matches!(put.target, PutTarget::Relayed { .. }).into(),
            unused: 0,
        };
        self.order.before(rig, SEQUENCE_PUT, target)?;
        // SAFETY: the caller's promise.
        unsafe { rig.kernels.launch(&arguments, blocks as u32, TEAM_THREADS, target) }?;
        self.order.after(SEQUENCE_PUT, target, 1)
    }

    /// Each of `awaited` is a peer, a signal and a count. No two have the same peer and signal.
    pub(crate) fn launch_signal_wait(
        &mut self,
        awaited: &[[u32; 3]],
        target: Target,
    ) -> Result<()> {
        let rig = &self.rig;
        for some in awaited.chunks(WARP as usize) {
            let mut arguments = SignalWait {
                context: rig.context(target, 0),
                signals: self.signals,
                kind: words_of(Fingerprint::of_signal_wait(0, Memory::Device))[1],
                count: some.len() as u32,
                ..Zeroable::zeroed()
            };
            arguments.awaited[..some.len()]
                .copy_from_slice(bytemuck::cast_slice::<_, AwaitedSignals>(some));
            let admitted =
                rig.admission.admit(target, Demand::PointToPointGroup { least: 1, most: 1 })?;
            self.order.before(rig, SEQUENCE_SIGNAL_WAIT, target)?;
            // SAFETY: the context's addresses outlive every launch.
            unsafe { rig.kernels.launch(&arguments, 1, TEAM_THREADS, target) }?;
            self.order.after(SEQUENCE_SIGNAL_WAIT, target, 1)?;
            rig.admission.launched(admitted, target)?;
        }
        Ok(())
    }

    /// An event that follows all puts so far, if there have been any.
    pub(crate) fn after_puts(&self) -> Result<Option<Event>> {
        self.order.marker(&self.rig, SEQUENCE_PUT)
    }
}
