// What lets a network adapter reach the GPUs' memory. verbs.cpp is the other half.

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

using namespace softgpu;

// The file stands for a dma-buf, and holds its address.
API cuMemGetHandleForAddressRange(int* file, u64 address, size_t bytes, int kind, u64 flags) {
  return call([&] {
    const Range* const range = find_range(address);
    require(kind == 1 && !flags && address % 4096 == 0 && bytes % 4096 == 0);
    require(range && range->physical && address + bytes <= range->start + range->bytes);
    require((*file = memfd_create("softgpu-dma-buf", 0)) >= 0 && write(*file, &address, 8) == 8, OUT_OF_MEMORY);
  });
}

// Fails unless the address is in a GPU's memory.
API softgpu_bus_address(u64 address, void** bytes) {
  return call([&] {
    const Range* const range = find_range(address);
    require(range && range->physical);
    *bytes = range->pointer(address, range->physical->gpu);
  });
}
