// What the kernels without fences share: how a thread block meets one block of every peer.
//
// A call is one meeting or more, and meetings take the buffers of a ring in turn, however the calls are launched. Each
// block sends every peer the call's fingerprint, and its meeting ends only when it has theirs. A meeting begins only
// when the one half a ring before it has ended. No rank can therefore be a whole ring ahead, and buffers need no credits.

// A meeting's place among all.
struct Turn {
  u32 buffer, lap;

  static INLINE u64 copy(const Context& context, u32 block) { return FIELD(State, context.state, turns[block]); }

  // That of the launch's first meeting.
  static INLINE Turn load(const Context& context) {
    const u64 both = load64(copy(context, block_index()));
    return Turn{u32(both), u32(both >> 32)};
  }

  INLINE void store(const Context& context, u32 block) const { store64(copy(context, block), join(buffer, lap)); }

  // For `meetings` of up to half a ring.
  INLINE Turn after(u32 meetings, Ring ring) const {
    const bool wraps = buffer + meetings >= 2 * ring.lanes;
    return Turn{buffer + meetings - (wraps ? 2 * ring.lanes : 0), lap + wraps};
  }

  // The first block's last warp writes the copies that no block of this launch reads. A barrier must follow.
  INLINE void store_for_absent_blocks(const Context& context, Ring ring) const {
    const u32 block = block_threads() - 1 - thread_index();
    if (block_index() == 0 && block >= grid_blocks() && block < ring.lanes) store(context, block);
  }
};

// Flags repeat after 2^31 laps. Long before, each buffer is wiped while no peer can be writing it.
OUTLINE void wipe(u64 buffer, u32 bytes) {
#pragma unroll 1
  for (u32 at = 16 * thread_index(); at < bytes; at += 16 * block_threads()) store128(buffer + at, Vector());
  fence_system();
}

// The company of a block whose launch is one call.
struct OneCall {
  // Only the first block can read the call's number before it changes. The others learn it if they wait long.
  INLINE bool may_speak(const Context& context, Fingerprint& call) const {
    if (block_index()) call.z = load32(FIELD(State, context.state, meeting_calls[0]));
    return true;
  }

  INLINE void note_greeting() const { admit_next_kernel(); }

  // The last thread records the call, while the first ends it.
  static INLINE bool records() { return block_index() == 0 && thread_index() == block_threads() - 1; }
  static INLINE u64& start() {
    __shared__ u64 time;
    return time;
  }

  // What need not be done sooner, and now overlaps the wait for the peers.
  INLINE void after_sending(const Context& context, Ring ring, Turn turn, u32 number) const {
    if (block_index() != 0) return;
    if (records()) start() = now(), store32(FIELD(State, context.state, meeting_calls[0]), number);
    turn.after(grid_blocks(), ring).store_for_absent_blocks(context, ring);
  }
};

// Company has `may_speak(context, call)`, which says whether the host may hear of this call now and completes its number.
template <class Company> struct Meeting {
  const Context& context;
  const Endpoint* endpoints;  // Where each peer's ring starts.
  Ring ring;
  Turn turn;
  u32 part;          // Among its call's meetings.
  Fingerprint call;  // Only the first part has the call's number.
  Company company;

  INLINE u32 flag() const { return turn.lap | 1u << 31; }
  INLINE u32 buffer() const { return turn.buffer * ring.buffer_bytes; }
  // Where the packet for a word of data is.
  INLINE u32 packet_at(u32 word) const { return buffer() + 2 * HEADER_BYTES + 16 * word; }

  // The block's last threads greet the peers, one each.
  INLINE u32 peer() const { return block_threads() - 1 - thread_index(); }
  INLINE bool greets() const { return u32(peer() < context.ranks) & u32(peer() != context.rank); }

  INLINE void greet() const {
    if (greets()) store_fingerprint(endpoints[peer()].outbox + buffer(), call, flag());
  }

  // Call after each poll that found nothing from `awaited`.
  INLINE bool is_stopped(SpinWait& spin_wait, u32 awaited) const {
    Fingerprint published = call;
    if (!spin_wait.is_due() || !company.may_speak(context, published)) return spin_wait.is_stopped(context);
    return spin_wait.is_stopped(context, awaited, SEQUENCE_COLLECTIVE, published);
  }

  // Call once all is sent. Compares calls, and in the first part their numbers too; false if told to stop.
  INLINE bool await_greeting(u32 bytes_to_peer) const {
    if (peer() >= (context.ranks + WARP - 1) / WARP * WARP) return true;
    company.after_sending(context, ring, turn, call.z);
    if (!greets()) return true;
    if (part == 0) count_sent(context, peer(), bytes_to_peer);
    SpinWait spin_wait;
    Fingerprint theirs;
    while (!load_fingerprint(endpoints[peer()].inbox + buffer(), flag(), theirs))
      if (is_stopped(spin_wait, peer())) return false;
    company.note_greeting();
    spin_wait.end();
    if (!differ(call, theirs)) return true;
    Fingerprint ours = call;
    while (!company.may_speak(context, ours))
      if (spin_wait.is_stopped(context)) return false;
    if (part == 0) report_mismatch(context, peer(), call, theirs);
    await_stop(context);
    return false;
  }

  // In a pre-multiplied sum, inputs travel as they are, and each rank's multiplier follows its greeting.
  INLINE void offer_factor(const Reduction& reduction, u64* factors, u32 room) const {
    if (peer() >= room) return;
    const u64 factor = factors[peer()] = peer() < context.ranks ? factor_of(reduction) : neutral_factor(reduction.data_type);
    if (greets()) store128(endpoints[peer()].outbox + buffer() + 32, packet(u32(factor), u32(factor >> 32), flag()));
  }

  // False if told to stop.
  INLINE bool await_factor(u64* factors) const {
    for (SpinWait spin_wait; greets();) {
      const Vector v = load128(endpoints[peer()].inbox + buffer() + 32);
      if (has_arrived(v, flag())) return factors[peer()] = join(v.x, v.z), true;
      if (spin_wait.is_stopped(context)) return false;
    }
    return true;
  }

  // All threads call this, after the barrier that ends a good meeting.
  INLINE void leave() const {
    if (turn.lap % (1u << 30) != (1u << 30) - 1) return;
#pragma unroll 1
    for (u32 rank = 0; rank < context.ranks; rank++)
      if (rank != context.rank) wipe(endpoints[rank].inbox + buffer(), ring.buffer_bytes);
    any_in_block(false);
  }
};

// The body of a kernel that is one call. A Mover has `begin()`, which starts what needs no turn, `run(meeting, failed)`,
// which greets and is false if told to stop, and `spoil_output(part)`.
template <class Mover> INLINE void meet(Mover mover, const Context& context, const Endpoint* endpoints, Ring ring, Fingerprint call) {
  const u64 calls = FIELD(State, context.state, calls);
  await_previous_kernel();
  mover.begin();
  const Turn first = Turn::load(context);
  call.z = block_index() == 0 ? load32(calls) : 0;
  bool failed = has_failed(context);
  if (block_threads() <= ONE_SHOT_THREADS / 2 && grid_blocks() <= 2) admit_next_kernel();
  const Meeting<OneCall> meeting = {context, endpoints, ring, first.after(block_index(), ring), block_index(), call, OneCall()};
  failed = any_in_block(!mover.run(meeting, failed));
  if (failed) {
    mover.spoil_output(block_index());
    any_in_block(false);
  } else {
    meeting.leave();
    if (OneCall::records()) record_collective(context, call, OneCall::start(), now());
  }
  if (thread_index() != 0) return;
  first.after(grid_blocks(), ring).store(context, block_index());
  if (block_index() == 0) store32(calls, call.z + 1);
  if (failed) await_release(context);
  count_finished(context, SEQUENCE_COLLECTIVE);
}
