//! The handshake of every connection: Noise's `NNpsk0`, with the job's key as the pre-shared one.
//!
//! | From     | Message   | Holds                                                              |
//! |----------|-----------|--------------------------------------------------------------------|
//! | dialler  | hello     | the purpose in the clear, as the prologue; Noise's first message   |
//! | acceptor | challenge | Noise's second message, with the acceptor's wire version           |
//! | dialler  | proof     | an empty transport message                                         |
//! | acceptor | verdict   | a transport message: whether it keeps the connection or has one    |
//!
//! A hello could be replayed, so the acceptor believes only the proof. The purpose keeps its place
//! and the hello its length in every release, so that a root can say which version a caller has.
//! This module does no I/O.

use postcard::fixint::le;
use serde::{Deserialize, Serialize};
use snow::{Builder, HandshakeState};

use crate::{
    cipher::{Cipher, TAG_BYTES},
    key::Key,
    wire,
};

/// The version of everything that follows the handshake. Ranks must agree on it.
pub(crate) const WIRE_VERSION: u32 = 6;

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const MAGIC: [u8; 8] = *b"allfold\0";
const PROLOGUE: usize = 30;
const PUBLIC_KEY: usize = 32;
pub(super) const HELLO: usize = PROLOGUE + PUBLIC_KEY + TAG_BYTES;
pub(super) const CHALLENGE: usize = PUBLIC_KEY + 4 + TAG_BYTES;
pub(super) const PROOF: usize = TAG_BYTES;
pub(super) const VERDICT: usize = 1 + TAG_BYTES;

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Purpose {
    /// The dialler's wire version.
    #[serde(with = "le")]
    pub(crate) version: u32,
    /// Which of the root's jobs the dialler wants to join; 0 on a connection between ranks.
    #[serde(with = "le")]
    pub(crate) job: u64,
    #[serde(with = "le")]
    pub(crate) from: u32,
    #[serde(with = "le")]
    pub(crate) to: u32,
    pub(crate) class: u8,
}

#[derive(Serialize, Deserialize)]
struct Prologue {
    magic: [u8; 8],
    purpose: Purpose,
    /// Whether the socket is a Unix one. This keeps a relay from passing off a rank on another host
    /// as a local one, which would be sent shared memory.
    local: bool,
}

fn begin(key: &Key, prologue: &[u8], dials: bool) -> Result<HandshakeState, snow::Error> {
    let builder = Builder::new(PROTOCOL.parse()?).prologue(prologue)?.psk(0, key.pre_shared())?;
    if dials { builder.build_initiator() } else { builder.build_responder() }
}

/// The dialler's side, until the challenge has come.
pub(super) struct Greeting {
    state: Option<Box<HandshakeState>>,
    pub(super) hello: [u8; HELLO],
}

impl Greeting {
    /// Fails only if the kernel gives no random bytes.
    pub(super) fn new(key: &Key, purpose: Purpose, local: bool) -> Result<Self, snow::Error> {
        let mut hello = [0; HELLO];
        let (prologue, message) = hello.split_at_mut(PROLOGUE);
        prologue.copy_from_slice(&wire::encode(&Prologue { magic: MAGIC, purpose, local }));
        let mut state = begin(key, prologue, true)?;
        state.write_message(&[], message)?;
        Ok(Self { state: Some(Box::new(state)), hello })
    }

    /// The acceptor's wire version and the connection's cipher, if the acceptor holds the key.
    pub(super) fn finish(&mut self, challenge: &[u8; CHALLENGE]) -> Option<(u32, Cipher)> {
        let (mut state, mut version) = (self.state.take()?, [0; 4]);
        state.read_message(challenge, &mut version).ok()?;
        let cipher = Cipher::new(state.into_stateless_transport_mode().ok()?);
        Some((u32::from_le_bytes(version), cipher))
    }
}

/// What a hello claims, before it is checked.
pub(super) fn claim(hello: &[u8; HELLO]) -> Option<Purpose> {
    let Prologue { magic, purpose, .. } = wire::decode(&hello[..PROLOGUE])?;
    (magic == MAGIC).then_some(purpose)
}

/// The challenge and the connection's cipher, if a holder of the key made this hello for this kind
/// of socket. A stranger's hello is refused before any public-key arithmetic.
pub(super) fn challenge(
    key: &Key,
    hello: &[u8; HELLO],
    local: bool,
) -> Option<([u8; CHALLENGE], Cipher)> {
    let (prologue, message) = hello.split_at(PROLOGUE);
    wire::decode(prologue).filter(|it: &Prologue| it.local == local)?;
    let (mut state, mut challenge) = (begin(key, prologue, false).ok()?, [0; CHALLENGE]);
    state.read_message(message, &mut []).ok()?;
    state.write_message(&WIRE_VERSION.to_le_bytes(), &mut challenge).ok()?;
    Some((challenge, Cipher::new(state.into_stateless_transport_mode().ok()?)))
}

pub(super) fn proof(cipher: &mut Cipher) -> [u8; PROOF] {
    let mut proof = [0; PROOF];
    cipher.sealer.seal_message(&[], &mut proof);
    proof
}

pub(super) fn is_proved(cipher: &mut Cipher, proof: &[u8; PROOF]) -> bool {
    cipher.opener.open_message(proof, &mut []).is_ok()
}

pub(super) fn verdict(cipher: &mut Cipher, keeps: bool) -> [u8; VERDICT] {
    let mut verdict = [0; VERDICT];
    cipher.sealer.seal_message(&[keeps.into()], &mut verdict);
    verdict
}

/// `None` if the verdict was altered on its way.
pub(super) fn is_kept(cipher: &mut Cipher, verdict: &[u8; VERDICT]) -> Option<bool> {
    let mut keeps = [0];
    cipher.opener.open_message(verdict, &mut keeps).ok().map(|()| keeps == [1])
}

/// The ciphers of a dialler and of its acceptor.
#[cfg(test)]
pub(crate) fn paired_ciphers() -> [Cipher; 2] {
    let key = Key::from_secret(b"ours");
    let mut greeting = Greeting::new(&key, tests::PURPOSE, true).unwrap();
    let (challenge, theirs) = challenge(&key, &greeting.hello, true).unwrap();
    [greeting.finish(&challenge).unwrap().1, theirs]
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) const PURPOSE: Purpose =
        Purpose { version: 7, job: 1 << 40, from: 3, to: 5, class: 2 };

    fn flipped<const N: usize>(mut bytes: [u8; N], bit: usize) -> [u8; N] {
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    }

    #[test]
    fn only_the_key_passes_and_no_bit_can_be_changed() {
        let (key, other) = (Key::from_secret(b"ours"), Key::from_secret(b"theirs"));
        let greet = || Greeting::new(&key, PURPOSE, false).unwrap();
        let hello = greet().hello;
        assert_eq!(claim(&hello), Some(PURPOSE));
        assert!(challenge(&key, &hello, false).is_some());
        assert!(challenge(&key, &hello, true).is_none(), "relayed from TCP to a local socket");
        assert!(challenge(&other, &hello, false).is_none());
        for bit in 0..HELLO * 8 {
            assert!(challenge(&key, &flipped(hello, bit), false).is_none(), "bit {bit}");
        }
        for bit in 0..CHALLENGE * 8 {
            let mut greeting = greet();
            let (challenge, _) = challenge(&key, &greeting.hello, false).unwrap();
            assert!(greeting.finish(&flipped(challenge, bit)).is_none(), "bit {bit}");
        }
    }

    #[test]
    fn a_hello_starts_as_in_every_release() {
        let purpose = [7, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 3, 0, 0, 0, 5, 0, 0, 0, 2];
        let hello = Greeting::new(&Key::from_secret(b"ours"), PURPOSE, true).unwrap().hello;
        assert_eq!(hello[..PROLOGUE], [&b"allfold\0"[..], &purpose, &[1]].concat());
        assert_eq!((HELLO, CHALLENGE), (78, 52));
    }

    #[test]
    fn a_recording_is_useless_to_either_side() {
        let key = Key::from_secret(b"ours");
        let [mut old, mut new] = [(); 2].map(|()| Greeting::new(&key, PURPOSE, true).unwrap());
        let [(recorded, mut first), (_, mut second)] =
            [(); 2].map(|()| challenge(&key, &old.hello, true).unwrap());
        assert!(new.finish(&recorded).is_none());
        let (version, mut cipher) = old.finish(&recorded).unwrap();
        let proof = proof(&mut cipher);
        assert!(version == WIRE_VERSION && is_proved(&mut first, &proof));
        assert!(!is_proved(&mut second, &proof));
    }
}
