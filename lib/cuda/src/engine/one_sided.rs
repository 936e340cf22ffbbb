//! Windows in GPU memory, and the calls on them.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use super::Engine;

use crate::mapper::Mapper;
use crate::stream::{Event, Target};
use crate::virtual_memory::{Mapping, Physical};
use crate::{Put, RelayRings, Result, Stream, lock};

/// The peers' parts of a window, as far as this rank's kernels can write them.
pub struct MappedWindow {
    /// By rank. 0 for a part that only the relay reaches.
    pub addresses: Vec<u64>,
    mappings: Vec<Mapping>,
}

/// The mappings of windows that have gone, each until the puts that may use them have ended.
#[derive(Default)]
pub(super) struct Retired(Mutex<Vec<(Event, Vec<Mapping>)>>);

impl Retired {
    /// For a communicator that is idle, whose markers are about to be passed.
    pub(super) fn settle(&self) {
        let retired = std::mem::take(&mut *lock(&self.0));
        while retired.iter().any(|(puts, _)| puts.is_done().is_ok_and(|is_done| !is_done)) {
            std::thread::yield_now();
        }
    }

    /// It does not call the driver.
    pub(super) fn collect(self: &Arc<Self>, mapper: &Mapper) {
        if self.0.try_lock().is_ok_and(|retired| !retired.is_empty()) {
            let (this, gpu) = (Arc::clone(self), mapper.gpu.clone());
            mapper.run(move |_| {
                let _inside = gpu.enter();
                lock(&this.0).retain(|(puts, _)| puts.is_done().is_ok_and(|is_done| !is_done));
            });
        }
    }
}

impl Engine {
    /// Maps the other parts of a window, of which this rank has these bytes. Collective. It succeeds
    /// for the ranks of a machine on which every part lies in one piece of virtual memory.
    pub fn map_window(&self, start: u64, bytes: u64) -> Result<MappedWindow> {
        let (bootstrap, gpu) = (&self.parts.bootstrap, self.gpu());
        let export = || {
            let (physical, base) = Physical::behind(gpu, start).ok()?;
            let place = (physical.bytes, start - base);
            (place.1 + bytes <= physical.bytes as u64)
                .then(|| physical.export().ok().zip(Some(place)))?
        };
        let ours = self.parts.fabric.shares_virtual_memory().then(export).flatten();
        let places = bootstrap.all_gather(&ours.as_ref().map(|(_, place)| *place))?;
        let mut window = MappedWindow { addresses: vec![0; places.len()], mappings: Vec::new() };
        window.addresses[bootstrap.rank() as usize] = start;
        let is_near =
            |&rank: &u32| bootstrap.peer(rank).host == bootstrap.peer(bootstrap.rank()).host;
        let all_can =
            (0..bootstrap.size()).filter(is_near).all(|rank| places[rank as usize].is_some());
        let Some((file, _)) = ours.filter(|_| all_can) else { return Ok(window) };
        bootstrap.pass_round(file.as_fd(), &mut |rank, file| {
            let Some((bytes, offset)) = places[rank as usize].filter(|_| rank != bootstrap.rank())
            else {
                return Ok(());
            };
            match Physical::import(gpu, file, bytes).and_then(|physical| physical.map()) {
                Ok(mapping) => {
                    window.addresses[rank as usize] = mapping.address + offset;
                    window.mappings.push(mapping);
                }
                Err(error) => tracing::info!("cannot map the window of rank {rank}: {error}"),
            }
            Ok(())
        })?;
        Ok(window)
    }

    /// Unmaps a window once the puts that are queued have ended. It does not wait for them.
    pub fn retire_window(&self, window: MappedWindow) -> Result<()> {
        if window.mappings.is_empty() {
            return Ok(());
        }
        let puts = lock(&self.parts.launcher).after_puts()?;
        lock(&self.parts.retired.0).extend(puts.map(|puts| (puts, window.mappings)));
        Ok(())
    }

    /// The rings between kernels and a relay, which are made when first asked for.
    pub fn relay_rings(&self) -> Result<&Arc<RelayRings>> {
        if let Some(rings) = self.parts.relay_rings.get() {
            return Ok(rings);
        }
        let made = Arc::new(RelayRings::new(self.gpu())?);
        let rings = self.parts.relay_rings.get_or_init(|| made);
        self.parts.status.set_relay(rings.0.address);
        Ok(rings)
    }

    /// Queues a put on a stream.
    ///
    /// # Safety
    /// The stream is valid, and the put's addresses outlive its work there. A put that is relayed
    /// has a relay, and one that is mapped has a peer on this machine.
    pub unsafe fn put(&self, put: &Put, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise, and the context is current.
        self.with_launcher(|launcher| unsafe {
            launcher.launch_put(put, Target::of(self.gpu(), stream)?)
        })
    }

    /// Makes a stream wait for signals. Each of `awaited` is a peer, a signal and a count, and no two
    /// have the same peer and signal.
    ///
    /// # Safety
    /// The stream is valid, and the peers and signals are in range.
    pub unsafe fn wait_for_signals(&self, awaited: &[[u32; 3]], stream: Stream) -> Result<()> {
        self.with_launcher(|launcher| {
            // SAFETY: the caller's promise.
            launcher.launch_signal_wait(awaited, unsafe { Target::of(self.gpu(), stream) }?)
        })
    }
}
