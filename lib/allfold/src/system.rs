//! What this machine offers allfold, for `allfold doctor`.

use std::net::IpAddr;

use allfold_cuda::GpuInfo;
use allfold_transport::{RdmaSurvey, plugin_survey};

use crate::{Result, recipe::net_config, settings::Settings};

/// The hardware and limits that were found. A part that is absent has the reason in its place.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// The SIMD instructions that host reductions use.
    pub instruction_set: String,
    /// The newest CUDA version that the driver supports, as major and minor.
    pub driver: Result<(u32, u32), String>,
    /// The GPU architectures that this build has machine code for. The driver compiles PTX for others.
    pub machine_code: Vec<i32>,
    /// A line for each GPU, by ordinal.
    pub gpus: Vec<String>,
    /// The interfaces that the settings allow, with the one that is tried first at the front.
    pub interfaces: Result<Vec<(String, IpAddr)>, String>,
    /// A line for each port of each RDMA device.
    pub rdma_ports: Vec<String>,
    /// The port and address that RDMA links would use.
    pub rdma_choice: Result<String, String>,
    /// A line for each GPU on the PCI bus: its place, its adapters, and how far the others are.
    pub topology: Vec<String>,
    /// The network plug-in and its device, if there is one or one was asked for.
    pub plugin: Option<Result<String, String>>,
    /// The bytes that this process may lock, if there is a limit.
    pub locked_memory_limit: Option<u64>,
    /// The bytes that each RDMA link locks.
    pub locked_bytes_per_link: usize,
}

/// Looks at the machine as the settings have it. Unlike host-only calls, it loads CUDA's driver.
pub fn survey() -> Result<Survey> {
    let config = net_config(&Settings::load()?.values);
    let interfaces = allfold_bootstrap::interfaces(&config).map_err(|error| error.to_string());
    let rdma = RdmaSurvey::new(&config.rdma);
    let cuda = allfold_cuda::survey().map_err(|error| error.to_string());
    Ok(Survey {
        instruction_set: allfold_fold::InstructionSet::best().to_string(),
        machine_code: allfold_cuda::machine_code(),
        gpus: cuda.iter().flat_map(|cuda| &cuda.gpus).map(describe).collect(),
        driver: cuda.map(|survey| survey.cuda),
        interfaces: interfaces.map(|all| all.into_iter().map(|it| (it.name, it.address)).collect()),
        rdma_ports: rdma.ports,
        topology: rdma.topology,
        plugin: plugin_survey(&config),
        rdma_choice: if config.transports.rdma {
            rdma.choice
        } else {
            Err("it is turned off".into())
        },
        locked_memory_limit: rdma.locked_memory_limit,
        locked_bytes_per_link: rdma.locked_bytes_per_link,
    })
}

fn describe(GpuInfo { name, architecture }: &GpuInfo) -> String {
    format!("{name}, compute capability {}.{}", architecture / 10, architecture % 10)
}
