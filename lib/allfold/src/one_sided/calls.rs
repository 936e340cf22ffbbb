//! Puts, signals and waits: their checks, and their way on the host and on a GPU.

use std::{
    collections::BTreeMap,
    slice,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use allfold_cuda::{Engine, Part, PutTarget, Stream};
use allfold_os::lock;
use allfold_plan::{Fingerprint, Wait};
use allfold_transport::{Outcome, Waiter};

use super::{
    relay::Link,
    tables::{OneSided, Registered, WindowId},
    windows::find,
};
use crate::{Communicator, Error, Result, backend::Memory, state::State};

/// How many signals each rank has towards each other. They are numbered from 0.
pub const SIGNALS: usize = allfold_cuda::SIGNALS as usize;
const ASK_EVERY: Duration = Duration::from_millis(50);

/// Bytes for a peer's part of a window, and the signal that follows them.
#[derive(Clone, Copy, Debug)]
pub struct Put {
    /// The bytes.
    pub source: *const u8,
    /// Their number.
    pub bytes: usize,
    /// The rank that gets them.
    pub peer: usize,
    /// `None` for a signal alone.
    pub window: Option<WindowId>,
    /// In bytes.
    pub offset: usize,
    /// The signal's index.
    pub signal: usize,
}

/// So many signals of one index from one peer.
#[derive(Clone, Copy, Debug)]
pub struct Signals {
    /// The rank that sends them.
    pub peer: usize,
    /// Their index.
    pub signal: usize,
    /// Their number.
    pub count: usize,
}

/// A call that needs no matching call of its peer's.
#[derive(Clone, Debug)]
pub enum OneSidedCall {
    /// It has ended when its source may be changed. Once its signal has been waited for, it and this
    /// rank's earlier puts to that peer are in their windows.
    Put(Put),
    /// It ends when all these signals have come, and uses them up.
    Wait(Vec<Signals>),
}

enum Checked {
    Put(Put, Option<Arc<Registered>>),
    /// Peer, signal and count, with no two for the same peer and signal.
    Wait(Vec<[u32; 3]>),
}

fn check(state: &State, call: &OneSidedCall, memory: Memory) -> Result<Checked> {
    state.check_usable()?;
    let refuse = |why: String| Err(Error::InvalidArgument(why));
    let check_route = |peer: usize, signal: usize| match state.size() as usize {
        size if peer >= size => {
            Err(Error::InvalidArgument(format!("peer {peer} is not one of the {size} ranks")))
        }
        _ if signal >= SIGNALS => Err(Error::InvalidArgument(format!(
            "signal {signal} is not one of the {SIGNALS} that there are"
        ))),
        _ => Ok(()),
    };
    let put = match call {
        OneSidedCall::Put(put) => *put,
        OneSidedCall::Wait(all) => {
            let mut counts = BTreeMap::<_, usize>::new();
            for &Signals { peer, signal, count } in all {
                check_route(peer, signal)?;
                let total = counts.entry([peer as u32, signal as u32]).or_default();
                *total = total.saturating_add(count);
                if *total > i32::MAX as usize {
                    return refuse("a wait is for fewer than 2^31 signals of one index".into());
                }
            }
            return Ok(Checked::Wait(
                counts
                    .into_iter()
                    .map(|([peer, signal], count)| [peer, signal, count as u32])
                    .collect(),
            ));
        }
    };
    let Put { source, bytes, peer, offset, .. } = put;
    check_route(peer, put.signal)?;
    let window = put.window.map(|id| find(state, id)).transpose()?;
    let (room, address) = window.as_ref().map_or((0, 0), |it| it.parts[peer]);
    if offset > room || bytes > room - offset {
        refuse(format!(
            "a put of {bytes} bytes at offset {offset} lies outside the {room} bytes that rank {peer} has in the window"
        ))
    } else if bytes > 0 && source.is_null() {
        refuse("the source of a put is null".into())
    } else if window.as_ref().is_some_and(|it| {
        (it.memory == allfold_plan::Memory::Host) != matches!(memory, Memory::Host)
    }) {
        refuse(
            "of a put's source and its window, one is in host memory and the other on a GPU".into(),
        )
    } else if address != 0 && source.addr().abs_diff(address + offset) < bytes {
        refuse("the source of a put overlaps its target".into())
    } else {
        Ok(Checked::Put(put, window))
    }
}

/// Refuses what [`run_one_sided`] would.
pub fn validate_one_sided(
    communicator: &Communicator,
    call: &OneSidedCall,
    memory: Memory,
) -> Result<()> {
    check(&communicator.state, call, memory).map(drop)
}

/// Runs a host call to its end, or queues a GPU call. `interrupt` is asked about ten times a second. If it
/// says yes, a wait has used up nothing, and a put has aborted the communicator.
///
/// # Safety
/// A put's source has its bytes, which stay as they are until it has ended. A stream is valid, and belongs
/// to the communicator's GPU.
pub unsafe fn run_one_sided(
    communicator: &Communicator,
    call: &OneSidedCall,
    memory: Memory,
    interrupt: &mut dyn FnMut() -> bool,
) -> Result<()> {
    let state = &*communicator.state;
    let call = check(state, call, memory)?;
    let _range = state.nvtx.map(|it| {
        it.range(if matches!(call, Checked::Put(..)) { "put" } else { "wait for signals" })
    });
    // SAFETY: the call is valid, and the rest is the caller's promise.
    let outcome = unsafe {
        match (call, memory) {
            (call, Memory::Device(stream)) => on_gpu(state, state.healthy_gpu()?, &call, stream),
            (Checked::Put(put, window), Memory::Host) => {
                put_on_host(state, &put, window.as_deref(), interrupt)
            }
            (Checked::Wait(awaited), Memory::Host) => wait_on_host(state, &awaited, interrupt),
        }
    };
    outcome.map_err(|error| if error == Error::Interrupted { error } else { state.answer(error) })
}

unsafe fn on_gpu(state: &State, engine: &Engine, call: &Checked, stream: Stream) -> Result<()> {
    let bootstrap = state.bootstrap();
    let is_near = |peer: u32| bootstrap.peer(peer).host == bootstrap.peer(state.rank()).host;
    let attach_relay = || state.one_sided().relay.attach(engine.relay_rings()?);
    match call {
        Checked::Put(Put { source, bytes, peer, offset, signal, .. }, window) => {
            let (number, address) =
                window.as_ref().map_or((0, 0), |it| (it.number, it.parts[*peer].1));
            let target = match address != 0 || *bytes == 0 && is_near(*peer as u32) {
                true => PutTarget::Mapped((address + offset) as u64),
                false => attach_relay()
                    .map(|()| PutTarget::Relayed { window: number, offset: *offset as u64 })?,
            };
            let put = allfold_cuda::Put {
                source: *source as u64,
                bytes: *bytes,
                peer: *peer as u32,
                target,
                signal: *signal as u32,
            };
            // SAFETY: the caller's promise, and a window stays mapped until its puts have ended.
            Ok(unsafe { engine.put(&put, stream) }?)
        }
        Checked::Wait(awaited) => {
            state.one_sided().has_gpu_waits.store(true, Relaxed);
            awaited.iter().any(|&[peer, ..]| !is_near(peer)).then(attach_relay).transpose()?;
            // SAFETY: the caller's promise.
            Ok(unsafe { engine.wait_for_signals(awaited, stream) }?)
        }
    }
}

/// How one try of a host call went.
#[derive(PartialEq)]
enum Try {
    Done,
    Moved,
    Stuck(Wait),
}

/// Shows the watcher a wait, and counts its time, for as long as this lives.
struct Shown<'a>(&'a OneSided, (Wait, Instant));

impl Drop for Shown<'_> {
    fn drop(&mut self) {
        lock(&self.0.waits).retain(|it| *it != self.1);
        lock(&self.0.traffic).entry(self.1.0.peer).or_default()[1] +=
            self.1.1.elapsed().as_nanos() as u64;
    }
}

fn drive(
    state: &State,
    interrupt: &mut dyn FnMut() -> bool,
    mut attempt: impl FnMut(&mut Link) -> Outcome<Try>,
) -> Result<()> {
    let (tables, mut waiter) = (state.one_sided(), Waiter::new());
    let (mut shown, mut asked) = (None::<Shown>, Instant::now());
    loop {
        let mut tried = Try::Moved;
        tables.relay.drive(&mut waiter, |link| {
            tried = attempt(link)?;
            Ok(!matches!(tried, Try::Stuck(_)))
        })?;
        match tried {
            Try::Done => return Ok(()),
            Try::Moved => shown = None,
            Try::Stuck(wait) if shown.as_ref().is_none_or(|it| it.1.0 != wait) => {
                lock(&tables.waits).push(shown.insert(Shown(tables, (wait, Instant::now()))).1);
            }
            Try::Stuck(_) => {}
        }
        if asked.elapsed() >= ASK_EVERY {
            asked = if interrupt() { return Err(Error::Interrupted) } else { Instant::now() };
        }
    }
}

unsafe fn put_on_host(
    state: &State,
    put: &Put,
    window: Option<&Registered>,
    interrupt: &mut dyn FnMut() -> bool,
) -> Result<()> {
    const HOST: allfold_plan::Memory = allfold_plan::Memory::Host;
    let (tables, peer, signal) = (state.one_sided(), put.peer as u32, put.signal as u32);
    let (number, address) = window.map_or((0, 0), |it| (it.number, it.parts[put.peer].1));
    state.status()?;
    let mut rest = if put.bytes == 0 {
        &[][..]
    } else {
        // SAFETY: the caller's promise.

        unsafe { slice::from_raw_parts(put.source, put.bytes) }
    };
    if address != 0 {
        // SAFETY: the bytes lie in the window, apart from their source.
        unsafe {
            ((address + put.offset) as *mut u8).copy_from_nonoverlapping(rest.as_ptr(), rest.len())
        };
        rest = &[];
    }
    if peer == state.rank() {
        *lock(&tables.relay.inbox).signals.entry((peer, signal)).or_default() += 1;
        return Ok(());
    }
    lock(&tables.traffic).entry(peer).or_default()[0] += put.bytes as u64;
    let (stuck, mut is_sent) =
        (Wait { call: Fingerprint::of_put(put.bytes, HOST), peer, sends: true }, false);
    let outcome = drive(state, interrupt, |link| {
        let before = rest.len();
        while !is_sent {
            let (bytes, after) = rest.split_at(rest.len().min(Part::BYTES));
            let place = (put.offset + put.bytes - rest.len()) as u64;
            let part =
                Part { peer, window: number, place, signal: after.is_empty().then_some(signal) };
            if !link.send(state.bootstrap(), part, HOST, bytes)? {
                break;
            }
            (rest, is_sent) = (after, after.is_empty());
        }
        Ok(match link.flush()? && is_sent {
            true => Try::Done,
            false if rest.len() < before => Try::Moved,
            false => Try::Stuck(stuck),
        })
    });
    outcome.inspect_err(|error| _ = (*error == Error::Interrupted).then(|| state.abort()))
}

fn wait_on_host(
    state: &State,
    awaited: &[[u32; 3]],
    interrupt: &mut dyn FnMut() -> bool,
) -> Result<()> {
    drive(state, interrupt, |_| {
        let signals = &mut lock(&state.one_sided().relay.inbox).signals;
        let missing = awaited.iter().filter(|&&[peer, signal, count]| {
            signals.get(&(peer, signal)).copied().unwrap_or(0) < count.into()
        });
        // The watcher fails a wait for a rank that has left, so it is shown that one.
        if let Some(&[peer, signal, _]) =
            missing.min_by_key(|it| !state.bootstrap().has_left(it[0]))
        {
            let call = Fingerprint::of_signal_wait(signal, allfold_plan::Memory::Host);
            return Ok(Try::Stuck(Wait { call, peer, sends: false }));
        }
        for &[peer, signal, count] in awaited {
            *signals.entry((peer, signal)).or_default() -= u64::from(count);
        }
        Ok(Try::Done)
    })
}
