//! Streams and events. Their methods need the context to be current.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::{
    CUevent, CUevent_flags, CUstream, CUstream_flags, CUstreamCaptureStatus, CUuserObject_flags,
    CUuserObjectRetain_flags,
};

use crate::driver::{code, output, unless};
use crate::{Gpu, Result};

/// A caller's stream: a `CUstream` or `cudaStream_t`, which may be null for the default one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub CUstream);

// SAFETY: the driver takes a stream's handle on any thread.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

/// A stream, and where work given to it now would go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub stream: Stream,
    /// Unlike the handle, not reused, and distinct for each thread's default stream (from CUDA 12).
    pub id: u64,
    /// The capture that the stream is part of.
    pub capture: Option<u64>,
}

impl Target {
    /// # Safety
    /// The stream is valid, and stays so while this value is used.
    #[inline]
    pub(crate) unsafe fn of(gpu: &Gpu, stream: Stream) -> Result<Self> {
        let driver = gpu.driver;
        let (mut status, mut capture, mut id) = (0, 0, stream.0 as u64);
        if driver.capture_info.is_some() {
            // SAFETY: the caller's promise; the pointers are to locals.
            unsafe { driver.capture_info(stream.0, &mut status, &mut capture) }?;
        }
        let capture = (status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32)
            .then_some(capture);
        // Asking a capturing stream for its id would end the capture.
        if capture.is_none() && driver.stream_id.is_some() {
            // SAFETY: as above.
            unsafe { driver.stream_id(stream.0, &mut id) }?;
        }
        Ok(Self { stream, id, capture })
    }

    /// Whether all its work has ended. It must not be part of a capture.
    pub(crate) fn is_done(self, gpu: &Gpu) -> Result<bool> {
        // SAFETY: the stream is valid.
        unless(code::NOT_READY, unsafe { gpu.driver.query_stream(self.stream.0) })
    }

    /// Has the graph that is being captured own `value`, until it and all that was made from it are
    /// gone. The driver's thread then drops the value, which must not call the driver. From CUDA
    /// 11.3.
    pub(crate) fn keep_with_graph<T: Send + 'static>(self, gpu: &Gpu, value: T) -> Result<()> {
        unsafe extern "C" fn destroy<T>(value: *mut c_void) {
            // SAFETY: it is the box below, and is destroyed once.
            drop(unsafe { Box::from_raw(value.cast::<T>()) });
        }
        let (driver, none) = (gpu.driver, ptr::null_mut());
        let unsynchronised = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let hand_over = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the stream is valid, the other pointers are to locals or optional, and the box
        // always has one owner.
        unsafe {
            let graph = output(ptr::null_mut(), |graph| {
                driver.capture_graph(self.stream.0, &mut 0, &mut 0, graph, none, none.cast())
            })?;
            let value = Box::into_raw(Box::new(value)).cast();
            let object = output(ptr::null_mut(), |object| {
                driver.create_object(object, value, destroy::<T>, 1, unsynchronised)
            });
            let object = object.inspect_err(|_| destroy::<T>(value))?;
            let kept = driver.keep_object(graph, object, 1, hand_over);
            kept.inspect_err(|_| drop(driver.release_object(object, 1)))
        }
    }

    /// Makes the stream wait until the word at `address` has reached `value`, counting cyclically.
    pub(crate) fn wait_for_value(self, gpu: &Gpu, address: u64, value: u32) -> Result<()> {
        // SAFETY: the stream is valid, and the driver checks the address.
        unsafe { gpu.driver.wait_for_value(self.stream.0, address, value, 0) }
    }

    /// # Safety
    /// Both ranges stay valid until the stream has copied them.
    pub(crate) unsafe fn copy(self, gpu: &Gpu, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { gpu.driver.copy(to, from, bytes, self.stream.0) }
    }
}

/// A stream of our own, which the default stream does not wait for.
pub(crate) struct OwnStream {
    gpu: Gpu,
    stream: Stream,
}

impl OwnStream {
    pub(crate) fn new(gpu: &Gpu) -> Result<Self> {
        let _inside = gpu.enter()?;
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local.
        let stream =
            output(ptr::null_mut(), |stream| unsafe { gpu.driver.create_stream(stream, flags) })?;
        Ok(Self { gpu: gpu.clone(), stream: Stream(stream) })
    }

    pub(crate) fn target(&self) -> Result<Target> {
        // SAFETY: targets do not outlive the launch that they are made for, nor launches their
        // engine.
        unsafe { Target::of(&self.gpu, self.stream) }
    }

    /// Queues the filling of device memory with one word.
    ///
    /// # Safety
    /// The range is ours to write, and is whole words.
    pub(crate) unsafe fn fill(&self, address: u64, bytes: usize, value: u32) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.gpu.driver.fill(address, value, bytes / 4, self.stream.0) }
    }

    /// Copies from the device, and waits for that.
    ///
    /// # Safety
    /// There are as many bytes at `address`.
    pub(crate) unsafe fn read(&self, address: u64, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise, and `to` outlives the synchronisation.
        unsafe { self.target()?.copy(&self.gpu, to.as_mut_ptr() as u64, address, to.len()) }?;
        self.synchronize()
    }

    /// Copies to the device, and waits for that.
    ///
    /// # Safety
    /// As many bytes at `address` are ours to write.
    pub(crate) unsafe fn write(&self, address: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise, and `from` outlives the synchronisation.
        unsafe { self.target()?.copy(&self.gpu, address, from.as_ptr() as u64, from.len()) }?;
        self.synchronize()
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        unsafe { self.gpu.driver.synchronize_stream(self.stream.0) }
    }

    pub(crate) fn is_done(&self) -> Result<bool> {
        let target = self.target()?;
        Ok(target.capture.is_none() && target.is_done(&self.gpu)?)
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the driver lets its work finish.
        let _ = self
            .gpu
            .enter()
            .and_then(|_inside| unsafe { self.gpu.driver.destroy_stream(self.stream.0) });
    }
}

/// A point in a stream that others can wait for.
pub(crate) struct Event {
    gpu: Gpu,
    event: CUevent,
}

// SAFETY: the driver takes an event's handle on any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

/// `CU_EVENT_RECORD_EXTERNAL` and `CU_EVENT_WAIT_EXTERNAL`: a node in the graph, not an edge.
const EXTERNAL: u32 = 1;

impl Event {
    pub(crate) fn new(gpu: &Gpu) -> Result<Self> {
        let _inside = gpu.enter()?;
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the pointer is to a local.
        let event =
            output(ptr::null_mut(), |event| unsafe { gpu.driver.create_event(event, flags) })?;
        Ok(Self { gpu: gpu.clone(), event })
    }

    pub(crate) fn record(&self, target: Target) -> Result<()> {
        // SAFETY: both are valid.
        unsafe { self.gpu.driver.record_event(self.event, target.stream.0) }
    }

    pub(crate) fn hold(&self, target: Target) -> Result<()> {
        // SAFETY: both are valid.
        unsafe { self.gpu.driver.wait_for_event(target.stream.0, self.event, 0) }
    }

    /// Records now, or in a capture whenever the graph runs. Before CUDA 11.1 a graph cannot.
    pub(crate) fn record_when_run(&self, target: Target) -> Result<()> {
        match (target.capture, self.gpu.driver.record_event_with) {
            (None, _) => self.record(target),
            // SAFETY: both are valid.
            (Some(_), Some(_)) => unsafe {
                self.gpu.driver.record_event_with(self.event, target.stream.0, EXTERNAL)
            },
            (Some(_), None) => Ok(()),
        }
    }

    /// Waits for the latest record, or in a capture for the latest before the graph runs.
    pub(crate) fn hold_when_run(&self, target: Target) -> Result<()> {
        match (target.capture, self.gpu.driver.record_event_with) {
            (None, _) => self.hold(target),
            // SAFETY: both are valid.
            (Some(_), Some(_)) => unsafe {
                self.gpu.driver.wait_for_event(target.stream.0, self.event, EXTERNAL)
            },
            (Some(_), None) => Ok(()),
        }
    }

    pub(crate) fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        unless(code::NOT_READY, unsafe { self.gpu.driver.query_event(self.event) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        let _ = self
            .gpu
            .enter()
            .and_then(|_inside| unsafe { self.gpu.driver.destroy_event(self.event) });
    }
}
