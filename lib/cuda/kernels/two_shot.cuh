// The kernel for reductions of middling size among up to eight ranks: two hops, and no fence.
//
// Each rank gets a share of every input, folds it, and sends the result on. A thread talks only to the
// same thread of each peer, so from sm_70 on there is no barrier between the hops either.
//
// Data is its own flag. A buffer rests full of BLANK, and whoever reads it fills it again. Eight bytes arrive
// together, so the first four tell. A thread whose data looks the same there vouches for it, with a fence and a packet.
// In a plain float sum that data is a NaN, and another NaN is sent for it.
//
// As in the one-shot kernel, instructions are what a call costs. So whole tiles travel even where a share ends
// within one, and only reading and writing the caller's buffers knows of edges.

INLINE bool has_blank(Vector v) { return (v.x == BLANK) | (v.z == BLANK); }
INLINE Vector without_blanks(Vector v) { return Vector{v.x - (v.x == BLANK), v.y, v.z - (v.z == BLANK), v.w}; }

// Each thread has a packet for each hop, which says up to which tile its stores have arrived.
static_assert(2 * TWO_SHOT_THREADS <= ONE_SHOT_THREADS, "a meeting has that many packets");
INLINE u32 voucher_at(const Meeting<OneCall>& meeting, u32 hop) { return meeting.packet_at(hop * TWO_SHOT_THREADS + thread_index()); }

INLINE Shape shape_of(const OneShot& args, u32 ways) { return Shape{args.context.ranks, ways, args.reduction.operation == AVG ? args.context.ranks : 0}; }

// A thread's part of a tile, which is ROWS rows of each of RANKS shares. SUMS is whether `is_unrolled` holds.
template <u32 RANKS, bool SUMS> struct Tile {
  static const u32 ROWS = WAYS / RANKS, BYTES = ROWS * ROW_BYTES;
  static const u32 VOUCHER_POLLS = 32;  // Peers that keep up are never waited for this long.
  const TwoShot& two_shot;
  const OneShot& args;
  const Meeting<OneCall>& meeting;
  u32 at;      // In a share.
  u32 buffer;  // In a mailbox.
  Vector v[WAYS];

  INLINE bool exists() const { return at < args.bytes; }

  INLINE void advance() {
    const u32 step = block_threads() / WARP * BYTES;
    at += grid_blocks() * step, buffer += step;
  }

  INLINE u32 own() const { return 1 << args.context.rank; }
  INLINE u32 peers() const { return (1 << args.context.ranks) - 1 - own(); }
  INLINE bool ends_within(u32 bytes) const { return at + (ROWS - 1) * ROW_BYTES + 16 <= bytes; }

  // Runs its last arguments for each row of each rank in a mask.
#define EACH(ranks, ...)                                            \
  _Pragma("unroll") for (u32 rank = 0; rank < RANKS; rank++)        \
  _Pragma("unroll") for (u32 row = 0; row < ROWS; row++) {          \
    const u32 j = row * RANKS + rank, down = row * ROW_BYTES;       \
    (void)j, (void)down;                                            \
    if ((ranks) >> rank & 1) { __VA_ARGS__; }                       \
  }

  INLINE u32 in_input(u32 rank, u32 down) const { return rank * args.input_stride + at + down; }

  INLINE void read(u32 ranks) {
    if (ends_within(two_shot.plain_input)) {
      EACH(ranks, v[j] = load128_cached(args.input + in_input(rank, 0) + down))
      return;
    }
    if ((u32(args.input) | args.input_stride | two_shot.input_bytes) % 4 == 0) {
      EACH(ranks, v[j] = read_vector<u32>(args.input + in_input(rank, 0) + down, two_shot.input_bytes - in_input(rank, down)))
      return;
    }
    // A misaligned load reads up to 15 bytes past its vector.
    const bool aligned = (u32(args.input) | args.input_stride) % 16 == 0;
    const u32 whole = two_shot.input_bytes - (aligned ? 15 : 31);
    // A thread's vectors lie far apart, so at most one is at the input's end.
    u32 last = 0;
    EACH(ranks, const u32 offset = in_input(rank, down);
         if (offset < whole) v[j] = load128_cached(((args.input + in_input(rank, 0)) & ~15ull) + down);
         else if (offset < two_shot.input_bytes) last = offset)
    if (!aligned) {
      Vector next[WAYS] = {};
      EACH(ranks, if (in_input(rank, down) < whole) next[j] = load128_cached(((args.input + in_input(rank, 0)) & ~15ull) + down + 16))
      EACH(ranks, v[j] = splice(v[j], next[j], (args.input + in_input(rank, 0)) % 16))
    }
    if (last == 0) return;
    const Vector end = read_vector<u8>(args.input + last, two_shot.input_bytes - last);
    EACH(ranks, if (in_input(rank, down) == last) v[j] = end)
  }

  INLINE u32 in_output(u32 rank, u32 down) const { return rank * args.output_stride + at + down; }
  // Bytes of a rank's share from this vector on, if any.
  INLINE i32 rest(u32 rank, u32 down) const { return least(i32(args.bytes - at - down), i32(two_shot.input_bytes - in_output(rank, down))); }

  INLINE void write(u32 ranks) const {
    if (ends_within(two_shot.plain_output)) {
      EACH(ranks, store128_plain(args.output + in_output(rank, 0) + down, v[j]))
    } else if ((u32(args.output) | two_shot.input_bytes | args.bytes) % 4 == 0) {
      EACH(ranks, write_vector<u32>(args.output + in_output(rank, 0) + down, rest(rank, down), v[j]))
    } else if (args.output % 16) {
      EACH(ranks, if (rest(rank, down) > 0) store_misaligned(args.output + in_output(rank, down), rest(rank, down), v[j]))
    } else {
      Vector end = {};
      u32 last = 0, bytes = 0;
      EACH(ranks, if (rest(rank, down) >= 16) store128_plain(args.output + in_output(rank, 0) + down, v[j]);
           else if (rest(rank, down) > 0) end = v[j], last = in_output(rank, down), bytes = rest(rank, down))
      if (bytes) write_vector<u8>(args.output + last, bytes, end);
    }
  }

  INLINE void send(u32 ranks, u32 hop) const {
    if (SUMS) {
      // A result's NaN is the canonical one.
      EACH(ranks, store128(args.endpoints[rank].outbox + (buffer + hop * 8 * args.block_words) + down, hop ? v[j] : without_blanks(v[j])))
      return;
    }
    bool looks_blank = false;
    // Were it used after its store, each vector would be copied, and wait for the store before it.
    EACH(~0u, looks_blank |= has_blank(v[j]))
    looks_blank = opaque(looks_blank);
    EACH(ranks, store128(args.endpoints[rank].outbox + (buffer + hop * 8 * args.block_words) + down, v[j]))
    if (!looks_blank) return;
    fence_release();
#pragma unroll 1
    for (u32 rank = 0; rank < RANKS; rank++)
      if (ranks >> rank & 1) store128(args.endpoints[rank].outbox + voucher_at(meeting, hop), packet(at, 0, meeting.flag()));
  }

  // Those of `ranks` whose data the next loads will see, whatever it looks like.
  INLINE u32 vouching(u32 ranks, u32 hop) const {
    u32 found = 0;
#pragma unroll 1
    for (u32 rank = 0; rank < RANKS; rank++) {
      if (!(ranks >> rank & 1)) continue;
      const Vector voucher = load128(args.endpoints[rank].inbox + voucher_at(meeting, hop));
      found |= u32(has_arrived(voucher, meeting.flag()) && voucher.x >= at) << rank;
    }
    if (found) fence_release();  // Pairs with the one in `send`.
    return found;
  }

  // Gives the ranks whose data has not all come.
  INLINE u32 poll(u32 missing) {
    u32 late = 0;
    EACH(missing, v[j] = load128(args.endpoints[rank].inbox + buffer + down))
    EACH(~0u, late |= u32(has_blank(v[j])) << rank)
    return missing & late;
  }

  // False if told to stop. A peer that has greeted may still leave before it sends its result, and the
  // host fails this rank only if it sees that peer waited for.
  INLINE bool receive(u32 missing, u32 hop) {
    SpinWait spin_wait;
#pragma unroll 1
    for (u32 vouched = 0; (missing = poll(missing) & ~vouched);) {
      if (!SUMS && spin_wait.polls % VOUCHER_POLLS != VOUCHER_POLLS - 1) {
        spin_wait.polls++;
        continue;
      }
      if (meeting.is_stopped(spin_wait, highest_bit(missing))) return false;
      if (!SUMS) vouched = vouching(missing, hop);
    }
    spin_wait.end();
    return true;
  }

  // The kernel's end orders this before the next meeting, and so before the peers' next use of the buffer.
  INLINE void blank(u32 ranks) const { EACH(ranks, store128_plain(args.endpoints[rank].inbox + buffer + down, Vector{BLANK, BLANK, BLANK, BLANK})) }

  INLINE void scatter() { read(peers()), send(peers(), 0); }

  // Leaves each row's result in its first vector.
  INLINE void combine(const u64* factors) {
    const u32 type = args.reduction.data_type, operation = args.reduction.operation;
    const Shape shape = shape_of(args, RANKS);
    if (SUMS) {
      u64 words[2 * WAYS];
      EACH(~0u, words[2 * row * RANKS + rank] = join(v[j].x, v[j].y), words[(2 * row + 1) * RANKS + rank] = join(v[j].z, v[j].w))
      sum_unrolled(words, shape, type);
      EACH(1, v[j] = vector_of(words[2 * row * RANKS], words[(2 * row + 1) * RANKS]))
    } else {
      Several<WAYS> all;
      EACH(~0u, all.v[j] = v[j])
      const Several<WAYS / 2> results = folded(all, shape, type, operation, factors);
      EACH(1, v[j] = results.v[row])
    }
  }

  INLINE bool fold(const u64* factors) {
    read(own());
    if (!receive(peers(), 0)) return false;
    combine(factors);
    EACH(~0u, v[j] = v[row * RANKS])
    send(args.sends & peers(), 1);
    write(args.sends & own());
    blank(peers());
    return true;
  }

  INLINE bool gather() {
    buffer += 8 * args.block_words;
    if (!receive(args.receives, 1)) return false;
    write(args.receives);
    blank(args.receives);
    return true;
  }

#undef EACH
};

// The blocks take a share's tiles in turn. The last few have edges, and a block that had only those would
// wait alone for all of its instructions to be fetched, which adds a third to a call.
template <u32 RANKS, bool SUMS> struct TwoShotMover {
  typedef Meeting<OneCall> Met;
  typedef ::Tile<RANKS, SUMS> Tile;
  const TwoShot& two_shot;
  u64* factors;  // By rank.

  INLINE Tile first_tile(const Met& meeting) const {
    const u32 warp = thread_index() / WARP, lane = thread_index() % WARP * 16;
    const u32 at = (warp * grid_blocks() + block_index()) * Tile::BYTES + lane;
    const u32 buffer = two_shot.buffers + meeting.turn.buffer * two_shot.buffer_bytes + warp * Tile::BYTES + lane;
    return Tile{two_shot, two_shot.one_shot, meeting, at, buffer, {}};
  }

  INLINE void begin() const {}

  INLINE bool run(const Met& meeting, bool failed) const {
    const bool multiplies = !SUMS && two_shot.one_shot.reduction.operation == PREMULSUM;
    bool going = !failed;
    if (going) meeting.greet();
    if (going && multiplies) meeting.offer_factor(two_shot.one_shot.reduction, factors, WAYS);
#pragma unroll 1
    for (Tile tile = first_tile(meeting); going && tile.exists(); tile.advance()) Tile(tile).scatter();
    going = going && meeting.await_greeting(bytes_to(meeting.peer()));
    if (multiplies) going = !any_in_block(!going || !meeting.await_factor(factors));
#pragma unroll 1
    for (Tile tile = first_tile(meeting); going && tile.exists(); tile.advance()) going = Tile(tile).fold(factors);
    if (!two_shot.one_shot.receives) return going;
#if __CUDA_ARCH__ < 700
    // Here a thread that spins keeps the rest of its warp from running, so all must have sent their results.
    going = !any_in_block(!going);
#endif
#pragma unroll 1
    for (Tile tile = first_tile(meeting); going && tile.exists(); tile.advance()) going = Tile(tile).gather();
    return going;
  }

  INLINE u32 bytes_to(u32 peer) const { return (1 + (two_shot.one_shot.sends >> peer % WAYS & 1)) * two_shot.one_shot.bytes; }

  INLINE void spoil_output(u32) const {
    const OneShot& args = two_shot.one_shot;
#pragma unroll 1
    for (u32 rank = 0; rank < args.context.ranks; rank++)
#pragma unroll 1
      for (u32 at = block_index() * two_shot.tile_bytes; at < args.bytes; at += grid_blocks() * two_shot.tile_bytes) {
        const u32 from = rank * args.output_stride + at;
        const i32 bytes = least(i32(least(two_shot.tile_bytes, args.bytes - at)), i32(two_shot.input_bytes - from));
        if ((rank == args.context.rank ? args.sends : args.receives) >> rank & 1 && bytes > 0) spoil(args.output + from, bytes, thread_index(), block_threads());
      }
  }
};

// Each kind of call has its own straight run of instructions.
template <bool SUMS> INLINE void run_two_shot(const TwoShot& two_shot, u64* factors) {
  const OneShot& args = two_shot.one_shot;
  const Fingerprint call = numbered(args.fingerprint, 0);
  if (args.context.ranks > 4) meet(TwoShotMover<8, SUMS>{two_shot, factors}, args.context, args.endpoints, args.ring, call);
  else if (args.context.ranks > 2) meet(TwoShotMover<4, SUMS>{two_shot, factors}, args.context, args.endpoints, args.ring, call);
  else meet(TwoShotMover<2, SUMS>{two_shot, factors}, args.context, args.endpoints, args.ring, call);
}

extern "C" __global__ void __launch_bounds__(TWO_SHOT_THREADS, 1) allfold_two_shot(const TwoShot two_shot) {
  __shared__ u64 factors[WAYS];
  const OneShot& args = two_shot.one_shot;
  if (is_unrolled(shape_of(args, WAYS), args.reduction.data_type, args.reduction.operation)) run_two_shot<true>(two_shot, factors);
  else run_two_shot<false>(two_shot, factors);
}
