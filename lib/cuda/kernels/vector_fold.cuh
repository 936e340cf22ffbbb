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

// Makes a sum's product with the rounded inverse of a few ranks into the rounded quotient, without a division's long code.
// The remainder is exact. Only a quotient that lies halfway between two floats could go wrong, and no sum of narrow floats has one.
struct ExactQuotient {
  float divisor, inverse;

  INLINE u32 operator()(u32 sum, u32 product) const {
    const float remainder = multiply_add(from_bits(product), -divisor, from_bits(sum));
    return remainder < 0 || remainder > 0 ? bits_of(multiply_add(remainder, inverse, from_bits(product))) : product;
  }
};

// For floats that are narrower than their partial results, which would not all fit the registers. So it folds the first
// four bytes of each vector, eight vectors at a time, and turns the vectors, four times. Of a vector of floats, 16-bit types use only half.
template <u32 N> struct NarrowFold {
  Vector (&v)[N];
  Shape shape;
  u32 operation;
  const u64* factors;
  u32 inverse;  // Of the divisor, or 1.

  INLINE NarrowFold(Vector (&v)[N], Shape shape, u32 operation, const u64* factors)
      : v(v), shape(shape), operation(operation), factors(factors), inverse(bits_of(shape.scales_exactly() ? shape.factor() : divide(1.0f, float(shape.divisor)))) {}

  template <u32 OPERATION, class Format> INLINE Vector widened(u32 j) const {
    const Vector floats = widen_four(Format(), v[j].x);
    if (OPERATION != PREMULSUM) return floats;
    const u32 factor = u32(factors[j & (opaque(shape.ways) - 1)]);
    return on_words(FloatProduct())(floats, Vector{factor, factor, factor, factor});
  }

  template <u32 OPERATION, class Format> INLINE u32 finished(Vector floats) const {
    if (OPERATION == SUM) {
      const Vector sums = floats;
      floats = on_words(FloatProduct())(sums, Vector{inverse, inverse, inverse, inverse});
      if (!shape.scales_exactly()) floats = on_words(ExactQuotient{float(shape.divisor), from_bits(inverse)})(sums, floats);
    }
    return u32(narrow_four(Format(), Format::SIZE == 1 ? with_one_nan(floats, FLOAT32) : floats));
  }

  template <u32 OPERATION, class Format, class Operator> INLINE void fold(Operator op) const {
#pragma unroll 1
    for (u32 column = 0; column < 4; column++) {
      Vector halves[N / WAYS];
#pragma unroll
      for (u32 first = 0; first < N; first += WAYS) {
        Vector pairs[WAYS / 2];
#pragma unroll
        for (u32 j = 0; j < WAYS; j += 2) pairs[j / 2] = op(widened<OPERATION, Format>(first + j), widened<OPERATION, Format>(first + j + 1));
        Levels<WAYS / 2>{pairs, shape.ways / 2}(op);
        halves[first / WAYS] = pairs[0];
#pragma unroll
        for (u32 j = first; j < first + WAYS; j++) {
          v[j].x = v[j].y, v[j].y = v[j].z, v[j].z = v[j].w;
          if (j % 2 == 0 && j != first && starts_run(j, shape)) v[j].w = finished<OPERATION, Format>(pairs[(j - first) / 2]);
        }
      }
      Levels<N / WAYS>{halves, shape.ways / WAYS}(op);
#pragma unroll
      for (u32 j = 0; j < N; j += WAYS)
        if (starts_run(j, shape)) v[j].w = finished<OPERATION, Format>(halves[j / WAYS]);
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
  if (widening_of(type)) with_narrow_format(type, NarrowFold<N>(v, shape, operation, factors));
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
  else with_narrow_format(type, NarrowFold<WAYS>(v, shape, operation, factors));
#pragma unroll
  for (u32 j = 0; j < WAYS; j += 2) spilled[j] = v[j];
}
