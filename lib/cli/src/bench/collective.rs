//! What can be timed, and the shape of each one's traffic.

use allfold::raw::Kind;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Collective {
    #[value(aliases = ["allreduce", "all_reduce"])]
    AllReduce,
    Reduce,
    #[value(alias = "bcast")]
    Broadcast,
    #[value(aliases = ["allgather", "all_gather"])]
    AllGather,
    #[value(aliases = ["reducescatter", "reduce_scatter"])]
    ReduceScatter,
    #[value(aliases = ["alltoall", "all_to_all"])]
    AllToAll,
    Gather,
    Scatter,
    Barrier,
    // Each rank sends to the next and receives from the one before, in one group.
    #[value(aliases = ["sendrecv", "send_receive", "send/receive"])]
    SendReceive,
}

impl Collective {
    /// For `SendReceive`, the first of its two calls.
    pub(super) fn kind(self) -> Kind {
        match self {
            Self::AllReduce => Kind::AllReduce,
            Self::Reduce => Kind::Reduce,
            Self::Broadcast => Kind::Broadcast,
            Self::AllGather => Kind::AllGather,
            Self::ReduceScatter => Kind::ReduceScatter,
            Self::AllToAll => Kind::AllToAll,
            Self::Gather => Kind::Gather,
            Self::Scatter => Kind::Scatter,
            Self::Barrier => Kind::Barrier,
            Self::SendReceive => Kind::Send,
        }
    }

    /// How many blocks a rank reads, and how many it writes.
    pub(super) fn blocks(self, is_root: bool, ranks: u32) -> [usize; 2] {
        match self {
            Self::SendReceive => [1, 1],
            _ => <[u32; 2]>::from(self.kind().blocks(is_root, ranks)).map(|blocks| blocks as usize),
        }
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
    pub(super) fn bus_factor(self, ranks: u32) -> f64 {
        let remote = f64::from(ranks - 1) / f64::from(ranks);
        match self {
            Self::AllReduce => 2.0 * remote,
            Self::AllGather | Self::ReduceScatter | Self::AllToAll => remote,
            Self::Gather | Self::Scatter => remote,
            Self::Reduce | Self::Broadcast | Self::SendReceive | Self::Barrier => 1.0,
        }
    }
}
