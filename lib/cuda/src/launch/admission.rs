//! Keeping the kernels of a process's many communicators within its share of the GPU.
//!
//! Kernels that wait for peers hold their multiprocessors. If later calls filled the GPU before an
//! earlier one had started on every rank, none would end. So once the communicators could together
//! exceed the share, a launch first waits for as many earlier ones as it takes to make room. The
//! oldest unfinished call then has room on every rank, and calls that all ranks launch in one order
//! finish.
//!
//! A posted receive may need a later launch. So sends and receives take fewer blocks to leave room,
//! and are the last to be waited for.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, ThreadId};

use allfold_os::PerProcess;

use super::chain::Chain;
use crate::stream::{Event, Target};
use crate::{Gpu, Result, lock};

static CONTEXTS: PerProcess<Mutex<HashMap<u64, Weak<Context>>>> = PerProcess::new();

/// What one rank of one communicator may take of its GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub multiprocessors: u32,
    /// Ranks whose kernels run side by side on the GPU.
    pub sharers: u32,
    /// The most blocks of a launch.
    pub blocks: u32,
    /// Its index among the communicator's ranks in this context, and whether there are others.
    pub place: usize,
    pub has_company: bool,
}

impl Claim {
    /// A subset of a job's ranks cannot see that the rest share its GPU, but their process may
    /// know.
    pub(crate) fn known_sharers(gpu: &Gpu) -> u32 {
        let context = lock(CONTEXTS.get()).get(&gpu.context_id).and_then(Weak::upgrade);
        context.map_or(1, |context| lock(&context.book).sharers())
    }
}

/// What a launch wants, in blocks.
#[derive(Clone, Copy, Debug)]
pub(super) enum Demand {
    Collective(u32),
    PointToPointGroup { least: u32, most: u32 },
}

impl Demand {
    fn most(self) -> u32 {
        match self {
            Self::Collective(most) | Self::PointToPointGroup { most, .. } => most,
        }
    }
}

/// The unfinished launches of one stream, which run one at a time.
#[derive(Clone, Copy, Debug)]
struct Load {
    blocks: u32,
    is_point_to_point: bool,
}

#[derive(Clone)]
struct Pending {
    stream: u64,
    blocks: u32,
    finished: Arc<Event>,
    /// Follows the stream's last sends and receives.
    transferred: Option<Arc<Event>>,
}

/// One rank's launches. Ranks in one context have a share each, and must not wait for each other.
#[derive(Default)]
struct Queue {
    /// Oldest first.
    pending: Vec<Pending>,
    /// Graphs are replayed unseen, so each communicator's go through one of these.
    chains: HashMap<u32, Arc<Mutex<Chain>>>,
    /// The communicators that have captured, which take the chains in turn.
    chained: Vec<usize>,
}

type QueueId = (usize, Option<ThreadId>);

#[derive(Default)]
struct Book {
    claims: HashMap<usize, Claim>,
    next_id: usize,
    queues: HashMap<QueueId, Queue>,
    share: u32,
    has_company: bool,
}

impl Book {
    fn sharers(&self) -> u32 {
        self.claims.values().map(|claim| claim.sharers).max().unwrap_or(1)
    }

    /// How many chains there is room for, and the blocks that every communicator can have besides.
    /// A kernel takes at most half of its rank's share.
    fn room_for_graphs(&self) -> (u32, u32) {
        let largest = self.claims.values().map(|claim| claim.blocks).max().unwrap_or(1);
        let chains = (self.share / largest).max(3) - 1;
        (chains, self.share.saturating_sub(chains * largest) / self.claims.len().max(1) as u32)
    }
}

#[derive(Default)]
struct Context {
    is_crowded: AtomicBool,
    book: Mutex<Book>,
}

impl Context {
    fn change(&self, change: impl FnOnce(&mut Book)) {
        let book = &mut *lock(&self.book);
        change(book);
        let multiprocessors = book.claims.values().map(|claim| claim.multiprocessors).min();
        book.share = (multiprocessors.unwrap_or(1) / book.sharers()).max(1);
        book.has_company = book.claims.values().any(|claim| claim.has_company);
        let mut claimed: HashMap<usize, u32> = HashMap::new();
        book.claims.values().for_each(|it| *claimed.entry(it.place).or_default() += it.blocks);
        self.is_crowded.store(claimed.values().any(|&blocks| blocks > book.share), Relaxed);
    }
}

/// The blocks that a launch gets beside these loads, and which of them it must wait for. `reserve`
/// is what sends and receives leave for a collective.
fn admit(loads: &[Load], share: u32, reserve: u32, demand: Demand) -> (u32, Vec<usize>) {
    let mut taken: u32 = loads.iter().map(|load| load.blocks).sum();
    let blocks = match demand {
        Demand::Collective(blocks) => blocks,
        Demand::PointToPointGroup { least, most } => {
            (share.saturating_sub(taken + reserve) / 3).clamp(least, most)
        }
    };
    let mut order: Vec<_> = (0..loads.len()).collect();
    order.sort_by_key(|&index| loads[index].is_point_to_point);
    order.retain(|&index| {
        let is_in_the_way = taken + blocks > share;
        taken -= if is_in_the_way { loads[index].blocks } else { 0 };
        is_in_the_way
    });
    (blocks, order)
}

pub(super) struct Admission {
    gpu: Gpu,
    context: Arc<Context>,
    id: usize,
    claim: Claim,
}

/// Leave to launch this many blocks. Hand it to [`Admission::launched`] afterwards.
#[must_use]
pub(super) struct Admitted {
    pub blocks: u32,
    note: Option<Note>,
}

enum Note {
    Pending(QueueId, Pending),
    Chained(Arc<Mutex<Chain>>),
}

impl Admission {
    pub(super) fn new(gpu: &Gpu, claim: Claim) -> Self {
        let context = {
            let mut contexts = lock(CONTEXTS.get());
            let known = contexts.entry(gpu.context_id).or_default();
            let context: Arc<Context> = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&context);
            context
        };
        let mut id = 0;
        context.change(|book| {
            (id, book.next_id) = (book.next_id, book.next_id + 1);
            book.claims.insert(id, claim);
        });
        Self { gpu: gpu.clone(), context, id, claim }
    }

    /// Whether launches may have to wait for room.
    #[inline]
    pub(super) fn is_crowded(&self) -> bool {
        self.context.is_crowded.load(Relaxed)
    }

    /// Makes `target` wait until there is room.
    #[inline(always)]
    pub(super) fn admit(&self, target: Target, demand: Demand) -> Result<Admitted> {
        if !self.is_crowded() {
            return Ok(Admitted { blocks: demand.most(), note: None });
        }
        self.admit_to_crowd(target, demand)
    }

    #[inline(never)]
    fn admit_to_crowd(&self, target: Target, demand: Demand) -> Result<Admitted> {
        let _inside = self.gpu.enter()?;
        let thread = lock(&self.context.book).has_company.then(|| thread::current().id());
        match target.capture {
            None => self.admit_now((self.claim.place, thread), target, demand),
            Some(_) => self.admit_to_graph((self.claim.place, thread), target, demand),
        }
    }

    /// The driver may block, so it is never called under the lock.
    fn admit_now(&self, id: QueueId, target: Target, demand: Demand) -> Result<Admitted> {
        let (mut pending, share) = {
            let mut book = lock(&self.context.book);
            (book.queues.entry(id).or_default().pending.clone(), book.share)
        };
        let decide = |pending: &[Pending]| {
            let others: Vec<_> = pending.iter().filter(|it| it.stream != target.id).collect();
            let loads: Vec<_> = others
                .iter()
                .map(|it| Load { blocks: it.blocks, is_point_to_point: it.transferred.is_some() })
                .collect();
            let (blocks, waits) = admit(&loads, share, self.claim.blocks.min(share / 2), demand);
            let waits: Vec<_> =
                waits.into_iter().map(|it| Arc::clone(&others[it].finished)).collect();
            (blocks, waits)
        };
        let (mut blocks, mut waits) = decide(&pending);
        if blocks < demand.most() || !waits.is_empty() {
            let done: Vec<_> =
                pending.extract_if(.., |it| it.finished.is_done().unwrap_or(true)).collect();
            let is_done =
                |it: &Pending| done.iter().any(|done| Arc::ptr_eq(&done.finished, &it.finished));
            lock(&self.context.book)
                .queues
                .entry(id)
                .or_default()
                .pending
                .retain(|it| !is_done(it));
            for it in &mut pending {
                it.transferred.take_if(|transferred| transferred.is_done().unwrap_or(true));
            }
            (blocks, waits) = decide(&pending);
        }
        waits.iter().try_for_each(|finished| finished.hold(target))?;
        let own = pending.into_iter().find(|it| it.stream == target.id);
        let (earlier, transferred) = own.map_or((0, None), |own| (own.blocks, own.transferred));
        let finished = Arc::new(Event::new(&self.gpu)?);
        let operations = matches!(demand, Demand::PointToPointGroup { .. });
        let transferred = operations.then(|| Arc::clone(&finished)).or(transferred);
        let pending =
            Pending { stream: target.id, blocks: blocks.max(earlier), finished, transferred };
        let note = Note::Pending(id, pending);
        Ok(Admitted { blocks, note: Some(note) })
    }

    /// A chain's nodes slow every replay, so a launch that always has room does without.
    fn admit_to_graph(&self, id: QueueId, target: Target, demand: Demand) -> Result<Admitted> {
        let (chains, spare) = lock(&self.context.book).room_for_graphs();
        let blocks = match demand {
            Demand::PointToPointGroup { least, most } => {
                return Ok(Admitted { blocks: spare.clamp(least, most), note: None });
            }
            Demand::Collective(blocks) if blocks <= spare => {
                return Ok(Admitted { blocks, note: None });
            }
            Demand::Collective(blocks) => blocks,
        };
        let new = Arc::new(Mutex::new(Chain::new(&self.gpu)?));
        let chain = {
            let mut book = lock(&self.context.book);
            let queue = book.queues.entry(id).or_default();
            let turn = queue.chained.iter().position(|&it| it == self.id).unwrap_or_else(|| {
                queue.chained.push(self.id);
                queue.chained.len() - 1
            });
            Arc::clone(queue.chains.entry(turn as u32 % chains).or_insert_with(|| Arc::clone(&new)))
        };
        lock(&chain).before(target)?;
        Ok(Admitted { blocks, note: Some(Note::Chained(chain)) })
    }

    #[inline(always)]
    pub(super) fn launched(&self, admitted: Admitted, target: Target) -> Result<()> {
        admitted.note.map_or(Ok(()), |note| self.note(note, target))
    }

    #[inline(never)]
    fn note(&self, note: Note, target: Target) -> Result<()> {
        match note {
            Note::Chained(chain) => lock(&chain).after(target),
            Note::Pending(id, new) => {
                new.finished.record(target)?;
                let mut book = lock(&self.context.book);
                let pending = &mut book.queues.entry(id).or_default().pending;
                let old = pending.iter().position(|it| it.stream == new.stream);
                let old = old.map(|index| pending.remove(index));
                pending.push(new);
                drop((book, old));
                Ok(())
            }
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.context.change(|book| _ = book.claims.remove(&self.id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: Load = Load { blocks: 8, is_point_to_point: false };
    const RECEIVE: Demand = Demand::PointToPointGroup { least: 1, most: 8 };

    #[test]
    fn a_collective_waits_for_the_oldest_that_are_in_its_way() {
        assert_eq!(admit(&[LARGE], 16, 8, Demand::Collective(8)), (8, vec![]));
        assert_eq!(admit(&[LARGE; 4], 16, 8, Demand::Collective(8)), (8, vec![0, 1, 2]));
        assert_eq!(admit(&[LARGE; 2], 16, 8, Demand::Collective(1)), (1, vec![0]));
    }

    #[test]
    fn posted_receives_leave_room_and_are_waited_for_last() {
        for (share, largest, receives) in [(16, 8, 6), (33, 16, 8), (66, 32, 10), (132, 32, 12)] {
            let mut loads = Vec::new();
            for _ in 0..receives {
                let (blocks, waits) = admit(
                    &loads,
                    share,
                    largest,
                    Demand::PointToPointGroup { least: 1, most: largest },
                );
                assert!(blocks > 0 && waits.is_empty());
                loads.push(Load { blocks, is_point_to_point: true });
            }
            loads.push(Load { blocks: largest, is_point_to_point: false });
            let (_, waits) = admit(&loads, share, largest, Demand::Collective(largest));
            assert_eq!(waits, [receives], "{share}");
        }
    }

    #[test]
    fn what_is_not_waited_for_fits_the_share() {
        for pattern in 0_u32..1 << 12 {
            let mut loads = Vec::new();
            for bit in 0..12 {
                let is_point_to_point = pattern >> bit & 1 == 1;
                let demand =
                    if is_point_to_point { RECEIVE } else { Demand::Collective(1 + bit % 8) };
                let (blocks, waits) = admit(&loads, 16, 8, demand);
                let beside = (0..loads.len()).filter(|index| !waits.contains(index));
                assert!(beside.map(|index| loads[index].blocks).sum::<u32>() + blocks <= 16);
                loads.push(Load { blocks, is_point_to_point });
            }
        }
    }
}
