// The fold for any type, operator, multiplier and alignment, and for any number of sources, which may
// hold partial results.
//
// A thread works on VECTORS vectors of partial results at a time, and so on fewer rows where those are
// wider than the elements. It loads a run of up to RUN sources at once, and keeps the subtrees of the
// reduction order that still wait for their right neighbours on a stack.
//
// Partial results lie only in slots and scratch. So they are aligned, and have room for a last vector in full.

struct GeneralFold {
  static const bool HAS_ALIGNED_LOOP = false;
  // For older GPUs, longer runs would spill more than the stack has room for.
  static const u32 VECTORS = 4, RUN = __CUDA_ARCH__ >= 700 ? 4 : 2;
  typedef Vector Values[VECTORS];

  const Entry* task;
  u32 type, operation, divisor;

  // A thread's place in a tile, in bytes of elements.
  struct Place {
    u32 at;
    i32 left;  // From `at` to the end of the task.
    i32 rows;
  };

  INLINE u32 widening() const { return widening_of(opaque(type)); }
  INLINE bool is_wide(bool partial) const { return partial && widening(); }

  // The threads that share a whole line of elements fill whole lines of partial results with each vector, since
  // a vector apart they would take many times as long to cross the bus. Every cut but a chunk's end falls on a line.
  INLINE u32 wide_offset(const Place& place, u32 j) const {
    const u32 row = (j >> widening()) * ROW_BYTES, part = j & ((1 << widening()) - 1), in_line = place.at % LINE_BYTES;
    if (place.left + i32(in_line) - i32(row) < i32(LINE_BYTES)) return ((place.at + row) << widening()) + part * 16;
    return ((place.at - in_line + row) << widening()) + part * LINE_BYTES + in_line;
  }

  // The rows that can be loaded as vectors. A misaligned load reads up to 15 bytes past its vector.
  INLINE i32 whole_rows(const Entry& source, const Place& place) const {
    return least(place.rows, (place.left + i32(ROW_BYTES) - (source.address % 16 ? 31 : 16)) / i32(ROW_BYTES));
  }

  INLINE void start_loads(Values& v, const Entry& source, const Place& place) const {
    if (!is_wide(source.partial)) return load_rows(v, (source.address & ~15ull) + place.at, source.streaming, whole_rows(source, place));
#pragma unroll
    for (u32 j = 0; j < VECTORS; j++)
      if (i32(j >> widening()) < place.rows) v[j] = load128(source.address + wide_offset(place, j));
  }

  struct Widening {
    Values& v;

    template <class Format> INLINE void operator()(Format) const {
      const Vector low = v[0], high = v[1];
      const u64 fours[2][VECTORS] = {{low.x, low.y, low.z, low.w}, {join(low.x, low.y), join(low.z, low.w), join(high.x, high.y), join(high.z, high.w)}};
#pragma unroll
      for (u32 j = 0; j < VECTORS; j++) v[j] = widen_four(Format(), fours[Format::SIZE - 1][j]);
    }
  };

  struct Narrowing {
    Values& v;

    template <class Format> INLINE void operator()(Format) const {
      const u64 a = narrow_four(Format(), v[0]), b = narrow_four(Format(), v[1]), c = narrow_four(Format(), v[2]), d = narrow_four(Format(), v[3]);
      if (Format::SIZE == 1) v[0] = Vector{u32(a), u32(b), u32(c), u32(d)};
      else v[0] = vector_of(a, b), v[1] = vector_of(c, d);
    }
  };

  // Makes what was loaded into partial results.
  INLINE void finish_loads(Values& v, const Entry& source, const Place& place, u64 factor) const {
    if (is_wide(source.partial)) return;
    const i32 whole = whole_rows(source, place);
    if (source.address % 16) realign(v, source.address + place.at, source.streaming, whole);
    if (whole < place.rows) {
      const Vector last = load_misaligned(source.address + place.at + whole * ROW_BYTES, place.left - whole * ROW_BYTES);
#pragma unroll
      for (i32 j = 0; j < i32(VECTORS); j++)
        if (j == whole) v[j] = last;
    }
    if (widening()) with_narrow_format(type, Widening{v});
    if (operation != PREMULSUM || source.partial) return;
#pragma unroll
    for (u32 j = 0; j < VECTORS; j++) v[j] = multiplied(v[j], factor, type);
  }

  // Folds the first `count` of a run into the first.
  struct Run {
    Values (&v)[RUN];
    u32 count;

    template <class Operator> INLINE void join_two(Operator op, u32 left, u32 right) const {
#pragma unroll
      for (u32 j = 0; j < VECTORS; j++) v[left][j] = op(v[left][j], v[right][j]);
    }

    template <class Operator> INLINE void operator()(Operator op) const {
      join_two(op, 0, 1);
      if (RUN == 2) return;
      if (count > 3) join_two(op, 2, 3);
      if (count > 2) join_two(op, 0, 2);
    }
  };

  // How many sources from `first` on make one subtree. `folded` is the number of ranks before them.
  INLINE u32 run_from(const Entry* first, const Entry* end, u32 folded) const {
    const u32 position = folded >> first->level, most = position % 2 ? 1 : position % RUN ? 2 : RUN;
    u32 count = 1;
#pragma unroll 1
    while (count < most && first + count < end && first[count].level == first->level) count++;
    return count == 3 && first + count < end ? 2 : count;
  }

  INLINE void store(const Values& v, const Entry& to, const Place& place) const {
    const bool wide = is_wide(!task->finishes);
#pragma unroll
    for (u32 j = 0; j < VECTORS; j++) {
      if (i32(wide ? j >> widening() : j) >= place.rows) continue;
      const u64 address = to.address + (wide ? wide_offset(place, j) : place.at + j * ROW_BYTES);
      const i32 bytes = wide ? 16 : place.left - i32(j * ROW_BYTES);
      if (bytes < 16 || address % 16) store_misaligned(address, bytes, v[j]);
      else if (to.streaming) store128_streaming(address, v[j]);
      else store128_plain(address, v[j]);
    }
  }

  INLINE void fold_tile(const Place& place, u64 factor) const {
    const Entry* const end = task + task->sources;
    Values v[RUN], stack[FOLD_DEPTH];
    u32 folded = 0, depth = 0;
#pragma unroll 1
    for (const Entry* first = task;;) {
      u32 count = run_from(first, end, folded);
      // Or the last run's values would keep their registers.
#pragma unroll
      for (u32 j = 0; j < RUN * VECTORS; j++) v[j / VECTORS][j % VECTORS] = Vector();
#pragma unroll
      for (u32 s = 0; s < RUN; s++)
        if (s < count) start_loads(v[s], first[s], place);
#pragma unroll
      for (u32 s = 0; s < RUN; s++)
        if (s < count) finish_loads(v[s], first[s], place, factor);
      // Each carry in the count of ranks joins two subtrees. The last run is joined to all that wait.
      u32 carries = folded / (count << first->level);
      folded += count << first->level, first += count;
#pragma unroll 1
      for (;; count = 2, carries /= 2) {
        if (count > 1) with_operator(opaque(type), opaque(operation), Run{v, count});
        if (first == end ? depth == 0 : carries % 2 == 0) break;
        depth--;
#pragma unroll
        for (u32 j = 0; j < VECTORS; j++) v[1][j] = stack[depth][j];
      }
      if (first == end) break;
#pragma unroll
      for (u32 j = 0; j < VECTORS; j++) stack[depth][j] = v[0][j];
      depth++;
    }
    if (task->finishes) {
#pragma unroll
      for (u32 j = 0; j < VECTORS; j++) v[0][j] = with_one_nan(divisor ? averaged(v[0][j], divisor, type) : v[0][j], type);
      if (widening()) with_narrow_format(type, Narrowing{v[0]});
    }
#pragma unroll 1
    for (const Entry* to = end; to < end + task->destinations; to++)
      if (to->address) store(v[0], *to, place);
  }

  static INLINE void run(Warp& warp, const Entry* task, bool, const Reduction& reduction, u32 divisor) {
    const GeneralFold fold = {task, reduction.data_type, reduction.operation, divisor};
    const u32 bytes = task->bytes >> (task->partial ? fold.widening() : 0);
    const u32 rows = VECTORS >> fold.widening(), tile = rows * ROW_BYTES;
    const u64 factor = fold.operation == PREMULSUM ? factor_of(reduction) : 0;
#pragma unroll 1
    for (u32 at = warp.turn * tile + warp.lane * 16; at < bytes; at += TEAM_WARPS * tile)
      fold.fold_tile(Place{at, i32(bytes - at), i32(least(rows, (bytes - at + ROW_BYTES - 1) / ROW_BYTES))}, factor);
    warp.pass_tiles((bytes + tile - 1) / tile);
  }
};
