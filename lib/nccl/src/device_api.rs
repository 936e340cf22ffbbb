//! The host-side questions of NVIDIA's device API, whose answers tell a client to do without it.
//!
//! A caller's own kernel can address no other rank's memory, so each rank is a load-store team of
//! its own, and the rail that joins those teams is the whole communicator.

use std::{ffi::c_int, mem::offset_of};

use crate::{Result, abi::*, query::ask, versioned::Versioned};

pub(crate) unsafe fn properties(comm: ncclComm_t, properties: *mut ncclCommProperties_t) -> Result {
    let world = world_team(comm)?;
    let device = ask(comm, |c| c.gpu().map_or(-1, |gpu| gpu as c_int))?;
    // SAFETY: the caller's contract.
    unsafe {
        let properties = Versioned::new("properties", properties)?;
        properties.clear();
        for (offset, value) in [
            (offset_of!(ncclCommProperties_t, rank), world.rank),
            (offset_of!(ncclCommProperties_t, nRanks), world.nRanks),
            (offset_of!(ncclCommProperties_t, cudaDev), device),
            // allfold does not load NVML, whose numbers differ from CUDA's.
            (offset_of!(ncclCommProperties_t, nvmlDev), -1),
            (offset_of!(ncclCommProperties_t, nLsaTeams), world.nRanks),
        ] {
            properties.set(offset, value);
        }
        properties.set(offset_of!(ncclCommProperties_t, hostRmaSupport), true);
    }
    Ok(())
}

pub(crate) fn world_team(comm: ncclComm_t) -> Result<ncclTeam_t> {
    ask(comm, |c| ncclTeam_t { nRanks: c.size() as c_int, rank: c.rank() as c_int, stride: 1 })
}

pub(crate) fn own_team(comm: ncclComm_t) -> Result<ncclTeam_t> {
    ask(comm, |_| ncclTeam_t { nRanks: 1, rank: 0, stride: 1 })
}

pub(crate) fn own_team_in_mode(comm: ncclComm_t, _mode: c_int) -> Result<ncclTeam_t> {
    own_team(comm)
}

pub(crate) fn rank_in_world(comm: ncclComm_t, team: ncclTeam_t, rank: c_int) -> Result<c_int> {
    world_team(comm).map(|world| translate(rank, &team, &world))
}

pub(crate) fn rank_in_own_team(comm: ncclComm_t, team: ncclTeam_t, rank: c_int) -> Result<c_int> {
    own_team(comm).map(|own| translate(rank, &team, &own))
}

/// The number in `to`, whose stride is 1, of the member `rank` of `from`.
fn translate(rank: c_int, from: &ncclTeam_t, to: &ncclTeam_t) -> c_int {
    to.rank.wrapping_add(rank.wrapping_sub(from.rank).wrapping_mul(from.stride))
}

/// The 8-byte slots that `count` elements take. The function cannot refuse, as it returns no code.
pub(crate) fn slots(count: c_int, element_bytes: c_int) -> Result<c_int> {
    Ok(count.wrapping_mul(element_bytes.wrapping_add(7) / 8))
}
