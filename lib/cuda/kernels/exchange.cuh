// The kernel for small collectives among up to eight ranks: one hop, and no fence.
//
// Data travels in packets that carry a flag in every eight bytes, so its arrival needs no header
// after it. Each block also sends every peer the call's fingerprint, and ends only when it has
// theirs. No rank can therefore be two exchanges ahead, and two buffers need no credits.
//
// A lone warp runs about 300 instructions a microsecond, so their number is what a call costs. The
// code is specialised for 2, 4 and 8 ranks, and for one word per thread and peer or for as many as fit.

// Flags repeat after 2^31 exchanges. Long before, each buffer is wiped while no peer can be writing it.
OUTLINE void wipe(u64 buffer, u32 bytes) {
#pragma unroll 1
  for (u32 at = 16 * thread_index(); at < bytes; at += 16 * block_threads()) store128(buffer + at, Vector());
  fence_system();
}

struct Exchanger {
  const Exchange& args;
  u32 flag;
  u32 buffer;  // Where this block's packets start in a mailbox.

  // Compares calls with one peer; false if told to stop. Only the first block can read the call's number
  // before it changes, so only it compares that, and reports. The others learn it if they wait long.
  INLINE bool await_greeting(u32 peer, Fingerprint call) const {
    const Context& context = args.context;
    Patience patience;
    Fingerprint theirs;
    Fingerprint published = call;
    while (!load_fingerprint(args.links[peer].inbox + buffer, flag, theirs)) {
      if (patience.polls % Patience::POLLS == Patience::POLLS - 1 && block_index()) published.z = load32(FIELD(State, context.state, exchanging));
      if (patience.is_stopped(context, peer, LANE_COLLECTIVE, published)) return false;
    }
    admit_next_kernel();
    patience.end();
    if (!differ(call, theirs)) return true;
    if (block_index() == 0) report_mismatch(context, peer, call, theirs);
    await_stop(context);
    return false;
  }

  // The bytes of each block of the buffers that this thread block moves.
  INLINE u32 start() const { return 8 * block_index() * args.block_words; }
  INLINE u32 end() const { return least(args.bytes, start() + 8 * args.block_words); }
  INLINE bool is_shallow() const { return args.block_words <= block_threads(); }

  // Bytes of the word at `offset` in a block of the buffers.
  INLINE u32 bytes_at(u32 offset) const { return least(8u, args.bytes - offset); }

  INLINE u64 read(u64 block, u32 offset) const {
    const u64 address = block + offset;
    return bytes_at(offset) == 8 && address % 8 == 0 ? *(const u64*)address : load_bytes(address, bytes_at(offset));
  }

  INLINE void write(u64 block, u32 offset, u64 word) const {
    const u64 address = block + offset;
    if (bytes_at(offset) == 8 && address % 8 == 0) *(u64*)address = word;
    else store_bytes(address, bytes_at(offset), word);
  }

  // Runs its arguments for DEPTH words of each of RANKS ranks. Two ranks both put themselves first,
  // which saves registers and changes no result, since every operator commutes.
#define EACH(...)                                                                                        \
  _Pragma("unroll") for (u32 level = 0; level < DEPTH; level++)                                          \
  _Pragma("unroll") for (u32 slot = 0; slot < RANKS; slot++) {                                           \
    const u32 j = level * RANKS + slot, rank = RANKS == 2 ? slot ^ args.context.rank : slot;             \
    const u32 word = level * block_threads() + thread_index(), offset = start() + 8 * word;              \
    const u32 packet_at = buffer + 2 * HEADER_BYTES + 16 * word;                                         \
    const bool exists = offset < end(), is_peer = RANKS == 2 ? slot == 1 : rank != args.context.rank;    \
    (void)packet_at, (void)is_peer, (void)j;                                                             \
    __VA_ARGS__;                                                                                         \
  }

  template <u32 RANKS, u32 DEPTH> INLINE void send(u64 (&words)[WAYS], bool failed) const {
    EACH(words[j] = slot > 0 && !args.input_stride ? words[j - slot]
                    : exists && args.sends && rank < args.context.ranks ? read(args.input + rank * args.input_stride, offset) : 0)
    EACH(if (exists && is_peer && !failed && (args.sends >> rank & 1))
           store128(args.links[rank].outbox + packet_at, packet(u32(words[j]), u32(words[j] >> 32), flag)))
  }

  // False if told to stop.
  template <u32 RANKS, u32 DEPTH> INLINE bool receive(const u64 (&own)[WAYS]) const {
    u64 words[RANKS * DEPTH];
    u32 missing = 0;
    EACH(words[j] = own[j], missing |= u32(exists && is_peer && (args.receives >> rank & 1)) << j)
    Patience patience;
    while (missing) {
      Vector v[RANKS * DEPTH] = {};
      EACH(if (exists && is_peer && (missing >> j & 1)) v[j] = load128(args.links[rank].inbox + packet_at))
      EACH(if (exists && is_peer && has_arrived(v[j], flag)) words[j] = join(v[j].x, v[j].z), missing &= ~(1u << j); (void)rank)
      if (missing && patience.is_stopped(args.context)) return false;
    }
    const bool folds = args.context.flags & FOLDS;
    if (folds) fold_words(words, Shape{args.context.ranks, RANKS, args.reduction.operation == AVG ? args.context.ranks : 0}, args.reduction.data_type, args.reduction.operation);
    EACH(if (exists && (folds ? slot == 0 : args.receives >> rank & 1)) write(args.output + rank * args.output_stride, offset, words[j]))
    return true;
  }

#define SPECIALISED(method, ...)                                                                         \
  (args.context.ranks > 4 ? method<8, 1>(__VA_ARGS__)                                                    \
   : args.context.ranks > 2 ? (is_shallow() ? method<4, 1>(__VA_ARGS__) : method<4, 2>(__VA_ARGS__))     \
   : is_shallow() ? method<2, 1>(__VA_ARGS__) : method<2, 4>(__VA_ARGS__))

  // The block's last warp greets the peers, one per thread. It has data to move only in a full block.
  INLINE bool run(Fingerprint call, bool failed) const {
    const u32 peer = thread_index() - (block_threads() - WARP);
    const bool greets = peer < args.context.ranks && peer != args.context.rank, moves = thread_index() < args.block_words;
    u64 words[WAYS] = {};
    if (greets && !failed) store_fingerprint(args.links[peer].outbox + buffer, call, flag);
    if (moves) SPECIALISED(send, words, failed);
    if (failed || (greets && !await_greeting(peer, call))) return false;
    return !moves || SPECIALISED(receive, words);
  }

  INLINE void spoil_output() const {
#pragma unroll 1
    for (u32 rank = 0; rank < args.context.ranks; rank++)
      if ((args.receives >> rank & 1) && start() < end())
        spoil(args.output + rank * args.output_stride + start(), end() - start(), thread_index(), block_threads());
  }
};

extern "C" __global__ void __launch_bounds__(EXCHANGE_THREADS, 1) allfold_exchange(const Exchange args) {
  const Context& context = args.context;
  const u64 counter = FIELD(State, context.state, exchanges[block_index()]), calls = FIELD(State, context.state, calls);
  await_previous_kernel();
  const u32 exchanges = load32(counter), number = block_index() == 0 ? load32(calls) : 0;
  bool failed = has_failed(context);
  if (block_threads() <= EXCHANGE_THREADS / 2 && grid_blocks() <= 2) admit_next_kernel();
  if (block_index() == 0 && thread_index() == block_threads() - 1) store32(FIELD(State, context.state, exchanging), number);
  const Exchanger exchanger = {args, exchanges | 1u << 31, (2 * block_index() + exchanges % 2) * args.buffer_bytes};
  failed = any_in_block(!exchanger.run(numbered(args.fingerprint, number), failed));
  if (failed || exchanges % (1u << 30) >= (1u << 30) - 2) {
    if (failed) exchanger.spoil_output();
#pragma unroll 1
    for (u32 rank = 0; rank < context.ranks && !failed; rank++)
      if (rank != context.rank) wipe(args.links[rank].inbox + exchanger.buffer, args.buffer_bytes);
    any_in_block(false);
  }
  if (thread_index() != 0) return;
  store32(counter, exchanges + 1);
  if (block_index() == 0) store32(calls, number + 1);
  if (failed) await_release(context);
  count_finished(context, LANE_COLLECTIVE);
}
