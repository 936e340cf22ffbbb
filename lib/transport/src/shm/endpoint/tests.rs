//! The endpoints of two ranks, driven by one thread.

use std::collections::VecDeque;

use allfold_bootstrap::TrafficClass;

use super::*;
use crate::seeded::Seeded;

/// Runs `body` on the endpoints that a domain's first and last rank have for each other.
fn connected(ranks: usize, body: impl FnOnce([ShmEndpoint; 2], &[SharedMemory; 2], Layout)) {
    let layout = Layout::new(TrafficClass::Collective, ranks);
    let segments = [0, 1].map(|_| SharedMemory::new(layout.bytes()).unwrap());
    let end = |own: usize| {
        let theirs = SharedMemory::map(segments[1 - own].descriptor().unwrap()).unwrap();
        let [here, there] = [own, 1 - own].map(|end| end * (ranks - 1));
        // SAFETY: the segments are new, and are dropped after the endpoints.
        unsafe { ShmEndpoint::new(there as u32, layout, (&segments[own], here), (theirs, there)) }
    };
    body([end(0), end(1)], &segments, layout);
}

#[test]
fn a_cell_of_junk_never_points_outside_shared_memory() {
    connected(2, |[mut sender, mut receiver], _, _| {
        let (imports, allocation) = (Imports::default(), SharedMemory::new(1 << 16).unwrap());
        let (mut regions, region) = (Regions::default(), Arc::new(SharedMemory::new(999).unwrap()));
        regions.push(&crate::region::Memory::Host(Arc::clone(&region)));
        let ranges = [&receiver.segment, &allocation, &region]
            .map(|memory| (memory.as_ptr().addr(), memory.len()));
        imports.insert(0, Key::Allocation(1), allocation);
        let (mut random, mut accepted, mut refused) = (Seeded::new(2), 0, 0);
        for _ in 0..50_000 {
            let mut word = || random.word() >> random.below(64);
            let (length, place, offset, id) = (word() as u32, word() as u32, word(), word() % 3);
            assert!(sender.rings.has_room());
            sender.rings.publish(|body| {
                body.length_and_place = length | place << PLACE_SHIFT;
                (body.words[0], body.words[1]) = (offset, id);
            });
            match receiver.peek(&imports, &regions) {
                Ok(Some(Message { payload, .. })) => {
                    let (from, to) = (payload.as_ptr().addr(), payload.as_ptr_range().end.addr());
                    assert!(ranges.iter().any(|&(start, len)| start <= from && to <= start + len));
                    assert!(payload.len() <= MAX_MESSAGE);
                    accepted += 1;
                }
                Ok(None) => assert_ne!(id, 1),
                Err(OutOfBounds { .. }) => refused += 1,
            }
            receiver.consume();
        }
        assert!(accepted > 1000 && refused > 1000, "{accepted} accepted, {refused} refused");
    });
}

#[test]
fn a_sender_of_short_collectives_gets_its_cells_back_half_a_ring_at_a_time() {
    connected(2, |[mut sender, mut receiver], _, _| {
        let header = Header { fingerprint: [0; 2], tag: 0 };
        for turn in 0..3 * CELLS {
            let mut sent = 0;
            while sender.rings.has_room() {
                // SAFETY: no byte is read.
                unsafe { sender.publish(&header, 0, Place::Inline(ptr::dangling())) };
                sent += 1;
            }
            let due =
                if turn == 0 { CELLS } else { CELLS / 2 * u32::from(turn % (CELLS / 2) == 0) };
            assert_eq!(sent, due, "turn {turn}");
            assert!(matches!(receiver.peek(&Imports::default(), &Regions::default()), Ok(Some(_))));
            receiver.consume();
        }
    });
}

#[test]
fn bounce_buffers_carry_every_payload_unharmed_in_any_order_of_sending_and_receiving() {
    for ranks in [2, 3, 40] {
        connected(ranks, |mut ends, _, layout| {
            let (bounce_pool, imports) = (layout.bounce_pool_shape(), Imports::default());
            let regions = Regions::default();
            let (mut random, mut in_flight) = (Seeded::new(3), [VecDeque::new(), VecDeque::new()]);
            let mut held = [bounce_pool.buffers; 2];
            for _ in 0..3000 {
                let (end, bytes) = (random.below(2), bounce_pool.buffer_bytes >> random.below(12));
                let endpoint = &mut ends[end];
                assert!(endpoint.bounce_buffers.next(bounce_pool.buffer_bytes + 1).is_none());
                assert_eq!(endpoint.bounce_buffers.next(bytes).is_some(), held[end] > 0);
                if random.below(2) == 0
                    && let Some((number, start)) = endpoint.bounce_buffers.next(bytes)
                {
                    let payload = vec![random.word() as u8; bytes];
                    assert!(endpoint.rings.has_room());
                    endpoint.bounce_buffers.give();
                    // SAFETY: the bounce buffer is long enough, and not inline.
                    unsafe {
                        start.copy_from(payload.as_ptr(), bytes);
                        endpoint.publish(&Header::default(), bytes, Place::BounceBuffer(number));
                    }
                    in_flight[1 - end].push_back(payload);
                    held[end] -= 1;
                } else if let Some(sent) = in_flight[end].pop_front() {
                    assert!(
                        endpoint.peek(&imports, &regions).ok().unwrap().unwrap().payload == sent
                    );
                    endpoint.consume();
                    held[end] += 1;
                }
            }
        });
    }
}

#[test]
fn a_bounce_buffer_that_the_peer_cannot_have_sent_is_refused() {
    connected(3, |[mut sender, mut receiver], _, layout| {
        let most = layout.bounce_pool_shape().buffer_bytes;
        let [theirs, ours] = [&sender, &receiver].map(|end| end.bounce_buffers.next(1).unwrap().0);
        let absent = theirs + layout.bounce_pool_shape().buffers;
        let cases = [(ours, 1), (absent, 1), (theirs, most + 1), (theirs, most), (theirs, most)];
        let admitted = cases.map(|(number, bytes)| {
            // SAFETY: the place is not inline.
            unsafe { sender.publish(&Header::default(), bytes, Place::BounceBuffer(number)) };
            let admitted = receiver.peek(&Imports::default(), &Regions::default()).is_ok();
            receiver.consume();
            admitted
        });
        assert_eq!(admitted, [false, false, false, true, false]);
    });
}

#[test]
fn a_block_is_marked_if_its_sender_asks_and_only_once_it_has_been_read() {
    connected(2, |[mut sender, mut receiver], segments, layout| {
        let (offset, claim) = (layout.first_arena(), Claim { arena: 0, position: 0 });
        let block = segments[0].as_ptr().wrapping_add(offset);
        for (bytes, marked, copies) in [97, 128, 1000]
            .into_iter()
            .flat_map(|bytes| [(bytes, false, true), (bytes, true, false), (bytes, true, true)])
        {
            let mut received = vec![9; bytes + 1];
            // SAFETY: the arena has a line to spare after the payload, and `received` a byte.
            let after = unsafe {
                block.write_bytes(7, bytes + 64);
                sender.publish(&Header::default(), bytes, Place::Arena { claim, offset, marked });
                let payload = receiver
                    .peek(&Imports::default(), &Regions::default())
                    .ok()
                    .unwrap()
                    .unwrap()
                    .payload;
                let payload = ptr::from_ref(payload);
                if !(copies && receiver.copy_and_mark(received.as_mut_ptr())) {
                    assert!(!(copies && marked));
                    received[..bytes].copy_from_slice(&*payload);
                }
                receiver.consume();
                slice::from_raw_parts(block, bytes + 64)
            };
            assert_eq!(received, [vec![7; bytes], vec![9]].concat());
            for (index, &byte) in after.iter().enumerate() {
                assert_eq!(byte == 0, marked && index < bytes && index % 64 == 0, "at {index}");
            }
        }
    });
}
