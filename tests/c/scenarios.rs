//! Runs each scenario of the C client in `scenarios/`, over the transports named here.

use std::{fs, path::PathBuf, sync::LazyLock};

use crate::toolchain::{LINK, client, compiler, fixture, library, succeed, workshop};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| build("scenarios", &LINK));

fn build(name: &str, link: &[&str]) -> PathBuf {
    let folder = workshop(name);
    let files = fs::read_dir(fixture("scenarios")).unwrap().map(|entry| entry.unwrap().path());
    let sources = files.filter(|path| path.extension().is_some_and(|it| it == "c"));
    succeed(
        compiler(&folder).args(sources).args(["-std=gnu11", "-pthread", "-o", name]).args(link),
    );
    folder.join(name)
}

macro_rules! scenarios {
    ($($name:ident: $($transport:literal)+;)*) => {
        $(#[test]
        fn $name() {
            $(succeed(client(&PROGRAM).arg(stringify!($name)).env("ALLFOLD_TRANSPORT", $transport));)+
        })*

        #[test]
        fn every_scenario_is_run() {
            for name in succeed(&mut client(&PROGRAM)).lines() {
                assert!([$(stringify!($name)),*].contains(&name), "{name} is not listed");
            }
        }
    };
}

scenarios! {
    a_repeated_call_allocates_nothing: "shm";
    bad_arguments_to_calls: "shm";
    bad_arguments_to_joining: "shm";
    destroyed_and_foreign_handles: "shm";
    versions: "shm";
    collectives_between_threads: "shm" "tcp";
    collectives_between_processes: "shm" "tcp";
    types_and_operators: "shm";
    uneven_collectives: "shm" "tcp";
    scans_and_added_types_and_operators: "shm" "tcp";
    bad_arguments_to_added_calls: "shm" "tcp";
    a_scalar_in_memory_is_read_when_the_call_runs: "shm";
    allocated_and_registered_memory: "shm";
    survivors_name_a_killed_rank_and_shrink: "shm" "tcp";
    survivors_recover_while_a_second_rank_dies: "shm" "tcp";
    a_plain_shrink_leaves_the_parent_working: "shm";
    ranks_that_disagree_get_both_calls: "shm" "tcp";
    another_thread_aborts_a_join_a_call_or_a_split: "shm" "tcp";
    abort_races_with_calls_and_leaks_nothing: "shm";
    a_forked_child_harms_nothing: "shm" "tcp";
    one_thread_joins_splits_and_ends_every_rank: "shm" "tcp";
    nested_groups_start_at_the_outermost_end: "shm";
    a_groups_time_grows_in_line_with_its_calls: "shm";
    a_group_belongs_to_its_thread: "shm";
    a_refused_call_drops_its_whole_group: "shm";
    a_group_that_cannot_finish_joining_does_not_wait: "shm";
    an_exit_handler_may_end_communicators: "shm";
    non_blocking_join_and_split: "shm";
    configs_of_every_release: "shm";
    a_named_network_is_the_only_one_and_the_environment_wins: "tcp";
    ranks_meet_at_nccl_comm_id: "shm";
    split_between_processes: "shm";
    call_configs_of_every_size: "shm";
    a_suspended_communicator_refuses_calls_until_it_resumes: "shm";
    revoking_ends_a_stuck_call_and_leaves_the_handle: "shm" "tcp";
    properties_and_teams_offer_no_device_api: "shm";
    encryption_needs_one_key_and_a_refusal_sends_nothing: "tcp";
    one_thread_grows_a_communicator_with_an_id_that_serves_once: "shm" "tcp";
    parameters_are_the_settings: "shm";
    puts_go_round_a_ring_of_windows: "shm" "tcp";
    one_thread_registers_windows_in_a_group: "shm" "tcp";
    a_simulated_group_takes_longer_with_more_bytes: "shm" "tcp";
}

#[test]
fn the_static_library_serves_the_same_client() {
    let archive = library("libnccl.a");
    let program =
        build("static", &[archive.to_str().unwrap(), "-ldl", "-lm", "-Wl,--gc-sections,-S"]);
    for scenario in ["versions", "collectives_between_processes"] {
        succeed(client(&program).arg(scenario));
    }
}

#[test]
fn nccl_debug_says_once_that_allfold_is_in_use() {
    let said = |level| {
        let mut client = client(&PROGRAM);
        let output = client.arg("types_and_operators").env("NCCL_DEBUG", level).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap().matches("is in use").count()
    };
    assert_eq!([said("VERSION"), said("info"), said("")], [1, 1, 0]);
}
