//! What a context's communicators keep for each other, so that none has to wait for the device.
//!
//! Unpinning, `cuMemFree`, closing an IPC handle and now and then creating a stream wait for every
//! running kernel, and block all launches meanwhile. If a posted receive needs one of those
//! launches, that is a deadlock. So streams and pinned memory are reused, and the rest is *parked*
//! until a [tenant](crate::tenant) finds it safe to drop. Nothing here calls the driver under the
//! lock.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use allfold_os::PerProcess;

use crate::memory::PinnedPages;
use crate::stream::OwnStream;
use crate::{Gpu, Result, lock};

/// Pinned memory beyond this is parked instead.
const PINNED_BYTES: usize = 64 << 20;

static SPARES: PerProcess<Mutex<HashMap<u64, Spares>>> = PerProcess::new();

#[derive(Default)]
pub(crate) struct Spares {
    /// For work that waits for no kernel. There is one exactly while the context has tenants.
    pub service: Option<Arc<OwnStream>>,
    pub streams: Vec<OwnStream>,
    pinned: Vec<PinnedPages>,
    pub parked: Parked,
}

/// Values whose `drop` waits for the device, and the memory that they hold.
#[derive(Default)]
pub(crate) struct Parked {
    values: Vec<Box<dyn Send>>,
    pub bytes: usize,
}

impl Spares {
    pub(crate) fn with<T>(gpu: &Gpu, work: impl FnOnce(&mut Self) -> T) -> T {
        work(lock(SPARES.get()).entry(gpu.context_id).or_default())
    }

    pub(crate) fn park(&mut self, value: impl Send + 'static, bytes: usize) {
        self.parked.values.push(Box::new(value));
        self.parked.bytes += bytes;
    }

    pub(crate) fn take_pinned(&mut self, len: usize) -> Option<PinnedPages> {
        let index = self.pinned.iter().position(|pages| pages.len() == len)?;
        Some(self.pinned.swap_remove(index))
    }

    pub(crate) fn take_all_pinned(&mut self) -> Vec<PinnedPages> {
        std::mem::take(&mut self.pinned)
    }

    /// Without tenants the program may reset the device, which unpins everything.
    pub(crate) fn keep_pinned(&mut self, pages: PinnedPages) {
        let (len, held) = (pages.len(), self.pinned.iter().map(|it| it.len()).sum::<usize>());
        if self.service.is_some() && held + len <= PINNED_BYTES {
            self.pinned.push(pages);
        } else {
            self.park(pages, len);
        }
    }
}

/// Parks its value when dropped.
pub(crate) struct Parks<T: Send + 'static> {
    gpu: Gpu,
    value: ManuallyDrop<T>,
    bytes: usize,
}

impl<T: Send> Parks<T> {
    pub(crate) fn new(gpu: &Gpu, value: T, bytes: usize) -> Self {
        Self { gpu: gpu.clone(), value: ManuallyDrop::new(value), bytes }
    }
}

impl<T: Send> Drop for Parks<T> {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the field.
        let value = unsafe { ManuallyDrop::take(&mut self.value) };
        Spares::with(&self.gpu, |spares| spares.park(value, self.bytes));
    }
}

/// A stream for work that may wait. It is a spare again when dropped, once that work has ended.
pub(crate) struct SideStream {
    gpu: Gpu,
    stream: ManuallyDrop<OwnStream>,
}

impl SideStream {
    pub(crate) fn new(gpu: &Gpu) -> Result<Self> {
        let _inside = gpu.enter()?;
        let mut busy = Vec::new();
        let idle = std::iter::from_fn(|| Spares::with(gpu, |spares| spares.streams.pop()))
            .find_map(|stream| {
                if stream.is_done().unwrap_or(false) {
                    return Some(stream);
                }
                busy.push(stream);
                None
            });
        Spares::with(gpu, |spares| spares.streams.append(&mut busy));
        let stream = idle.map_or_else(|| OwnStream::new(gpu), Ok)?;
        Ok(Self { gpu: gpu.clone(), stream: ManuallyDrop::new(stream) })
    }
}

impl Deref for SideStream {
    type Target = OwnStream;

    fn deref(&self) -> &OwnStream {
        &self.stream
    }
}

impl Drop for SideStream {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the field.
        let stream = unsafe { ManuallyDrop::take(&mut self.stream) };
        Spares::with(&self.gpu, |spares| spares.streams.push(stream));
    }
}
