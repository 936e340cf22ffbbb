//! Whom a wait is charged to.

use allfold_plan::{Call, Fingerprint, Memory};

use super::join;
use crate::{queue::Work, timer::Timer, waiting::soon};

#[test]
fn a_brief_wait_follows_the_peer_that_holds_it_up() {
    let ranks = join(&[0, 0, 0]);
    let mut collectives = ranks[0].executor.collectives.lock();
    let (worker, mut timer) = (collectives.as_mut().unwrap().worker(), Timer::default());
    assert!(worker.peek(1).unwrap().is_none());
    let outcome = soon(worker, &mut timer, |worker| Ok(worker.peek(2)?.map(drop)));
    assert_eq!(outcome.unwrap(), None);

    let call = Fingerprint::of(&Call::BARRIER, 0, Memory::Host);
    assert_eq!(timer.wait(call, false).unwrap().0.peer, 2);
    timer.note(true, None, worker);
    assert!(worker.traffic().waited(2) > 0);
}
