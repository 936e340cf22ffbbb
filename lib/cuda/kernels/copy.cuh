// A task that copies one source, at any address, to any number of destinations.

// A destination needs no writing if it is the source, or a peer that reads the source itself. If none does, this gives `task`.
INLINE const Entry* last_written(const Entry* task) {
  const Entry* last = task + task->destinations;
#pragma unroll 1
  while (last > task && (!last->address || last->address == task->address)) last--;
  return last;
}

// A task, with its first two entries in registers. Each further look at shared memory would hold up its loads.
struct Head {
  const Entry* task;
  Entry first, second;

  INLINE explicit Head(const Entry* task) : task(task), first(task[0]), second(task[1]) {}
};

// The whole vectors of a task whose operands are aligned.
struct EvenCopy {
  const Head& head;

  INLINE void operator()(u32 at, i32 rows) const {
    Vector v[TILE_VECTORS] = {};
    load_rows(v, head.first.address + at, head.first.streaming, rows);
    store_rows(v, head.task, at, rows);
  }

  INLINE void run(Warp& warp) const {
    const u32 bytes = head.first.bytes & ~15u;
    // Among many short tasks, most have no tile for this warp.
    const bool has_tile = warp.turn * TILE_VECTORS * ROW_BYTES < bytes, may_be_idle = !head.second.address || head.second.address == head.first.address;
    if (!has_tile || (may_be_idle && last_written(head.task) == head.task)) return warp.pass<TILE_VECTORS>(bytes);
    warp.share<TILE_VECTORS>(bytes, *this);
  }
};

INLINE void copy_byte(const Entry* task, u32 at) {
  const u32 byte = load8(task->address + at);
#pragma unroll 1
  for (const Entry* to = task + 1; to <= task + task->destinations; to++)
    if (to->address) store8_plain(to->address + at, byte);
}

// A thread has VECTORS in flight, of which a spliced row takes two.
template <u32 VECTORS> struct Copy {
  static const u32 HALF = VECTORS / 2;
  const Entry* task;
  Tiling tiling;

  static INLINE Tiling tiling_of(const Entry* task) {
    const Entry* const last = last_written(task);
    if (last == task || task->bytes == 0) return Tiling();
    // Stores are what misalignment slows most.
    const Tiling vectors = vectors_of(task, last, 1);
    return vectors.is_spliced ? vectors.in_tiles(task->bytes, HALF) : vectors.in_tiles(task->bytes, VECTORS);
  }

  INLINE void tile(i32 at, i32 rows) const {
    const u64 from = task->address + at, first = from & ~15ull, second = first + (tiling.is_spliced ? 16 : HALF * ROW_BYTES);
    const i32 more_rows = tiling.is_spliced ? rows : rows - HALF;
    Vector v[VECTORS] = {};
#define LOAD(load)                                                   \
  _Pragma("unroll") for (i32 j = 0; j < i32(HALF); j++)              \
    if (j < rows) v[j] = load(first + j * ROW_BYTES);                \
  _Pragma("unroll") for (i32 j = 0; j < i32(HALF); j++)              \
    if (j < more_rows) v[HALF + j] = load(second + j * ROW_BYTES);
    if (task->streaming) {
      LOAD(load128_streaming)
    } else {
      LOAD(load128)
    }
#undef LOAD
    if (tiling.is_spliced) {
#pragma unroll
      for (u32 j = 0; j < HALF; j++) v[j] = splice(v[j], v[HALF + j], from % 16);
    }
    store_tile<VECTORS>(v, task, at, rows);
  }

  INLINE void ends(u32 lane) const {
    const u32 head = tiling.start > 0 ? tiling.start : 0;
#pragma unroll 1
    for (u32 i = lane; i < head + tiling.tail; i += WARP) copy_byte(task, i < head ? i : task->bytes - 1 - (i - head));
  }
};

// Gives the warp's next turn. With longer tiles it would take registers from its callers.
OUTLINE u32 copy_unevenly(Warp warp, const Entry* task) {
  const Tiling tiling = Copy<8>::tiling_of(task);
  warp.share(tiling, task->bytes, Copy<8>{task, tiling});
  return warp.turn;
}

// The vectors of a lone, aligned destination, which need none of a Copy's care for their ends.
struct InnerCopy {
  // Eight would move long messages a tenth faster, and short ones a tenth slower.
  static const u32 ROWS = 4;
  u64 from, to;
  bool streams_in, streams_out;

  INLINE void operator()(u32 at, i32 rows) const {
    Vector v[ROWS] = {};
    load_rows(v, (from & ~15ull) + at, streams_in, rows);
    if (from % 16) realign(v, from + at, streams_in, rows);
    store_rows(v, to + at, streams_out, rows);
  }
};

// Gives the warp's next turn. The last vector is left to the ends, since its load would read past the source.
OUTLINE u32 copy_to_one(Warp warp, const Entry* task) {
  const Entry from = task[0], to = task[1];
  if (!to.address || to.address == from.address) return warp.turn;
  const u32 start = least(-u32(to.address) % 16, from.bytes), rest = from.bytes - start, tail = least(rest, 16 + rest % 16);
  // One warp loads the ends beside its first tile, since a short message has just one for each.
  const bool has_first = warp.turn == 0 && warp.lane < start, has_last = warp.turn == 0 && warp.lane < tail;
  const u32 last_at = from.bytes - 1 - warp.lane;
  const u32 first = has_first ? load8(from.address + warp.lane) : 0, last = has_last ? load8(from.address + last_at) : 0;
  warp.share<InnerCopy::ROWS>(rest - tail, InnerCopy{from.address + start, to.address + start, from.streaming != 0, to.streaming != 0});
  if (has_first) store8_plain(to.address + warp.lane, first);
  if (has_last) store8_plain(to.address + last_at, last);
  return warp.turn;
}

// For a task with one destination.
INLINE void copy(Warp& warp, const Head& head) {
  if (is_whole(head.first) && is_whole(head.second)) EvenCopy{head}.run(warp);
  else warp.turn = copy_to_one(warp, head.task);
}
