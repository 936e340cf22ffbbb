//! How two ends agree, over their socket, on whether they use their adapters: by RDMA, or
//! through a plug-in.
//!
//! Each end sends `Details`, then `Connected` once it has used the other's, then `Proved` once the
//! other is connected and a probe has got through. An end that fails at any point before that, or
//! hears that the other has, sends `Refused` instead. So each end's last word is `Proved` or
//! `Refused`, each reads up to the other's last word and no further, and both come to one verdict:
//! the adapters if both said `Proved`. Otherwise the socket is clean, and can carry the messages itself.

mod manager;

use std::{
    io::{self, ErrorKind, Read, Write},
    time::Duration,
};

use allfold_bootstrap::wire;
use serde::{Deserialize, Serialize};

pub(crate) use self::manager::{ConnectionManager, Handshaken, NewAttempt};
use crate::{
    checksum::{self, SEAL_BYTES},
    rdma::RdmaConnection,
};

/// Long enough for a lost packet to be sent twice more, and far less than a device takes to give
/// up.
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// What a handshake has proved.
pub(crate) enum Connection {
    Rdma(Box<RdmaConnection>),
    /// The plug-in's transport holds it already, since its thread has made it.
    Plugin,
}

/// A frame is a [`Kind`] and a body, padding, and a CRC. Its length is fixed, so that neither end
/// reads beyond the other's last frame.
const FRAME_BYTES: usize = 768;
/// The kind takes one byte, and the body's length at most two.
const MOST_BODY_BYTES: usize = FRAME_BYTES - 3 - SEAL_BYTES;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    /// No frame has this kind.
    #[default]
    Nothing,
    Details,
    Connected,
    Proved,
    Refused,
}

/// One end's work. An error is the reason for refusing.
pub(crate) trait Attempt {
    /// Makes the connection's resources, and describes them.
    fn prepare(&mut self) -> Result<Vec<u8>, String>;
    fn connect(&mut self, details: &[u8]) -> Result<(), String>;
    /// Called until the probe is known to have arrived.
    fn probe(&mut self) -> Result<bool, String>;
    /// Called if both ends have proved the connection.
    fn finish(self: Box<Self>) -> Connection;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Ours(String),
    Theirs(String),
}

/// The adapters, or the first reason against them that this end learnt of.
pub(super) type Verdict = Result<(), Refusal>;

#[derive(Default)]
pub(super) struct Handshake {
    /// The kinds of the latest frames each way.
    said: Kind,
    heard: Kind,
    refusal: Option<Refusal>,
    unsent: Vec<u8>,
    partial: Vec<u8>,
}

fn is_last(kind: Kind) -> bool {
    kind == Kind::Proved || kind == Kind::Refused
}

impl Handshake {
    /// Does what can be done without blocking.
    pub(super) fn advance(
        &mut self,
        socket: &mut (impl Read + Write),
        attempt: &mut dyn Attempt,
    ) -> io::Result<Option<Verdict>> {
        if self.said == Kind::Nothing {
            self.say(Kind::Details, attempt.prepare());
        }
        while self.is_listening()
            && let Some((kind, body)) = self.read(socket)?
        {
            match (self.heard, kind) {
                (Kind::Nothing, Kind::Details) if self.said == Kind::Details => {
                    self.say(Kind::Connected, attempt.connect(&body).map(|()| Vec::new()));
                }
                (Kind::Nothing, Kind::Details)
                | (Kind::Details, Kind::Connected)
                | (Kind::Connected, Kind::Proved) => {}
                (_, Kind::Refused) => {
                    let reason = String::from_utf8_lossy(&body).into_owned();
                    self.refusal.get_or_insert(Refusal::Theirs(reason));
                    if !is_last(self.said) {
                        self.say(Kind::Refused, Ok(Vec::new()));
                    }
                }
                _ => return Err(io::Error::new(ErrorKind::InvalidData, "it spoke out of turn")),
            }
            self.heard = kind;
        }
        if self.is_probing() {
            match attempt.probe() {
                Ok(false) => {}
                outcome => self.say(Kind::Proved, outcome.map(|_| Vec::new())),
            }
        }
        while self.is_speaking() {
            let Some(count) = ready(socket.write(&self.unsent))? else { return Ok(None) };
            self.unsent.drain(..count);
        }
        let over = is_last(self.said) && is_last(self.heard);
        Ok(over.then(|| self.refusal.take().map_or(Ok(()), Err)))
    }

    pub(super) fn is_listening(&self) -> bool {
        !is_last(self.heard)
    }

    pub(super) fn is_speaking(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(super) fn is_probing(&self) -> bool {
        self.said == Kind::Connected && self.heard != Kind::Details
    }

    fn say(&mut self, kind: Kind, outcome: Result<Vec<u8>, String>) {
        let (kind, mut body) = match outcome {
            Ok(body) => (kind, body),
            Err(reason) => {
                self.refusal = Some(Refusal::Ours(reason.clone()));
                (Kind::Refused, reason.into_bytes())
            }
        };
        body.truncate(MOST_BODY_BYTES);
        let mut frame = wire::encode(&(kind, body));
        frame.resize(FRAME_BYTES, 0);
        checksum::seal(&mut frame);
        self.unsent.extend(frame);
        self.said = kind;
    }

    fn read(&mut self, socket: &mut impl Read) -> io::Result<Option<(Kind, Vec<u8>)>> {
        while self.partial.len() < FRAME_BYTES {
            let buffer = &mut [0; FRAME_BYTES][self.partial.len()..];
            let Some(count) = ready(socket.read(buffer))? else { return Ok(None) };
            self.partial.extend(&buffer[..count]);
        }
        let frame = std::mem::take(&mut self.partial);
        if !checksum::is_sealed(&frame) {
            return Err(checksum::mismatch());
        }
        let malformed = || io::Error::new(ErrorKind::InvalidData, "it sent a malformed frame");
        wire::take(&mut &frame[..]).map(Some).ok_or_else(malformed)
    }
}

/// The count of a read or write, which is never 0; `None` to try later.
fn ready(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection")),
        Ok(count) => Ok(Some(count)),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::seeded::Seeded;

    /// Moves a random few bytes at a time.
    struct Socket<'a> {
        incoming: &'a mut VecDeque<u8>,
        outgoing: &'a mut VecDeque<u8>,
        random: &'a mut Seeded,
    }

    impl Socket<'_> {
        fn count(&mut self, most: usize) -> io::Result<usize> {
            let count = self.random.below(3).min(1) * self.random.below(2 * FRAME_BYTES).min(most);
            if count == 0 { Err(ErrorKind::WouldBlock.into()) } else { Ok(count) }
        }
    }

    impl Read for Socket<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let count = self.count(buffer.len().min(self.incoming.len()))?;
            self.incoming.read(&mut buffer[..count])
        }
    }

    impl Write for Socket<'_> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let count = self.count(bytes.len())?;
            self.outgoing.write(&bytes[..count])
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    /// Fails at one step, if that is below 3. Its probe takes a few tries.
    struct Scripted {
        failing: usize,
        tries: usize,
    }

    impl Scripted {
        fn step<T>(&self, step: usize, value: T) -> Result<T, String> {
            if step == self.failing { Err(format!("step {step}")) } else { Ok(value) }
        }
    }

    impl Attempt for Scripted {
        fn prepare(&mut self) -> Result<Vec<u8>, String> {
            self.step(0, b"details".to_vec())
        }

        fn connect(&mut self, details: &[u8]) -> Result<(), String> {
            assert_eq!(details, b"details");
            self.step(1, ())
        }

        fn probe(&mut self) -> Result<bool, String> {
            self.tries -= 1;
            if self.tries > 0 { Ok(false) } else { self.step(2, true) }
        }

        fn finish(self: Box<Self>) -> Connection {
            Connection::Plugin
        }
    }

    #[test]
    fn both_ends_agree_whatever_fails_and_leave_the_socket_clean() {
        for seed in 0..1600 {
            let (failing, mut random) = ([seed % 4, seed / 4 % 4], Seeded::new(seed as u64));
            let mut attempts =
                failing.map(|failing| Scripted { failing, tries: 1 + random.below(4) });
            let mut ends = [Handshake::default(), Handshake::default()];
            let mut wires = [VecDeque::new(), VecDeque::new()];
            let mut verdicts = [None, None];
            for _ in 0..500 {
                let end = random.below(2);
                if verdicts[end].is_none() {
                    let [incoming, outgoing] = wires.get_disjoint_mut([end, 1 - end]).unwrap();
                    let mut socket = Socket { incoming, outgoing, random: &mut random };
                    verdicts[end] = ends[end].advance(&mut socket, &mut attempts[end]).unwrap();
                    if verdicts[end].is_some() {
                        socket.outgoing.extend(b"messages");
                    }
                }
            }
            for end in 0..2 {
                assert_eq!(wires[end], b"messages");
                match verdicts[end].take().unwrap() {
                    Ok(()) => assert_eq!(failing, [3, 3]),
                    Err(Refusal::Ours(why)) => assert_eq!(why, format!("step {}", failing[end])),
                    Err(Refusal::Theirs(why)) => {
                        assert_eq!(why, format!("step {}", failing[1 - end]));
                    }
                }
            }
        }
    }

    #[test]
    fn junk_is_an_error_or_a_refusal_and_never_agreement() {
        for seed in 0..500 {
            let mut random = Seeded::new(seed);
            let (mut junk, is_sealed) = (random.bytes(4 * FRAME_BYTES), seed % 2 == 0);
            junk.chunks_mut(FRAME_BYTES).filter(|_| is_sealed).for_each(checksum::seal);
            let mut incoming = VecDeque::from(junk);
            let mut socket = Socket {
                incoming: &mut incoming,
                outgoing: &mut VecDeque::new(),
                random: &mut random,
            };
            let (mut end, mut attempt) = (Handshake::default(), Scripted { failing: 0, tries: 1 });
            let outcome = (0..500).find_map(|_| end.advance(&mut socket, &mut attempt).transpose());
            assert!(!matches!(outcome, None | Some(Ok(Ok(())))));
            let is_mismatch =
                matches!(outcome, Some(Err(it)) if it.to_string() == checksum::MISMATCH);
            assert_eq!(is_mismatch, !is_sealed);
        }
    }
}
