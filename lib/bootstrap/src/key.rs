//! Secrets, and everything derived from them, by keyed BLAKE3.

use std::{io, os::fd::AsFd};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::{
    process::geteuid,
    rand::{GetRandomFlags, getrandom},
};

/// A secret. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    bytes: [u8; 32],
    /// Whether a peer on this host must also run as the same user. Derived keys inherit this.
    same_user: bool,
}

impl Key {
    pub(crate) fn from_secret(secret: &[u8]) -> Self {
        Self { bytes: blake3::derive_key("allfold job secret", secret), same_user: false }
    }

    pub(crate) fn for_this_user(self) -> Self {
        Self { same_user: true, ..self }
    }

    /// The key as a handshake takes it.
    pub(crate) fn pre_shared(&self) -> &[u8; 32] {
        &self.bytes
    }

    /// Whether the user at the other end of a Unix socket may use this key.
    pub(crate) fn admits_user(&self, socket: impl AsFd) -> bool {
        !self.same_user || is_this_user(socket)
    }

    /// A MAC, which only a holder of this key can compute.
    fn sign(&self, purpose: &str, parts: &[&[u8]]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.bytes);
        for part in [purpose.as_bytes()].iter().chain(parts) {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        hasher.finalize()
    }

    pub(crate) fn derive(&self, purpose: &str, parts: &[&[u8]]) -> Self {
        Self { bytes: self.sign(purpose, parts).into(), ..*self }
    }

    /// The first `N` bytes of a signature.
    pub(crate) fn digest<const N: usize>(&self, purpose: &str, parts: &[&[u8]]) -> [u8; N] {
        let signature = self.sign(purpose, parts);
        std::array::from_fn(|index| signature.as_bytes()[index])
    }
}

/// Whether the kernel says that our own user is at the other end of a Unix socket.
pub(crate) fn is_this_user(socket: impl AsFd) -> bool {
    // rustix cannot describe a peer in another container, whose process id is given as 0.
    getsockopt(&socket, PeerCredentials).is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}

/// Random bytes from the kernel.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short.
    const { assert!(N <= 256) };
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes)
}
