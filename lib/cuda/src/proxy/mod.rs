//! The threads that mirror mailboxes between hosts.
//!
//! Whatever a kernel posts in its outbox for a remote peer appears in that peer's inbox. A payload
//! is put from the sender's slot straight into a buffer of the receiver, and the receiving kernel's
//! credits are all that governs it. Mailboxes and buffers exist only for the queues that launches
//! have named. The proxy knows nothing of calls, so it serves graph replays too.

mod arena;
mod connector;
mod gpu_direct;
mod lookout;
mod mailboxes;
mod receiver;
mod sender;
mod signal;
mod space;
mod stripe;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::thread::JoinHandle;

use allfold_bootstrap::{Bootstrap, TrafficClass};
use allfold_os::spawn_background;
use allfold_transport::Worker;
use serde::{Deserialize, Serialize};

use self::arena::{Arena, Arenas, Buffer, Storage};
pub(crate) use self::connector::{Connector, Need};
pub(crate) use self::gpu_direct::GpuDirect;
use self::lookout::Watched;
pub use self::lookout::nap;
use self::stripe::{Desk, Link, Pin, Stripe};
use crate::geometry::PAGE;
use crate::mapper::Mapper;
use crate::memory::{Pages, Pinned};
use crate::{Result, lock};

/// What is pinned at the start beside the directory, which is enough for short calls.
const FIRST_ROOM: usize = 1 << 20;

/// Makes an arena of at least a size that is whole pages. One in host memory is zeroed and pinned.
type MakeArena = Box<dyn Fn(usize) -> Result<Arena> + Send + Sync>;

/// What the proxy shares with its connector.
struct Shared {
    desks: Vec<Arc<Desk>>,
    arenas: Arc<Arenas>,
    make_arena: MakeArena,
    /// As in the kernels' `Context`, and the rest of its arena.
    directory: Pages,
    first_room: Buffer,
    /// If this rank has proved GPUDirect, the like for its GPU.
    on_gpu: Option<(MakeArena, Buffer)>,
    /// By rank, whether it has.
    has_gpu_direct: Vec<bool>,
    queues: u32,
    first_point_to_point_queue: u32,
}

pub(crate) struct Proxy {
    bootstrap: Bootstrap,
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    watched: Watched,
    /// Whether any two ranks have only TCP between them.
    pub over_tcp: bool,
}

/// What a rank tells the others, for the choice of stripes.
#[derive(Serialize, Deserialize)]
struct Offer {
    /// Ranks whose kernel has the same boot id share its cores, even as different hosts.
    boot: Vec<u8>,
    cores: u32,
    socket_threads: Option<u32>,
    uses_tcp: bool,
}

/// A thread moves a few GB/s over TCP, so there are as many as have a core, beside one for the
/// program and one for the kernel's work. An adapter needs only one. Collective.
fn agree_on_stripes(worker: &Worker, socket_threads: Option<u32>) -> Result<(u32, bool)> {
    let offers = worker.bootstrap().all_gather(&Offer {
        boot: std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        cores: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
        socket_threads,
        uses_tcp: worker.uses_tcp(),
    })?;
    let mut sharers = std::collections::HashMap::new();
    offers.iter().for_each(|offer| *sharers.entry(&offer.boot).or_insert(0) += 1);
    let spare = |offer: &Offer| (offer.cores / sharers[&offer.boot]).saturating_sub(2);
    let wanted = offers.iter().map(|it| it.socket_threads.unwrap_or_else(|| spare(it))).min();
    let over_tcp = offers.iter().any(|offer| offer.uses_tcp);
    let most = if over_tcp { TrafficClass::DEVICE.len() as u32 } else { 1 };
    Ok((wanted.unwrap_or(1).clamp(1, most), over_tcp))
}

fn doorbell_bytes(ranks: u32) -> usize {
    (ranks as usize).next_multiple_of(64)
}

impl Proxy {
    /// Collective. A mailbox has `queues`, of which the last are for sends and receives.
    pub(crate) fn start(
        mapper: &Arc<Mapper>,
        queues: u32,
        first_point_to_point_queue: u32,
        gpu_direct: &GpuDirect<'_>,
    ) -> Result<Self> {
        let gpu = mapper.gpu.clone();
        let make_arena = Box::new(move |bytes| {
            let pinned = Pinned::new(&gpu, bytes)?;
            let (pages, address) = (Pages::clone(&pinned), pinned.address.into());
            Ok(Arena { storage: Storage::Host(pages), address, memory: Some(pinned.into()) })
        });
        let (queues, pin) = ([first_point_to_point_queue, queues], || pin_through(mapper));
        let threads = gpu_direct.config.socket_threads;
        Self::with_memory(&mapper.bootstrap, queues, threads, make_arena, Some(gpu_direct), &pin)
    }

    fn with_memory(
        bootstrap: &Bootstrap,
        [first_point_to_point_queue, queues]: [u32; 2],
        socket_threads: Option<u32>,
        make_arena: MakeArena,
        gpu_direct: Option<&GpuDirect<'_>>,
        pin: &dyn Fn() -> Pin,
    ) -> Result<Self> {
        let mut workers = vec![Worker::open(bootstrap, TrafficClass::DEVICE[0])?];
        let (stripes, over_tcp) = agree_on_stripes(&workers[0], socket_threads)?;
        for &class in &TrafficClass::DEVICE[1..stripes as usize] {
            workers.push(Worker::open(bootstrap, class)?);
        }
        let on_gpu = gpu_direct.and_then(|it| it.prove(&mut workers));
        let has_gpu_direct = bootstrap.all_gather(&on_gpu.is_some())?;
        let (entries, doorbells) =
            (8 * bootstrap.size() as usize, doorbell_bytes(bootstrap.size()));
        let used = (entries + workers.len() * doorbells).next_multiple_of(PAGE as usize);
        let arena = Arc::new(make_arena(used + FIRST_ROOM)?);
        let desk = |(stripe, worker)| {
            Arc::new(Desk::new(worker, arena.pages().part(entries + stripe * doorbells, doorbells)))
        };
        let shared = Arc::new(Shared {
            desks: workers.iter().enumerate().map(desk).collect(),
            arenas: Arc::new(
                on_gpu.iter().map(|it| &it.1).chain([&arena]).cloned().collect::<Vec<_>>().into(),
            ),
            on_gpu: on_gpu
                .map(|(make, arena)| (make, Buffer { offset: 0, bytes: arena.len(), arena })),
            has_gpu_direct,
            make_arena,
            directory: arena.pages().part(0, entries),
            first_room: Buffer { arena, offset: used, bytes: FIRST_ROOM },
            queues,
            first_point_to_point_queue,
        });
        let (bootstrap, watched) = (bootstrap.clone(), Watched::new(&shared.desks)?);
        let mut proxy = Self { bootstrap, shared, threads: Vec::new(), watched, over_tcp };
        for (worker, desk) in workers.into_iter().zip(&proxy.shared.desks) {
            let link = Link::new(worker, &proxy.shared, pin());
            let stripe = Stripe::new(Arc::clone(desk), link);
            proxy.threads.push(spawn_background("allfold-proxy", move || stripe.run())?);
        }
        tracing::info!("the proxy of rank {} has {stripes} stripes", proxy.bootstrap.rank());
        Ok(proxy)
    }

    /// The fields of the kernels' `Context` that are about the proxy.
    pub(crate) fn directory(&self) -> (u64, u32, u32) {
        let address = self.shared.first_room.arena.address.get().expect("it is pinned");
        (*address, self.shared.desks.len() as u32, doorbell_bytes(self.bootstrap.size()) as u32)
    }

    /// There may be only one.
    pub(crate) fn connector(&self) -> Connector {
        Connector::new(&self.bootstrap, &self.shared, &self.watched.has_graphs)
    }

    /// The name of the transport that leads to `peer`.
    pub(crate) fn link(&self, peer: u32) -> &'static str {
        self.shared.desks[0].traffic.link(peer)
    }

    /// The GPU memory that its buffers take.
    pub(crate) fn device_bytes(&self) -> usize {
        lock(&self.shared.arenas).iter().filter(|it| it.is_on_gpu()).map(|it| it.len()).sum()
    }

    pub(crate) fn set_pinned(&self, pinned: bool) -> Result<()> {
        let arenas = lock(&self.shared.arenas).clone();
        let mut all = arenas.iter().filter_map(|arena| arena.memory.as_ref()?.pinned());
        all.try_for_each(|it| it.set_pinned(pinned))
    }

    /// Ends the threads, and gives the payload bytes that the CPU has copied outside the kernel.
    fn close(&mut self) -> u64 {
        for desk in &self.shared.desks {
            desk.closing.store(true, Release);
            desk.summon();
        }
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        self.shared.desks.iter().map(|desk| desk.copied_bytes.load(Relaxed)).sum()
    }
}

/// The proxy must never wait for the driver's locks, so the mapper's thread pins. It also keeps the
/// memory pinned until no kernel runs, even if the proxy has ended at a failure.
fn pin_through(mapper: &Arc<Mapper>) -> Pin {
    let mapper = Arc::clone(mapper);
    Box::new(move |peer, arena| {
        let gpu = mapper.gpu.clone();
        mapper.run(move |mapped| {
            match Pinned::of_shared(&gpu, arena.pages().mapping(), 0, arena.len()) {
                Ok(pinned) => {
                    let address = *arena.address.get_or_init(|| pinned.address);
                    mapped.insert((peer, address), pinned.into());
                }
                Err(error) => tracing::info!("early sends from rank {peer} are copied: {error}"),
            }
        });
    })
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let copied = self.close();
        let held: usize = lock(&self.shared.arenas).iter().map(|arena| arena.len()).sum();
        tracing::debug!(
            "the proxy has held {held} bytes of buffers, {} of them on the GPU, and copied {copied} bytes",
            self.device_bytes()
        );
    }
}
