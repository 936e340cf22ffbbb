//! Waiting and CPU time, for the tests of allfold's crates.

use std::thread;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// Long enough for a loaded machine, so that only a real failure uses it up.
const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `holds` does, and panics with `what` if that takes too long.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "never happened: {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Repeats `attempt` until it gives a value, and panics if that takes too long.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut value = None;
    until("the attempt succeeds", || {
        value = attempt();
        value.is_some()
    });
    value.expect("the wait has ended")
}

/// What all threads of this process have used so far.
pub fn cpu_time() -> Duration {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
