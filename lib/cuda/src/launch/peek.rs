//! Launching the kernel that looks for sends which no receive has taken.

use bytemuck::Zeroable;

use super::Launcher;
use crate::Result;
use crate::geometry::NETWORK_MESSAGE;
use crate::layout::{Peek, TEAM_THREADS};
use crate::memory::Pinned;
use crate::proxy::Need;
use crate::stream::Target;

impl Launcher {
    /// Sets the word of `answers` for each of `peers` that has sent, and clears the others.
    ///
    /// # Safety
    /// The context is current, and `answers` outlives the kernel, which waits for nothing.
    pub(crate) unsafe fn launch_peek(
        &mut self,
        peers: &[u32],
        answers: &Pinned,
        target: Target,
    ) -> Result<()> {
        let (rig, queue) = (&self.rig, self.rig.geometry.first_point_to_point_queue());
        if let Some(connector) = self.planning.connector() {
            // A proxy shows a message only in a buffer that holds it.
            let bytes = NETWORK_MESSAGE as usize;
            let need = |&peer| Need { peer, queue, channel: 0, sends: false, bytes };
            let stripes = connector.provide(&peers.iter().map(need).collect::<Vec<_>>())?;
            connector.summon(stripes, false);
        }
        for &peer in peers {
            answers.word(4 * peer as usize).store(1, std::sync::atomic::Ordering::Relaxed);
        }
        let context = rig.context(target, 0);
        let arguments = Peek { context, asked: answers.address, queue, ..Peek::zeroed() };
        let blocks = context.ranks.div_ceil(TEAM_THREADS);
        // SAFETY: the caller's promise.
        unsafe { rig.kernels.launch(&arguments, blocks, TEAM_THREADS, target) }
    }
}
