//! Reporting on this host's ports, and on the choice among them.

use allfold_bootstrap::RdmaConfig;
use allfold_topology::{Adapter, Candidate, Place, adapters, gpus, sysfs};

use super::{LocalPorts, choice, connection::PINNED_BYTES, verbs};
use crate::assignment::Seat;

/// What this host has for RDMA.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RdmaSurvey {
    /// A line for each port of each device: its speed, address and place, or why it would not be
    /// used.
    pub ports: Vec<String>,
    /// The ports and addresses that a rank with no GPU would use, or why it would use none.
    pub choice: Result<String, String>,
    /// A line for each GPU of the host: its place, and its ports with their distances.
    pub topology: Vec<String>,
    /// This process's `ulimit -l` in bytes, if it has one.
    pub locked_memory_limit: Option<u64>,
    /// The bytes that each connection locks at the least.
    pub locked_bytes_per_link: usize,
}

fn describe(place: &Place) -> String {
    let node = place.numa_node.map(|node| format!(", NUMA node {node}")).unwrap_or_default();
    format!("{}{node}", place.address())
}

impl RdmaSurvey {
    /// Lists the ports, and opens the chosen ones to see that they work. Sends nothing.
    pub fn new(config: &RdmaConfig) -> Self {
        let adapters = adapters(sysfs());
        let port = |adapter: &Adapter| match choice::judge(adapter, config) {
            Ok(choice) => adapter
                .place
                .iter()
                .fold(choice.to_string(), |line, it| format!("{line}, at {}", describe(it))),
            Err(refusal) => format!("{adapter} {refusal}"),
        };
        let usable = choice::usable(&adapters, config).unwrap_or_default();
        let usable: Vec<_> = usable.iter().map(|choice| &choice.adapter).collect();
        let candidates: Vec<_> = usable
            .iter()
            .map(|it| Candidate { place: it.place.as_ref(), megabits: it.megabits })
            .collect();
        let all_gpus = gpus(sysfs());
        let gpu = |place: &Place| {
            let seat = Seat::new(Some(place.address()), (0, 1));
            let (assignment, mut line) =
                (seat.assign(&candidates), format!("GPU {}", describe(place)));
            let port =
                |it: usize| format!("{} ({})", usable[it], seat.distance(candidates[it].place));
            line.extend(assignment.near.iter().map(|&it| format!("; uses {}", port(it))));
            line.extend(assignment.spare.map(|it| format!("; spare {}", port(it))));
            let distances = all_gpus
                .iter()
                .map(|it| if it == place { "-".into() } else { place.distance(it).to_string() });
            line.extend((all_gpus.len() > 1).then(|| {
                format!("; to the GPUs by PCI: {}", distances.collect::<Vec<_>>().join(" "))
            }));
            line
        };
        Self {
            ports: adapters.iter().map(port).collect(),
            choice: LocalPorts::open(&adapters, config, &Seat::new(None, (0, 1)))
                .map(|it| it.to_string()),
            topology: all_gpus.iter().map(gpu).collect(),
            locked_memory_limit: verbs::locked_memory_limit(),
            locked_bytes_per_link: PINNED_BYTES,
        }
    }
}
