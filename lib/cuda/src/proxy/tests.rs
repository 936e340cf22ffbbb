//! Two proxies on loopback, with the test in the place of their kernels.

use allfold_net::{Cancel, Config, UniqueId};
use allfold_test_time::eventually;

use super::*;
use crate::geometry::Mode;

const PATIENCE: Duration = Duration::from_secs(60);
const CALL: Fingerprint = Fingerprint([7, 9]);

fn pair() -> [Proxy; 2] {
    let mut config = Config::default();
    config.interfaces = "=lo".parse().unwrap();
    config.transports.rdma = false;
    let id = UniqueId::new(&config).unwrap();
    let start = |rank: u32| {
        let mesh = Mesh::join(&id, rank, 2, &config, &Cancel::new()).unwrap();
        let geometry = Geometry::new(Mode::Networked, 2, 16, 8);
        let memory = Pages::new(Mailboxes::bytes(&geometry, 1)).unwrap();
        Proxy::mirror(&mesh, Mailboxes { memory, geometry, peers: vec![1 - rank] }, None).unwrap()
    };
    thread::scope(|scope| {
        [0, 1].map(|rank| scope.spawn(move || start(rank))).map(|it| it.join().unwrap())
    })
}

#[test]
fn messages_and_credits_cross_on_every_queue() {
    let [sender, receiver] = pair();
    for (index, message) in (0..sender.mailboxes.geometry.queues())
        .flat_map(|index| (0..3).map(move |message| (index, message)))
    {
        let ([_, outbox], [inbox, credits]) =
            (sender.mailboxes.queues(0, index), receiver.mailboxes.queues(0, index));
        let len = [0, 1, sender.mailboxes.geometry.slot(index, message).len()][message as usize];
        let payload: Vec<u8> = (index..).take(len).map(|count| (count % 251) as u8).collect();
        outbox.post(message, CALL, &payload).unwrap();
        assert_eq!(eventually(PATIENCE, || inbox.posted(message)), (CALL, len));
        // SAFETY: the message is posted, and stays until it is credited.
        let arrived = unsafe { std::slice::from_raw_parts(inbox.slot(message, len).unwrap(), len) };
        assert!(arrived == payload);
        assert!(!sender.is_idle());
        credits.credit().store(message + 1, Release);
        eventually(PATIENCE, || sender.is_idle().then_some(()));
    }
}

#[test]
fn an_unconsumed_message_names_its_call_and_peer_until_that_leaves() {
    let [sender, receiver] = pair();
    sender.mailboxes.queues(0, 1)[1].post(0, CALL, b"late").unwrap();
    eventually(PATIENCE, || receiver.mailboxes.queues(0, 1)[0].posted(0));
    assert!(sender.unconsumed().eq([Wait { fingerprint: CALL, peer: 1 }]));
    receiver.mesh.leave();
    eventually(PATIENCE, || sender.is_idle().then_some(()));
}

#[test]
fn a_message_that_fits_no_slot_is_refused() {
    let [proxy, _peer] = pair();
    let (mailboxes, queues) = (&proxy.mailboxes, proxy.mailboxes.geometry.queues());
    let mut progress = vec![Progress::default(); queues as usize];
    let mut delivers = |tag, len| {
        deliver(mailboxes, 0, &mut progress, &Header { fingerprint: CALL.0, tag }, &vec![0; len])
            .is_some()
    };
    let fits = mailboxes.geometry.slot(0, 0).len();
    assert!(!delivers(queues, 0) && !delivers(queues | CREDIT, 0) && !delivers(0, fits + 1));
    assert!(delivers(0, fits));
}

#[test]
fn an_idle_proxy_takes_under_a_twentieth_of_a_core() {
    let proxies = pair();
    let run_time = |proxy: &Proxy| {
        let thread =
            std::os::unix::thread::JoinHandleExt::as_pthread_t(proxy.thread.as_ref().unwrap());
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: the thread is running, and the pointers are to values of the right types.
        unsafe {
            assert_eq!(libc::pthread_getcpuclockid(thread, &mut clock), 0);
            assert_eq!(libc::clock_gettime(clock, &mut time), 0);
        }
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    };
    thread::sleep(Duration::from_secs(5));
    let used = run_time(&proxies[0]);
    assert!(used < Duration::from_millis(250), "{used:?}");
}

/// In a virtual machine a wake-up can cost 100 µs, and a rank may have several communicators.
#[test]
fn an_idle_proxy_wakes_seldom() {
    let times = std::iter::successors(Some(2 * EAGER), |&idle| Some(idle + nap(idle)));
    let wake_ups = times.take_while(|&idle| idle < Duration::from_secs(5)).count();
    assert!(wake_ups < 800, "{wake_ups}");
}
