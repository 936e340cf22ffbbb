//! The CRC-32 on all data that crosses TCP. TCP's own checksum has only 16
//! bits, and every relay and offloading adapter on the path computes it anew.

use std::io;

/// The size of the checksum that [`seal`] writes.
pub(crate) const SEAL_BYTES: usize = 4;

/// The text of the error for a wrong checksum. It follows a peer's name and a colon.
pub(crate) const MISMATCH: &str =
    "a frame failed its checksum, so something on the network path has altered it";

/// The error for a frame whose checksum is wrong.
pub(crate) fn mismatch() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, MISMATCH)
}

/// Fills the last bytes of `block` with the CRC of the bytes before them.
pub(crate) fn seal(block: &mut [u8]) {
    let (body, seal) = block.split_at_mut(block.len() - SEAL_BYTES);
    seal.copy_from_slice(&crc32fast::hash(body).to_le_bytes());
}

/// Whether a block is as [`seal`] left it.
pub(crate) fn is_sealed(block: &[u8]) -> bool {
    block
        .split_last_chunk()
        .is_some_and(|(body, seal)| crc32fast::hash(body).to_le_bytes() == *seal)
}
