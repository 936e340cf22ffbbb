// The folds that training spends its time on: sums of float32, float16 or bfloat16.

// Up to RANKS sources, into aligned destinations.
template <u32 RANKS> struct AlignedSum {
  // With eight rows, a slot would have too few tiles to keep a team's warps level.
  static const u32 ROWS = RANKS == 2 ? 6 : TILE_VECTORS / RANKS;
  const Entry* task;
  u32 data_type, divisor;
  bool aligned_sources;

  // The results replace the first source.
  template <class Format> INLINE void sum(Vector (&v)[RANKS][ROWS], Shape shape) const {
#pragma unroll
    for (u32 j = 0; j < ROWS; j++) {
      u64 low[RANKS], high[RANKS];
#pragma unroll
      for (u32 s = 0; s < RANKS; s++) low[s] = join(v[s][j].x, v[s][j].y), high[s] = join(v[s][j].z, v[s][j].w);
      sum_unrolled<Format>(low, shape);
      sum_unrolled<Format>(high, shape);
      v[0][j] = vector_of(low[0], high[0]);
    }
  }

  INLINE void operator()(u32 at, i32 rows) const {
    const Shape shape = {task->sources, RANKS, divisor};
    // A look at shared memory between two sources' loads can make the second wait for the first.
    Entry sources[RANKS];
#pragma unroll
    for (u32 s = 0; s < RANKS; s++) sources[s] = task[s];
    Vector v[RANKS][ROWS] = {};
#pragma unroll
    for (u32 s = 0; s < RANKS; s++) load_rows(v[s], (sources[s].address & ~15ull) + at, sources[s].streaming, s < shape.sources ? rows : 0);
    if (!aligned_sources) {
#pragma unroll
      for (u32 s = 0; s < RANKS; s++)
        if (s < shape.sources && task[s].address % 16) realign(v[s], task[s].address + at, task[s].streaming, rows);
    }
    if (data_type == FLOAT32) sum<Float32>(v, shape);
    else if (data_type == BFLOAT16) sum<Bfloat16>(v, shape);
    else sum<Float16>(v, shape);
    store_rows(v[0], task, at, rows);
  }
};

template <u32 RANKS> INLINE void sum_aligned(Warp& warp, const AlignedSum<RANKS>& sum, u32 bytes) { warp.share<AlignedSum<RANKS>::ROWS>(bytes, sum); }

INLINE void sum_element(const Entry* task, u32 at, u32 type, u32 divisor) {
  const Shape shape = {task->sources, WAYS, divisor};
  u64 words[WAYS] = {};
#pragma unroll
  for (u32 s = 0; s < WAYS; s++)
    if (s < shape.sources) words[s] = type == FLOAT32 ? load32(task[s].address + at) : load16(task[s].address + at);
  sum_unrolled(words, shape, type);
#pragma unroll 1
  for (const Entry* to = task + shape.sources; to < task + shape.sources + task->destinations; to++) {
    if (!to->address) continue;
    if (type == FLOAT32) *(u32*)(to->address + at) = u32(words[0]);
    else *(u16*)(to->address + at) = u16(words[0]);
  }
}

// As load_misaligned, but whole words need no call, so that all sources' loads are in flight at once.
INLINE Vector load_last(u64 address, u32 bytes) {
  if ((u32(address) | bytes) % 4) return load_misaligned(address, bytes);
  return Vector{load32(address), bytes > 4 ? load32(address + 4) : 0, bytes > 8 ? load32(address + 8) : 0, bytes > 12 ? load32(address + 12) : 0};
}

// Any alignment and length, a vector at a time, from byte `start` on.
struct LooseSum {
  const Entry* task;
  u32 data_type, divisor, start;

  INLINE void operator()(u32 offset, i32) const {
    const Shape shape = {task->sources, WAYS, divisor};
    const u32 at = start + offset, bytes = task->bytes - at;
    Vector v[WAYS] = {};
    // A misaligned load reads up to 15 bytes past its vector.
    if (bytes >= 31) {
#pragma unroll
      for (u32 s = 0; s < WAYS; s++)
        if (s < shape.sources) v[s] = load128((task[s].address + at) & ~15ull);
#pragma unroll
      for (u32 s = 0; s < WAYS; s++)
        if (s < shape.sources && task[s].address % 16) v[s] = splice(v[s], load128((task[s].address + at + 16) & ~15ull), task[s].address % 16);
    } else {
#pragma unroll
      for (u32 s = 0; s < WAYS; s++)
        if (s < shape.sources) v[s] = load_last(task[s].address + at, bytes);
    }
    u64 low = 0, high = 0;
#pragma unroll 1
    for (u32 half = 0; half < 2; half++) {
      u64 words[WAYS];
#pragma unroll
      for (u32 s = 0; s < WAYS; s++) words[s] = half ? join(v[s].z, v[s].w) : join(v[s].x, v[s].y);
      sum_unrolled(words, shape, data_type);
      low = high, high = words[0];
    }
#pragma unroll 1
    for (const Entry* to = task + shape.sources; to < task + shape.sources + task->destinations; to++) {
      if (!to->address) continue;
      if (to->address % 16 == 0 && bytes >= 16) store128_plain(to->address + at, vector_of(low, high));
      else store_misaligned(to->address + at, bytes, vector_of(low, high));
    }
  }
};

OUTLINE u32 sum_loosely(Warp warp, LooseSum sum) {
  warp.share<1>(sum.task->bytes - sum.start, sum);
  return warp.turn;
}

// The host has made sure that `is_unrolled` holds, and that every fold has up to WAYS sources of one
// level and one width.
struct SumFold {
  static const bool HAS_ALIGNED_LOOP = true;

  static INLINE void run(Warp& warp, const Entry* task, bool is_even, const Reduction& reduction, u32 divisor) {
    const bool aligned = is_even || is_aligned(task);
    u32 body = 0;
    if (aligned || is_aligned(task, task->sources)) {
      body = aligned ? task->bytes & ~15u : task->bytes < 32 ? 0 : (task->bytes - 16) & ~15u;
      if (task->sources <= 2) sum_aligned<2>(warp, {task, reduction.data_type, divisor, aligned}, body);
      else if (task->sources <= 4) sum_aligned<4>(warp, {task, reduction.data_type, divisor, aligned}, body);
      else sum_aligned<8>(warp, {task, reduction.data_type, divisor, aligned}, body);
    }
    if (!is_even && body < task->bytes) warp.turn = sum_loosely(warp, LooseSum{task, reduction.data_type, divisor, body});
  }
};
