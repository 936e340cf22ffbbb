// A library with NCCL's C ABI, opened at run time so that one binary measures both sides.
#pragma once
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>

#define CHECK(call)                                          \
  do {                                                       \
    if (int code = (int)(call)) {                            \
      fprintf(stderr, "%s failed with %d\n", #call, code);   \
      _exit(1);                                              \
    }                                                        \
  } while (0)

struct UniqueId { char bytes[128]; };

// The functions that we use, each found when the library is opened.
struct Library {
  void* handle;

  template <typename Function>
  Function* symbol(const char* name) {
    void* address = handle ? dlsym(handle, name) : nullptr;
    if (!address) { fprintf(stderr, "%s\n", dlerror()); _exit(1); }
    return (Function*)address;
  }

  explicit Library(const char* path) : handle(dlopen(path, RTLD_NOW)) {}

#define FUNCTION(name, ...) int (*name)(__VA_ARGS__) = symbol<int(__VA_ARGS__)>(#name)
  FUNCTION(ncclGetUniqueId, UniqueId*);
  FUNCTION(ncclCommInitRank, void**, int, UniqueId, int);
  FUNCTION(ncclCommDestroy, void*);
  FUNCTION(ncclMemAlloc, void*, size_t);
  FUNCTION(ncclCommRegister, void*, void*, size_t, void**);
  FUNCTION(ncclCommDeregister, void*, void*);
  FUNCTION(ncclAllReduce, const void*, void*, size_t, int, int, void*, cudaStream_t);
  FUNCTION(ncclReduce, const void*, void*, size_t, int, int, int, void*, cudaStream_t);
  FUNCTION(ncclBroadcast, const void*, void*, size_t, int, int, void*, cudaStream_t);
  FUNCTION(ncclAllGather, const void*, void*, size_t, int, void*, cudaStream_t);
  FUNCTION(ncclReduceScatter, const void*, void*, size_t, int, int, void*, cudaStream_t);
  FUNCTION(ncclSend, const void*, size_t, int, int, void*, cudaStream_t);
  FUNCTION(ncclRecv, void*, size_t, int, int, void*, cudaStream_t);
  FUNCTION(ncclRedOpCreatePreMulSum, int*, void*, int, int, void*);
  FUNCTION(ncclRedOpDestroy, int, void*);
  FUNCTION(ncclGroupStart, void);
  FUNCTION(ncclGroupEnd, void);
};

static double now_micros() {
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch()).count();
}
