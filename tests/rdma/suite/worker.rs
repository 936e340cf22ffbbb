//! Workers as the host executor and the GPU's proxy use them, with both ends on one thread.

use std::{
    slice,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use allfold_bootstrap::{Bootstrap, Cancel, Config, TrafficClass, Transports, UniqueId, wire};
use allfold_os::SharedMemory;
use allfold_test_kit::{Placement, Program, Rng};
use allfold_transport::{Header, MAX_MESSAGE, Message, Payload, Region, Waiter, Worker};

use crate::host::{limit_locked_memory, pinned_bytes};

const PATIENCE: Duration = Duration::from_secs(120);

fn workers() -> [Worker; 2] {
    let mut config = Config::default();
    config.transports = Transports { shm: false, tcp: false, rdma: true, plugin: false };
    config.interfaces = "=lo".parse().unwrap();
    let (id, config) = (&UniqueId::new(&config).unwrap(), &config);
    let open = |rank| {
        Worker::open(&Bootstrap::join(id, rank, 2, config, &Cancel::new())?, TrafficClass::Device)
    };
    thread::scope(|scope| {
        [0, 1].map(|rank| scope.spawn(move || open(rank))).map(|it| it.join().unwrap().unwrap())
    })
}

fn message(number: usize, bytes: usize) -> (Header, Vec<u8>) {
    let period: Vec<u8> = (0..251).map(|index| (index + 7 * number) as u8).collect();
    let mut payload = period.repeat(bytes / 251 + 1);
    payload.truncate(bytes);
    (Header { fingerprint: [number as u64, !(bytes as u64)], tag: !(number as u32) }, payload)
}

fn send(worker: &mut Worker, header: &Header, payload: &[u8]) -> bool {
    let peer = 1 - worker.bootstrap().rank();
    worker.send(&[peer], header, Payload::transient(payload)).unwrap().is_some()
}

fn until(worker: &mut Worker, mut done: impl FnMut(&mut Worker) -> bool) {
    let (mut waiter, start) = (Waiter::new(), Instant::now());
    while !done(worker) {
        assert!(start.elapsed() < PATIENCE, "the connection is stuck");
        waiter.watch(worker).unwrap();
        waiter.pause(Duration::MAX);
    }
}

/// Sends messages of these lengths in both directions at once, taking turns at random.
fn exchange(workers: &mut [Worker; 2], lengths: &[usize]) {
    let messages: Vec<_> =
        (0..).zip(lengths).map(|(number, &bytes)| message(number, bytes)).collect();
    let (mut sent, mut received) = ([0; 2], [0; 2]);
    let (mut random, start) = (Rng::with_seed(3), Instant::now());
    while received != [messages.len(); 2] {
        assert!(start.elapsed() < PATIENCE, "stuck after {sent:?} sent and {received:?} received");
        let end = random.usize(..2);
        let worker = &mut workers[end];
        for (header, payload) in messages[sent[end]..].iter().take(random.usize(..60)) {
            if !send(worker, header, payload) {
                break;
            }
            sent[end] += 1;
        }
        let check = |_, got: Message<'_>| {
            let (header, payload) = &messages[received[end]];
            assert!(got.header == *header && got.payload == payload, "message {}", received[end]);
            received[end] += 1;
            Ok(())
        };
        if random.usize(..2) == 0 {
            worker.poll(check).unwrap();
        }
        thread::yield_now();
    }
}

/// Lengths next to those at which a message stops being inline, one record, or fit for a ring.
fn awkward_lengths() -> Vec<usize> {
    let (mut random, edges) = (Rng::with_seed(1), [1, 156, 32_704, 65_408, 1 << 17]);
    let mut lengths = vec![8; 200];
    lengths.extend((0..60).map(|_| random.choice(edges).unwrap() + random.usize(..3) - 1));
    lengths.extend([MAX_MESSAGE, 0, MAX_MESSAGE - 1, 700_000, 5, MAX_MESSAGE, 900_000]);
    lengths.extend((0..200).map(|_| random.usize(..3000)));
    lengths
}

#[test]
fn messages_of_every_length_arrive_in_order_with_and_without_wide_rings() {
    const NARROW: usize = 2 * (264 << 10);
    const WIDE: usize = 4 * (2 * MAX_MESSAGE + 4096);
    let program = Program::new(|rank| {
        let limited = rank.argument == "limited";
        if limited {
            limit_locked_memory(8 << 20);
        }
        let mut workers = workers();
        assert_eq!(pinned_bytes(), 0, "a connection costs nothing until it is used");
        exchange(&mut workers, &[0, 60_000]);
        assert_eq!(pinned_bytes(), NARROW);
        exchange(&mut workers, &awkward_lengths());
        assert_eq!(pinned_bytes(), if limited { NARROW } else { NARROW + WIDE });
        drop(workers);
        assert_eq!(pinned_bytes(), 0);
    });
    for way in ["unlimited", "limited"] {
        program.launch(Placement::Network, 1, way).run();
    }
}

#[test]
fn a_connection_holds_four_messages_for_a_receiver_that_is_not_looking() {
    let [mut sender, mut receiver] = workers();
    // The first round finds no wide ring, and the later ones find it used to different places.
    for lengths in [[1 << 19; 4], [MAX_MESSAGE, 0, MAX_MESSAGE, 0], [70_000, 1 << 20, 900_000, 1]] {
        let messages = [0, 1, 2, 3].map(|number| message(number, lengths[number]));
        for (header, payload) in &messages {
            until(&mut sender, |worker| send(worker, header, payload));
        }
        for (header, payload) in &messages {
            until(&mut receiver, |worker| {
                sender.flush().is_ok() && worker.peek(0).unwrap().is_some()
            });
            let got = receiver.peek(0).unwrap().unwrap();
            assert!(got.header == *header && got.payload == payload);
            receiver.release(0).unwrap();
        }
    }
}

#[test]
fn a_first_message_is_delivered_without_its_receiver_and_outlives_its_sender() {
    let ([mut sender, mut receiver], (header, payload)) = (workers(), message(1, 100_000));
    assert!(send(&mut sender, &header, &payload));
    until(&mut sender, |worker| worker.flush().unwrap());
    drop(sender);
    until(&mut receiver, |worker| worker.bootstrap().has_left(0));
    until(&mut receiver, |worker| worker.peek(0).unwrap().is_some());
    assert!(receiver.peek(0).unwrap().unwrap().payload == payload);
    receiver.release(0).unwrap();
    assert!(receiver.flush().unwrap() && receiver.probe(0).unwrap().is_none());
    assert_eq!(receiver.peek(0).unwrap_err().culprit, 0);
}

const REGION_BYTES: usize = 2 * MAX_MESSAGE;

/// Registers new memory, and gives its region and its bytes, which last as long as the worker.
fn region(worker: &mut Worker) -> (Region, &'static mut [u8]) {
    let memory = Arc::new(SharedMemory::new(REGION_BYTES).unwrap());
    // SAFETY: the worker keeps the memory, and the tests look only while no put is under way.
    let bytes = unsafe { slice::from_raw_parts_mut(memory.as_ptr(), REGION_BYTES) };
    (worker.register(&memory).unwrap(), bytes)
}

#[test]
fn a_put_lands_in_order_and_is_copied_only_if_too_little_may_be_locked() {
    let program = Program::new(|rank| {
        let limited = rank.argument == "limited";
        if limited {
            limit_locked_memory(8 << 20);
        }
        let [mut sender, mut receiver] = workers();
        let ((ours, source), (theirs, target)) = (region(&mut sender), region(&mut receiver));
        source.copy_from_slice(&message(1, REGION_BYTES).1);
        let (mut expected, lengths) = (vec![0; REGION_BYTES], [0, 1, 188, 32_705, MAX_MESSAGE]);
        // More puts than the connection has records.
        let lengths = lengths.into_iter().chain([100; 40]);
        for (number, bytes) in lengths.clone().enumerate() {
            let (signal, at, mut token) = (message(number, 0).0, 1001 * number, None);
            let (from, to) = (ours.slice(number, bytes).unwrap(), theirs.slice(at, bytes).unwrap());
            until(&mut sender, |worker| send(worker, &Header::default(), &[]));
            until(&mut sender, |worker| {
                // SAFETY: neither slice is touched until the put has arrived.
                token = unsafe { worker.put(&signal, from, to) }.unwrap();
                token.is_some()
            });
            for header in [Header::default(), signal] {
                until(&mut receiver, |it| sender.flush().is_ok() && it.peek(0).unwrap().is_some());
                let got = receiver.peek(0).unwrap().unwrap();
                assert_eq!(got.header, header);
                assert!(header != signal || std::ptr::eq(got.payload, &target[at..][..bytes]));
                receiver.release(0).unwrap();
            }
            until(&mut sender, |worker| worker.is_complete(token.unwrap()).unwrap());
            expected[at..][..bytes].copy_from_slice(&source[number..][..bytes]);
        }
        assert!(*target == expected);
        let total = lengths.sum::<usize>() as u64;
        for copied in [sender.copied_bytes(), receiver.copied_bytes()] {
            assert!(if limited { copied >= total } else { copied == 0 }, "{copied} of {total}");
        }
        drop((sender, receiver));
        assert_eq!(pinned_bytes(), 0);
    });
    for way in ["unlimited", "limited"] {
        program.launch(Placement::Network, 1, way).run();
    }
}

#[test]
fn a_put_beyond_the_registered_memory_fails_the_job_and_writes_nothing() {
    // The device refuses the first put, and the receiver the second, which has to be copied.
    for (has_key, words) in [(true, "remote access error"), (false, "outside the registered")] {
        let [mut sender, mut receiver] = workers();
        let ((ours, source), (theirs, target)) = (region(&mut sender), region(&mut receiver));
        source.fill(7);
        type Keys = (u64, u16, [u32; 16]);
        let (owner, index, bytes, key): (u32, u32, usize, Option<Keys>) =
            wire::decode(&wire::encode(&theirs)).unwrap();
        let overstated = wire::encode(&(owner, index, bytes + 1, key.filter(|_| has_key)));
        let to = wire::decode::<Region>(&overstated).unwrap().slice(bytes - 99, 100).unwrap();
        let from = ours.slice(0, 100).unwrap();
        until(&mut sender, |it| {
            // SAFETY: nothing else uses either slice.
            !matches!(unsafe { it.put(&Header::default(), from, to) }, Ok(None))
        });
        until(&mut sender, |worker| worker.flush().is_err() || receiver.probe(0).is_err());
        let failures = [&sender, &receiver].map(|worker| worker.bootstrap().failure());
        assert!(failures.iter().flatten().any(|it| it.message.contains(words)), "{failures:?}");
        assert!(*target == vec![0; REGION_BYTES]);
    }
}

#[test]
fn a_long_message_from_the_allocators_memory_is_not_copied_by_its_sender() {
    let ([mut sender, mut receiver], (header, payload)) = (workers(), message(1, MAX_MESSAGE));
    let start = allfold_transport::allocate(MAX_MESSAGE).unwrap();
    // SAFETY: the allocation is this long, and is freed last.
    let ours = unsafe { slice::from_raw_parts_mut(start.as_ptr(), MAX_MESSAGE) };
    ours.copy_from_slice(&payload);
    // The first finds no connection, and the second no wide ring.
    let copied = [0; 4].map(|_| {
        let before = sender.copied_bytes();
        // SAFETY: the bytes never change.
        let stable = unsafe { Payload::stable(ours) };
        until(&mut sender, |it| it.send(&[1], &header, stable).unwrap().is_some());
        until(&mut receiver, |it| sender.flush().is_ok() && it.peek(0).unwrap().is_some());
        assert!(receiver.peek(0).unwrap().unwrap().payload == payload);
        receiver.release(0).unwrap();
        until(&mut sender, |it| receiver.flush().is_ok() && it.flush().unwrap());
        sender.copied_bytes() - before
    });
    assert_eq!(copied[2..], [0, 0]);
    let pinned = pinned_bytes();
    // SAFETY: nothing uses it any more.
    assert!(unsafe { allfold_transport::free(start.as_ptr()) });
    assert!(pinned_bytes() + MAX_MESSAGE <= pinned);
}

/// A sleeper that missed its event would be saved by its timeout, and only be slow.
#[test]
fn every_arrival_wakes_a_sleeper() {
    const ROUNDS: u32 = 100;
    let play = |worker: &mut Worker| {
        let (rank, start) = (worker.bootstrap().rank(), Instant::now());
        for _ in 0..ROUNDS {
            for turn in 0..2 {
                if turn == rank {
                    thread::sleep(Duration::from_millis(5));
                    assert!(send(worker, &Header::default(), &[]));
                    until(worker, |worker| worker.flush().unwrap());
                } else {
                    until(worker, |worker| worker.peek(turn).unwrap().is_some());
                    worker.release(turn).unwrap();
                }
            }
        }
        start.elapsed() / ROUNDS
    };
    let [mut first, mut second] = workers();
    let round = thread::scope(|scope| (scope.spawn(|| play(&mut first)), play(&mut second)).1);
    assert!(round < Duration::from_millis(95), "a round took {round:?}");
}
