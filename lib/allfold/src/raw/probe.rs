//! Learning who has sent, for bindings that match receives by rules of their own.

use allfold_plan::Kind;

use crate::{Communicator, Error, Result, log, ranks::check_rank};
pub use allfold_host::Probed;

/// Waits, with no timeout, until one of `peers` has begun a host send that no receive has been
/// started for, or has left. One thread probes at a time.
pub fn probe(communicator: &Communicator, peers: &[u32]) -> Result<Probed> {
    let state = &communicator.state;
    check_peers(communicator, peers)?;
    state.backends().host.probe(peers).map_err(|failure| state.answer(failure.into()))
}

/// Which of `peers` have begun a GPU send that no receive has taken, and which others have left. No
/// GPU receive from them may be queued. It waits for no peer, so from another host a last send may
/// show only after its rank has left.
pub fn probe_gpu(communicator: &Communicator, peers: &[u32]) -> Result<Vec<Probed>> {
    let state = &communicator.state;
    check_peers(communicator, peers)?;
    state.check_usable()?;
    let senders = log::scoped(|| state.healthy_gpu().map(|gpu| gpu.senders(peers)))?;
    let senders = senders.map_err(|error| state.answer(error.into()))?;
    let has_left = |peer: &&u32| state.bootstrap().has_left(**peer) && !senders.contains(peer);
    let left = peers.iter().filter(has_left).copied().map(Probed::Left);
    Ok(senders.iter().copied().map(Probed::Sent).chain(left).collect())
}

fn check_peers(communicator: &Communicator, peers: &[u32]) -> Result<()> {
    let state = &communicator.state;
    state.status()?;
    for &peer in peers {
        check_rank(Kind::Receive, peer as usize, state.size() as usize)?;
        if peer == state.rank() {
            return Err(Error::InvalidArgument("a rank cannot probe for its own sends".into()));
        }
    }
    Ok(())
}

/// Makes the [`probe`] that is under way, or else the next, give [`Probed::Cancelled`].
pub fn cancel_probe(communicator: &Communicator) {
    if communicator.state.bootstrap().check_process().is_ok() {
        communicator.state.backends().host.cancel_probe();
    }
}
