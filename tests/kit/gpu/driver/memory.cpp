// Allocating, pinning, and CUDA IPC.

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "driver.h"

namespace {

constexpr unsigned PORTABLE = 1;

// Another process opens the file through /proc. The inode shows whether that is still the same one.
struct IpcHandle {
  int process, file;
  u64 inode;
  char unused[48];
};

u64 inode_of(int file) {
  struct stat status;
  return fstat(file, &status) == 0 ? status.st_ino : 0;
}

u64 place(Range::Kind kind, Context& owner, std::shared_ptr<Physical> physical) {
  return add_range({kind, reserve_addresses(physical->bytes, 0), physical->bytes, &owner, physical}).start;
}

void pin(Range::Kind kind, u64 start, u64 bytes, bool is_portable) {
  Range& range = add_range({kind, start, bytes, &current_context()});
  if (is_portable) range.granted.insert(machine().visible.begin(), machine().visible.end());
}

// It waits for every GPU that could be using the memory.
int wait_and_remove(u64 start, Range::Kind kind, Result otherwise = INVALID_VALUE) {
  return call([&] {
    current_context();
    for (Context* context : contexts())
      if (range_at(start, kind, otherwise).is_reached_by(*context)) wait_for_device(*context);
    remove_range(range_at(start, kind, otherwise).start);
  });
}

}  // namespace

API cuMemAlloc_v2(u64* address, size_t bytes) {
  return call([&] {
    forbid_unsafe_call(), require(bytes);
    *address = place(Range::ALLOCATED, current_context(), Physical::create(current_context().gpu, bytes));
  });
}

API cuMemFree_v2(u64 address) { return address ? wait_and_remove(address, Range::ALLOCATED) : SUCCESS; }

// A graph's allocation has its address at once, but memory only while the graph runs.
API cuMemAllocAsync(u64* address, size_t bytes, u64 handle) {
  return call([&] {
    const auto stream = stream_of(handle);
    Context* const owner = stream->owner;
    if (!stream->is_captured()) return void(*address = bytes ? place(Range::ALLOCATED, *owner, Physical::create(owner->gpu, bytes)) : 0);
    const u64 start = *address = reserve_addresses(bytes, 0);
    stream->submit(once([=] { add_range({Range::IN_GRAPH, start, bytes, owner, Physical::create(owner->gpu, bytes)}); }));
  });
}

API cuMemFreeAsync(u64 address, u64 stream) {
  return call([&] {
    require(!address || is_reserved(address, 1));
    if (address) stream_of(stream)->submit(once([=] { require(find_range(address)), remove_range(find_range(address)->start); }));
  });
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
  return call([&] { *total = GPU_BYTES, *free = GPU_BYTES - std::min(GPU_BYTES, Physical::bytes_in_use(current_context().gpu)); });
}

API cuMemHostAlloc(void** start, size_t bytes, unsigned) {
  return call([&] {
    forbid_unsafe_call(), current_context();
    *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(*start != MAP_FAILED, OUT_OF_MEMORY);
    pin(Range::HOST_ALLOCATED, reinterpret_cast<u64>(*start), bytes, true);
  });
}

API cuMemFreeHost(u64 start) { return wait_and_remove(start, Range::HOST_ALLOCATED); }

API cuMemHostRegister_v2(u64 start, size_t bytes, unsigned flags) {
  return call([&] {
    forbid_unsafe_call(), require(bytes && !is_reserved(start, 1)), require(!find_range(start, bytes), HOST_MEMORY_ALREADY_REGISTERED);
    pin(Range::PINNED, start, bytes, flags & PORTABLE);
  });
}

API cuMemHostUnregister(u64 start) { return wait_and_remove(start, Range::PINNED, HOST_MEMORY_NOT_REGISTERED); }

API cuMemHostGetDevicePointer_v2(u64* address, u64 host, unsigned) {
  return call([&] { require(find_window(current_context(), host).bytes && !find_range(host)->physical), *address = host; });
}

API cuMemGetAddressRange_v2(u64* start, size_t* bytes, u64 address) {
  return call([&] {
    const Range* const range = (current_context(), find_range(address));
    require(range, NOT_FOUND);
    if (start) *start = range->start;
    if (bytes) *bytes = range->bytes;
  });
}

API cuPointerGetAttributes(unsigned count, const int* attributes, void** values, u64 address) {
  enum { MEMORY_TYPE = 2, HOST = 1, DEVICE = 2 };
  return answer([&] {
    if (count != 1 || *attributes != MEMORY_TYPE) return INVALID_VALUE;
    const Range* const range = find_range(address);
    return *static_cast<int*>(*values) = !range ? 0 : range->physical ? DEVICE : HOST, SUCCESS;
  });
}

API cuPointerGetAttribute(void* value, int attribute, u64 address) {
  enum { BUFFER_ID = 7, DEVICE_ORDINAL = 9 };
  return answer([&] {
    const Range* const range = find_range(address);
    if (!range) return INVALID_VALUE;
    if (attribute == BUFFER_ID) return *static_cast<u64*>(value) = range->id, SUCCESS;
    for (const Context* context : contexts())
      if (attribute == DEVICE_ORDINAL && (range->physical ? range->physical->gpu : range->owner->gpu) == context->gpu)
        return *static_cast<int*>(value) = context->ordinal, SUCCESS;
    return INVALID_VALUE;
  });
}

API cuIpcGetMemHandle(IpcHandle* handle, u64 address) {
  return call([&] {
    const int file = range_at(address, Range::ALLOCATED).physical->file;
    *handle = {getpid(), file, inode_of(file)};
  });
}

// A process cannot open its own handles.
API cuIpcOpenMemHandle_v2(u64* address, IpcHandle handle, unsigned enables_peer_access) {
  return call([&] {
    Context& context = current_context();
    require(handle.process != getpid(), INVALID_CONTEXT);
    const int file = open(("/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file)).c_str(), O_RDWR | O_CLOEXEC);
    require(file >= 0, INVALID_HANDLE);
    const auto physical = inode_of(file) == handle.inode ? std::make_shared<Physical>(file) : nullptr;
    close(file);
    require(physical != nullptr, INVALID_HANDLE);
    require(physical->gpu == context.gpu || (enables_peer_access && machine().maps(context.gpu, physical->gpu)), PEER_ACCESS_UNSUPPORTED);
    *address = place(Range::IMPORTED, context, physical);
  });
}

API cuIpcCloseMemHandle(u64 address) { return wait_and_remove(address, Range::IMPORTED); }
