// Folding eight-byte words that a thread holds.

// Words are folded in runs of `ways`, of which the first `sources` exist. A result replaces its run's first word.
struct Shape {
  u32 sources;
  u32 ways;
  u32 divisor;  // 0 unless the results are averages.

  // Dividing by a power of two and multiplying by its inverse give the same bits.
  INLINE float factor() const { return divisor ? from_bits(0x7F000000u - bits_of(float(divisor))) : 1.0f; }
};

// Folds each run into its first value, a level of the reduction order at a time.
struct Levels {
  Vector* values;
  u32 count;
  Shape shape;

  template <class Operator> INLINE void operator()(Operator op) const {
#pragma unroll 1
    for (u32 step = 1; step < shape.sources; step *= 2)
#pragma unroll 1
      for (u32 j = 0; j < count; j += 2 * step)
        if ((j & (shape.ways - 1)) + step < shape.sources) values[j] = op(values[j], values[j + step]);
  }
};

// Inlined, the constants of every operator would push its callers' values out of their registers.
OUTLINE void fold_levels(Levels levels, u32 operation, u32 type) { with_operator(type, operation, levels); }

// Any type and operator, in loops over words that lie in local memory. A word's partial results fill
// half a vector, or a whole one, or for 8-bit floats two, which are folded one after the other.
OUTLINE void fold_looped(u64* words, u32 count, Shape shape, u32 operation, u32 type) {
  const u32 widening = widening_of(type), bits = widening == 2 ? 32 : 64;
  Vector values[2 * WAYS];
#pragma unroll 1
  for (u32 shift = 0; shift < 64; shift += bits) {
#pragma unroll 1
    for (u32 j = 0; j < count; j++) values[j] = widening ? widen_four(type, words[j] >> shift) : vector_of(words[j], 0);
    fold_levels(Levels{values, count, shape}, operation, type);
#pragma unroll 1
    for (u32 j = 0; j < count; j += shape.ways) {
      const Vector v = with_one_nan(shape.divisor ? averaged(values[j], shape.divisor, type) : values[j], type);
      const u64 result = widening ? narrow_four(type, v) : join(v.x, v.y), place = ~0ull >> (64 - bits) << shift;
      words[j] = (words[j] & ~place) | result << shift;
    }
  }
}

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

template <u32 WORDS> INLINE void sum_unrolled(u64 (&words)[WORDS], Shape shape, u32 type) {
  if (type == FLOAT32) sum_unrolled<Float32>(words, shape);
  else if (type == BFLOAT16) sum_unrolled<Bfloat16>(words, shape);
  else sum_unrolled<Float16>(words, shape);
}

INLINE bool is_unrolled(u32 divisor, u32 type, u32 operation) {
  const bool scales_exactly = (divisor & (divisor - 1)) == 0;
  return (type == FLOAT32 || type == BFLOAT16 || type == FLOAT16) && (operation == SUM || operation == AVG) && scales_exactly;
}
