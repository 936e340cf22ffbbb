//! One end's work in a [handshake](crate::handshake): making the four lanes, and probing them.

use std::{collections::btree_map::Entry, ffi::c_int, sync::Arc, time::Instant};

use allfold_bootstrap::{RankGpu, wire};
use allfold_os::lock;

use super::{
    endpoint::{Endpoint, FRAME_BYTES, Lanes},
    lane::Lane,
    library::{Address, Function, Handle, Plugin, Result},
    transport::Shared,
};
use crate::{
    Header,
    handshake::{Attempt, Connection, PROBE_TIMEOUT},
    transport::EVERYTHING,
};

/// The plug-in's objects of one worker may share state, so every call to it is made under the lock
/// of [`Shared`]. It may also use CUDA, which would otherwise start on the first GPU.
pub(super) struct Setup {
    shared: Arc<Shared>,
    plugin: &'static Plugin,
    device: c_int,
    gpu: Option<RankGpu>,
    peer: u32,
    listeners: Vec<Handle>,
    addresses: [Address; 2],
    /// The eager and the bulk lane, each outgoing and then incoming.
    lanes: [[Option<Lane>; 2]; 2],
    started: Instant,
    has_heard: bool,
}

/// It is long enough to use both lanes.
fn probe_message() -> Vec<u8> {
    (0..=250).cycle().take(FRAME_BYTES).collect()
}

impl Setup {
    pub(super) fn new(
        shared: &Arc<Shared>,
        plugin: &'static Plugin,
        device: c_int,
        gpu: Option<RankGpu>,
        peer: u32,
    ) -> Self {
        Self {
            shared: Arc::clone(shared),
            plugin,
            device,
            gpu,
            peer,
            listeners: Vec::new(),
            addresses: Default::default(),
            lanes: Default::default(),
            started: Instant::now(),
            has_heard: false,
        }
    }

    /// Gives the endpoint once all lanes are connected.
    fn connect_lanes(&mut self) -> Result<Option<Endpoint>> {
        let Self { plugin, device, listeners, addresses, lanes, .. } = self;
        for (([out, incoming], address), &listener) in
            lanes.iter_mut().zip(addresses).zip(&*listeners)
        {
            // SAFETY: the listener is open, and each connection is new.
            unsafe {
                if out.is_none() {
                    *out = plugin.connect(*device, address)?.map(|it| Lane::new(plugin, it, true));
                }
                if incoming.is_none() {
                    *incoming = plugin.accept(listener)?.map(|it| Lane::new(plugin, it, false));
                }
            }
        }
        if lanes.as_flattened().iter().any(Option::is_none) {
            return Ok(None);
        }
        let mut direction =
            |it: usize| Some(Lanes { eager: lanes[0][it].take()?, bulk: lanes[1][it].take()? });
        Ok(direction(0).zip(direction(1)).map(|(out, incoming)| Endpoint::new(out, incoming)))
    }

    fn try_probe(&mut self) -> Result<bool> {
        let (shared, _inside) = (Arc::clone(&self.shared), self.gpu.as_ref().map(RankGpu::enter));
        let state = &mut *lock(&shared.state);
        if let Entry::Vacant(entry) = state.endpoints.entry(self.peer) {
            let Some(mut endpoint) = self.connect_lanes()? else { return Ok(false) };
            endpoint.send(&Header::default(), &probe_message());
            entry.insert(endpoint);
            shared.stir(state);
        }
        state.advance(self.peer);
        let endpoint = state.endpoint(self.peer);
        if let Some(message) = endpoint.front().filter(|_| !self.has_heard) {
            if message.payload != probe_message() {
                return Err("the plug-in has changed the bytes of a probe".into());
            }
            endpoint.release();
            self.has_heard = true;
        }
        match &endpoint.ended {
            Some(ending) => Err(ending.reason.clone()),
            None => Ok(self.has_heard && endpoint.is_complete(EVERYTHING)),
        }
    }
}

impl Attempt for Setup {
    fn prepare(&mut self) -> Result<Vec<u8>> {
        let (_inside, _state) = (self.gpu.as_ref().map(RankGpu::enter), lock(&self.shared.state));
        let mut ours = <[Address; 2]>::default();
        for address in &mut ours {
            let listener;
            (listener, *address) = self.plugin.listen(self.device)?;
            self.listeners.push(listener);
        }
        Ok(wire::encode(&ours))
    }

    fn connect(&mut self, details: &[u8]) -> Result<()> {
        self.addresses = wire::decode(details).ok_or("the peer's details are malformed")?;
        self.started = Instant::now();
        Ok(())
    }

    fn probe(&mut self) -> Result<bool> {
        // Read first, so that a process which was stopped meanwhile still sees its answer.
        let waited = self.started.elapsed();
        match self.try_probe() {
            Ok(false) if waited > PROBE_TIMEOUT => {
                Err(format!("the plug-in did not get a probe through within {PROBE_TIMEOUT:?}"))
            }
            outcome => outcome,
        }
    }

    fn finish(self: Box<Self>) -> Connection {
        Connection::Plugin
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        let _state = lock(&self.shared.state);
        self.lanes = Default::default();
        // SAFETY: they are ours.
        self.listeners
            .iter()
            .for_each(|&it| drop(unsafe { self.plugin.close(Function::CloseListen, it) }));
    }
}
