// A team moves the bytes of a batch of copies and folds.
//
// One thread per operand writes an Entry. After a barrier, the warps take the tasks' tiles in turn, so that short tasks run
// side by side. A tile is a few rows, of a vector per thread. A batch is *even* if all its operands are whole aligned
// vectors. The tasks of any other need a Tiling.
//
// With so few warps on a multiprocessor, every instruction and branch between a tile's loads and the next tile's shows.

static const u32 TEAM_WARPS = TEAM_THREADS / WARP;
// What a thread has in flight, which fills half of its registers.
static const u32 TILE_VECTORS = 16;

// A task's entries are adjacent, sources first, and its first entry describes it.
struct __attribute__((aligned(16))) Entry {
  u64 address;  // 0 for a destination that needs no writing.
  u32 bytes;
  u8 sources, destinations;
  u8 action : 1, finishes : 1, partial : 1, streaming : 1;
  // Whether 16 bytes before it, and 32 after it, may be read, and whether the rest of its outer vectors may be written.
  u8 has_room_before : 1, has_room_after : 1, is_padded : 1;
  // Whether it is a short message's packets, and `bytes` is that message's number.
  u8 holds_packets : 1;
  u8 level;
};

// How a task is cut. Its vectors begin `start` bytes into it, which may be before it, and end `tail` bytes short of its end.
// What they leave out is one more tile.
struct __attribute__((aligned(8))) Tiling {
  u32 tiles;
  i8 start;
  u8 tail;
  u8 rows;        // In a tile.
  u8 is_spliced;  // Whether some source is not aligned where the vectors begin.

  INLINE bool has_ends() const { return start > 0 || tail; }

  INLINE Tiling in_tiles(u32 bytes, u32 tile_rows) const {
    const u32 all_rows = (bytes - tail - start + ROW_BYTES - 1) / ROW_BYTES;
    return Tiling{(all_rows + tile_rows - 1) / tile_rows + has_ends(), start, tail, u8(tile_rows), is_spliced};
  }
};

struct Board {
  Entry entries[TEAM_THREADS + 1];  // Every entry that starts a task has another after it.
  Tiling tilings[TEAM_THREADS / 2];  // By half the index of a task's first entry.
};

struct Team {
  u32 index;  // Teams are numbered across the blocks first, so that few teams use many multiprocessors.
  u32 member;
  u32 barrier;
  Entry* entries;
  Tiling* tilings;

  INLINE explicit Team(Board* boards) {
    const u32 in_block = thread_index() / TEAM_THREADS;
    index = in_block * grid_blocks() + block_index();
    member = thread_index() % TEAM_THREADS;
    barrier = 1 + in_block;
    entries = boards[in_block].entries, tilings = boards[in_block].tilings;
  }

  INLINE bool any(bool yes) const { return any_at_barrier(barrier, TEAM_THREADS, yes); }
};

INLINE bool is_whole(const Entry& entry) { return (u32(entry.address) | entry.bytes) % 16 == 0; }

// Whether the task's operands are, from the `first` on.
INLINE bool is_aligned(const Entry* task, u32 first = 0) {
  u32 bits = 0;
#pragma unroll 1
  for (u32 i = first; i < u32(task->sources + task->destinations); i++) bits |= u32(task[i].address);
  return bits % 16 == 0;
}

// A task's vectors, which begin where `guide` is aligned. A source that is not has up to 15 bytes around them read.
INLINE Tiling vectors_of(const Entry* task, const Entry* guide, u32 element_bytes) {
  const u32 bytes = task->bytes, skew = u32(guide->address) % 16 & -element_bytes;
  bool is_spliced = false, reaches_before = bytes >= 32, reaches_after = true;
#pragma unroll 1
  for (const Entry* source = task; source < task + task->sources; source++) {
    is_spliced |= source->address % 16 != skew;
    reaches_before &= source->has_room_before || source->address % 16 >= skew;
    reaches_after &= source->has_room_after;
  }
  const i32 start = reaches_before ? -skew : least(-skew % 16, bytes);
  const u32 rest = bytes - start, tail = reaches_after ? 0 : is_spliced ? least(rest, 16 + rest % 16) : rest % 16;
  return Tiling{0, i8(start), u8(tail), 0, is_spliced};
}

// Sixteen bytes that start `shift` bytes into two adjacent vectors.
INLINE Vector splice(Vector low, Vector high, u32 shift) {
  if (shift & 8) low = Vector{low.z, low.w, high.x, high.y}, high.x = high.z, high.y = high.w;
  if (shift & 4) low = Vector{low.y, low.z, low.w, high.x}, high.x = high.y;
  shift %= 4;
  return Vector{splice(low.x, low.y, shift), splice(low.y, low.z, shift), splice(low.z, low.w, shift), splice(low.w, high.x, shift)};
}

// A thread's part of a tile: one vector from each of the first `rows` rows.
template <u32 ROWS> INLINE void load_rows(Vector (&v)[ROWS], u64 address, bool streaming, i32 rows) {
  if (streaming) {
#pragma unroll
    for (i32 j = 0; j < i32(ROWS); j++)
      if (j < rows) v[j] = load128_streaming(address + j * ROW_BYTES);
  } else {
#pragma unroll
    for (i32 j = 0; j < i32(ROWS); j++)
      if (j < rows) v[j] = load128(address + j * ROW_BYTES);
  }
}

// Makes rows that were loaded from the aligned address below `address` into those that start there.
// That reads up to 15 bytes past them.
template <u32 ROWS> INLINE void realign(Vector (&v)[ROWS], u64 address, bool streaming, i32 rows) {
  const u32 AT_ONCE = ROWS <= 4 ? ROWS : ROWS / 2;
#pragma unroll
  for (u32 first = 0; first < ROWS; first += AT_ONCE) {
    Vector next[AT_ONCE] = {};
    load_rows(next, (address & ~15ull) + 16 + first * ROW_BYTES, streaming, rows - first);
#pragma unroll
    for (u32 j = 0; j < AT_ONCE; j++) v[first + j] = splice(v[first + j], next[j], address % 16);
  }
}

// Of a vector for offset `at`, the part that lies within `bytes` at `address`.
OUTLINE void store_within(u64 address, u32 bytes, i32 at, Vector v) {
  if (at >= 0 && u32(at) + 16 <= bytes) return store_misaligned(address + at, 16, v);
  const u32 words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
  for (i32 i = 0; i < 16; i++)
    if (u32(at + i) < bytes) store8_plain(address + at + i, words[i / 4] >> 8 * (i % 4));
}

template <u32 ROWS> INLINE void store_rows(const Vector (&v)[ROWS], u64 address, bool streaming, i32 rows) {
  if (streaming) {
#pragma unroll
    for (i32 j = 0; j < i32(ROWS); j++)
      if (j < rows) store128_streaming(address + j * ROW_BYTES, v[j]);
  } else {
#pragma unroll
    for (i32 j = 0; j < i32(ROWS); j++)
      if (j < rows) store128_plain(address + j * ROW_BYTES, v[j]);
  }
}

// Stores the first `rows` rows in each of the destinations of an even task.
template <u32 ROWS> INLINE void store_rows(const Vector (&v)[ROWS], const Entry* task, u32 at, i32 rows) {
  const Entry* to = task + task->sources;
#pragma unroll 1
  for (const Entry* const end = to + task->destinations; to < end; to++)
    if (to->address) store_rows(v, to->address + at, to->streaming, rows);
}

// Stores the first `rows` of up to ROWS rows in each of the task's destinations, at any address. The vectors may reach past its ends.
template <u32 ROWS, u32 N> INLINE void store_tile(const Vector (&v)[N], const Entry* task, i32 at, i32 rows) {
  const u32 bytes = task->bytes, all = (1 << rows) - 1;
  const u32 inside = (at + (rows - 1) * i32(ROW_BYTES) + 16 > i32(bytes) ? all / 2 : all) & ~u32(at < 0);
  const Entry* to = task + task->sources;
#pragma unroll 1
  for (const Entry* const end = to + task->destinations; to < end; to++) {
    const u64 base = to->address, address = base + at;
    const u32 whole = !base || address % 16 ? 0 : to->is_padded ? all : inside;
    if (to->streaming) {
#pragma unroll
      for (u32 j = 0; j < ROWS; j++)
        if (whole >> j & 1) store128_streaming(address + j * ROW_BYTES, v[j]);
    } else {
#pragma unroll
      for (u32 j = 0; j < ROWS; j++)
        if (whole >> j & 1) store128_plain(address + j * ROW_BYTES, v[j]);
    }
#pragma unroll 1
    for (u32 left = base ? all & ~whole : 0; left;) {
      const u32 row = highest_bit(left);
      Vector chosen = v[0];
#pragma unroll
      for (u32 j = 1; j < ROWS; j++)
        if (j == row) chosen = v[j];
      store_within(base, bytes, at + row * ROW_BYTES, chosen);
      left -= 1 << row;
    }
  }
}

struct Warp {
  u32 lane;
  u32 turn;  // The first tile of the next task that is this warp's.

  INLINE explicit Warp(const Team& team) : lane(team.member % WARP), turn(team.member / WARP) {}

  // Calls `tile(offset, rows)` for this thread's part of each of the warp's tiles of an even task.
  template <u32 ROWS, class Tile> INLINE void share(u32 bytes, const Tile& tile) {
#pragma unroll 1
    for (u32 at = turn * ROWS * ROW_BYTES + lane * 16; at < bytes; at += TEAM_WARPS * ROWS * ROW_BYTES)
      tile(at, (bytes - at + ROW_BYTES - 1) / ROW_BYTES);
    pass<ROWS>(bytes);
  }

  INLINE void pass_tiles(u32 tiles) { turn = (turn - tiles) % TEAM_WARPS; }
  template <u32 ROWS> INLINE void pass(u32 bytes) { pass_tiles((bytes + ROWS * ROW_BYTES - 1) / (ROWS * ROW_BYTES)); }

  // Has this thread do its part of each of the warp's tiles of any task of `bytes`, by `work.tile(offset, rows)` or `work.ends(lane)`.
  template <class Work> INLINE void share(Tiling tiling, u32 bytes, const Work& work) {
#pragma unroll 1
    for (; turn < tiling.tiles; turn += TEAM_WARPS) {
      const i32 at = tiling.start + turn * tiling.rows * ROW_BYTES + lane * 16, left = bytes - tiling.tail - at;
      if (turn + 1 == tiling.tiles && tiling.has_ends()) work.ends(lane);
      else if (left > 0) work.tile(at, least((left + ROW_BYTES - 1) / ROW_BYTES, u32(tiling.rows)));
    }
    turn -= tiling.tiles;
  }
};

// Fills output that will never be computed with 0xFF, which is NaN in every float type.
OUTLINE void spoil(u64 address, u64 bytes, u32 thread, u32 threads) {
  const u64 head = least(-address % 16, bytes), body = (bytes - head) & ~15ull;
  const Vector ones = {~0u, ~0u, ~0u, ~0u};
#pragma unroll 1
  for (u64 at = 16 * thread; at < body; at += 16 * threads) store128_plain(address + head + at, ones);
#pragma unroll 1
  for (u64 i = thread; i < bytes - body; i += threads) *(u8*)(address + (i < head ? i : i + body)) = 0xFF;
}
