//! Workers whose connection the test has made on loopback.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use allfold_bootstrap::{Bootstrap, Cancel, Config, Outflow, TrafficClass, UniqueId};
use allfold_os::Descriptor;
use allfold_test_kit::eventually;

use crate::{Header, Outcome, Payload, Worker, checksum::MISMATCH};

const PATIENCE: Duration = Duration::from_secs(30);
const HEADER: Header = Header { fingerprint: [3, 4], tag: 5 };

fn connection() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0]
}

/// Two ranks' workers. Rank 0's stream reaches rank 1 with this bit flipped.
fn relayed_workers(bit: usize) -> [Worker; 2] {
    let ([sending, mut from], [mut to, receiving]) = (connection(), connection());
    thread::spawn(move || {
        let (mut buffer, mut passed) = ([0; 4096], 0);
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if (passed..passed + count).contains(&(bit / 8)) {
                buffer[bit / 8 - passed] ^= 1 << (bit % 8);
            }
            passed += count;
            _ = to.write_all(&buffer[..count]);
        }
    });
    workers(TrafficClass::Collective, [sending, receiving])
}

/// Two ranks' workers, each with its end of a connection that leads from rank 0 to rank 1.
fn workers(class: TrafficClass, [sending, receiving]: [TcpStream; 2]) -> [Worker; 2] {
    let mut config = Config::default();
    config.interfaces = "=lo".parse().unwrap();
    config.transports.rdma = false;
    let id = UniqueId::new(&config).unwrap();
    let open = |rank: u32, socket: TcpStream| {
        let mut config = config.clone();
        config.host_id = Some(rank.to_string());
        let bootstrap = Bootstrap::join(&id, rank, 2, &config, &Cancel::new()).unwrap();
        let mut worker = Worker::open(&bootstrap, class).unwrap();
        socket.set_nonblocking(true).unwrap();
        worker.router.tcp = super::Tcp::new(&bootstrap, class, Vec::new());
        worker.router.tcp.adopt(1 - rank, Descriptor::adopt(socket.into()).unwrap());
        worker
    };
    thread::scope(|scope| {
        let receiver = scope.spawn(|| open(1, receiving));
        [open(0, sending), receiver.join().unwrap()]
    })
}

/// One try to get a message from rank 0, either past the worker's buffers or through them.
fn take(worker: &mut Worker, directly: bool, payload: &mut [u8]) -> Outcome<bool> {
    if !directly {
        return Ok(worker.peek(0)?.inspect(|it| payload.copy_from_slice(it.payload)).is_some());
    }
    let (start, bytes) = (payload.as_mut_ptr(), payload.len());
    // SAFETY: the length is checked, and every try passes the same buffer.
    let received = unsafe {
        worker.receive(0, start, false, |_, envelope| {
            assert_eq!((envelope.header, envelope.bytes), (HEADER, bytes));
            Ok(())
        })
    };
    Ok(received?.is_some())
}

#[test]
fn a_flipped_bit_fails_both_ranks_and_names_them() {
    let sent: Vec<_> = (0..200_000_u32).map(|index| (index % 251) as u8).collect();
    // In the fingerprint, the length, each checksum, and early and late in the payload.
    for byte in [0, 21, 25, 30, 1000, 199_000] {
        for directly in [false, true] {
            let [mut sender, mut receiver] = relayed_workers(8 * byte + byte % 8);
            assert!(sender.send(&[1], &HEADER, Payload::transient(&sent)).unwrap().is_some());
            let mut payload = vec![0; sent.len()];
            let failure = eventually(PATIENCE, || {
                _ = sender.flush();
                take(&mut receiver, directly, &mut payload).map(|got| assert!(!got)).err()
            });
            let link = format!("rank 1 lost its link to {}", receiver.bootstrap().describe(0));
            assert_eq!(failure.message, format!("{link}: {MISMATCH}"));
            assert_eq!(eventually(PATIENCE, || sender.bootstrap().failure()), *failure);
        }
    }
}

#[test]
fn short_messages_on_a_one_way_connection_are_not_acknowledged_one_by_one() {
    let ends = connection();
    ends[0].set_nodelay(true).unwrap();
    let sending = Descriptor::adopt(ends[0].try_clone().unwrap().into()).unwrap();
    let [mut sender, mut receiver] = workers(TrafficClass::PointToPoint, ends);
    for _ in 0..2 {
        let is_unacknowledged_once_read = |_: &u32| {
            assert!(sender.send(&[1], &HEADER, Payload::transient(&[7; 8])).unwrap().is_some());
            eventually(PATIENCE, || take(&mut receiver, true, &mut [0; 8]).unwrap().then_some(()));
            Outflow::of(&sending).is_in_transit()
        };
        let delayed = (0..2000).filter(is_unacknowledged_once_read).count();
        assert!(delayed > 500, "{delayed} of 2000");
        // A pause with an acknowledgement owed makes the kernel forget.
        assert!(sender.send(&[1], &HEADER, Payload::transient(&[7; 8])).unwrap().is_some());
        eventually(PATIENCE, || (!Outflow::of(&sending).is_in_transit()).then_some(()));
        assert!(take(&mut receiver, true, &mut [0; 8]).unwrap());
    }
}
