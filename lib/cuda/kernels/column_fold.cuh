// Folding sixteen words of any type with any operator, in registers.
//
// It is long code that treats many words at once. For a few words, `fold_looped` is done sooner.

static const u32 COLUMN_WORDS = 2 * WAYS;

// A bit for the first word of each run, among sixteen.
INLINE u32 first_of_each(u32 ways) { return ways == 2 ? 0x5555 : ways == 4 ? 0x1111 : ways == 8 ? 0x0101 : 1; }

// Folds each run into its first value, a level of the reduction order at a time.
struct UnrolledLevels {
  u64 (&values)[COLUMN_WORDS];
  u32 sources;
  u32 present;  // A bit for each value that exists.

  template <class Operator> INLINE void operator()(Operator op) const {
#pragma unroll
    for (u32 level = 0; 2u << level <= COLUMN_WORDS; level++) {
      if (1u << level >= sources) return;
#pragma unroll
      for (u32 j = 0; j < COLUMN_WORDS; j += 2 << level) {
        const Vector joined = op(vector_of(values[j], 0), vector_of(values[j + (1 << level)], 0));
        if (present >> (j + (1 << level)) & 1) values[j] = join(joined.x, joined.y);
      }
    }
  }
};

// A column is the two lowest elements of each word. Its results enter at the top as it leaves.
struct Column {
  u64 (&words)[COLUMN_WORDS], (&values)[COLUMN_WORDS];
  bool is_folded;

  template <class Format> INLINE void operator()(Format) const {
    const u32 bits = 16 * Format::SIZE;
#pragma unroll
    for (u32 j = 0; j < COLUMN_WORDS; j++) {
      if (!is_folded) {
        const Vector floats = widen_four(Format(), words[j]);
        values[j] = join(floats.x, floats.y), words[j] >>= bits;
      } else if (j % 2 == 0) {
        words[j] |= narrow_four(Format(), vector_of(values[j], 0)) << (64 - bits);
      }
    }
  }
};

// Any type and operator, in registers. The partial results of a column fill a word.
INLINE void fold_columns(u64 (&words)[COLUMN_WORDS], Shape shape, u32 type, u32 operation) {
  const u32 widening = widening_of(type), firsts = first_of_each(shape.ways);
#pragma unroll 1
  for (u32 column = 0; column < 1u << widening; column++) {
    u64 values[COLUMN_WORDS];
#pragma unroll
    for (u32 j = 0; j < COLUMN_WORDS; j++) values[j] = words[j];
    if (widening) with_narrow_format(type, Column{words, values, false});
    with_operator(type, operation, UnrolledLevels{values, shape.sources, firsts * ((1u << shape.sources) - 1)});
    if (shape.divisor) {
#pragma unroll
      for (u32 j = 0; j < COLUMN_WORDS; j += 2)
        if (firsts >> j & 1) values[j] = averaged(values[j], shape.divisor, type);
    }
    if (type == FLOAT64) {
#pragma unroll
      for (u32 j = 0; j < COLUMN_WORDS; j += 2) values[j] = with_one_nan(values[j]);
    } else if (is_float(type)) {
#pragma unroll
      for (u32 j = 0; j < COLUMN_WORDS; j += 2) values[j] = join(with_one_nan(u32(values[j])), with_one_nan(u32(values[j] >> 32)));
    }
    if (widening) {
      with_narrow_format(type, Column{words, values, true});
    } else {
#pragma unroll
      for (u32 j = 0; j < COLUMN_WORDS; j += 2) words[j] = values[j];
    }
  }
}

// Inlined, the constants of every operator would push its callers' values out of their registers.
OUTLINE void fold_spilled(u64 (&spilled)[COLUMN_WORDS], Shape shape, u32 type, u32 operation) {
  u64 words[COLUMN_WORDS];
#pragma unroll
  for (u32 j = 0; j < COLUMN_WORDS; j++) words[j] = spilled[j];
  fold_columns(words, shape, type, operation);
#pragma unroll
  for (u32 j = 0; j < COLUMN_WORDS; j += 2) spilled[j] = words[j];
}

template <u32 WORDS> INLINE void fold_spilled(u64 (&spilled)[WORDS], Shape shape, u32 type, u32 operation) { fold_looped(spilled, WORDS, shape, operation, type); }

template <u32 WORDS> INLINE void fold_words(u64 (&words)[WORDS], Shape shape, u32 type, u32 operation) {
  if (!is_unrolled(shape.divisor, type, operation)) {
    u64 spilled[WORDS];
#pragma unroll
    for (u32 j = 0; j < WORDS; j++) spilled[j] = words[j];
    fold_spilled(spilled, shape, type, operation);
#pragma unroll
    for (u32 j = 0; j < WORDS; j += 2) words[j] = spilled[j];
  } else {
    sum_unrolled(words, shape, type);
  }
}
