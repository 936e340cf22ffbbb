//! What the two ends of a connection say to each other, and the sizes that both assume.
//!
//! A *record* is one RDMA write into a ring at the receiver: a 32-byte [`Prefix`], and then a body.
//! The body holds a put's [`Target`], if it belongs to a put, and a payload or a piece of one. The
//! write's immediate value is a [`Signal`], which says where the record has landed. Records may
//! overtake each other on different queue pairs, so it also has their number.

use serde::{Deserialize, Serialize};

use super::{
    paths::MOST_PATHS,
    pool::Keys,
    verbs::{Address, QueuePairInfo},
};
use crate::{Header, MAX_MESSAGE, region::Target};

/// Every connection has a narrow ring each way. One that carries long messages may get a wide one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ring {
    Narrow,
    Wide,
}

impl Ring {
    pub(super) const fn bytes(self) -> usize {
        match self {
            Self::Narrow => 128 << 10,
            Self::Wide => 2 * MAX_MESSAGE + 4096,
        }
    }
}

/// Records start on cache lines.
pub(super) const ALIGNMENT: usize = 64;
pub(super) const PREFIX_BYTES: usize = 32;
/// The bit beside a prefix's credit that says that the body starts with a target.
const IS_PUT: u32 = 1 << 31;
/// The most payload in a record of the narrow ring. Without a wide ring, longer messages are cut.
pub(super) const PIECE_BYTES: usize = Ring::Narrow.bytes() / 4 - ALIGNMENT;
/// The most records that a sender has outstanding.
pub(super) const RECORDS: usize = 32;

/// The bytes of ring that a record takes.
pub(super) const fn footprint(body_bytes: usize) -> usize {
    (PREFIX_BYTES + body_bytes).next_multiple_of(ALIGNMENT)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Signal {
    /// The record with this number, modulo 256, is at this offset.
    Record(Ring, usize, u8),
    /// This many more records have been read, and their room may be used again.
    Credit(u32),
    /// Please make a wide ring. Sent at most once, and never answered if the answer is no.
    Widen,
    /// The wide ring's [`Keys`] come with this.
    Grant,
    /// Proves that packets get through.
    Probe,
    /// The sender has stopped the queue pair in this place, on which it had got so many signals.
    Stopped(usize, u16),
}

impl Signal {
    pub(super) fn encode(self) -> u32 {
        let record =
            |offset: usize, number: u8| (offset / ALIGNMENT) as u32 | u32::from(number) << 16;
        let (kind, value) = match self {
            Self::Record(Ring::Narrow, offset, number) => (0, record(offset, number)),
            Self::Record(Ring::Wide, offset, number) => (1, record(offset, number)),
            Self::Credit(records) => (2, records),
            Self::Widen => (3, 0),
            Self::Grant => (4, 0),
            Self::Probe => (5, 0),
            Self::Stopped(path, signals) => (6, (path as u32) << 16 | u32::from(signals)),
        };
        kind << 24 | value
    }

    /// A record that this accepts has at least its first line inside the ring.
    pub(super) fn decode(immediate: u32) -> Option<Self> {
        let value = immediate & 0xff_ffff;
        let (high, low) = ((value >> 16) as u8, value as u16);
        let record = |ring: Ring| {
            let offset = usize::from(low) * ALIGNMENT;
            (offset < ring.bytes()).then_some(Self::Record(ring, offset, high))
        };
        match (immediate >> 24, value) {
            (0, _) => record(Ring::Narrow),
            (1, _) => record(Ring::Wide),
            (2, _) => Some(Self::Credit(value)),
            (3, 0) => Some(Self::Widen),
            (4, 0) => Some(Self::Grant),
            (5, 0) => Some(Self::Probe),
            (6, _) if usize::from(high) < MOST_PATHS => Some(Self::Stopped(high.into(), low)),
            _ => None,
        }
    }
}

/// What every record of a message or put says of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Label {
    pub(super) header: Header,
    /// Where a put goes. Its records have no payload if the device has written that there itself.
    pub(super) target: Option<Target>,
}

impl Label {
    /// How much of a record's body it takes.
    pub(super) fn body_bytes(&self) -> usize {
        if self.target.is_some() { Target::BYTES } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Prefix {
    pub(super) label: Label,
    /// The payload of this record.
    pub(super) bytes: u32,
    /// The bytes of the same message in records still to come.
    pub(super) following: u32,
    /// A [`Signal::Credit`] for the other direction, riding along.
    pub(super) credit: u32,
}

impl Prefix {
    /// Writes all of a record that comes before its payload.
    pub(super) fn encode(&self, head: &mut [u8]) {
        let Label { header: Header { fingerprint: [first, second], tag }, target } = self.label;
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let credit = if target.is_some() { self.credit | IS_PUT } else { self.credit };
        let words = [first, second, pair(tag, self.bytes), pair(self.following, credit)];
        let (prefix, body) = head.split_at_mut(PREFIX_BYTES);
        prefix.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        target.inspect(|target| body.copy_from_slice(&target.encode()));
    }

    /// Reads the first line of a record that must end within `room` bytes of its start.
    pub(super) fn decode(line: &[u8], room: usize) -> Option<Self> {
        let (prefix, body) = line.split_at_checked(PREFIX_BYTES)?;
        let words = prefix.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
        let [first, second, third, fourth] = words;
        let (credit, target) = ((fourth >> 32) as u32, *body.first_chunk()?);
        let prefix = Self {
            label: Label {
                header: Header { fingerprint: [first, second], tag: third as u32 },
                target: (credit & IS_PUT != 0).then(|| Target::decode(target)),
            },
            bytes: (third >> 32) as u32,
            following: fourth as u32,
            credit: credit & !IS_PUT,
        };
        let (bytes, following) = (prefix.bytes as usize, prefix.following as usize);
        let end = PREFIX_BYTES + prefix.label.body_bytes() + bytes;
        (bytes + following <= MAX_MESSAGE && end <= room).then_some(prefix)
    }
}

/// The room for the encoded [`Keys`] that come with a [`Signal::Grant`].
pub(super) const GRANT_BYTES: usize = 128;

/// What a handshake carries: the narrow ring, and the queue pair of each path that has one.
#[derive(Serialize, Deserialize)]
pub(super) struct Details {
    pub(super) ring: Keys,
    pub(super) pairs: Vec<Option<PairDetails>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct PairDetails([u8; 16], u16, u32, u32);

impl From<QueuePairInfo> for PairDetails {
    fn from(QueuePairInfo { address: Address { gid, lid }, number, mtu }: QueuePairInfo) -> Self {
        Self(gid, lid, number, mtu)
    }
}

impl From<PairDetails> for QueuePairInfo {
    fn from(PairDetails(gid, lid, number, mtu): PairDetails) -> Self {
        Self { address: Address { gid, lid }, number, mtu }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded::Seeded;

    #[test]
    fn any_immediate_is_refused_or_means_one_thing_in_bounds() {
        let (mut random, mut accepted) = (Seeded::new(1), [0; 7]);
        for _ in 0..100_000 {
            let bound = 1 << random.below(25);
            let immediate = (random.below(8) << 24 | random.below(bound)) as u32;
            let Some(signal) = Signal::decode(immediate) else { continue };
            assert_eq!(signal.encode(), immediate);
            if let Signal::Record(ring, offset, _) = signal {
                assert!(offset + ALIGNMENT <= ring.bytes());
            }
            accepted[immediate as usize >> 24] += 1;
        }
        assert!(!accepted.contains(&0), "{accepted:?}");
    }

    #[test]
    fn any_grant_fits_its_room() {
        let longest = (u64::MAX, u16::MAX, [u32::MAX; crate::rdma::paths::MOST_PORTS]);
        let encoded = allfold_bootstrap::wire::encode(&longest);
        assert!(
            allfold_bootstrap::wire::decode::<Keys>(&encoded).is_some()
                && encoded.len() <= GRANT_BYTES
        );
    }

    #[test]
    fn a_prefix_must_fit_its_ring_and_its_message() {
        let header = Header { fingerprint: [1, u64::MAX], tag: 7 };
        let most = MAX_MESSAGE as u32;
        for (bytes, following, room, fits) in [
            (0, 0, 32, true),
            (100, most - 100, 132, true),
            (100, 0, 131, false),
            (100, most - 99, 132, false),
            (u32::MAX, u32::MAX, usize::MAX, false),
        ] {
            for target in [None, Some(Target { region: 1, bytes: 2, offset: 3 })] {
                let (label, mut line) = (Label { header, target }, [0; ALIGNMENT]);
                let prefix = Prefix { label, bytes, following, credit: 9 };
                prefix.encode(&mut line[..PREFIX_BYTES + label.body_bytes()]);
                let room = usize::saturating_add(room, label.body_bytes());
                assert_eq!(Prefix::decode(&line, room), fits.then_some(prefix));
            }
        }
    }
}
