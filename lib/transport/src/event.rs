//! A descriptor by which one thread wakes another.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use allfold_bootstrap::{Error, Result};
use allfold_os::Descriptor;
use rustix::event::{EventfdFlags, eventfd};

use crate::transport::Interest;

/// An eventfd. Ringing fails only if it is rung already, and clearing only if it is clear.
pub(crate) struct Event(Descriptor);

impl Event {
    pub(crate) fn new() -> Result<Self> {
        let event = Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        event.map(Self).map_err(|error| Error::system("make an event descriptor", error))
    }

    pub(crate) fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub(crate) fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub(crate) fn interest(&self) -> Interest {
        Interest::readable(self.as_fd().as_raw_fd())
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
