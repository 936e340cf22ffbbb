// A team moves the bytes of a batch of copies and folds.
//
// One thread per operand writes an Entry. After a barrier, the tasks are cut into tiles, which the
// warps take in turn, so that short tasks run side by side. A tile is a few rows, of a vector per thread.

static const u32 TEAM_WARPS = TEAM_THREADS / WARP;
// What a thread has in flight, which fills half of its registers.
static const u32 TILE_VECTORS = 16;
static const u32 SPLICED_ROWS = 6;

// A task's entries are adjacent, sources first, and its first entry describes it.
struct Entry {
  u64 address;  // 0 for a destination that needs no writing.
  u32 bytes;
  u8 sources, destinations;
  u8 action : 1, finishes : 1, partial : 1, streaming : 1;
  // Whether 16 bytes before it, and 32 after it, may be read, and whether the rest of its outer vectors may be written.
  u8 has_room_before : 1, has_room_after : 1, is_padded : 1;
  u8 level;
};

struct Team {
  u32 index;  // Teams are numbered across the blocks first, so that few teams use many multiprocessors.
  u32 member;
  u32 barrier;
  Entry* entries;

  INLINE explicit Team(Entry (*storage)[TEAM_THREADS]) {
    const u32 in_block = thread_index() / TEAM_THREADS;
    index = in_block * grid_blocks() + block_index();
    member = thread_index() % TEAM_THREADS;
    barrier = 1 + in_block;
    entries = storage[in_block];
  }

  INLINE bool any(bool yes) const { return any_at_barrier(barrier, TEAM_THREADS, yes); }

  // Waits for the team's stores. A fence orders them only before its own thread's later stores, so each
  // thread that is to post makes one.
  INLINE void publish(bool posts) const {
    any(false);
    if (posts) fence_release();
  }
};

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

template <u32 ROWS, class Offset> INLINE void store_rows(const Vector (&v)[ROWS], const Entry* to, const Entry* end, Offset offset, i32 rows) {
#pragma unroll 1
  for (; to < end; to++) {
    const u64 address = to->address + offset;
    if (!to->address) continue;
    if (to->streaming) {
#pragma unroll
      for (i32 j = 0; j < i32(ROWS); j++)
        if (j < rows) store128_streaming(address + j * ROW_BYTES, v[j]);
    } else {
#pragma unroll
      for (i32 j = 0; j < i32(ROWS); j++)
        if (j < rows) store128_plain(address + j * ROW_BYTES, v[j]);
    }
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

// As store_rows, for one destination at any address, and vectors that may reach past its ends.
template <u32 ROWS> INLINE void store_rows_within(const Vector (&v)[ROWS], const Entry* to, i32 at, i32 rows) {
  const bool is_inside = at >= 0 && at + (least(rows, i32(ROWS)) - 1) * ROW_BYTES + 16 <= to->bytes;
  if (!to->address || ((to->address + at) % 16 == 0 && (is_inside || to->is_padded))) return store_rows(v, to, to + 1, at, rows);
#pragma unroll
  for (i32 j = 0; j < i32(ROWS); j++)
    if (j < rows) store_within(to->address, to->bytes, at + j * ROW_BYTES, v[j]);
}

struct Warp {
  u32 lane;
  u32 turn;  // The first tile of the next task that is this warp's.

  INLINE explicit Warp(const Team& team) : lane(team.member % WARP), turn(team.member / WARP) {}
  INLINE void pass(u32 tiles) { turn = (turn - tiles) % TEAM_WARPS; }

  // Calls `tile(offset, rows)` for this thread's part of each of the warp's tiles.
  template <u32 ROWS, class Tile> INLINE void share(u32 bytes, const Tile& tile) {
#pragma unroll 1
    for (u32 at = turn * ROWS * ROW_BYTES + lane * 16; at < bytes; at += TEAM_WARPS * ROWS * ROW_BYTES)
      tile(at, (bytes - at + ROW_BYTES - 1) / ROW_BYTES);
    pass((bytes + ROWS * ROW_BYTES - 1) / (ROWS * ROW_BYTES));
  }
};

struct AlignedCopy {
  const Entry* task;

  INLINE void operator()(u32 at, i32 rows) const {
    Vector v[TILE_VECTORS] = {};
    load_rows(v, task->address + at, task->streaming, rows);
    store_rows(v, task + 1, task + 1 + task->destinations, at, rows);
  }
};

INLINE bool is_skewed_alike(const Entry* a, const Entry* b) { return (a->address ^ b->address) % 16 == 0; }

// Copies whole aligned vectors to the destinations that start as far into one as the source does.
struct SkewedCopy {
  const Entry* task;

  INLINE void operator()(u32 offset, i32 rows) const {
    const i32 at = offset - u32(task->address) % 16;
    Vector v[TILE_VECTORS] = {};
    load_rows(v, task->address + at, task->streaming, rows);
#pragma unroll 1
    for (const Entry* to = task + 1; to <= task + task->destinations; to++)
      if (is_skewed_alike(task, to)) store_rows_within(v, to, at, rows);
  }
};

// Copies to one destination, from where that is aligned: stores are what misalignment slows most. It holds
// no Entry, since outside the interpreter a look at one would wait for the loads before it.
struct SplicedCopy {
  u64 from, to;
  bool reads_streaming, writes_streaming;

  INLINE void operator()(u32 at, i32 rows) const {
    Vector v[SPLICED_ROWS] = {}, next[SPLICED_ROWS] = {};
    load_rows(v, (from & ~15ull) + at, reads_streaming, rows);
    load_rows(next, (from & ~15ull) + at + 16, reads_streaming, from % 16 ? rows : 0);
#pragma unroll
    for (i32 j = 0; j < i32(SPLICED_ROWS); j++) {
      const Vector spliced = splice(v[j], next[j], from % 16);
      if (j < rows && writes_streaming) store128_streaming(to + at + j * ROW_BYTES, spliced);
      else if (j < rows) store128_plain(to + at + j * ROW_BYTES, spliced);
    }
  }
};

// The bytes before `head`, and from `head + body` on.
INLINE void copy_ends(Warp& warp, const Entry* task, const Entry* to, const Entry* end, u32 head, u32 body) {
#pragma unroll 1
  for (u32 i = warp.lane; warp.turn == 0 && i < task->bytes - body; i += WARP) {
    const u32 at = i < head ? i : i + body, byte = load8(task->address + at);
#pragma unroll 1
    for (const Entry* next = to; next < end; next++)
      if (next->address) *(u8*)(next->address + at) = u8(byte);
  }
  warp.pass(1);
}

// SKEWS says whether messages may start within a vector.
template <bool SKEWS> OUTLINE u32 copy_misaligned(Warp warp, const Entry* task) {
  const u32 skew = task->address % 16, vectors = task->has_room_after ? skew + task->bytes : (skew + task->bytes) & ~15u;
  bool is_copied = false;
#pragma unroll 1
  for (const Entry* to = task + 1; to <= task + task->destinations; to++) {
    if (!to->address) continue;
    if (SKEWS && is_skewed_alike(task, to) && vectors > skew) {
      if (!is_copied) warp.share<TILE_VECTORS>(vectors, SkewedCopy{task});
      if (vectors - skew < task->bytes) copy_ends(warp, task, to, to + 1, 0, vectors - skew);
      is_copied = true;
      continue;
    }
    const u32 head = least(-u32(to->address) % 16, task->bytes), rest = task->bytes - head;
    const u32 body = rest < 32 ? 0 : (rest - 16) & ~15u;
    warp.share<SPLICED_ROWS>(body, SplicedCopy{task->address + head, to->address + head, task->streaming != 0, to->streaming != 0});
    copy_ends(warp, task, to, to + 1, head, body);
  }
  return warp.turn;
}

// Whether the task's operands are, from the `first` on.
INLINE bool is_aligned(const Entry* task, u32 first = 0) {
  u32 bits = 0;
#pragma unroll 1
  for (u32 i = first; i < u32(task->sources + task->destinations); i++) bits |= u32(task[i].address);
  return bits % 16 == 0;
}

template <bool SKEWS = false> INLINE void copy(Warp& warp, const Entry* task, bool aligned) {
  // There is nothing to do where every destination is the source, or a peer that reads the source itself.
  u32 first = 1;
#pragma unroll 1
  for (; !task[first].address || task[first].address == task->address; first++)
    if (first == task->destinations) return;
  if (!aligned) return void(warp.turn = copy_misaligned<SKEWS>(warp, task));
  warp.share<TILE_VECTORS>(task->bytes & ~15u, AlignedCopy{task});
  if (task->bytes % 16) copy_ends(warp, task, task + 1, task + 1 + task->destinations, 0, task->bytes & ~15u);
}

// Fills output that will never be computed with 0xFF, which is NaN in every float type.
OUTLINE void spoil(u64 address, u64 bytes, u32 thread, u32 threads) {
  const u64 head = least(-address % 16, bytes), body = (bytes - head) & ~15ull;
  const Vector ones = {~0u, ~0u, ~0u, ~0u};
#pragma unroll 1
  for (u64 at = 16 * thread; at < body; at += 16 * threads) store128_plain(address + head + at, ones);
#pragma unroll 1
  for (u64 i = thread; i < bytes - body; i += threads) *(u8*)(address + (i < head ? i : i + body)) = 0xFF;
}
