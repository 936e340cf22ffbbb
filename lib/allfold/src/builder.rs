//! The choices that a program makes for a new communicator.

use std::time::Duration;

use allfold_bootstrap::Encryption;

use crate::Network;

/// Choices for a new [`Communicator`](crate::Communicator). They win over the
/// [settings](crate::settings).
///
/// ```no_run
/// use allfold::{Communicator, Job};
///
/// let world = Communicator::builder().gpu(Job::from_env()?.local_rank()).from_env()?;
/// # Ok::<(), allfold::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    pub(crate) gpu: Option<GpuChoice>,
    pub(crate) timeout: Option<Option<Duration>>,
    pub(crate) max_blocks: Option<u32>,
    pub(crate) network: Option<Network>,
    pub(crate) encryption: Option<Encryption>,
    pub(crate) nccl_rules: bool,
    pub(crate) one_machine: bool,
    /// Whether all the first ranks are in this process. Those that are added later need not be.
    pub(crate) one_process: bool,
    pub(crate) name: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum GpuChoice {
    Current,
    Ordinal(usize),
}

impl Builder {
    /// Serves buffers on this GPU as well as in host memory. Every rank needs a GPU for that, but
    /// ranks may share one.
    pub fn gpu(mut self, ordinal: usize) -> Self {
        self.gpu = Some(GpuChoice::Ordinal(ordinal));
        self
    }

    /// Serves the GPU of the joining thread's CUDA context, else GPU 0. Where a rank has no GPU or
    /// no driver, the communicator serves host memory only.
    pub fn current_gpu(mut self) -> Self {
        self.gpu = Some(GpuChoice::Current);
        self
    }

    /// How long joining, or one wait for another rank, may last. `None` is no limit.
    pub fn timeout(mut self, timeout: Option<Duration>) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// What `allfold status` and timelines call the communicator.
    pub fn name(mut self, name: &str) -> Self {
        self.name = Some(name.into());
        self
    }

    /// The most thread blocks that one GPU kernel uses.
    pub fn max_blocks(mut self, blocks: u32) -> Self {
        self.max_blocks = Some(blocks.max(1));
        self
    }

    /// Allows only this network between hosts. As in NCCL, `NCCL_NET` wins over it.
    pub fn network(mut self, network: Network) -> Self {
        self.network = Some(network);
        self
    }

    /// Encrypts the data that crosses TCP, and uses no RDMA. Every rank gives the same `key`, which
    /// connections then need as well as the job's secret. It may be empty.
    pub fn encrypt(mut self, key: &[u8]) -> Self {
        self.encryption = Some(Encryption::new(key));
        self
    }

    /// Behaves as NCCL's clients expect. Calls have no timeout unless one is set. After a GPU call
    /// fails, its stream stays blocked until the caller has been handed the error or has aborted.
    pub fn nccl_rules(mut self) -> Self {
        self.nccl_rules = true;
        self
    }

    /// Says that all ranks are on this machine, so that nothing listens beyond loopback even while
    /// they join, or when the communicator grows.
    pub fn one_machine(mut self) -> Self {
        self.one_machine = true;
        self
    }
}
