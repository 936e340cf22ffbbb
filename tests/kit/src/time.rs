//! Waiting and CPU time.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use rustix::time::{ClockId, clock_gettime};

/// One second.
pub const SECOND: Duration = Duration::from_secs(1);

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

/// A time that processes can compare.
pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// Checks the median of the delays that three runs give. After two within the bound, a third could
/// not change the verdict.
#[track_caller]
pub fn assert_within(bound: Duration, mut run: impl FnMut() -> Duration) {
    let mut delays = vec![run(), run()];
    if delays.iter().any(|&delay| delay >= bound) {
        delays.push(run());
    }
    delays.sort();
    assert!(delays[1] < bound, "the median of {delays:?} is over {bound:?}");
}

/// How long `work` takes, less the time for which the machine keeps a thread that is due from
/// running. Another thread counts short sleeps, so on an idle machine this is the wall time.
pub fn time_less_load(work: impl FnOnce()) -> Duration {
    const TICK: Duration = Duration::from_millis(5);
    let (working, done) = mpsc::channel::<()>();
    let ticks = thread::spawn(move || {
        let sleeps = std::iter::repeat_with(|| done.recv_timeout(TICK));
        sleeps.take_while(|woken| *woken == Err(RecvTimeoutError::Timeout)).map(|_| TICK).sum()
    });
    work();
    drop(working);
    ticks.join().unwrap()
}

/// How many times slower a busy thread runs now than it would with a core to itself.
pub fn slowdown() -> f64 {
    const SAMPLE: Duration = Duration::from_millis(10);
    let (start, used) = (Instant::now(), thread_cpu_time());
    while thread_cpu_time() - used < SAMPLE {}
    start.elapsed().div_duration_f64(SAMPLE)
}

/// The CPU time that all threads of this process have used so far.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// The CPU time that the calling thread has used so far.
pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}
