//! A call that has been made before allocates nothing.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use allfold::ReduceOp;

use crate::harness::{Placement, Program};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[test]
fn repeated_calls_over_shared_memory_allocate_nothing() {
    let program = Program::new(|rank| {
        let (world, mut data) = (rank.join(), vec![0.0f32; 1 << 16]);
        let mut allocations_in = |rounds| {
            let before = ALLOCATIONS.get();
            for _ in 0..rounds {
                world.all_reduce_in_place(&mut data[..2], ReduceOp::Sum).unwrap();
                world.all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
                world.broadcast(&mut data[..64], 0).unwrap();
                match rank.rank {
                    0 => world.send(&data[..64], 1).unwrap(),
                    _ => world.receive(&mut data[..64], 0).unwrap(),
                }
            }
            ALLOCATIONS.get() - before
        };
        assert!(allocations_in(100) > 0, "the first calls make their plans");
        // A list may still grow for the first time, when a wait is long enough to sleep in.
        let later = allocations_in(1000);
        assert!(later < 10, "{later} allocations in 4,000 calls");
    });
    program.launch(Placement::Shm, 2, "").run();
}
