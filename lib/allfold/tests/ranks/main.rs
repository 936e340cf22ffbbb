//! The library as its users meet it: real ranks, in processes and threads, over real links.
//!
//! Ranks on different "hosts" talk over TCP on loopback. With `ALLFOLD_TRANSPORT=rdma` in the
//! environment they use RDMA instead.

mod arguments;
mod call_path;
mod chaos;
mod closed_streams;
mod collectives;
mod death;
mod disagreement;
mod elastic;
mod encryption;
mod fork;
mod growth;
mod guest;
mod joining;
mod one_sided;
mod plugin;
mod stalls;
mod stores;
mod subsets;
mod threads;
