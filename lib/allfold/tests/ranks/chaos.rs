//! Jobs of random size, placement and calls, in which one rank is killed, stopped, or disagrees.
//!
//! `CHAOS_JOBS=2000` runs more of them, and `CHAOS_JOBS=17..18` one again. An emulated machine needs
//! `CHAOS_WORKERS=1` and a smaller `CHAOS_BYTES`.

use std::{
    collections::BTreeMap,
    env,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use allfold::{
    Communicator, DataType,
    raw::{Kind, Operator},
};
use allfold_test_kit::{Case, Job, Placement, Program, Rank, Rng, SECOND, Signal, now, raise};

const TIMEOUT: Duration = Duration::from_secs(4);
const HANG: Duration = Duration::from_secs(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Stop,
    Mismatch,
}

impl Fault {
    /// By when every rank is to know of it.
    fn bound(self) -> Duration {
        match self {
            Self::Kill => SECOND,
            Self::Stop => TIMEOUT + 2 * SECOND,
            Self::Mismatch => 2 * SECOND,
        }
    }
}

#[derive(Debug)]
struct Scenario {
    placement: Placement,
    size: usize,
    fault: Fault,
    culprit: usize,
    /// The number of the call at which the fault begins.
    call: usize,
    /// How long after that a signal comes.
    delay: Duration,
}

impl Scenario {
    fn draw(random: &mut Rng) -> Self {
        let hosts =
            Placement::Hosts(random.choice(["aabbcc", "abbbcd", "ababab", "abcabc"]).unwrap());
        let size = 2 + random.usize(..5);
        Self {
            placement: random.choice([Placement::Shm, Placement::Network, hosts]).unwrap(),
            size,
            fault: random.choice([Fault::Kill, Fault::Stop, Fault::Mismatch]).unwrap(),
            culprit: random.usize(..size),
            call: random.usize(..12),
            delay: Duration::from_micros(random.usize(..3000) as u64),
        }
    }
}

fn setting(name: &str, usual: usize) -> usize {
    env::var(name).map_or(usual, |value| value.parse().unwrap())
}

fn most_bytes() -> usize {
    setting("CHAOS_BYTES", 1 << 21)
}

/// A call that differs from `case` in one argument that counts.
fn altered(case: Case, random: &mut Rng, size: usize) -> Case {
    loop {
        let other = Case::random(random, size, most_bytes());
        let altered = match random.usize(..5) {
            0 => Case {
                kind: other.kind,
                count: if other.kind == Kind::Barrier { 0 } else { case.count },
                ..case
            },
            // In an uneven call, another count may leave this rank's own blocks as they were.
            1 if case.kind != Kind::Barrier && !case.kind.is_uneven() => {
                Case { count: other.count, ..case }
            }
            2 if case.kind.reduces() => {
                Case { data_type: random.choice(DataType::ALL).unwrap(), ..case }
            }
            3 if case.kind.reduces() => {
                Case { operator: random.choice(Operator::ALL).unwrap(), ..case }
            }
            4 if case.kind.has_root() => Case { rank: other.rank, ..case },
            _ => case,
        };
        if altered != case && altered.operator.applies_to(altered.data_type) {
            return altered;
        }
    }
}

fn play(rank: &Rank) {
    let mut random = Rng::with_seed(rank.argument.parse().unwrap());
    let scenario = Scenario::draw(&mut random);
    rank.meet("started");
    let world = match rank.try_join(Communicator::builder()) {
        Ok(world) => world,
        Err(error) => return rank.report_error(&error),
    };
    rank.meet("joined");
    for call in 0.. {
        let mut case = Case::random(&mut random, rank.size, most_bytes());
        if call == scenario.call && rank.rank == scenario.culprit {
            let signal = if scenario.fault == Fault::Kill { Signal::KILL } else { Signal::STOP };
            rank.report("fault", (now() + scenario.delay).as_micros());
            if scenario.fault == Fault::Mismatch {
                case = altered(case, &mut random.clone(), rank.size);
            } else {
                thread::spawn(move || {
                    thread::sleep(scenario.delay);
                    raise(signal);
                });
            }
        }
        match case.run(&world) {
            Ok(true) => {}
            Ok(false) => rank.report("wrong", format!("{case:?}")),
            Err(error) => return rank.report_error(&error),
        }
    }
}

/// How long the last rank took to hear of the fault, or what went wrong.
type Verdict = Result<Duration, (&'static str, String)>;

/// Runs one job. There is no verdict if the machine was so busy that the job timed out before its
/// fault began.
fn judge(program: &Program, seed: u64, scenario: &Scenario) -> Option<Verdict> {
    let Scenario { placement, size, fault, culprit, .. } = *scenario;
    let timeout = if fault == Fault::Stop { &format!("{TIMEOUT:?}") } else { "off" };
    let mut job = program.launch(placement, size, seed).env("ALLFOLD_TIMEOUT", timeout).start();
    let began = job.until("the fault", |job| {
        let failed = (0..size).find(|rank| job.folder.peek(&format!("error-{rank}")).is_some());
        job.folder.peek(&format!("fault-{culprit}")).map(Ok).or(failed.map(Err))
    });
    match began.map_err(|rank| job.error(rank)) {
        Ok(time) => Some(follow(job, scenario, Duration::from_micros(time.parse().unwrap()))),
        Err(error) if error.kind == "Timeout" => {
            println!("job {seed} timed out before its fault, and is run again: {}", error.message);
            None
        }
        Err(error) => Some(Err(("errors with no fault", format!("{error:?}")))),
    }
}

fn follow(mut job: Job, scenario: &Scenario, began: Duration) -> Verdict {
    let Scenario { size, fault, culprit, .. } = *scenario;
    let told: Vec<_> =
        (0..size).filter(|&rank| rank != culprit || fault == Fault::Mismatch).collect();
    let start = Instant::now();
    let silent = job.until("the errors", |job| {
        let silent = told.iter().find(|rank| job.folder.peek(&format!("error-{rank}")).is_none());
        (silent.is_none() || start.elapsed() > HANG).then_some(silent)
    });
    if let Some(case) = (0..size).find_map(|rank| job.folder.peek(&format!("wrong-{rank}"))) {
        return Err(("wrong successes", case));
    }
    if let Some(rank) = silent {
        return Err(("hangs", format!("rank {rank}")));
    }
    let errors: Vec<_> = told.iter().map(|&rank| job.error(rank)).collect();
    let kind = ["Remote", "Timeout", "Disagreement"][fault as usize];
    for error in &errors {
        let named = error.message.contains(&format!("process {})", job.pid(culprit)));
        if error.kind != kind || !named || (fault != Fault::Mismatch && error.rank != Some(culprit))
        {
            return Err(("culprits not named", format!("{error:?}")));
        }
    }
    Ok(errors.iter().map(|error| error.time.saturating_sub(began)).max().unwrap())
}

#[test]
fn no_hang_no_wrong_success_and_the_culprit_is_named() {
    let program = Program::new(play);
    let jobs = env::var("CHAOS_JOBS").unwrap_or("30".into());
    let (first, end) = jobs.split_once("..").unwrap_or(("0", &jobs));
    let (next, end) = (AtomicU64::new(first.parse().unwrap()), end.parse::<u64>().unwrap());
    let (delays, faults) = (Mutex::new(BTreeMap::<_, Vec<_>>::new()), Mutex::new(Vec::new()));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Relaxed)).filter(|&seed| seed < end) {
            let scenario = Scenario::draw(&mut Rng::with_seed(seed));
            let verdict = (0..5).find_map(|_| judge(&program, seed, &scenario));
            match verdict.expect("the machine is too busy") {
                Ok(delay) => delays.lock().unwrap().entry(scenario.fault).or_default().push(delay),
                Err((fault, detail)) => {
                    eprintln!("job {seed}, {scenario:?}: {detail}");
                    faults.lock().unwrap().push(fault);
                }
            }
        }
    };
    // Most of a job's time is spent waiting for a timeout.
    thread::scope(|scope| (0..setting("CHAOS_WORKERS", 8)).for_each(|_| _ = scope.spawn(work)));
    let mut is_prompt = true;
    for (fault, mut delays) in delays.into_inner().unwrap() {
        delays.sort();
        let (jobs, median, worst) =
            (delays.len(), delays[delays.len() / 2], delays[delays.len() - 1]);
        println!(
            "{fault:?}: {jobs} jobs; all ranks knew after {median:.1?} (median), {worst:.1?} (worst)"
        );
        // A busy machine can make any one job late.
        is_prompt &= median < fault.bound();
    }
    let faults = faults.into_inner().unwrap();
    for name in ["hangs", "wrong successes", "culprits not named", "errors with no fault"] {
        println!("{name}: {}", faults.iter().filter(|&&fault| fault == name).count());
    }
    assert!(faults.is_empty() && is_prompt);
}
