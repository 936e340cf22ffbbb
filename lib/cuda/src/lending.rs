//! Registered buffers, which peers' kernels read in place of a copy in their mailboxes.
//!
//! Registering is local. The owner asks each peer to map the buffer, and learns its address there.
//! Only then does a call lend it, by sending that address in a message's header. A peer needs no
//! agreement to borrow, so ranks may register different buffers, or none.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use allfold_net::Mesh;
use bytemuck::{Pod, Zeroable};

use crate::layout::WAYS;
use crate::memory::{self, Handle, Import};
use crate::{Gpu, Result};

const MAP: u8 = 8;
const MAPPED: u8 = 9;
const UNMAP: u8 = 10;
/// How long registering waits for the peers' mappings. Those that come later still count.
const PATIENCE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Notice {
    id: u64,
    /// To map: the buffer's offset in its allocation. Mapped: its address, or 0 if that failed.
    address: u64,
    handle: Handle,
}

type Handler = fn(Arc<Lending>, u32, Notice);

struct Buffer {
    id: u64,
    start: u64,
    bytes: u64,
    /// Its start as each peer sees it, or 0.
    at_peers: [u64; WAYS as usize],
    unanswered: u32,
    /// A graph may lend it at any later time.
    captured: bool,
}

#[derive(Default)]
struct Book {
    lent: Vec<Buffer>,
    /// Buffers that are no longer lent, but that queued calls may still have peers read.
    retired: Vec<u64>,
    next_id: u64,
    /// By owner and id; `None` while it is being mapped.
    borrowed: HashMap<(u32, u64), Option<Import>>,
}

pub(crate) struct Lending {
    gpu: Gpu,
    mesh: Mesh,
    book: Mutex<Book>,
    answered: Condvar,
}

impl Lending {
    /// For at most [`WAYS`] ranks whose GPUs all map each other.
    pub(crate) fn start(gpu: &Gpu, mesh: &Mesh) -> Arc<Self> {
        let lending = Arc::new(Self {
            gpu: gpu.clone(),
            mesh: mesh.clone(),
            book: Mutex::default(),
            answered: Condvar::new(),
        });
        let handlers: [(u8, Handler); 3] =
            [(MAP, Self::map), (MAPPED, Self::mapped), (UNMAP, Self::unmap)];
        for (topic, handle) in handlers {
            let lending = Arc::downgrade(&lending);
            let handler = move |peer, bytes: &[u8]| {
                if let (Some(lending), Ok(notice)) =
                    (lending.upgrade(), bytemuck::try_pod_read_unaligned(bytes))
                {
                    handle(lending, peer, notice);
                }
            };
            mesh.on_notice(topic, Box::new(handler));
        }
        lending
    }

    fn book(&self) -> MutexGuard<'_, Book> {
        self.book.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn other_processes(&self) -> impl Iterator<Item = u32> {
        (0..self.mesh.size()).filter(|&peer| !self.mesh.peer(peer).same_process)
    }

    /// A notice that is lost means only that a buffer is copied, or stays mapped until the end.
    fn notify(&self, peer: u32, topic: u8, notice: Notice) {
        let _ = self.mesh.notify(peer, topic, bytemuck::bytes_of(&notice));
    }

    /// Does nothing for memory that cannot be exported: pinned, managed, pooled or virtual.
    pub(crate) fn register(&self, start: u64, bytes: u64) -> Result<()> {
        let _inside = self.gpu.enter()?;
        let (mut base, mut len) = (0, 0);
        // SAFETY: the pointers are to locals.
        let found = unsafe { self.gpu.driver.allocation_of(&mut base, &mut len, start) };
        let handle = found.and_then(|()| memory::export(&self.gpu, base));
        let Some(handle) = handle.ok().filter(|_| bytes <= base + len as u64 - start) else {
            tracing::info!("peers cannot map the buffer at {start:#x}, so calls will copy it");
            return Ok(());
        };
        let mut book = self.book();
        let id = book.next_id;
        book.next_id += 1;
        let mut buffer = Buffer {
            id,
            start,
            bytes,
            at_peers: [start; WAYS as usize],
            unanswered: 0,
            captured: false,
        };
        for peer in self.other_processes() {
            buffer.at_peers[peer as usize] = 0;
            buffer.unanswered += 1;
        }
        book.lent.push(buffer);
        drop(book);
        self.other_processes()
            .for_each(|peer| self.notify(peer, MAP, Notice { id, address: start - base, handle }));
        let unanswered = |book: &mut Book| {
            book.lent.iter().any(|buffer| buffer.id == id && buffer.unanswered > 0)
        };
        drop(self.answered.wait_timeout_while(self.book(), PATIENCE, unanswered));
        Ok(())
    }

    pub(crate) fn deregister(&self, start: u64) {
        let mut book = self.book();
        let Some(index) = book.lent.iter().rposition(|buffer| buffer.start == start) else {
            return;
        };
        let buffer = book.lent.remove(index);
        book.retired.extend((!buffer.captured).then_some(buffer.id));
    }

    /// Lets the peers unmap what has been deregistered. No call may be queued, and none may have failed.
    pub(crate) fn unmap_retired(&self) {
        let retired = std::mem::take(&mut self.book().retired);
        for id in retired {
            self.other_processes()
                .for_each(|peer| self.notify(peer, UNMAP, Notice { id, ..Notice::zeroed() }));
        }
    }

    /// Where each peer sees these bytes, or 0.
    pub(crate) fn at_peers(&self, start: u64, bytes: u64, captured: bool) -> [u64; WAYS as usize] {
        let mut book = self.book();
        let holds = |buffer: &&mut Buffer| {
            buffer.start <= start && start + bytes <= buffer.start + buffer.bytes
        };
        let Some(buffer) = book.lent.iter_mut().find(holds) else { return Default::default() };
        buffer.captured |= captured;
        buffer.at_peers.map(|at| if at == 0 { 0 } else { at + (start - buffer.start) })
    }

    /// The driver may wait for running kernels, which the control thread must never do.
    fn aside(work: impl FnOnce() + Send + 'static) {
        let _ = thread::Builder::new().name("allfold-mapper".into()).spawn(work);
    }

    fn map(self: Arc<Self>, owner: u32, notice: Notice) {
        self.book().borrowed.insert((owner, notice.id), None);
        Self::aside(move || {
            let mut import = Import::new(&self.gpu, notice.handle).ok();
            let address = import.as_ref().map_or(0, |import| import.address + notice.address);
            if let Some(entry) = self.book().borrowed.get_mut(&(owner, notice.id)) {
                *entry = import.take();
            }
            self.notify(owner, MAPPED, Notice { address, ..notice });
        });
    }

    fn mapped(self: Arc<Self>, peer: u32, notice: Notice) {
        if let Some(buffer) = self.book().lent.iter_mut().find(|buffer| buffer.id == notice.id) {
            buffer.at_peers[peer as usize] = notice.address;
            buffer.unanswered = buffer.unanswered.saturating_sub(1);
        }
        self.answered.notify_all();
    }

    fn unmap(self: Arc<Self>, owner: u32, notice: Notice) {
        let import = self.book().borrowed.remove(&(owner, notice.id));
        Self::aside(move || drop(import));
    }
}
