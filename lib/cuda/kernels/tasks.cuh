// A team moves the bytes of a batch of copies and folds.
//
// One thread per operand writes an Entry. After a barrier, the tasks are cut into tiles, which the
// warps take in turn, so that short tasks run side by side. A tile is eight vectors per thread.

static const u32 WARP = 32, TEAM_WARPS = TEAM_THREADS / WARP;
static const u32 ROW_BYTES = WARP * sizeof(Vector);

// A task's entries are adjacent, sources first, and its first entry describes it.
struct Entry {
  u64 address;  // 0 for a destination that needs no writing.
  u32 bytes;
  u8 sources, destinations;
  u8 action : 2, finishes : 1, partial : 1, streaming : 1;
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
};

// Sixteen bytes that start `shift` bytes into two adjacent vectors.
INLINE Vector splice(Vector low, Vector high, u32 shift) {
  u32 w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (u32 i = 0; i < 6; i++) w[i] = shift & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (u32 i = 0; i < 5; i++) w[i] = shift & 4 ? w[i + 1] : w[i];
#pragma unroll
  for (u32 i = 0; i < 4; i++) w[i] = u32(join(w[i], w[i + 1]) >> 8 * (shift % 4));
  const Vector v = {w[0], w[1], w[2], w[3]};
  return v;
}

// Reads up to 15 bytes past the vector, so callers leave a misaligned source's last one to the tail.
INLINE Vector load_misaligned(u64 address) {
  return splice(load128(address & ~15ull), load128((address & ~15ull) + 16), address % 16);
}

INLINE Vector load_aligned(u64 address, bool streaming) { return streaming ? load128_streaming(address) : load128(address); }

INLINE void store_aligned(u64 address, bool streaming, Vector v) {
  if (streaming) store128_streaming(address, v);
  else store128_plain(address, v);
}

struct Warp {
  u32 lane;
  u32 turn;  // The first tile of the next task that is this warp's.

  INLINE explicit Warp(const Team& team) : lane(team.member % WARP), turn(team.member / WARP) {}
  INLINE void pass(u32 tiles) { turn = (turn - tiles) % TEAM_WARPS; }
};

// Copies to `count` destinations that are all `skew` bytes short of alignment.
INLINE void copy_alike(Warp& warp, const Entry& source, const Entry* destinations, u32 count, u32 skew) {
  const u32 bytes = source.bytes, head = least(skew, bytes);
  const u64 from = source.address + head;
  const bool aligned = from % 16 == 0, streaming = source.streaming;
  const u32 body = aligned ? (bytes - head) & ~15u : bytes - head < 32 ? 0 : (bytes - head - 16) & ~15u;
  const u32 rows = aligned ? WAYS : WAYS / 2, tiles = (body + rows * ROW_BYTES - 1) / (rows * ROW_BYTES);
#pragma unroll 1
  for (u32 tile = warp.turn; tile < tiles; tile += TEAM_WARPS) {
    const u32 first = tile * rows * ROW_BYTES + warp.lane * 16, end = least(body, (tile + 1) * rows * ROW_BYTES);
    Vector v[WAYS] = {};
    if (aligned) {
#pragma unroll
      for (u32 j = 0; j < WAYS; j++)
        if (first + j * ROW_BYTES < end) v[j] = load_aligned(from + first + j * ROW_BYTES, streaming);
    } else {
#pragma unroll
      for (u32 j = 0; j < WAYS; j++)
        if (first + j % 4 * ROW_BYTES < end) v[j] = load128((from & ~15ull) + first + j % 4 * ROW_BYTES + j / 4 * 16);
#pragma unroll
      for (u32 j = 0; j < 4; j++) v[j] = splice(v[j], v[j + 4], from % 16);
    }
#pragma unroll 1
    for (u32 d = 0; d < count; d++) {
      const Entry to = destinations[d];
      if (!to.address) continue;
#pragma unroll
      for (u32 j = 0; j < WAYS; j++)
        if (first + j * ROW_BYTES < end) store_aligned(to.address + head + first + j * ROW_BYTES, to.streaming, v[j]);
    }
  }
  warp.pass(tiles);
  if (body == bytes) return;
  if (warp.turn == 0) {
#pragma unroll 1
    for (u32 i = warp.lane; i < bytes - body; i += WARP) {
      const u32 at = i < head ? i : i + body, byte = load8(source.address + at);
#pragma unroll 1
      for (u32 d = 0; d < count; d++)
        if (destinations[d].address) *(u8*)(destinations[d].address + at) = u8(byte);
    }
  }
  warp.pass(1);
}

// Stores are what misalignment slows most, so each pass serves the destinations of one alignment.
INLINE void copy(Warp& warp, const Entry* task) {
  const Entry *next = task + 1, *end = next + task->destinations;
#pragma unroll 1
  while (next < end) {
    const Entry* first = next++;
    if (!first->address || first->address == task->address) continue;
    while (next < end && (!next->address || (next->address - first->address) % 16 == 0)) next++;
    copy_alike(warp, *task, first, u32(next - first), -u32(first->address) % 16);
  }
}

// Folds any sources, one element per thread: tails, partial results, multipliers, more than eight ranks.
struct ElementFold {
  const Entry* task;
  u64 scalar;
  u32 operation, divisor;
  u32 skipped_bytes, first;

  template <class Format> INLINE void visit(Format element) const {
    const Format partial = element.partial(), result = task->finishes ? element : partial;
    const u32 size = (task->partial ? partial : element).size();
    const typename Format::Value multiplier = element.widen(scalar);
    typename Format::Value blocks[24];
#pragma unroll 1
    for (u32 i = skipped_bytes / size + first; i < task->bytes / size; i += TEAM_THREADS) {
      Tree<Format> tree = {blocks, element, operation, 0};
#pragma unroll 1
      for (const Entry* source = task; source < task + task->sources; source++) {
        const Format format = source->partial ? partial : element;
        const typename Format::Value value = format.widen(load_bytes(source->address + i * format.size(), format.size()));
        tree.push(!source->partial && operation == PREMULSUM ? element.combine(PROD, value, multiplier) : value, source->level);
      }
      const u64 bits = result.narrow(tree.result(divisor));
#pragma unroll 1
      for (const Entry* to = task + task->sources; to < task + task->sources + task->destinations; to++)
        if (to->address) store_bytes(to->address + i * result.size(), result.size(), bits);
    }
  }
};

OUTLINE void fold_elements(ElementFold fold, u32 data_type) { with_format(data_type, fold); }

// Folds whole vectors, and returns the bytes that it covered.
INLINE u32 fold_vectors(Warp& warp, const Entry* task, const Reduction& reduction, u32 divisor) {
  const u32 sources = task->sources, last = sources + task->destinations;
  const Shape shape = {sources, sources > 4 ? 3u : sources > 2 ? 2u : 1u, divisor};
  bool aligned = true;
#pragma unroll 1
  for (u32 s = 0; s < sources; s++) aligned &= task[s].address % 16 == 0;
  const u32 body = aligned ? task->bytes & ~15u : task->bytes < 32 ? 0 : (task->bytes - 16) & ~15u;
  const u32 tile_bytes = WAYS * ROW_BYTES >> shape.ways_log, tiles = (body + tile_bytes - 1) / tile_bytes;
#pragma unroll 1
  for (u32 tile = warp.turn; tile < tiles; tile += TEAM_WARPS) {
    const u32 first = tile * tile_bytes + warp.lane * 16;
    Vector v[WAYS] = {};
#pragma unroll
    for (u32 j = 0; j < WAYS; j++) {
      const u32 at = first + shape.fold(j) * ROW_BYTES;
      if (!shape.has(j) || at >= body) continue;
      const Entry& source = task[shape.source(j)];
      v[j] = source.address % 16 == 0 ? load_aligned(source.address + at, source.streaming) : load_misaligned(source.address + at);
    }
    // The low halves, then the high ones. Each turn moves the other half down and the result up.
#pragma unroll 1
    for (u32 half = 0; half < 2; half++) {
      u64 words[WAYS];
#pragma unroll
      for (u32 j = 0; j < WAYS; j++) words[j] = join(v[j].x, v[j].y);
      fold_words(words, shape, reduction);
#pragma unroll
      for (u32 j = 0; j < WAYS; j++) v[j].x = v[j].z, v[j].y = v[j].w;
#pragma unroll
      for (u32 j = 0; j < WAYS; j += 2) v[j].z = u32(words[j]), v[j].w = u32(words[j] >> 32);
    }
#pragma unroll 1
    for (u32 d = sources; d < last; d++) {
      const Entry to = task[d];
#pragma unroll
      for (u32 j = 0; j < WAYS; j += 2) {
        const u32 at = first + shape.fold(j) * ROW_BYTES;
        if (!to.address || shape.source(j) != 0 || at >= body) continue;
        if (to.address % 16 == 0) store_aligned(to.address + at, to.streaming, v[j]);
        else store_bytes(to.address + at, 8, join(v[j].x, v[j].y)), store_bytes(to.address + at + 8, 8, join(v[j].z, v[j].w));
      }
    }
  }
  warp.pass(tiles);
  return body;
}

INLINE void fold(Warp& warp, const Entry* task, const Reduction& reduction, u32 ranks) {
  const u32 divisor = task->finishes && reduction.operation == AVG ? ranks : 0;
  const u32 done = task->action == ACTION_FOLD_VECTORS ? fold_vectors(warp, task, reduction, divisor) : 0;
  if (done == task->bytes) return;
  const ElementFold rest = {task, reduction.scalar, reduction.operation, divisor, done, warp.turn * WARP + warp.lane};
  fold_elements(rest, reduction.data_type);
  warp.pass(1);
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
