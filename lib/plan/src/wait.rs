//! What a backend says of a call that cannot go on.

use crate::Fingerprint;

/// A call that waits for a peer to send or receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Wait {
    /// The call.
    pub call: Fingerprint,
    /// The rank that it waits for.
    pub peer: u32,
    /// Whether the call is a send, whose fingerprint is also that of its receive.
    pub sends: bool,
}
