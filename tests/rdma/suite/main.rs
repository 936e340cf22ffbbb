//! What only RDMA can get wrong. It needs the guests of tests/rdma/rdma-vm, in which
//! ci/stages/rdma also runs the library's own tests of faults and forks.

mod agreement;
mod collectives;
mod host;
mod rails;
mod resources;
mod two_guests;
mod worker;
