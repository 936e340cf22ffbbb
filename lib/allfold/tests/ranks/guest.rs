//! The library lives in other people's processes: it puts up with their ways and leaves no trace.

use std::{
    env,
    fs::{self, File},
    thread,
    time::{Duration, Instant},
};

use allfold::{Communicator, ErrorKind, Group, HostBuffer, ReduceOp};
use allfold_test_kit::{Case, Placement, Program, Rank, Rng, SECOND, assert_contains};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn work(rank: &Rank) -> Communicator {
    let (world, mut random) = (rank.join(), Rng::with_seed(4));
    (0..60).for_each(|_| Case::random(&mut random, rank.size, 1 << 22).check(&world));
    world
}

fn limit(resource: Resource, current: Option<u64>) {
    setrlimit(resource, Rlimit { current, ..getrlimit(resource) }).unwrap();
}

/// Takes all but `spare` of the descriptors that this process may open.
pub(crate) fn hoard_descriptors(spare: usize) -> Vec<File> {
    limit(Resource::Nofile, Some(200));
    let mut hoard = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
    hoard.truncate(hoard.len() - spare);
    hoard
}

fn entries(folder: &str) -> usize {
    fs::read_dir(folder).unwrap().count()
}

fn status(field: &str) -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim().into()
}

#[test]
fn it_works_under_a_timer_signal_every_millisecond() {
    extern "C" fn ignore(_: i32) {}
    let program = Program::new(|rank| {
        // SAFETY: the handler does nothing, and the pointers are to values of the right types.
        // Without `SA_RESTART`, every system call that waits is interrupted.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = ignore as extern "C" fn(i32) as usize;
            assert_eq!(libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut()), 0);
        }
        // A process's own timer would signal only its idle main thread, so this visits them all.
        thread::spawn(|| {
            loop {
                for task in fs::read_dir("/proc/self/task").unwrap().flatten() {
                    let id: i32 = task.file_name().to_str().unwrap().parse().unwrap();
                    // SAFETY: it takes no pointer.
                    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), id, libc::SIGALRM) };
                }
                thread::park_timeout(Duration::from_millis(1));
            }
        });
        work(rank).duplicate().unwrap().barrier().unwrap();
    });
    program.launch(Placement::Hosts("aab"), 3, "").run();
}

#[test]
fn it_works_with_descriptors_over_1024() {
    let program = Program::new(|rank| {
        limit(Resource::Nofile, getrlimit(Resource::Nofile).maximum.map(|most| most.min(4096)));
        let _low: Vec<_> = (0..1100).map(|_| File::open("/dev/null").unwrap()).collect();
        work(rank);
    });
    program.launch(Placement::Hosts("aab"), 3, "").run();
}

#[test]
fn it_works_where_reading_another_process_is_forbidden() {
    let program = Program::new(|rank| {
        let step =
            |code: u32, k: u32, skip| libc::sock_filter { code: code as u16, jt: skip, jf: 0, k };
        let forbid = |call: i64, skip| step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, skip);
        let mut filter = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            forbid(libc::SYS_process_vm_readv, 2),
            forbid(libc::SYS_process_vm_writev, 1),
            step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
            step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        ];
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: the pointer is to a filter, and the last call is given no memory.
        unsafe {
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
            let none = std::ptr::null();
            assert_eq!(libc::process_vm_readv(libc::getpid(), none, 0, none, 0, 0), -1);
        }
        work(rank);
    });
    program.launch(Placement::Shm, 3, "").run();
}

#[test]
fn it_makes_no_file_and_leaves_cuda_signals_and_the_environment_alone() {
    let program = Program::new(|rank| {
        let ours = || (status("SigCgt:"), status("SigIgn:"), env::vars_os().collect::<Vec<_>>());
        let before = ours();
        let _world = work(rank);
        assert!(ours() == before);
        // So `/dev/shm` may be full or missing, and a SIGKILL has nothing to leave behind.
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let shared = maps.lines().filter(|line| line.contains(" rw-s "));
        assert!(
            (rank.rank == 2 || shared.clone().count() > 0)
                && !maps.contains("libcuda")
                && !maps.contains("/dev/shm")
        );
        assert!(
            shared.clone().all(|line| line.contains("/memfd:") || line.contains("/dev/infiniband")),
            "{maps}"
        );
    });
    program.launch(Placement::Hosts("aab"), 3, "").run();
}

#[test]
fn running_out_of_descriptors_is_an_error_with_the_limit() {
    Program::new(|_| {
        let open = entries("/proc/self/fd") as u64;
        // Each limit stops the join at a later stage, until one lets it through.
        for most in open.. {
            limit(Resource::Nofile, Some(most));
            let barrier = |ranks: Vec<Communicator>| {
                let mut group = Group::new();
                ranks.iter().try_for_each(|rank| group.barrier(rank)).and_then(|()| group.run())
            };
            let Err(error) = Communicator::local(2).and_then(barrier) else {
                return assert!(most > open);
            };
            assert_contains(
                &error.to_string(),
                &[&format!("the limit is {most} open descriptors")],
            );
        }
    })
    .run_alone();
}

#[test]
fn running_out_of_memory_is_an_error_with_the_limit() {
    let program = Program::new(|_| {
        let used: u64 = status("VmSize:").trim_end_matches(" kB").parse().unwrap();
        let most = (used << 10) + (64 << 20);
        limit(Resource::As, Some(most));
        let error = HostBuffer::<u8>::zeroed(128 << 20).map(drop).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::System);
        assert_contains(&error.to_string(), &[&format!("the limit is {most} bytes")]);
    });
    program.launch(Placement::Shm, 1, "").run();
}

/// `CYCLES` sets another number, for an emulated machine.
#[test]
fn a_thousand_communicators_leave_descriptors_threads_and_mappings_flat() {
    Program::new(|_| {
        let cycle = |index: usize| {
            let (ranks, mut values) = (Communicator::local(2).unwrap(), [[1], [2]]);
            let mut group = Group::new();
            for (rank, value) in ranks.iter().zip(&mut values) {
                group.all_reduce_in_place(rank, value, ReduceOp::Sum).unwrap();
            }
            group.run().unwrap();
            assert_eq!(values, [[3], [3]]);
            ranks.iter().filter(|_| index % 2 == 1).for_each(Communicator::abort);
        };
        let maps = || fs::read_to_string("/proc/self/maps").unwrap();
        let held = || {
            (entries("/proc/self/fd"), entries("/proc/self/task"), maps().matches(" rw-s ").count())
        };
        let before = held();
        (0..20).for_each(cycle);
        let warm = maps().lines().count();
        (0..env::var("CYCLES").map_or(1000, |count| count.parse().unwrap())).for_each(cycle);
        let start = Instant::now();
        while held() != before {
            assert!(start.elapsed() < 8 * SECOND, "{:?} is not {before:?}", held());
            thread::sleep(Duration::from_millis(10));
        }
        // The C library keeps a few arenas and stacks for threads to come.
        assert!(maps().lines().count() < warm + 64);
    })
    .run_alone();
}
