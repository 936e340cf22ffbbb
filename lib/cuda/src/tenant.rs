//! A communicator's stay in a context, and the two moments at which [spares](crate::spares) are
//! given up.
//!
//! The last tenant to leave drops them all, since no kernel of ours is left to wait for. Another
//! drops what is parked only if that has grown large, and only while it holds every tenant's
//! launcher idle.
//!
//! Contexts that share `cuMemAlloc`'s memory within the process are *peers*. Freeing in one can
//! wait for the kernels of all, so there the tenants of all count.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{mem, thread};

use allfold_os::PerProcess;

use crate::launch::Launcher;
use crate::spares::Spares;
use crate::stream::OwnStream;
use crate::{Gpu, Result, lock};

/// Made by the first tenant, while it has to wait for the device anyway to load the kernels.
const SPARE_STREAMS: usize = 8;
const PARKED_BYTES: usize = 16 << 20;
/// Replays of graphs cannot be held back, so where there are any, it takes this much to be worth
/// the risk.
const PARKED_BYTES_BESIDE_GRAPHS: usize = 1 << 30;
/// How long launches are held back to learn whether the earlier ones have finished.
const IDLE_PATIENCE: Duration = Duration::from_millis(20);

static TENANTS: PerProcess<Mutex<HashMap<u64, Arc<Mutex<Tenants>>>>> = PerProcess::new();
/// By context. A peer's tenant holds this lock while it leaves, and only then takes those of
/// several [`Tenants`].
static PEERS: PerProcess<Mutex<HashMap<u64, Gpu>>> = PerProcess::new();

/// Call it before one of these contexts is given access to the other's memory.
pub(crate) fn note_peers(gpus: [&Gpu; 2]) {
    lock(PEERS.get()).extend(gpus.map(|gpu| (gpu.context_id, gpu.clone())));
}

fn tenants_of(gpu: &Gpu) -> Arc<Mutex<Tenants>> {
    Arc::clone(lock(TENANTS.get()).entry(gpu.context_id).or_default())
}

/// Locked while spares are dropped, so that no new tenant launches meanwhile.
#[derive(Default)]
struct Tenants {
    count: usize,
    launchers: Vec<Weak<Mutex<Launcher>>>,
}

pub(crate) struct Tenant {
    gpu: Gpu,
    tenants: Arc<Mutex<Tenants>>,
}

impl Tenant {
    /// Also gives the context's stream for work that waits for no kernel.
    pub(crate) fn new(gpu: &Gpu) -> Result<(Self, Arc<OwnStream>)> {
        let tenants = tenants_of(gpu);
        let mut locked = lock(&tenants);
        let service = match Spares::with(gpu, |spares| spares.service.clone()) {
            Some(service) => service,
            None => {
                let service = Arc::new(OwnStream::new(gpu)?);
                let streams =
                    (0..SPARE_STREAMS).map(|_| OwnStream::new(gpu)).collect::<Result<_>>()?;
                Spares::with(gpu, |spares| {
                    (spares.service, spares.streams) = (Some(Arc::clone(&service)), streams);
                });
                service
            }
        };
        locked.count += 1;
        drop(locked);
        Ok((Self { gpu: gpu.clone(), tenants }, service))
    }

    /// Does `work`, which waits for the device, and frees the spare pinned memory, unless a kernel of the
    /// context's tenants is running.
    pub(crate) fn unless_busy(&self, work: impl FnOnce()) {
        if_idle([&*lock(&self.tenants)].into_iter(), usize::MAX, || {
            work();

            drop(Spares::with(&self.gpu, Spares::take_all_pinned));
        });
    }

    /// Call it before the launcher's first launch.
    pub(crate) fn launches_with(&self, launcher: &Arc<Mutex<Launcher>>) {
        let launchers = &mut lock(&self.tenants).launchers;
        launchers.retain(|launcher| launcher.strong_count() > 0);
        launchers.push(Arc::downgrade(launcher));
    }
}

/// Does `work` while nothing of these tenants is running and nothing can be launched, or not at
/// all.
fn if_idle<'a>(
    tenants: impl Iterator<Item = &'a Tenants>,
    parked_bytes: usize,
    work: impl FnOnce(),
) {
    let launchers: Vec<_> =
        tenants.flat_map(|it| &it.launchers).filter_map(Weak::upgrade).collect();
    let held: Option<Vec<_>> = launchers.iter().map(|it| it.try_lock().ok()).collect();
    let (Some(mut held), start) = (held, Instant::now()) else { return };
    if parked_bytes < PARKED_BYTES_BESIDE_GRAPHS && held.iter().any(|it| it.has_graphs()) {
        return;
    }
    for launcher in &mut held {
        while !launcher.is_idle().unwrap_or(false) {
            if start.elapsed() > IDLE_PATIENCE {
                return;
            }
            thread::yield_now();
        }
    }
    work();
}

impl Drop for Tenant {
    fn drop(&mut self) {
        let id = self.gpu.context_id;
        let all_peers = Some(lock(PEERS.get())).filter(|peers| peers.contains_key(&id));
        let others = all_peers.iter().flat_map(|it| it.values()).filter(|it| it.context_id != id);
        let others: Vec<_> = others.map(|gpu| (gpu, tenants_of(gpu))).collect();
        let others: Vec<_> = others.iter().map(|(gpu, tenants)| (gpu, lock(tenants))).collect();
        let mut own = lock(&self.tenants);
        own.count -= 1;
        let bytes = Spares::with(&self.gpu, |spares| spares.parked.bytes);
        let take_parked = || Spares::with(&self.gpu, |spares| mem::take(&mut spares.parked));
        if own.count == 0 {
            if let Some((heir, _)) = others.iter().find(|(_, tenants)| tenants.count > 0) {
                let parked = take_parked();
                Spares::with(heir, |spares| spares.park(parked, bytes));
            }
            drop(Spares::with(&self.gpu, mem::take));
        } else if bytes > PARKED_BYTES {
            let tenants = others.iter().map(|(_, tenants)| &**tenants).chain([&*own]);
            if_idle(tenants, bytes, || drop(take_parked()));
        }
    }
}
