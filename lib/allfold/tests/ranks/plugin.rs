//! Finding, starting and doing without network plug-ins. ci/stages/plugin runs many of the other
//! tests through one.

use std::{fs, path::Path, process::Command};

use allfold::ReduceOp;
use allfold_test_kit::{Case, Job, Launch, Placement, Program, Rng, assert_contains};

use crate::guest::hoard_descriptors;

fn build(version: u32, file: &Path) -> &str {
    build_with(version, file, &[])
}

fn build_with<'a>(version: u32, file: &'a Path, options: &[&str]) -> &'a str {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/kit/plugin/build");
    assert!(
        Command::new(script)
            .arg(version.to_string())
            .arg(file)
            .args(options)
            .status()
            .unwrap()
            .success()
    );
    file.to_str().unwrap()
}

fn program() -> Program {
    Program::new(|rank| {
        let work = |world: allfold::Communicator| {
            let mut random = Rng::with_seed(5);
            (0..8).try_for_each(|_| {
                Case::random(&mut random, rank.size, 1 << 19)
                    .run(&world)
                    .map(|right| assert!(right))
            })?;
            world.barrier()
        };
        if let Err(error) = rank.try_join(allfold::Communicator::builder()).and_then(work) {
            rank.report_error(&error);
        }
    })
}

fn launch(program: &Program, transports: &str) -> Launch {
    program
        .launch(Placement::Network, 2, "")
        .env("ALLFOLD_TRANSPORT", transports)
        .env("ALLFOLD_LOG", "info")
}

fn succeed(launch: Launch) -> Job {
    let mut job = launch.start();
    job.finish();
    (0..2).for_each(|rank| assert_eq!(job.folder.peek(&format!("error-{rank}")), None));
    job
}

#[test]
fn every_version_carries_a_job_by_its_fastest_device_for_host_memory() {
    let (program, folder) = (program(), tempfile::tempdir().unwrap());
    for version in 7..=12 {
        let file = folder.path().join(format!("{version}.so"));
        let job = succeed(launch(&program, "plugin").env("NCCL_NET_PLUGIN", build(version, &file)));
        assert_contains(
            &job.log(0),
            &[&format!("Test (version {version}), by its device fast"), "tcp=0 plugin=1"],
        );
        assert!(!job.log(0).contains("WARN"), "{}", job.log(0));
    }
}

#[test]
fn a_plugin_is_found_by_nccls_names_and_can_be_turned_off() {
    let (program, folder) = (program(), tempfile::tempdir().unwrap());
    build(12, &folder.path().join("libnccl-net.so"));
    build(8, &folder.path().join("libnccl-net-ours.so"));
    let launch =
        || launch(&program, "tcp,plugin").env("LD_LIBRARY_PATH", folder.path().to_str().unwrap());
    for (name, value, expected) in [
        ("NCCL_DEBUG_SUBSYS", "NET", "version 12"),
        ("NCCL_NET", "Test", "version 12"),
        ("NCCL_NET_PLUGIN", "ours", "version 8"),
        ("NCCL_NET_PLUGIN", "theirs, libnccl-net-ours.so", "version 8"),
        ("NCCL_NET_PLUGIN", "none", "tcp=1 plugin=0"),
        ("NCCL_NET", "Socket", "tcp=1 plugin=0"),
        ("ALLFOLD_ENCRYPT", "1", "tcp=1 plugin=0"),
    ] {
        assert_contains(&succeed(launch().env(name, value)).log(1), &[expected]);
    }
}

#[test]
fn a_plugin_that_is_broken_or_of_an_unknown_version_is_named_and_done_without() {
    let (program, folder) = (program(), tempfile::tempdir().unwrap());
    let [sound, old, new, junk, lacking] =
        ["sound", "old", "new", "junk", "lacking"].map(|name| folder.path().join(name));
    fs::write(&junk, "This is no library, and long enough to be taken for one at first sight.")
        .unwrap();
    let sound = build(11, &sound);
    for (file, fault, words) in [
        (build(6, &old), "", "it has version 6, and allfold knows versions 7 to 12"),
        (build(13, &new), "", "it has version 13"),
        (junk.to_str().unwrap(), "", "invalid ELF header"),
        (build_with(12, &lacking, &["-Daccept4=absent"]), "", "undefined symbol: absent"),
        ("libm.so.6", "", "it has no ncclNetPlugin"),
        ("absent", "", "neither absent nor libnccl-net-absent.so"),
        (sound, "init", "Init returned 2: NET/Test : init failed in version 11"),
        (sound, "devices", "it has found no device"),
        (sound, "listen", "Listen returned 2"),
        (sound, "garble", "has changed the bytes of a probe"),
    ] {
        let launch = |transports| {
            launch(&program, transports)
                .env_of(0, "NCCL_NET_PLUGIN", sound)
                .env_of(1, "NCCL_NET_PLUGIN", file)
                .env_of(1, "TEST_PLUGIN_FAULT", fault)
        };
        let job = succeed(launch("tcp,plugin"));
        assert_contains(&job.log(0), &["WARN rank 0 uses TCP, not the network plug-in"]);
        assert_contains(&job.log(1), &["WARN", words]);
        let error = launch("plugin").start().error(0);
        assert_contains(&error.message, &["no allowed transport", "at rank 1, "]);
        // The other faults show as the ranks join, where they count as settings that cannot work.
        let is_found_later = ["listen", "garble"].contains(&fault);
        assert_eq!(error.rank, is_found_later.then_some(1), "{error:?}");
    }
}

#[test]
fn a_plugin_that_moves_nothing_is_given_up_after_its_probe() {
    let (program, folder) = (program(), tempfile::tempdir().unwrap());
    let launch = launch(&program, "tcp,plugin")
        .env("NCCL_NET_PLUGIN", build(12, &folder.path().join("net.so")));
    assert_contains(
        &succeed(launch.env("TEST_PLUGIN_FAULT", "silence")).log(0),
        &["uses TCP", "did not get a probe through"],
    );
}

#[test]
fn a_connected_rank_needs_no_descriptor_for_a_message_of_a_new_size() {
    let program = Program::new(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        rank.meet("connected");
        let _hoard = hoard_descriptors(0);
        for count in [1 << 10, 1 << 14, 1 << 18] {
            let mut sums = vec![0u32; count];
            world.all_reduce(&vec![1; count], &mut sums, ReduceOp::Sum).unwrap();
            assert_eq!(sums, vec![2; count]);
        }
    });
    let folder = tempfile::tempdir().unwrap();
    launch(&program, "plugin")
        .env("NCCL_NET_PLUGIN", build(12, &folder.path().join("net.so")))
        .run();
}

#[test]
fn a_rank_that_cannot_register_a_buffer_is_at_fault_whether_it_sends_or_receives() {
    let program = Program::new(|rank| {
        let world = rank.join();
        world.barrier().unwrap();
        rank.meet("ready");
        let root = std::env::var("ROOT").unwrap().parse().unwrap();
        let outcome = world.broadcast(&mut [0u8; 1 << 16][..], root).and_then(|()| world.barrier());
        rank.report_error(&outcome.unwrap_err());
        rank.meet("failed");
    });
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("net.so");
    let plugin = build(12, &file);
    for root in ["0", "1"] {
        let launch = launch(&program, "plugin").env("NCCL_NET_PLUGIN", plugin).env("ROOT", root);
        let mut job = launch.env_of(1, "TEST_PLUGIN_FAULT", "register").start();
        job.expect_blame([0], "Remote", 1);
        let own = job.error(1);
        assert_eq!(own.kind, "System", "{own:?}");
        assert_contains(&own.message, &["registering failed"]);
    }
}
