// Folding in registers. Eight words are four folds of two sources, two of four, or one of eight,
// so one piece of code keeps eight loads in flight for any number of ranks.

struct Shape {
  u32 sources;
  u32 ways_log;  // Word j is source j % ways of fold j / ways, and a fold's result replaces its first word.
  u32 divisor;   // 0 unless the results are averages.

  INLINE u32 source(u32 word) const { return word & ((1 << ways_log) - 1); }
  INLINE u32 fold(u32 word) const { return word >> ways_log; }
  INLINE bool has(u32 word) const { return source(word) < sources; }
  // Dividing by a power of two and multiplying by its inverse give the same bits.
  INLINE float factor() const { return divisor ? from_bits(0x7F000000u - bits_of(float(divisor))) : 1.0f; }
};

// The reduction order for any sources: push them in rank order, then take the result.
template <class Format> struct Tree {
  typedef typename Format::Value Value;
  Value* blocks;  // By level: the blocks of ranks that still wait for their right neighbours.
  Format format;
  u32 operation;
  u32 waiting;

  INLINE void push(Value value, u32 first_level) {
    u32 level = first_level;
#pragma unroll 1
    for (; waiting >> level & 1; level++) value = format.combine(operation, blocks[level], value);
    blocks[level] = value;
    waiting += 1 << first_level;
  }

  INLINE Value result(u32 divisor) const {
    u32 level = 0;
#pragma unroll 1
    while (!(waiting >> level & 1)) level++;
    Value value = blocks[level];
#pragma unroll 1
    while (waiting >> ++level)
      if (waiting >> level & 1) value = format.combine(operation, blocks[level], value);
    return divisor ? format.average(value, divisor) : value;
  }
};

// Any type and operator, in loops over words that lie in local memory.
struct LoopedFold {
  u64* words;
  Shape shape;
  u32 operation;

  template <class Format> INLINE void visit(Format format) const {
    typename Format::Value blocks[4];
#pragma unroll 1
    for (u64* sources = words; sources < words + WAYS; sources += 1 << shape.ways_log) {
      u64 result = 0;
#pragma unroll 1
      for (u32 shift = 0; shift < 64; shift += 8 * format.size()) {
        Tree<Format> tree = {blocks, format, operation, 0};
#pragma unroll 1
        for (u32 s = 0; s < shape.sources; s++) tree.push(format.widen(sources[s] >> shift), 0);
        result |= format.narrow(tree.result(shape.divisor)) << shift;
      }
      sources[0] = result;
    }
  }
};

OUTLINE void fold_looped(u64* words, Shape shape, u32 operation, u32 type) { with_format(type, LoopedFold{words, shape, operation}); }

// What training spends its time on, sums and averages of three float types, stays in registers.
template <class Format> INLINE void sum_unrolled(u64 (&words)[WAYS], Shape shape) {
  u64 results[WAYS / 2] = {};
#pragma unroll
  for (u32 shift = 0; shift < 64; shift += 8 * Format::SIZE) {
    float values[WAYS];
#pragma unroll
    for (u32 j = 0; j < WAYS; j++) values[j] = Format::widen(words[j] >> shift);
#pragma unroll
    for (u32 level = 0; level < 3; level++)
#pragma unroll
      for (u32 j = 0; j < WAYS; j += 2 << level)
        if (level < shape.ways_log && shape.has(j + (1 << level))) values[j] = add(values[j], values[j + (1 << level)]);
#pragma unroll
    for (u32 j = 0; j < WAYS; j += 2) results[j / 2] |= Format::narrow(multiply(values[j], shape.factor())) << shift;
  }
#pragma unroll
  for (u32 j = 0; j < WAYS; j += 2) words[j] = results[j / 2];
}

INLINE bool is_unrolled(Shape shape, const Reduction& reduction) {
  const u32 type = reduction.data_type;
  const bool scales_exactly = (shape.divisor & (shape.divisor - 1)) == 0;
  return (type == FLOAT32 || type == BFLOAT16 || type == FLOAT16) && (reduction.operation == SUM || reduction.operation >= AVG) && scales_exactly;
}

INLINE void fold_words(u64 (&words)[WAYS], Shape shape, const Reduction& reduction) {
  if (!is_unrolled(shape, reduction)) {
    u64 spilled[WAYS];
#pragma unroll
    for (u32 j = 0; j < WAYS; j++) spilled[j] = words[j];
    fold_looped(spilled, shape, reduction.operation, reduction.data_type);
#pragma unroll
    for (u32 j = 0; j < WAYS; j += 2) words[j] = spilled[j];
  } else if (reduction.data_type == FLOAT32) {
    sum_unrolled<Float32>(words, shape);
  } else if (reduction.data_type == BFLOAT16) {
    sum_unrolled<Bfloat16>(words, shape);
  } else {
    sum_unrolled<Float16>(words, shape);
  }
}
