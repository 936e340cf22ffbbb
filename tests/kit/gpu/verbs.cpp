// Preloaded, it lets Soft-RoCE register the software GPU's memory, as the kernel's modules let an adapter register a GPU's.
// It comes between `dlsym` and the two functions of libibverbs that register memory.

#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

void* look_up(void* library, const char* name) {
  static const auto real = reinterpret_cast<decltype(&dlsym)>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"));
  return real(library, name);
}

void* (*register_host)(void* domain, void* start, size_t bytes, uint64_t address, unsigned access);

bool is_way(const char* way) {
  const char* const chosen = getenv("SOFTGPU_GPU_DIRECT");
  return chosen && !strcmp(chosen, way);
}

// Null for the host's own memory.
void* on_bus(uint64_t address) {
  void *const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), *bytes;
  return driver && reinterpret_cast<int (*)(uint64_t, void**)>(look_up(driver, "softgpu_bus_address"))(address, &bytes) == 0 ? bytes : nullptr;
}

void* by_address(void* domain, void* start, size_t bytes, uint64_t address, unsigned access) {
  void* const on_gpu = on_bus(reinterpret_cast<uint64_t>(start));
  if (on_gpu && is_way("peermem")) start = on_gpu;
  if (on_gpu && is_way("drop")) start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return register_host(domain, start, bytes, address, access);
}

void* by_dma_buf(void* domain, uint64_t offset, size_t bytes, uint64_t address, int file, int access) {
  uint64_t start;
  if (!is_way("dma-buf") || pread(file, &start, 8, 0) != 8) return errno = EOPNOTSUPP, nullptr;
  return register_host(domain, on_bus(start + offset), bytes, address, access);
}

}  // namespace

extern "C" void* dlsym(void* library, const char* name) noexcept {
  void* const found = look_up(library, name);
  if (found && !strcmp(name, "ibv_reg_mr_iova2")) return register_host = reinterpret_cast<decltype(register_host)>(found), reinterpret_cast<void*>(by_address);
  return found && !strcmp(name, "ibv_reg_dmabuf_mr") ? reinterpret_cast<void*>(by_dma_buf) : found;
}
