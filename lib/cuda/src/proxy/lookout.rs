//! The process's one thread that watches the doorbells of the stripes that sleep.
//!
//! Kernels cannot wake a thread. A launch wakes the stripes that it needs, but its kernel may start
//! much later, and the replay of a graph tells nobody. One thread that polls for all communicators
//! keeps an idle process cheap however many it has.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allfold_os::{PerProcess, spawn_background};

use super::stripe::Desk;
use crate::{Result, lock};

const EAGER: Duration = Duration::from_millis(2);
const NAP_BETWEEN_CALLS: Duration = Duration::from_micros(500);
const LONGEST_NAP: Duration = Duration::from_millis(16);

/// How long a thread that polls for kernels sleeps when nothing has moved for this long.
pub fn nap(idle: Duration) -> Duration {
    let longest = (idle / 128).clamp(NAP_BETWEEN_CALLS, LONGEST_NAP);
    (idle.saturating_sub(EAGER) / 16).min(longest)
}

#[derive(Default)]
struct Watch {
    /// Each proxy's stripes, and whether a graph has captured any of its calls.
    proxies: Vec<(Vec<Arc<Desk>>, Arc<AtomicBool>)>,
    /// When a stripe last went to sleep.
    roused: Option<Instant>,
    thread: Option<JoinHandle<()>>,
}

static WATCH: PerProcess<(Mutex<Watch>, Condvar)> = PerProcess::new();

/// Keeps a proxy's stripes watched.
pub(super) struct Watched {
    pub has_graphs: Arc<AtomicBool>,
}

impl Watched {
    pub(super) fn new(desks: &[Arc<Desk>]) -> Result<Self> {
        let (mut watch, has_graphs) = (lock(&WATCH.get().0), Arc::default());
        if watch.thread.is_none() {
            watch.thread = Some(spawn_background("allfold-lookout", look_out)?);
        }
        watch.proxies.push((desks.to_vec(), Arc::clone(&has_graphs)));
        Ok(Self { has_graphs })
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let mut watch = lock(&WATCH.get().0);
        watch.proxies.retain(|(_, has_graphs)| !Arc::ptr_eq(has_graphs, &self.has_graphs));
        let is_last = watch.proxies.is_empty();
        let thread = watch.thread.take_if(|_| is_last);
        drop(watch);
        WATCH.get().1.notify_all();
        thread.map(JoinHandle::join);
    }
}

/// Says that a stripe has gone to sleep, so that the next call is likely to come soon.
pub(super) fn rouse() {
    lock(&WATCH.get().0).roused = Some(Instant::now());
    WATCH.get().1.notify_all();
}

fn look_out() {
    let (watch, roused) = WATCH.get();
    let (mut watch, own) = (lock(watch), std::thread::current().id());
    while watch.thread.as_ref().is_some_and(|thread| thread.thread().id() == own) {
        let desks = watch.proxies.iter().flat_map(|(desks, _)| desks);
        desks
            .filter(|desk| desk.is_cold.load(Relaxed) && desk.is_rung())
            .for_each(|it| it.summon());
        let idle =
            watch.roused.map_or(Duration::MAX, |then| then.elapsed().saturating_add(2 * EAGER));
        let has_graphs = watch.proxies.iter().any(|(_, has_graphs)| has_graphs.load(Relaxed));
        let nap = if has_graphs { nap(idle).min(NAP_BETWEEN_CALLS) } else { nap(idle) };
        watch = roused.wait_timeout(watch, nap).unwrap_or_else(PoisonError::into_inner).0;
    }
}
