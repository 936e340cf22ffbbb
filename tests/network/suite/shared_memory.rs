//! Ranks of one host share memory whatever has become of `/dev/shm`.

use crate::{host::Host, job::Job};

fn works_after(setup: &str) {
    let host = Host::new("node");
    host.sh(&format!("{setup}; ! echo 1 2>/dev/null >/dev/shm/probe"));
    Job::start(&[&host; 3], "ALLFOLD_TRANSPORT=shm").works();
}

#[test]
fn with_dev_shm_full() {
    works_after("mount -t tmpfs -o size=4k none /dev/shm; head -c 4096 /dev/zero >/dev/shm/filler");
}

#[test]
fn with_dev_shm_missing() {
    works_after("mount -t tmpfs none /dev; touch /dev/null");
}
