//! Launching the kernel for sends and receives.

use allfold_plan::{Call, Fingerprint, Kind, Memory};
use bytemuck::Zeroable;

use super::{Demand, Launcher};
use crate::Result;
use crate::geometry::{Geometry, NETWORK_MESSAGE};
use crate::layout::{
    BLOCK_TEAMS, GROUP_OPERATIONS, LongPointToPointGroup, PointToPoint, PointToPointGroup, Route,
    SEQUENCE_RECEIVE, SEQUENCE_SEND, TEAM_THREADS, sequence_index,
};
use crate::proxy::{Connector, Need};
use crate::status::words_of;
use crate::stream::Target;

/// A channel with less than this to move costs more in waits than it saves.
const CHANNEL_BYTES: usize = 4 << 10;
/// Between hosts, every channel adds network messages too.
const REMOTE_CHANNEL_BYTES: usize = 128 << 10;
/// A team describes each item that it minds in two of its entries.
const BLOCK_ITEMS: u32 = BLOCK_TEAMS * TEAM_THREADS / 2;

fn sequence_of(call: &Call) -> u32 {
    sequence_index(
        call.rank,
        if call.kind == Kind::Send { SEQUENCE_SEND } else { SEQUENCE_RECEIVE },
    )
}

fn operation_of(call: &Call, geometry: &Geometry, is_remote: bool) -> PointToPoint {
    let bytes = call.block_bytes();
    let (least, channels, slot_bytes) = match is_remote {
        true => (REMOTE_CHANNEL_BYTES, geometry.remote_channels, NETWORK_MESSAGE),
        false => {
            (CHANNEL_BYTES, geometry.point_to_point_channels, geometry.point_to_point_slot_bytes)
        }
    };
    let channels = bytes.div_ceil(least).clamp(1, channels as usize);
    let messages = bytes.div_ceil(slot_bytes as usize).max(1).next_multiple_of(channels);
    let chunk = bytes.div_ceil(messages).max(1).next_multiple_of(128);
    PointToPoint {
        buffer: if call.kind == Kind::Send { call.input as u64 } else { call.output as u64 },
        bytes: bytes as u64,
        chunk: chunk as u32,
        channels: channels.min(bytes.div_ceil(chunk)).max(1) as u32,
    }
}

/// Fills in the routes and point-to-point calls of `calls`, which are sorted by sequence, and
/// returns how many routes and items there are.
fn describe(
    calls: &[Call],
    rank: u32,
    geometry: &Geometry,
    is_remote: impl Fn(u32) -> bool,
    routes: &mut [Route],
    operations: &mut [PointToPoint],
) -> (usize, u32) {
    for (operation, call) in operations.iter_mut().zip(calls) {
        *operation = operation_of(call, geometry, is_remote(call.rank));
    }
    let (mut count, mut items, mut first_operation) = (0, 0, 0);
    for calls in calls.chunk_by(|a, b| sequence_of(a) == sequence_of(b)) {
        let (peer, sends) = (calls[0].rank, calls[0].kind == Kind::Send);
        routes[count] = Route {
            peer,
            first_item: items,
            first_operation: first_operation as u32,
            shape: 2 * calls.len() as u32 + u32::from(sends),
        };
        if peer != rank || !sends {
            let channels =
                operations[first_operation..][..calls.len()].iter().map(|it| it.channels);
            items += channels.max().unwrap_or(1);
        }
        (count, first_operation) = (count + 1, first_operation + calls.len());
    }
    (count, items)
}

/// Gives the calls' queues to other hosts their buffers, and has the proxy expect them.
fn connect(
    connector: &mut Connector,
    calls: &[Call],
    operations: &[PointToPoint],
    first_queue: u32,
    target: Target,
) -> Result<()> {
    let remote = calls.iter().zip(operations).filter(|(call, _)| connector.is_remote(call.rank));
    let of_call = |(call, operation): (&Call, &PointToPoint)| {
        let (peer, sends, bytes) = (call.rank, call.kind == Kind::Send, operation.chunk as usize);
        (0..operation.channels).map(move |channel| Need {
            peer,
            queue: first_queue + channel,
            channel,
            sends,
            bytes,
        })
    };
    let needs: Vec<_> = remote.flat_map(of_call).collect();
    let stripes = connector.provide(&needs)?;
    connector.summon(stripes, target.capture.is_some());
    Ok(())
}

impl Launcher {
    /// Launches sends and receives that must advance together, as one kernel however many they are.
    ///
    /// # Safety
    /// As for [`Self::launch`], for every call. Each send to this rank itself has its receive among
    /// them.
    pub(super) unsafe fn launch_point_to_point(
        &mut self,
        calls: &mut [Call],
        target: Target,
    ) -> Result<()> {
        let (rig, geometry) = (&self.rig, &self.rig.geometry);
        let Some(&first) = calls.first() else { return Ok(()) };
        calls.sort_by_key(sequence_of);
        self.point_to_point_launches = self.point_to_point_launches.wrapping_add(1);
        let packets = geometry.short_messages();
        let mut arguments = PointToPointGroup {
            context: rig.context(target, calls.iter().map(Call::block_bytes).sum()),
            kind: words_of(Fingerprint::of(&Call { count: 0, ..first }, 0, Memory::Device))[1],
            first_queue: geometry.first_point_to_point_queue(),
            slots: geometry.point_to_point_slots(),
            slot_bytes: geometry.point_to_point_slot_bytes,
            overflow_depth: self.overflow_depth,
            serial: self.point_to_point_launches,
            packets: if packets.is_empty() { 0 } else { packets.start.into() },
            ..PointToPointGroup::zeroed()
        };
        let mut long = (calls.len() > GROUP_OPERATIONS as usize).then(|| {
            let routes = vec![Route::zeroed(); 2 * rig.context.ranks as usize];
            (routes, vec![PointToPoint::zeroed(); calls.len()])
        });
        let (routes, operations) = match &mut long {
            Some((routes, operations)) => (&mut routes[..], &mut operations[..]),
            None => (&mut arguments.routes[..], &mut arguments.operations[..]),
        };
        let mut connector = self.planning.connector();
        let is_remote = |peer| connector.as_ref().is_some_and(|it| it.is_remote(peer));
        let (count, items) =
            describe(calls, rig.context.rank, geometry, is_remote, routes, operations);
        if let Some(connector) = &mut connector {
            connect(connector, calls, operations, arguments.first_queue, target)?;
        }
        (arguments.route_count, arguments.items) = (count as u32, items);
        let routes = &long.as_ref().map_or(&arguments.routes[..], |(routes, _)| routes)[..count];
        let sequence = |route: &Route| sequence_of(&calls[route.first_operation as usize]);

        let least = items.div_ceil(BLOCK_ITEMS);
        let most = items.min(geometry.blocks).max(least);
        let admitted = rig.admission.admit(target, Demand::PointToPointGroup { least, most })?;
        let blocks = admitted.blocks;
        let threads = items.div_ceil(blocks).min(BLOCK_TEAMS) * TEAM_THREADS;
        routes.iter().try_for_each(|route| self.order.before(rig, sequence(route), target))?;
        match &long {
            // SAFETY: the caller's promise.
            None => unsafe { rig.kernels.launch(&arguments, blocks, threads, target) }?,
            Some((_, operations)) => {
                let parts = [bytemuck::cast_slice(routes), bytemuck::cast_slice(operations)];
                let mut arguments = LongPointToPointGroup { group: arguments };
                self.tables.with(&rig.gpu, parts, target, |table| {
                    arguments.group.table = table;
                    // SAFETY: as above, and a table outlives its kernel.
                    unsafe { rig.kernels.launch(&arguments, blocks, threads, target) }
                })?;
            }
        }
        let ends = routes.iter().skip(1).map(|next| next.first_item).chain([items]);
        for (route, end) in routes.iter().zip(ends) {
            self.order.after(sequence(route), target, end - route.first_item)?;
        }
        rig.admission.launched(admitted, target)
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::geometry::{Mode, Share};

    fn call(kind: Kind, rank: u32, count: usize) -> Call {
        Call { kind, count, rank, ..Call::BARRIER }
    }

    #[test]
    fn a_route_has_the_items_of_its_widest_point_to_point_and_a_send_to_oneself_none() {
        let geometry = Geometry::new(Mode::Concurrent, [2, 2], Share::H100, u32::MAX);
        let wide = 3 * CHANNEL_BYTES;
        let calls = [
            call(Kind::Send, 0, wide),
            call(Kind::Receive, 0, wide),
            call(Kind::Send, 1, 1),
            call(Kind::Send, 1, wide),
            call(Kind::Receive, 1, 0),
        ];
        let (mut routes, mut operations) = ([Route::zeroed(); 4], [PointToPoint::zeroed(); 5]);
        assert_eq!(describe(&calls, 0, &geometry, |_| false, &mut routes, &mut operations), (4, 7));
        let routes = routes.map(|it| (it.peer, it.first_item, it.first_operation, it.shape));
        assert_eq!(routes, [(0, 0, 0, 3), (0, 0, 1, 2), (1, 3, 2, 5), (1, 6, 4, 2)]);
    }

    #[test]
    fn every_channel_of_a_point_to_point_has_a_message_that_fits_its_slot() {
        let geometry = Geometry::new(Mode::Concurrent, [3, 3], Share::H100, u32::MAX);
        for bytes in (0..40).flat_map(|power| [(1 << power) - 1, 1 << power, 3 << power]) {
            let PointToPoint { chunk, channels, .. } =
                operation_of(&call(Kind::Send, 1, bytes), &geometry, false);
            assert!(
                chunk <= geometry.point_to_point_slot_bytes
                    && channels <= geometry.point_to_point_channels
            );
            assert!((channels as usize - 1) * (chunk as usize) < bytes.max(1), "{bytes}");
        }
    }
}
