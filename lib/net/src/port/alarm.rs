//! How the threads that wait on one port are woken: by a peer, the control thread, or each other.
//!
//! All of them ring the port's bell. A thread in a futex wait is then woken directly. One in `poll`
//! has left a descriptor here, which a peer reaches by a notice to our control thread: slower, but
//! it spares every rank a descriptor per peer and port.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustix::thread::futex;

use super::{
    Lane,
    shm::bell::{Bell, Fenced, Sleep},
};
use crate::{Descriptor, Mesh, SharedMemory};

fn topic(lane: Lane) -> u8 {
    16 + lane as u8
}

pub(super) struct Alarm {
    /// Starts with the bell, where the port has mapped links.
    segment: Option<SharedMemory>,
    /// The bell, where it has none.
    private_bell: Bell,
    /// The event descriptors of threads that may be in `poll`.
    pollers: Mutex<Vec<Weak<Descriptor>>>,
}

impl Alarm {
    /// An alarm that also goes off at the mesh's events and at peers' notices.
    pub(super) fn listen(mesh: &Mesh, lane: Lane, segment: Option<SharedMemory>) -> Arc<Self> {
        let alarm =
            Arc::new(Self { segment, private_bell: Bell::default(), pollers: Mutex::default() });
        let (waker, weak) = (alarm.waker(), Arc::downgrade(&alarm));
        mesh.on_event(Box::new(move || waker.wake()));
        let on_notice = move |_, _: &[u8]| {
            if let Some(alarm) = weak.upgrade() {
                alarm.wake_pollers();
            }
        };
        mesh.on_notice(topic(lane), Box::new(on_notice));
        alarm
    }

    #[inline]
    pub(super) fn segment(&self) -> Option<&SharedMemory> {
        self.segment.as_ref()
    }

    pub(super) fn bell(&self) -> &Bell {
        // SAFETY: a segment starts with a bell.
        self.segment().map_or(&self.private_bell, |segment| unsafe { &*segment.as_ptr().cast() })
    }

    pub(super) fn waker(self: &Arc<Self>) -> Waker {
        Waker(Arc::downgrade(self))
    }

    fn pollers(&self) -> MutexGuard<'_, Vec<Weak<Descriptor>>> {
        self.pollers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has `event` signalled at every ring for as long as it is open.
    pub(super) fn enlist(&self, event: &Arc<Descriptor>) {
        let mut pollers = self.pollers();
        pollers.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(event));
        pollers.push(Arc::downgrade(event));
    }

    fn wake_pollers(&self) {
        for event in self.pollers().iter().filter_map(Weak::upgrade) {
            // This fails only when the counter is full, and then the descriptor is ready anyway.
            let _ = rustix::io::write(&event, &1_u64.to_ne_bytes());
        }
    }

    pub(super) fn ring(&self) {
        self.bell().ring(&Fenced::new(), |sleep| match sleep {
            Sleep::Futex => wake_futex(self.bell()),
            Sleep::Poll => self.wake_pollers(),
        });
    }
}

fn wake_futex(bell: &Bell) {
    // This fails only for an address that is not mapped.
    let _ = futex::wake(bell.word(), futex::Flags::empty(), i32::MAX as u32);
}

/// Wakes those that a peer's bell, just rung, said were asleep.
#[cold]
pub(super) fn wake_peer(mesh: &Mesh, lane: Lane, peer: u32, bell: &Bell, sleep: Sleep) {
    match sleep {
        Sleep::Futex => wake_futex(bell),
        // If the notice cannot go, either we have left or the peer has, and both are events.
        Sleep::Poll => drop(mesh.notify(peer, topic(lane), &[])),
    }
}

/// Wakes the threads that wait on a port. It does not keep the port alive.
#[derive(Clone)]
pub struct Waker(Weak<Alarm>);

impl Waker {
    /// Makes each of them look again, and see what the caller did before this call.
    pub fn wake(&self) {
        if let Some(alarm) = self.0.upgrade() {
            alarm.ring();
        }
    }
}
