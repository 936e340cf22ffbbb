//! The thread that mirrors mailboxes between machines.
//!
//! Whatever a kernel posts or credits in its outbox for a remote peer appears in that peer's inbox.
//! The proxy knows nothing of calls, so it serves graph replays too. Credits go from kernel to
//! kernel, so an arriving message always has a free slot, and no queue holds up another.

mod mailboxes;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use allfold_net::{Cause, Header, Lane, Mesh, Outcome, Port, Waiter};
use allfold_plan::Fingerprint;

use self::mailboxes::Mailboxes;
use crate::geometry::Geometry;
use crate::layout::Link;
use crate::memory::{Pages, Pinned};
use crate::{Gpu, Result, Wait};

/// In a tag beside the queue's number: the header holds a count of consumed messages, not a fingerprint.
const CREDIT: u32 = 1 << 31;
/// Kernels cannot wake a thread, so it polls: at full speed for this long, then ever more slowly.
const EAGER: Duration = Duration::from_millis(2);
const NAP_BETWEEN_CALLS: Duration = Duration::from_millis(1);
const LONGEST_NAP: Duration = Duration::from_millis(16);

/// How long to sleep when nothing has moved for this long.
fn nap(idle: Duration) -> Duration {
    let longest = (idle / 128).clamp(NAP_BETWEEN_CALLS, LONGEST_NAP);
    (idle.saturating_sub(EAGER) / 16).min(longest)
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
    closing: Arc<AtomicBool>,
    port: Port,
    progress: Vec<Vec<Progress>>,
    ready: Vec<u32>,
}

impl Mirror {
    fn run(&mut self) -> Outcome<()> {
        let (mut waiter, mut moved) = (Waiter::new(), Instant::now());
        while !self.port.mesh().has_failed() {
            let closing = self.closing.load(Acquire);
            let (sent, received) = (self.send()?, self.receive()?);
            let flushed = self.port.flush()?;
            if sent || received {
                waiter.reset();
                moved = Instant::now();
            } else if closing && flushed {
                break;
            } else {
                waiter.watch(&mut self.port)?;
                waiter.pause(nap(moved.elapsed()));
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
                let Some((call, len)) = outgoing.posted(progress.sent) else { continue };
                let slot =
                    outgoing.slot(progress.sent, len).expect("our kernels keep within their slots");
                let header = Header { fingerprint: call.0, tag: index };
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
    incoming.post(*received, Fingerprint(header.fingerprint), payload)?;
    *received = received.wrapping_add(1);
    Some(())
}

pub(crate) struct Proxy {
    mailboxes: Arc<Mailboxes>,
    mesh: Mesh,
    closing: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    _pinned: Option<Pinned>,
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
        let pinned = Pinned::new(gpu, Mailboxes::bytes(&geometry, peers.len()))?;
        let mailboxes =
            Mailboxes { memory: Pages::clone(&pinned), geometry, peers: peers.to_vec() };
        for (position, &peer) in peers.iter().enumerate() {
            let address = |outgoing| pinned.address + mailboxes.start(position, outgoing) as u64;
            links[peer as usize] = Link { inbox: address(false), outbox: address(true) };
        }
        Self::mirror(mesh, mailboxes, Some(pinned))
    }

    fn mirror(mesh: &Mesh, mailboxes: Mailboxes, pinned: Option<Pinned>) -> Result<Self> {
        let queues = vec![Progress::default(); mailboxes.geometry.queues() as usize];
        let progress = vec![queues; mailboxes.peers.len()];
        let (mailboxes, closing) = (Arc::new(mailboxes), Arc::new(AtomicBool::new(false)));
        let mut mirror = Mirror {
            mailboxes: Arc::clone(&mailboxes),
            closing: Arc::clone(&closing),
            port: Port::open(mesh, Lane::Device)?,
            progress,
            ready: Vec::new(),
        };
        // The port has given any failure to the mesh.
        let thread =
            thread::Builder::new().name("allfold-proxy".into()).spawn(move || drop(mirror.run()));
        let thread = thread
            .map_err(|error| allfold_net::Error::system("start the GPU's proxy thread", error))?;
        Ok(Self { mailboxes, mesh: mesh.clone(), closing, thread: Some(thread), _pinned: pinned })
    }

    /// For each queue, the oldest message that our kernels posted and the peer's have not consumed.
    pub(crate) fn unconsumed(&self) -> impl Iterator<Item = Wait> {
        let staying =
            self.mailboxes.peers.iter().enumerate().filter(|&(_, &peer)| !self.mesh.has_left(peer));
        staying.flat_map(move |(position, &peer)| {
            (0..self.mailboxes.geometry.queues()).filter_map(move |index| {
                let [incoming, outgoing] = self.mailboxes.queues(position, index);
                let (fingerprint, _) = outgoing.posted(incoming.credit().load(Acquire))?;
                Some(Wait { fingerprint, peer })
            })
        })
    }

    /// Whether the peers' kernels have consumed all that ours posted, so that no credit is still to come.
    pub(crate) fn is_idle(&self) -> bool {
        self.unconsumed().next().is_none()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.closing.store(true, Release);
        self.thread.take().map(JoinHandle::join);
    }
}
