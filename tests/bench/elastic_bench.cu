// Times recovery, growth and puts through any library with NCCL 2.29's C ABI. Every rank is a process on GPU 0.
//   nvcc -O3 -std=c++17 -arch=native elastic_bench.cu -ldl -o elastic_bench
//   ./elastic_bench LIBRARY told|untold|put RANKS
//
//   told    In each round the last rank is killed while the others wait for it in an all-reduce. They are told at once,
//           shrink, and sum. Then a new process, whose CUDA context is ready, joins them by ncclCommGrow, and all sum.
//   untold  The same, but the survivors learn of the death from ncclCommGetAsyncError.
//   put     Each rank puts to the next, with a signal, and waits for the signal of the one before.
//
// It prints medians of the slowest rank's times, and checks every result.
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <vector>

#include "library.cuh"

constexpr int kRounds = 7, kMaxRanks = 64, kLimitSeconds = 90;
constexpr int kUint8 = 1, kInt32 = 2, kSum = 0, kShrinkAbort = 1, kSymmetric = 1;

struct Awaited { int count, peer, signal, context; };

struct NewerLibrary : Library {
  using Library::Library;
  FUNCTION(ncclCommAbort, void*);
  FUNCTION(ncclCommGetAsyncError, void*, int*);
  FUNCTION(ncclCommShrink, void*, int*, int, void**, void*, int);
  FUNCTION(ncclCommGetUniqueId, void*, UniqueId*);
  FUNCTION(ncclCommGrow, void*, int, UniqueId*, int, void**, void*);
  FUNCTION(ncclCommWindowRegister, void*, void*, size_t, void**, int);
  FUNCTION(ncclPutSignal, const void*, size_t, int, int, void*, size_t, int, int, unsigned, void*, cudaStream_t);
  FUNCTION(ncclWaitSignal, int, Awaited*, void*, cudaStream_t);
};

// One thing that is timed in each round.
struct Timing {
  std::atomic<double> start[kRounds];
  double end[kRounds][kMaxRanks];

  double median() {
    std::vector<double> times;
    for (int round = 0; round < kRounds; round++) times.push_back(*std::max_element(end[round], end[round] + kMaxRanks) - start[round]);
    std::sort(times.begin(), times.end());
    return times[kRounds / 2];
  }
};

struct Shared {
  std::atomic<int> arrived, recovered;
  UniqueId id;
  Timing detection, recovery, growth, put;
} *shared;
int ranks;

// Meets as many processes as there are ranks, whichever they are.
static void meet() {
  int end = (shared->arrived++ / ranks + 1) * ranks;
  while (shared->arrived < end) usleep(20);
}

struct Rank {
  NewerLibrary nccl;
  int rank, *values;
  void* comm = nullptr;
  cudaStream_t stream;

  Rank(const char* library, int rank) : nccl(library), rank(rank) {
    const int one = 1;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaMalloc(&values, 2 * sizeof(int)));
    CHECK(cudaMemcpy(values, &one, sizeof one, cudaMemcpyHostToDevice));
    CHECK(cudaDeviceSynchronize());
  }

  void join() {
    if (rank == 0) CHECK(nccl.ncclGetUniqueId(&shared->id));
    meet();
    CHECK(nccl.ncclCommInitRank(&comm, ranks, shared->id, rank));
    sum(ranks);
  }

  void start_sum() { CHECK(nccl.ncclAllReduce(values, values + 1, 1, kInt32, kSum, comm, stream)); }

  double sum(int expected) {
    int found = 0;
    start_sum();
    CHECK(cudaMemcpyAsync(&found, values + 1, sizeof found, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));
    CHECK(found != expected);
    return now_micros();
  }

  void recover(int round, bool told) {
    void* broken = comm;
    int error = 0, victim = ranks - 1;
    meet();
    if (rank == victim) {
      usleep(50000);
      shared->detection.start[round] = shared->recovery.start[round] = now_micros();
      raise(SIGKILL);
    }
    start_sum();
    while (told ? shared->recovery.start[round] == 0 : !error) {
      usleep(100);
      if (!told) CHECK(nccl.ncclCommGetAsyncError(comm, &error));
    }
    shared->detection.end[round][rank] = now_micros();
    CHECK(nccl.ncclCommShrink(broken, &victim, 1, &comm, nullptr, kShrinkAbort));
    shared->recovery.end[round][rank] = sum(ranks - 1);
    CHECK(nccl.ncclCommAbort(broken));
    if (rank == 0) shared->recovered++;
  }

  void grow(int round) {
    void* old = comm;
    if (rank == 0) CHECK(nccl.ncclCommGetUniqueId(old, &shared->id));
    meet();
    if (!old) shared->growth.start[round] = now_micros();
    CHECK(nccl.ncclCommGrow(old, ranks, old && rank ? nullptr : &shared->id, old ? -1 : rank, &comm, nullptr));
    shared->growth.end[round][rank] = sum(ranks);
    meet();
    if (old) CHECK(nccl.ncclCommDestroy(old));
  }

  void time_puts() {
    const size_t most = 16 << 20;
    const int right = (rank + 1) % ranks, left = (rank + ranks - 1) % ranks;
    Awaited awaited = {1, left, 0, 0};
    char* buffer;
    void* window;
    CHECK(nccl.ncclMemAlloc(&buffer, 2 * most));
    CHECK(nccl.ncclCommWindowRegister(comm, buffer, 2 * most, &window, kSymmetric));
    for (size_t bytes : {size_t{8}, size_t{1} << 10, size_t{64} << 10, size_t{1} << 20, most}) {
      const int calls = bytes < most ? 200 : 40;
      CHECK(cudaMemsetAsync(buffer, 0, most, stream));
      CHECK(cudaMemsetAsync(buffer + most, rank + 1, most, stream));
      for (int round = 0; round < kRounds; round++) {
        CHECK(cudaStreamSynchronize(stream));
        meet();
        double start = now_micros();
        for (int call = 0; call < calls; call++) {
          CHECK(nccl.ncclPutSignal(buffer + most, bytes, kUint8, right, window, 0, 0, 0, 0, comm, stream));
          CHECK(nccl.ncclWaitSignal(1, &awaited, comm, stream));
        }
        CHECK(cudaStreamSynchronize(stream));
        shared->put.end[round][rank] = (now_micros() - start) / calls;
      }
      std::vector<char> found(bytes);
      CHECK(cudaMemcpy(found.data(), buffer, bytes, cudaMemcpyDeviceToHost));
      CHECK(found != std::vector<char>(bytes, left + 1));
      meet();
      if (rank == 0) printf("put of %zu bytes: %.2f us\n", bytes, shared->put.median());
    }
  }
};

// Process `ranks + r` is the newcomer of round r.
static void run(const char* library, const std::string& mode, int process) {
  int round = std::max(process - ranks, -1);
  while (shared->recovered <= round) usleep(1000);
  Rank own(library, std::min(process, ranks - 1));
  round < 0 ? own.join() : own.grow(round);
  if (mode == "put") own.time_puts();
  while (mode != "put" && ++round < kRounds) {
    own.recover(round, mode == "told");
    own.grow(round);
  }
  meet();
  CHECK(own.nccl.ncclCommDestroy(own.comm));
}

int main(int count, char** arguments) {
  std::string mode = count == 4 ? arguments[2] : "";
  ranks = count == 4 ? atoi(arguments[3]) : 0;
  if ((mode != "told" && mode != "untold" && mode != "put") || ranks < 2 || ranks > kMaxRanks) {
    return fprintf(stderr, "usage: %s LIBRARY told|untold|put RANKS\n", arguments[0]), 2;
  }
  shared = (Shared*)mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  setvbuf(stdout, nullptr, _IOLBF, 0);
  int victims = mode == "put" ? 0 : kRounds;
  for (int process = 0; process < ranks + victims; process++) {
    if (fork()) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    run(arguments[1], mode, process);
    _exit(0);
  }
  alarm(kLimitSeconds);
  for (int status; wait(&status) > 0;) {
    if (status != 0 && !(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL && victims-- > 0)) return 1;
  }
  if (mode == "put") return 0;
  printf("kill to the news: %.1f ms\n", shared->detection.median() / 1e3);
  printf("kill to the survivors' sum: %.1f ms\n", shared->recovery.median() / 1e3);
  printf("newcomer's call to the grown job's sum: %.1f ms\n", shared->growth.median() / 1e3);
}
