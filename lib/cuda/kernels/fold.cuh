// Folding in registers. Eight words are four folds of two sources, two of four, or one of eight,
// so one piece of code keeps eight loads in flight for any number of ranks.

struct Shape {
  u32 sources;
  u32 ways_log;  // Word j is source j % ways of fold j / ways, and a fold's result replaces its first word.
  u32 divisor;   // 0 unless the results are averages.

  INLINE u32 source(u32 word) const { return word & ((1 << ways_log) - 1); }
  INLINE u32 fold(u32 word) const { return word >> ways_log; }
  INLINE bool has(u32 word) const { return source(word) < sources; }
};

struct WordFold {
  u64 words[WAYS];
  Shape shape;
  u32 operation;

  template <u32 OPERATION, class Value> INLINE void tree(Value (&values)[WAYS]) const {
#pragma unroll
    for (u32 level = 0; level < 3; level++)
#pragma unroll
      for (u32 j = 0; j < WAYS; j += 2 << level)
        if (level < shape.ways_log && shape.has(j + (1 << level)))
          values[j] = combine(OPERATION, values[j], values[j + (1 << level)]);
  }

  // Folds the element at bit `shift` of each word into `results`.
  template <class Format, bool PLAIN_SUM> INLINE void element(u32 shift, u64 (&results)[WAYS / 2]) const {
    typename Format::Value values[WAYS];
#pragma unroll
    for (u32 j = 0; j < WAYS; j++) values[j] = Format::widen(words[j] >> shift);
    if (!PLAIN_SUM && operation == PROD) tree<PROD>(values);
    else if (!PLAIN_SUM && operation == MAX) tree<MAX>(values);
    else if (!PLAIN_SUM && operation == MIN) tree<MIN>(values);
    else tree<SUM>(values);
#pragma unroll
    for (u32 j = 0; j < WAYS; j += 2) {
      if (!PLAIN_SUM && shape.divisor && shape.source(j) == 0) values[j] = Format::average(values[j], shape.divisor);
      results[j / 2] |= Format::narrow(values[j]) << shift;
    }
  }

  INLINE void keep(const u64 (&results)[WAYS / 2]) {
#pragma unroll
    for (u32 j = 0; j < WAYS; j += 2) words[j] = results[j / 2];
  }

  // The common cases are unrolled. The rest are loops, which keeps the driver's compile time short.
  template <class Format> INLINE void sum() {
    u64 results[WAYS / 2] = {};
#pragma unroll
    for (u32 shift = 0; shift < 64; shift += 8 * Format::SIZE) element<Format, true>(shift, results);
    keep(results);
  }

  template <class Format> INLINE void visit() {
    u64 results[WAYS / 2] = {};
#pragma unroll 1
    for (u32 shift = 0; shift < 64; shift += 8 * Format::SIZE) element<Format, false>(shift, results);
    keep(results);
  }

  INLINE void run(u32 data_type) {
    if (operation == SUM && data_type == TYPE_FLOAT32) sum<Float32>();
    else if (operation == SUM && data_type == TYPE_BFLOAT16) sum<Bfloat16>();
    else if (operation == SUM && data_type == TYPE_FLOAT16) sum<Float16>();
    else with_format(data_type, *this);
  }
};
