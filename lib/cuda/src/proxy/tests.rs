//! Proxies on loopback, with the test in the place of their kernels.
//!
//! They talk over TCP, or over RDMA where `tests/rdma/in-guest` asks for that.

use std::sync::atomic::Ordering::Acquire;
use std::thread;
use std::time::Duration;

use allfold_bootstrap::{Cancel, Config, Transports, UniqueId, wire};
use allfold_plan::Fingerprint;
use allfold_test_kit::eventually;
use allfold_transport::Message;

use super::mailboxes::{Mailboxes, Posted};
use super::receiver::OVERFLOW_BYTES;
use super::signal::{Grant, SLOTS, Signal};
use super::stripe::Peer;
use super::*;
use crate::geometry::{Geometry, NETWORK_MESSAGE};
use crate::layout::QUEUE_PROXIED_SLOTS;

const PATIENCE: Duration = Duration::from_secs(60);
const CALL: Fingerprint = Fingerprint([7, 9]);
/// Each queue is a channel of its own. The last two are for sends and receives.
const QUEUES: u32 = 6;
const SENDS: u32 = 4;
const FULL: usize = NETWORK_MESSAGE as usize;

fn over_rdma() -> bool {
    std::env::var("ALLFOLD_TRANSPORT").is_ok_and(|transport| transport == "rdma")
}

fn arena(bytes: usize) -> Result<Arena> {
    let pages = Pages::new(bytes)?;
    Ok(Arena {
        address: (pages.bytes(0, 0) as u64).into(),
        storage: Storage::Host(pages),
        memory: None,
    })
}

struct End {
    proxy: Proxy,
    connector: Connector,
    /// The peer that the test talks to.
    peer: u32,
}

/// A proxy of three stripes for each rank, given the ranks' hosts. Its overflow buffers are pinned
/// at once if `pins`, and else never.
fn ends<const RANKS: usize>(hosts: [u32; RANKS], pins: bool) -> [End; RANKS] {
    let mut config = Config::default();
    config.interfaces = "=lo".parse().unwrap();
    config.transports = Transports { tcp: !over_rdma(), rdma: over_rdma(), ..config.transports };
    let (id, ranks) = (UniqueId::new(&config).unwrap(), RANKS as u32);
    let open = |rank: usize| {
        let mut config = config.clone();
        config.host_id = Some(hosts[rank].to_string());
        let bootstrap = Bootstrap::join(&id, rank as u32, ranks, &config, &Cancel::new()).unwrap();
        let pin = || -> Pin {
            Box::new(move |_, arena| {
                if pins {
                    arena.address.set(arena.pages().bytes(0, 0) as u64).unwrap();
                }
            })
        };
        let proxy =
            Proxy::with_memory(&bootstrap, [SENDS, QUEUES], Some(3), Box::new(arena), None, &pin);
        let proxy = proxy.unwrap();
        End { connector: proxy.connector(), proxy, peer: u32::from(rank == 0) }
    };
    thread::scope(|scope| {
        let threads = std::array::from_fn(|rank| scope.spawn(move || open(rank)));
        threads.map(|thread| thread.join().unwrap())
    })
}

fn pair() -> [End; 2] {
    ends([0, 1], true)
}

fn payload(queue: u32, message: u32, len: usize) -> Vec<u8> {
    let period: Vec<_> = (queue + message..).take(251).map(|count| (count % 251) as u8).collect();
    let mut payload = period.repeat(len / 251 + 1);
    payload.truncate(len);
    payload
}

impl End {
    /// Does what a launch does.
    fn launch(&mut self, queue: u32, sends: bool, bytes: usize) {
        let need = Need { peer: self.peer, queue, channel: queue, sends, bytes };
        self.connector.provide(&[need]).unwrap();
    }

    /// Finds them as a kernel does.
    fn mailboxes(&self) -> Mailboxes {
        let address = self.proxy.shared.directory.long_word(8 * self.peer as usize).load(Acquire);
        let within = |arena: &Arc<Arena>| {
            let offset = address.checked_sub(*arena.address.get()?)? as usize;
            (offset < arena.pages().len())
                .then(|| arena.pages().part(offset, Mailboxes::bytes(QUEUES)))
        };
        Mailboxes(lock(&self.proxy.shared.arenas).iter().find_map(within).unwrap())
    }

    fn ring(&self, queue: u32) {
        let desks = &self.proxy.shared.desks;
        desks[(queue + (self.proxy.bootstrap.rank() ^ self.peer)) as usize % desks.len()]
            .doorbell(self.peer as usize)
            .store(1, Release);
    }

    fn post(&mut self, queue: u32, message: u32, len: usize) {
        self.launch(queue, true, len);
        let mailboxes = self.mailboxes();
        let slots = (Geometry::control(queue) + QUEUE_PROXIED_SLOTS) as usize;
        let pair = mailboxes.0.long_word(slots).load(Acquire);
        let address = (pair & !63) + (u64::from(message % 2) << (pair % 64));
        // SAFETY: the slot is as long, and has been credited.
        unsafe { (address as *mut u8).copy_from(payload(queue, message, len).as_ptr(), len) };
        mailboxes.queues(queue)[1].post(message, Posted { call: CALL, address, len: len as u32 });
        self.ring(queue);
    }

    fn delivered(&self, queue: u32) -> u32 {
        self.mailboxes().queues(queue)[0].credit().load(Acquire)
    }

    /// Posts a message, and waits until a kernel could end.
    fn send(&mut self, queue: u32, message: u32, len: usize) {
        self.post(queue, message, len);
        eventually(PATIENCE, || (self.delivered(queue) > message).then_some(()));
    }

    fn receive(&mut self, queue: u32, message: u32, len: usize) {
        self.launch(queue, false, len);
        self.ring(queue);
        let mailboxes = self.mailboxes();
        let [inbox, outbox] = mailboxes.queues(queue);
        let posted = eventually(PATIENCE, || inbox.posted(message));
        assert_eq!((posted.call, posted.len as usize), (CALL, len));
        // SAFETY: the message is posted, and stays until it is credited.
        let found = unsafe { std::slice::from_raw_parts(posted.address as *const u8, len) };
        assert!(found == payload(queue, message, len));
        outbox.credit().store(message + 1, Release);
        self.ring(queue);
    }

    fn held_bytes(&self) -> usize {
        lock(&self.proxy.shared.arenas).iter().map(|arena| arena.pages().len()).sum()
    }

    /// Ends the proxy, and gives the bytes that it and its transport have copied.
    fn copied_bytes(mut self) -> usize {
        let copied = self.proxy.close();
        assert_eq!(self.proxy.bootstrap.failure(), None);
        copied as usize
    }
}

#[test]
fn messages_cross_on_every_queue_while_its_buffers_grow() {
    let [mut sender, mut receiver] = pair();
    for queue in 0..QUEUES {
        for (message, len) in (0..).zip([0, 1, 20_000, 5, FULL, FULL, FULL, 1]) {
            receiver.launch(queue, false, len);
            sender.send(queue, message, len);
            receiver.receive(queue, message, len);
        }
    }
}

#[test]
fn a_collective_waits_for_its_receivers_launch_and_is_then_two_long_messages_ahead() {
    let [mut sender, mut receiver] = pair();
    sender.post(0, 0, FULL);
    thread::sleep(Duration::from_millis(50));
    assert_eq!(sender.delivered(0), 0);
    receiver.launch(0, false, FULL);
    sender.send(0, 1, FULL);
    sender.post(0, 2, FULL);
    thread::sleep(Duration::from_millis(50));
    assert_eq!(sender.delivered(0), SLOTS);
    (0..3).for_each(|message| receiver.receive(0, message, FULL));
}

#[test]
fn short_messages_share_a_buffer_and_its_credit() {
    let [mut sender, mut receiver] = pair();
    receiver.launch(0, false, 8);
    for burst in (0..1500).step_by(250) {
        (burst..burst + 250).for_each(|message| sender.send(0, message, 8));
        (burst..burst + 250).for_each(|message| receiver.receive(0, message, 8));
    }
}

#[test]
fn only_the_peers_in_use_get_memory() {
    let mut ends = ends([0, 1, 0, 2], true);
    let at_first = ends[3].held_bytes();
    for (from, to) in [(0, 1), (1, 2), (2, 1), (1, 0)] {
        (ends[from].peer, ends[to].peer) = (to as u32, from as u32);
        for queue in 0..SENDS {
            let len = FULL - 10 * from - to;
            ends[to].launch(queue, false, len);
            ends[from].send(queue, 0, len);
            ends[to].receive(queue, 0, len);
        }
    }
    assert!(at_first < 2 << 20 && ends[3].held_bytes() == at_first);
    assert!(ends[1].held_bytes() >= 4 * SENDS as usize * 2 * FULL);
    assert_eq!(ends[1].proxy.shared.directory.long_word(8 * 3).load(Acquire), 0);
}

#[test]
fn sends_run_over_8_mib_ahead_of_their_receives_and_hold_up_no_other_queue() {
    let [mut sender, mut receiver] = pair();
    // Five of these just miss fitting a buffer, so they leave the most of it unused.
    let (len, mut ahead) = (FULL * 4 / 5 + 64, 0);
    while ahead as usize * len < 8 << 20 {
        sender.send(SENDS, ahead, len);
        ahead += 1;
    }
    // The first queue has the same stripe.
    for other in [1, 2] {
        receiver.launch(other, false, len);
        (0..SLOTS).for_each(|message| sender.send(other, message, len));
        (0..SLOTS).for_each(|message| receiver.receive(other, message, len));
    }
    (0..ahead).for_each(|message| receiver.receive(SENDS, message, len));
}

#[test]
fn early_sends_take_no_more_than_their_limit() {
    let [mut sender, mut receiver] = pair();
    let limit = (OVERFLOW_BYTES / FULL) as u32;
    (0..limit).for_each(|message| sender.send(SENDS, message, FULL));
    // The last buffer may end beyond the limit.
    let mut posted = limit;
    while sender.delivered(SENDS) == posted {
        sender.post(SENDS, posted, FULL);
        posted += 1;
        assert!(posted <= limit + 4);
        thread::sleep(Duration::from_millis(300));
    }
    (0..posted).for_each(|message| receiver.receive(SENDS, message, FULL));
}

/// Sends `count` messages of full length on a collective's queue, one by one, and as many on a
/// point-to-point queue in bursts of ten. Gives what each end has copied.
fn copies(pins: bool, count: u32) -> [usize; 2] {
    let [mut sender, mut receiver] = ends([0, 1], pins);
    receiver.launch(0, false, FULL);
    for message in 0..count {
        sender.send(0, message, FULL);
        receiver.receive(0, message, FULL);
        sender.send(SENDS, message, FULL);
        if message % 10 == 9 {
            (message - 9..=message).for_each(|message| receiver.receive(SENDS, message, FULL));
        }
    }
    [sender, receiver].map(End::copied_bytes)
}

#[test]
fn no_payload_is_copied_over_rdma_and_only_the_kernel_copies_over_tcp() {
    let [by_sender, by_receiver] = copies(true, 20);
    // The grants of a few buffers are copied, and TCP reads 4 KiB ahead with each header.
    let most = 1024 + if over_rdma() { 0 } else { 40 * 4288 };
    println!("of {} bytes the ends copied {by_sender} and {by_receiver}", 40 * FULL);
    assert!(by_sender == 0 && by_receiver <= most);
}

#[test]
fn early_sends_are_copied_while_their_buffer_is_not_pinned() {
    let [by_sender, by_receiver] = copies(false, 10);
    assert_eq!((by_sender, by_receiver / FULL), (0, 10));
}

#[test]
fn early_sends_of_any_length_survive_a_receiver_that_stops_and_starts() {
    for pins in [true, false] {
        let [mut sender, mut receiver] = ends([0, 1], pins);
        let len =
            |message: u32| (message as usize * 104_729 % (FULL + 1)) >> ((message + 4) % 5 * 4);
        let mut received = 0;
        for message in 0..200 {
            sender.send(SENDS, message, len(message));
            while received <= message && (message == 0 || message % 64 >= 50 || message == 199) {
                receiver.receive(SENDS, received, len(received));
                received += 1;
            }
        }
    }
}

#[test]
fn what_was_delivered_arrives_after_its_sender_has_left() {
    let [mut sender, mut receiver] = pair();
    (0..40).for_each(|message| sender.send(SENDS, message, 1000));
    sender.proxy.bootstrap.leave();
    drop(sender);
    eventually(PATIENCE, || receiver.proxy.bootstrap.has_left(0).then_some(()));
    (0..40).for_each(|message| receiver.receive(SENDS, message, 1000));
    assert!(!receiver.proxy.bootstrap.has_failed());
}

#[test]
fn a_signal_that_breaks_the_protocol_is_refused() {
    let [ours, theirs] = pair();
    let (mut peer, memory) = (Peer::default(), Arc::new(arena(PAGE as usize).unwrap()));
    let worker = thread::scope(|scope| {
        let open = |end: &End| Worker::open(&end.proxy.bootstrap, TrafficClass::OneSided).unwrap();
        let theirs = theirs.proxy.bootstrap.clone();
        scope.spawn(move || Worker::open(&theirs, TrafficClass::OneSided).unwrap());
        open(&ours)
    });
    let mut link = Link::new(worker, &ours.proxy.shared, Box::new(|_, _| {}));
    let pair = Buffer { arena: Arc::clone(&memory), offset: 1024, bytes: 2048 };
    peer.receiver.open(1, pair, None, &mut link).unwrap();
    let mut takes = |signal: Signal, payload: &[u8]| {
        peer.take(1, Message { header: signal.into(), payload }, [SENDS, QUEUES]).is_some()
    };
    for (queue, offset, len, fits) in [
        (1, 1024, 1024, true),
        (1, 2048 + 64, 0, true),
        (QUEUES, 1024, 1, false),
        (0, 1024, 1, false),
        (SENDS, 1024, 1, false),
        (1, 1024, 1025, false),
        (1, 1024 + 8, 1, false),
        (1, 960, 1, false),
        (1, 3072, 0, false),
    ] {
        // SAFETY: it has no bytes.
        let payload = unsafe { std::slice::from_raw_parts(memory.pages().bytes(offset, 0), 0) };
        assert_eq!(takes(Signal::Data { queue, call: CALL, len }, payload), fits, "{offset} {len}");
    }
    assert!(!takes(Signal::Credit { queue: 0, consumed: 1 }, &[]), "nothing has been sent");
    let region = link.registered.region(&memory, &mut link.worker).unwrap();
    let of_our_own = wire::encode(&Grant { region, offset: 0, bytes: 64 });
    assert!(!takes(Signal::Buffers { queue: 0 }, &of_our_own) && !takes(Signal::Overflow, &[]));
    assert!(takes(Signal::Request { len: 1 }, &[]) && !takes(Signal::Request { len: 1 }, &[]));
}

#[test]
fn an_idle_proxy_takes_under_a_fiftieth_of_a_core_and_a_doorbell_alone_wakes_it() {
    let [mut sender, mut receiver] = pair();
    receiver.launch(0, false, 8);
    sender.send(0, 0, 8);
    let run_time = |thread: &JoinHandle<()>| {
        let thread = std::os::unix::thread::JoinHandleExt::as_pthread_t(thread);
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: the thread is running, and the pointers are to values of the right types.
        unsafe {
            assert_eq!(libc::pthread_getcpuclockid(thread, &mut clock), 0);
            assert_eq!(libc::clock_gettime(clock, &mut time), 0);
        }
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    };
    let used = |end: &End| end.proxy.threads.iter().map(run_time).sum::<Duration>();
    let before = used(&sender);
    thread::sleep(Duration::from_secs(5));
    let used = used(&sender) - before;
    assert!(used < Duration::from_millis(100), "{used:?}");
    sender.send(0, 1, 8);
}

/// In a virtual machine a wake-up can cost 100 µs.
#[test]
fn an_idle_lookout_wakes_seldom() {
    let times = std::iter::successors(Some(2 * stripe::HOT), |&idle| Some(idle + nap(idle)));
    let wake_ups = times.take_while(|&idle| idle < Duration::from_secs(5)).count();
    assert!(wake_ups < 900, "{wake_ups}");
}
