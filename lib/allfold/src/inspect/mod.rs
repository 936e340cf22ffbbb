//! What a rank keeps of its calls, and the ways in which that is shown outside its process.

mod board;
mod describe;
mod nvtx;
mod recorder;
mod slow_calls;
mod tracer;

pub(crate) use self::{board::Posted, describe::counters, nvtx::Nvtx, recorder::Recorder};
