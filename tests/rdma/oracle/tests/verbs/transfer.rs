//! Transfers between a queue pair of ours and one that the `ibverbs` crate made.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ibverbs::{CompletionQueue, ibv_qp_type, ibv_wc, ibv_wc_opcode};

use crate::verbs::{
    Access, Address, Completion, CompletionQueues, Device, Memory, MemoryRegion, Path, QueuePair,
    QueuePairInfo, Remote, Transfer,
};

const BYTES: usize = 1 << 17;

/// Nothing, inline sizes and their neighbours, one packet, and many.
const LENGTHS: [usize; 7] = [0, 1, 188, 189, 4096, 4097, BYTES - 3];

struct Ends<'a> {
    queues: Arc<CompletionQueues>,
    ours: QueuePair,
    our_memory: MemoryRegion,
    theirs: ibverbs::QueuePair<'a>,
    their_memory: ibverbs::MemoryRegion<u8>,
    their_queue: &'a CompletionQueue<'a>,
}

fn connected(test: impl FnOnce(Ends<'_>)) {
    let list = ibverbs::devices().expect("run this through tests/rdma/rdma-vm");
    let listed = list.get(0).expect("no device: run this through tests/rdma/rdma-vm");
    let context = listed.open().unwrap();
    let entry = context.gid_table().last().unwrap();
    let (queue, domain) = (context.create_cq(16, 0).unwrap(), context.alloc_pd().unwrap());
    let mut builder = domain.create_qp(&queue, &queue, ibv_qp_type::IBV_QPT_RC);
    builder.allow_remote_rw().set_gid_index(entry.gid_index).set_timeout(20);
    let prepared = builder.build().unwrap();

    // SAFETY: every GID is 16 bytes.
    let address = Address { gid: unsafe { ibverbs_sys::ibv_gid::from(entry.gid).raw }, lid: 0 };
    let gid_index = entry.gid_index as u8;
    let path = Path {
        port: 1,
        gid_index,
        address,
        partition_index: 0,
        service_level: 0,
        traffic_class: 0,
        timeout: 20,
        retries: 6,
    };
    let device = Device::open(listed.name().unwrap().to_str().unwrap()).unwrap();
    let queues = CompletionQueues::new(&device).unwrap();
    let mut ours = QueuePair::new(&queues, path, 4, 0).unwrap();
    let access = Access { is_exposed: true, is_relaxed: true };
    let endpoint = prepared.endpoint();
    ours.connect(&QueuePairInfo { number: endpoint.num, ..ours.info() }).unwrap();
    let num = ours.info().number;
    test(Ends {
        queues,
        ours,
        our_memory: MemoryRegion::new(&device, &Memory::new(BYTES).unwrap(), access).unwrap(),
        theirs: prepared.handshake(ibverbs::QueuePairEndpoint { num, ..endpoint }).unwrap(),
        their_memory: domain.allocate(BYTES).unwrap(),
        their_queue: &queue,
    });
}

fn eventually<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match poll() {
            Some(value) => return value,
            None => assert!(start.elapsed() < Duration::from_secs(60), "no completion"),
        }
        std::thread::yield_now();
    }
}

impl Ends<'_> {
    fn their_completion(&self) -> ibv_wc {
        let done = eventually(|| {
            self.their_queue.poll(&mut [ibv_wc::default()]).unwrap().first().copied()
        });
        assert_eq!(done.error(), None);
        done
    }

    fn their_remote(&self) -> Remote {
        Remote { address: self.their_memory.as_ptr() as u64, key: self.their_memory.rkey().key }
    }

    fn is_readable(&self, milliseconds: i32) -> bool {
        let mut entry =
            libc::pollfd { fd: self.queues.descriptor(), events: libc::POLLIN, revents: 0 };
        // SAFETY: one valid entry.
        unsafe { libc::poll(&mut entry, 1, milliseconds) == 1 }
    }
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| 1 + ((index + length) % 251) as u8).collect()
}

#[test]
fn our_writes_land_in_their_memory_with_their_immediates() {
    connected(|mut ends| {
        for length in LENGTHS {
            let immediate = 0x0102_0000 + length as u32;
            ends.their_memory.fill(0);
            // SAFETY: the memory is left alone until the completion.
            unsafe { ends.theirs.post_receive(&mut ends.their_memory, 0..1, 0) }.unwrap();
            ends.our_memory.get_mut(1..1 + length).copy_from_slice(&pattern(length));
            let remote = Some(ends.their_remote().at(2));
            ends.ours
                .post(
                    None,
                    Transfer { region: &ends.our_memory, range: 1..1 + length, remote },
                    immediate,
                )
                .unwrap();

            let done = ends.their_completion();
            assert_eq!(done.opcode(), ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM);
            assert_eq!(done.imm_data().map(u32::from_be), Some(immediate));
            assert_eq!(
                ends.their_memory[..length + 3],
                [&[0, 0], &pattern(length)[..], &[0]].concat()
            );
            assert_eq!(eventually(|| ends.ours.poll().unwrap()), Completion::Sent);
        }
    });
}

#[test]
fn their_sends_land_in_our_memory_and_wake_us() {
    connected(|mut ends| {
        for length in LENGTHS {
            ends.ours.expect(&ends.our_memory, 3..BYTES).unwrap();
            ends.queues.arm().unwrap();
            assert!(!ends.is_readable(0));

            ends.their_memory[..length].copy_from_slice(&pattern(length));
            // SAFETY: the memory is left alone until the completion.
            unsafe { ends.theirs.post_send(&mut ends.their_memory, 0..length, 0) }.unwrap();
            assert!(ends.is_readable(60_000));
            assert!(matches!(ends.ours.poll().unwrap(), Some(Completion::Received(_))));
            assert_eq!(ends.our_memory.get(3..3 + length), pattern(length));
            ends.their_completion();
        }
    });
}

#[test]
fn our_reads_fetch_their_memory() {
    connected(|mut ends| {
        ends.their_memory[..5000].copy_from_slice(&pattern(5000));
        let remote = Some(ends.their_remote());
        ends.ours
            .access(Transfer { region: &ends.our_memory, range: 7..5007, remote }, true)
            .unwrap();
        assert_eq!(eventually(|| ends.ours.poll().unwrap()), Completion::Sent);
        assert_eq!(ends.our_memory.get(7..5007), pattern(5000));
    });
}

#[test]
fn a_write_past_their_memory_is_an_error() {
    connected(|mut ends| {
        // SAFETY: the memory is not touched again.
        unsafe { ends.theirs.post_receive(&mut ends.their_memory, 0..1, 0) }.unwrap();
        let remote = Some(ends.their_remote().at(BYTES - 1));
        ends.ours
            .post(None, Transfer { region: &ends.our_memory, range: 0..1000, remote }, 0)
            .unwrap();
        let error = eventually(|| ends.ours.poll().transpose()).unwrap_err();
        assert!(error.to_string().contains("remote access error"), "{error}");
    });
}
