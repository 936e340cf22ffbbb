// What the two kernels without fences share: how a thread block meets the same block of every peer.
//
// Each block sends every peer the call's fingerprint, and ends only when it has theirs. No rank can
// therefore be two meetings ahead, and two buffers need no credits.

// Flags repeat after 2^31 meetings. Long before, each buffer is wiped while no peer can be writing it.
OUTLINE void wipe(u64 buffer, u32 bytes) {
#pragma unroll 1
  for (u32 at = 16 * thread_index(); at < bytes; at += 16 * block_threads()) store128(buffer + at, Vector());
  fence_system();
}

struct Meeting {
  const OneShot& args;
  Fingerprint call;
  u32 flag;
  u32 buffer;  // Where this block's packets start in a mailbox.

  // The block's last warp greets the peers, one per thread.
  INLINE u32 peer() const { return thread_index() - (block_threads() - WARP); }
  INLINE bool greets() const { return peer() < args.context.ranks && peer() != args.context.rank; }

  INLINE void greet() const {
    if (greets()) store_fingerprint(args.endpoints[peer()].outbox + buffer, call, flag);
  }

  // Call after each poll that found nothing from `awaited`. Only the first block can read the call's number
  // before it changes. The others learn it if they wait long.
  INLINE bool is_stopped(SpinWait& spin_wait, u32 awaited) const {
    Fingerprint published = call;
    if (spin_wait.polls % SpinWait::POLLS == SpinWait::POLLS - 1 && block_index()) published.z = load32(FIELD(State, args.context.state, latest_one_shot));
    return spin_wait.is_stopped(args.context, awaited, SEQUENCE_COLLECTIVE, published);
  }

  // Compares calls, and in the first block their numbers too; false if told to stop.
  INLINE bool await_greeting() const {
    if (!greets()) return true;
    const Context& context = args.context;
    SpinWait spin_wait;
    Fingerprint theirs;
    while (!load_fingerprint(args.endpoints[peer()].inbox + buffer, flag, theirs))
      if (is_stopped(spin_wait, peer())) return false;
    admit_next_kernel();
    spin_wait.end();
    if (!differ(call, theirs)) return true;
    if (block_index() == 0) report_mismatch(context, peer(), call, theirs);
    await_stop(context);
    return false;
  }
};

// A kernel's body. A Mover has `run(failed)`, which greets and is false if told to stop, `spoil_output()`,
// and `bytes_to(peer)`.
template <class Mover, class Arguments> INLINE void meet(const Arguments& arguments, const OneShot& args) {
  const Context& context = args.context;
  const u64 counter = FIELD(State, context.state, one_shots[block_index()]), calls = FIELD(State, context.state, calls);
  await_previous_kernel();
  const u32 one_shots = load32(counter), number = block_index() == 0 ? load32(calls) : 0;
  bool failed = has_failed(context);
  if (block_threads() <= ONE_SHOT_THREADS / 2 && grid_blocks() <= 2) admit_next_kernel();
  // The last warp records the call, while the first ends it.
  __shared__ u64 start;
  const bool records = block_index() == 0 && thread_index() == block_threads() - 1;
  if (records) start = now(), store32(FIELD(State, context.state, latest_one_shot), number);
  const Meeting meeting = {args, numbered(args.fingerprint, number), one_shots | 1u << 31, (2 * block_index() + one_shots % 2) * args.buffer_bytes};
  const Mover mover = {arguments, meeting};
  failed = any_in_block(!mover.run(failed));
  if (failed || one_shots % (1u << 30) >= (1u << 30) - 2) {
    if (failed) mover.spoil_output();
#pragma unroll 1
    for (u32 rank = 0; rank < context.ranks && !failed; rank++)
      if (rank != context.rank) wipe(args.endpoints[rank].inbox + meeting.buffer, args.buffer_bytes);
    any_in_block(false);
  }
  if (block_index() == 0 && thread_index() >= block_threads() - WARP && !failed) {
    if (meeting.greets()) count_sent(context, meeting.peer(), mover.bytes_to(meeting.peer()));
    if (records) record_collective(context, meeting.call, start);
  }
  if (thread_index() != 0) return;
  store32(counter, one_shots + 1);
  if (block_index() == 0) store32(calls, number + 1);
  if (failed) await_release(context);
  count_finished(context, SEQUENCE_COLLECTIVE);
}
