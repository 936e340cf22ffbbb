//! A reliable connection.
//!
//! Transfers complete in order, and one that carries an immediate value completes at both ends.
//! Posting and polling go through the provider's table and make no system call on real adapters.

use std::{mem, ops::Range, ptr, sync::Arc};

use allfold_os::between_forks;

use super::{
    Completion, CompletionQueues, Device, Error, MemoryRegion, Remote, Result,
    completions::{Claim, work_id},
    status,
    sys::*,
};

/// Messages up to this size travel inside their work request, if the device can do that.
const INLINE_BYTES: u32 = 188;

/// For ever. Credits make sure that a receive is posted, so this is only a safety net.
const NOT_READY_RETRIES: u8 = 7;
/// The code for 0.64 ms.
const NOT_READY_DELAY: u8 = 12;
/// A flag of a port, which then needs the global header even within its subnet.
const IBV_QPF_GRH_REQUIRED: u8 = 1;

/// Where a port is on its fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) gid: [u8; 16],
    /// InfiniBand's address within a subnet; 0 on Ethernet.
    pub(crate) lid: u16,
}

/// How packets leave this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) port: u8,
    pub(crate) gid_index: u8,
    pub(crate) address: Address,
    pub(crate) partition_index: u16,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
    /// A packet is sent again after 4.096 µs × 2^`timeout`, up to `retries` times.
    pub(crate) timeout: u8,
    pub(crate) retries: u8,
}

/// What the other end needs to connect to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueuePairInfo {
    pub(crate) address: Address,
    pub(crate) number: u32,
    pub(crate) mtu: ibv_mtu,
}

/// Some bytes of a region, and the place in the other end's memory that they go to or come from.
/// With no place, they go to its next receive.
pub(crate) struct Transfer<'a> {
    pub(crate) region: &'a MemoryRegion,
    pub(crate) range: Range<usize>,
    pub(crate) remote: Option<Remote>,
}

pub(crate) struct QueuePair {
    device: Arc<Device>,
    queues: Arc<CompletionQueues>,
    claim: Claim,
    path: Path,
    mtu: ibv_mtu,
    needs_global_header: bool,
    pair: *mut ibv_qp,
    inline_bytes: u32,
}

// SAFETY: libibverbs' objects may be used from any thread, and these belong to this value alone.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Makes a pair that holds `depth` unpolled transfers and as many receives. Its completions are
    /// listed under `tag`.
    pub(crate) fn new(
        queues: &Arc<CompletionQueues>,
        path: Path,
        depth: u32,
        tag: u32,
    ) -> Result<Self> {
        let device = &queues.device;
        let port = device.port(path.port)?;
        let mut this = Self {
            device: Arc::clone(device),
            queues: Arc::clone(queues),
            claim: queues.claim(2 * depth, tag)?,
            path,
            mtu: port.active_mtu,
            needs_global_header: port.flags & IBV_QPF_GRH_REQUIRED != 0,
            pair: ptr::null_mut(),
            inline_bytes: 0,
        };
        between_forks(|| this.create(depth))?;
        let mut attributes = attributes(IBV_QPS_INIT);
        attributes.port_num = path.port;
        attributes.pkey_index = path.partition_index;
        attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
        this.modify(attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)?;
        Ok(this)
    }

    fn create(&mut self, depth: u32) -> Result<()> {
        // No query tells how much a device can inline: one asks, and is refused.
        for max_inline_data in [INLINE_BYTES, 48, 0] {
            // SAFETY: the domain and the queue are live, and zeros are valid attributes.
            self.pair = unsafe {
                let mut wanted = ibv_qp_init_attr {
                    send_cq: self.claim.queue,
                    recv_cq: self.claim.queue,
                    cap: ibv_qp_cap {
                        max_send_wr: depth,
                        max_recv_wr: depth,
                        max_send_sge: 1,
                        max_recv_sge: 1,
                        max_inline_data,
                    },
                    qp_type: IBV_QPT_RC,
                    ..mem::zeroed()
                };
                self.device.library.ibv_create_qp(self.device.domain, &mut wanted)
            };
            if !self.pair.is_null() {
                self.inline_bytes = max_inline_data;
                return Ok(());
            }
        }
        Err(Error::last("ibv_create_qp"))
    }

    pub(crate) fn info(&self) -> QueuePairInfo {
        // SAFETY: the pair is live.
        let number = unsafe { (*self.pair).qp_num };
        QueuePairInfo { address: self.path.address, number, mtu: self.mtu }
    }

    /// Gets ready to receive from `peer` and to send to it. No packet is exchanged.
    pub(crate) fn connect(&mut self, peer: &QueuePairInfo) -> Result<()> {
        let path = self.path;
        let mut receiving = attributes(IBV_QPS_RTR);
        receiving.path_mtu = self.mtu.min(peer.mtu);
        receiving.dest_qp_num = peer.number;
        receiving.min_rnr_timer = NOT_READY_DELAY;
        receiving.max_dest_rd_atomic = 1;
        let header = &mut receiving.ah_attr;
        header.port_num = path.port;
        header.dlid = peer.address.lid;
        header.sl = path.service_level;
        // Ethernet always needs the global header; InfiniBand mostly only between subnets.
        if self.needs_global_header
            || path.address.lid == 0
            || path.address.gid[..8] != peer.address.gid[..8]
        {
            header.is_global = 1;
            header.grh.dgid.raw = mem::ManuallyDrop::new(peer.address.gid);
            header.grh.sgid_index = path.gid_index;
            header.grh.hop_limit = u8::MAX;
            header.grh.traffic_class = path.traffic_class;
        }
        let path_fields = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let own_fields = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        self.modify(receiving, path_fields | own_fields)?;

        let mut sending = attributes(IBV_QPS_RTS);
        sending.timeout = path.timeout;
        sending.retry_cnt = path.retries;
        sending.rnr_retry = NOT_READY_RETRIES;
        sending.max_rd_atomic = 1;
        let retry_fields = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(sending, retry_fields | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Stops it for good. Nothing more is written through it, at either end.
    pub(crate) fn stop(&mut self) {
        // This fails only if the device has.
        let _ = self.modify(attributes(IBV_QPS_ERR), 0);
    }

    fn modify(&mut self, mut attributes: ibv_qp_attr, fields: ibv_qp_attr_mask) -> Result<()> {
        let fields = (fields | IBV_QP_STATE) as i32;
        // SAFETY: the pair is live.
        let code = unsafe { self.device.library.ibv_modify_qp(self.pair, &mut attributes, fields) };
        status("ibv_modify_qp", code)
    }

    /// Posts one receive. A send lands in `range`; a write uses up the receive but not its bytes.
    pub(crate) fn expect(&mut self, region: &MemoryRegion, range: Range<usize>) -> Result<()> {
        let mut element = region.element(range);
        let mut request = ibv_recv_wr {
            wr_id: work_id(self.claim.id, true),
            next: ptr::null_mut(),
            sg_list: &mut element,
            num_sge: 1,
        };
        let post = provided(self.device.operations().post_recv);
        // SAFETY: the request is copied by the call, and the device checks the key when it writes.
        status("ibv_post_recv", unsafe { post(self.pair, &mut request, &mut ptr::null_mut()) })
    }

    /// Makes a `transfer` that completes at both ends. A write may go `first`, whose bytes are in
    /// place before that, and which has no completion of its own.
    pub(crate) fn post(
        &mut self,
        first: Option<Transfer>,
        transfer: Transfer,
        immediate: u32,
    ) -> Result<()> {
        let opcode = if transfer.remote.is_some() {
            IBV_WR_RDMA_WRITE_WITH_IMM
        } else {
            IBV_WR_SEND_WITH_IMM
        };
        let mut element = transfer.region.element(transfer.range);
        let is_inline = element.length != 0 && element.length <= self.inline_bytes;
        let mut request = self.request(opcode, &mut element, transfer.remote);
        request.__bindgen_anon_1.imm_data = mem::ManuallyDrop::new(immediate.to_be());
        request.send_flags |= if is_inline { IBV_SEND_INLINE } else { 0 };
        let Some(first) = first else { return self.submit(&mut request) };
        let mut element = first.region.element(first.range);
        let write = self.request(IBV_WR_RDMA_WRITE, &mut element, first.remote);
        self.submit(&mut ibv_send_wr { next: &mut request, send_flags: 0, ..write })
    }

    /// Makes a write, or a read, that the other end does not notice.
    pub(crate) fn access(&mut self, transfer: Transfer, reads: bool) -> Result<()> {
        let mut element = transfer.region.element(transfer.range);
        let opcode = if reads { IBV_WR_RDMA_READ } else { IBV_WR_RDMA_WRITE };
        self.submit(&mut self.request(opcode, &mut element, transfer.remote))
    }

    fn request(
        &self,
        opcode: ibv_wr_opcode,
        element: &mut ibv_sge,
        remote: Option<Remote>,
    ) -> ibv_send_wr {
        // SAFETY: all zeros is a valid request.
        let mut request: ibv_send_wr = unsafe { mem::zeroed() };
        // To some devices an element of length 0 means 2 GiB.
        request.num_sge = (element.length != 0).into();
        (request.wr_id, request.opcode) = (work_id(self.claim.id, false), opcode);
        (request.sg_list, request.send_flags) = (element, IBV_SEND_SIGNALED);
        if let Some(Remote { address, key }) = remote {
            let place = ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr: address, rkey: key };
            request.wr.rdma = mem::ManuallyDrop::new(place);
        }
        request
    }

    fn submit(&mut self, request: &mut ibv_send_wr) -> Result<()> {
        let post = provided(self.device.operations().post_send);
        // SAFETY: the requests are copied by the call, and the device checks the keys.
        status("ibv_post_send", unsafe { post(self.pair, request, &mut ptr::null_mut()) })
    }

    /// The next completion. After an error the connection is unusable.
    pub(crate) fn poll(&mut self) -> Result<Option<Completion>> {
        self.queues.next(&self.claim)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.device.tear_down(|verbs| {
            if !self.pair.is_null() {
                // SAFETY: the pair is ours, and goes before what it was made from.
                unsafe { verbs.ibv_destroy_qp(self.pair) };
            }
        });
        if self.device.is_ours() {
            self.queues.release(&self.claim);
        }
    }
}

fn attributes(qp_state: ibv_qp_state) -> ibv_qp_attr {
    // SAFETY: the struct holds only integers.
    ibv_qp_attr { qp_state, ..unsafe { mem::zeroed() } }
}

pub(super) fn provided<F>(operation: Option<F>) -> F {
    operation.expect("libibverbs fills its table of operations")
}
