// Folding N vectors of any type with any operator, in registers.
//
// The vectors are runs of `shape.ways`, in which the operator's identity stands in for the sources that do not
// exist. The runs' results replace the first vectors. Each operator has straight code of its own, since with
// many bytes to fold, instructions are what a call costs.

template <u32 N> INLINE void fill_absent(Vector (&v)[N], Shape shape, u64 identity) {
#pragma unroll
  for (u32 j = 1; j < N; j++)
    if ((j & (shape.ways - 1)) >= shape.sources) v[j] = vector_of(identity, identity);
}

// Folds each run of `ways` values, a level of the reduction order at a time.
template <class Value, u32 N> struct Levels {
  Value (&v)[N];
  u32 ways;

  template <class Operator> INLINE void operator()(Operator op) const {
#pragma unroll
    for (u32 level = 0; level < 4; level++) {
      if (2u << level > N || 2u << level > ways) return;
#pragma unroll
      for (u32 j = 0; j < N / 2; j++)
        if (j < N / 2 >> level) v[j] = op(v[2 * j], v[2 * j + 1]);
    }
  }
};

// Runs its last arguments for the index `j` of each result.
#define EACH_RESULT(...)                                                   \
  _Pragma("unroll") for (u32 j = 0; j < N / 2; j++) {                      \
    if (j && (j & (j - 1)) == 0 && j * shape.ways >= N) break;             \
    __VA_ARGS__;                                                           \
  }

template <u32 N> struct Premultiplication {
  Vector (&v)[N];
  u32 ways;
  const u64* factors;

  template <class Operator> INLINE void operator()(Operator op) const {
#pragma unroll
    for (u32 j = 0; j < N; j++) v[j] = op(v[j], vector_of(factors[j & (ways - 1)], factors[j & (ways - 1)]));
  }
};

// For types whose partial results are elements. `factors` has each source's multiplier.
template <u32 N> INLINE void fold_plain(Vector (&v)[N], Shape shape, u32 type, u32 operation, const u64* factors) {
  const Levels<Vector, N> levels = {v, shape.ways};
  if (type == FLOAT32 && (operation == SUM || operation == AVG) && shape.scales_exactly()) {
    const u32 factor = bits_of(shape.factor());
    levels(on_words(FloatSum()));
    EACH_RESULT(v[j] = with_one_nan(on_words(FloatProduct())(v[j], Vector{factor, factor, factor, factor}), FLOAT32))
    return;
  }
  if (operation == PREMULSUM) with_product(type, Premultiplication<N>{v, shape.ways, factors});
  with_operator(type, operation, levels);
  if (shape.divisor) EACH_RESULT(v[j] = averaged(v[j], shape.divisor, type))
  if (type == FLOAT64) EACH_RESULT(v[j] = with_one_nan(v[j], FLOAT64))
  if (type == FLOAT32) EACH_RESULT(v[j] = with_one_nan(v[j], FLOAT32))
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

// The floats that part of a vector widens to.
template <u32 PARTS> struct Floats {
  Vector parts[PARTS];
};

template <class Operator> struct OnParts {
  Operator op;

  template <u32 PARTS> INLINE Floats<PARTS> operator()(Floats<PARTS> a, Floats<PARTS> b) const {
#pragma unroll
    for (u32 part = 0; part < PARTS; part++) a.parts[part] = on_words(op)(a.parts[part], b.parts[part]);
    return a;
  }
};

// For floats that are narrower than their partial results, which would not all fit the registers. So each pair is folded
// as it is widened. Of 8-bit floats it takes only the first four of each vector, and turns the vectors, four times.
template <u32 N> struct NarrowFold {
  Vector (&v)[N];
  Shape shape;
  u32 operation;
  const u64* factors;

  template <u32 OPERATION, class Format> INLINE Floats<Format::SIZE> widened(u32 j) const {
    const u32 factor = OPERATION == PREMULSUM ? u32(factors[j & (opaque(shape.ways) - 1)]) : 0;
    Floats<Format::SIZE> floats;
#pragma unroll
    for (u32 part = 0; part < Format::SIZE; part++) {
      floats.parts[part] = widen_four(Format(), part ? join(v[j].z, v[j].w) : join(v[j].x, v[j].y));
      if (OPERATION == PREMULSUM) floats.parts[part] = on_words(FloatProduct())(floats.parts[part], Vector{factor, factor, factor, factor});
    }
    return floats;
  }

  template <u32 PARTS> INLINE void average(Floats<PARTS> (&sums)[N / 2]) const {
    const u32 inverse = bits_of(shape.scales_exactly() ? shape.factor() : divide(1.0f, float(shape.divisor)));
    const Vector row = {inverse, inverse, inverse, inverse};
    Floats<PARTS> inverses;
    inverses.parts[0] = inverses.parts[PARTS - 1] = row;
    const OnParts<FloatProduct> product = {};
    const OnParts<ExactQuotient> quotient = {{float(shape.divisor), from_bits(inverse)}};
    if (shape.scales_exactly()) {
      EACH_RESULT(sums[j] = product(sums[j], inverses))
    } else {
      EACH_RESULT(sums[j] = quotient(sums[j], product(sums[j], inverses)))
    }
  }

  template <u32 OPERATION, class Format, class Operator> INLINE void fold(Operator on_floats) const {
    const u32 PARTS = Format::SIZE, PASSES = PARTS == 1 ? 4 : 1;
    const OnParts<Operator> op = {on_floats};
#pragma unroll 1
    for (u32 pass = 0; pass < PASSES; pass++) {
      Floats<PARTS> floats[N / 2];
#pragma unroll
      for (u32 j = 0; j < N / 2; j++) floats[j] = op(widened<OPERATION, Format>(2 * j), widened<OPERATION, Format>(2 * j + 1));
      Levels<Floats<PARTS>, N / 2>{floats, shape.ways / 2}(op);
      if (OPERATION == SUM && shape.divisor) average(floats);
#pragma unroll
      for (u32 j = 0; j < N; j++) v[j] = PARTS == 1 ? Vector{v[j].y, v[j].z, v[j].w, 0} : Vector();
      if (PARTS == 1) EACH_RESULT(v[j].w = u32(narrow_four(Format(), with_one_nan(floats[j].parts[0], FLOAT32))))
      if (PARTS == 2) EACH_RESULT(v[j] = vector_of(narrow_four(Format(), floats[j].parts[0]), narrow_four(Format(), floats[j].parts[PARTS - 1])))
    }
  }

  template <class Format> INLINE void operator()(Format) const {
    if (operation == SUM || operation == AVG) fold<SUM, Format>(FloatSum());
    else if (operation == PREMULSUM) fold<PREMULSUM, Format>(FloatSum());
    else if (operation == PROD) fold<PROD, Format>(FloatProduct());
    else fold<MIN, Format>(FloatExtreme<u32>{u32(operation == MAX) << 31});
  }
};

#undef EACH_RESULT

template <u32 N> INLINE void fold_vectors(Vector (&v)[N], Shape shape, u32 type, u32 operation, const u64* factors) {
  if (is_narrow(type)) with_narrow_format(type, NarrowFold<N>{v, shape, operation, factors});
  else fold_plain(v, shape, type, operation, factors);
}

template <u32 N> struct Several {
  Vector v[N];
};

// The same, for a kernel that would otherwise hold it several times. Vectors past a run's sources may hold anything.
OUTLINE Several<WAYS / 2> folded(Several<WAYS> all, Shape shape, u32 type, u32 operation, const u64* factors) {
  if (shape.sources < shape.ways) fill_absent(all.v, shape, identity_of(type, operation));
  fold_vectors(all.v, shape, type, operation, factors);
  return Several<WAYS / 2>{{all.v[0], all.v[1], all.v[2], all.v[3]}};
}
