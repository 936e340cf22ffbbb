// Where a channel's sends go while their receiver is late: a ring of cells in the sender's memory.
//
// The host makes the ring only when it sees a send held up. A sender that finds one uses it for an
// unbroken run of messages, which ends when the receiver has consumed them all. The run's first
// message and length are one word in the receiver's mailbox, written after the data.

struct Overflow {
  static const u32 POLLS = 256;  // A receiver that is keeping up is never waited for this long.
  static const u32 LONGEST_RUN = 1 << 30;
  u64 ring;  // 0 while messages go through the queue's own slots.
  u32 first;

  // The next message's header, which its data follows.
  INLINE u64 cell(const PointToPointGroup& args, const Queue& queue) const {
    return ring + u64((queue.messages - first) % args.overflow_depth) * (CELL_HEADER_BYTES + args.slot_bytes);
  }

  INLINE void start_run(const PointToPointGroup& args, const Queue& queue, u32 peer, u32 channel) {
    const u64 status = peer_status(args.context, peer), own = load64(FIELD(PeerStatus, status, overflow));
    if (!own) return;
    fence_system();  // Pairs with the host's release of the word above.
    const u64 offset = u64(channel) * args.overflow_depth * (CELL_HEADER_BYTES + args.slot_bytes);
    store64(queue.endpoint.outbox + queue.control + QUEUE_OVERFLOW_RING, load64(FIELD(PeerStatus, status, overflow_at_peer)) + offset);
    ring = own + offset, first = queue.messages;
  }

  // Whether the sender has room for its next message, in a slot or a cell, after this many polls.
  INLINE bool has_room(const PointToPointGroup& args, const Queue& queue, u32 peer, u32 channel, u32 polls) {
    const u32 unread = queue.unread();
    if (ring && unread == 0) ring = 0, store64(queue.endpoint.outbox + queue.control + QUEUE_OVERFLOW_RUN, 0);
    if (!ring && unread >= 2 && polls % POLLS == POLLS - 1) start_run(args, queue, peer, channel);
    return ring ? unread < args.overflow_depth && queue.messages - first < LONGEST_RUN : unread < 2;
  }

  // Call after a barrier that has gathered the stores into the cell.
  INLINE void post(const PointToPointGroup& args, Queue& queue, Fingerprint call) const {
    store128(cell(args, queue), call);
    fence_release();
    store64(queue.endpoint.outbox + queue.control + QUEUE_OVERFLOW_RUN, join(first, ++queue.messages - first));
  }

  static INLINE bool has_message(const Queue& queue) {
    const u64 run = load64(queue.endpoint.inbox + queue.control + QUEUE_OVERFLOW_RUN);
    Fingerprint call;
    u64 data;
    return queue.peek(call, data) || queue.messages - u32(run) < u32(run >> 32);
  }

  // If the receiver's next message is there, in a slot or a cell, gives its call.
  INLINE bool peek(const PointToPointGroup& args, const Queue& queue, Fingerprint& call) {
    const u64 run = load64(queue.endpoint.inbox + queue.control + QUEUE_OVERFLOW_RUN);
    u64 data;
    ring = 0, first = u32(run);
    if (queue.peek(call, data)) {
      // A proxy gives the address of every message. That is a run of one cell.
      if (data) ring = data - CELL_HEADER_BYTES, first = queue.messages;
      return true;
    }
    if (queue.messages - first >= u32(run >> 32)) return false;
    fence_release();  // Pairs with the one in `post`.
    ring = load64(queue.endpoint.inbox + queue.control + QUEUE_OVERFLOW_RING);
    call = load128(cell(args, queue));
    return true;
  }
};
