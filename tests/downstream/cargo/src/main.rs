//! An all-reduce of host buffers between two ranks in one thread, through bindgen's bindings.

#[allow(warnings)]
mod nccl {
    include!(concat!(env!("OUT_DIR"), "/nccl.rs"));
}

use std::ptr::null_mut;

use nccl::*;

fn main() {
    let ok = |result| assert_eq!(result, ncclSuccess);
    let mut id = ncclUniqueId { internal: [0; 128] };
    let mut comms = [null_mut(); 2];
    let mut values = [20_i32, 22];
    // SAFETY: every pointer is to a local that outlives the group in which it is used.
    unsafe {
        ok(ncclGetUniqueId(&mut id));
        ok(ncclGroupStart());
        for (rank, comm) in (0..).zip(&mut comms) {
            ok(ncclCommInitRank(comm, 2, id, rank));
        }
        ok(ncclGroupEnd());
        ok(ncclGroupStart());
        for (comm, value) in comms.into_iter().zip(&mut values) {
            let value = std::ptr::from_mut(value).cast();
            ok(ncclAllReduce(value, value, 1, ncclInt32, ncclSum, comm, null_mut()));
        }
        ok(ncclGroupEnd());
        comms.into_iter().for_each(|comm| ok(ncclCommDestroy(comm)));
    }
    assert_eq!(values[0], values[1]);
    println!("sum {}", values[0]);
}
