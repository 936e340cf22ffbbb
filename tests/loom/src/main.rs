//! Runs the library's own ring and doorbell under loom, which tries the interleavings and the stale
//! reads that the memory model allows, and stops at a data race, a deadlock or a failed assertion.
//!
//! The two files are compiled in by path, so nothing else of the library is built.

#[path = "../../../lib/transport/src/shm/doorbell.rs"]
mod doorbell;
mod kernel;
#[expect(
    dead_code,
    reason = "prefetching is no part of the protocol, and two cells get their credit one by one"
)]
#[path = "../../../lib/transport/src/shm/ring.rs"]
mod ring;
mod sync;

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Instant,
};

use doorbell::Sleep;
use kernel::Alarm;
use loom::thread;
use ring::{Ring, RingPair};
use sync::{AtomicU32, CELLS, Guarded, Ordering};

/// The shared memory of two ranks. Each field is by owner.
#[derive(Default)]
struct Domain {
    rings: [Ring; 2],
    alarms: [Alarm; 2],
    /// A block for each cell.
    arenas: [[Guarded<u32>; CELLS as usize]; 2],
    /// The buffer of a zero-copy send, whose owner may overwrite it while it is read.
    buffer: AtomicU32,
}

// SAFETY: loom checks every access to an arena.
unsafe impl Sync for Domain {}

struct Rank<'a> {
    domain: &'a Domain,
    own: usize,
    rings: RingPair<'a>,
    sleep: Sleep,
    owes_wake: bool,
}

impl Rank<'_> {
    /// As the library does: at once if the peer is seen to sleep, else before the next wait.
    fn owe_wake(&mut self) {
        self.owes_wake = true;
        if self.domain.alarms[1 - self.own].doorbell.has_sleepers() {
            self.wake_peer();
        }
    }

    fn wake_peer(&mut self) {
        if std::mem::take(&mut self.owes_wake) {
            self.domain.alarms[1 - self.own].ring();
        }
    }

    fn wait_for(&mut self, mut attempt: impl FnMut(&mut RingPair) -> bool) {
        if !attempt(&mut self.rings) {
            self.wake_peer();
            self.domain.alarms[self.own].wait_for(self.sleep, || attempt(&mut self.rings));
        }
    }

    /// Sends `value` both in a cell and in the block that the cell points to.
    fn send(&mut self, value: u32) {
        self.wait_for(|rings| rings.has_room());
        let block = (self.rings.sent() % CELLS) as usize;
        // SAFETY: loom checks the access.
        self.domain.arenas[self.own][block].with_mut(|block| unsafe { *block = value });
        self.rings.publish(|body| (body.tag, body.words[0]) = (value, block as u64));
        self.owe_wake();
    }

    fn receive(&mut self, expected: u32) {
        let mut cell = None;
        self.wait_for(|rings| {
            // SAFETY: loom checks the access.
            cell = rings.front(|body| unsafe { *body });
            cell.is_some()
        });
        let body = cell.unwrap();
        // SAFETY: loom checks the access.
        let block = self.domain.arenas[1 - self.own][body.words[0] as usize]
            .with(|block| unsafe { *block });
        assert_eq!((body.tag, block), (expected, expected));
        self.rings.consume();
        self.owe_wake();
    }
}

fn two_ranks(sleep: Sleep, programs: [fn(&mut Rank); 2]) {
    let domain = Arc::new(Domain::default());
    let run = move |domain: &Domain, own: usize| {
        // SAFETY: the rings are new, and the other rank takes them the other way round.
        let rings = unsafe { RingPair::new(&domain.rings[own], &domain.rings[1 - own]) };
        let mut rank = Rank { domain, own, rings, sleep, owes_wake: false };
        programs[own](&mut rank);
        rank.wake_peer();
    };
    let shared = Arc::clone(&domain);
    let other = thread::spawn(move || run(&shared, 1));
    run(&domain, 0);
    other.join().unwrap();
}

/// The sender runs out of cells, and both ends sleep.
fn a_stream_wraps_the_ring(sleep: Sleep) {
    two_ranks(
        sleep,
        [
            |rank| (0..=CELLS).for_each(|value| rank.send(value)),
            |rank| (0..=CELLS).for_each(|value| rank.receive(value)),
        ],
    );
}

/// Cells and blocks are reused on the credit that the answers carry.
fn ranks_exchange() {
    let exchange = |rank: &mut Rank| {
        for value in 0..=CELLS {
            rank.send(value);
            rank.receive(value);
        }
    };
    two_ranks(Sleep::Futex, [exchange; 2]);
}

/// A zero-copy sender sleeps until its send is complete, and then overwrites the buffer.
fn a_zero_copy_send_completes() {
    let sender = |rank: &mut Rank| {
        rank.send(7);
        rank.wait_for(|rings| {
            rings.refresh();
            rings.outstanding() == 0
        });
        // SAFETY: loom checks the access.
        rank.domain.arenas[0][0].with_mut(|block| unsafe { *block = 8 });
    };
    two_ranks(Sleep::Futex, [sender, |rank| rank.receive(7)]);
}

/// A zero-copy sender gives up and overwrites the buffer. The receiver never trusts the new value.
fn a_zero_copy_send_is_revoked() {
    let sender = |rank: &mut Rank| {
        rank.rings.revoke();
        rank.domain.buffer.store(1, Ordering::Relaxed);
    };
    let receiver = |rank: &mut Rank| {
        let value = rank.domain.buffer.load(Ordering::Relaxed);
        assert!(rank.rings.is_revoked() || value == 0);
    };
    two_ranks(Sleep::Futex, [sender, receiver]);
}

/// Two threads sleep on one doorbell until a third, such as the control thread, reports a failure.
fn threads_share_a_doorbell(sleeps: [Sleep; 2]) {
    let shared = Arc::new((Alarm::default(), AtomicU32::new(0)));
    let sleepers = sleeps.map(|sleep| {
        let shared = Arc::clone(&shared);
        thread::spawn(move || shared.0.wait_for(sleep, || shared.1.load(Ordering::Relaxed) == 1))
    });
    shared.1.store(1, Ordering::Relaxed);
    shared.0.ring();
    sleepers.into_iter().for_each(|sleeper| sleeper.join().unwrap());
}

/// `preemptions` bounds how often a thread that could go on is switched out.
fn check(name: &str, preemptions: Option<usize>, model: fn()) {
    static EXECUTIONS: AtomicU64 = AtomicU64::new(0);
    let (mut builder, start) = (loom::model::Builder::new(), Instant::now());
    builder.preemption_bound = preemptions;
    builder.check(move || {
        EXECUTIONS.fetch_add(1, Ordering::Relaxed);
        model();
    });
    println!(
        "ok: {name} ({} executions, {:.1?})",
        EXECUTIONS.swap(0, Ordering::Relaxed),
        start.elapsed()
    );
}

fn main() {
    check("a zero-copy send is revoked", None, a_zero_copy_send_is_revoked);
    check("a zero-copy send completes", Some(3), a_zero_copy_send_completes);
    check("two threads in futex waits", Some(3), || threads_share_a_doorbell([Sleep::Futex; 2]));
    check("threads in a futex wait and in poll", Some(3), || {
        threads_share_a_doorbell([Sleep::Futex, Sleep::Poll])
    });
    check("a stream, with futex waits", Some(2), || a_stream_wraps_the_ring(Sleep::Futex));
    check("a stream, with poll", Some(2), || a_stream_wraps_the_ring(Sleep::Poll));
    check("an exchange", Some(1), ranks_exchange);
}
