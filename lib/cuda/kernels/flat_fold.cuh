// The fold for any type and operator whose sources are alike, and not wider than elements.
//
// As in the fold for sums, a thread has TILE_VECTORS vectors in flight. Loads and stores are specialised for
// the number of sources, and the operators between them are compiled once.

struct FlatTiles {
  // With more rows, a slot would have too few tiles to keep a team's warps level.
  static const u32 MOST_ROWS = 6;
  typedef Vector Vectors[TILE_VECTORS];

  const Entry* task;
  Shape shape;
  u32 type, operation;
  const u64* factors;
  u64 identity;
  bool aligned;

  template <u32 RANKS> struct Tile {
    static const u32 ROWS = RANKS == 2 ? MOST_ROWS : TILE_VECTORS / RANKS;

    static INLINE void load(const FlatTiles& fold, i32 at, i32 rows, Vectors& all) {
      const Entry* const task = fold.task;
      const u32 sources = fold.shape.sources;
      Vector v[RANKS][ROWS] = {};
#pragma unroll
      for (u32 s = 0; s < RANKS; s++) {
        if (s < sources) load_rows(v[s], (task[s].address + at) & ~15ull, task[s].streaming, rows);
#pragma unroll
        for (u32 j = 0; j < ROWS; j++)
          if (2 * s >= RANKS && s >= sources) v[s][j] = vector_of(fold.identity, fold.identity);
      }
      if (!fold.aligned) {
#pragma unroll
        for (u32 s = 0; s < RANKS; s++)
          if (s < sources && (task[s].address + at) % 16) realign(v[s], task[s].address + at, task[s].streaming, rows);
      }
#pragma unroll
      for (u32 j = 0; j < RANKS * ROWS; j++) all[j] = v[j % RANKS][j / RANKS];
    }

    static INLINE void store(const FlatTiles& fold, i32 at, i32 rows, const Vectors& all) {
      Vector v[ROWS];
#pragma unroll
      for (u32 j = 0; j < ROWS; j++) v[j] = all[j * RANKS];
      const Entry* const first = fold.task + fold.shape.sources;
#pragma unroll 1
      for (const Entry* to = first; to < first + fold.task->destinations; to++) store_rows_within(v, to, at, rows);
    }
  };

#define SPECIALISED(method, ...)                                                                   \
  (ways == 2 ? Tile<2>::method(*this, __VA_ARGS__) : ways == 4 ? Tile<4>::method(*this, __VA_ARGS__) \
   : ways == 8 ? Tile<8>::method(*this, __VA_ARGS__) : Tile<16>::method(*this, __VA_ARGS__))

  // The vectors from `start` on that begin before `end`. Of a source that is skewed otherwise, up to 15 bytes around them are read.
  INLINE void run(Warp& warp, i32 start, i32 end) const {
    const u32 ways = shape.ways, tile = least(TILE_VECTORS / ways, u32(MOST_ROWS)) * ROW_BYTES;
#pragma unroll 1
    for (i32 at = start + warp.turn * tile + warp.lane * 16; at < end; at += TEAM_WARPS * tile) {
      const i32 rows = (end - at + ROW_BYTES - 1) / ROW_BYTES;
      Vectors v = {};
      SPECIALISED(load, at, rows, v);
      fold_vectors(v, Shape{shape.sources, opaque(ways), opaque(shape.divisor)}, opaque(type), opaque(operation), factors);
      SPECIALISED(store, at, rows, v);
    }
    warp.pass((end - start + tile - 1) / tile);
  }

#undef SPECIALISED
};

// A task's bytes before `start` and from `end` on, eight for each lane.
OUTLINE void fold_ends(const Entry* task, u32 lane, u32 start, u32 end, Shape shape, u32 type, u32 operation, const u64* factors) {
  const u32 at = lane < 2 ? 8 * lane : end + 8 * (lane - 2), limit = lane < 2 ? start : task->bytes;
  if (at >= limit) return;
  const u32 bytes = least(limit - at, 8u), widening = widening_of(type);
  u64 rows[4 * FLAT_WAYS];
#pragma unroll 1
  for (u32 s = 0; s < shape.sources; s++) {
    rows[s << widening] = load_bytes(task[s].address + at, bytes);
    if (widening || operation == PREMULSUM) widen_word(rows + (s << widening), type, operation, factors[s]);
  }
#pragma unroll 1
  for (u32 step = 1; step < shape.sources; step *= 2) fold_level(Level{rows, widening, shape.sources, step, 0, 1}, type, operation);
  const u64 word = finish_word(rows, type, shape.divisor);
#pragma unroll 1
  for (const Entry* to = task + shape.sources; to < task + shape.sources + task->destinations; to++)
    if (to->address) store_bytes(to->address + at, bytes, word);
}

// The part of a task that is folded as vectors, which may start before the task does, and whether every source is aligned there.
struct Extent {
  i32 start, end;
  bool is_aligned;
};

OUTLINE Extent skewed_extent(const Entry* task, u32 element_bytes) {
  const u32 sources = task->sources, bytes = task->bytes;
  // Stores are what misalignment slows most, so with few sources a lone destination decides where vectors start.
  const Entry* const guide = sources <= 2 ? (task->destinations == 1 ? task + sources : task) : is_skewed_alike(task, task + 1) ? task : task + 2;
  const u32 skew = u32(guide->address) % 16 & -element_bytes;
  bool is_aligned = true, reaches_before = bytes >= 32, reaches_after = true;
#pragma unroll 1
  for (const Entry* source = task; source < task + sources; source++) {
    is_aligned &= source->address % 16 == skew;
    reaches_before &= source->has_room_before || source->address % 16 >= skew;
    reaches_after &= source->has_room_after;
  }
  const i32 start = reaches_before ? -skew : least(-skew % 16, bytes);
  const u32 rest = bytes - start;
  return Extent{start, i32(reaches_after ? bytes : start + (is_aligned ? rest & ~15u : rest < 32 ? 0 : (rest - 16) & ~15u)), is_aligned};
}

// The host has made sure that every fold has up to FLAT_WAYS sources of one level and one width. In a
// pre-multiplied sum they are the inputs of all ranks, which travel as they are.
struct FlatFold {
  // The team's multipliers, by rank.
  static INLINE u64* factors() {
    __shared__ u64 of_teams[BLOCK_TEAMS][FLAT_WAYS];
    return of_teams[thread_index() / TEAM_THREADS];
  }

  static INLINE void run(Warp& warp, const Entry* task, bool aligned, const Reduction& reduction, u32 divisor) {
    const u32 type = reduction.data_type, sources = task->sources;
    const Shape shape = {sources, sources > 8 ? 16u : sources > 4 ? 8u : sources > 2 ? 4u : 2u, divisor};
    const u64 identity = sources < shape.ways ? identity_of(type, reduction.operation) : 0;
    const Extent extent = aligned ? Extent{0, i32(task->bytes & ~15u), true} : skewed_extent(task, size_of(type));
    FlatTiles{task, shape, type, reduction.operation, factors(), identity, extent.is_aligned}.run(warp, extent.start, extent.end);
    if (extent.start <= 0 && u32(extent.end) == task->bytes) return;
    if (warp.turn == 0) fold_ends(task, warp.lane, extent.start < 0 ? 0 : extent.start, extent.end, shape, type, reduction.operation, factors());
    warp.pass(1);
  }
};
