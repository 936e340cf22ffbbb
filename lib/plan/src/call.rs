//! One rank's arguments to one operation, with NCCL's meaning of counts and of "in place".

use std::fmt;

use allfold_fold::{DataType, Operator};

/// Which operation a call asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Kind {
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// The root gets the reduction of all inputs.
    Reduce,
    /// Every rank gets the root's input.
    Broadcast,
    /// Every rank gets all inputs, in rank order.
    AllGather,
    /// Rank `r` gets block `r` of the reduction of all inputs.
    ReduceScatter,
    /// Rank `r` gets block `r` of every input, in rank order.
    AllToAll,
    /// The root gets all inputs, in rank order.
    Gather,
    /// Rank `r` gets block `r` of the root's input.
    Scatter,
    /// No rank finishes before all have started.
    Barrier,
    /// The input goes to a peer.
    Send,
    /// The output comes from a peer.
    Receive,
    /// Rank `r` gets the reduction of the inputs of ranks 0 to `r`.
    Scan,
    /// Rank `r` gets the reduction of the inputs of the ranks below it. Rank 0 gets nothing.
    ExclusiveScan,
    /// An all-gather whose blocks each have their own [place and count](crate::Block).
    UnevenAllGather,
    /// The same for a reduce-scatter.
    UnevenReduceScatter,
    /// The same for an all-to-all.
    UnevenAllToAll,
    /// The same for a gather.
    UnevenGather,
    /// The same for a scatter.
    UnevenScatter,
}

impl Kind {
    /// Every kind, in the order of its code.
    pub const ALL: [Self; 18] = [
        Self::AllReduce,
        Self::Reduce,
        Self::Broadcast,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Gather,
        Self::Scatter,
        Self::Barrier,
        Self::Send,
        Self::Receive,
        Self::Scan,
        Self::ExclusiveScan,
        Self::UnevenAllGather,
        Self::UnevenReduceScatter,
        Self::UnevenAllToAll,
        Self::UnevenGather,
        Self::UnevenScatter,
    ];

    /// The kind that this is the uneven form of, or else this one.
    #[inline]
    pub const fn even(self) -> Self {
        match self {
            Self::UnevenAllGather => Self::AllGather,
            Self::UnevenReduceScatter => Self::ReduceScatter,
            Self::UnevenAllToAll => Self::AllToAll,
            Self::UnevenGather => Self::Gather,
            Self::UnevenScatter => Self::Scatter,
            even => even,
        }
    }

    /// Whether the call's input and output are [lists of blocks](Call::block_lists).
    #[inline]
    pub const fn is_uneven(self) -> bool {
        self as u8 >= Self::UnevenAllGather as u8
    }

    /// Whether this is an inclusive or an exclusive scan.
    #[inline]
    pub const fn is_scan(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }

    /// Whether elements are combined, so that type and operator matter.
    #[inline]
    pub const fn reduces(self) -> bool {
        use Kind::{AllReduce, ExclusiveScan, Reduce, ReduceScatter, Scan, UnevenReduceScatter};
        matches!(
            self,
            AllReduce | Reduce | ReduceScatter | Scan | ExclusiveScan | UnevenReduceScatter
        )
    }

    /// Whether [`Call::rank`] is a root.
    #[inline]
    pub const fn has_root(self) -> bool {
        use Kind::{Broadcast, Gather, Reduce, Scatter, UnevenGather, UnevenScatter};
        matches!(self, Reduce | Broadcast | Gather | Scatter | UnevenGather | UnevenScatter)
    }

    /// Whether this is a send or a receive, so that [`Call::rank`] is a peer.
    #[inline]
    pub const fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }

    /// How many blocks a rank reads, and how many it writes.
    #[inline]
    pub const fn blocks(self, is_root: bool, ranks: u32) -> (u32, u32) {
        let at_root = is_root as u32;
        match self {
            Self::AllReduce | Self::Scan | Self::ExclusiveScan => (1, 1),
            Self::Reduce => (1, at_root),
            Self::Broadcast => (at_root, 1),
            Self::AllGather | Self::UnevenAllGather => (1, ranks),
            Self::ReduceScatter | Self::UnevenReduceScatter => (ranks, 1),
            Self::AllToAll | Self::UnevenAllToAll => (ranks, ranks),
            Self::Gather | Self::UnevenGather => (1, at_root * ranks),
            Self::Scatter | Self::UnevenScatter => (at_root * ranks, 1),
            Self::Barrier => (0, 0),
            Self::Send => (1, 0),
            Self::Receive => (0, 1),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::AllReduce => "all-reduce",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all-gather",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllToAll => "all-to-all",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::Barrier => "barrier",
            Self::Send => "send",
            Self::Receive => "receive",
            Self::Scan => "scan",
            Self::ExclusiveScan => "exclusive scan",
            Self::UnevenAllGather => "uneven all-gather",
            Self::UnevenReduceScatter => "uneven reduce-scatter",
            Self::UnevenAllToAll => "uneven all-to-all",
            Self::UnevenGather => "uneven gather",
            Self::UnevenScatter => "uneven scatter",
        })
    }
}

/// Where a call's buffers live. Host and device calls are numbered apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    /// Ordinary memory, moved by the CPU.
    Host,
    /// Memory that a GPU moves, in stream order.
    Device,
}

impl Memory {
    /// Both kinds.
    pub const ALL: [Self; 2] = [Self::Host, Self::Device];
}

/// This rank's multiplier in a pre-multiplied sum: one element of the call's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// With a tag of one byte it is copied in overlapping pieces, each of which stalls a short call.
#[repr(u64)]
pub enum Scalar {
    /// The element's bytes, first in the array.
    Value([u8; 8]),
    /// The address of the element, in the same memory as the buffers. It is read when the call
    /// runs.
    At(usize),
}

impl Scalar {
    /// What a call that has no multiplier carries.
    pub const UNUSED: Self = Self::Value([0; 8]);
}

/// One rank's arguments to one operation.
///
/// In an [uneven](Kind::is_uneven) call, `input` and `output` point to [lists](Self::block_lists)
/// that say where each block is and how long, and `count` is 0.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// The operation.
    pub kind: Kind,
    /// The blocks that are read; see [`Kind::blocks`]. May be null where there are none.
    pub input: *const u8,
    /// The blocks that are written. May be null where there are none.
    pub output: *mut u8,
    /// Elements in one block. A barrier has 0.
    pub count: usize,
    /// The type of the elements.
    pub data_type: DataType,
    /// How elements are combined, where the kind [reduces](Kind::reduces).
    pub operator: Operator,
    /// The multiplier for [`Operator::PreMulSum`].
    pub scalar: Scalar,
    /// The root or the peer, where the kind has one.
    pub rank: u32,
}

impl Call {
    /// A block holds fewer bytes than this, so that its size fits a [`crate::Fingerprint`].
    pub const BYTE_LIMIT: u64 = 1 << 48;

    /// A barrier. With no buffers and no count, it is also the base that other calls are spelt on.
    pub const BARRIER: Self = Self {
        kind: Kind::Barrier,
        input: std::ptr::null(),
        output: std::ptr::null_mut(),
        count: 0,
        data_type: DataType::Uint8,
        operator: Operator::Sum,
        scalar: Scalar::UNUSED,
        rank: 0,
    };

    /// Bytes in one block.
    #[inline]
    pub const fn block_bytes(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// The root, or 0 where the kind has none.
    #[inline]
    pub const fn root(&self) -> u32 {
        if self.kind.has_root() { self.rank } else { 0 }
    }

    /// Whether each input is multiplied by its rank's scalar.
    #[inline]
    pub const fn is_premultiplied(&self) -> bool {
        self.kind.reduces() && matches!(self.operator, Operator::PreMulSum)
    }

    /// Whether it is a reduction that a GPU's code for sums can take, over so many ranks.
    #[inline]
    pub fn is_plain_sum(&self, ranks: u32) -> bool {
        // That divides by multiplying, which gives the same bits only for a power of two.
        let scales_exactly = self.operator == Operator::Avg && ranks.is_power_of_two();
        (self.operator == Operator::Sum || scales_exactly)
            && matches!(self.data_type, DataType::Float32 | DataType::Bfloat16 | DataType::Float16)
    }

    /// How many ranks' inputs are in the result that `rank` of `ranks` folds, for an average to
    /// divide by.
    #[inline]
    pub const fn folded_ranks(&self, rank: u32, ranks: u32) -> u32 {
        if self.kind.is_scan() { rank + 1 } else { ranks }
    }

    /// The bytes that `rank` of `ranks` reads in an even call, and the bytes that it writes.
    #[inline(always)]
    pub const fn buffer_bytes(&self, rank: u32, ranks: u32) -> (usize, usize) {
        let (read, written) = self.kind.blocks(self.rank == rank, ranks);
        (read as usize * self.block_bytes(), written as usize * self.block_bytes())
    }
}
