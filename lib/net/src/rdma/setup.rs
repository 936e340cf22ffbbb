//! One end's work in a [handshake](super::handshake): making, connecting and probing a channel.

use std::{
    io::{self, Read, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::{
    channel::Channel,
    handshake::Attempt,
    verbs::{Device, Route},
    wire,
};
use crate::Descriptor;

/// Long enough for a lost packet to be sent twice more, and far less than a device takes to give up.
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Setup<'a> {
    pub(super) device: &'a Arc<Device>,
    pub(super) route: Route,
    pub(super) channel: &'a mut Option<Channel>,
    pub(super) probe_started: &'a mut Option<Instant>,
    /// Why the channel has failed, if it has.
    pub(super) trouble: Option<&'a str>,
}

impl Attempt for Setup<'_> {
    fn prepare(&mut self) -> Result<Vec<u8>, String> {
        let channel = Channel::new(self.device, self.route)?;
        Ok(wire::encode_details(self.channel.insert(channel).details()))
    }

    fn connect(&mut self, details: &[u8]) -> Result<(), String> {
        let details = wire::decode_details(details).ok_or("the peer's details are malformed")?;
        let channel = self.channel.as_mut().expect("it was prepared");
        channel.connect(details).map_err(|error| format!("no path leads to its peer: {error}"))
    }

    fn probe(&mut self) -> Result<bool, String> {
        let channel = self.channel.as_mut().expect("it was prepared");
        match (self.trouble, *self.probe_started) {
            (Some(trouble), _) => Err(trouble.to_owned()),
            _ if channel.is_probed() => Ok(true),
            (_, Some(start)) if start.elapsed() < PROBE_TIMEOUT => Ok(false),
            (_, Some(_)) => Err(format!("its peer did not answer a probe in {PROBE_TIMEOUT:?}")),
            (_, None) => {
                *self.probe_started = Some(Instant::now());
                channel.probe().map(|()| false).map_err(|error| error.to_string())
            }
        }
    }
}

/// A connection that never blocks and raises no SIGPIPE.
pub(super) struct Socket(pub(super) Descriptor);

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(recv(&self.0, buffer, RecvFlags::DONTWAIT)?.0)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(send(&self.0, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
