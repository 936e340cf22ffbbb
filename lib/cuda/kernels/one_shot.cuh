// The kernel for small collectives among up to eight ranks that move data or are plain float sums: one hop, and no fence.
//
// Data travels in packets that carry a flag in every eight bytes, so its arrival needs no header
// after it.
//
// A lone warp runs about 300 instructions a microsecond, so their number is what a call costs. The
// code is specialised for 2, 4 and 8 ranks, for one word per thread and peer or for as many as fit, and for the buffers' alignment.

template <u32 RANKS, u32 DEPTH, class Piece> struct OneShotMover {
  typedef Meeting<OneCall> Met;
  const OneShot& args;
  u64 first_word;  // Of those that this thread sends.

  // The bytes of each block of the buffers that this thread block moves.
  INLINE u32 start() const { return 8 * block_index() * args.block_words; }
  INLINE u32 end() const { return least(args.bytes, start() + 8 * args.block_words); }

  INLINE u64 input_for(u32 rank) const { return args.input + rank * args.input_stride; }
  INLINE u64 output_from(u32 rank) const { return args.output + rank * args.output_stride; }
  INLINE u64 read(u32 rank, u32 offset) const { return read_word<Piece>(input_for(rank) + offset, args.bytes - offset); }

  // Runs its arguments for DEPTH words of each of RANKS ranks. Two ranks both put themselves first,
  // which saves registers and changes no result, since a sum commutes.
#define EACH(...)                                                                                        \
  _Pragma("unroll") for (u32 level = 0; level < DEPTH; level++)                                          \
  _Pragma("unroll") for (u32 slot = 0; slot < RANKS; slot++) {                                           \
    const u32 j = level * RANKS + slot, rank = RANKS == 2 ? slot ^ args.context.rank : slot;             \
    const u32 word = level * block_threads() + thread_index(), offset = start() + 8 * word;              \
    const u32 packet_at = meeting.packet_at(word);                                                       \
    const bool exists = offset < end(), is_peer = RANKS == 2 ? slot == 1 : rank != args.context.rank;    \
    (void)packet_at, (void)is_peer, (void)j;                                                             \
    __VA_ARGS__;                                                                                         \
  }

  INLINE void send(const Met& meeting, u64 (&words)[RANKS * DEPTH], bool failed) const {
    EACH(words[j] = j == 0 ? first_word : slot > 0 && !args.input_stride ? words[j - slot]
                    : exists && args.sends && rank < args.context.ranks ? read(rank, offset) : 0)
    EACH(if (exists && is_peer && !failed && (args.sends >> rank & 1))
           store128(args.endpoints[rank].outbox + packet_at, packet(u32(words[j]), u32(words[j] >> 32), meeting.flag())))
  }

  // False if told to stop.
  INLINE bool receive(const Met& meeting, const u64 (&own)[RANKS * DEPTH]) const {
    u64 words[RANKS * DEPTH];
    u32 missing = 0;
    EACH(words[j] = own[j], missing |= u32(exists && is_peer && (args.receives >> rank & 1)) << j)
    SpinWait spin_wait;
    while (missing) {
      Vector v[RANKS * DEPTH] = {};
      EACH(if (exists && is_peer && (missing >> j & 1)) v[j] = load128(args.endpoints[rank].inbox + packet_at))
      EACH(if (exists && is_peer && has_arrived(v[j], meeting.flag())) words[j] = join(v[j].x, v[j].z), missing &= ~(1u << j); (void)rank)
      if (missing && spin_wait.is_stopped(args.context)) return false;
    }
    const bool folds = args.context.flags & FOLDS;
    if (folds) sum_unrolled(words, Shape{args.context.ranks, RANKS, args.reduction.operation == AVG ? args.context.ranks : 0}, args.reduction.data_type);
    EACH(if (exists && (folds ? slot == 0 : args.receives >> rank & 1)) write_word<Piece>(output_from(rank) + offset, args.bytes - offset, words[j]))
    return true;
  }

  INLINE void begin() {
    const u32 offset = start() + 8 * thread_index(), rank = RANKS == 2 ? args.context.rank : 0;
    if (offset < end() && args.sends) first_word = read(rank, offset);
  }

  // The warp that greets has data to move only in a full block.
  INLINE bool run(const Met& meeting, bool failed) const {
    const bool moves = thread_index() < args.block_words;
    u64 words[RANKS * DEPTH] = {};
    if (!failed) meeting.greet();
    if (moves) send(meeting, words, failed);
    if (failed || !meeting.await_greeting(bytes_to(meeting.peer()))) return false;
    return !moves || receive(meeting, words);
  }

  INLINE u32 bytes_to(u32 peer) const { return (args.sends >> peer % WAYS & 1) * args.bytes; }

  // Whether the output from a rank is this rank's own input, which is right already.
  INLINE bool is_in_place(u32 rank) const { return rank == args.context.rank && !(args.context.flags & FOLDS) && output_from(rank) == input_for(rank); }

  INLINE void spoil_output(u32) const {
#pragma unroll 1
    for (u32 rank = 0; rank < args.context.ranks; rank++)
      if ((args.receives >> rank & 1) && start() < end() && !is_in_place(rank))
        spoil(output_from(rank) + start(), end() - start(), thread_index(), block_threads());
  }
};

#undef EACH

template <u32 RANKS, u32 DEPTH, class Piece> INLINE void run_one_shot(const OneShot& args) {
  meet(OneShotMover<RANKS, DEPTH, Piece>{args, 0}, args.context, args.endpoints, args.ring, numbered(args.fingerprint, 0));
}

// Each kind of call has its own straight run of instructions, and jumps there while the kernel before still runs.
template <class Piece> INLINE void run_one_shot(const OneShot& args) {
  const bool is_shallow = args.block_words <= block_threads();
  if (args.context.ranks > 4) run_one_shot<8, 1, Piece>(args);
  else if (args.context.ranks > 2) is_shallow ? run_one_shot<4, 1, Piece>(args) : run_one_shot<4, 2, Piece>(args);
  else is_shallow ? run_one_shot<2, 1, Piece>(args) : run_one_shot<2, 4, Piece>(args);
}

extern "C" __global__ void __launch_bounds__(ONE_SHOT_THREADS, 1) allfold_one_shot(const OneShot args) {
  if ((u32(args.input | args.output) | args.bytes) % 4) run_one_shot<u8>(args);
  else run_one_shot<u32>(args);
}
