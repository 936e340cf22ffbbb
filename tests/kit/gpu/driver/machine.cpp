// The machine's GPUs, as the environment describes them. README.md lists the variables.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "driver.h"

namespace softgpu {
namespace {

constexpr int MOST_GPUS = 64;

[[noreturn]] void refuse(const char* name, const char* expected) {
  fprintf(stderr, "software GPU: %s=%s is not %s\n", name, getenv(name), expected);
  _exit(2);
}

int number(const char* name, int usual, int least, int most) {
  const char* text = getenv(name);
  if (!text) return usual;
  char* end;
  const long value = strtol(text, &end, 10);
  if (end == text || *end || value < least || value > most) refuse(name, ("a number from " + std::to_string(least) + " to " + std::to_string(most)).c_str());
  return value;
}

// `0-1,2>3` names both ways between the first two and one way between the others. `all` names every pair.
std::set<std::pair<int, int>> pairs(const char* name, int gpus) {
  std::set<std::pair<int, int>> named;
  const char* text = getenv(name);
  if (text && !strcmp(text, "all")) {
    for (int pair = 0; pair < gpus * gpus; pair++)
      if (pair / gpus != pair % gpus) named.emplace(pair / gpus, pair % gpus);
    return named;
  }
  for (int length; text && *text; text += length + (text[length] == ',')) {
    unsigned from, to;
    char way;
    const bool is_pair = sscanf(text, "%u %c%u%n", &from, &way, &to, &length) == 3 && strchr("->", way);
    if (!is_pair || from == to || std::max(from, to) >= unsigned(gpus)) refuse(name, "`all` or a list of pairs of GPUs, such as 0-1,2>3");
    named.emplace(from, to);
    if (way == '-') named.emplace(to, from);
  }
  return named;
}

// As in NVIDIA's driver, the list ends at the first entry that names no GPU.
std::vector<int> visible_gpus(int gpus) {
  std::vector<int> visible;
  const char* text = getenv("CUDA_VISIBLE_DEVICES");
  for (int gpu = 0; !text && gpu < gpus; gpu++) visible.push_back(gpu);
  for (int gpu, length; text && sscanf(text, "%d%n", &gpu, &length) == 1 && gpu >= 0 && gpu < gpus; text += length + (text[length] == ','))
    visible.push_back(gpu);
  return visible;
}

Machine* read_machine() {
  const int gpus = number("SOFTGPU_DEVICES", 16, 0, MOST_GPUS);
  return new Machine{gpus,
                     u32(number("SOFTGPU_MULTIPROCESSORS", 4, 1, 256)),
                     number("SOFTGPU_MPS", 0, 0, 1) == 1,
                     number("SOFTGPU_CALLS_WAIT", 1, 0, 1) == 1,
                     visible_gpus(gpus),
                     pairs("SOFTGPU_REFUSE_PEERS", gpus),
                     pairs("SOFTGPU_DROP_PEERS", gpus)};
}

}  // namespace

const Machine& machine() {
  static const Machine* const machine = read_machine();
  return *machine;
}

int Machine::gpu(int ordinal) const {
  require(size_t(ordinal) < visible.size(), INVALID_DEVICE);
  return visible[ordinal];
}

}  // namespace softgpu

API cuDriverGetVersion(int* version) { return *version = 12090, SUCCESS; }

API cuGetErrorName(int result, const char** name) {
#define NAME(known, code) result == code ? "CUDA_ERROR_" #known :
  *name = RESULTS(NAME) nullptr;
  return *name ? SUCCESS : INVALID_VALUE;
}

API cuGetErrorString(int result, const char** text) { return cuGetErrorName(result, text); }
API cuDeviceGetCount(int* count) { return call([&] { *count = machine().visible.size(); }); }
API cuDeviceGet(int* device, int ordinal) { return call([&] { machine().gpu(ordinal), *device = ordinal; }); }
API cuDeviceGetName(char* name, int size, int device) { return call([&] { snprintf(name, size, "Software GPU %d", machine().gpu(device)); }); }
API cuDeviceGetPCIBusId(char* id, int size, int device) { return call([&] { snprintf(id, size, "ffff:%02x:00.0", machine().gpu(device)); }); }

// Other machines' GPUs have other UUIDs.
API cuDeviceGetUuid_v2(u64* uuid, int device) {
  return call([&] {
    char host[256] = {};
    gethostname(host, sizeof host - 1);
    const u64 words[] = {std::hash<std::string>()(host), u64(machine().gpu(device))};
    memcpy(uuid, words, sizeof words);
  });
}

API cuDeviceGetAttribute(int* value, int attribute, int device) {
  enum { MULTIPROCESSORS = 16, L2_BYTES = 38, MAJOR = 75, MINOR = 76, PAGEABLE_ACCESS = 88, VIRTUAL_MEMORY = 102, GPUDIRECT = 110, POOLS = 115, DMA_BUF = 124, MPS = 133 };
  return call([&] {
    machine().gpu(device);
    const std::map<int, int> known = {{MULTIPROCESSORS, machine().multiprocessors}, {MAJOR, 9}, {MINOR, 0}, {PAGEABLE_ACCESS, 0},
                                      {L2_BYTES, machine().multiprocessors * (384 << 10)},
                                      {VIRTUAL_MEMORY, 1}, {GPUDIRECT, 0}, {POOLS, 1}, {DMA_BUF, 1}, {MPS, machine().has_mps}};
    require(known.count(attribute));
    *value = known.at(attribute);
  });
}

API cuDeviceCanAccessPeer(int* can, int device, int peer) {
  return call([&] { *can = machine().maps(machine().gpu(device), machine().gpu(peer)) && device != peer; });
}
