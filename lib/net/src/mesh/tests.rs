//! Lane connections, which only this crate can ask for.

use std::{sync::Barrier, thread, time::Duration};

use allfold_test_time::eventually;
use rustix::io::{read, write};

use crate::{Cancel, Config, Mesh, UniqueId};

const PATIENCE: Duration = Duration::from_secs(30);

#[test]
fn dials_from_one_end_or_both_give_one_connection_per_lane() {
    let config = Config { interfaces: "=lo".parse().unwrap(), ..Config::default() };
    for _ in 0..10 {
        let (id, together) = (UniqueId::new(&config).unwrap(), Barrier::new(4));
        let run = |rank: u32| {
            let mesh = Mesh::join(&id, rank, 4, &config, &Cancel::new()).unwrap();
            let pairs =
                || (0..4).filter(|&peer| peer != rank).flat_map(|p| (0..4).map(move |l| (p, l)));
            together.wait();
            let ours = pairs().filter(|&(peer, lane)| lane > 1 || (lane == 0) == (peer < rank));
            ours.for_each(|(peer, lane)| mesh.dial(peer, lane));
            for (peer, lane) in pairs() {
                let socket = eventually(PATIENCE, || mesh.take_connection(peer, lane));
                assert_eq!(write(&socket, &[rank as u8, lane]), Ok(2));
                let mut heard = [0; 2];
                eventually(PATIENCE, || read(&socket, &mut heard).ok());
                assert_eq!(heard, [peer as u8, lane]);
                mesh.dial(peer, lane);
            }
            mesh.all_gather(&[]).unwrap();
            assert!(pairs().all(|(peer, lane)| mesh.take_connection(peer, lane).is_none()));
        };
        thread::scope(|scope| (0..4).for_each(|rank| _ = scope.spawn(move || run(rank))));
    }
}

#[test]
fn what_an_acceptor_sent_before_leaving_is_there_when_the_news_comes() {
    let config = Config { interfaces: "=lo".parse().unwrap(), ..Config::default() };
    for _ in 0..100 {
        let id = UniqueId::new(&config).unwrap();
        let join = |rank| Mesh::join(&id, rank, 2, &config, &Cancel::new()).unwrap();
        let (leaver, dialler) = thread::scope(|scope| {
            let other = scope.spawn(|| join(1));
            (join(0), other.join().unwrap())
        });
        // From the callbacks, so that the goodbye is hard on the heels of the verdict.
        let weak = leaver.downgrade();
        leaver.on_event(Box::new(move || {
            if let Some(mesh) = weak.upgrade()
                && let Some(socket) = mesh.take_connection(1, 0)
            {
                assert_eq!(write(&socket, b"x"), Ok(1));
                mesh.leave();
            }
        }));
        dialler.dial(0, 0);
        eventually(PATIENCE, || dialler.has_left(0).then_some(()));
        let socket = dialler.take_connection(0, 0).expect("the connection was lost");
        assert_eq!(eventually(PATIENCE, || read(&socket, &mut [0]).ok()), 1);
    }
}

#[test]
fn an_abort_closes_untaken_connections_whether_made_before_or_after() {
    let config = Config { interfaces: "=lo".parse().unwrap(), ..Config::default() };
    let id = UniqueId::new(&config).unwrap();
    let join = |rank| Mesh::join(&id, rank, 2, &config, &Cancel::new()).unwrap();
    let (aborter, dialler) = thread::scope(|scope| {
        let other = scope.spawn(|| join(1));
        (join(0), other.join().unwrap())
    });
    let connect = |lane| {
        dialler.dial(0, lane);
        eventually(PATIENCE, || dialler.take_connection(0, lane))
    };
    let before = connect(0);
    aborter.abort();
    for (lane, socket) in [(0, before), (1, connect(1))] {
        assert_eq!(eventually(PATIENCE, || read(&socket, &mut [0]).ok()), 0);
        assert!(!aborter.0.board.connection_waits(1, lane));
    }
}
