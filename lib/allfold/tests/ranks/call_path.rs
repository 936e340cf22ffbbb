//! A call that has been made before, and need not sleep, allocates nothing.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use allfold::{
    Communicator, ReduceOp,
    raw::{self, Call, Memory},
};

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
    let program = Program::new(|_| {
        let (pair, alone) = (Communicator::local(2).unwrap(), Communicator::local(1).unwrap());
        let mut data = [0.0f32; 8];
        // In this order no call has to wait, however busy the machine is.
        let mut allocations_in = |rounds| {
            let before = ALLOCATIONS.get();
            for _ in 0..rounds {
                alone[0].all_reduce_in_place(&mut data, ReduceOp::Sum).unwrap();
                for rank in &pair {
                    rank.reduce_in_place(&mut data, ReduceOp::Sum, 1).unwrap();
                }
                pair.iter().for_each(|rank| rank.broadcast(&mut data, 0).unwrap());
                pair[1].send(&data, 0).unwrap();
                pair[0].receive(&mut data, 1).unwrap();
                let barriers = [0, 1].map(|rank| (&pair[rank], Call::BARRIER, Memory::Host));
                // SAFETY: a barrier has no buffers.
                unsafe { raw::run_group(&barriers) }.unwrap();
            }
            ALLOCATIONS.get() - before
        };
        assert!(allocations_in(100) > 0, "the first calls make their plans");
        assert_eq!(allocations_in(1000), 0);
    });
    program.launch(Placement::Shm, 1, "").run();
}
