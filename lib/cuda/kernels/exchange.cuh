// The kernel for small collectives among up to eight ranks: one hop, and no fence.
//
// Data travels in packets that carry a flag in every eight bytes, so its arrival needs no header
// after it. Each block also sends every peer the call's fingerprint, and ends only when it has
// theirs. No rank can therefore be two exchanges ahead, and two buffers need no credits.

struct Exchanger {
  const Exchange& args;
  Shape shape;
  Fingerprint call;
  u32 flag;
  u32 buffer;  // Where this block's packets start in a mailbox.

  // Slot j of a thread is one word for or from one peer: this word of the thread block's part.
  INLINE u32 word(u32 j) const { return shape.fold(j) * block_threads() + thread_index(); }
  INLINE u32 offset(u32 j) const { return 8 * (block_index() * args.block_words + word(j)); }
  INLINE bool exists(u32 j) const { return word(j) < args.block_words && offset(j) < args.bytes; }
  INLINE bool within(u32 mask, u32 j) const { return (mask >> shape.source(j) & 1) && exists(j); }
  INLINE u32 packets(u32 j) const { return buffer + HEADER_BYTES * 2 + 16 * word(j); }

  INLINE u64 read(u32 j) const {
    const u64 address = args.input + shape.source(j) * args.input_stride + offset(j);
    const u32 bytes = least(8u, args.bytes - offset(j));
    return bytes == 8 && address % 8 == 0 ? *(const u64*)address : load_bytes(address, bytes);
  }

  INLINE void write(u32 j, u64 value) const {
    const u64 address = args.output + shape.source(j) * args.output_stride + offset(j);
    const u32 bytes = least(8u, args.bytes - offset(j));
    if (bytes == 8 && address % 8 == 0) *(u64*)address = value;
    else store_bytes(address, bytes, value);
  }

  // The block's last threads have the least data, so they greet one peer each.
  INLINE u32 greeted() const { return block_threads() - 1 - thread_index(); }
  INLINE bool greets() const { return greeted() < args.context.ranks && greeted() != args.context.rank; }

  INLINE void send(const u64 (&words)[WAYS], u32 peers) const {
    if (greets()) store_fingerprint(args.links[greeted()].outbox + buffer, call, flag);
#pragma unroll
    for (u32 j = 0; j < WAYS; j++)
      if (within(args.sends & peers, j))
        store128(args.links[shape.source(j)].outbox + packets(j), packet(u32(words[j]), u32(words[j] >> 32), flag));
  }

  // False if told to stop. Only the first block knows the call's number, so only it reports.
  INLINE bool await_greeting() const {
    const Context& context = args.context;
    Patience patience;
    Fingerprint theirs;
    while (!load_fingerprint(args.links[greeted()].inbox + buffer, flag, theirs))
      if (block_index() ? patience.is_stopped(context) : patience.is_stopped(context, greeted(), LANE_COLLECTIVE, call)) return false;
    patience.end();
    if (!differ(call, theirs)) return true;
    if (block_index() == 0) report_mismatch(context, greeted(), call, theirs);
    await_stop(context);
    return false;
  }

  INLINE bool receive(u64 (&words)[WAYS], u32 peers) const {
    if (greets() && !await_greeting()) return false;
    u32 missing = 0;
#pragma unroll
    for (u32 j = 0; j < WAYS; j++) missing |= u32(within(args.receives & peers, j)) << j;
    Patience patience;
    while (missing) {
      Vector v[WAYS] = {};
#pragma unroll
      for (u32 j = 0; j < WAYS; j++)
        if (missing >> j & 1) v[j] = load128(args.links[shape.source(j)].inbox + packets(j));
#pragma unroll
      for (u32 j = 0; j < WAYS; j++)
        if (has_arrived(v[j], flag)) words[j] = join(v[j].x, v[j].z), missing &= ~(1u << j);
      if (missing && patience.is_stopped(args.context)) return false;
    }
    return true;
  }

  // Flags repeat after 2^31 exchanges. Long before, each buffer is wiped while no peer can be writing it.
  INLINE void wipe(u32 peers) const {
#pragma unroll 1
    for (u32 peer = 0; peer < args.context.ranks; peer++)
#pragma unroll 1
      for (u32 at = 16 * thread_index(); (peers >> peer & 1) && at < args.buffer_bytes; at += 16 * block_threads())
        store128(args.links[peer].inbox + buffer + at, Vector());
    fence_system();
  }
};

extern "C" __global__ void __launch_bounds__(BLOCK_TEAMS* TEAM_THREADS, 1) allfold_exchange(const Exchange args) {
  const Context& context = args.context;
  const u64 counter = FIELD(State, context.state, exchanges[block_index()]), calls = FIELD(State, context.state, calls);
  const u32 exchanges = load32(counter), number = block_index() == 0 ? load32(calls) : 0;
  bool failed = has_failed(context);
  const u32 peers = ~(1u << context.rank);
  const bool folds = context.flags & FOLDS;
  const Shape shape = {context.ranks, args.ways_log, args.reduction.operation == AVG ? context.ranks : 0};
  const u32 buffer = (2 * block_index() + exchanges % 2) * args.buffer_bytes;
  const Exchanger exchanger = {args, shape, numbered(args.fingerprint, number), exchanges | 1u << 31, buffer};

  u64 words[WAYS];
#pragma unroll
  for (u32 j = 0; j < WAYS; j++) words[j] = exchanger.within(args.sends, j) ? exchanger.read(j) : 0;
  if (!failed) {
    exchanger.send(words, peers);
    failed = !exchanger.receive(words, peers);
  }
  if (folds) fold_words(words, shape, args.reduction);
  failed = any_in_block(failed);
#pragma unroll
  for (u32 j = 0; j < WAYS; j++)
    if (exchanger.within(folds ? 1 : args.receives, j)) exchanger.write(j, failed ? ~0ull : words[j]);
  if (exchanges % (1u << 30) >= (1u << 30) - 2 && !failed) exchanger.wipe(peers);

  any_in_block(false);
  if (thread_index() != 0) return;
  store32(counter, exchanges + 1);
  if (block_index() == 0) store32(calls, number + 1);
  if (failed) await_release(context);
  count_finished(context, LANE_COLLECTIVE);
}
