//! A window that owns its memory, for safe one-sided calls.

use std::{
    fmt,
    marker::PhantomData,
    ptr::{self, NonNull},
    sync::Arc,
};

use allfold_cuda::{Allocation, Stream};
use allfold_fold::Element;
use cudarc::driver::{CudaStream, DriverError, result};

use super::{
    calls::{OneSidedCall, Put, Signals, run_one_sided},
    tables::WindowId,
    windows::{deregister_window, register_window, window_address},
};
use crate::{Buffer, BufferMut, Communicator, Error, HostBuffer, Result, backend::Memory};

/// Elements on every rank, into which the others can [`put`](Self::put) without that rank's help.
///
/// Signals belong to the communicator, and its windows in one kind of memory share them.
///
/// ```
/// # allfold::Communicator::local(2)?.into_iter().map(|world| std::thread::spawn(move || {
/// let (window, other) = (world.window::<u32>(4)?, 1 - world.rank()); // With two ranks.
/// window.put(&[7, 8], other, 1, 0)?;
/// window.wait(other, 0, 1)?;
/// let mut elements = [9; 4];
/// window.read(0, &mut elements)?;
/// assert_eq!(elements, [0, 7, 8, 0]);
/// # Ok::<(), allfold::Error>(())
/// # })).collect::<Vec<_>>().into_iter().try_for_each(|rank| rank.join().unwrap())?;
/// # Ok::<(), allfold::Error>(())
/// ```
pub struct Window<'a, T> {
    communicator: &'a Communicator,
    id: WindowId,
    start: usize,
    len: usize,
    storage: Storage<T>,
    element: PhantomData<T>,
}

enum Storage<T> {
    Host { _buffer: HostBuffer<T> },
    Gpu { _memory: Allocation, stream: Arc<CudaStream> },
}

fn from_cudarc(error: DriverError) -> Error {
    Error::Cuda(error.to_string())
}

impl Communicator {
    /// Makes a window in host memory, in which this rank has `len` zeros. Every rank calls it.
    pub fn window<T: Element>(&self, len: usize) -> Result<Window<'_, T>> {
        let mut buffer = HostBuffer::<T>::zeroed(len)?;
        Window::new(self, buffer.as_mut_ptr().cast(), len, Storage::Host { _buffer: buffer })
    }

    /// The same in GPU memory. The window's calls are queued on `stream`.
    pub fn gpu_window<T: Element>(
        &self,
        len: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<Window<'_, T>> {
        self.state.check_usable()?;
        let (gpu, bytes) = (self.state.healthy_gpu()?.gpu(), len.saturating_mul(size_of::<T>()));
        if stream.context().ordinal() != gpu.ordinal() || bytes >> 48 != 0 {
            return Err(Error::InvalidArgument(
                "a window needs a stream of the communicator's GPU, and fewer than 2^48 bytes"
                    .into(),
            ));
        }
        let memory =
            Allocation::new(gpu, bytes.max(1), self.as_parent.recipe.values.virtual_memory())?;
        let start = memory.start().as_ptr();
        stream.context().bind_to_thread().map_err(from_cudarc)?;
        // SAFETY: the allocation is as long, and outlives the synchronisation.
        unsafe { result::memset_d8_async(start as u64, 0, bytes, stream.cu_stream()) }
            .and_then(|()| stream.synchronize())
            .map_err(from_cudarc)?;
        Window::new(self, start, len, Storage::Gpu { _memory: memory, stream: Arc::clone(stream) })
    }
}

impl<'a, T: Element> Window<'a, T> {
    fn new(
        communicator: &'a Communicator,
        start: *mut u8,
        len: usize,
        storage: Storage<T>,
    ) -> Result<Self> {
        // SAFETY: `storage` is dropped after the window is deregistered, and is reached only by pointers.
        let id = unsafe {
            register_window(
                communicator,
                start,
                len * size_of::<T>(),
                matches!(storage, Storage::Gpu { .. }),
            )
        }?;
        Ok(Self {
            communicator,
            id,
            start: start.expose_provenance(),
            len,
            storage,
            element: PhantomData,
        })
    }

    /// Copies `input` into the part of `peer`, from the element at `offset` on, and then sends it one
    /// signal of this index, which is below 32. When `peer` has waited for that signal, this put and
    /// this rank's earlier ones are there.
    pub fn put(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        peer: usize,
        offset: usize,
        signal: usize,
    ) -> Result<()> {
        let input = input.borrow_on(self.stream());
        self.check_kind(input.stream)?;
        let (source, bytes, offset) =
            (input.address, input.len * size_of::<T>(), offset.saturating_mul(size_of::<T>()));
        self.run(&OneSidedCall::Put(Put {
            source,
            bytes,
            peer,
            window: Some(self.id),
            offset,
            signal,
        }))
    }

    /// Sends `peer` one signal of this index, after this rank's earlier puts.
    pub fn signal(&self, peer: usize, signal: usize) -> Result<()> {
        self.run(&OneSidedCall::Put(Put {
            source: ptr::null(),
            bytes: 0,
            peer,
            window: None,
            offset: 0,
            signal,
        }))
    }

    /// Waits for `count` signals of this index from `peer`, and uses them up.
    pub fn wait(&self, peer: usize, signal: usize, count: usize) -> Result<()> {
        self.run(&OneSidedCall::Wait(vec![Signals { peer, signal, count }]))
    }

    /// Fills `output` from this rank's part, from the element at `offset` on. Elements that a put is still
    /// writing may have any value.
    pub fn read(&self, offset: usize, output: &mut (impl BufferMut<T> + ?Sized)) -> Result<()> {
        let output = output.borrow_mut_on(self.stream());
        self.check_kind(output.stream)?;
        if offset > self.len || output.len > self.len - offset {
            return Err(Error::InvalidArgument(format!(
                "{} elements at {offset} lie outside a window of {}",
                output.len, self.len
            )));
        }
        let (from, bytes) = (self.start + offset * size_of::<T>(), output.len * size_of::<T>());
        // SAFETY: both are as long, and all bits are elements. A GPU's memory is freed only after the stream's work.
        unsafe {
            match self.stream() {
                None => output.address.copy_from_nonoverlapping(from as *const u8, bytes),
                Some(stream) => stream
                    .context()
                    .bind_to_thread()
                    .and_then(|()| {
                        result::memcpy_dtod_async(
                            output.address as u64,
                            from as u64,
                            bytes,
                            stream.cu_stream(),
                        )
                    })
                    .map_err(from_cudarc)?,
            }
        }
        Ok(())
    }

    /// The first element of a rank's part, if this process, or for a GPU window its kernels, can reach it.
    pub fn address(&self, rank: usize) -> Result<Option<NonNull<T>>> {
        Ok(window_address(self.communicator, self.id, rank, 0)?.map(NonNull::cast))
    }

    fn check_kind(&self, buffers: Option<&CudaStream>) -> Result<()> {
        let mixed = || {
            Error::InvalidArgument(
                "of a buffer and a window, one is in host memory and the other on a GPU".into(),
            )
        };
        (buffers.is_some() == self.stream().is_some()).then_some(()).ok_or_else(mixed)
    }

    fn run(&self, call: &OneSidedCall) -> Result<()> {
        let memory =
            self.stream().map_or(Memory::Host, |it| Memory::Device(Stream(it.cu_stream())));
        // SAFETY: a put borrows its source, which orders a GPU buffer's later uses after the call.
        unsafe { run_one_sided(self.communicator, call, memory, &mut || false) }
    }
}

impl<T> Window<'_, T> {
    fn stream(&self) -> Option<&CudaStream> {
        if let Storage::Gpu { stream, .. } = &self.storage { Some(stream) } else { None }
    }
}

impl<T> fmt::Debug for Window<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window")
            .field("len", &self.len)
            .field("on_gpu", &self.stream().is_some())
            .finish()
    }
}

/// A window in GPU memory waits for its stream. Failures are the communicator's to report.
impl<T> Drop for Window<'_, T> {
    fn drop(&mut self) {
        if let Some(stream) =
            self.stream().filter(|_| self.communicator.state.bootstrap().check_process().is_ok())
        {
            if std::thread::panicking() {
                self.communicator.abort();
            }
            let _ = (self.communicator.wait(), stream.synchronize());
        }
        let _ = deregister_window(self.communicator, self.id);
    }
}
