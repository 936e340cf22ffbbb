// The CPU's prelude to the kernels: the PTX instructions that they use, as functions.
//
// translate.py joins an instruction's modifiers to its name, passes its types as template arguments, and
// keeps its operands in order. If the compiler says that `ptx` has no such member, add it here.
#pragma once

#include <time.h>

#include "thread.h"

#define __device__
// Inlining everything would make the build several times as long.
#define always_inline

#define INSTRUCTION [[gnu::__always_inline__]] inline

namespace ptx {

using softgpu::at, softgpu::running, softgpu::u8, softgpu::u16, softgpu::u32, softgpu::u64;


// One of the destinations in braces.
template <class T> struct Register {
  T& value;
  INSTRUCTION Register(T& value) : value(value) {}
};

template <class T, size_t N> struct Vector {
  typedef T Type __attribute__((vector_size(sizeof(T) * N)));
};

INSTRUCTION u32 tid_x() { return running->index; }
INSTRUCTION u32 ntid_x() { return running->block_threads; }
INSTRUCTION u32 ctaid_x() { return running->block_index; }
INSTRUCTION u32 nctaid_x() { return running->grid_blocks; }

// Unlike the host's clock, as a GPU's is.
inline u64 globaltimer() {
  timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec - 12345678900;
}

// Moves and conversions.

template <class T, class To, class From> INSTRUCTION void mov(To& to, From from) { to = __builtin_bit_cast(To, from); }
template <class T> INSTRUCTION void mov(u64& to, const u32 (&from)[2]) { to = u64(from[1]) << 32 | from[0]; }
template <class T> INSTRUCTION void mov(const Register<u32> (&to)[2], u64 from) { to[0].value = u32(from), to[1].value = u32(from >> 32); }

template <class To, class From, class Result> INSTRUCTION void cvt(Result& to, From from) { to = __builtin_bit_cast(Result, To(from)); }

template <class From> INSTRUCTION void cvt_f16x2(u32& to, From high, From low) {
  const auto narrow = [](float value) -> u32 { return value != value ? 0x7FFF : __builtin_bit_cast(u16, _Float16(value)); };
  to = narrow(high) << 16 | narrow(low);
}

template <class From> INSTRUCTION void cvt_bf16x2(u32& to, From high, From low) {
  const auto narrow = [](float value) -> u32 {
    const u32 bits = __builtin_bit_cast(u32, value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  to = narrow(high) << 16 | narrow(low);
}

// Pairs of 8-bit floats. These search the values that there are, and so share no arithmetic with the kernels.

template <int MANTISSA> inline float magnitude_of(u32 code) {
  const int exponent = code >> MANTISSA, bias = (1 << (6 - MANTISSA)) - 1, fraction = code % (1 << MANTISSA);
  return __builtin_ldexpf(fraction + (exponent ? 1 << MANTISSA : 0), (exponent ? exponent : 1) - bias - MANTISSA);
}

template <int MANTISSA> inline u32 saturated(float value) {
  if (value != value) return 0x7F;
  const u32 largest = MANTISSA == 3 ? 0x7E : 0x7B;
  const float magnitude = __builtin_fabsf(value);
  u32 code = 0;
  for (u32 step = 64; step; step /= 2)
    if (code + step <= largest && magnitude_of<MANTISSA>(code + step) <= magnitude) code += step;
  const float middle = (magnitude_of<MANTISSA>(code) + magnitude_of<MANTISSA>(code + 1)) / 2;
  code += code < largest && (magnitude > middle || (magnitude == middle && code % 2));
  return code | u32(__builtin_signbit(value) != 0) << 7;
}

template <class From> INSTRUCTION void cvt_satfinite_e4m3x2(u16& to, From high, From low) { to = saturated<3>(high) << 8 | saturated<3>(low); }
template <class From> INSTRUCTION void cvt_satfinite_e5m2x2(u16& to, From high, From low) { to = saturated<2>(high) << 8 | saturated<2>(low); }

inline void cvt_f16x2_e4m3x2(u32& to, u16 from) {
  const auto widen = [](u32 code) -> u32 {
    return code % 128 == 0x7F ? 0x7FFF : __builtin_bit_cast(u16, _Float16(magnitude_of<3>(code % 128))) | code / 128 << 15;
  };
  to = widen(from >> 8) << 16 | widen(from & 0xFF);
}

// Arithmetic and logic.

template <class T> INSTRUCTION void add(T& to, T a, T b) { to = a + b; }
template <class T> INSTRUCTION void mul(T& to, T a, T b) { to = a * b; }
template <class T> INSTRUCTION void fma(T& to, T a, T b, T c) { to = __builtin_fmaf(a, b, c); }
template <class T> INSTRUCTION void div(T& to, T a, T b) { to = a / b; }
template <class T> INSTRUCTION void min_NaN(T& to, T a, T b) { to = a != a || b != b ? __builtin_nanf("") : a < b || (a == b && __builtin_signbit(a)) ? a : b; }
template <class T> INSTRUCTION void setp_ne(bool& to, T a, T b) { to = a != b; }
template <class T> INSTRUCTION void selp(T& to, T yes, T no, bool which) { to = which ? yes : no; }
template <class T> INSTRUCTION void bfind(u32& to, u32 bits) { to = bits ? 31 - __builtin_clz(bits) : ~0u; }

template <class T> INSTRUCTION void prmt(u32& to, u32 low, u32 high, u32 selectors) {
  const u64 bytes = u64(high) << 32 | low;
  const auto pick = [&](u32 selector) -> u32 {
    const u8 byte = bytes >> 8 * (selector & 7);
    return selector & 8 ? byte >> 7 ? 0xFF : 0 : byte;
  };
  to = pick(selectors) | pick(selectors >> 4) << 8 | pick(selectors >> 8) << 16 | pick(selectors >> 12) << 24;
}

// Memory. Every access is one of the CPU's, and they happen in the program's order.

template <class T, class To> INSTRUCTION void ld(To& to, u64 address) { to = *static_cast<volatile T*>(at<T>(address)); }
template <class T> INSTRUCTION void st(u64 address, T value) { *static_cast<volatile T*>(at<T>(address)) = value; }

template <class T, size_t N> INSTRUCTION void ld(const Register<T> (&to)[N], u64 address) {
  typename Vector<T, N>::Type vector;
  ld<decltype(vector)>(vector, address);
#pragma GCC unroll 4
  for (size_t i = 0; i < N; i++) to[i].value = vector[i];
}

template <class T, size_t N> INSTRUCTION void st(u64 address, const T (&from)[N]) {
  typename Vector<T, N>::Type vector = {};
#pragma GCC unroll 4
  for (size_t i = 0; i < N; i++) vector[i] = from[i];
  st(address, vector);
}

template <class T, class To> INSTRUCTION void ld_volatile(To& to, u64 address) {
  ld<T>(to, address);
  __atomic_thread_fence(__ATOMIC_ACQUIRE);
  softgpu::observe(address, to);
}

template <class T, size_t N> INSTRUCTION void ld_volatile(const Register<T> (&to)[N], u64 address) {
  ld<T>(to, address);
  __atomic_thread_fence(__ATOMIC_ACQUIRE);
  softgpu::observe(address, to[0].value + 3 * to[N - 1].value);
}

template <class T> INSTRUCTION void st_volatile(u64 address, T value) { __atomic_thread_fence(__ATOMIC_RELEASE), st<T>(address, value); }
template <class T, size_t N> INSTRUCTION void st_volatile(u64 address, const T (&from)[N]) { __atomic_thread_fence(__ATOMIC_RELEASE), st<T>(address, from); }
template <class T> INSTRUCTION void atom_add(T& before, u64 address, T value) { before = __atomic_fetch_add(at<T>(address), value, __ATOMIC_SEQ_CST); }
// A block's threads take turns, and its shared memory is the double's own.
template <class T> INSTRUCTION void cvta_to_shared(T& to, T from) { to = from; }
template <class T> INSTRUCTION void atom_shared_add(T& before, u64 address, T value) { before = *(T*)address, *(T*)address += value; }

template <class T> INSTRUCTION void red_add(u64 address, T value) { __atomic_fetch_add(at<T>(address), value, __ATOMIC_RELAXED); }

// Ordering.

INSTRUCTION void membar() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
INSTRUCTION void fence_acq_rel() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
template <class T> INSTRUCTION void bar_red_or(bool& any, u32 number, u32 threads, bool yes) { any = softgpu::barrier(number, threads, yes); }

// No kernel starts before the one ahead of it has ended.
INSTRUCTION void griddepcontrol_wait() {}
INSTRUCTION void griddepcontrol_launch_dependents() {}

}  // namespace ptx

#undef INSTRUCTION
