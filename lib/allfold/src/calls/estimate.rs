//! How long calls should take, by the planner's cost model.

use std::{collections::HashMap, sync::Arc, time::Duration};

use allfold_plan::Call;

use super::validate::validate;
use crate::{Communicator, Error, Result, backend::Memory};

/// The time that a group should take once every rank has started it. Nothing is run.
///
/// # Safety
/// An uneven call is as for [`run`](crate::raw::run).
pub unsafe fn estimate(calls: &[(&Communicator, Call, Memory)]) -> Result<Duration> {
    // A communicator's collectives run in turn, and then its sends and receives side by side.
    let mut by_communicator = HashMap::<_, [f64; 2]>::new();
    for (communicator, call, memory) in calls {
        validate(communicator, call)?;
        let state = &communicator.state;
        let mut even = Call { kind: call.kind.even(), ..*call };
        if call.kind.is_uneven() {
            // SAFETY: the caller's promise.
            let lists = call.block_lists(state.rank(), state.size()).map(|list| unsafe { &*list });
            even.count = lists.into_iter().flatten().map(|block| block.count).max().unwrap_or(0);
        }
        let time = match memory {
            Memory::Host => state.backends().host.estimate(&even).ok_or(Error::Aborted)?,
            Memory::Device(_) => state.healthy_gpu()?.estimate(&even),
        };
        let [in_turn, longest] = by_communicator.entry(Arc::as_ptr(state)).or_default();
        if call.kind.is_point_to_point() {
            *longest = longest.max(time);
        } else {
            *in_turn += time;
        }
    }
    let slowest = by_communicator.values().map(|[first, then]| first + then).fold(0.0, f64::max);
    Ok(Duration::from_nanos(slowest as u64))
}
