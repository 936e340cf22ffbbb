//! Launching the kernel for sends and receives.

use std::collections::HashMap;

use allfold_plan::{Call, Fingerprint, Kind, Memory};
use bytemuck::Zeroable;

use super::Launcher;
use crate::geometry::Geometry;
use crate::layout::{
    BLOCK_TEAMS, LANE_RECEIVE, LANE_SEND, Route, TEAM_THREADS, TRANSFERS, Transfer, Transfers,
    lane_index,
};
use crate::status::words_of;
use crate::stream::Target;
use crate::{Error, Result};

/// A channel with less than this to move costs more in waits than it saves.
const CHANNEL_BYTES: usize = 4 << 10;

fn lane_of(call: &Call) -> u32 {
    lane_index(call.rank, if call.kind == Kind::Send { LANE_SEND } else { LANE_RECEIVE })
}

/// Cuts a group's transfers into launches that cannot deadlock, provided that the peers group the same ones.
///
/// Both ends give a transfer the same key: its turn on its route, then the distance from sender to
/// receiver. Launches take whole keys in order, so the least unfinished key is running at both ends.
fn launches(calls: &[Call], rank: u32, ranks: u32) -> Vec<Vec<Call>> {
    let mut turns = HashMap::new();
    let keyed = calls.iter().map(|call| {
        let turn = turns.entry(lane_of(call)).and_modify(|turn| *turn += 1).or_insert(0_usize);
        let (from, to) =
            if call.kind == Kind::Send { (rank, call.rank) } else { (call.rank, rank) };
        ((*turn, (to + ranks - from) % ranks), *call)
    });
    let mut keyed: Vec<_> = keyed.collect();
    keyed.sort_by_key(|&(key, _)| key);
    let mut launches: Vec<Vec<Call>> = Vec::new();
    for same_key in keyed.chunk_by(|a, b| a.0 == b.0) {
        let calls = same_key.iter().map(|&(_, call)| call);
        match launches.last_mut() {
            Some(launch) if launch.len() + same_key.len() <= TRANSFERS as usize => {
                launch.extend(calls)
            }
            _ => launches.push(calls.collect()),
        }
    }
    launches
}

fn transfer_of(call: &Call, geometry: &Geometry) -> Transfer {
    let bytes = call.block_bytes();
    let channels = bytes.div_ceil(CHANNEL_BYTES).clamp(1, geometry.transfer_channels as usize);
    let messages =
        bytes.div_ceil(geometry.transfer_slot_bytes as usize).max(1).next_multiple_of(channels);
    let window = bytes.div_ceil(messages).max(1).next_multiple_of(128);
    Transfer {
        buffer: if call.kind == Kind::Send { call.input as u64 } else { call.output as u64 },
        bytes: bytes as u64,
        window: window as u32,
        channels: channels.min(bytes.div_ceil(window)).max(1) as u32,
    }
}

impl Launcher {
    /// Launches sends and receives that must advance together.
    ///
    /// # Safety
    /// As for [`Self::launch`], for every call.
    pub(super) unsafe fn launch_transfers(
        &mut self,
        calls: &mut [Call],
        target: Target,
    ) -> Result<()> {
        let (rank, ranks) = (self.rig.context.rank, self.rig.context.ranks);
        let to_self = |kind| {
            calls
                .iter()
                .filter(move |call| call.rank == rank && call.kind == kind)
                .map(Call::block_bytes)
        };
        if !to_self(Kind::Send).eq(to_self(Kind::Receive)) {
            return Err(Error::Refused(
                "each send to oneself needs a receive of the same length in its group".into(),
            ));
        }
        // SAFETY: the caller's promise.
        unsafe {
            if calls.len() <= TRANSFERS as usize {
                return self.launch_together(calls, target);
            }
            launches(calls, rank, ranks)
                .iter_mut()
                .try_for_each(|calls| self.launch_together(calls, target))
        }
    }

    unsafe fn launch_together(&mut self, calls: &mut [Call], target: Target) -> Result<()> {
        let (rig, geometry) = (&self.rig, &self.rig.geometry);
        let Some(&first) = calls.first() else { return Ok(()) };
        calls.sort_by_key(lane_of);
        let mut arguments = Transfers {
            context: rig.context(target, calls.iter().map(Call::block_bytes).sum()),
            kind: words_of(Fingerprint::of(&Call { count: 0, ..first }, 0, Memory::Device))[1],
            first_queue: geometry.first_transfer_queue(),
            slots: geometry.transfer_slots(),
            slot_bytes: geometry.transfer_slot_bytes,
            ..Transfers::zeroed()
        };
        for (transfer, call) in arguments.transfers.iter_mut().zip(&*calls) {
            *transfer = transfer_of(call, geometry);
        }
        let routes = || calls.chunk_by(|a, b| lane_of(a) == lane_of(b));
        let mut items = [0; TRANSFERS as usize];
        let mut first_transfer = 0;
        for (index, route) in routes().enumerate() {
            let transfers = &arguments.transfers[first_transfer..][..route.len()];
            if route[0].rank != rig.context.rank || route[0].kind == Kind::Receive {
                items[index] =
                    transfers.iter().map(|transfer| transfer.channels).max().unwrap_or(1);
            }
            arguments.routes[index] = Route {
                peer: route[0].rank,
                first_item: arguments.items as u16,
                first_transfer: first_transfer as u8,
                shape: 2 * route.len() as u8 + u8::from(route[0].kind == Kind::Send),
            };
            arguments.items += items[index];
            arguments.route_count += 1;
            first_transfer += route.len();
            self.order.before(rig, lane_of(&route[0]), target)?;
        }
        // A route has at most half as many channels as there are teams, so no team gets more items
        // than it has room to describe.
        let blocks = arguments.items.min(geometry.blocks);
        let threads = arguments.items.div_ceil(blocks).min(BLOCK_TEAMS) * TEAM_THREADS;
        // SAFETY: the caller's promise.
        unsafe { rig.kernels.launch(&arguments, blocks, threads, target) }?;
        routes()
            .zip(items)
            .try_for_each(|(route, items)| self.order.after(lane_of(&route[0]), target, items))
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::geometry::Mode;

    fn call(kind: Kind, rank: u32, count: usize) -> Call {
        Call { kind, count, rank, ..Call::BARRIER }
    }

    #[test]
    fn a_long_group_keeps_each_send_with_the_receive_from_as_far_away() {
        let sends = (1..100).map(|peer| call(Kind::Send, peer, 1));
        let calls: Vec<_> =
            sends.chain((1..100).map(|peer| call(Kind::Receive, peer, 1))).collect();
        let launches = launches(&calls, 0, 100);
        assert_eq!(launches.iter().map(Vec::len).collect::<Vec<_>>(), [64, 64, 64, 6]);
        for pair in launches.concat().chunks(2) {
            assert_eq!(
                (pair[0].kind, pair[1].kind, pair[0].rank + pair[1].rank),
                (Kind::Send, Kind::Receive, 100)
            );
        }
    }

    #[test]
    fn every_channel_of_a_transfer_has_a_message_that_fits_its_slot() {
        let geometry = Geometry::new(Mode::Concurrent, 3, 132, u32::MAX);
        for bytes in (0..40).flat_map(|power| [(1 << power) - 1, 1 << power, 3 << power]) {
            let Transfer { window, channels, .. } =
                transfer_of(&call(Kind::Send, 1, bytes), &geometry);
            assert!(
                window <= geometry.transfer_slot_bytes && channels <= geometry.transfer_channels
            );
            assert!((channels as usize - 1) * (window as usize) < bytes.max(1), "{bytes}");
        }
    }
}
