// The element types, and how floats are widened and rounded, with the same bits as on the host (docs/reduction.md).
//
// Floats use explicit .rn instructions, which no compiler may fuse.

// NCCL's codes, and then ours.
enum Type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, FLOAT8E4M3, FLOAT8E5M2, INT16, UINT16 };

INLINE bool is_float(u32 type) { return type >= FLOAT16 && type <= FLOAT8E5M2; }
INLINE bool is_signed(u32 type) { return type % 2 == 0; }
// In bytes. The table has a hexadecimal digit for each type, with the first type last.
INLINE u32 size_of(u32 type) { return u32(0x22112842884411ull >> 4 * type) % 16; }
INLINE bool is_narrow(u32 type) { return (1 << FLOAT16 | 1 << BFLOAT16 | 1 << FLOAT8E4M3 | 1 << FLOAT8E5M2) >> type & 1; }
// How often an element's size doubles in a partial result.
INLINE u32 widening_of(u32 type) { return is_narrow(type) ? 3 - size_of(type) : 0; }

INLINE float from_bits(u32 bits) { float x; asm("mov.b32 %0, %1;" : "=f"(x) : "r"(bits)); return x; }
INLINE double from_bits(u64 bits) { double x; asm("mov.b64 %0, %1;" : "=d"(x) : "l"(bits)); return x; }
INLINE u32 bits_of(float x) { u32 bits; asm("mov.b32 %0, %1;" : "=r"(bits) : "f"(x)); return bits; }
INLINE u64 bits_of(double x) { u64 bits; asm("mov.b64 %0, %1;" : "=l"(bits) : "d"(x)); return bits; }

#define FLOAT_OPERATION(name, Float, instruction, kind) \
  INLINE Float name(Float a, Float b) { Float c; asm(instruction " %0, %1, %2;" : "=" kind(c) : kind(a), kind(b)); return c; }
#define FLOAT_OPERATIONS(Float, type, kind)             \
  FLOAT_OPERATION(add, Float, "add.rn." type, kind)     \
  FLOAT_OPERATION(multiply, Float, "mul.rn." type, kind) \
  FLOAT_OPERATION(divide, Float, "div.rn." type, kind)
FLOAT_OPERATIONS(float, "f32", "f")
FLOAT_OPERATIONS(double, "f64", "d")
INLINE float multiply_add(float a, float b, float c) { float d; asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(d) : "f"(a), "f"(b), "f"(c)); return d; }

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
  static INLINE u64 narrow(float value) { return value != value ? 0x7FFF : round_off(bits_of(value), 16); }
};

template <u32 MANTISSA, u32 BIAS, u32 LARGEST> struct Float8 {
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

typedef Float8<3, 7, 0x7E> Float8E4M3;
typedef Float8<2, 15, 0x7B> Float8E5M2;

// The four elements in the low bytes of `bits`, as floats.
template <class Format> INLINE Vector widen_four(Format, u64 bits) {
  const u32 step = 8 * Format::SIZE;
  return Vector{bits_of(Format::widen(bits)), bits_of(Format::widen(bits >> step)), bits_of(Format::widen(bits >> 2 * step)), bits_of(Format::widen(bits >> 3 * step))};
}

template <class Format> INLINE u64 narrow_four(Format, Vector v) {
  const u32 step = 8 * Format::SIZE;
  return Format::narrow(from_bits(v.x)) | Format::narrow(from_bits(v.y)) << step | Format::narrow(from_bits(v.z)) << 2 * step | Format::narrow(from_bits(v.w)) << 3 * step;
}

#if __CUDA_ARCH__ >= 800
// From sm_80 on, one instruction rounds two floats to 16 bits, and makes any NaN 0x7FFF.
#define NARROW_FOUR(Format, pair)                                                                  \
  INLINE u64 narrow_four(Format, Vector v) {                                                       \
    u32 low, high;                                                                                 \
    asm("cvt.rn." pair ".f32 %0, %1, %2;" : "=r"(low) : "f"(from_bits(v.y)), "f"(from_bits(v.x)));  \
    asm("cvt.rn." pair ".f32 %0, %1, %2;" : "=r"(high) : "f"(from_bits(v.w)), "f"(from_bits(v.z))); \
    return join(low, high);                                                                        \
  }
NARROW_FOUR(Float16, "f16x2")
NARROW_FOUR(Bfloat16, "bf16x2")
#undef NARROW_FOUR
#endif

// The word of elements that the first two or four floats give.
template <class Format> INLINE u64 narrow_word(Format format, Vector v) { return narrow_four(format, v); }
INLINE u64 narrow_word(Float32, Vector v) { return Float32::narrow(from_bits(v.x)) | Float32::narrow(from_bits(v.y)) << 32; }

#if __CUDA_ARCH__ >= 900
// From sm_90 on, one instruction converts two 8-bit floats.
INLINE Vector widen_four(Float8E4M3, u64 bits) {
  u32 low, high;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(low) : "h"(u16(bits)));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(high) : "h"(u16(bits >> 16)));
  return widen_four(Float16(), join(low, high));
}

#define NARROW_FOUR(Format, pair)                                                                         \
  INLINE u64 narrow_four(Format, Vector v) {                                                              \
    u16 low, high;                                                                                        \
    asm("cvt.rn.satfinite." pair ".f32 %0, %1, %2;" : "=h"(low) : "f"(from_bits(v.y)), "f"(from_bits(v.x)));  \
    asm("cvt.rn.satfinite." pair ".f32 %0, %1, %2;" : "=h"(high) : "f"(from_bits(v.w)), "f"(from_bits(v.z))); \
    return u32(high) << 16 | low;                                                                         \
  }
NARROW_FOUR(Float8E4M3, "e4m3x2")
NARROW_FOUR(Float8E5M2, "e5m2x2")
#undef NARROW_FOUR
#endif

// Calls `visit` with the format of a float type that is narrower than its partial results.
template <class Visitor> INLINE void with_narrow_format(u32 type, const Visitor& visit) {
  if (type == BFLOAT16) visit(Bfloat16());
  else if (type == FLOAT16) visit(Float16());
  else if (type == FLOAT8E4M3) visit(Float8E4M3());
  else visit(Float8E5M2());
}

struct WidenFour {
  u64 bits;
  Vector& floats;
  template <class Format> INLINE void operator()(Format format) const { floats = widen_four(format, bits); }
};

struct NarrowFour {
  Vector floats;
  u64& bits;
  template <class Format> INLINE void operator()(Format format) const { bits = narrow_four(format, floats); }
};

INLINE Vector widen_four(u32 type, u64 bits) {
  Vector floats;
  with_narrow_format(type, WidenFour{bits, floats});
  return floats;
}

INLINE u64 narrow_four(u32 type, Vector floats) {
  u64 bits;
  with_narrow_format(type, NarrowFour{floats, bits});
  return bits;
}

template <class Word> INLINE Word with_one_nan(Word bits) { return from_bits(bits) != from_bits(bits) ? ~Word(0) >> 1 : bits; }

// Gives every NaN among a type's partial results the same bits. Call it before narrowing them.
INLINE Vector with_one_nan(Vector v, u32 type) {
  if (type == FLOAT64) return vector_of(with_one_nan(join(v.x, v.y)), with_one_nan(join(v.z, v.w)));
  return is_float(type) ? Vector{with_one_nan(v.x), with_one_nan(v.y), with_one_nan(v.z), with_one_nan(v.w)} : v;
}
