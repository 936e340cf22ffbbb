//! What a listener on the wire sees.

use crate::{host::pair, job::Job};

/// How many packets of a message of 1 MiB hold its bytes in the clear.
fn readable_packets(settings: &str) -> u64 {
    let ([a, b], _switch) = pair();
    // Eight of the message's bytes, at some way into the packet.
    b.sh("nft 'table inet tap { chain in { type filter hook input priority 0; @th,4096,64 0x0707070707070707 counter; }; }'");
    let job = Job::start(&[&a, &b], settings);
    job.works()
        .ranks
        .iter()
        .zip(["send 1 1048576", "receive 0 1048576"])
        .for_each(|(rank, order)| rank.tell(order));
    job.expect("done");
    let listing = b.sh("nft list table inet tap");
    listing.split("packets ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn encrypted_data_cannot_be_read() {
    assert!(readable_packets("") > 0);
    assert_eq!(readable_packets("ALLFOLD_ENCRYPT=1"), 0);
}
