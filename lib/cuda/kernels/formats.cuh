// The twelve element types and the operators, with the same bits as the host's (docs/reduction.md).
//
// A format says how an element's bits become a Value, and how a Value is divided and rounded back.
// Floats use explicit .rn instructions, which no compiler may fuse.

enum Operation { SUM, PROD, MAX, MIN, AVG, PREMULSUM };

INLINE float from_bits(u32 bits) { float x; asm("mov.b32 %0, %1;" : "=f"(x) : "r"(bits)); return x; }
INLINE double from_bits(u64 bits) { double x; asm("mov.b64 %0, %1;" : "=d"(x) : "l"(bits)); return x; }
INLINE u32 bits_of(float x) { u32 bits; asm("mov.b32 %0, %1;" : "=r"(bits) : "f"(x)); return bits; }
INLINE u64 bits_of(double x) { u64 bits; asm("mov.b64 %0, %1;" : "=l"(bits) : "d"(x)); return bits; }

#define FLOAT_OPERATION(name, Float, instruction, kind) \
  INLINE Float name(Float a, Float b) { Float c; asm(instruction " %0, %1, %2;" : "=" kind(c) : kind(a), kind(b)); return c; }
// Equal values differ at most in the sign of zero, which the bits settle. A NaN on either side wins.
#define FLOAT_OPERATIONS(Float, type, kind)                                                                       \
  FLOAT_OPERATION(add, Float, "add.rn." type, kind)                                                               \
  FLOAT_OPERATION(multiply, Float, "mul.rn." type, kind)                                                          \
  FLOAT_OPERATION(divide, Float, "div.rn." type, kind)                                                            \
  INLINE Float larger(Float a, Float b) { return a == b ? from_bits(bits_of(a) & bits_of(b)) : a > b || a != a ? a : b; } \
  INLINE Float smaller(Float a, Float b) { return a == b ? from_bits(bits_of(a) | bits_of(b)) : a < b || a != a ? a : b; }
FLOAT_OPERATIONS(float, "f32", "f")
FLOAT_OPERATIONS(double, "f64", "d")

#define INTEGER_OPERATIONS(Integer, Unsigned)                                                   \
  INLINE Integer add(Integer a, Integer b) { return Integer(Unsigned(a) + Unsigned(b)); }       \
  INLINE Integer multiply(Integer a, Integer b) { return Integer(Unsigned(a) * Unsigned(b)); }  \
  INLINE Integer divide(Integer a, Integer b) { return a / b; }                                 \
  INLINE Integer larger(Integer a, Integer b) { return a > b ? a : b; }                         \
  INLINE Integer smaller(Integer a, Integer b) { return a < b ? a : b; }
INTEGER_OPERATIONS(i32, u32)
INTEGER_OPERATIONS(u32, u32)
INTEGER_OPERATIONS(i64, u64)
INTEGER_OPERATIONS(u64, u64)

template <class Value> INLINE Value combine(u32 operation, Value a, Value b) {
  switch (operation) {
    case PROD: return multiply(a, b);
    case MAX: return larger(a, b);
    case MIN: return smaller(a, b);
    default: return add(a, b);
  }
}

template <class Element, class Wide> struct Integer {
  typedef Wide Value;
  typedef Integer Partial;
  static const u32 SIZE = sizeof(Element);
  static INLINE Value widen(u64 bits) { return Element(bits); }
  static INLINE Value average(Value sum, u32 ranks) { return divide(Value(Element(sum)), Value(ranks)); }
  static INLINE u64 narrow(Value value) { return u64(value) & ~0ull >> (64 - 8 * SIZE); }
};

template <class Float, class Bits> struct Ieee {
  typedef Float Value;
  typedef Ieee Partial;
  static const u32 SIZE = sizeof(Float);
  static INLINE Value widen(u64 bits) { return from_bits(Bits(bits)); }
  static INLINE Value average(Value sum, u32 ranks) { return divide(sum, Value(ranks)); }
  static INLINE u64 narrow(Value value) { return value != value ? ~Bits(0) >> 1 : bits_of(value); }
};
typedef Ieee<float, u32> Float32;

// The narrow floats take their Value, Partial and average from Float32.
struct Float16 : Float32 {
  static const u32 SIZE = 2;
  static INLINE float widen(u64 bits) {
    float value;
    asm("{ .reg .f16 h; mov.b16 h, %1; cvt.f32.f16 %0, h; }" : "=f"(value) : "h"(u16(bits)));
    return value;
  }
  static INLINE u64 narrow(float value) {
    u16 bits;
    asm("{ .reg .f16 h; cvt.rn.f16.f32 h, %1; mov.b16 %0, h; }" : "=h"(bits) : "f"(value));
    return value != value ? 0x7FFF : bits;
  }
};

// Drops the low bits of a word, rounding to nearest and ties to even.
INLINE u32 round_off(u32 bits, u32 dropped) { return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped; }

struct Bfloat16 : Float32 {
  static const u32 SIZE = 2;
  static INLINE float widen(u64 bits) { return from_bits(u32(bits) << 16); }
  static INLINE u64 narrow(float value) {
#if __CUDA_ARCH__ >= 800
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    return value != value ? 0x7FFF : round_off(bits_of(value), 16);
#endif
  }
};

template <u32 MANTISSA, u32 BIAS, u32 LARGEST> struct Float8 : Float32 {
  static const u32 SIZE = 1;
  static INLINE float widen(u64 bits) {
    if (MANTISSA == 2) return Float16::widen(bits << 8);
    const u32 magnitude = u32(bits) & 0x7F, sign = (u32(bits) & 0x80) << 24;
    if (magnitude == 0x7F) return from_bits(0x7FFFFFFFu);
    return multiply(from_bits(sign | magnitude << (23 - MANTISSA)), from_bits((254 - BIAS) << 23));
  }
  static INLINE u64 narrow(float value) {
    const u32 magnitude = bits_of(value) & 0x7FFFFFFF, rebias = (127 - BIAS) << 23;
    // Adding a power of two whose last place is the smallest subnormal rounds to a whole number of those.
    const u32 carrier = (151 - BIAS - MANTISSA) << 23;
    const u32 rounded = magnitude < rebias + (1 << 23) ? bits_of(add(from_bits(magnitude), from_bits(carrier))) - carrier
                                                       : round_off(magnitude - rebias, 23 - MANTISSA);
    return value != value ? 0x7F : (bits_of(value) >> 24 & 0x80) | least(rounded, u32(LARGEST));
  }
};

// Runs `visitor.visit<Format>()` for the format with NCCL's code `data_type`.
template <class Visitor> INLINE void with_format(u32 data_type, Visitor& visitor) {
  switch (data_type) {
    case 0: return visitor.template visit<Integer<i8, i32> >();
    case 1: return visitor.template visit<Integer<u8, u32> >();
    case 2: return visitor.template visit<Integer<i32, i32> >();
    case 3: return visitor.template visit<Integer<u32, u32> >();
    case 4: return visitor.template visit<Integer<i64, i64> >();
    case 5: return visitor.template visit<Integer<u64, u64> >();
    case 6: return visitor.template visit<Float16>();
    case 7: return visitor.template visit<Float32>();
    case 8: return visitor.template visit<Ieee<double, u64> >();
    case 9: return visitor.template visit<Bfloat16>();
    case 10: return visitor.template visit<Float8<3, 7, 0x7E> >();
    default: return visitor.template visit<Float8<2, 15, 0x7B> >();
  }
}
enum { TYPE_FLOAT16 = 6, TYPE_FLOAT32 = 7, TYPE_BFLOAT16 = 9 };
