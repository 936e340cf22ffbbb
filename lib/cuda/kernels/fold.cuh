// Folding eight-byte words that a thread holds.

// Words are folded in runs of `ways`, of which the first `sources` exist. A result replaces its run's first word.
struct Shape {
  u32 sources;
  u32 ways;
  u32 divisor;  // 0 unless the results are averages.

  // Dividing by a power of two and multiplying by its inverse give the same bits.
  INLINE bool scales_exactly() const { return (divisor & (divisor - 1)) == 0; }
  INLINE float factor() const { return from_bits(0x7F000000u - bits_of(float(divisor ? divisor : 1))); }
};

// Any type and operator, in loops over partial results that lie in memory. A word of elements widens to one, two or four words of those.

// Replaces the word of elements at `partials` with its partial results, each times the multiplier.
OUTLINE void widen_word(u64* partials, u32 type, u32 operation, u64 factor) {
  const u32 widening = widening_of(type);
  const u64 word = partials[0];
#pragma unroll 1
  for (u32 half = 0; half <= widening / 2; half++) {
    Vector v = widening ? widen_four(type, word >> 32 * half) : vector_of(word, 0);
    if (operation == PREMULSUM) v = multiplied(v, factor, type);
    partials[2 * half] = join(v.x, v.y);
    if (widening) partials[2 * half + 1] = join(v.z, v.w);
  }
}

// The word of results that these partial results give.
OUTLINE u64 finish_word(const u64* partials, u32 type, u32 divisor) {
  const u32 widening = widening_of(type);
  u64 word = 0;
#pragma unroll 1
  for (u32 half = 0; half <= widening / 2; half++) {
    u64 low = partials[2 * half], high = widening ? partials[2 * half + 1] : 0;
    if (divisor) low = averaged(low, divisor, type), high = widening ? averaged(high, divisor, type) : 0;
    const Vector v = with_one_nan(vector_of(low, high), type);
    word |= (widening ? narrow_four(type, v) : join(v.x, v.y)) << 32 * half;
  }
  return word;
}

// A worker's share of one level of the reduction order. Each source has a row of 2^`shift` words, and
// every other row that is left takes in the one `step` rows on.
struct Level {
  u64* rows;
  u32 shift, sources, step;
  u32 worker, workers;

  template <class Operator> INLINE void operator()(Operator op) const {
#pragma unroll 1
    for (u32 i = worker, row; (row = 2 * step * (i >> shift)) + step < sources; i += workers) {
      u64* const left = rows + (row << shift) + (i & ((1 << shift) - 1));
      const Vector joined = op(vector_of(left[0], 0), vector_of(left[step << shift], 0));
      left[0] = join(joined.x, joined.y);
    }
  }
};

OUTLINE void fold_level(Level level, u32 type, u32 operation) { with_operator(type, operation, level); }

// What training spends its time on, sums and averages of three float types, stays in registers.
template <class Format, u32 WORDS> INLINE void sum_unrolled(u64 (&words)[WORDS], Shape shape) {
  u32 sums[WORDS / 2][4] = {};
#pragma unroll
  for (u32 element = 0; element < 8 / Format::SIZE; element++) {
    float values[WORDS];
#pragma unroll
    for (u32 j = 0; j < WORDS; j++) values[j] = Format::widen(words[j] >> 8 * Format::SIZE * element);
#pragma unroll
    for (u32 level = 0; 2u << level <= WORDS; level++)
#pragma unroll
      for (u32 j = 0; j < WORDS; j += 2 << level)
        if (2u << level <= shape.ways && (j + (1 << level)) % shape.ways < shape.sources) values[j] = add(values[j], values[j + (1 << level)]);
#pragma unroll
    for (u32 j = 0; j < WORDS; j += 2) sums[j / 2][element] = bits_of(multiply(values[j], shape.factor()));
  }
#pragma unroll
  for (u32 j = 0; j < WORDS; j += 2)
    if (j % shape.ways == 0) words[j] = narrow_word(Format(), Vector{sums[j / 2][0], sums[j / 2][1], sums[j / 2][2], sums[j / 2][3]});
}

template <u32 WORDS> INLINE void sum_unrolled(u64 (&words)[WORDS], Shape shape, u32 type) {
  if (type == FLOAT32) sum_unrolled<Float32>(words, shape);
  else if (type == BFLOAT16) sum_unrolled<Bfloat16>(words, shape);
  else sum_unrolled<Float16>(words, shape);
}

INLINE bool is_unrolled(Shape shape, u32 type, u32 operation) {
  return (type == FLOAT32 || type == BFLOAT16 || type == FLOAT16) && (operation == SUM || operation == AVG) && shape.scales_exactly();
}
