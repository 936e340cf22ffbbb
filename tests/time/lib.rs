//! Waiting and CPU time, for the tests of allfold's crates.

use std::thread;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

#[track_caller]
fn wait_for<T>(what: &str, limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < limit, "never happened: {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Waits until `holds` does, and panics with `what` after 30 seconds.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, Duration::from_secs(30), || holds().then_some(()));
}

/// Repeats `attempt` until it gives a value, and panics after `limit`.
#[track_caller]
pub fn eventually<T>(limit: Duration, attempt: impl FnMut() -> Option<T>) -> T {
    wait_for("the attempt succeeds", limit, attempt)
}

/// What all threads of this process have used so far.
pub fn cpu_time() -> Duration {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
