//! Secrets, and everything derived from them, by keyed BLAKE3.

use std::io;

use rustix::{
    io::Errno,
    rand::{GetRandomFlags, getrandom},
};

/// A secret. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, Copy)]
pub(crate) struct Key([u8; 32]);

impl Key {
    pub(crate) fn from_secret(secret: &[u8]) -> Self {
        Self(blake3::derive_key("allfold job secret", secret))
    }

    /// A code that only a holder of this key can compute. Equality on it takes constant time.
    pub(crate) fn sign(&self, purpose: &str, parts: &[&[u8]]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        for part in [purpose.as_bytes()].iter().chain(parts) {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        hasher.finalize()
    }

    pub(crate) fn derive(&self, purpose: &str, parts: &[&[u8]]) -> Self {
        Self(self.sign(purpose, parts).into())
    }

    /// The first `N` bytes of a signature.
    pub(crate) fn digest<const N: usize>(&self, purpose: &str, parts: &[&[u8]]) -> [u8; N] {
        let signature = self.sign(purpose, parts);
        std::array::from_fn(|index| signature.as_bytes()[index])
    }
}

/// Bytes from the kernel's generator.
pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short.
    const { assert!(N <= 256) };
    match rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty())) {
        Ok(_) => {}
        Err(Errno::NOSYS | Errno::PERM) => {
            io::Read::read_exact(&mut std::fs::File::open("/dev/urandom")?, &mut bytes)?;
        }
        Err(error) => return Err(error.into()),
    }
    Ok(bytes)
}
