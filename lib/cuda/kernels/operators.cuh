// The operators on vectors of partial results, with the same bits as the host's (docs/reduction.md).
//
// A partial result is an element of the call's type, or a float where that type is a narrower float.
// Integers of 8 and 16 bits share their code, and take their width as masks at run time: the driver
// may have to compile all this at a program's start.

// NCCL's codes, and then ours.
enum Operation { SUM, PROD, MAX, MIN, AVG, PREMULSUM, BIT_AND, BIT_OR, BIT_XOR };

// Where the integers lie in a 32-bit word.
struct Packing {
  u32 bits;

  INLINE u32 mask() const { return ~0u >> (32 - bits); }
  INLINE u32 signs() const { return bits == 8 ? 0x80808080 : 0x80008000; }
};

// Each operator takes two words: of 32 bits, or of 64 where its elements are that wide.

struct PackedSum {
  u32 signs;
  INLINE u32 operator()(u32 a, u32 b) const { return ((a & ~signs) + (b & ~signs)) ^ ((a ^ b) & signs); }
};

template <u32 BITS> struct PackedProduct {
  INLINE u32 operator()(u32 a, u32 b) const {
    u32 product = 0;
#pragma unroll
    for (u32 shift = 0; shift < 32; shift += BITS) {
      const u32 place = ~0u >> (32 - BITS) << shift;
      product |= (a >> shift) * (b & place) & place;
    }
    return product;
  }
};

// Picks the element that is smaller, as an unsigned number, once the bits of `flip` are inverted.
struct PackedExtreme {
  Packing packing;
  u32 flip;

  INLINE u32 operator()(u32 a, u32 b) const {
    const u32 signs = packing.signs(), x = a ^ flip, y = b ^ flip;
    const u32 low_bits_at_least = (x | signs) - (y & ~signs);
    const u32 at_least = ((x & ~y) | (~(x ^ y) & low_bits_at_least)) & signs;
    const u32 takes_b = (at_least >> (packing.bits - 1)) * packing.mask();
    return (b & takes_b) | (a & ~takes_b);
  }
};

struct Bitwise {
  u32 both, one;  // What a bit of the result is where both operands have it, and where one has.
  INLINE u32 operator()(u32 a, u32 b) const { return (a & b & both) | ((a ^ b) & one); }
};

struct WholeSum {
  template <class Word> INLINE Word operator()(Word a, Word b) const { return a + b; }
};

struct LongProduct {
  INLINE u64 operator()(u64 a, u64 b) const { return a * b; }
};

template <class Word> struct WholeExtreme {
  Word flip;
  INLINE Word operator()(Word a, Word b) const { return (a ^ flip) < (b ^ flip) ? a : b; }
};

struct FloatSum {
  template <class Word> INLINE Word operator()(Word a, Word b) const { return bits_of(add(from_bits(a), from_bits(b))); }
};

struct FloatProduct {
  template <class Word> INLINE Word operator()(Word a, Word b) const { return bits_of(multiply(from_bits(a), from_bits(b))); }
};

// The minimum, or with the sign bit as `flip` the maximum. Equal values differ at most in the sign of
// zero, which their bits settle. A NaN on either side wins.
template <class Word> struct FloatExtreme {
  Word flip;

  INLINE Word operator()(Word a, Word b) const {
    const Word x = a ^ flip, y = b ^ flip;
    const bool keeps_a = from_bits(x) < from_bits(y) || from_bits(x) != from_bits(x);
    return from_bits(x) == from_bits(y) ? (x | y) ^ flip : keeps_a ? a : b;
  }
};

#if __CUDA_ARCH__ >= 800
template <> INLINE u32 FloatExtreme<u32>::operator()(u32 a, u32 b) const {
  float lesser;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(lesser) : "f"(from_bits(a ^ flip)), "f"(from_bits(b ^ flip)));
  return bits_of(lesser) ^ flip;
}
#endif

template <class Operator> struct OnWords {
  Operator op;
  INLINE Vector operator()(Vector a, Vector b) const { return Vector{op(a.x, b.x), op(a.y, b.y), op(a.z, b.z), op(a.w, b.w)}; }
};

template <class Operator> struct OnLongWords {
  Operator op;
  INLINE Vector operator()(Vector a, Vector b) const { return vector_of(op(join(a.x, a.y), join(b.x, b.y)), op(join(a.z, a.w), join(b.z, b.w))); }
};

template <class Operator> INLINE OnWords<Operator> on_words(Operator op) { return OnWords<Operator>{op}; }
template <class Operator> INLINE OnLongWords<Operator> on_long_words(Operator op) { return OnLongWords<Operator>{op}; }

template <class Visitor> INLINE void with_product(u32 type, const Visitor& visit) {
  if (type == FLOAT64) visit(on_long_words(FloatProduct()));
  else if (is_float(type)) visit(on_words(FloatProduct()));
  else if (size_of(type) == 8) visit(on_long_words(LongProduct()));
  else if (size_of(type) == 4) visit(on_words(PackedProduct<32>()));
  else if (size_of(type) == 2) visit(on_words(PackedProduct<16>()));
  else visit(on_words(PackedProduct<8>()));
}

// Calls `visit` with the function that combines two vectors of this type's partial results.
template <class Visitor> INLINE void with_operator(u32 type, u32 operation, const Visitor& visit) {
  const bool picks = operation == MAX || operation == MIN;
  const u64 sign = 1ull << 63, reversed = operation == MAX ? ~0ull : 0;
  const Packing packing = {8 * size_of(type)};
  if (operation == PROD) {
    with_product(type, visit);
  } else if (type == FLOAT64) {
    if (picks) visit(on_long_words(FloatExtreme<u64>{reversed & sign}));
    else visit(on_long_words(FloatSum()));
  } else if (is_float(type)) {
    if (picks) visit(on_words(FloatExtreme<u32>{u32((reversed & sign) >> 32)}));
    else visit(on_words(FloatSum()));
  } else if (operation >= BIT_AND) {
    visit(on_words(Bitwise{operation == BIT_XOR ? 0 : ~0u, operation == BIT_AND ? 0 : ~0u}));
  } else if (size_of(type) == 8) {
    if (picks) visit(on_long_words(WholeExtreme<u64>{reversed ^ (is_signed(type) ? sign : 0)}));
    else visit(on_long_words(WholeSum()));
  } else if (size_of(type) == 4) {
    if (picks) visit(on_words(WholeExtreme<u32>{u32(reversed) ^ u32(is_signed(type)) << 31}));
    else visit(on_words(WholeSum()));
  } else {
    if (picks) visit(on_words(PackedExtreme{packing, u32(reversed) ^ (is_signed(type) ? packing.signs() : 0)}));
    else visit(on_words(PackedSum{packing.signs()}));
  }
}

struct Multiplication {
  Vector& values;
  Vector factors;
  template <class Operator> INLINE void operator()(Operator op) const { values = op(values, factors); }
};

// A word full of copies of its lowest `bits`.
INLINE u64 repeated(u64 word, u32 bits) {
#pragma unroll 1
  for (; bits < 64; bits *= 2) word |= word << bits;
  return word;
}

// The multiplier, as a word full of partial results.
OUTLINE u64 factor_of(u64 scalar, u64 scalar_at, u32 type) {
  const u32 bytes = size_of(type);
  const u64 word = (scalar_at ? load_bytes(scalar_at, bytes) : scalar) & ~0ull >> (64 - 8 * bytes);
  return widening_of(type) ? repeated(widen_four(type, word).x, 32) : repeated(word, 8 * bytes);
}

// To hand on a structure from a kernel's arguments, clang would copy them all to the stack.
INLINE u64 factor_of(const Reduction& reduction) { return factor_of(reduction.scalar, reduction.scalar_at, reduction.data_type); }

// A word full of the element that leaves every other as it is. For sums of floats that is -0.
OUTLINE u64 identity_of(u32 type, u32 operation) {
  const u32 bits = 8 * size_of(type);
  const u64 sign = 1ull << 63, flip = operation == MAX ? ~0ull : 0;
  const bool picks = operation == MAX || operation == MIN;
  u64 top;
  if (is_float(type)) {
    const u64 largest = u64(type == FLOAT64 ? 0x7FF0 : type == FLOAT8E4M3 ? 0x7E00 : type == FLOAT32 || type == BFLOAT16 ? 0x7F80 : 0x7C00) << 48;
    top = picks ? largest | (flip & sign) : operation != PROD ? sign : type == FLOAT8E4M3 ? 0x38ull << 56 : largest & ~(sign >> 1);
  } else {
    top = picks ? ~flip ^ (is_signed(type) ? sign : 0) : operation == PROD ? sign >> (bits - 1) : operation == BIT_AND ? ~0ull : 0;
  }
  return repeated(top >> (64 - bits), bits);
}

// The multiplier that stands in for a rank that is not there.
INLINE u64 neutral_factor(u32 type) { return identity_of(widening_of(type) ? u32(FLOAT32) : type, PROD); }

// `factor` is such a word.
OUTLINE Vector multiplied(Vector values, u64 factor, u32 type) {
  with_product(type, Multiplication{values, vector_of(factor, factor)});
  return values;
}

// Divides an integer whose sign is the top one of `bits`, truncating toward zero.
template <class Word, class Divide> INLINE Word quotient(Word value, u32 bits, bool is_signed, Divide divide) {
  const Word mask = ~Word(0) >> (8 * sizeof(Word) - bits);
  const bool negative = is_signed && (value >> (bits - 1) & 1);
  const Word magnitude = divide((negative ? -value : value) & mask);
  return (negative ? -magnitude : magnitude) & mask;
}

struct Division {
  u32 divisor;
  template <class Word> INLINE Word operator()(Word value) const { return divisor & (divisor - 1) ? value / divisor : value >> highest_bit(divisor); }
};

// Exact for values and divisors of up to 16 bits, if `inverse` is (2^32 - 1) / divisor.
struct ShortDivision {
  u32 inverse;
  INLINE u32 operator()(u32 value) const { return u32((u64(value) * inverse + value) >> 32); }
};

template <u32 BITS, class Divide> INLINE u64 quotients(u64 word, bool is_signed, Divide divide) {
  u64 results = 0;
#pragma unroll
  for (u32 shift = 0; shift < 64; shift += BITS) results |= u64(quotient(u32(word >> shift), BITS, is_signed, divide)) << shift;
  return results;
}

// A word of partial results, each divided by the number of ranks.
OUTLINE u64 averaged(u64 sums, u32 ranks, u32 type) {
  if (type == FLOAT64) return bits_of(divide(from_bits(sums), double(ranks)));
  if (is_float(type)) return join(bits_of(divide(from_bits(u32(sums)), float(ranks))), bits_of(divide(from_bits(u32(sums >> 32)), float(ranks))));
  if (size_of(type) == 8) return quotient(sums, 64, is_signed(type), Division{ranks});
  if (size_of(type) == 4) return quotients<32>(sums, is_signed(type), Division{ranks});
  const ShortDivision divide = {Division{ranks}(~0u)};
  return size_of(type) == 2 ? quotients<16>(sums, is_signed(type), divide) : quotients<8>(sums, is_signed(type), divide);
}

OUTLINE Vector averaged(Vector sums, u32 ranks, u32 type) { return vector_of(averaged(join(sums.x, sums.y), ranks, type), averaged(join(sums.z, sums.w), ranks, type)); }
