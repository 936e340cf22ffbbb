//! The data connections that the transports ask for.

use std::{sync::Barrier, thread, time::Duration};

use allfold_test_kit::eventually;
use rustix::io::{read, write};

use crate::{Bootstrap, Cancel, Config, UniqueId};

const TIMEOUT: Duration = Duration::from_secs(30);

#[test]
fn dials_from_one_end_or_both_give_one_connection_per_class() {
    let config = Config { interfaces: "=lo".parse().unwrap(), ..Config::default() };
    for _ in 0..10 {
        let (id, together) = (UniqueId::new(&config).unwrap(), Barrier::new(4));
        let run = |rank: u32| {
            let bootstrap = Bootstrap::join(&id, rank, 4, &config, &Cancel::new()).unwrap();
            let pairs =
                || (0..4).filter(|&peer| peer != rank).flat_map(|p| (0..4).map(move |l| (p, l)));
            together.wait();
            let ours = pairs().filter(|&(peer, class)| class > 1 || (class == 0) == (peer < rank));
            ours.for_each(|(peer, class)| bootstrap.dial(peer, class));
            for (peer, class) in pairs() {
                let (socket, _) = eventually(TIMEOUT, || bootstrap.take_connection(peer, class));
                assert_eq!(write(&socket, &[rank as u8, class]), Ok(2));
                let mut heard = [0; 2];
                eventually(TIMEOUT, || read(&socket, &mut heard).ok());
                assert_eq!(heard, [peer as u8, class]);
                bootstrap.dial(peer, class);
            }
            bootstrap.barrier().unwrap();
            assert!(pairs().all(|(peer, class)| bootstrap.take_connection(peer, class).is_none()));
        };
        thread::scope(|scope| (0..4).for_each(|rank| _ = scope.spawn(move || run(rank))));
    }
}

#[test]
fn what_an_acceptor_sent_before_leaving_is_there_when_the_news_comes() {
    let config = Config { interfaces: "=lo".parse().unwrap(), ..Config::default() };
    for _ in 0..100 {
        let id = UniqueId::new(&config).unwrap();
        let join = |rank| Bootstrap::join(&id, rank, 2, &config, &Cancel::new()).unwrap();
        let (leaver, dialler) = thread::scope(|scope| {
            let other = scope.spawn(|| join(1));
            (join(0), other.join().unwrap())
        });
        // It leaves from a callback, so that the goodbye follows the handshake's verdict at once.
        let weak = leaver.downgrade();
        leaver.on_event(Box::new(move || {
            if let Some(bootstrap) = weak.upgrade()
                && let Some((socket, _)) = bootstrap.take_connection(1, 0)
            {
                assert_eq!(write(&socket, b"x"), Ok(1));
                bootstrap.leave();
            }
        }));
        dialler.dial(0, 0);
        eventually(TIMEOUT, || dialler.has_left(0).then_some(()));
        let (socket, _) = dialler.take_connection(0, 0).expect("the connection was lost");
        assert_eq!(eventually(TIMEOUT, || read(&socket, &mut [0]).ok()), 1);
    }
}

#[test]
fn an_abort_closes_untaken_connections_whether_made_before_or_after() {
    let config = Config { interfaces: "=lo".parse().unwrap(), ..Config::default() };
    let id = UniqueId::new(&config).unwrap();
    let join = |rank| Bootstrap::join(&id, rank, 2, &config, &Cancel::new()).unwrap();
    let (aborter, dialler) = thread::scope(|scope| {
        let other = scope.spawn(|| join(1));
        (join(0), other.join().unwrap())
    });
    let connect = |class| {
        dialler.dial(0, class);
        eventually(TIMEOUT, || dialler.take_connection(0, class)).0
    };
    let before = connect(0);
    aborter.abort();
    for (class, socket) in [(0, before), (1, connect(1))] {
        assert_eq!(eventually(TIMEOUT, || read(&socket, &mut [0]).ok()), 0);
        assert!(!aborter.0.peer_status.connection_waits(1, class));
    }
}
