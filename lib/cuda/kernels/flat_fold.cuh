// The fold for any type and operator whose sources are alike, and not wider than elements.
//
// A thread has TILE_VECTORS vectors in flight. Only the loads are specialised for the number of sources.

// A task's bytes before `start` and from `end` on, eight for each lane.
OUTLINE void fold_ends(const Entry* task, u32 lane, u32 start, u32 end, Shape shape, u32 type, u32 operation, const u64* factors) {
  const u32 at = lane < 2 ? 8 * lane : end + 8 * (lane - 2), limit = lane < 2 ? start : task->bytes;
  if (at >= limit) return;
  const u32 bytes = least(limit - at, 8u), widening = widening_of(type);
  // The subtrees that wait for their right neighbours, and the latest source.
  static_assert(FLAT_WAYS == 16, "at most four wait");
  u64 rows[4 * 5];
#pragma unroll 1
  for (u32 s = 0, waiting = 0; s < shape.sources; s++, waiting++) {
    rows[waiting << widening] = load_bytes(task[s].address + at, bytes);
    if (widening || operation == PREMULSUM) widen_word(rows + (waiting << widening), type, operation, factors[s]);
#pragma unroll 1
    for (u32 carries = s + 1 == shape.sources ? ~0u : s; waiting && carries % 2; carries /= 2)
      fold_level(Level{rows + (--waiting << widening), widening, 2, 1, 0, 1}, type, operation);
  }
  const u64 word = finish_word(rows, type, shape.divisor);
#pragma unroll 1
  for (const Entry* to = task + shape.sources; to < task + shape.sources + task->destinations; to++)
    if (to->address) store_bytes(to->address + at, bytes, word);
}

// The host has made sure that every fold has up to FLAT_WAYS sources of one level and one width. In a
// pre-multiplied sum they are the inputs of all ranks, which travel as they are.
struct FlatFold {
  static const bool HAS_ALIGNED_LOOP = false;
  // With more rows, a slot would have too few tiles to keep a team's warps level.
  static const u32 MOST_ROWS = 6;
  typedef Vector Vectors[TILE_VECTORS];

  const Entry* task;
  Tiling tiling;
  u32 type, operation, divisor;

  // The team's multipliers, by rank.
  static INLINE u64* factors() {
    __shared__ u64 of_teams[BLOCK_TEAMS][FLAT_WAYS];
    return of_teams[thread_index() / TEAM_THREADS];
  }

  static INLINE u32 ways_for(u32 sources) { return sources > 8 ? 16 : sources > 4 ? 8 : sources > 2 ? 4 : 2; }
  INLINE Shape shape() const { return Shape{task->sources, ways_for(task->sources), divisor}; }

  static INLINE Tiling in_tiles(Tiling vectors, const Entry* task) {
    const u32 ways = ways_for(task->sources);
    return ways == 2 ? vectors.in_tiles(task->bytes, MOST_ROWS) : vectors.in_tiles(task->bytes, TILE_VECTORS >> highest_bit(ways));
  }

  static INLINE Tiling tiling_of(const Entry* task, const Reduction& reduction) {
    const u32 sources = task->sources;
    // Stores are what misalignment slows most, so with few sources a lone destination decides where vectors start.
    const Entry* const guide = sources <= 2 ? (task->destinations == 1 ? task + sources : task) : (task[0].address ^ task[1].address) % 16 ? task + 2 : task;
    return in_tiles(vectors_of(task, guide, size_of(reduction.data_type)), task);
  }

  template <u32 WAYS> INLINE void load(Vectors& v, i32 at, i32 rows) const {
    const u32 sources = task->sources;
#pragma unroll
    for (u32 s = 0; s < WAYS; s++) {
      const u64 address = (task[s].address + at) & ~15ull;
      Vector loaded[WAYS == 2 ? MOST_ROWS : TILE_VECTORS / WAYS] = {};
      // Among more sources, the rank's own is too little of the traffic to be worth a branch.
      load_rows(loaded, address, WAYS == 2 && task[s].streaming, s < sources ? rows : 0);
#pragma unroll
      for (u32 j = 0; j < sizeof loaded / sizeof(Vector); j++) v[j * WAYS + s] = loaded[j];
    }
  }

  // Makes the vectors that were loaded from below a source's address into those that start there.
  INLINE void realign(Vectors& v, Shape shape, i32 at, i32 rows) const {
    const u32 HALF = TILE_VECTORS / 2, shift = highest_bit(shape.ways);
#pragma unroll
    for (u32 first = 0; first < TILE_VECTORS; first += HALF) {
      Vector next[HALF] = {};
#pragma unroll
      for (u32 j = first; j < first + HALF; j++) {
        const u32 source = j & (shape.ways - 1), row = j >> shift;
        const u64 address = task[source].address + at;
        if (source < shape.sources && i32(row) < rows && address % 16) next[j - first] = load128((address & ~15ull) + 16 + row * ROW_BYTES);
      }
#pragma unroll
      for (u32 j = first; j < first + HALF; j++) v[j] = splice(v[j], next[j - first], (u32(task[j & (opaque(shape.ways) - 1)].address) + at) % 16);
    }
  }

  INLINE void tile(i32 at, i32 rows) const {
    const u32 sources = opaque(task->sources);
    const Shape shape = {sources, ways_for(sources), opaque(divisor)};
    Vectors v = {};
    if (sources <= 2) load<2>(v, at, rows);
    else if (sources <= 4) load<4>(v, at, rows);
    else if (sources <= 8) load<8>(v, at, rows);
    else load<16>(v, at, rows);
    if (tiling.is_spliced) realign(v, shape, at, rows);
    if (sources < shape.ways) fill_absent(v, shape, identity_of(type, operation));
    fold_vectors(v, shape, opaque(type), opaque(operation), factors());
    store_tile<MOST_ROWS>(v, task, at, rows);
  }

  INLINE void ends(u32 lane) const {
    fold_ends(task, lane, tiling.start < 0 ? 0 : tiling.start, task->bytes - tiling.tail, shape(), type, operation, factors());
  }

  static INLINE void run(Warp& warp, const Entry* task, Tiling tiling, const Reduction& reduction, u32 divisor) {
    warp.share(tiling, task->bytes, FlatFold{task, tiling, reduction.data_type, reduction.operation, divisor});
  }
};
