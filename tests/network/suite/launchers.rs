//! `allfold bench` joins the job that a launcher started.

use std::process::{Command, Output, Stdio};

use crate::{
    host::{Host, pair},
    job::allfold,
};

fn bench(command: &mut Command) -> &mut Command {
    command.arg(allfold()).args(["bench", "--sizes", "8,64K", "--seconds", "0.01", "--json"]);
    command.env("ALLFOLD_TIMEOUT", "40").stdout(Stdio::piped()).stderr(Stdio::piped())
}

/// Checks that there is one report, of one job with all the ranks in it.
#[track_caller]
fn assert_one_job(output: &Output, ranks: usize) {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&report["ranks"], &report["wrong"]), (&ranks.into(), &0.into()), "{report}");
    assert_eq!(report["results"].as_array().unwrap().len(), 2);
}

/// Two jobs at once, which nobody has told where to meet.
fn two_jobs_on_one_host(launcher: &[&str]) {
    let (host, home) = (Host::new("workstation"), tempfile::tempdir().unwrap());
    let jobs = [3, 2].map(|ranks: usize| {
        let mut command = host.command("timeout");
        command.arg("60").args(launcher).args(["-n", &ranks.to_string()]);
        // Open MPI's launchers race to make one folder under TMPDIR.
        let own = home.path().join(ranks.to_string());
        std::fs::create_dir(&own).unwrap();
        command.env("HOME", &own).env("TMPDIR", &own).stdin(Stdio::null());
        (bench(&mut command).spawn().unwrap(), ranks)
    });
    for (job, ranks) in jobs {
        assert_one_job(&job.wait_with_output().unwrap(), ranks);
    }
}

#[test]
fn open_mpi() {
    let options = ["--allow-run-as-root", "--oversubscribe", "--mca", "plm", "isolated"];
    two_jobs_on_one_host(&[&["mpirun.openmpi"][..], &options].concat());
}

#[test]
fn mpich() {
    two_jobs_on_one_host(&["mpirun.mpich", "-launcher", "fork", "-hosts", "localhost"]);
}

#[test]
fn slurms_variables_on_two_hosts() {
    let (hosts, _switch) = pair();
    let names = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&names, "10.1.0.1 node-0\n").unwrap();
    hosts[1].sh(&format!("mount --bind {} /etc/hosts", names.path().display()));
    let tasks = [0, 1, 2, 3].map(|task: usize| {
        let mut command = hosts[task / 2].command("env");
        command.args(["SLURM_JOB_ID=4242", "SLURM_STEP_ID=0", "SLURM_STEP_NODELIST=node-[0-1]"]);
        command.args(["SLURM_STEP_NUM_TASKS=4", "SLURM_STEP_TASKS_PER_NODE=2(x2)"]);
        command.args([format!("SLURM_PROCID={task}"), format!("SLURM_LOCALID={}", task % 2)]);
        bench(&mut command).spawn().unwrap()
    });
    let outputs = tasks.map(|task| task.wait_with_output().unwrap());
    assert_one_job(&outputs[0], 4);
    assert!(outputs[1..].iter().all(|output| output.status.success() && output.stdout.is_empty()));
}
