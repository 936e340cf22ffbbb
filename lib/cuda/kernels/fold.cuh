// Folding eight-byte words in registers.

// Words are folded in runs of `ways`, of which the first `sources` exist. A result replaces its run's first word.
struct Shape {
  u32 sources;
  u32 ways;
  u32 divisor;  // 0 unless the results are averages.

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
  u32 count;
  Shape shape;
  u32 operation;

  template <class Format> INLINE void visit(Format format) const {
    typename Format::Value blocks[4];
#pragma unroll 1
    for (u64* sources = words; sources < words + count; sources += shape.ways) {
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

OUTLINE void fold_looped(u64* words, u32 count, Shape shape, u32 operation, u32 type) { with_format(type, LoopedFold{words, count, shape, operation}); }

// What training spends its time on, sums and averages of three float types, stays in registers.
template <class Format, u32 WORDS> INLINE void sum_unrolled(u64 (&words)[WORDS], Shape shape) {
  u64 results[WORDS / 2] = {};
#pragma unroll
  for (u32 shift = 0; shift < 64; shift += 8 * Format::SIZE) {
    float values[WORDS];
#pragma unroll
    for (u32 j = 0; j < WORDS; j++) values[j] = Format::widen(words[j] >> shift);
#pragma unroll
    for (u32 level = 0; 2u << level <= WORDS; level++)
#pragma unroll
      for (u32 j = 0; j < WORDS; j += 2 << level)
        if (2u << level <= shape.ways && (j + (1 << level)) % shape.ways < shape.sources) values[j] = add(values[j], values[j + (1 << level)]);
#pragma unroll
    for (u32 j = 0; j < WORDS; j += 2)
      if (j % shape.ways == 0) results[j / 2] |= Format::narrow(multiply(values[j], shape.factor())) << shift;
  }
#pragma unroll
  for (u32 j = 0; j < WORDS; j += 2) words[j] = results[j / 2];
}

INLINE bool is_unrolled(u32 divisor, u32 type, u32 operation) {
  const bool scales_exactly = (divisor & (divisor - 1)) == 0;
  return (type == FLOAT32 || type == BFLOAT16 || type == FLOAT16) && (operation == SUM || operation >= AVG) && scales_exactly;
}

template <u32 WORDS> INLINE void fold_words(u64 (&words)[WORDS], Shape shape, u32 type, u32 operation) {
  if (!is_unrolled(shape.divisor, type, operation)) {
    u64 spilled[WORDS];
#pragma unroll
    for (u32 j = 0; j < WORDS; j++) spilled[j] = words[j];
    fold_looped(spilled, WORDS, shape, operation, type);
#pragma unroll
    for (u32 j = 0; j < WORDS; j += 2) words[j] = spilled[j];
  } else if (type == FLOAT32) {
    sum_unrolled<Float32>(words, shape);
  } else if (type == BFLOAT16) {
    sum_unrolled<Bfloat16>(words, shape);
  } else {
    sum_unrolled<Float16>(words, shape);
  }
}
