// Waiting, and what a kernel does when a wait cannot end.
//
// A kernel never decides that a call has failed. It publishes what it waits for, or the mismatch
// that it saw, and goes on waiting until the host sets the stop word. So whenever a kernel gives up,
// the host already holds the error.

// A call as the Rust side's Fingerprint: size and kind in x and y, the number in z, the root in w.
typedef Vector Fingerprint;

INLINE Fingerprint numbered(const u32 (&words)[4], u32 number) {
  const Fingerprint call = {words[0], words[1], number, words[3]};
  return call;
}

INLINE bool differ(Fingerprint a, Fingerprint b) { return (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w); }

INLINE void publish(u64 address, Fingerprint call) {
  call.y |= PUBLISHED;
  store128(address, call);
}

INLINE void withdraw(u64 address) { store128(address, Vector()); }

INLINE u64 sequence_total(const Context& context, u32 sequence) { return context.state + sizeof(State) + 4 * sequence; }

INLINE u64 peer_status(const Context& context, u32 peer) { return context.status + sizeof(Status) + sizeof(PeerStatus) * peer; }

INLINE u64 wait_record(const Context& context, u32 peer, u32 sequence) { return FIELD(PeerStatus, peer_status(context, peer), waits[4 * sequence]); }

INLINE bool has_failed(const Context& context) { return load32(FIELD(State, context.state, failed)) != 0; }

INLINE void note_awaited(const Context& context, u32 peer, bool to_the_end) {
  store128(FIELD(State, context.state, awaited_at), vector_of(now(), join(peer + 1, to_the_end)));
}

// One wait. Host memory is a bus transaction away, so it is looked at only every so many polls.
struct SpinWait {
  static const u32 POLLS = 1024;
  u32 polls;
  u64 record;

  INLINE SpinWait() : polls(0), record(0) {}

  // Whether the next poll that finds nothing looks at host memory.
  INLINE bool is_due() const { return polls % POLLS == POLLS - 1; }

  // Call after each poll that found nothing.
  INLINE bool is_stopped(const Context& context) {
    if (++polls % POLLS != 0 || load32(FIELD(Status, context.status, stop)) == 0) return false;
    store32(FIELD(State, context.state, failed), 1);
    return true;
  }

  // The same, and says for whom and in which call. Other threads share the record, so it is renewed.
  INLINE bool is_stopped(const Context& context, u32 peer, u32 sequence, Fingerprint call) {
    if (is_due()) {
      if (record && record != wait_record(context, peer, sequence)) withdraw(record);
      publish(record = wait_record(context, peer, sequence), call);
      if (sequence == SEQUENCE_COLLECTIVE) note_awaited(context, peer, false);
    }
    return is_stopped(context);
  }

  INLINE void end() {
    if (record) withdraw(record);
    polls = 0, record = 0;
  }
};

INLINE void await_stop(const Context& context) {
  while (load32(FIELD(Status, context.status, stop)) == 0) {}
  store32(FIELD(State, context.state, failed), 1);
}

INLINE void report_mismatch(const Context& context, u32 peer, Fingerprint ours, Fingerprint theirs) {
  if (atomic_add(FIELD(State, context.state, reported), 1) != 0) return;
  store128(FIELD(Status, context.status, ours), ours);
  store128(FIELD(Status, context.status, theirs), theirs);
  fence_system();
  store32(FIELD(Status, context.status, culprit), peer + 1);
}

// After giving up: keeps the stream blocked until the caller has been handed the error.
INLINE void await_release(const Context& context) {
  while (load32(FIELD(Status, context.status, release)) == 0) {}
}

// Lets work that other streams hold at a gate go on. The caller's barrier has gathered all stores.
INLINE void count_finished(const Context& context, u32 sequence) {
  if (!(context.flags & COUNTED)) return;
  fence_device();
  atomic_add(sequence_total(context, sequence), 1);
}
