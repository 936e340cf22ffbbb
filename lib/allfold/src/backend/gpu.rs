//! The backend for GPU memory.

use std::time::Instant;

use allfold_cuda::{Engine, Mismatch, Stream};
use allfold_host::Ticket;
use allfold_plan::{Call, Fingerprint, Record, Wait};

use super::interface::{Backend, Memory, Stop};
use crate::Result;

#[inline]
fn stream(memory: Memory) -> Stream {
    let Memory::Device(stream) = memory else { unreachable!("a host call came to the GPU") };
    stream
}

impl Backend for Engine {
    #[inline]
    unsafe fn submit(&self, call: &Call, memory: Memory) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.launch(call, stream(memory)) }?)
    }

    #[inline]
    unsafe fn submit_group<'a, T>(
        calls: impl Iterator<Item = (T, &'a Self, &'a Call, Memory)>,
        _: impl FnMut(T, Result<Ticket>),
    ) -> Result<()> {
        let mut calls = calls.map(|(_, on, call, memory)| (on, call, stream(memory))).peekable();
        // SAFETY: the caller's promise.
        if calls.peek().is_none() { Ok(()) } else { Ok(unsafe { Self::launch_group(calls) }?) }
    }

    unsafe fn register(&self, start: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { Self::register(self, start, bytes) }
    }

    fn deregister(&self, start: *mut u8) {
        Self::deregister(self, start);
    }

    fn is_idle(&self) -> bool {
        Self::is_idle(self)
    }

    fn waits(&self) -> Vec<(Wait, Option<Instant>)> {
        self.observe().waiting.into_iter().map(|wait| (wait, None)).collect()
    }

    fn mismatch(&self) -> Option<Mismatch> {
        self.observe().mismatch
    }

    fn recorded(&self, number: u32) -> Option<Fingerprint> {
        Self::recorded(self, number)
    }

    fn take_records(&self, records: &mut Vec<Record>) -> u64 {
        Self::take_records(self, records)
    }

    fn last(&self) -> Option<Fingerprint> {
        Self::last(self)
    }

    fn tend(&self) {
        Self::tend(self);
    }

    fn quiesce(&self, why: Stop) {
        match why {
            Stop::Failed => self.stop(),
            Stop::Reported => self.release(),
            // Kernels may still be ending. Dropping the engine waits for them, and frees its links.
            Stop::Closed => {}
        }
    }
}
