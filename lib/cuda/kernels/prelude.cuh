// What CUDA's headers would give, and the few instructions that the kernels need by name.

#ifndef __global__
#ifndef __CUDACC_RTC__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#endif
#endif
#define INLINE __device__ inline __attribute__((always_inline))
#define OUTLINE __device__ __attribute__((noinline))

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef int i32;
typedef long long i64;

// Sixteen bytes: the most that one thread moves with one instruction.
struct Vector {
  u32 x, y, z, w;
};

INLINE u64 join(u32 low, u32 high) { return u64(high) << 32 | low; }
INLINE Vector vector_of(u64 low, u64 high) {
  const Vector v = {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
  return v;
}
template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }

#define REGISTER(name, source) \
  INLINE u32 name() { u32 value; asm("mov.u32 %0, %%" source ";" : "=r"(value)); return value; }
REGISTER(thread_index, "tid.x")
REGISTER(block_threads, "ntid.x")
REGISTER(block_index, "ctaid.x")
REGISTER(grid_blocks, "nctaid.x")

INLINE void fence_system() { asm volatile("membar.sys;" ::: "memory"); }
// Enough to order data before its flag, and cheaper where it exists, as it need not be ordered with other fences.
INLINE void fence_release() {
#if __CUDA_ARCH__ >= 700
  asm volatile("fence.acq_rel.sys;" ::: "memory");
#else
  fence_system();
#endif
}
INLINE void fence_device() { asm volatile("membar.gl;" ::: "memory"); }

// From sm_90 on, a kernel may be launched to start while the one before it ends. It must call this
// before it touches memory.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start early. It takes room on the GPU that peers' kernels may need, so a large
// kernel calls this only when they are known to be running.
INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A barrier for `threads` threads that tells each whether any of them said yes.
INLINE bool any_at_barrier(u32 barrier, u32 threads, bool yes) {
  u32 any;
  asm volatile("{ .reg .pred p, q; setp.ne.u32 p, %1, 0; bar.red.or.pred q, %2, %3, p; selp.u32 %0, 1, 0, q; }"
               : "=r"(any) : "r"(u32(yes)), "r"(barrier), "r"(threads) : "memory");
  return any != 0;
}
INLINE bool any_in_block(bool yes) { return any_at_barrier(0, block_threads(), yes); }

// Keeps a compiler from working out before a loop what follows from `value`. That takes registers, and what all
// threads spill does not fit the cache.
INLINE u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

INLINE u32 highest_bit(u32 bits) {
  u32 position;
  asm("bfind.u32 %0, %1;" : "=r"(position) : "r"(bits));
  return position;
}

// The four bytes that start `shift` bytes into two adjacent words.
INLINE u32 splice(u32 low, u32 high, u32 shift) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(0x3210 + 0x1111 * shift));
  return bytes;
}

INLINE u32 atomic_add(u64 address, u32 value) {
  u32 before;
  asm volatile("atom.global.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(address), "r"(value) : "memory");
  return before;
}

// Adds 1 to a count in shared memory, and gives what it was.
INLINE u32 count_in_block(u32& count) {
  u32 before;
  asm volatile("{ .reg .u64 at; cvta.to.shared.u64 at, %1; atom.shared.add.u32 %0, [at], %2; }" : "=r"(before) : "l"(u64(&count)), "r"(1) : "memory");
  return before;
}

INLINE void add64(u64 address, u64 value) { asm volatile("red.global.add.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory"); }

// Nanoseconds. GPUs before Hopper advance it about once a microsecond.
INLINE u64 now() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Volatile accesses.
INLINE u32 load8(u64 address) {
  u32 value;
  asm volatile("ld.volatile.global.u8 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}
INLINE u32 load16(u64 address) {
  u32 value;
  asm volatile("ld.volatile.global.u16 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}
INLINE u32 load32(u64 address) {
  u32 value;
  asm volatile("ld.volatile.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}
INLINE void store8(u64 address, u32 value) {
  asm volatile("st.volatile.global.u8 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}
INLINE void store32(u64 address, u32 value) {
  asm volatile("st.volatile.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}
INLINE u64 load64(u64 address) {
  u64 value;
  asm volatile("ld.volatile.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}
INLINE void store64(u64 address, u64 value) {
  asm volatile("st.volatile.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// PTX takes a vector access for separate accesses to its elements. Data and its flag share eight bytes, so
// the elements here must be that wide.
INLINE Vector load128(u64 address) {
  Vector v;
  asm volatile("{ .reg .b64 a, b; ld.volatile.global.v2.b64 {a, b}, [%4]; mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b; }"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address) : "memory");
  return v;
}
INLINE void store128(u64 address, Vector v) {
  asm volatile("{ .reg .b64 a, b; mov.b64 a, {%1, %2}; mov.b64 b, {%3, %4}; st.volatile.global.v2.b64 [%0], {a, b}; }"
               ::"l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

#define VECTOR_LOAD(name, instruction)                                                       \
  INLINE Vector name(u64 address) {                                                          \
    Vector v;                                                                                \
    asm volatile(instruction ".v4.u32 {%0, %1, %2, %3}, [%4];"                               \
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address) : "memory");    \
    return v;                                                                                \
  }
#define VECTOR_STORE(name, instruction)                                                      \
  INLINE void name(u64 address, Vector v) {                                                  \
    asm volatile(instruction ".v4.u32 [%0], {%1, %2, %3, %4};"                               \
                 ::"l"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");         \
  }
// For the rank's own buffers.
VECTOR_LOAD(load128_cached, "ld.global")
// The same, but the lines are the first to leave the cache.
VECTOR_LOAD(load128_streaming, "ld.global.cs")
VECTOR_STORE(store128_streaming, "st.global.cs")
// For data that a fence and a header will publish.
VECTOR_STORE(store128_plain, "st.global")

// Single bytes of the rank's own buffers.
INLINE void store8_plain(u64 address, u32 value) { asm volatile("st.global.u8 [%0], %1;" ::"l"(address), "r"(value) : "memory"); }

// Up to 8 bytes at any address, as a little-endian word.
OUTLINE u64 load_bytes(u64 address, u32 bytes) {
  if ((u32(address) | bytes) % 4 == 0) return join(load32(address), bytes == 8 ? load32(address + 4) : 0);
  u64 word = 0;
#pragma unroll
  for (u32 i = 0; i < 8; i++)
    if (i < bytes) word |= u64(load8(address + i)) << 8 * i;
  return word;
}

OUTLINE void store_bytes(u64 address, u32 bytes, u64 word) {
  const u32 misfit = u32(address) | bytes;
  const u32 step = misfit % 4 == 0 ? 4 : misfit % 2 == 0 ? 2 : 1;
#pragma unroll 1
  for (u32 i = 0; i < bytes; i += step, word >>= 8 * step) {
    if (step == 4) *(u32*)(address + i) = u32(word);
    else if (step == 2) *(u16*)(address + i) = u16(word);
    else *(u8*)(address + i) = u8(word);
  }
}

// Up to 16 bytes at any address.
OUTLINE Vector load_misaligned(u64 address, u32 bytes) {
  return vector_of(load_bytes(address, least(bytes, 8u)), bytes > 8 ? load_bytes(address + 8, least(bytes - 8, 8u)) : 0);
}

OUTLINE void store_misaligned(u64 address, u32 bytes, Vector v) {
  if (bytes >= 16) {
    // As few aligned pieces as there can be: one for each bit of the bytes before the next boundary, and of those after it.
    u64 low = join(v.x, v.y), high = join(v.z, v.w);
    const u32 head = -u32(address) % 8, tail = 8 - head;
    if (head & 1) *(u8*)address = u8(low);
    if (head & 2) *(u16*)(address + (head & 1)) = u16(low >> 8 * (head & 1));
    if (head & 4) *(u32*)(address + (head & 3)) = u32(low >> 8 * (head & 3));
    if (head) low = low >> 8 * head | high << 8 * tail, high >>= 8 * head;
    *(u64*)(address += head) = low;
    if (tail & 8) *(u64*)(address + 8) = high;
    if (tail & 4) *(u32*)(address + 8) = u32(high);
    if (tail & 2) *(u16*)(address + 8 + (tail & 4)) = u16(high >> 8 * (tail & 4));
    if (tail & 1) *(u8*)(address + 8 + (tail & 6)) = u8(high >> 8 * (tail & 6));
    return;
  }
  store_bytes(address, least(bytes, 8u), join(v.x, v.y));
  if (bytes > 8) store_bytes(address + 8, least(bytes - 8, 8u), join(v.z, v.w));
}

// The address of a member of a structure that lies at `base`.
#define FIELD(Type, base, member) u64(&((Type*)(base))->member)
