//! One end's work in a [handshake](crate::handshake): making, connecting and probing a connection.

use std::{sync::Arc, time::Instant};

use allfold_bootstrap::wire;

use super::{connection::RdmaConnection, paths::PortPair, pool::Pool};
use crate::handshake::{Attempt, Connection, PROBE_TIMEOUT};

pub(super) struct Setup {
    pool: Arc<Pool>,
    peer: u32,
    paths: Vec<PortPair>,
    connection: Option<Box<RdmaConnection>>,
    probe_started: Option<Instant>,
}

impl Setup {
    pub(super) fn new(pool: &Arc<Pool>, peer: u32, paths: Vec<PortPair>) -> Self {
        Self { pool: Arc::clone(pool), peer, paths, connection: None, probe_started: None }
    }

    fn connection(&mut self) -> &mut RdmaConnection {
        self.connection.as_mut().expect("the handshake prepares first")
    }
}

impl Attempt for Setup {
    fn prepare(&mut self) -> Result<Vec<u8>, String> {
        let connection = Box::new(RdmaConnection::new(&self.pool, self.peer, &self.paths)?);
        Ok(wire::encode(&self.connection.insert(connection).details()))
    }

    fn connect(&mut self, details: &[u8]) -> Result<(), String> {
        let details = wire::decode(details).ok_or("the peer's details are malformed")?;
        self.connection()
            .connect(&details)
            .map_err(|error| format!("no path leads to the peer: {error}"))
    }

    fn probe(&mut self) -> Result<bool, String> {
        // Read first, so that a process which was stopped meanwhile still sees its answer.
        let waited = self.probe_started.get_or_insert_with(Instant::now).elapsed();
        match self.connection().probe() {
            Ok(false) if waited > PROBE_TIMEOUT => {
                Err(format!("the peer did not answer a probe within {PROBE_TIMEOUT:?}"))
            }
            outcome => outcome.map_err(|error| error.to_string()),
        }
    }

    fn finish(self: Box<Self>) -> Connection {
        Connection::Rdma(self.connection.expect("both ends have probed"))
    }
}
