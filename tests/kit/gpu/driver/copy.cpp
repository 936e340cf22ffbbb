// Copying and filling. The driver can do both between any GPUs, with or without peer access.

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

namespace {

bool is_pageable(u64 address) { return !find_range(address) && !is_reserved(address, 1); }

// Where the CPU finds bytes that lie within one allocation, or in pageable memory.
char* locate(u64 address, u64 bytes) {
  if (is_pageable(address)) return reinterpret_cast<char*>(address);
  const Range* const range = find_range(address);
  require(range && address + bytes <= range->start + range->bytes && (range->owner || !range->granted.empty()));
  return range->pointer(address, range->physical ? range->physical->gpu : 0);
}

// Most of a communicator's memory is cleared and never used, so whole pages of zeros are given back.
void fill(u64 address, u32 value, u64 bytes) {
  char* const start = locate(address, bytes);
  const u64 page = getpagesize();
  const bool is_on_gpu = !is_pageable(address) && find_range(address)->physical;
  const u64 removed = value == 0 && is_on_gpu && address % page == 0 ? bytes / page * page : 0;
  require(madvise(start, removed, MADV_REMOVE) == 0 || !removed);
  for (u64 at = removed; at < bytes; at += 4) memcpy(start + at, &value, std::min<u64>(4, bytes - at));
}

}  // namespace

// A pageable source is read before the call returns, and a pageable destination is written by then.
API cuMemcpyAsync(u64 to, u64 from, size_t bytes, u64 handle) {
  return call([&] {
    const auto stream = stream_of(handle);
    const auto copy = [=] { memmove(locate(to, bytes), locate(from, bytes), bytes); };
    if (bytes == 0) return;
    if (stream->is_captured()) return stream->submit(once(copy));
    locate(to, bytes), locate(from, bytes);
    if (is_pageable(to)) return stream->synchronize(), copy();
    if (!is_pageable(from)) return stream->submit(once(copy));
    const auto staged = std::make_shared<std::string>(locate(from, bytes), bytes);
    stream->submit(once([=] { memcpy(locate(to, bytes), staged->data(), bytes); }));
  });
}

API cuMemcpyHtoDAsync_v2(u64 to, u64 from, size_t bytes, u64 stream) { return cuMemcpyAsync(to, from, bytes, stream); }
API cuMemcpyDtoHAsync_v2(u64 to, u64 from, size_t bytes, u64 stream) { return cuMemcpyAsync(to, from, bytes, stream); }
API cuMemcpyDtoDAsync_v2(u64 to, u64 from, size_t bytes, u64 stream) { return cuMemcpyAsync(to, from, bytes, stream); }

static int queue_fill(u64 address, u32 value, size_t bytes, u64 handle) {
  return call([&] {
    const auto stream = stream_of(handle);
    if (bytes == 0) return;
    require(!is_pageable(address));
    if (!stream->is_captured()) locate(address, bytes);
    stream->submit(once([=] { fill(address, value, bytes); }));
  });
}

API cuMemsetD8Async(u64 address, u8 value, size_t bytes, u64 stream) { return queue_fill(address, 0x01010101u * value, bytes, stream); }
API cuMemsetD32Async(u64 address, u32 value, size_t words, u64 stream) {
  return address % 4 ? call([] { require(false); }) : queue_fill(address, value, 4 * words, stream);
}
