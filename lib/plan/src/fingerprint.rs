//! What every message says about the call that it belongs to.
//!
//! Two ranks agree on a call exactly when their fingerprints are equal. Nothing is hashed, so a
//! rank that sees another's fingerprint can also say what its arguments were.

use std::fmt;

use allfold_fold::{DataType, Operator};

use crate::{Call, Kind, Memory};

const KIND_SHIFT: u32 = 48;
const TYPE_SHIFT: u32 = 53;
const OPERATOR_SHIFT: u32 = 57;
const DEVICE_SHIFT: u32 = 61;
const BLOCK_SHIFT: u32 = 62;
/// In place of a kind. One-sided calls have no plan, and are never compared.
const PUT: u32 = 30;
const SIGNAL_WAIT: u32 = 31;

/// A call's number and the arguments on which ranks must agree.
///
/// The first word holds the size (elements of a reduction, else bytes), kind, type, operator and
/// memory. The second holds the number in its low half, where a kernel fills it in, and the root.
/// An uneven call has no size, since its ranks have none in common; its messages do.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
#[repr(transparent)]
pub struct Fingerprint(pub [u64; 2]);

impl Fingerprint {
    /// The fingerprint of a valid call. A receive has the same one as its send.
    #[inline]
    pub const fn of(call: &Call, number: u32, memory: Memory) -> Self {
        let size = if call.kind.reduces() {
            call.count as u64
                | (call.data_type as u64) << TYPE_SHIFT
                | (call.operator as u64) << OPERATOR_SHIFT
        } else {
            call.block_bytes() as u64
        };
        let kind = if call.kind.is_point_to_point() { Kind::Send } else { call.kind };
        let device = matches!(memory, Memory::Device) as u64;
        Self([
            size | (kind as u64) << KIND_SHIFT | device << DEVICE_SHIFT,
            number as u64 | (call.root() as u64) << 32,
        ])
    }

    /// What stands for a put of so many bytes, or for a signal alone.
    pub const fn of_put(bytes: usize, memory: Memory) -> Self {
        Self::one_sided(PUT, bytes as u64, memory)
    }

    /// What stands for a wait for the signal with this index.
    pub const fn of_signal_wait(signal: u32, memory: Memory) -> Self {
        Self::one_sided(SIGNAL_WAIT, signal as u64, memory)
    }

    const fn one_sided(code: u32, size: u64, memory: Memory) -> Self {
        let device = matches!(memory, Memory::Device) as u64;
        Self([size | (code as u64) << KIND_SHIFT | device << DEVICE_SHIFT, 0])
    }

    /// Whether it is a put, a signal or a wait for one.
    pub const fn is_one_sided(self) -> bool {
        self.field(KIND_SHIFT, 5) >= PUT
    }

    /// Whether it is numbered among the collectives.
    pub fn is_collective(self) -> bool {
        self.kind().is_some_and(|kind| kind != Kind::Send)
    }

    /// Whether no rank can finish this call before all have started it.
    pub fn needs_every_rank(self) -> bool {
        self.is_collective() && self.kind().is_some_and(|kind| !kind.has_root() && !kind.is_scan())
    }

    /// The size of the call's largest buffer among so many ranks. 0 for an uneven call.
    pub fn bytes(self, ranks: u32) -> u64 {
        let Some(kind) = self.kind().filter(|kind| !kind.is_uneven()) else { return 0 };
        let data_type = DataType::from_code(self.field(TYPE_SHIFT, 4)).filter(|_| kind.reduces());
        let (read, written) = kind.blocks(true, ranks);
        let unit = data_type.map_or(1, DataType::size) as u64 * u64::from(read.max(written));
        (self.0[0] % Call::BYTE_LIMIT).saturating_mul(unit)
    }

    /// What the messages of a block of an uneven call carry. `units` are elements of a reduction,
    /// and else bytes.
    #[inline]
    pub const fn of_block(self, units: usize) -> Self {
        Self([self.0[0] | 1 << BLOCK_SHIFT | units as u64, self.0[1]])
    }

    /// The call's number, which wraps. Sends and receives are numbered per ordered pair of ranks.
    pub const fn number(self) -> u32 {
        self.0[1] as u32
    }

    /// What it has in common with every call that has the same arguments.
    #[inline]
    pub const fn unnumbered(self) -> Self {
        Self([self.0[0], self.0[1] >> 32 << 32])
    }

    /// The kind, with [`Kind::Send`] for receives too; `None` for bits that no call gives.
    pub fn kind(self) -> Option<Kind> {
        Kind::ALL.get(self.field(KIND_SHIFT, 5) as usize).copied()
    }

    /// Where the call's buffers live.
    pub const fn memory(self) -> Memory {
        if self.field(DEVICE_SHIFT, 1) == 0 { Memory::Host } else { Memory::Device }
    }

    const fn field(self, shift: u32, bits: u32) -> u32 {
        (self.0[0] >> shift) as u32 % (1 << bits)
    }
}

/// The arguments in words, without the number: "reduce of 8 float32 (sum), root 2".
impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = self.0[0] % Call::BYTE_LIMIT;
        let place = if self.memory() == Memory::Device { ", on the GPU" } else { "" };
        match (self.field(KIND_SHIFT, 5), self.field(TYPE_SHIFT, 8)) {
            (PUT, 0) => return write!(f, "put of {size} bytes{place}"),
            (SIGNAL_WAIT, 0) => return write!(f, "wait for signal {size}{place}"),
            _ => {}
        }
        let (Some(kind), Some(data_type), Some(operator)) = (
            self.kind(),
            DataType::from_code(self.field(TYPE_SHIFT, 4)),
            Operator::from_code(self.field(OPERATOR_SHIFT, 4)),
        ) else {
            return write!(f, "an unknown call ({:#018x})", self.0[0]);
        };
        match kind {
            Kind::Barrier => write!(f, "{kind}")?,
            Kind::Send | Kind::Receive => write!(f, "send/receive of {size} bytes")?,
            _ if kind.is_uneven() => {
                write!(f, "{kind}")?;
                if kind.reduces() {
                    write!(f, " of {data_type} ({operator})")?;
                }
                if self.field(BLOCK_SHIFT, 1) != 0 {
                    let units = if kind.reduces() { "elements" } else { "bytes" };
                    write!(f, " with {size} {units} in the block between them")?;
                }
            }
            _ if kind.reduces() => write!(f, "{kind} of {size} {data_type} ({operator})")?,
            _ => write!(f, "{kind} of {size} bytes")?,
        }
        if kind.has_root() {
            write!(f, ", root {}", self.0[1] >> 32)?;
        }
        f.write_str(place)
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    const REDUCE: Call = Call {
        kind: Kind::Reduce,
        count: 8,
        data_type: DataType::Float32,
        rank: 2,
        ..Call::BARRIER
    };

    fn of(call: Call) -> Fingerprint {
        Fingerprint::of(&call, 7, Memory::Host)
    }

    #[test]
    fn every_argument_of_a_reduction_counts() {
        let others = [
            of(Call { kind: Kind::AllReduce, ..REDUCE }),
            of(Call { count: 8 + (1 << 40), ..REDUCE }),
            of(Call { data_type: DataType::Int32, ..REDUCE }),
            of(Call { operator: Operator::Max, ..REDUCE }),
            of(Call { rank: 1, ..REDUCE }),
            Fingerprint::of(&REDUCE, 8, Memory::Host),
            Fingerprint::of(&REDUCE, 7, Memory::Device),
        ];
        assert!(!others.contains(&of(REDUCE)));
        assert_eq!(of(REDUCE).to_string(), "reduce of 8 float32 (sum), root 2");
        assert_eq!(of(REDUCE).number(), 7);
    }

    #[test]
    fn only_bytes_count_where_data_is_moved() {
        let send = Call { kind: Kind::Send, ..REDUCE };
        let receive =
            Call { kind: Kind::Receive, count: 32, data_type: DataType::Uint8, rank: 0, ..REDUCE };
        assert_eq!(of(send), of(receive));
    }

    #[test]
    fn an_uneven_call_has_a_size_only_in_its_messages() {
        let call = of(Call { kind: Kind::UnevenGather, count: 0, ..REDUCE });
        assert_eq!(call.to_string(), "uneven gather, root 2");
        assert_eq!(
            call.of_block(0).to_string(),
            "uneven gather with 0 bytes in the block between them, root 2"
        );
    }

    #[test]
    fn every_kind_type_and_operator_can_be_read_back() {
        for (kind, data_type) in Kind::ALL.into_iter().zip(DataType::ALL.into_iter().cycle()) {
            let call = Call { kind, data_type, operator: Operator::BitXor, ..REDUCE };
            let words = Fingerprint::of(&call, 0, Memory::Device).to_string();
            assert!(words.contains(&kind.to_string()) && words.ends_with("GPU"), "{words}");
            assert_eq!(words.contains(&format!("{data_type} (xor)")), kind.reduces(), "{words}");
        }
    }

    #[test]
    fn a_call_knows_its_largest_buffer() {
        let bytes = |kind| of(Call { kind, ..REDUCE }).bytes(3);
        let kinds =
            [Kind::Reduce, Kind::ReduceScatter, Kind::Gather, Kind::Receive, Kind::UnevenGather];
        assert_eq!(kinds.map(bytes), [32, 96, 96, 32, 0]);
    }

    #[test]
    fn junk_is_described_as_such() {
        assert!(Fingerprint([u64::MAX; 2]).to_string().starts_with("an unknown call"));
    }
}
