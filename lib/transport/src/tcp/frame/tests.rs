//! The decoder on streams that are cut anywhere, or damaged.

use std::sync::Arc;

use allfold_os::SharedMemory;

use super::*;
use crate::seeded::Seeded;

/// Gives its bytes in pieces of random length, some empty, and then an error.
struct Ragged<'a>(&'a [u8], Seeded);

impl Stream for Ragged<'_> {
    fn read(&mut self, [first, second]: [&mut [MaybeUninit<u8>]; 2]) -> io::Result<usize> {
        let room = first.len() + second.len();
        assert!(room > 0, "an empty read looks like the end of a socket");
        if self.0.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let bound = 1 << self.1.below(17);
        let count = self.1.below(bound).min(room).min(self.0.len());
        first
            .iter_mut()
            .chain(second)
            .zip(&self.0[..count])
            .for_each(|(to, from)| _ = to.write(*from));
        self.0 = &self.0[count..];
        Ok(count)
    }
}

const REGION_BYTES: usize = 1 << 15;

type Messages = Vec<(Header, Vec<u8>)>;

fn sample(random: &mut Seeded) -> (Messages, Vec<u8>) {
    let mut message = |_| {
        let header =
            Header { fingerprint: [random.word(), random.word()], tag: random.word() as u32 };
        let bound = 1 << random.below(15);
        let bytes = random.below(bound);
        (header, random.bytes(bytes))
    };
    let messages: Messages = (0..12).map(&mut message).collect();
    let framed = |(header, payload): &(_, Vec<u8>)| {
        let shift = random.below(LINE);
        let shifted = [&vec![0; shift], &payload[..]].concat();
        let offset = random.below(REGION_BYTES - payload.len() + 1) as u64;
        let target = Target { region: 0, bytes: payload.len() as u32, offset };
        let target = (random.below(3) == 0).then_some(target);
        Frame::new(header, target, &shifted[shift..], random.below(4) > 0).parts().concat()
    };
    let wire = messages.iter().flat_map(framed).collect();
    (messages, wire)
}

/// Takes each message one way or the other, up to the first error.
fn decode_all(wire: &[u8], seed: u64) -> (Messages, io::ErrorKind) {
    let (mut decoder, mut stream) = (Decoder::default(), Ragged(wire, Seeded::new(seed)));
    let mut regions = Regions::default();
    regions.push(&crate::region::Memory::Host(Arc::new(SharedMemory::new(REGION_BYTES).unwrap())));
    let mut next = || -> io::Result<_> {
        while decoder.envelope(&mut stream)?.is_none() {}
        let layout = decoder.current.unwrap();
        let Envelope { header, bytes } = layout.envelope;
        let mut payload = vec![0xEE; bytes + 1];
        if layout.is_put || stream.1.below(2) == 0 {
            while !decoder.gather(&mut stream, &regions)? {}
            let gathered = decoder.message(&regions).unwrap().payload;
            match decoder.target {
                Some(target) => assert!(std::ptr::eq(gathered, regions.locate(target).unwrap())),
                None => assert_eq!(gathered.as_ptr().addr() % LINE, layout.payload_start() % LINE),
            }
            payload[..bytes].copy_from_slice(gathered);
            decoder.release();
        } else {
            // SAFETY: `payload` is long enough and does not move.
            while !unsafe { decoder.deliver(&mut stream, payload.as_mut_ptr()) }? {}
        }
        assert_eq!(payload.pop(), Some(0xEE), "the decoder wrote past the payload");
        assert!(decoder.queue.capacity() <= MAX_MESSAGE + MOST_OVERHEAD + LINE);
        Ok((header, payload))
    };
    let mut messages = Vec::new();
    loop {
        match next() {
            Ok(message) => messages.push(message),
            Err(error) => return (messages, error.kind()),
        }
    }
}

#[test]
fn messages_survive_any_cutting_of_the_stream() {
    for seed in 0..200 {
        let (messages, wire) = sample(&mut Seeded::new(seed));
        assert_eq!(decode_all(&wire, seed), (messages, io::ErrorKind::UnexpectedEof));
    }
}

#[test]
fn a_damaged_stream_gives_only_messages_that_were_sent_and_then_an_error() {
    let mut refused = 0;
    for seed in 0..400 {
        let mut random = Seeded::new(seed);
        let (sent, mut wire) = sample(&mut random);
        for _ in 0..1 << random.below(10) {
            let at = random.below(wire.len());
            wire[at] = random.word() as u8;
        }
        wire.truncate(1 + random.below(wire.len()));
        let (messages, error) = decode_all(&wire, seed);
        assert!(sent.starts_with(&messages), "seed {seed}");
        refused += usize::from(error == io::ErrorKind::InvalidData);
    }
    assert!(refused > 200, "only {refused} streams were refused");
}

#[test]
fn every_bit_of_an_envelope_a_target_and_a_payload_is_checked() {
    let target = Target { region: 0, bytes: 76, offset: 5 };
    // Neither frame has padding.
    for (target, payload) in [(None, &[7; 96][..]), (Some(target), &[7; 76])] {
        let wire = Frame::new(&Header::default(), target, payload, false).parts().concat();
        for bit in 0..8 * wire.len() {
            let mut flipped = wire.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode_all(&flipped, bit as u64), (vec![], io::ErrorKind::InvalidData));
        }
    }
}

#[test]
fn a_put_that_leaves_its_region_or_belies_its_length_is_refused() {
    let end = REGION_BYTES as u64;
    for (region, bytes, offset, fits) in [
        (0, 8, end - 8, true),
        (0, 8, end - 7, false),
        (0, 1, end - 1, false),
        (0, 8, u64::MAX, false),
        (1, 8, 0, false),
    ] {
        let target = Some(Target { region, bytes, offset });
        let wire = Frame::new(&Header::default(), target, &[7; 8], false).parts().concat();
        let (messages, error) = decode_all(&wire, 1);
        assert_eq!((messages.len(), error == io::ErrorKind::InvalidData), (fits.into(), !fits));
    }
}

#[test]
fn the_longest_message_passes_and_a_longer_one_is_refused() {
    let decoded = |bytes, lead| {
        let envelope = Envelope { header: Header::default(), bytes };
        decode(&encode(Layout { envelope, is_put: false, lead, payload_crc: 0 }))
    };
    assert_eq!(decoded(MAX_MESSAGE, LINE as u8 - 1).unwrap().envelope.bytes, MAX_MESSAGE);
    assert!(decoded(MAX_MESSAGE + 1, 0).is_err() && decoded(0, LINE as u8).is_err());
}

#[test]
fn a_frame_is_whole_lines_and_keeps_its_payloads_place_in_them() {
    let memory = [0; 4 * LINE];
    for (start, bytes) in (0..LINE).flat_map(|start| [0, 1, 100].map(|bytes| (start, bytes))) {
        let frame = Frame::new(&Header::default(), None, &memory[start..][..bytes], true);
        let [head, payload, _] = frame.parts();
        assert_eq!(head.len() % LINE, payload.as_ptr().addr() % LINE);
        let length = frame.parts().concat().len();
        assert!(length.is_multiple_of(LINE) && length <= bytes + MOST_OVERHEAD);
    }
}
