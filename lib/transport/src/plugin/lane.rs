//! One of a plug-in's connections, with the memory that it knows and its transfers in order.

use std::{collections::VecDeque, ops::Range, ptr, sync::Arc};

use allfold_os::SharedMemory;

use super::library::{Function, Handle, Plugin, Result};

/// Every version takes this many requests on a connection.
const MOST_REQUESTS: usize = 8;

struct Buffer {
    memory: Arc<SharedMemory>,
    registration: Handle,
    is_free: bool,
}

/// Why this process cannot have registered memory, which is no fault of the connection.
pub(super) struct Shortage(pub(super) String);

/// Some bytes of one of a lane's buffers.
#[derive(Clone)]
pub(super) struct Piece {
    buffer: usize,
    /// Whether the buffer is the lane's own, and is to be given back.
    is_leased: bool,
    range: Range<usize>,
}

pub(super) struct Lane {
    plugin: &'static Plugin,
    connection: Handle,
    sends: bool,
    buffers: Vec<Buffer>,
    /// The unfinished transfers, and the requests of the first of them.
    transfers: VecDeque<Piece>,
    requests: VecDeque<Handle>,
    /// Of posting and of testing.
    errors_in_a_row: [u32; 2],
}

impl Lane {
    /// # Safety
    /// The connection is open, nothing else has it, and it `sends` or else receives.
    pub(super) unsafe fn new(plugin: &'static Plugin, connection: Handle, sends: bool) -> Self {
        Self {
            plugin,
            connection,
            sends,
            buffers: Vec::new(),
            transfers: VecDeque::new(),
            requests: VecDeque::new(),
            errors_in_a_row: [0; 2],
        }
    }

    fn register(&mut self, memory: Arc<SharedMemory>) -> Result<usize, Shortage> {
        // SAFETY: the buffer keeps the memory.
        let registration =
            unsafe { self.plugin.register(self.connection, &memory) }.map_err(Shortage)?;
        self.buffers.push(Buffer { memory, registration, is_free: false });
        Ok(self.buffers.len() - 1)
    }

    /// Registered bytes that nothing else uses until they are given back.
    pub(super) fn lease(&mut self, bytes: usize) -> Result<Piece, Shortage> {
        let size = bytes.next_power_of_two().max(rustix::param::page_size());
        let buffer = match self.buffers.iter().position(|it| it.is_free && it.memory.len() == size)
        {
            Some(buffer) => buffer,
            None => {
                let memory =
                    SharedMemory::anonymous(size).map_err(|it| Shortage(it.to_string()))?;
                self.register(Arc::new(memory))?
            }
        };
        self.buffers[buffer].is_free = false;
        Ok(Piece { buffer, is_leased: true, range: 0..bytes })
    }

    pub(super) fn give_back(&mut self, piece: &Piece) {
        self.buffers[piece.buffer].is_free = piece.is_leased;
    }

    /// Some bytes of a region.
    pub(super) fn borrow(
        &mut self,
        memory: &Arc<SharedMemory>,
        range: Range<usize>,
    ) -> Result<Piece, Shortage> {
        assert!(range.end <= memory.len());
        let known = self.buffers.iter().position(|it| Arc::ptr_eq(&it.memory, memory));
        let buffer = known.map_or_else(|| self.register(Arc::clone(memory)), Ok)?;
        Ok(Piece { buffer, is_leased: false, range })
    }

    pub(super) fn bytes(&self, piece: &Piece) -> *mut [u8] {
        let start = self.buffers[piece.buffer].memory.as_ptr().wrapping_add(piece.range.start);
        ptr::slice_from_raw_parts_mut(start, piece.range.len())
    }

    /// Queues a transfer, whose bytes are the plug-in's until it is done.
    pub(super) fn push(&mut self, piece: Piece) {
        self.transfers.push_back(piece);
    }

    pub(super) fn unfinished(&self) -> usize {
        self.transfers.len()
    }

    /// Starts what it can. If the oldest transfer is done, gives that and how many bytes it moved.
    pub(super) fn poll(&mut self) -> Result<Option<(Piece, usize)>> {
        let function = if self.sends { Function::Isend } else { Function::Irecv };
        while let Some(piece) =
            self.transfers.get(self.requests.len()).filter(|_| self.requests.len() < MOST_REQUESTS)
        {
            let (bytes, registration) =
                (self.bytes(piece), self.buffers[piece.buffer].registration);
            let errors = &mut self.errors_in_a_row[0];
            // SAFETY: the piece lies in that buffer, which lasts until the connection is closed.
            match unsafe {
                self.plugin.post(function, self.connection, bytes, registration, errors)
            }? {
                Some(request) => self.requests.push_back(request),
                None => break,
            }
        }
        let Some(&request) = self.requests.front() else { return Ok(None) };
        // SAFETY: it has not been done before, and a lane that has failed is not polled again.
        let Some(bytes) = unsafe { self.plugin.test(request, &mut self.errors_in_a_row[1]) }?
        else {
            return Ok(None);
        };
        self.requests.pop_front();
        Ok(self.transfers.pop_front().map(|piece| (piece, bytes)))
    }
}

impl Drop for Lane {
    /// As NCCL does when it aborts, this leaves the open requests to the closing.
    fn drop(&mut self) {
        let close = if self.sends { Function::CloseSend } else { Function::CloseRecv };
        // SAFETY: the handles are this lane's, and the memory goes only afterwards.
        let closed = unsafe {
            self.buffers
                .iter()
                .for_each(|it| self.plugin.deregister(self.connection, it.registration));
            self.plugin.close(close, self.connection)
        };
        if let Err(why) = closed {
            tracing::info!("a connection keeps its buffers, which may still be in use: {why}");
            std::mem::forget(std::mem::take(&mut self.buffers));
        }
    }
}
