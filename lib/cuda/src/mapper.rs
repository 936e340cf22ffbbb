//! Getting memory mapped by ranks of this machine while the communicator runs.
//!
//! The owner sends a descriptor, and each peer answers with the address at which its kernels find
//! the memory. The driver is called on a thread of its own, which starts when first needed: the
//! control thread must never wait for the driver's locks.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use allfold_bootstrap::{Bootstrap, Topic};
use allfold_os::{Descriptor, SharedMemory, spawn_background};
use serde::{Deserialize, Serialize};

use crate::memory::{Pinned, Region};
use crate::virtual_memory::Physical;
use crate::{Error, Gpu, Result, lock};

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Notice {
    /// From the owner, with the memory's descriptor.
    Map { id: u64, on_device: bool, bytes: usize },
    /// The peer's answer. The address is 0 if the peer could not map the memory.
    Mapped { id: u64, address: u64 },
    /// From the owner: the peer's kernels will not read the memory again.
    Unmap { id: u64 },
}

/// Memory that peers can be asked to map.
pub(crate) enum Shareable<'a> {
    Device(&'a Physical),
    Host(&'a SharedMemory),
}

/// What the thread keeps mapped, by owner and id.
pub(crate) type Mapped = HashMap<(u32, u64), Region>;
type Job = Box<dyn FnOnce(&mut Mapped) + Send>;
/// Gets a peer and its address, on the control thread.
type OnMapped = Arc<dyn Fn(u32, u64) + Send + Sync>;

#[derive(Default)]
struct Book {
    next_id: u64,
    unanswered: HashMap<(u32, u64), OnMapped>,
    thread: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
    closed: bool,
}

pub(crate) struct Mapper {
    pub gpu: Gpu,
    pub bootstrap: Bootstrap,
    book: Mutex<Book>,
}

impl Mapper {
    pub(crate) fn start(gpu: &Gpu, bootstrap: &Bootstrap) -> Arc<Self> {
        let mapper = Arc::new(Self {
            gpu: gpu.clone(),
            bootstrap: bootstrap.clone(),
            book: Mutex::default(),
        });
        let weak = Arc::downgrade(&mapper);
        bootstrap.on_notice_with(Topic::GpuMapping, move |peer, notice, file| {
            if let Some(mapper) = weak.upgrade() {
                mapper.receive(peer, notice, file);
            }
        });
        mapper
    }

    /// Asks peers to map memory, and returns its id. It stays mapped there until it is withdrawn or
    /// their communicator ends, whatever becomes of this process.
    pub(crate) fn offer(
        &self,
        peers: impl Iterator<Item = u32>,
        memory: Shareable<'_>,
        on_mapped: impl Fn(u32, u64) + Send + Sync + 'static,
    ) -> Result<u64> {
        let exported;
        let (on_device, bytes, file) = match memory {
            Shareable::Device(physical) => {
                exported = physical.export()?;
                (true, physical.bytes, exported.as_fd())
            }
            Shareable::Host(shared) => {
                (false, shared.len(), shared.descriptor().expect("its maker offers it"))
            }
        };
        let on_mapped: OnMapped = Arc::new(on_mapped);
        let id = {
            let mut book = lock(&self.book);
            book.next_id += 1;
            book.next_id
        };
        let notice = Notice::Map { id, on_device, bytes };
        for peer in peers {
            lock(&self.book).unanswered.insert((peer, id), Arc::clone(&on_mapped));
            if self.bootstrap.notify_with(peer, Topic::GpuMapping, &notice, file).is_err() {
                self.answered(peer, id, 0);
            }
        }
        Ok(id)
    }

    /// Lets a peer unmap memory that its kernels will not read again.
    pub(crate) fn withdraw(&self, peer: u32, id: u64) {
        self.notify(peer, Notice::Unmap { id });
    }

    /// Runs a job on the thread, after the earlier ones. False if there is no thread for it.
    pub(crate) fn run(&self, job: impl FnOnce(&mut Mapped) + Send + 'static) -> bool {
        let mut book = lock(&self.book);
        if book.thread.is_none() && !book.closed {
            let (jobs, queue) = mpsc::channel::<Job>();
            let work = move || {
                let mut mapped = Mapped::new();
                queue.into_iter().for_each(|job| job(&mut mapped));
            };
            book.thread =
                spawn_background("allfold-mapper", work).ok().map(|thread| (jobs, thread));
        }
        book.thread.as_ref().is_some_and(|(jobs, _)| jobs.send(Box::new(job)).is_ok())
    }

    /// Like [`Self::run`], and waits for the job's result.
    pub(crate) fn run_now(
        &self,
        job: impl FnOnce(&mut Mapped) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (tell, result) = mpsc::channel();
        self.run(move |mapped| drop(tell.send(job(mapped))));
        result.recv().unwrap_or_else(|_| Err(Error::Unavailable("cannot start a thread".into())))
    }

    /// Unmaps everything. No kernel of this communicator may be running.
    pub(crate) fn close(&self) {
        let thread = {
            let mut book = lock(&self.book);
            book.closed = true;
            book.thread.take()
        };
        if let Some((jobs, thread)) = thread {
            drop(jobs);
            let _ = thread.join();
        }
    }

    /// A notice is lost only when a rank has left, and then nothing depends on it.
    fn notify(&self, peer: u32, notice: Notice) {
        let _ = self.bootstrap.notify(peer, Topic::GpuMapping, &notice);
    }

    fn answered(&self, peer: u32, id: u64, address: u64) {
        let on_mapped = lock(&self.book).unanswered.remove(&(peer, id));
        on_mapped.inspect(|on_mapped| on_mapped(peer, address));
    }

    fn receive(self: Arc<Self>, peer: u32, notice: Notice, file: Option<Descriptor>) {
        match notice {
            Notice::Map { id, on_device, bytes } => {
                let mapper = Arc::clone(&self);
                let map = move |file: Descriptor, mapped: &mut Mapped| {
                    let region = mapper.map(on_device, file.as_fd(), bytes).inspect_err(|error| {
                        tracing::info!("cannot map memory of rank {peer}: {error}")
                    });
                    let address = region.as_ref().map_or(0, |region| region.address);
                    mapper.notify(peer, Notice::Mapped { id, address });
                    mapped.extend(region.map(|region| ((peer, id), region)));
                };
                if !file.is_some_and(|file| self.run(move |mapped| map(file, mapped))) {
                    self.notify(peer, Notice::Mapped { id, address: 0 });
                }
            }
            Notice::Mapped { id, address } => self.answered(peer, id, address),
            Notice::Unmap { id } => _ = self.run(move |mapped| drop(mapped.remove(&(peer, id)))),
        }
    }

    fn map(&self, on_device: bool, file: BorrowedFd<'_>, bytes: usize) -> Result<Region> {
        if on_device {
            return Ok(Physical::import(&self.gpu, file, bytes)?.map()?.into());
        }
        Ok(Pinned::of_shared(&self.gpu, &Arc::new(SharedMemory::map(file)?), 0, bytes)?.into())
    }
}
