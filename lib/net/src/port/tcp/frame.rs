//! Messages in a byte stream: 24 bytes of envelope, little-endian, then the payload.
//!
//! The decoder knows no sockets. It never holds more than one message and a short read-ahead.

use std::{io, mem::MaybeUninit, slice};

use crate::port::{Envelope, Header, MAX_MESSAGE, Message};

pub(super) const ENVELOPE_BYTES: usize = 24;

/// One read takes an envelope and a payload of up to 4 KiB.
const READ_AHEAD: usize = ENVELOPE_BYTES + 4096;

pub(super) fn encode(header: &Header, bytes: usize) -> [u8; ENVELOPE_BYTES] {
    let words = [
        header.fingerprint[0],
        header.fingerprint[1],
        u64::from(header.tag) | (bytes as u64) << 32,
    ];
    let mut encoded = [0; ENVELOPE_BYTES];
    encoded.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    encoded
}

fn decode(encoded: &[u8; ENVELOPE_BYTES]) -> io::Result<Envelope> {
    let word = |index: usize| u64::from_le_bytes(encoded.as_chunks().0[index]);
    let bytes = (word(2) >> 32) as usize;
    if bytes > MAX_MESSAGE {
        let complaint = format!("it announced a message of {bytes} bytes, over {MAX_MESSAGE}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, complaint));
    }
    Ok(Envelope { header: Header { fingerprint: [word(0), word(1)], tag: word(2) as u32 }, bytes })
}

/// Where the bytes come from.
pub(super) trait Stream {
    /// Fills the start of a buffer that is not empty, and says how much: 0 if nothing is there now.
    fn read(&mut self, buffer: &mut [MaybeUninit<u8>]) -> io::Result<usize>;
}

#[derive(Default)]
pub(super) struct Decoder {
    /// Bytes read from the stream. Those before `start` are used up.
    buffer: Vec<u8>,
    start: usize,
    /// The message whose payload is next.
    current: Option<Envelope>,
    /// How much of it has gone to the caller's destination.
    delivered: usize,
}

impl Decoder {
    fn unread(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Reads until `needed` bytes are unread, taking no more than makes `limit`.
    fn fill(&mut self, stream: &mut impl Stream, needed: usize, limit: usize) -> io::Result<bool> {
        let held = self.unread().len();
        if held >= needed {
            return Ok(true);
        }
        self.buffer.drain(..self.start);
        self.start = 0;
        self.buffer.try_reserve_exact(limit - held).map_err(|_| io::ErrorKind::OutOfMemory)?;
        let count = stream.read(&mut self.buffer.spare_capacity_mut()[..limit - held])?;
        // SAFETY: the stream has filled that many bytes of the spare capacity.
        unsafe { self.buffer.set_len(held + count) };
        Ok(held + count >= needed)
    }

    pub(super) fn envelope(&mut self, stream: &mut impl Stream) -> io::Result<Option<Envelope>> {
        if self.current.is_none()
            && self.fill(stream, ENVELOPE_BYTES, READ_AHEAD)?
            && let Some(encoded) = self.unread().first_chunk()
        {
            self.current = Some(decode(encoded)?);
            self.start += ENVELOPE_BYTES;
        }
        Ok(self.current)
    }

    /// Gathers the next message in the buffer, where it stays until [`release`](Self::release).
    pub(super) fn gather(&mut self, stream: &mut impl Stream) -> io::Result<bool> {
        let Some(Envelope { bytes, .. }) = self.envelope(stream)? else { return Ok(false) };
        self.fill(stream, bytes, bytes + ENVELOPE_BYTES)
    }

    /// The message that is gathered, if one is.
    pub(super) fn message(&self) -> Option<Message<'_>> {
        let Envelope { header, bytes } = self.current?;
        Some(Message { header, payload: self.unread().get(..bytes)? })
    }

    pub(super) fn release(&mut self) {
        if let Some(message) = self.message() {
            self.start += message.payload.len();
            self.current = None;
        }
    }

    /// Moves the payload of the announced message to `destination`, past the buffer where it can.
    ///
    /// # Safety
    /// `destination` is writable for the payload, and is the same until this returns true.
    pub(super) unsafe fn deliver(
        &mut self,
        stream: &mut impl Stream,
        destination: *mut u8,
    ) -> io::Result<bool> {
        let Some(Envelope { bytes, .. }) = self.current else { return Ok(false) };
        if self.delivered < bytes {
            // SAFETY: the caller's promise.
            let rest: &mut [MaybeUninit<u8>] = unsafe {
                slice::from_raw_parts_mut(
                    destination.add(self.delivered).cast(),
                    bytes - self.delivered,
                )
            };
            let held = self.unread().len().min(rest.len());
            // SAFETY: both sides hold `held` bytes, and the buffer is ours alone.
            unsafe {
                self.unread().as_ptr().copy_to_nonoverlapping(rest.as_mut_ptr().cast(), held)
            };
            self.start += held;
            self.delivered += held;
            if held < rest.len() {
                self.delivered += stream.read(&mut rest[held..])?;
            }
        }
        if self.delivered < bytes {
            return Ok(false);
        }
        (self.current, self.delivered) = (None, 0);
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::port::seeded::Seeded;

    /// Gives its bytes in pieces of random length, some empty, and then an error.
    struct Ragged<'a>(&'a [u8], Seeded);

    impl Stream for Ragged<'_> {
        fn read(&mut self, buffer: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
            assert!(!buffer.is_empty(), "an empty read looks like the end of a socket");
            if self.0.is_empty() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let bound = 1 << self.1.below(17);
            let count = self.1.below(bound).min(buffer.len()).min(self.0.len());
            buffer.iter_mut().zip(&self.0[..count]).for_each(|(to, from)| _ = to.write(*from));
            self.0 = &self.0[count..];
            Ok(count)
        }
    }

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
            [&encode(header, payload.len()), &payload[..]].concat()
        };
        let wire = messages.iter().flat_map(framed).collect();
        (messages, wire)
    }

    /// Takes each message one way or the other, up to the first error.
    fn decode_all(wire: &[u8], seed: u64) -> (Messages, io::ErrorKind) {
        let (mut decoder, mut stream) = (Decoder::default(), Ragged(wire, Seeded::new(seed)));
        let mut next = || -> io::Result<_> {
            while decoder.envelope(&mut stream)?.is_none() {}
            let Envelope { header, bytes } = decoder.current.unwrap();
            let mut payload = vec![0xEE; bytes + 1];
            if stream.1.below(2) == 0 {
                while !decoder.gather(&mut stream)? {}
                payload[..bytes].copy_from_slice(decoder.message().unwrap().payload);
                decoder.release();
            } else {
                // SAFETY: `payload` is long enough and does not move.
                while !unsafe { decoder.deliver(&mut stream, payload.as_mut_ptr()) }? {}
            }
            assert_eq!(payload.pop(), Some(0xEE), "the decoder wrote past the payload");
            assert!(decoder.buffer.capacity() <= MAX_MESSAGE + ENVELOPE_BYTES);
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
    fn a_damaged_stream_gives_only_its_own_bytes_and_then_an_error() {
        let mut refused = 0;
        for seed in 0..400 {
            let mut random = Seeded::new(seed);
            let (_, mut wire) = sample(&mut random);
            for _ in 0..1 << random.below(10) {
                let at = random.below(wire.len());
                wire[at] = random.word() as u8;
            }
            wire.truncate(1 + random.below(wire.len()));
            let (messages, error) = decode_all(&wire, seed);
            let mut rest = &wire[..];
            for (header, payload) in messages {
                rest = rest.strip_prefix(&encode(&header, payload.len())).unwrap();
                rest = rest.strip_prefix(&payload[..]).unwrap();
            }
            refused += usize::from(error == io::ErrorKind::InvalidData);
        }
        assert!(refused > 20, "only {refused} streams had a bad length");
    }

    #[test]
    fn the_longest_message_passes_and_a_longer_one_is_refused() {
        let header = Header::default();
        assert_eq!(decode(&encode(&header, MAX_MESSAGE)).unwrap().bytes, MAX_MESSAGE);
        assert!(decode(&encode(&header, MAX_MESSAGE + 1)).is_err());
    }
}
