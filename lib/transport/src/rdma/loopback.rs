//! A queue pair that is connected to itself, by which a port reaches its own rank's memory.
//!
//! It proves that the port can read and write a GPU's memory. It also flushes: a read from the GPU
//! ends only after the port's earlier writes have arrived there.

use std::{sync::Arc, thread, time::Instant};

use super::{
    pool::{Pool, Registered},
    verbs::{QueuePair, Transfer},
};
use crate::handshake::PROBE_TIMEOUT;

/// Its completions are listed under no rank.
const TAG: u32 = u32::MAX;

pub(super) struct Loopback {
    /// First, so that the device has stopped before the memory goes.
    pair: QueuePair,
    port: usize,
    /// Where a flush reads to.
    sink: Registered,
}

impl Loopback {
    pub(super) fn new(pool: &Arc<Pool>, port: usize) -> Result<Self, String> {
        let open = pool.ports[port].as_ref().expect("the port is open");
        let path = open.path(u8::MAX, &pool.config).expect("a usable port has an address");
        let make = || {
            let mut pair = QueuePair::new(&open.queues, path, 2, TAG)?;
            pair.connect(&pair.info())?;
            Ok(Self { pair, port, sink: pool.narrow_ring(1, port, false)? })
        };
        make().map_err(|error: super::verbs::Error| format!("{}: {error}", open.choice.adapter))
    }

    /// Writes so many bytes from an offset of one piece of memory to an offset of another.
    pub(super) fn copy(
        &mut self,
        from: (&Registered, usize),
        to: (&Registered, usize),
        bytes: usize,
    ) -> Result<(), String> {
        let (region, remote) = (from.0.on(self.port), to.0.keys().remote(self.port, to.1));
        let region = region.ok_or("the memory is not registered")?;
        let transfer = Transfer { region, range: from.1..from.1 + bytes, remote };
        self.pair.access(transfer, false).map_err(|error| error.to_string())?;
        self.wait()?;
        let is_on_gpu = to.0.on(self.port).is_some_and(|it| it.memory().on_gpu.is_some());
        if is_on_gpu { self.flush(to.0, to.1) } else { Ok(()) }
    }

    /// Returns once what the port has written to this GPU's memory is there.
    pub(super) fn flush(&mut self, memory: &Registered, offset: usize) -> Result<(), String> {
        let region = self.sink.on(self.port).expect("it is this port's");
        let transfer =
            Transfer { region, range: 0..1, remote: memory.keys().remote(self.port, offset) };
        self.pair.access(transfer, true).map_err(|error| error.to_string())?;
        self.wait()
    }

    fn wait(&mut self) -> Result<(), String> {
        let start = Instant::now();
        while self.pair.poll().map_err(|error| error.to_string())?.is_none() {
            if start.elapsed() > PROBE_TIMEOUT {
                self.pair.stop();
                return Err(format!("the adapter did not answer itself within {PROBE_TIMEOUT:?}"));
            }
            thread::yield_now();
        }
        Ok(())
    }
}
