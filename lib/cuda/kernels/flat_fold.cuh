// The fold for any type and operator whose sources are alike, and not wider than elements.
//
// As in the fold for sums, a thread has TILE_VECTORS vectors in flight. Loads and stores are specialised for
// the number of sources, and the operators between them are compiled once.

struct FlatTiles {
  // With more rows, a slot would have too few tiles to keep a team's warps level.
  static const u32 MOST_ROWS = 6;
  typedef u64 Words[COLUMN_WORDS];

  const Entry* task;
  Shape shape;
  u32 type, operation;
  u64 factor;
  bool aligned;

  template <u32 RANKS> struct Tile {
    static const u32 ROWS = RANKS == 2 ? MOST_ROWS : TILE_VECTORS / RANKS;

    static INLINE void load(const FlatTiles& fold, u32 at, i32 rows, Words& low, Words& high) {
      const Entry* const task = fold.task;
      const u32 sources = task->sources;
      Vector v[RANKS][ROWS] = {};
#pragma unroll
      for (u32 s = 0; s < RANKS; s++)
        if (s < sources) load_rows(v[s], (task[s].address + at) & ~15ull, task[s].streaming, rows);
      if (!fold.aligned) {
#pragma unroll
        for (u32 s = 0; s < RANKS; s++)
          if (s < sources && (task[s].address + at) % 16) realign(v[s], task[s].address + at, task[s].streaming, rows);
      }
#pragma unroll
      for (u32 j = 0; j < RANKS * ROWS; j++) {
        const Vector vector = v[j % RANKS][j / RANKS];
        low[j] = join(vector.x, vector.y), high[j] = join(vector.z, vector.w);
      }
    }

    static INLINE void store(const FlatTiles& fold, u32 at, i32 rows, const Words& low, const Words& high) {
      Vector v[ROWS];
#pragma unroll
      for (u32 j = 0; j < ROWS; j++) v[j] = vector_of(low[j * RANKS], high[j * RANKS]);
      const Entry* const first = fold.task + fold.task->sources;
#pragma unroll 1
      for (const Entry* to = first; to < first + fold.task->destinations; to++) {
        if (!to->address || (to->address + at) % 16 == 0) {
          store_rows(v, to, to + 1, at, rows);
          continue;
        }
#pragma unroll
        for (i32 j = 0; j < i32(ROWS); j++)
          if (j < rows) store_misaligned(to->address + at + j * ROW_BYTES, 16, v[j]);
      }
    }
  };

  // `inputs` has a bit for each vector that has yet to be multiplied. Inlined, other products would cost all calls registers.
  INLINE void multiply_inputs(u32 inputs, Words& low, Words& high) const {
#pragma unroll
    for (u32 j = 0; j < COLUMN_WORDS; j++) {
      if (!(inputs >> j & 1)) continue;
      const Vector v = vector_of(low[j], high[j]);
      const Vector product = type == FLOAT32 ? on_words(FloatProduct())(v, vector_of(factor, factor)) : multiplied(v, factor, type);
      low[j] = join(product.x, product.y), high[j] = join(product.z, product.w);
    }
  }

#define SPECIALISED(method, ...)                                                                   \
  (ways == 2 ? Tile<2>::method(*this, __VA_ARGS__) : ways == 4 ? Tile<4>::method(*this, __VA_ARGS__) \
   : ways == 8 ? Tile<8>::method(*this, __VA_ARGS__) : Tile<16>::method(*this, __VA_ARGS__))

  // The bytes from `start` to `end` are whole vectors. Up to 15 bytes past them are read.
  INLINE void run(Warp& warp, u32 start, u32 end) const {
    const u32 ways = shape.ways, tile = least(TILE_VECTORS / ways, u32(MOST_ROWS)) * ROW_BYTES;
#pragma unroll 1
    for (u32 at = start + warp.turn * tile + warp.lane * 16; at < end; at += TEAM_WARPS * tile) {
      const i32 rows = (end - at + ROW_BYTES - 1) / ROW_BYTES;
      Words words = {}, others = {};
      SPECIALISED(load, at, rows, others, words);
      if (operation == PREMULSUM) {
        u32 inputs = 0;
#pragma unroll 1
        for (u32 s = 0; s < shape.sources; s++) inputs |= task[s].partial ? 0 : first_of_each(ways) << s;
        multiply_inputs(inputs & ((1 << tile / ROW_BYTES * ways) - 1), others, words);
      }
#pragma unroll 1
      for (u32 half = 0;; half++) {
        if (shape.sources > 1 || task->finishes) fold_columns(words, shape, type, operation);
        if (half) break;
#pragma unroll
        for (u32 j = 0; j < COLUMN_WORDS; j++) {
          const u64 folded = words[j];
          words[j] = others[j], others[j] = folded;
        }
      }
      SPECIALISED(store, at, rows, words, others);
    }
    warp.pass((end - start + tile - 1) / tile);
  }

#undef SPECIALISED
};

// A task's bytes before `start` and from `end` on, eight for each lane.
OUTLINE void fold_ends(const Entry* task, u32 lane, u32 start, u32 end, Shape shape, u32 type, u32 operation, u64 factor) {
  const u32 at = lane < 2 ? 8 * lane : end + 8 * (lane - 2), limit = lane < 2 ? start : task->bytes;
  if (at >= limit) return;
  const u32 bytes = least(limit - at, 8u);
  u64 words[COLUMN_WORDS];
#pragma unroll 1
  for (u32 s = 0; s < shape.ways; s++) {
    Vector v = vector_of(s < shape.sources ? load_bytes(task[s].address + at, bytes) : 0, 0);
    if (operation == PREMULSUM && s < shape.sources && !task[s].partial) v = multiplied(v, factor, type);
    words[s] = join(v.x, v.y);
  }
  fold_looped(words, shape.ways, shape, operation, type);
#pragma unroll 1
  for (const Entry* to = task + shape.sources; to < task + shape.sources + task->destinations; to++)
    if (to->address) store_bytes(to->address + at, bytes, words[0]);
}

// The host has made sure that every fold has up to COLUMN_WORDS sources of one level and one width, and
// multiplies only where partial results are no wider than elements.
struct FlatFold {
  static INLINE void run(Warp& warp, const Entry* task, bool aligned, const Reduction& reduction, u32 divisor) {
    const u32 type = reduction.data_type, sources = task->sources;
    const Shape shape = {sources, sources > 8 ? 16u : sources > 4 ? 8u : sources > 2 ? 4u : 2u, divisor};
    const u64 factor = reduction.operation == PREMULSUM ? factor_of(reduction) : 0;
    // Stores are what misalignment slows most, so with few sources a lone destination decides where vectors start.
    const u32 head = task->destinations == 1 && sources <= 2 ? -u32(task[sources].address) % 16 & -size_of(type) : 0;
    const u32 start = least(head, task->bytes), rest = task->bytes - start;
    const u32 end = start + (aligned ? rest & ~15u : rest < 32 ? 0 : (rest - 16) & ~15u);
    FlatTiles{task, shape, type, reduction.operation, factor, aligned}.run(warp, start, end);
    if (end - start == task->bytes) return;
    if (warp.turn == 0) fold_ends(task, warp.lane, start, end, shape, type, reduction.operation, factor);
    warp.pass(1);
  }
};
