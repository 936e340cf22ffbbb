//! Taking a message from a peer. No payload is touched before its header and length are checked.

use std::ops::RangeInclusive;

use allfold_net::{Cause, Envelope, Failure, Header, Mesh, Outcome, Port, prefetch_pages};
use allfold_plan::{Fingerprint, Kind};

/// The message that an operation needs next.
pub(super) struct Expected {
    pub(super) peer: u32,
    pub(super) header: Header,
    pub(super) bytes: RangeInclusive<usize>,
}

impl Expected {
    /// Where the payload is, once it has come. The caller releases the message.
    #[inline(always)]
    pub(super) fn peek(&self, port: &mut Port) -> Outcome<Option<(*const u8, usize)>> {
        let Some(message) = port.peek(self.peer)? else {
            return port.require(self.peer).map(|()| None);
        };
        let (start, envelope) = (
            message.payload.as_ptr(),
            Envelope { header: message.header, bytes: message.payload.len() },
        );
        self.check(port.mesh(), envelope).map(|()| Some((start, envelope.bytes)))
    }

    /// Moves the payload to `destination` and releases it. Returns its length once that is done.
    ///
    /// # Safety
    /// `destination` is writable for the most bytes expected, and is the same until this is done.
    #[inline(always)]
    pub(super) unsafe fn receive(
        &self,
        port: &mut Port,
        destination: *mut u8,
        streaming: bool,
    ) -> Outcome<Option<usize>> {
        if port.is_mapped(self.peer) {
            let Some((start, bytes)) = self.peek(port)? else { return Ok(None) };
            if streaming {
                prefetch_pages(start, bytes);
                prefetch_pages(destination, bytes);
            }
            // SAFETY: the length was checked.
            let delivered =
                unsafe { deliver(port, self.peer, start, destination, bytes, streaming) };
            return delivered.map(|()| Some(bytes));
        }
        if let Some(envelope) = port.envelope(self.peer)? {
            self.check(port.mesh(), envelope)?;
            // SAFETY: the length was checked; the rest is the caller's promise.
            if unsafe { port.receive(self.peer, destination) }? {
                return Ok(Some(envelope.bytes));
            }
        }
        port.require(self.peer).map(|()| None)
    }

    #[inline(always)]
    fn check(&self, mesh: &Mesh, envelope: Envelope) -> Outcome<()> {
        if envelope.header == self.header && self.bytes.contains(&envelope.bytes) {
            return Ok(());
        }
        // A copy, so that the original can stay in registers.
        Err(Self { bytes: self.bytes.clone(), ..*self }.refuse(mesh, envelope))
    }

    #[cold]
    fn refuse(&self, mesh: &Mesh, Envelope { header, bytes }: Envelope) -> Box<Failure> {
        let (ours, theirs) =
            (Fingerprint(self.header.fingerprint), Fingerprint(header.fingerprint));
        if ours != theirs {
            return disagreement(mesh, self.peer, ours, theirs);
        }
        let message = format!(
            "{} runs call {} ({ours}) by another plan than rank {}: it sent part {} with {bytes} bytes, not \
             part {} with {}; use one version of allfold on all ranks",
            mesh.describe(self.peer),
            ours.number(),
            mesh.rank(),
            header.tag,
            self.header.tag,
            self.bytes.end(),
        );
        allfold_net::fail(mesh, Cause::Disagreement, self.peer, message)
    }
}

/// Copies the payload of the message from `peer`, and releases it.
///
/// # Safety
/// The payload is the `bytes` at `start`, and `destination` is writable for them.
#[inline(always)]
pub(super) unsafe fn deliver(
    port: &mut Port,
    peer: u32,
    start: *const u8,
    destination: *mut u8,
    bytes: usize,
    streaming: bool,
) -> Outcome<()> {
    // SAFETY: the caller's promise, and a peer's memory is not the caller's buffer.
    unsafe {
        if streaming || !port.copy_in_passing(peer, destination) {
            allfold_fold::copy(start, destination, bytes, streaming);
        }
    }
    port.release(peer)
}

/// Fails the job because `peer` sent `theirs` where this rank is in `ours`.
#[cold]
pub(super) fn disagreement(
    mesh: &Mesh,
    peer: u32,
    ours: Fingerprint,
    theirs: Fingerprint,
) -> Box<Failure> {
    let (us, them, number) = (mesh.describe(mesh.rank()), mesh.describe(peer), ours.number());
    let message = if ours.kind() == Some(Kind::Send) {
        format!(
            "ranks disagree on send {number} between them: {us} receives with {ours}, but {them} sends with {theirs}"
        )
    } else if theirs.number() == number {
        format!("ranks disagree on call {number}: {us} called {ours}, but {them} called {theirs}")
    } else {
        format!(
            "ranks disagree on call {number}: {us} called {ours}, but {them} sent data of call {} ({theirs})",
            theirs.number()
        )
    };
    allfold_net::fail(mesh, Cause::Disagreement, peer, message)
}
