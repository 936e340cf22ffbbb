//! How the threads that wait on one worker are woken: by a peer, the control thread, or each other.
//!
//! All of them ring the worker's doorbell. A thread in a futex wait is then woken directly. A
//! thread in `poll` has left a descriptor here, which a peer reaches by a notice to our control
//! thread. That is slower, but it spares every rank a descriptor for each peer and worker.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use allfold_bootstrap::{Bootstrap, Topic, TrafficClass};
use allfold_os::{Descriptor, SharedMemory, lock};
use rustix::thread::futex;

use crate::shm::doorbell::{Doorbell, Fenced, Sleep};

pub(crate) struct Alarm {
    /// The worker's segment, which starts with the doorbell, if any peer shares memory with it.
    segment: Option<SharedMemory>,
    /// The doorbell of a worker that has no segment.
    private_doorbell: Doorbell,
    /// The event descriptors of threads that may be in `poll`.
    pollers: Mutex<Vec<Weak<Descriptor>>>,
}

impl Alarm {
    /// An alarm that also goes off at the bootstrap's events and at peers' notices.
    pub(crate) fn listen(
        bootstrap: &Bootstrap,
        class: TrafficClass,
        segment: Option<SharedMemory>,
    ) -> Arc<Self> {
        let alarm = Arc::new(Self {
            segment,
            private_doorbell: Doorbell::default(),
            pollers: Mutex::default(),
        });
        let (waker, weak) = (alarm.waker(), Arc::downgrade(&alarm));
        bootstrap.on_event(Box::new(move || waker.wake()));
        let on_notice = move |_, ()| {
            if let Some(alarm) = weak.upgrade() {
                alarm.wake_pollers();
            }
        };
        bootstrap.on_notice(Topic::Doorbell(class), on_notice);
        alarm
    }

    #[inline]
    pub(crate) fn segment(&self) -> Option<&SharedMemory> {
        self.segment.as_ref()
    }

    pub(crate) fn doorbell(&self) -> &Doorbell {
        // SAFETY: a segment starts with a doorbell.
        self.segment()
            .map_or(&self.private_doorbell, |segment| unsafe { &*segment.as_ptr().cast() })
    }

    pub(crate) fn waker(self: &Arc<Self>) -> Waker {
        Waker(Arc::downgrade(self))
    }

    fn pollers(&self) -> MutexGuard<'_, Vec<Weak<Descriptor>>> {
        lock(&self.pollers)
    }

    /// Has `event` signalled at every ring for as long as it is open.
    pub(crate) fn enlist(&self, event: &Arc<Descriptor>) {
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

    pub(crate) fn ring(&self) {
        self.doorbell().ring(&Fenced::new(), |sleep| match sleep {
            Sleep::Futex => wake_futex(self.doorbell()),
            Sleep::Poll => self.wake_pollers(),
        });
    }
}

fn wake_futex(doorbell: &Doorbell) {
    // This fails only for an address that is not mapped.
    let _ = futex::wake(doorbell.word(), futex::Flags::empty(), i32::MAX as u32);
}

/// Wakes the threads of a peer whose doorbell, just rung, said that they sleep in this way.
#[cold]
pub(crate) fn wake_peer(
    bootstrap: &Bootstrap,
    class: TrafficClass,
    peer: u32,
    doorbell: &Doorbell,
    sleep: Sleep,
) {
    match sleep {
        Sleep::Futex => wake_futex(doorbell),
        // If the notice cannot go, either we have left or the peer has, and both are events.
        Sleep::Poll => drop(bootstrap.notify(peer, Topic::Doorbell(class), &())),
    }
}

/// Wakes the threads that wait on a worker. It does not keep the worker alive.
pub struct Waker(Weak<Alarm>);

impl Waker {
    /// Makes each of them look again, and see what the caller did before this call.
    pub fn wake(&self) {
        if let Some(alarm) = self.0.upgrade() {
            alarm.ring();
        }
    }
}
