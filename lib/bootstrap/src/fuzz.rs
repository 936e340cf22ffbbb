//! Seeded fuzzing of the control plane's decoders. Whatever the bytes, a decoder must not panic,
//! and what it accepts must survive being encoded and decoded again.

use std::{io::Write, os::unix::net::UnixStream};

use allfold_os::Descriptor;
use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};

use crate::{
    Cause, Failure, MAX_FAREWELL, MAX_RANKS, Topic, TrafficClass, Transports, UniqueId,
    card::{Card, Identity},
    cipher::{Cipher, sealed_bytes},
    connection::{Connection, End, Poller, Token, paired_ciphers},
    frame::{Departure, Farewell, Frame, Part, Setting, longest_frame},
    wire::encode,
};

fn text() -> impl Strategy<Value = String> {
    vec(any::<char>(), 0..8).prop_map(String::from_iter)
}

fn bytes() -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..40)
}

prop_compose! {
    fn card()(
        (host, pid, token) in (text(), any::<u32>(), any::<u64>()),
        (host_hint, name, [shm, tcp, rdma, plugin], port) in any::<(u64, [u8; 16], [bool; 4], u16)>(),
        addresses in vec(any::<std::net::IpAddr>(), 0..3),
    ) -> Card {
        let (identity, transports) = (Identity { host, pid, token }, Transports { shm, tcp, rdma, plugin });
        Card { identity, host_hint, name, transports, port, addresses }
    }
}

fn failure() -> impl Strategy<Value = Failure> {
    use Cause::*;
    let causes = vec![Died, Silent, Left, Disagreement, Timeout, Aborted, Local];
    (select(causes), any::<[u32; 2]>(), text()).prop_map(|(cause, [culprit, reporter], message)| {
        Failure { cause, culprit, reporter, message }
    })
}

fn frame() -> impl Strategy<Value = Frame> {
    let departure =
        (any::<(u32, bool)>(), option::of(failure()), option::of(bytes().prop_map(Farewell)))
            .prop_map(|((rank, lost), loss, farewell)| Departure {
                rank,
                lost,
                loss,
                farewell,
                moved_on: rank % 2 == 1,
            });
    let setting = (text(), text()).prop_map(|(name, value)| Setting { name, value });
    let topic = select(vec![Topic::Commit, Topic::Doorbell(TrafficClass::Device)]);
    prop_oneof![
        (1..9u32, card(), vec(setting, 0..3)).prop_map(|(size, card, agree)| Frame::Join {
            size,
            card,
            agree
        }),
        (card(), option::of(0..9u32))
            .prop_map(|(card, rank)| Frame::Welcome { identity: card.identity, rank }),
        any::<u32>().prop_map(|seconds| Frame::Overdue { seconds }),
        (any::<[u8; 16]>(), vec((any::<u32>(), card()), 0..3))
            .prop_map(|(session, neighbours)| Frame::Start { session, neighbours }),
        select(vec![Frame::Joined, Frame::TooLate]),
        failure().prop_map(Frame::Failure),
        vec(departure, 0..4).prop_map(Frame::Departures),
        (topic, bytes()).prop_map(|(topic, bytes)| Frame::Notice { topic, bytes }),
        vec(bytes().prop_map(Part), 0..4).prop_map(Frame::Step),
    ]
}

fn damage() -> impl Strategy<Value = Vec<(Index, u8)>> {
    vec((any::<Index>(), prop_oneof![Just(0), Just(1), Just(0xFF), any::<u8>()]), 0..4)
}

fn apply(damage: &[(Index, u8)], bytes: &mut [u8]) {
    damage.iter().for_each(|(place, byte)| *place.get_mut(bytes) = *byte);
}

/// The records of frames, each given with its header's word, and the cipher that opens them.
fn sealed(frames: impl IntoIterator<Item = (u32, Vec<u8>)>) -> (Vec<u8>, Cipher) {
    let [mut ours, theirs] = paired_ciphers();
    let records = frames.into_iter().flat_map(|(length, body)| {
        let plain = [&length.to_le_bytes()[..], &body].concat();
        let mut records = vec![0; sealed_bytes(plain.len())];
        ours.sealer.seal(&plain, &mut records);
        records
    });
    (records.collect(), theirs)
}

/// The frames that a connection reads from `stream`, which arrives in pieces, and how it ends.
fn through_a_connection((stream, cipher): (Vec<u8>, Cipher), piece: usize) -> (Vec<Frame>, End) {
    let (mut sender, receiver) = UnixStream::pair().unwrap();
    receiver.set_nonblocking(true).unwrap();
    let socket = Descriptor::adopt(receiver.into()).unwrap();
    let mut connection =
        Connection::new((socket, cipher), true, 4096, &Poller::new().unwrap(), Token::Root)
            .unwrap();
    let (mut frames, mut pieces) = (Vec::new(), stream.chunks(piece));
    loop {
        match pieces.next() {
            Some(piece) => sender.write_all(piece).unwrap(),
            None => sender.shutdown(std::net::Shutdown::Write).unwrap(),
        }
        let (received, end) = connection.advance();
        frames.extend(received.into_iter().map(|(frame, _)| frame));
        if let Some(end) = end {
            return (frames, end);
        }
    }
}

#[test]
fn a_huge_length_or_a_missing_descriptor_ends_a_connection_at_once() {
    let body = encode(&Frame::Joined);
    for length in [4097, u32::MAX >> 1, 1 << 31 | 1] {
        let stream = sealed([(length, body.clone())]);
        assert!(
            matches!(through_a_connection(stream, 5), (frames, End::Garbled) if frames.is_empty())
        );
    }
}

fn framed(frame: &Frame) -> (u32, Vec<u8>) {
    let body = encode(frame);
    (body.len() as u32, body)
}

#[test]
fn any_flipped_bit_ends_a_connection_as_corrupt() {
    let stream = || sealed([framed(&Frame::Notice { topic: Topic::Watch, bytes: vec![2; 20] })]);
    for bit in 0..8 * stream().0.len() {
        let mut flipped = stream();
        flipped.0[bit / 8] ^= 1 << (bit % 8);
        assert!(
            matches!(through_a_connection(flipped, 7), (frames, End::Corrupt) if frames.is_empty())
        );
    }
}

#[test]
fn the_longest_news_of_every_rank_fits_one_frame() {
    let (cause, message) = (Cause::Died, "x".repeat(1 << 20));
    let loss = Some(Failure { cause, culprit: u32::MAX, reporter: u32::MAX, message });
    let farewell = Some(Farewell(vec![0; MAX_FAREWELL]));
    let departure = Departure { rank: MAX_RANKS, loss, farewell, ..Departure::default() };
    let bytes = encode(&Frame::Departures(vec![departure]));
    assert!(bytes.len() <= longest_frame(1) - longest_frame(0) && Frame::decode(&bytes).is_some());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn frames(frame in frame(), damage in damage(), cut in any::<Index>()) {
        let mut bytes = encode(&frame);
        prop_assert_eq!(Frame::decode(&bytes), Some(frame));
        prop_assert_eq!(Frame::decode(&bytes[..cut.index(bytes.len())]), None);
        apply(&damage, &mut bytes);
        if let Some(other) = Frame::decode(&bytes) {
            prop_assert_eq!(Frame::decode(&encode(&other)), Some(other));
        }
    }

    #[test]
    fn world_sizes(card in card(), size in select(vec![0, 1, MAX_RANKS, MAX_RANKS + 1])) {
        let decoded = Frame::decode(&encode(&Frame::Join { size, card, agree: Vec::new() }));
        prop_assert_eq!(decoded.is_some(), size == 1 || size == MAX_RANKS);
    }

    #[test]
    fn streams(frames in vec(frame(), 1..4), damage in damage(), piece in 1..200usize) {
        let mut stream = sealed(frames.iter().map(framed));
        apply(&damage, &mut stream.0);
        let (received, end) = through_a_connection(stream, piece);
        prop_assert!(frames.starts_with(&received));
        prop_assert!(!damage.is_empty() || (received == frames && matches!(end, End::Closed)));
    }

    #[test]
    fn ids(kind in 1..3u8, damage in vec((0..64usize, 0..8u8), 0..6), root in text()) {
        let mut bytes = UniqueId::at("n:1", b"").unwrap().to_bytes();
        bytes[3] = kind;
        damage.into_iter().for_each(|(place, byte)| bytes[place] = byte);
        if let Ok(id) = UniqueId::from_bytes(&bytes) {
            prop_assert_eq!(id.to_bytes(), bytes);
        }
        if let Ok(id) = UniqueId::at(&format!("{root}:1"), b"") {
            prop_assert_eq!(UniqueId::from_bytes(&id.to_bytes()).unwrap(), id);
        }
    }
}
