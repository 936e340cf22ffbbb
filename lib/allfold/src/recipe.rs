//! A builder's choices and the settings, merged on the caller's thread.

use std::time::Duration;

use allfold_bootstrap::Encryption;
use allfold_cuda::{Distance, Gpu};
use allfold_os::above_standard_streams;

use crate::{Builder, Network, Result, VERSION, builder::GpuChoice, log, settings::Values};

const TIMEOUT: Duration = Duration::from_secs(30 * 60);
const STALL_WARNING: Duration = Duration::from_secs(60);

/// How long a call's waits may last.
#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    pub(crate) call: Option<Duration>,
    /// Whether the program chose `call`, and not a setting.
    is_programs: bool,
    pub(crate) stall_warning: Option<Duration>,
}

impl Timeouts {
    pub(crate) fn set_by_program(&mut self, call: Option<Duration>) {
        (self.call, self.is_programs) = (call, true);
    }

    /// Who chose the timeout of calls.
    pub(crate) fn origin(self) -> &'static str {
        if self.is_programs { "the timeout that the program set" } else { "ALLFOLD_TIMEOUT" }
    }
}

/// Everything that a thread needs to make a communicator, with no look at the environment.
#[derive(Clone)]
pub(crate) struct Recipe {
    pub(crate) values: Values,
    pub(crate) gpu: Option<Gpu>,
    /// Whether a builder chose the timeout, so that the setting does not apply.
    has_own_timeout: bool,
    nccl_rules: bool,
    /// Whether a builder said that all ranks are on this machine, as opposed to their being found so.
    keeps_to_one_machine: bool,
    /// Children do not inherit it.
    pub(crate) name: Option<String>,
    /// Which of its process's ranks this is, in the communicator that it descends from.
    pub(crate) thread: Option<u32>,
}

impl Recipe {
    pub(crate) fn new(builder: &Builder) -> Result<Self> {
        Self {
            values: log::load_settings()?.values,
            gpu: None,
            has_own_timeout: false,
            nccl_rules: false,
            keeps_to_one_machine: false,
            name: None,
            thread: None,
        }
        .with(builder)
    }

    /// This recipe, but for what `builder` chooses.
    pub(crate) fn with(mut self, builder: &Builder) -> Result<Self> {
        self.values.timeout = builder.timeout.or(self.values.timeout);
        self.has_own_timeout |= builder.timeout.is_some();
        self.values.max_blocks = builder.max_blocks.or(self.values.max_blocks);
        self.values.chosen_network = builder.network.or(self.values.chosen_network);
        self.values.chosen_encryption = builder.encryption.or(self.values.chosen_encryption);
        self.nccl_rules |= builder.nccl_rules;
        self.keeps_to_one_machine |= builder.one_machine;
        self.name = builder.name.clone();
        if builder.one_machine || builder.one_process {
            (self.values.one_machine, self.values.interfaces) = (true, None);
        }
        self.gpu = match (builder.gpu, self.gpu) {
            (Some(GpuChoice::Ordinal(ordinal)), _) => {
                Some(above_standard_streams(|| Gpu::open(ordinal))?)
            }
            (Some(GpuChoice::Current), None) => above_standard_streams(Gpu::current)?,
            (_, inherited) => inherited,
        };
        Ok(self)
    }

    /// This recipe, for a communicator that ranks on other machines may join.
    pub(crate) fn opened(mut self) -> Result<Self> {
        if !self.keeps_to_one_machine {
            self.values.one_machine = false;
            self.values.interfaces = log::load_settings()?.values.interfaces;
        }
        Ok(self)
    }

    pub(crate) fn timeouts(&self) -> Timeouts {
        Timeouts {
            call: self.values.timeout.unwrap_or((!self.nccl_rules).then_some(TIMEOUT)),
            is_programs: self.has_own_timeout,
            stall_warning: self.values.stall_warning.unwrap_or(Some(STALL_WARNING)),
        }
    }

    pub(crate) fn cuda_config(&self) -> allfold_cuda::Config {
        allfold_cuda::Config {
            max_blocks: self.values.max_blocks(),
            p2p_level: self.values.p2p_level(),
            virtual_memory: self.values.virtual_memory(),
            stream_waits: self.values.stream_waits != Some(false),
            kernels: self.values.kernels.clone(),
            hold_on_failure: self.nccl_rules,
            times_every_call: self.values.trace.is_some(),
            socket_threads: self.values.socket_threads,
            gpu_direct_level: self.values.gpu_direct_level.unwrap_or(Distance::Pxb),
            force_flush: self.values.force_flush == Some(true),
        }
    }
}

pub(crate) fn net_config(values: &Values) -> allfold_bootstrap::Config {
    let mut config = allfold_bootstrap::Config::default();
    config.transports = values.transports.unwrap_or_default();
    config.transports.shm &= values.shm_disable != Some(true);
    let network = values.network.unwrap_or(values.chosen_network);
    config.transports.plugin &=
        network.is_none() && values.plugins.as_ref().is_none_or(|it| !it.is_empty());
    config.plugin.names = values.plugins.clone().unwrap_or_default();
    config.plugin.is_preferred = values.plugins.is_some() || values.network == Some(None);
    config.transports.tcp &= network != Some(Network::Ib);
    config.transports.rdma &= values.ib_disable != Some(true) && network != Some(Network::Socket);
    let by_setting = (values.encrypt == Some(true)).then(|| Encryption::new(&[]));
    config.encryption = values.chosen_encryption.or(by_setting);
    config.interfaces = values.interfaces.clone().unwrap_or_default();
    config.family = values.family.unwrap_or_default();
    config.one_host = values.one_machine;
    config.host_id = values.host_id.clone();
    config.ports = values.ports.clone();
    config.rdma.devices = values.ib_hca.clone();
    config.rdma.gid_index = values.ib_gid_index.and_then(|index| index.try_into().ok());
    config.rdma.address_family = values.ib_address_family.unwrap_or_default();
    config.rdma.address_range = values.ib_address_range;
    config.rdma.roce_version = values.ib_roce_version;
    config.rdma.partition_index = values.ib_partition_index.unwrap_or(0);
    let or_default = |value: Option<i32>| value.and_then(|it| it.try_into().ok()).unwrap_or(0);
    config.rdma.service_level = or_default(values.ib_service_level);
    config.rdma.traffic_class = or_default(values.ib_traffic_class);
    config.rdma.timeout = values.ib_timeout.unwrap_or(config.rdma.timeout);
    config.rdma.retries = values.ib_retries.unwrap_or(config.rdma.retries);
    config.rdma.queue_pairs = values.ib_queue_pairs.unwrap_or(config.rdma.queue_pairs);
    config.rdma.relaxed_ordering = values.ib_relaxed_ordering != Some(false);
    config.rdma.crosses_rails = values.cross_nic != Some(false);
    config.join_timeout = values.timeout.unwrap_or(Some(TIMEOUT));
    // Another version may plan a call in another way.
    config.agree = vec![("allfold's version".into(), VERSION.into())];
    config
}
