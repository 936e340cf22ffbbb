//! One rank's GPU executor: set-up, launches, and the way out of every wait.

mod one_sided;
mod suspension;

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use allfold_bootstrap::{Bootstrap, Cause};
use allfold_os::{Process, spawn_background};
use allfold_plan::{Call, Fingerprint, Record, Tally, Wait};
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS;

pub use self::one_sided::MappedWindow;
use self::one_sided::Retired;
pub use self::suspension::MemoryUse;
use crate::agreement::Agreement;
use crate::driver::code;
use crate::fabric::{Fabric, Medium};
use crate::geometry::Mode;
use crate::kernels::Kernels;
use crate::launch::{self, Launcher};
use crate::layout::WAYS;
use crate::mapper::Mapper;
use crate::memory::Pinned;
use crate::overflow::Overflow;
use crate::recorder::Recorder;
use crate::spares::SideStream;
use crate::status::StatusPage;
use crate::stream::{OwnStream, Target};
use crate::tenant::Tenant;
use crate::zero_copy::ZeroCopy;
use crate::{Config, Error, Gpu, Observation, RelayRings, Result, Stream, lock};

/// How long dropping waits for the memory to be freed. Other kernels can delay that without bound.
const DROP_TIMEOUT: Duration = Duration::from_millis(500);
const IDLE_POLL: Duration = Duration::from_micros(100);

/// One rank's GPU executor. Dropping it stops whatever is still queued.
pub struct Engine {
    parts: ManuallyDrop<Parts>,
    launched: AtomicBool,
    reaches_pageable: bool,
    process: Process,
}

struct Parts {
    bootstrap: Bootstrap,
    gpu: Gpu,
    /// The GPU memory that it was made with, and how much of that a suspension frees.
    device_bytes: usize,
    suspendable_bytes: usize,
    launcher: Arc<Mutex<Launcher>>,
    zero_copy: Option<Arc<ZeroCopy>>,
    overflow: Arc<Overflow>,
    mapper: Arc<Mapper>,
    fabric: Fabric,
    recorder: Arc<Recorder>,
    relay_rings: OnceLock<Arc<RelayRings>>,
    retired: Arc<Retired>,
    /// While it is suspended, what its own device memory held.
    saved: Mutex<Vec<Vec<u8>>>,
    service: Arc<OwnStream>,
    status: Arc<StatusPage>,
    /// Last, to free what the others leave behind.
    tenant: Tenant,
}

impl Engine {
    /// Sets up the links between all ranks' GPUs. Collective; `None` on every rank if any has no
    /// GPU.
    pub fn connect(
        bootstrap: &Bootstrap,
        gpu: Option<Gpu>,
        config: &Config,
    ) -> Result<Option<Self>> {
        let (Some(agreement), Some(gpu)) =
            (Agreement::reach(bootstrap, gpu.as_ref(), config)?, gpu)
        else {
            return Ok(None);
        };
        let geometry = agreement.geometry;
        let _inside = gpu.enter()?;
        let (tenant, service) = Tenant::new(&gpu)?;
        let kernels = Kernels::get(&gpu, config.kernels.as_deref())?;
        let mapper = Mapper::start(&gpu, bootstrap);
        let fabric = Fabric::build(&mapper, &agreement, &kernels, &service, config)?;
        let status = Arc::new(StatusPage::new(
            &gpu,
            bootstrap.rank(),
            bootstrap.size(),
            fabric.turn_barrier.clone(),
        )?);
        if !config.hold_on_failure {
            status.release();
        }
        let mut launcher = Launcher::new(
            bootstrap,
            &gpu,
            Arc::clone(&kernels),
            Arc::clone(&service),
            &agreement,
            &fabric,
            &status.page,
        )?;
        if config.times_every_call {
            launcher.time_every_call();
        }
        let recorder = Recorder::new(
            &gpu,
            &kernels,
            Arc::clone(&service),
            Arc::clone(&status),
            launcher.context(),
        )?;
        let is_virtual = fabric.shares_virtual_memory();
        let overflow_bytes = geometry.overflow_bytes(fabric.overflow_depth);
        let overflow = Overflow::new(&mapper, &status, overflow_bytes, is_virtual);
        let can_export = geometry.mode == Mode::Concurrent
            && is_virtual
            && (2..=WAYS).contains(&bootstrap.size());
        let zero_copy = can_export
            .then(|| Arc::new(ZeroCopy::new(&mapper, &status)))
            .inspect(|zero_copy| launcher.use_zero_copy(Arc::clone(zero_copy)));
        let device_bytes = fabric.device_bytes + launcher.private.bytes;
        let suspendable_bytes =
            suspension::own_mappings(bootstrap, &fabric, &launcher).map(|it| it.bytes).sum();
        let launcher = Arc::new(Mutex::new(launcher));
        tenant.launches_with(&launcher);
        // Set-up may wait for running kernels, so none may start before every rank has finished.
        bootstrap.barrier()?;
        let through = match fabric.medium {
            Medium::VirtualMemory => "device memory",
            Medium::Ipc => "device memory, shared by CUDA IPC",
            Medium::Host => "host memory",
        };
        tracing::info!(
            "rank {} uses {gpu:?}: {:?}, {} blocks, mailboxes in {through}",
            bootstrap.rank(),
            geometry.mode,
            geometry.blocks
        );
        if fabric.medium != Medium::Host && !fabric.apart.peers.is_empty() {
            tracing::info!(
                "rank {} uses host memory for ranks {:?}",
                bootstrap.rank(),
                fabric.apart.peers
            );
        }
        let reaches_pageable = gpu.attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) == Some(1);
        let parts = Parts {
            bootstrap: bootstrap.clone(),
            gpu,
            device_bytes,
            launcher,
            zero_copy,
            overflow,
            mapper,
            fabric,
            suspendable_bytes,
            recorder: Arc::new(recorder),
            relay_rings: OnceLock::new(),
            retired: Arc::default(),
            saved: Mutex::default(),
            service,
            status,
            tenant,
        };
        Ok(Some(Self {
            parts: ManuallyDrop::new(parts),
            launched: AtomicBool::new(false),
            reaches_pageable,
            process: Process::current(),
        }))
    }

    /// The GPU that it runs on.
    pub fn gpu(&self) -> &Gpu {
        &self.parts.gpu
    }

    /// Whether kernels can use any memory of the process, as under HMM or on Grace Hopper.
    #[inline]
    pub fn reaches_pageable(&self) -> bool {
        self.reaches_pageable
    }

    /// Whether work given to a stream now would go into a graph.
    ///
    /// # Safety
    /// The stream is valid.
    pub unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let _inside = self.gpu().enter_briefly()?;
        // SAFETY: the caller's promise.
        Ok(unsafe { Target::of(self.gpu(), stream) }?.capture.is_some())
    }

    /// Whether all work on a stream has ended.
    ///
    /// # Safety
    /// The stream is valid, and is not being captured.
    pub unsafe fn is_done(&self, stream: Stream) -> Result<bool> {
        let _inside = self.gpu().enter()?;
        // SAFETY: the caller's promise.
        unsafe { Target::of(self.gpu(), stream) }?.is_done(self.gpu())
    }

    /// Records the caller's `CUevent` on a stream.
    ///
    /// # Safety
    /// Both are valid.
    pub unsafe fn record_event(&self, event: *mut std::ffi::c_void, stream: Stream) -> Result<()> {
        let _inside = self.gpu().enter_briefly()?;
        // SAFETY: the caller's promise.
        unsafe { self.gpu().driver.record_event(event.cast(), stream.0) }
    }

    /// Queues a call on a stream.
    ///
    /// # Safety
    /// The call and stream are valid, and the buffers outlive the call's work on the stream.
    #[inline]
    pub unsafe fn launch(&self, call: &Call, stream: Stream) -> Result<()> {
        self.with_launcher(|launcher| {
            // SAFETY: the caller's promise, and the context is current.
            unsafe { launcher.launch(call, Target::of(self.gpu(), stream)?) }?;
            self.hold(launcher);
            Ok(())
        })
    }

    /// Queues calls that must be able to advance together.
    ///
    /// # Safety
    /// As for [`Self::launch`], for every call.
    pub unsafe fn launch_group<'a>(
        calls: impl Iterator<Item = (&'a Self, &'a Call, Stream)>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { launch::launch_group(calls) }
    }

    #[inline]
    pub(crate) fn with_launcher(
        &self,
        work: impl FnOnce(&mut Launcher) -> Result<()>,
    ) -> Result<()> {
        let _inside = self.gpu().enter_briefly()?;
        self.launched.store(true, Relaxed);
        work(&mut lock(&self.parts.launcher))
    }

    /// Waits a little for what was just launched, where processes [take turns](crate::pace).
    #[inline]
    pub(crate) fn hold(&self, launcher: &mut Launcher) {
        let status = &self.parts.status;
        launcher.pace.hold(|| (!status.is_stopped()).then(|| status.ticket()));
    }

    /// Those of `peers` that have begun a send which no receive has taken. No receive from them
    /// may be queued, and none of them is this rank.
    pub fn senders(&self, peers: &[u32]) -> Result<Vec<u32>> {
        let _inside = self.gpu().enter()?;
        let answers = Pinned::new(self.gpu(), 4 * self.parts.bootstrap.size() as usize)?;
        let side = SideStream::new(self.gpu())?;
        // SAFETY: the context is current, and the stream is waited for.
        unsafe { lock(&self.parts.launcher).launch_peek(peers, &answers, side.target()?) }?;
        side.synchronize()?;
        let has_sent = |&peer: &u32| answers.word(4 * peer as usize).load(Relaxed) != 0;
        Ok(peers.iter().copied().filter(has_sent).collect())
    }

    /// The nanoseconds that a valid even call should take.
    pub fn estimate(&self, call: &Call) -> f64 {
        lock(&self.parts.launcher).estimate(call)
    }

    /// Whether any call has been queued or captured.
    pub fn has_launched(&self) -> bool {
        self.launched.load(Relaxed)
    }

    /// Whether all queued work has ended. It does not wait, and says no at least once after each
    /// launch: poll it.
    pub fn is_idle(&self) -> bool {
        self.parts.is_idle()
    }

    /// What the kernels are stuck on.
    pub fn observe(&self) -> Observation {
        self.parts.status.observe()
    }

    /// Whether a kernel is still in this wait after it has looked anew at what the peer has sent. It
    /// takes a few milliseconds.
    pub fn persists(&self, wait: Wait) -> bool {
        self.parts.status.persists(wait)
    }

    /// Moves the records of timed calls to `records`, and says how many others were lost.
    pub fn take_records(&self, records: &mut Vec<Record>) -> u64 {
        self.parts.recorder.take_records(records)
    }

    /// Its totals. If they cannot be copied from the GPU within 150 ms, they are the last that could.
    pub fn tally(&self) -> Tally {
        let Parts { bootstrap, fabric, recorder, mapper, .. } = &*self.parts;
        recorder.tally(mapper, |peer| match &fabric.proxy {
            Some(proxy) if bootstrap.peer(peer).host != bootstrap.peer(bootstrap.rank()).host => {
                proxy.link(peer)
            }
            _ if fabric.apart.peers.contains(&peer) => "shm",
            _ => "p2p",
        })
    }

    /// Finds room for sends that are held up, and withdraws the exports of finished calls. Call it
    /// several times a second. It never waits.
    pub fn tend(&self) {
        self.parts.overflow.relieve();
        self.parts.retired.collect(&self.parts.mapper);
        self.parts.zero_copy.as_ref().inspect(|zero_copy| zero_copy.collect());
    }

    /// The collective with this number, if it is recent and another rank may be stuck on it.
    pub fn recorded(&self, number: u32) -> Option<Fingerprint> {
        self.parts.status.collectives().find(|call| call.number() == number)
    }

    /// The latest collective that [`Self::recorded`] knows.
    pub fn last(&self) -> Option<Fingerprint> {
        let later = |a: Fingerprint, b: Fingerprint| {
            if (b.number().wrapping_sub(a.number()) as i32) > 0 { b } else { a }
        };
        self.parts.status.collectives().reduce(later)
    }

    /// Makes kernels give up their waits and fill doubtful output with 0xFF. There is no
    /// way back.
    pub fn stop(&self) {
        self.parts.status.stop();
    }

    /// Lets kernels that have given up, or will, end.
    pub fn release(&self) {
        self.parts.status.release();
    }

    /// Lets peers read a buffer in place, where they can.
    ///
    /// # Safety
    /// The buffer stays allocated until it is deregistered or the engine is dropped.
    pub unsafe fn register(&self, start: *mut u8, bytes: usize) {
        self.parts
            .zero_copy
            .as_ref()
            .inspect(|zero_copy| zero_copy.register(start as u64, bytes as u64));
    }

    /// Undoes [`Self::register`], without waiting for any peer.
    pub fn deregister(&self, start: *mut u8) {
        self.parts.zero_copy.as_ref().inspect(|zero_copy| zero_copy.deregister(start as u64));
    }
}

impl Parts {
    fn is_idle(&self) -> bool {
        // A launch holds the lock for as long as the driver's queue is full.
        let mut launcher = match self.launcher.try_lock() {
            Ok(launcher) => launcher,
            Err(std::sync::TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(std::sync::TryLockError::WouldBlock) => return false,
        };
        match launcher.is_idle() {
            Ok(idle) => idle,
            // The program has reset the device or is exiting, which is no fault of the job's.
            Err(Error::Driver {
                code: code::DEINITIALIZED | code::CONTEXT_IS_DESTROYED, ..
            }) => true,
            // A context that has failed runs nothing any more, and what it left must not pass for
            // results.
            Err(error) => {
                let rank = self.bootstrap.rank();
                self.bootstrap.blame(
                    Cause::Local,
                    rank,
                    format!("{}: {error}", self.bootstrap.describe(rank)),
                );
                true
            }
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A forked child has neither the context nor the pinned pages.
        if !self.process.is_current() {
            return;
        }
        self.stop();
        self.release();
        // SAFETY: this is the last use of the field. If no thread starts, the parts are leaked.
        let parts = ManuallyDrop::new(unsafe { ManuallyDrop::take(&mut self.parts) });
        let (freed, all_freed) = mpsc::channel::<()>();
        let _ = spawn_background("allfold-free", move || {
            while !parts.is_idle() {
                thread::sleep(IDLE_POLL);
            }
            parts.mapper.close();
            let _ = parts.recorder.allow_copies(&parts.gpu, false);
            drop((ManuallyDrop::into_inner(parts), freed));
        });
        let _ = all_freed.recv_timeout(DROP_TIMEOUT);
    }
}
