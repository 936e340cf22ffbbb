//! The thread that mirrors mailboxes between machines.
//!
//! Whatever a kernel posts or credits in its outbox for a remote peer appears in that peer's inbox.
//! The proxy knows nothing of calls, so it serves graph replays too. Credits go from kernel to
//! kernel, so an arriving message always has a free slot, and no queue holds up another.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use allfold_net::{Cause, Header, Lane, Mesh, Outcome, Port, Waiter};

use crate::geometry::Geometry;
use crate::layout::{HEADER_BYTES, Link, QUEUE_CREDIT};
use crate::memory::Pinned;
use crate::status::{fingerprint_of, words_of};
use crate::{Gpu, Result};

/// In a tag beside the queue's number: the header holds a count of consumed messages, not a fingerprint.
const CREDIT: u32 = 1 << 31;
/// Kernels cannot wake a thread, so it polls: at full speed for this long, then ever more slowly.
const EAGER: Duration = Duration::from_millis(2);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// Where a header's pairs of word and flag hold the length.
const LENGTH_WORD: usize = 6;

/// The mailboxes of all remote peers: each one's inbox, then its outbox.
struct Mailboxes {
    memory: Pinned,
    geometry: Geometry,
    peers: Vec<u32>,
    closing: AtomicBool,
}

/// One queue of one mailbox.
#[derive(Clone, Copy)]
struct Queue<'a> {
    mailboxes: &'a Mailboxes,
    start: usize,
    index: u32,
}

impl Mailboxes {
    fn start(&self, position: usize, outgoing: bool) -> usize {
        (2 * position + usize::from(outgoing)) * self.geometry.mailbox_bytes()
    }

    /// The incoming and the outgoing queue with this index.
    fn queues(&self, position: usize, index: u32) -> [Queue<'_>; 2] {
        [false, true].map(|outgoing| Queue {
            mailboxes: self,
            start: self.start(position, outgoing),
            index,
        })
    }
}

impl<'a> Queue<'a> {
    fn credit(self) -> &'a AtomicU32 {
        self.mailboxes
            .memory
            .word(self.start + (Geometry::control(self.index) + QUEUE_CREDIT) as usize)
    }

    fn header(self, message: u32) -> &'a [AtomicU32] {
        let offset = Geometry::control(self.index) + message % 2 * HEADER_BYTES;
        self.mailboxes.memory.words(self.start + offset as usize, HEADER_BYTES as usize / 4)
    }

    /// The header's words, if this message has been posted. Acquiring a flag pairs with the kernel's fence.
    fn posted(self, message: u32) -> Option<[u32; 8]> {
        let header = self.header(message);
        let complete =
            header.chunks(2).all(|pair| pair[1].load(Acquire) == message.wrapping_add(1));
        complete.then(|| std::array::from_fn(|index| header[2 * index].load(Relaxed)))
    }

    /// The first `len` bytes of this message's slot, if it has that many.
    fn slot(self, message: u32, len: usize) -> Option<*mut u8> {
        let slot = self.mailboxes.geometry.slot(self.index, message);
        (len <= slot.len())
            .then(|| self.mailboxes.memory.bytes(self.start + slot.start as usize, len))
    }
}

/// What has been mirrored of one pair of queues.
#[derive(Clone, Copy, Default)]
struct Progress {
    sent: u32,
    received: u32,
    credited: u32,
}

struct Mirror {
    mailboxes: Arc<Mailboxes>,
    port: Port,
    progress: Vec<Vec<Progress>>,
    ready: Vec<u32>,
}

impl Mirror {
    fn run(&mut self) -> Outcome<()> {
        let (mut waiter, mut moved) = (Waiter::new(), Instant::now());
        while !self.port.mesh().has_failed() {
            let closing = self.mailboxes.closing.load(Acquire);
            let (sent, received) = (self.send()?, self.receive()?);
            let flushed = self.port.flush()?;
            if sent || received {
                waiter.reset();
                moved = Instant::now();
            } else if closing && flushed {
                break;
            } else {
                waiter.watch(&mut self.port)?;
                waiter.pause((moved.elapsed().saturating_sub(EAGER) / 16).min(LONGEST_NAP));
            }
        }
        Ok(())
    }

    fn send(&mut self) -> Outcome<bool> {
        let mut moved = false;
        for (position, &peer) in self.mailboxes.peers.iter().enumerate() {
            for (index, progress) in (0..).zip(&mut self.progress[position]) {
                let [_, outgoing] = self.mailboxes.queues(position, index);
                let consumed = outgoing.credit().load(Acquire);
                let credit = Header { fingerprint: [consumed.into(), 0], tag: index | CREDIT };
                if consumed != progress.credited
                    && (self.port.mesh().has_left(peer) || self.port.send(&[peer], &credit, &[])?)
                {
                    (progress.credited, moved) = (consumed, true);
                }
                let Some(words) = outgoing.posted(progress.sent) else { continue };
                let len = words[LENGTH_WORD] as usize;
                let slot =
                    outgoing.slot(progress.sent, len).expect("our kernels keep within their slots");
                let header = Header {
                    fingerprint: fingerprint_of([words[0], words[1], words[2], words[3]]).0,
                    tag: index,
                };
                // SAFETY: the kernel leaves a posted slot alone until the peer's credit arrives.
                let payload = unsafe { std::slice::from_raw_parts(slot, len) };
                if self.port.send(&[peer], &header, payload)? {
                    (progress.sent, moved) = (progress.sent.wrapping_add(1), true);
                }
            }
        }
        Ok(moved)
    }

    fn receive(&mut self) -> Outcome<bool> {
        let mut moved = false;
        self.port.ready_peers(&mut self.ready)?;
        for &peer in &self.ready {
            let Ok(position) = self.mailboxes.peers.binary_search(&peer) else { continue };
            while let Some(message) = self.port.peek(peer)? {
                if deliver(
                    &self.mailboxes,
                    position,
                    &mut self.progress[position],
                    &message.header,
                    message.payload,
                )
                .is_none()
                {
                    let mesh = self.port.mesh();
                    let text =
                        format!("{} sent a GPU message that fits no slot", mesh.describe(peer));
                    return Err(allfold_net::fail(mesh, Cause::Disagreement, peer, text));
                }
                self.port.release(peer)?;
                moved = true;
            }
        }
        Ok(moved)
    }
}

/// Writes a peer's message or credit into its inbox. `None` if it is out of bounds.
fn deliver(
    mailboxes: &Mailboxes,
    position: usize,
    progress: &mut [Progress],
    header: &Header,
    payload: &[u8],
) -> Option<()> {
    let index = header.tag & !CREDIT;
    let received = &mut progress.get_mut(index as usize)?.received;
    let [incoming, _] = mailboxes.queues(position, index);
    if header.tag & CREDIT != 0 {
        incoming.credit().store(header.fingerprint[0] as u32, Release);
        return Some(());
    }
    // SAFETY: the slot holds the payload, and no kernel reads it before the flags below.
    unsafe {
        incoming
            .slot(*received, payload.len())?
            .copy_from_nonoverlapping(payload.as_ptr(), payload.len())
    };
    let words = words_of(allfold_plan::Fingerprint(header.fingerprint)).into_iter().chain([0; 4]);
    for (pair, word) in incoming.header(*received).chunks(2).zip(words) {
        pair[0].store(word, Relaxed);
        pair[1].store(received.wrapping_add(1), Release);
    }
    *received = received.wrapping_add(1);
    Some(())
}

pub(crate) struct Proxy {
    mailboxes: Arc<Mailboxes>,
    mesh: Mesh,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    /// Collective. Fills in the links to `peers`, which are in ascending order.
    pub(crate) fn start(
        mesh: &Mesh,
        gpu: &Gpu,
        geometry: Geometry,
        peers: &[u32],
        links: &mut [Link],
    ) -> Result<Self> {
        let memory = Pinned::new(gpu, 2 * peers.len() * geometry.mailbox_bytes())?;
        let mailboxes = Arc::new(Mailboxes {
            memory,
            geometry,
            peers: peers.to_vec(),
            closing: AtomicBool::new(false),
        });
        for (position, &peer) in peers.iter().enumerate() {
            let address =
                |outgoing| mailboxes.memory.address + mailboxes.start(position, outgoing) as u64;
            links[peer as usize] = Link { inbox: address(false), outbox: address(true) };
        }
        let progress = vec![vec![Progress::default(); geometry.queues() as usize]; peers.len()];
        let port = Port::open(mesh, Lane::Device)?;
        let mut mirror =
            Mirror { mailboxes: Arc::clone(&mailboxes), port, progress, ready: Vec::new() };
        // The port has given any failure to the mesh.
        let thread =
            thread::Builder::new().name("allfold-proxy".into()).spawn(move || drop(mirror.run()));
        let thread = thread
            .map_err(|error| allfold_net::Error::system("start the GPU's proxy thread", error))?;
        Ok(Self { mailboxes, mesh: mesh.clone(), thread: Some(thread) })
    }

    /// Whether the peers' kernels have consumed all that ours posted, so that no credit is still to come.
    pub(crate) fn is_idle(&self) -> bool {
        let mut staying =
            self.mailboxes.peers.iter().enumerate().filter(|&(_, &peer)| !self.mesh.has_left(peer));
        staying.all(|(position, _)| {
            (0..self.mailboxes.geometry.queues()).all(|index| {
                let [incoming, outgoing] = self.mailboxes.queues(position, index);
                outgoing.posted(incoming.credit().load(Acquire)).is_none()
            })
        })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.mailboxes.closing.store(true, Release);
        self.thread.take().map(JoinHandle::join);
    }
}
