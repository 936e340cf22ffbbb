//! allfold's verbs layer, compiled from its own source, against the `ibverbs` crate.
//!
//! `layout` runs anywhere. `transfer` needs a device: ci/stages/rdma runs it in a guest.

mod layout;
mod transfer;

#[allow(dead_code, unused_imports)]
#[path = "../../../../../lib/net/src/rdma/verbs/mod.rs"]
mod verbs;

/// All that the verbs layer uses of its crate, for a program that never forks.
mod fork {
    pub(crate) struct Process;

    impl Process {
        pub(crate) fn current() -> Self {
            Self
        }

        pub(crate) fn is_current(&self) -> bool {
            true
        }
    }

    pub(crate) fn between_forks<T>(change: impl FnOnce() -> T) -> T {
        change()
    }
}
