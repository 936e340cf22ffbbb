// The twelve element types and the operators, with the same bits as the host's (docs/reduction.md).
//
// A format says how an element's bits become a Value, and how a Value is rounded back. The twelve
// fall into three families, which take the format at run time: the driver compiles this code at a
// program's start, and twelve copies of every loop would cost it seconds.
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

struct Float32 {
  static const u32 SIZE = 4;
  static INLINE float widen(u64 bits) { return from_bits(u32(bits)); }
  static INLINE u64 narrow(float value) { return value != value ? 0x7FFFFFFF : bits_of(value); }
};

struct Float16 {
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

struct Bfloat16 {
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

template <u32 MANTISSA, u32 BIAS, u32 LARGEST> struct Float8 {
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

typedef Float8<3, 7, 0x7E> Float8E4M3;
typedef Float8<2, 15, 0x7B> Float8E5M2;

// NCCL's codes.
enum Type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, FLOAT8E4M3, FLOAT8E5M2 };

template <class Float> INLINE Float combine_floats(u32 operation, Float a, Float b) {
  return operation == PROD ? multiply(a, b) : operation == MAX ? larger(a, b) : operation == MIN ? smaller(a, b) : add(a, b);
}

// Every family has `size()`, `partial()` for the format of its partial results, and the methods below.
struct Integers {
  typedef u64 Value;  // Extended to 64 bits as the type's sign says.
  u32 type;

  INLINE u32 size() const { return type < INT32 ? 1 : type < INT64 ? 4 : 8; }
  INLINE Integers partial() const { return *this; }
  INLINE bool is_signed() const { return type % 2 == 0; }
  INLINE u32 unused_bits() const { return 64 - 8 * size(); }
  INLINE u64 widen(u64 bits) const { return is_signed() ? u64(i64(bits << unused_bits()) >> unused_bits()) : narrow(bits); }
  INLINE u64 narrow(u64 value) const { return value << unused_bits() >> unused_bits(); }

  INLINE u64 combine(u32 operation, u64 a, u64 b) const {
    const bool less = is_signed() ? i64(a) < i64(b) : a < b;
    return operation == PROD ? a * b : operation == MAX ? (less ? b : a) : operation == MIN ? (less ? a : b) : a + b;
  }

  INLINE u64 average(u64 sum, u32 ranks) const {
    const u64 wrapped = widen(sum);
    const bool negative = is_signed() && i64(wrapped) < 0;
    const u64 quotient = (negative ? -wrapped : wrapped) / ranks;
    return negative ? -quotient : quotient;
  }
};

struct Floats {
  typedef float Value;
  u32 type;

  INLINE u32 size() const { return type == FLOAT32 ? 4 : type < FLOAT8E4M3 ? 2 : 1; }
  INLINE Floats partial() const { return Floats{FLOAT32}; }
  INLINE float combine(u32 operation, float a, float b) const { return combine_floats(operation, a, b); }
  INLINE float average(float sum, u32 ranks) const { return divide(sum, float(ranks)); }

#define BY_FORMAT(call)                                                                   \
  type == FLOAT32 ? Float32::call : type == BFLOAT16 ? Bfloat16::call : type == FLOAT16 ? Float16::call \
      : type == FLOAT8E4M3 ? Float8E4M3::call : Float8E5M2::call
  INLINE float widen(u64 bits) const { return BY_FORMAT(widen(bits)); }
  INLINE u64 narrow(float value) const { return BY_FORMAT(narrow(value)); }
};

struct Doubles {
  typedef double Value;

  INLINE u32 size() const { return 8; }
  INLINE Doubles partial() const { return *this; }
  INLINE double combine(u32 operation, double a, double b) const { return combine_floats(operation, a, b); }
  INLINE double average(double sum, u32 ranks) const { return divide(sum, double(ranks)); }
  INLINE double widen(u64 bits) const { return from_bits(bits); }
  INLINE u64 narrow(double value) const { return value != value ? ~0ull >> 1 : bits_of(value); }
};

// Runs `visitor.visit(format)` for the type with this code.
template <class Visitor> INLINE void with_format(u32 type, const Visitor& visitor) {
  if (type < FLOAT16) visitor.visit(Integers{type});
  else if (type == FLOAT64) visitor.visit(Doubles());
  else visitor.visit(Floats{type});
}
