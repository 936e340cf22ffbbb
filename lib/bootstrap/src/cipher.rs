//! The two directions of a connection after its handshake, as streams of Noise transport messages.
//!
//! A *record* is one such message behind its length and that length's complement, so that no
//! damaged length is waited for. Each direction numbers its records, so one that is altered,
//! repeated, dropped or moved cannot be opened.

use std::{io, sync::Arc};

use snow::StatelessTransportState;

/// What the cipher adds to a message.
pub(crate) const TAG_BYTES: usize = 16;
const HEADER_BYTES: usize = 4;
/// The most that a record holds. Noise allows a little more, but this is whole cache lines.
pub const RECORD_BYTES: usize = 63 << 10;

/// The text of the error for a record that cannot be opened. It follows a peer's name and a colon.
pub const FORGED: &str =
    "a record failed its authentication, so something on the network path has altered it";

fn forged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, FORGED)
}

/// Both directions of a connection.
pub struct Cipher {
    /// For what this end sends.
    pub sealer: Sealer,
    /// For what it receives.
    pub opener: Opener,
}

impl Cipher {
    pub(crate) fn new(keys: StatelessTransportState) -> Self {
        let keys = Arc::new(keys);
        Self {
            sealer: Sealer { keys: Arc::clone(&keys), sent: 0 },
            opener: Opener { keys, got: 0 },
        }
    }
}

/// The length of the records that hold `bytes`.
pub const fn sealed_bytes(bytes: usize) -> usize {
    bytes + bytes.div_ceil(RECORD_BYTES) * (HEADER_BYTES + TAG_BYTES)
}

/// Encrypts one direction.
pub struct Sealer {
    keys: Arc<StatelessTransportState>,
    sent: u64,
}

impl Sealer {
    /// `sealed` is [`TAG_BYTES`] longer than `plain`.
    pub(crate) fn seal_message(&mut self, plain: &[u8], sealed: &mut [u8]) {
        self.keys.write_message(self.sent, plain, sealed).expect("the message fits a record");
        self.sent += 1;
    }

    /// Fills `sealed`, whose length is that of [`sealed_bytes`], with the records of `plain`.
    pub fn seal(&mut self, plain: &[u8], sealed: &mut [u8]) {
        let records = sealed.chunks_mut(sealed_bytes(RECORD_BYTES));
        for (plain, record) in plain.chunks(RECORD_BYTES).zip(records) {
            let (header, body) = record.split_at_mut(HEADER_BYTES);
            let length = body.len() as u16;
            header.copy_from_slice([length, !length].map(u16::to_le_bytes).as_flattened());
            self.seal_message(plain, body);
        }
    }
}

/// Decrypts one direction.
pub struct Opener {
    keys: Arc<StatelessTransportState>,
    got: u64,
}

impl Opener {
    /// `plain` has room for `sealed` less its tag.
    pub(crate) fn open_message(&mut self, sealed: &[u8], plain: &mut [u8]) -> io::Result<()> {
        self.keys.read_message(self.got, sealed, plain).map_err(|_| forged())?;
        self.got += 1;
        Ok(())
    }

    /// Adds the content of the record at the start of `sealed` to `plain`, and gives that record's
    /// length. `None` if some of the record has yet to come.
    pub fn open(&mut self, sealed: &[u8], plain: &mut Vec<u8>) -> io::Result<Option<usize>> {
        let Some((&[a, b, c, d], rest)) = sealed.split_first_chunk() else { return Ok(None) };
        let length = usize::from(u16::from_le_bytes([a, b]));
        if [a, b] != [!c, !d] || !(TAG_BYTES..=RECORD_BYTES + TAG_BYTES).contains(&length) {
            return Err(forged());
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let start = plain.len();
        plain.resize(start + length - TAG_BYTES, 0);
        self.open_message(body, &mut plain[start..]).inspect_err(|_| plain.truncate(start))?;
        Ok(Some(HEADER_BYTES + length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::connection::paired_ciphers;

    fn sealed(sealer: &mut Sealer, plain: &[u8]) -> Vec<u8> {
        let mut sealed = vec![0; sealed_bytes(plain.len())];
        sealer.seal(plain, &mut sealed);
        sealed
    }

    #[test]
    fn any_length_comes_back_and_is_not_on_the_wire() {
        let [mut ours, mut theirs] = paired_ciphers();
        for length in [1, 40, RECORD_BYTES - 1, RECORD_BYTES, RECORD_BYTES + 1, 3 * RECORD_BYTES] {
            let (stream, mut plain) = (sealed(&mut ours.sealer, &vec![7; length]), Vec::new());
            assert!(!stream.windows(8).any(|window| window == [7; 8]));
            assert_eq!(theirs.opener.open(&stream[..20], &mut plain).unwrap(), None);
            let mut rest = &stream[..];
            while let Some(taken) = theirs.opener.open(rest, &mut plain).unwrap() {
                rest = &rest[taken..];
            }
            assert!(rest.is_empty() && plain == vec![7; length]);
        }
    }

    #[test]
    fn a_record_cannot_be_moved_repeated_or_reflected() {
        let [mut ours, mut theirs] = paired_ciphers();
        let [first, second] = [b"first", b"later"].map(|plain| sealed(&mut ours.sealer, plain));
        let plain = &mut Vec::new();
        assert!(ours.opener.open(&first, plain).is_err());
        assert!(theirs.opener.open(&second, plain).is_err());
        theirs.opener.open(&first, plain).unwrap();
        assert!(theirs.opener.open(&first, plain).is_err());
        assert_eq!(plain, b"first");
    }
}
