//! Executors on real transports, with threads for ranks.

mod collectives;
mod faults;
mod point_to_point;
mod resources;
mod timing;
mod zero_copy;

use std::{
    panic, ptr, slice,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use allfold_bootstrap::{Bootstrap, Cancel, Cause, Config, UniqueId};
use allfold_fold::{DataType, Operator};
use allfold_plan::{Call, Kind, Scalar};
use allfold_test_kit::eventually;

use super::{Awaited, Executor, Ticket};

/// Small, so that calls of modest size reach the streaming stores.
const CACHE_BYTES: usize = 2 << 20;
/// A job that takes longer has hung, and is failed.
const PATIENCE: Duration = Duration::from_secs(120);

/// Placements give each rank's domain: shared memory within one, TCP between them.
const TWO_RANKS: [&[u32]; 2] = [&[0, 0], &[0, 1]];
const THREE_RANKS: [&[u32]; 3] = [&[0, 0, 0], &[0, 1, 2], &[0, 0, 1]];

struct Rank {
    rank: u32,
    ranks: u32,
    bootstrap: Bootstrap,
    executor: Executor,
}

impl Rank {
    /// The tests' buffers outlive their calls, which is all that the executor asks.
    fn run(&self, call: &Call) -> allfold_transport::Outcome<()> {
        // SAFETY: see above.
        unsafe { self.executor.run(call) }
    }

    fn start(&self, call: &Call) -> (&Executor, Ticket) {
        // SAFETY: as for `run`.
        let ticket = unsafe { self.executor.start(call) }.unwrap();
        self.executor.test(ticket).unwrap();
        (&self.executor, ticket)
    }

    /// Returns once this rank's executor, driven by another thread, has begun a long wait.
    fn until_stuck(&self) -> allfold_plan::Wait {
        eventually(PATIENCE, || self.executor.waits().first().map(|(wait, _)| *wait))
    }
}

impl Executor {
    /// Gives every pending operation a turn, and says whether this one has finished.
    fn test(&self, ticket: Ticket) -> allfold_transport::Outcome<bool> {
        let mut failed = None;
        let ended = awaited(&[(self, ticket)]).test(&mut |_, failure| failed = Some(failure));
        failed.map_or(Ok(ended), Err)
    }
}

fn awaited<'a>(operations: &[(&'a Executor, Ticket)]) -> Awaited<&'a Executor> {
    Awaited::new(operations.into())
}

fn finish(operations: &[(&Executor, Ticket)]) {
    assert!(awaited(operations).wait(&mut || false, &mut |_, failure| panic!("{failure:?}")));
}

fn join(domains: &[u32]) -> Vec<Rank> {
    join_with(domains, |bootstrap| {
        let executor = Executor::open(&bootstrap, Some(CACHE_BYTES), false).unwrap();
        Rank { rank: bootstrap.rank(), ranks: bootstrap.size(), executor, bootstrap }
    })
}

fn join_with<T: Send>(domains: &[u32], open: impl Fn(Bootstrap) -> T + Sync) -> Vec<T> {
    let mut config = Config::default();
    config.interfaces = "=lo".parse().unwrap();
    config.transports.rdma = false;
    config.join_timeout = Some(PATIENCE);
    let (id, ranks) = (UniqueId::new(&config).unwrap(), domains.len() as u32);
    thread::scope(|scope| {
        let threads = (0..).zip(domains).map(|(rank, domain)| {
            let (id, open, mut config) = (&id, &open, config.clone());
            config.host_id = Some(format!("domain{domain}"));
            scope.spawn(move || {
                open(Bootstrap::join(id, rank, ranks, &config, &Cancel::new()).unwrap())
            })
        });
        threads.collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs `body` on a thread per rank. Each leaves when it is done, whatever the others are doing.
fn job(domains: &[u32], body: impl Fn(Rank) + Sync) {
    let ranks = join(domains);
    let bootstraps: Vec<_> = ranks.iter().map(|rank| rank.bootstrap.downgrade()).collect();
    let (running, all_done) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let spawn = |rank| {
            let (body, running) = (&body, running.clone());
            scope.spawn(move || {
                let _running = running;
                body(rank);
            })
        };
        let threads: Vec<_> = ranks.into_iter().map(spawn).collect();
        drop(running);
        let hung = all_done.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout);
        for bootstrap in
            bootstraps.iter().filter(|_| hung).filter_map(|bootstrap| bootstrap.upgrade())
        {
            bootstrap.blame(Cause::Timeout, bootstrap.rank(), "the test hung".into());
        }
        for thread in threads {
            thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
        }
        assert!(!hung, "the job on {domains:?} hung");
    });
}

/// Bytes on the heap, or from the allocator so that they can be sent with no copy.
struct Buffer {
    start: *mut u8,
    len: usize,
    heap: Option<Vec<u8>>,
}

impl Buffer {
    fn new(contents: &[u8], zero_copy: bool) -> Self {
        let mut heap = (!zero_copy).then(|| contents.to_vec());
        let start = match &mut heap {
            Some(heap) => heap.as_mut_ptr(),
            None => allfold_transport::allocate(contents.len()).unwrap().as_ptr(),
        };
        // SAFETY: the memory is new, and as long as `contents`.
        unsafe { start.copy_from(contents.as_ptr(), contents.len()) };
        Self { start, len: contents.len(), heap }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the buffer owns them, and the tests look only between calls.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }

    fn fill(&self, byte: u8) {
        // SAFETY: as above.
        unsafe { self.start.write_bytes(byte, self.len) };
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: no call uses the buffer any more.
        assert_eq!(unsafe { allfold_transport::free(self.start) }, self.heap.is_none());
    }
}

/// A call on all the bytes of one buffer, in place. `rank` is its root or peer.
fn on_bytes(kind: Kind, buffer: &Buffer, rank: u32) -> Call {
    Call {
        kind,
        input: buffer.start,
        output: buffer.start,
        count: buffer.len,
        rank,
        ..Call::BARRIER
    }
}

/// Bytes in which no shift goes unnoticed, made faster than random ones.
fn pattern(bytes: usize, seed: u64) -> Vec<u8> {
    const PRIME: usize = 4099;
    let mut pattern = allfold_fold::reference::sample(DataType::Uint8, bytes.min(PRIME), seed)
        .repeat(bytes.div_ceil(PRIME));
    pattern.truncate(bytes);
    pattern
}
