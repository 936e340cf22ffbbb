// The kernel for small collectives of any type and operator, among any number of ranks. Its packets are those of
// the one-shot kernel, so every rank chooses for itself.
//
// An item of work is one word to or from one rank, and threads take the items in turn. What arrives is staged in
// shared memory, where the block folds it a level of the reduction order at a time.

struct Stage {
  Endpoint endpoints[ONE_SHOT_RANKS];
  u64 factors[ONE_SHOT_RANKS];
  u64 words[STAGE_WORDS];

  // Endpoints never change, so this need not wait for the kernel before.
  INLINE void prepare(const SmallCalls& args) {
    if (thread_index() < args.context.ranks) {
      const Endpoint endpoint = ((const Endpoint*)args.context.endpoints)[thread_index()];
      endpoints[thread_index()] = Endpoint{endpoint.inbox + args.packets, endpoint.outbox + args.packets};
    }
    any_in_block(false);
  }
};

INLINE Fingerprint fingerprint_of(const SmallCall& call, u32 number) {
  return Fingerprint{call.bytes >> highest_bit(size_of(call.data_type)), u32(call.kind) << 16, number, call.root};
}

// The exponent of the least power of two that is not below `count`.
INLINE u32 shift_for(u32 count) { return count > 1 ? highest_bit(count - 1) + 1 : 0; }

// Some words of each of some ranks. A rank's items are a row, whose length is a power of two.
struct Items {
  u32 first_rank, ranks;
  u32 offset;  // Of the first word, in a block of the buffers.
  u32 first_word, words, shift;

  INLINE u32 count() const { return ranks << shift; }
  INLINE u32 rank(u32 item) const { return first_rank + (item >> shift); }
  INLINE u32 word(u32 item) const { return item & ((1 << shift) - 1); }
  INLINE bool exists(u32 item) const { return item < count() && word(item) < words; }
  INLINE u32 at(u32 item) const { return offset + 8 * word(item); }
};

struct GeneralMover {
  // The items that a thread has in flight, where it has more than one.
  static const u32 MOST_DEPTH = 4;
  const SmallCalls& args;
  const SmallCall& call;
  Stage& stage;

  // The block's last warps only greet.
  INLINE u32 workers() const { return block_threads() - (args.context.ranks + WARP - 1) / WARP * WARP; }
  INLINE u32 first_of(u32 ranks) const { return ranks == args.context.ranks ? 0 : call.root; }
  INLINE u64 input_for(u32 rank) const { return call.input + (call.flags & READS_BLOCKS ? rank * call.bytes : 0); }
  INLINE u64 output_from(u32 rank) const { return call.output + (call.flags & WRITES_BLOCKS ? rank * call.bytes : 0); }
  INLINE u32 widening() const { return widening_of(call.data_type); }

  // A part's words for, or from, so many ranks.
  INLINE Items items_of(u32 part, u32 ranks) const {
    const u32 offset = least(8 * part * call.block_words, call.bytes), words = least((call.bytes - offset + 7) / 8, u32(call.block_words));
    return Items{first_of(ranks), ranks, offset, 0, words, shift_for(words)};
  }

#define EACH(...)                                                                      \
  _Pragma("unroll") for (u32 j = 0; j < DEPTH; j++) {                                  \
    const u32 item = first + j * workers(), rank = items.rank(item);                   \
    const u32 packet_at = meeting.packet_at(items.first_word + items.word(item));      \
    (void)rank, (void)packet_at;                                                       \
    __VA_ARGS__;                                                                       \
  }

  template <u32 DEPTH, class Met> INLINE void send(const Met& meeting, const Items& items) const {
#pragma unroll 1
    for (u32 first = thread_index(); first < items.count(); first += DEPTH * workers()) {
      u64 words[DEPTH] = {};
      EACH(if (items.exists(item) && rank != args.context.rank) words[j] = read_word(input_for(rank), call.bytes, items.at(item)))
      EACH(if (items.exists(item) && rank != args.context.rank)
             store128(stage.endpoints[rank].outbox + packet_at, packet(u32(words[j]), u32(words[j] >> 32), meeting.flag())))
    }
  }

  // Puts each word where its first partial result will be. False if told to stop.
  template <u32 DEPTH, class Met> INLINE bool receive(const Met& meeting, const Items& items) const {
    const u32 own = args.context.rank, own_row = (own - items.first_rank) << items.shift;
#pragma unroll 1
    for (u32 word = thread_index(); word < items.words && own - items.first_rank < items.ranks; word += workers())
      stage.words[(own_row + word) << widening()] = read_word(input_for(own), call.bytes, items.at(word));
#pragma unroll 1
    for (u32 first = thread_index(); first < items.count(); first += DEPTH * workers()) {
      u32 missing = 0;
      EACH(missing |= u32(items.exists(item) && rank != own) << j)
      for (SpinWait spin_wait; missing;) {
        Vector v[DEPTH] = {};
        EACH(if (missing >> j & 1) v[j] = load128(stage.endpoints[rank].inbox + packet_at))
        EACH(if (has_arrived(v[j], meeting.flag())) stage.words[item << widening()] = join(v[j].x, v[j].z), missing &= ~(1u << j))
        if (missing && spin_wait.is_stopped(args.context)) return false;
      }
    }
    return true;
  }

#undef EACH

  // Leaves the results in the first row.
  INLINE void fold(const Items& items) const {
    const u32 type = call.data_type, operation = call.operation;
    if (widening() || operation == PREMULSUM) {
#pragma unroll 1
      for (u32 item = thread_index(); item < items.count(); item += block_threads())
        widen_word(stage.words + (item << widening()), type, operation, stage.factors[items.rank(item)]);
      any_in_block(false);
    }
#pragma unroll 1
    for (u32 step = 1; step < items.ranks; step *= 2) {
      fold_level(Level{stage.words, items.shift + widening(), items.ranks, step, thread_index(), block_threads()}, type, operation);
      any_in_block(false);
    }
  }

  INLINE void deliver(Items items) const {
    const bool folds = call.flags & FOLDS;
    if (folds) fold(items), items.ranks = 1;
#pragma unroll 1
    for (u32 item = thread_index(); item < items.count(); item += block_threads()) {
      if (!items.exists(item)) continue;
      const u64* const staged = stage.words + (item << widening());
      const u64 word = folds ? finish_word(staged, call.data_type, call.operation == AVG ? args.context.ranks : 0) : *staged;
      write_word(output_from(items.rank(item)), call.bytes, items.at(item), word);
    }
  }

  INLINE void begin() const {}

  // All threads reach its barriers, and get the same answer.
  template <class Met> INLINE bool run(const Met& meeting, bool failed) const {
    const bool multiplies = call.operation == PREMULSUM, works = thread_index() < workers();
    if (!failed) {
      meeting.greet();
      if (multiplies) meeting.offer_factor(Reduction{args.scalar, args.scalar_at, call.data_type, PREMULSUM}, stage.factors, args.context.ranks);
      const Items sent = items_of(meeting.part, call.sends);
      if (works) sent.count() <= workers() ? send<1>(meeting, sent) : send<MOST_DEPTH>(meeting, sent);
      failed = !meeting.await_greeting(bytes_to(meeting.peer())) || (multiplies && !meeting.await_factor(stage.factors));
    }
    Items items = items_of(meeting.part, call.receives);
    u32 left = items.words;
    items.shift = least(items.shift, highest_bit(STAGE_WORDS) - widening() - shift_for(items.ranks));
#pragma unroll 1
    do {
      left -= items.words = least(left, 1u << items.shift);
      if (!failed && works) failed = !(items.count() <= workers() ? receive<1>(meeting, items) : receive<MOST_DEPTH>(meeting, items));
      if (any_in_block(failed)) return false;
      deliver(items);
      items.first_word += items.words, items.offset += 8 * items.words;
    } while (left && !any_in_block(false));
    return true;
  }

  INLINE u32 bytes_to(u32 peer) const { return peer - first_of(call.sends) < call.sends ? call.bytes : 0; }

  INLINE bool is_in_place(u32 rank) const { return rank == args.context.rank && !(call.flags & FOLDS) && output_from(rank) == input_for(rank); }

  INLINE void spoil_bytes(u32 offset, u32 bytes) const {
#pragma unroll 1
    for (u32 row = 0, rank = first_of(call.receives); row < (call.flags & FOLDS ? 1 : call.receives); row++, rank++)
      if (!is_in_place(rank)) spoil(output_from(rank) + offset, bytes, thread_index(), block_threads());
  }

  INLINE void spoil_output(u32 part) const {
    const Items items = items_of(part, call.receives);
    spoil_bytes(items.offset, least(8 * items.words, call.bytes - items.offset));
  }
};

extern "C" __global__ void __launch_bounds__(STAGE_THREADS + ONE_SHOT_RANKS, 1) allfold_general_one_shot(const GeneralOneShot args) {
  __shared__ Stage stage;
  stage.prepare(args.shared);
  meet(GeneralMover{args.shared, args.call, stage}, args.shared.context, stage.endpoints, args.shared.ring, fingerprint_of(args.call, 0));
}
