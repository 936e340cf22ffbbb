// One end of a queue of two slots between two ranks.
//
// The sender fills a slot in the receiver's memory, fences, and writes the slot's header. The
// receiver polls only its own memory, and returns a credit when it has read the slot. Every eight
// bytes of a header carry the message's number, so one round of loads both polls and reads it.

INLINE Vector packet(u32 first, u32 second, u32 flag) {
  const Vector v = {first, flag, second, flag};
  return v;
}

INLINE bool has_arrived(Vector packet, u32 flag) { return packet.y == flag && packet.w == flag; }

INLINE void store_fingerprint(u64 address, Fingerprint call, u32 flag) {
  store128(address, packet(call.x, call.y, flag));
  store128(address + 16, packet(call.z, call.w, flag));
}

INLINE bool load_fingerprint(u64 address, u32 flag, Fingerprint& call) {
  const Vector low = load128(address), high = load128(address + 16);
  call.x = low.x, call.y = low.z, call.z = high.x, call.w = high.z;
  return has_arrived(low, flag) && has_arrived(high, flag);
}

struct Queue {
  Endpoint endpoint;
  // Its offset in both mailboxes, a multiple of QUEUE_BYTES. Where a proxy mirrors them, one more than the
  // stripe is added to it and taken from their addresses, which spares every other queue a register.
  u32 control;
  u32 messages;  // Sent or received so far.

  static INLINE Counters* counters(const Context& context, u32 peer, u32 queue, bool sends) {
    return (Counters*)context.counters + (peer * context.queues + queue) * 2 + sends;
  }

  INLINE void open(const Context& context, u32 peer, u32 queue, u32 channel, bool sends) {
    find(context, peer, queue);
    resume(context, peer, queue, channel, sends);
  }

  // The part of that which need not wait for the kernel before.
  INLINE void find(const Context& context, u32 peer, u32 queue) {
    endpoint = ((const Endpoint*)context.endpoints)[peer];
    control = MAILBOX_QUEUES + queue * QUEUE_BYTES;
  }

  INLINE void resume(const Context& context, u32 peer, u32 queue, u32 channel, bool sends) {
    messages = counters(context, peer, queue, sends)->messages;
    if (!(context.flags & PROXIED) || endpoint.outbox || peer == context.rank) return;
    // The host makes a remote peer's mailboxes when a launch first needs them.
    if (!endpoint.inbox) store64(context.endpoints + sizeof(Endpoint) * peer, endpoint.inbox = load64(context.directory + 8 * peer));
    const u32 mark = 1 + (channel + (context.rank ^ peer)) % context.stripes;
    control += mark, endpoint.inbox -= mark;
    endpoint.outbox = endpoint.inbox + MAILBOX_QUEUES + context.queues * QUEUE_BYTES;
    ring_doorbell(context, peer);
  }

  INLINE bool is_proxied() const { return control % QUEUE_BYTES; }

  // Makes a proxy look at this peer's queues for a while.
  INLINE void ring_doorbell(const Context& context, u32 peer) const {
    if (is_proxied()) store8(context.directory + 8 * context.ranks + (control % QUEUE_BYTES - 1) * context.doorbell_bytes + peer, 1);
  }

  // The next slot, where this queue's two start at `slots` in the mailbox. A proxied sender's lie apart, and
  // a proxied receiver has none: its headers give addresses.
  INLINE u64 slot(bool sends, u32 slots, u32 slot_bytes) const {
    if (!is_proxied() || !sends) return (sends ? endpoint.outbox : endpoint.inbox) + slots + messages % 2 * slot_bytes;
    const u64 pair = load64(endpoint.inbox + control + QUEUE_PROXIED_SLOTS);
    return (pair & ~63ull) + ((messages % 2) << (pair % 64));
  }

  // Where the sender's multiplier for the next slot is.
  INLINE u64 factor(bool sends) const { return (sends ? endpoint.outbox : endpoint.inbox) + control + QUEUE_FACTORS + messages % 2 * 8; }

  INLINE u32 unread() const { return messages - load32(endpoint.inbox + control + QUEUE_CREDIT); }

  // Whether the peer gets all that was posted, however this process ends. Only a proxy can still be holding any of it.
  INLINE bool is_delivered() const { return !is_proxied() || unread() == 0; }

  // False if told to stop.
  INLINE bool await_delivery(const Context& context, u32 peer, u32 sequence, Fingerprint call) const {
    SpinWait spin_wait;
    while (!is_delivered())
      if (spin_wait.is_stopped(context, peer, sequence, call)) return false;
    spin_wait.end();
    return true;
  }

  // If the next message is there, gives its call, and the address of its data if it is zero-copy, or else 0.
  INLINE bool peek(Fingerprint& call, u64& zero_copy) const {
    const u64 header = endpoint.inbox + control + messages % 2 * HEADER_BYTES;
    const Vector address = load128(header + 32);
    zero_copy = join(address.x, address.z);
    const bool complete = load_fingerprint(header, messages + 1, call);
    return complete && has_arrived(address, messages + 1);
  }

  // Call after a barrier that has gathered the stores into the slot, and a fence of this thread.
  INLINE void post(Fingerprint call, u64 zero_copy, u32 bytes) {
    const u64 header = endpoint.outbox + control + messages % 2 * HEADER_BYTES;
    messages++;
    store_fingerprint(header, call, messages);
    store128(header + 32, packet(u32(zero_copy), u32(zero_copy >> 32), messages));
    store128(header + 48, packet(bytes, 0, messages));
  }

  // Needs no fence: every load from the slot has returned, since its value was stored before a barrier.
  INLINE void release() { store32(endpoint.outbox + control + QUEUE_CREDIT, ++messages); }
};
