// The inputs of a benchmark on the GPU, in every type, and the results that they must give.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

enum Collective { kAllReduce, kReduce, kBroadcast, kAllGather, kReduceScatter, kAllToAll, kSendReceive, kSwap, kCopy };
// In the order of NCCL's codes. A pre-multiplied sum has none: it is made at run time, and multiplies by kScalar.
enum Type { kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kFloat16, kFloat32, kFloat64, kBfloat16, kFloat8e4m3, kFloat8e5m2 };
enum Operator { kSum, kProd, kMax, kMin, kAvg, kPremulSum };
constexpr int kRoot = 0, kScalar = 2;

// One rank's part in one round of calls.
struct Work {
  Collective collective;
  Type type;
  Operator op;
  int rank, ranks, round, in_blocks, out_blocks;
  size_t count;  // Elements in a block.
};

// Calls `visit` with a value of the type.
#pragma nv_exec_check_disable
template <class Visit> __host__ __device__ auto with_type(Type type, Visit visit) {
  switch (type) {
    case kInt8: return visit(int8_t());
    case kUint8: return visit(uint8_t());
    case kInt32: return visit(int32_t());
    case kUint32: return visit(uint32_t());
    case kInt64: return visit(int64_t());
    case kUint64: return visit(uint64_t());
    case kFloat16: return visit(__half());
    case kFloat32: return visit(float());
    case kFloat64: return visit(double());
    case kBfloat16: return visit(__nv_bfloat16());
    case kFloat8e4m3: return visit(__nv_fp8_e4m3());
    default: return visit(__nv_fp8_e5m2());
  }
}

__host__ __device__ inline size_t element_size(Type type) {
  return with_type(type, [](auto value) { return sizeof value; });
}

__host__ __device__ inline void put(Type type, void* buffer, size_t i, float value) {
  with_type(type, [=](auto zero) { ((decltype(zero)*)buffer)[i] = decltype(zero)(value); });
}

__device__ inline float get(Type type, const void* buffer, size_t i) {
  return with_type(type, [=](auto zero) { return float(((const decltype(zero)*)buffer)[i]); });
}

// Whole numbers so small that the result is exact in any order, however often a library rounds.
__device__ inline float input(Work work, size_t i, int rank) {
  const unsigned hash = (i * 2654435761u + rank * 97 + work.round * 13) % 1021;
  const unsigned largest_sum = work.type >= kFloat8e4m3 ? 8 : work.type <= kUint8 ? 48 : element_size(work.type) == 2 ? 256 : 1 << 16;
  const unsigned turn = (i + rank) % work.ranks;
  if (work.op == kProd) return turn < 3 ? 1 + hash % 2 : 1;
  return turn < largest_sum ? hash % (max(largest_sum / work.ranks, 1) + 1) : 0;
}

__device__ inline float reduction(Work work, size_t i) {
  float result = input(work, i, 0);
  for (int rank = 1; rank < work.ranks; rank++) {
    const float next = input(work, i, rank);
    result = work.op == kProd ? result * next : work.op == kMax ? fmaxf(result, next) : work.op == kMin ? fminf(result, next) : result + next;
  }
  if (work.op == kAvg) return work.type < kFloat16 ? float(int(result) / work.ranks) : result / work.ranks;
  return work.op == kPremulSum ? kScalar * result : result;
}

__device__ inline float expected(Work work, size_t i) {
  int block = i / work.count;
  size_t from = i % work.count + (work.in_blocks > 1 ? work.rank * work.count : 0);
  switch (work.collective) {
    case kBroadcast: return input(work, from, kRoot);
    case kAllGather:
    case kAllToAll: return input(work, from, block);
    case kSendReceive: return input(work, from, (work.rank + work.ranks - 1) % work.ranks);
    case kSwap: return input(work, from, work.rank ^ 1);
    case kCopy: return input(work, from, work.rank);
    default: return reduction(work, from);
  }
}

// The relative error that is allowed. NCCL averages floats by multiplying each input by a rounded 1 / ranks.
__device__ inline float tolerance(Work work) {
  if (work.op != kAvg || work.type < kFloat16) return 0;
  return element_size(work.type) == 1 ? 0.5f : element_size(work.type) == 2 ? 0.04f : 1e-5f;
}

__global__ void fill(Work work, void* in, void* out) {
  size_t first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  for (size_t i = first; i < work.in_blocks * work.count; i += step) put(work.type, in, i, input(work, i, work.rank));
  // No result is this.
  for (size_t i = first; i < work.out_blocks * work.count; i += step) put(work.type, out, i, work.type <= kUint8 ? 127 : 1 << 20);
}

__global__ void verify(Work work, const void* out, int* wrong) {
  if (work.collective == kReduce && work.rank != kRoot) return;
  size_t first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  for (size_t i = first; i < work.out_blocks * work.count; i += step) {
    const float right = expected(work, i);
    if (!(fabsf(get(work.type, out, i) - right) <= tolerance(work) * right)) *wrong = 1;
  }
}
