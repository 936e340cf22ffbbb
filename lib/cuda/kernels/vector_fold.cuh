// Folding N vectors of any type with any operator, in registers.
//
// The vectors are runs of `shape.ways`, in which the operator's identity stands in for the sources that do not
// exist. A result replaces its run's first vector. Each operator has straight code of its own, since with
// many bytes to fold, instructions are what a call costs.

// Folds each run of `ways` into its first value, a level of the reduction order at a time.
template <u32 N> struct Levels {
  Vector (&v)[N];
  u32 ways;

  template <u32 STEP, class Operator> INLINE void level(Operator op) const {
    if (STEP >= N || STEP >= ways) return;
#pragma unroll
    for (u32 j = 0; j < N; j += 2 * STEP) v[j] = op(v[j], v[(j + STEP) % N]);
  }

  template <class Operator> INLINE void operator()(Operator op) const { level<1>(op), level<2>(op), level<4>(op), level<8>(op); }
};

INLINE bool starts_run(u32 index, Shape shape) { return (index & (shape.ways - 1)) == 0; }

// For types whose partial results are elements. `factors` has each source's multiplier.
template <u32 N> INLINE void fold_plain(Vector (&v)[N], Shape shape, u32 type, u32 operation, const u64* factors) {
  if (operation == PREMULSUM) {
#pragma unroll
    for (u32 j = 0; j < N; j++) {
      const u64 factor = factors[j & (shape.ways - 1)];
      v[j] = type == FLOAT32 ? on_words(FloatProduct())(v[j], vector_of(factor, factor)) : multiplied(v[j], factor, type);
    }
  }
  with_operator(type, operation, Levels<N>{v, shape.ways});
  if (!shape.divisor && !is_float(type)) return;
#pragma unroll
  for (u32 j = 0; j < N; j += 2)
    if (starts_run(j, shape)) v[j] = with_one_nan(shape.divisor ? averaged(v[j], shape.divisor, type) : v[j], type);
}

// For floats that are narrower than their partial results, which would not all fit the registers. So it folds the first
// four bytes of each vector, and turns the vectors, four times. Of a vector of floats, 16-bit types use only half.
template <u32 N> struct NarrowFold {
  Vector (&v)[N];
  Shape shape;
  u32 operation;
  const u64* factors;

  template <u32 OPERATION, class Format> INLINE Vector widened(u32 j) const {
    const Vector floats = widen_four(Format(), v[j].x);
    if (OPERATION != PREMULSUM) return floats;
    const u32 factor = u32(factors[j & (shape.ways - 1)]);
    return on_words(FloatProduct())(floats, Vector{factor, factor, factor, factor});
  }

  template <u32 OPERATION, class Format> INLINE u32 finished(Vector floats) const {
    if (OPERATION == SUM && shape.scales_exactly()) {
      const u32 factor = bits_of(shape.factor());
      floats = on_words(FloatProduct())(floats, Vector{factor, factor, factor, factor});
    } else if (OPERATION == SUM) {
      floats = vector_of(averaged(join(floats.x, floats.y), shape.divisor, FLOAT32), Format::SIZE == 1 ? averaged(join(floats.z, floats.w), shape.divisor, FLOAT32) : 0);
    }
    return u32(narrow_four(Format(), Format::SIZE == 1 ? with_one_nan(floats, FLOAT32) : floats));
  }

  template <u32 OPERATION, class Format, class Operator> INLINE void fold(Operator op) const {
#pragma unroll 1
    for (u32 column = 0; column < 4; column++) {
      Vector pairs[N / 2];
#pragma unroll
      for (u32 j = 0; j < N; j += 2) pairs[j / 2] = op(widened<OPERATION, Format>(j), widened<OPERATION, Format>(j + 1));
      Levels<N / 2>{pairs, shape.ways / 2}(op);
#pragma unroll
      for (u32 j = 0; j < N; j++) {
        v[j].x = v[j].y, v[j].y = v[j].z, v[j].z = v[j].w;
        if (j % 2 == 0 && starts_run(j, shape)) v[j].w = finished<OPERATION, Format>(pairs[j / 2]);
      }
    }
  }

  template <class Format> INLINE void operator()(Format) const {
    if (operation == PROD) fold<PROD, Format>(on_words(FloatProduct()));
    else if (operation == MAX || operation == MIN) fold<MIN, Format>(on_words(FloatExtreme<u32>{u32(operation == MAX) << 31}));
    else if (operation == PREMULSUM) fold<PREMULSUM, Format>(on_words(FloatSum()));
    else fold<SUM, Format>(on_words(FloatSum()));
  }
};

template <u32 N> INLINE void fold_vectors(Vector (&v)[N], Shape shape, u32 type, u32 operation, const u64* factors) {
  if (widening_of(type)) with_narrow_format(type, NarrowFold<N>{v, shape, operation, factors});
  else fold_plain(v, shape, type, operation, factors);
}

// The same for floats, on vectors in local memory, of which those past a run's sources may hold anything.
OUTLINE void fold_spilled_floats(Vector (&spilled)[WAYS], Shape shape, u32 type, u32 operation, const u64* factors) {
  const u64 identity = shape.sources < shape.ways ? identity_of(type, operation) : 0;
  Vector v[WAYS];
#pragma unroll
  for (u32 j = 0; j < WAYS; j++) v[j] = (j & (shape.ways - 1)) < shape.sources ? spilled[j] : vector_of(identity, identity);
  if (type == FLOAT32) fold_plain(v, shape, FLOAT32, operation, factors);
  else if (type == FLOAT64) fold_plain(v, shape, FLOAT64, operation, factors);
  else with_narrow_format(type, NarrowFold<WAYS>{v, shape, operation, factors});
#pragma unroll
  for (u32 j = 0; j < WAYS; j += 2) spilled[j] = v[j];
}
