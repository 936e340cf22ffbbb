//! From a bootstrap that has just been joined to a communicator with its backends and its watcher.

use allfold_bootstrap::{Bootstrap, Cause};
use allfold_cuda::Engine;
use allfold_host::Executor;

use crate::{Communicator, Result, backend::Backends, recipe::Recipe, state::State};

/// Sets the data path up on a bootstrap that has just been joined, for all living ranks or for
/// none.
pub(super) fn finish(bootstrap: Bootstrap, recipe: Recipe) -> Result<Communicator> {
    let communicator = set_up(bootstrap.clone(), recipe).inspect_err(|error| {
        let message = format!("{} failed: {error}", bootstrap.describe(bootstrap.rank()));
        bootstrap.blame(Cause::Local, bootstrap.rank(), message);
        bootstrap.leave();
    })?;
    Ok(bootstrap.commit().map(|()| communicator)?)
}

fn set_up(bootstrap: Bootstrap, mut recipe: Recipe) -> Result<Communicator> {
    recipe.values.one_machine = bootstrap.config().one_host;
    let beside = (0..bootstrap.rank()).filter(|&rank| bootstrap.peer(rank).same_process);
    recipe.thread = recipe.thread.or(Some(beside.count() as u32));
    report_placement(&bootstrap);
    let host =
        Executor::open(&bootstrap, recipe.values.cache_bytes, recipe.values.trace.is_some())?;
    let gpu = Engine::connect(&bootstrap, recipe.gpu.clone(), &recipe.cuda_config())?;
    let backends = Backends { host, gpu: gpu.map(Into::into).unwrap_or_default() };
    Communicator::start(State::new(bootstrap, backends, &recipe)?, recipe)
}

fn report_placement(bootstrap: &Bootstrap) {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let domains: Vec<_> = (0..size).map(|rank| bootstrap.peer(rank).domain).collect();
    let count = domains.iter().max().map_or(0, |&last| last as usize + 1);
    let here = domains.iter().filter(|&&domain| domain == domains[rank as usize]).count();
    tracing::info!(
        "rank {rank} of {size} has joined: {} peers over shm, {} over the network",
        here - 1,
        size as usize - here
    );
    if rank == 0 && domains.chunk_by(|a, b| a == b).count() > count {
        tracing::warn!(
            "ranks that share a host are not numbered consecutively, so reductions send several \
             times the bytes over the network; have the launcher fill one host before the next"
        );
    }
}
