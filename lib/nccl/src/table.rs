//! A lock-free table that gives out tickets for its values.
//!
//! A ticket names a slot and a generation, so a stale or made-up one is told apart without
//! following any pointer. A look-up pins the value with one atomic operation. Retiring a ticket
//! only stops new look-ups: whoever lets go last drops the value, so nobody waits.

use std::{
    ops::Deref,
    ptr,
    sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering},
};

/// A slot's state is `generation << 34 | TAKEN | LIVE | pins`.
const PINS: u64 = u32::MAX as u64;
/// Look-ups succeed. The ticket itself holds one pin for as long as this is set.
const LIVE: u64 = 1 << 32;
/// The slot is being filled, is live, or is still pinned.
const TAKEN: u64 = 1 << 33;
const GENERATION_SHIFT: u32 = 34;
pub(crate) const GENERATION_BITS: u32 = u64::BITS - GENERATION_SHIFT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub(crate) index: usize,
    pub(crate) generation: u64,
}

/// A cache line each, since ranks that are threads pin neighbouring slots on every call.
#[repr(align(64))]
struct Slot<T> {
    state: AtomicU64,
    value: AtomicPtr<T>,
}

/// Meant for a `static`: it starts as zeroes, and never drops what is left in it.
pub(crate) struct Table<T, const N: usize> {
    slots: [Slot<T>; N],
    /// The number of slots in use, so that a full table is refused without a search.
    used: AtomicUsize,
}

/// Keeps a value alive.
pub(crate) struct Pinned<'a, T> {
    slot: &'a Slot<T>,
    used: &'a AtomicUsize,
}

impl<T: Send + Sync, const N: usize> Table<T, N> {
    pub(crate) const fn new() -> Self {
        let slots = [const { Slot { state: AtomicU64::new(0), value: AtomicPtr::new(ptr::null_mut()) } };
            N];
        Self { slots, used: AtomicUsize::new(0) }
    }

    /// Stores `value` under a new ticket, already pinned. `None` if the table is full.
    pub(crate) fn insert(&self, value: T) -> Option<(Ticket, Pinned<'_, T>)> {
        let reserve = |used| (used < N).then_some(used + 1);
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, reserve).ok()?;
        // A slot is reserved for us, so this ends.
        self.slots
            .iter()
            .enumerate()
            .cycle()
            .find_map(|(index, slot)| {
                // Acquire pairs with the release that freed the slot.
                let take = |state| (state & TAKEN == 0).then_some(state | TAKEN);
                let free =
                    slot.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, take).ok()?;
                Some((Ticket { index, generation: free >> GENERATION_SHIFT }, slot))
            })
            .map(|(ticket, slot)| {
                slot.value.store(Box::into_raw(Box::new(value)), Ordering::Relaxed);
                // Release pairs with `pin`. One pin is the ticket's and one the caller's.
                slot.state.fetch_add(LIVE + 2, Ordering::Release);
                (ticket, Pinned { slot, used: &self.used })
            })
    }

    /// Whichever value is live in a slot.
    pub(crate) fn pin_any(&self, index: usize) -> Option<Pinned<'_, T>> {
        let generation = self.slots.get(index)?.state.load(Ordering::Relaxed) >> GENERATION_SHIFT;
        self.pin(Ticket { index, generation })
    }

    /// The value, if the ticket is live.
    #[inline]
    pub(crate) fn pin(&self, ticket: Ticket) -> Option<Pinned<'_, T>> {
        let slot = self.slots.get(ticket.index)?;
        let live = ticket.generation << GENERATION_SHIFT | TAKEN | LIVE;
        let add = |state| (state & !PINS == live).then_some(state + 1);
        // Acquire pairs with the release in `insert`.
        slot.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, add).ok()?;
        Some(Pinned { slot, used: &self.used })
    }
}

impl<T> Pinned<'_, T> {
    /// Ends the ticket. False if it had been ended already.
    pub(crate) fn retire(&self) -> bool {
        let was_live = self.slot.state.fetch_and(!LIVE, Ordering::Relaxed) & LIVE != 0;
        if was_live {
            // The ticket's pin. It is not the last, since `self` is another.
            self.slot.state.fetch_sub(1, Ordering::Relaxed);
        }
        was_live
    }
}

impl<T> Deref for Pinned<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the value was stored before the slot went live, and stays until the last pin goes.
        unsafe { &*self.slot.value.load(Ordering::Relaxed) }
    }
}

impl<T> Drop for Pinned<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // Every holder's release pairs with the last one's acquire, as in `Arc`.
        let state = self.slot.state.fetch_sub(1, Ordering::AcqRel);
        if state & PINS == 1 {
            let value = self.slot.value.load(Ordering::Relaxed);
            let next = ((state >> GENERATION_SHIFT) + 1) << GENERATION_SHIFT;
            self.slot.state.store(next, Ordering::Release);
            self.used.fetch_sub(1, Ordering::Relaxed);
            // SAFETY: it came from `Box::into_raw`, and the last pin has gone with the ticket.
            drop(unsafe { Box::from_raw(value) });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, thread};

    use super::*;

    #[test]
    fn a_retired_value_lasts_until_its_last_pin_goes() {
        let table = Table::<Arc<()>, 1>::new();
        let value = Arc::new(());
        let (ticket, first) = table.insert(value.clone()).unwrap();
        let second = table.pin(ticket).unwrap();
        assert!(first.retire() && !second.retire());
        drop(first);
        assert!(table.pin(ticket).is_none() && table.insert(Arc::new(())).is_none());
        assert_eq!(Arc::strong_count(&value), 2);
        drop(second);
        assert_eq!(Arc::strong_count(&value), 1);
    }

    #[test]
    fn an_old_ticket_does_not_reach_the_slots_next_value() {
        let table = Table::<u32, 1>::new();
        let (old, pinned) = table.insert(1).unwrap();
        pinned.retire();
        drop(pinned);
        let (new, pinned) = table.insert(2).unwrap();
        assert_eq!(new.index, old.index);
        assert!(table.pin(old).is_none() && table.pin(Ticket { index: 1, ..new }).is_none());
        assert_eq!(*table.pin(new).unwrap(), 2);
        pinned.retire();
    }

    #[test]
    fn look_ups_that_race_with_retiring_see_their_own_value_or_none() {
        let table = Table::<(u64, Arc<()>), 1>::new();
        let alive = Arc::new(());
        let latest = AtomicU64::new(0);
        const ROUNDS: u64 = 20_000;
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    while let generation @ ..ROUNDS = latest.load(Ordering::Relaxed) {
                        match table.pin(Ticket { index: 0, generation }) {
                            Some(pinned) => assert_eq!(pinned.0, generation),
                            None => thread::yield_now(),
                        }
                    }
                });
            }
            for generation in 0..ROUNDS {
                let pinned = loop {
                    match table.insert((generation, alive.clone())) {
                        Some((_, pinned)) => break pinned,
                        None => thread::yield_now(),
                    }
                };
                assert!(pinned.retire());
                latest.store(generation + 1, Ordering::Relaxed);
            }
        });
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}
