//! Every setting, declared once: how it is read, and what `docs/settings.md` says of it.

use std::{
    ffi::{OsStr, OsString},
    ops::RangeInclusive,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::Duration,
};

use allfold_bootstrap::{Encryption, Family, InterfaceFilter, Transports};
use allfold_cuda::Distance;
use ipnet::IpNet;
use tracing::level_filters::LevelFilter;

use self::Reader::{Bytes, Text};
use super::{size::parse_size, value};
use crate::Network;

/// One row of the table of settings.
#[derive(Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The name, in the environment or in a file.
    pub name: &'static str,
    /// The values that it takes, in Markdown.
    pub choices: &'static str,
    /// What holds when it is not set, in Markdown.
    pub default: &'static str,
    /// What it does, in Markdown.
    pub purpose: &'static str,
    read: Reader,
}

/// Puts a value in its place, or gives `None` if it is not one of the choices.
#[derive(Debug)]
enum Reader {
    Text(fn(&mut Values, &str) -> Option<()>),
    /// For secrets, names and paths, which need not be text.
    Bytes(fn(&mut Values, &OsStr)),
}

impl Setting {
    /// A value of this setting as a number, if it is one. A switch is 0 or 1.
    pub fn integer(&self, value: &str) -> Option<i64> {
        if self.choices == SWITCH {
            value::nccl_switch(value).map(i64::from)
        } else {
            value.parse().ok()
        }
    }

    pub(super) fn apply(&self, values: &mut Values, value: &OsStr) -> Option<()> {
        match self.read {
            Text(read) => read(values, value.to_str()?),
            Bytes(read) => {
                read(values, value);
                Some(())
            }
        }
    }
}

/// What the settings say. `None` is "not set".
#[derive(Clone, Debug, Default)]
pub(crate) struct Values {
    pub(crate) timeout: Option<Option<Duration>>,
    pub(crate) stall_warning: Option<Option<Duration>>,
    pub(crate) transports: Option<Transports>,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    pub(crate) cache_bytes: Option<usize>,
    pub(crate) root: Option<String>,
    pub(crate) secret: Option<OsString>,
    pub(crate) encrypt: Option<bool>,
    pub(crate) log: Option<LevelFilter>,
    pub(crate) trace: Option<PathBuf>,
    pub(crate) nvtx_tool: Option<PathBuf>,
    pub(crate) enable: Option<bool>,
    pub(crate) quorum: Option<bool>,
    pub(crate) stream_waits: Option<bool>,
    pub(crate) kernels: Option<PathBuf>,
    pub(crate) nccl_debug: Option<LevelFilter>,
    pub(crate) log_file: Option<OsString>,
    pub(crate) comm_id: Option<String>,
    pub(crate) interfaces: Option<InterfaceFilter>,
    pub(crate) family: Option<Family>,
    pub(crate) socket_threads: Option<u32>,
    pub(crate) host_id: Option<String>,
    pub(crate) shm_disable: Option<bool>,
    pub(crate) p2p_disable: Option<bool>,
    pub(crate) p2p_level: Option<Distance>,
    pub(crate) p2p_direct_disable: Option<bool>,
    pub(crate) local_register: Option<bool>,
    pub(crate) cumem_enable: Option<bool>,
    /// `None` inside stands for a plug-in's name.
    pub(crate) network: Option<Option<Network>>,
    pub(crate) plugins: Option<Vec<String>>,
    pub(crate) gpu_direct_level: Option<Distance>,
    pub(crate) force_flush: Option<bool>,
    pub(crate) cross_nic: Option<bool>,
    pub(crate) ib_timeout: Option<u8>,
    pub(crate) ib_retries: Option<u8>,
    pub(crate) ib_queue_pairs: Option<u8>,
    pub(crate) ib_relaxed_ordering: Option<bool>,
    pub(crate) ib_disable: Option<bool>,
    pub(crate) ib_hca: Option<String>,
    pub(crate) ib_gid_index: Option<i32>,
    pub(crate) ib_address_family: Option<Family>,
    pub(crate) ib_address_range: Option<IpNet>,
    pub(crate) ib_roce_version: Option<u8>,
    pub(crate) ib_partition_index: Option<u16>,
    pub(crate) ib_service_level: Option<i32>,
    pub(crate) ib_traffic_class: Option<i32>,
    pub(crate) max_blocks: Option<u32>,
    pub(crate) max_channels: Option<u32>,
    /// The program's choice, which is no setting and gives way to `network`.
    pub(crate) chosen_network: Option<Network>,
    /// The program's request, which holds whatever `encrypt` says.
    pub(crate) chosen_encryption: Option<Encryption>,
    /// Whether all ranks are known to be on this machine. No setting says so.
    pub(crate) one_machine: bool,
}

impl Values {
    pub(crate) fn p2p_level(&self) -> Option<Distance> {
        let disabled = (self.p2p_disable == Some(true)).then_some(Distance::Loc);
        disabled.or(self.p2p_level)
    }

    pub(crate) fn max_blocks(&self) -> Option<u32> {
        self.max_blocks.into_iter().chain(self.max_channels).min()
    }

    pub(crate) fn virtual_memory(&self) -> bool {
        self.cumem_enable != Some(false)
    }

    /// Whether peers may read this rank's registered GPU buffers in place.
    pub(crate) fn zero_copy(&self) -> bool {
        self.local_register != Some(false) && self.p2p_direct_disable != Some(true)
    }
}

const TIME: &str = "a time (`90`, `90s`, `5m`, `2h`) or `off`";
const SWITCH: &str = "`1` or `0` (`on`, `off`, `true`, `false`)";

fn set<T>(field: &mut Option<T>, value: Option<T>) -> Option<()> {
    *field = Some(value?);
    Some(())
}

/// Every setting that allfold reads.
pub static TABLE: &[Setting] = &[
    Setting {
        name: "ALLFOLD_TIMEOUT",
        choices: TIME,
        default: "`30m`; calls through NCCL's ABI have no limit",
        purpose: "How long joining, or one wait for another rank, may last before it fails.",
        read: Text(|to, text| set(&mut to.timeout, value::limit(text))),
    },
    Setting {
        name: "ALLFOLD_STALL_WARNING",
        choices: TIME,
        default: "`60s`",
        purpose: "How long a wait lasts before a warning names the ranks that are behind.",
        read: Text(|to, text| set(&mut to.stall_warning, value::limit(text))),
    },
    Setting {
        name: "ALLFOLD_QUORUM",
        choices: SWITCH,
        default: "`1`",
        purpose: "`0` lets a [minority](faults.md#one-communicator) of the ranks shrink, for jobs with a coordinator of their own.",
        read: Text(|to, text| set(&mut to.quorum, value::switch(text))),
    },
    Setting {
        name: "ALLFOLD_TRANSPORT",
        choices: "`auto`, or a list of `shm`, `tcp`, `rdma` and `plugin`",
        default: "`auto`",
        purpose: "The links that ranks may use. Each pair takes the fastest that both can.",
        read: Text(|to, text| set(&mut to.transports, value::transports(text))),
    },
    Setting {
        name: "ALLFOLD_PORT_RANGE",
        choices: "`first-last`, from 1 to 65535",
        default: "any free port",
        purpose: "The TCP ports to listen on, for a firewall.",
        read: Text(|to, text| set(&mut to.ports, value::ports(text))),
    },
    Setting {
        name: "ALLFOLD_CACHE_SIZE",
        choices: "a size (`524288`, `512K`, `4M`)",
        default: "`4M`; `1M` with 8 or more ranks on a machine, or more than cores",
        purpose: "The CPU cache that a rank can count on. Host outputs of this size or more are written around it.",
        read: Text(|to, text| set(&mut to.cache_bytes, parse_size(text).ok())),
    },
    Setting {
        name: "ALLFOLD_ROOT",
        choices: "`host:port`",
        default: "found from the launcher's variables",
        purpose: "Where rank 0 of a job that a launcher started listens for the others.",
        read: Text(|to, text| set(&mut to.root, value::address(text))),
    },
    Setting {
        name: "ALLFOLD_SECRET",
        choices: "any bytes, the same on every rank",
        default: "the launcher's secret, else the [user's key](networking.md#secrets)",
        purpose: "What a rank must know to join a launcher's job, or at `ALLFOLD_ROOT` or `NCCL_COMM_ID`.",
        read: Bytes(|to, bytes| to.secret = Some(bytes.into())),
    },
    Setting {
        name: "ALLFOLD_ENCRYPT",
        choices: SWITCH,
        default: "`0`",
        purpose: "`1` [encrypts](networking.md#encryption) the data that crosses TCP, and turns RDMA off. Every rank sets it.",
        read: Text(|to, text| set(&mut to.encrypt, value::switch(text))),
    },
    Setting {
        name: "ALLFOLD_LOG",
        choices: "`off`, `error`, `warn`, `info`, `debug` or `trace`",
        default: "`warn`",
        purpose: "What to print to standard error: `info` adds the links chosen, `debug` the plans.",
        read: Text(|to, text| set(&mut to.log, value::level(text))),
    },
    Setting {
        name: "ALLFOLD_TRACE",
        choices: "a folder",
        default: "none",
        purpose: "Has every call timed, and [written there](inspecting.md#timelines) for `allfold trace`.",
        read: Bytes(|to, bytes| to.trace = Some(bytes.into())),
    },
    Setting {
        name: "NVTX_INJECTION64_PATH",
        choices: "a path",
        default: "none",
        purpose: "The library that gets an [NVTX range](inspecting.md#nsight) for each call. Nsight sets it.",
        read: Bytes(|to, bytes| to.nvtx_tool = Some(bytes.into())),
    },
    Setting {
        name: "ALLFOLD_ENABLE",
        choices: SWITCH,
        default: "`1`",
        purpose: "`0` gives one process NVIDIA's library back where allfold is the default.",
        read: Text(|to, text| set(&mut to.enable, value::switch(text))),
    },
    Setting {
        name: "ALLFOLD_KERNELS",
        choices: "a path",
        default: "the built-in kernels",
        purpose: "A PTX, cubin or fatbin file to load the GPU kernels from.",
        read: Bytes(|to, bytes| to.kernels = Some(bytes.into())),
    },
    Setting {
        name: "ALLFOLD_STREAM_WAITS",
        choices: SWITCH,
        default: "`1`",
        purpose: "`0` makes processes that take turns on one GPU spin in kernels, as on old drivers.",
        read: Text(|to, text| set(&mut to.stream_waits, value::switch(text))),
    },
    Setting {
        name: "ALLFOLD_CONF_FILE",
        choices: "a path",
        default: "none",
        purpose: "A file of settings. Only the environment can name it.",
        read: Bytes(|_, _| {}),
    },
    Setting {
        name: "NCCL_CONF_FILE",
        choices: "a path",
        default: "`~/.nccl.conf`",
        purpose: "NCCL's file of settings. Only the environment can name it.",
        read: Bytes(|_, _| {}),
    },
    Setting {
        name: "NCCL_DEBUG",
        choices: "`VERSION`, `WARN`, `INFO` or `TRACE`",
        default: "none",
        purpose: "Prints one line to say that allfold is in use. `INFO` is `ALLFOLD_LOG=debug`, \
                  unless that is set.",
        read: Text(|to, text| set(&mut to.nccl_debug, value::nccl_level(text))),
    },
    Setting {
        name: "NCCL_DEBUG_FILE",
        choices: "a path, with `%h` for the host and `%p` for the process id",
        default: "standard error",
        purpose: "Where the log goes.",
        read: Bytes(|to, bytes| to.log_file = Some(bytes.into())),
    },
    Setting {
        name: "NCCL_COMM_ID",
        choices: "`host:port`",
        default: "none",
        purpose: "Makes every new unique id mean this address, where rank 0 listens.",
        read: Text(|to, text| set(&mut to.comm_id, value::address(text))),
    },
    Setting {
        name: "NCCL_SOCKET_IFNAME",
        choices: "a list of prefixes (`eth,ib`); `=` first for whole names, `^` first to exclude",
        default: "every interface that is up",
        purpose: "The network interfaces to use.",
        read: Text(|to, text| set(&mut to.interfaces, text.parse().ok())),
    },
    Setting {
        name: "NCCL_SOCKET_FAMILY",
        choices: "`AF_INET` or `AF_INET6`",
        default: "both",
        purpose: "Uses only IPv4 or only IPv6.",
        read: Text(|to, text| set(&mut to.family, value::family(text))),
    },
    Setting {
        name: "NCCL_SOCKET_NTHREADS",
        choices: "a number from 1 to 16",
        default: "as many as have a core to spare",
        purpose: "The threads, each with sockets of its own, that move a rank's GPU data over TCP. At most 4 are used.",
        read: Text(|to, text| {
            set(&mut to.socket_threads, text.parse().ok().filter(|it| (1..=16).contains(it)))
        }),
    },
    Setting {
        name: "NCCL_HOSTID",
        choices: "any text",
        default: "none",
        purpose: "Ranks with different values treat each other as being on different hosts.",
        read: Bytes(|to, bytes| to.host_id = Some(bytes.as_bytes().escape_ascii().to_string())),
    },
    Setting {
        name: "NCCL_SHM_DISABLE",
        choices: SWITCH,
        default: "`0`",
        purpose: "Takes `shm` out of `ALLFOLD_TRANSPORT`.",
        read: Text(|to, text| set(&mut to.shm_disable, value::nccl_switch(text))),
    },
    Setting {
        name: "NCCL_P2P_DISABLE",
        choices: SWITCH,
        default: "`0`",
        purpose: "Makes `NCCL_P2P_LEVEL` `LOC`, whatever it says: data between GPUs goes through the host's memory.",
        read: Text(|to, text| set(&mut to.p2p_disable, value::nccl_switch(text))),
    },
    Setting {
        name: "NCCL_P2P_LEVEL",
        choices: "`LOC`, `NVL`, `PIX`, `PXB`, `PHB` or `SYS`, or NCCL's other names and numbers",
        default: "`PXB`, where NVML can tell",
        purpose: "How far apart two GPUs may be and still map each other's memory. Each pair decides for itself.",
        read: Text(|to, text| set(&mut to.p2p_level, value::distance(text))),
    },
    Setting {
        name: "NCCL_P2P_DIRECT_DISABLE",
        choices: SWITCH,
        default: "`0`",
        purpose: "Keeps other GPUs from reading this rank's registered buffers in place.",
        read: Text(|to, text| set(&mut to.p2p_direct_disable, value::nccl_switch(text))),
    },
    Setting {
        name: "NCCL_LOCAL_REGISTER",
        choices: SWITCH,
        default: "`1`",
        purpose: "`0` makes registering a buffer do nothing.",
        read: Text(|to, text| set(&mut to.local_register, value::nccl_switch(text))),
    },
    Setting {
        name: "NCCL_CUMEM_ENABLE",
        choices: SWITCH,
        default: "`1`",
        purpose: "`0` avoids CUDA's virtual memory calls: GPUs share memory by CUDA IPC, and registered buffers are copied.",
        read: Text(|to, text| set(&mut to.cumem_enable, value::nccl_switch(text))),
    },
    Setting {
        name: "NCCL_NET",
        choices: "`Socket`, `IB` or a plug-in's name",
        default: "any",
        purpose: "`Socket` leaves only `tcp` between hosts, and `IB` only `rdma`. Any other name puts the network plug-in before RDMA.",
        read: Text(|to, text| set(&mut to.network, Some(Network::named(text)))),
    },
    Setting {
        name: "NCCL_NET_PLUGIN",
        choices: "`none`, or a list of files and of the `NAME`s of `libnccl-net-NAME.so`",
        default: "`libnccl-net.so`, where RDMA does not work",
        purpose: "The [network plug-in](plugins.md). The first that starts is used, before RDMA.",
        read: Text(|to, text| set(&mut to.plugins, value::plugins(text))),
    },
    Setting {
        name: "NCCL_NET_GDR_LEVEL",
        choices: "as for `NCCL_P2P_LEVEL`",
        default: "`PXB`",
        purpose: "How far a GPU may be from its RDMA adapters for those to read and write its memory. `LOC` turns GPUDirect off.",
        read: Text(|to, text| set(&mut to.gpu_direct_level, value::distance(text))),
    },
    Setting {
        name: "NCCL_NET_FORCE_FLUSH",
        choices: SWITCH,
        default: "`0`",
        purpose: "Flushes what an adapter has written to a GPU, even on those that need no flush.",
        read: Text(|to, text| set(&mut to.force_flush, value::nccl_switch(text))),
    },
    Setting {
        name: "NCCL_CROSS_NIC",
        choices: "`0`, `1` or `2`",
        default: "`2`",
        purpose: "`0` joins only RDMA ports of the same rail, and spares a rail-only fabric the failed tries.",
        read: Text(|to, text| {
            set(&mut to.cross_nic, value::number_in(text, 0..=2).map(|it| it != 0))
        }),
    },
    Setting {
        name: "NCCL_IB_DISABLE",
        choices: SWITCH,
        default: "`0`",
        purpose: "Takes `rdma` out of `ALLFOLD_TRANSPORT`.",
        read: Text(|to, text| set(&mut to.ib_disable, value::nccl_switch(text))),
    },
    Setting {
        name: "NCCL_IB_HCA",
        choices: "a list of `device` or `device:port`, with `=` and `^` as for interfaces",
        default: "any active port",
        purpose: "The RDMA devices to use.",
        read: Text(|to, text| set(&mut to.ib_hca, Some(text.into()))),
    },
    Setting {
        name: "NCCL_IB_GID_INDEX",
        choices: "a number from 0 to 255, or `-1` to choose",
        default: "a routable RoCE v2 address",
        purpose: "The entry of the port's GID table to use.",
        read: Text(|to, text| {
            set(&mut to.ib_gid_index, text.parse().ok().filter(|index| (-1..256).contains(index)))
        }),
    },
    Setting {
        name: "NCCL_IB_ADDR_FAMILY",
        choices: "`AF_INET` or `AF_INET6`",
        default: "both",
        purpose: "Without a GID index, uses only RoCE addresses of this family.",
        read: Text(|to, text| set(&mut to.ib_address_family, value::family(text))),
    },
    Setting {
        name: "NCCL_IB_ADDR_RANGE",
        choices: "a range (`192.0.2.0/24`)",
        default: "any address",
        purpose: "Without a GID index, uses only RoCE addresses in this range.",
        read: Text(|to, text| set(&mut to.ib_address_range, text.parse().ok())),
    },
    Setting {
        name: "NCCL_IB_ROCE_VERSION_NUM",
        choices: "`1` or `2`",
        default: "both",
        purpose: "Without a GID index, uses only addresses of this version of RoCE.",
        read: Text(|to, text| {
            set(&mut to.ib_roce_version, text.parse().ok().filter(|it| matches!(it, 1 | 2)))
        }),
    },
    Setting {
        name: "NCCL_IB_PKEY",
        choices: "a number from 0 to 65535",
        default: "`0`",
        purpose: "The entry of the port's table of partition keys to use.",
        read: Text(|to, text| {
            set(
                &mut to.ib_partition_index,
                value::nccl_number(text).and_then(|it| it.try_into().ok()),
            )
        }),
    },
    Setting {
        name: "NCCL_IB_SL",
        choices: "a number from 0 to 15, or `-1` for the default",
        default: "`0`",
        purpose: "The service level of RDMA packets.",
        read: Text(|to, text| {
            set(&mut to.ib_service_level, text.parse().ok().filter(|sl| (-1..16).contains(sl)))
        }),
    },
    Setting {
        name: "NCCL_IB_TC",
        choices: "a number from 0 to 255, or `-1` for the default",
        default: "`0`",
        purpose: "The traffic class of RoCE packets.",
        read: Text(|to, text| {
            set(&mut to.ib_traffic_class, text.parse().ok().filter(|tc| (-1..256).contains(tc)))
        }),
    },
    Setting {
        name: "NCCL_IB_TIMEOUT",
        choices: "a number from 0 to 31",
        default: "`20`",
        purpose: "An RDMA packet is sent again after 4.096 µs times 2 to this power, or never for 0.",
        read: Text(|to, text| set(&mut to.ib_timeout, value::number_in(text, 0..=31))),
    },
    Setting {
        name: "NCCL_IB_RETRY_CNT",
        choices: "a number from 0; more than 7 counts as 7",
        default: "`6`",
        purpose: "How often it is sent again before its path is given up.",
        read: Text(|to, text| {
            set(&mut to.ib_retries, value::number_in(text, 0..=255).map(|it| it.min(7)))
        }),
    },
    Setting {
        name: "NCCL_IB_QPS_PER_CONNECTION",
        choices: "a number from 1 to 128",
        default: "`1`",
        purpose: "The queue pairs between two ports, which a fabric can route apart. A connection stripes over at most 8 in all.",
        read: Text(|to, text| set(&mut to.ib_queue_pairs, value::number_in(text, 1..=128))),
    },
    Setting {
        name: "NCCL_IB_PCI_RELAXED_ORDERING",
        choices: "`0`, `1` or `2`",
        default: "`2`",
        purpose: "`0` keeps an adapter's writes to memory in order on the PCI bus, which is slower on some hosts.",
        read: Text(|to, text| {
            set(&mut to.ib_relaxed_ordering, value::number_in(text, 0..=2).map(|it| it != 0))
        }),
    },
    Setting {
        name: "NCCL_MAX_CTAS",
        choices: "a number from 1",
        default: "chosen for the GPU",
        purpose: "The most thread blocks that one kernel uses.",
        read: Text(|to, text| {
            set(&mut to.max_blocks, text.parse().ok().filter(|&blocks| blocks > 0))
        }),
    },
    Setting {
        name: "NCCL_MAX_NCHANNELS",
        choices: "a number from 1",
        default: "none",
        purpose: "A second limit on thread blocks. The lower one holds.",
        read: Text(|to, text| {
            set(&mut to.max_channels, text.parse().ok().filter(|&blocks| blocks > 0))
        }),
    },
];
