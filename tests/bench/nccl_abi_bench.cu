// Times and checks a collective through any library with NCCL's C ABI, with every rank on GPU 0.
// The library is opened at run time, so one binary measures both sides.
//   nvcc -O3 -std=c++17 -arch=native nccl_abi_bench.cu -ldl -o nccl_abi_bench
//   ./nccl_abi_bench LIBRARY threads|processes RANKS [OPTION ...]
//
//   collective=NAME  all-reduce (the default), reduce, broadcast, all-gather, reduce-scatter,
//                    all-to-all (a group of sends and receives, as PyTorch makes it), send-receive
//                    (around a ring), swap (with the rank whose last bit differs), or copy: each rank copies input to output, which is the floor
//   type=NAME        float32 (the default), or another of kTypes; reductions are sums, out of place
//   sizes=A,B,...    bytes in the larger buffer, rounded down to whole elements per rank (at least one)
//   cell=COLLECTIVE,TYPE,OPERATOR,BYTES,aligned|unaligned
//                    in place of those three, any number of times. Unaligned buffers start one element
//                    past an allocation, and their blocks have an odd number of elements
//   beside=PATH      another library in the same ranks, any number of times. They take turns batch by batch,
//                    so that a busy host slows all alike, and each cell has a line for each in their order
//   batches=N        timed batches of calls, whose median counts; the default is 5
//   batch-ms=N       about how long each of them takes; the default is 20
//   register         takes both buffers from ncclMemAlloc, and gives them to ncclCommRegister
//   limit=SECONDS    ends a run that takes longer; the default is 60
//   per-host=N       sets hosts apart by NCCL_HOSTID, each with this many of the processes
//   rest-ms=N        times single calls, each after this long with none
//   group=N          makes each all-reduce as a group of N, on equal parts of its buffers
//   graph            times replays of a graph that holds the batch of calls
//   queued           holds the stream until the whole batch is queued, which leaves out the time of the host's launches
//   row=BYTES        also sums random rows of this length, all alike, and counts the different rows of all results
//
// NVIDIA's library shares a GPU between ranks only with NCCL_MULTI_RANK_GPU_ENABLE=1 (2.30 has
// it, 2.28 does not), or with `per-host=1`.
#include <cuda_runtime.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <random>
#include <set>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "elements.cuh"
#include "library.cuh"

typedef std::vector<std::string> Words;
// In the order of their enums.
const Words kCollectives = {"all-reduce", "reduce", "broadcast", "all-gather", "reduce-scatter", "all-to-all", "send-receive", "swap", "copy"};
const Words kTypes = {"int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16", "float8e4m3", "float8e5m2"};
const Words kOperators = {"sum", "prod", "max", "min", "avg", "premulsum"};
const Words kAlignments = {"aligned", "unaligned"};
constexpr int kMaxRanks = 64, kScalarOnHost = 1;

struct Meeting { pthread_barrier_t barrier; UniqueId id; double micros[kMaxRanks], queued_at[kMaxRanks]; };

// One thing to time.
struct Cell {
  Collective collective = kAllReduce;
  Type type = kFloat32;
  Operator op = kSum;
  size_t bytes = 0;
  bool unaligned = false;
};

struct Options {
  Words libraries;
  int ranks = 0, limit = 60, batches = 5, batch_ms = 20, per_host = 0, rest_ms = 0, row_bytes = 0, group = 0;
  Cell usual;
  std::vector<size_t> sizes = {8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20};
  std::vector<Cell> cells;
  bool threads = false, registered = false, graph = false, queued = false;
};

static void call(Library& nccl, const Work& work, int op, char* in, char* out, void* comm, cudaStream_t stream) {
  size_t count = work.count, block = count * element_size(work.type);
  int type = work.type, ranks = work.ranks;
  switch (work.collective) {
    case kAllReduce: CHECK(nccl.ncclAllReduce(in, out, count, type, op, comm, stream)); break;
    case kReduce: CHECK(nccl.ncclReduce(in, out, count, type, op, kRoot, comm, stream)); break;
    case kBroadcast: CHECK(nccl.ncclBroadcast(in, out, count, type, kRoot, comm, stream)); break;
    case kAllGather: CHECK(nccl.ncclAllGather(in, out, count, type, comm, stream)); break;
    case kReduceScatter: CHECK(nccl.ncclReduceScatter(in, out, count, type, op, comm, stream)); break;
    case kAllToAll:
      CHECK(nccl.ncclGroupStart());
      for (int peer = 0; peer < ranks; peer++) {
        CHECK(nccl.ncclSend(in + peer * block, count, type, peer, comm, stream));
        CHECK(nccl.ncclRecv(out + peer * block, count, type, peer, comm, stream));
      }
      CHECK(nccl.ncclGroupEnd());
      break;
    case kSendReceive:
    case kSwap:
      CHECK(nccl.ncclGroupStart());
      CHECK(nccl.ncclSend(in, count, type, work.collective == kSwap ? work.rank ^ 1 : (work.rank + 1) % ranks, comm, stream));
      CHECK(nccl.ncclRecv(out, count, type, work.collective == kSwap ? work.rank ^ 1 : (work.rank + ranks - 1) % ranks, comm, stream));
      CHECK(nccl.ncclGroupEnd());
      break;
    case kCopy: CHECK(cudaMemcpyAsync(out, in, block, cudaMemcpyDeviceToDevice, stream)); break;
  }
}

static void call_as_group(Library& nccl, const Work& work, int op, int parts, char* in, char* out, void* comm, cudaStream_t stream) {
  CHECK(nccl.ncclGroupStart());
  for (int index = 0; index < parts; index++) {
    const size_t from = work.count * index / parts, offset = from * element_size(work.type);
    CHECK(nccl.ncclAllReduce(in + offset, out + offset, work.count * (index + 1) / parts - from, work.type, op, comm, stream));
  }
  CHECK(nccl.ncclGroupEnd());
}

static Work work_of(const Cell& cell, int rank, int ranks) {
  Work work = {cell.collective, cell.type, cell.op, rank, ranks, 0, 1, 1, 0};
  if (work.collective == kReduceScatter || work.collective == kAllToAll) work.in_blocks = ranks;
  if (work.collective == kAllGather || work.collective == kAllToAll) work.out_blocks = ranks;
  work.count = std::max<size_t>(cell.bytes / element_size(cell.type) / std::max(work.in_blocks, work.out_blocks), 1);
  if (cell.unaligned) work.count -= 1 - work.count % 2;
  return work;
}

static size_t bytes_of(const Work& work) { return work.count * element_size(work.type) * std::max(work.in_blocks, work.out_blocks); }

// A sum that does not depend on a row's place or on the size of its batch adds only one row to `seen`.
static void sum_rows(Library& nccl, const Work& work, size_t row_bytes, char* in, char* out, void* comm, cudaStream_t stream, std::set<std::string>& seen) {
  std::string row(row_bytes, 0), rows;
  std::mt19937 random(work.rank);
  for (size_t i = 0; i < row_bytes / element_size(work.type); i++) put(work.type, row.data(), i, std::normal_distribution<>()(random));
  while (rows.size() < bytes_of(work)) rows += row;
  CHECK(cudaMemcpyAsync(in, rows.data(), bytes_of(work), cudaMemcpyHostToDevice, stream));
  call(nccl, work, kSum, in, out, comm, stream);
  CHECK(cudaStreamSynchronize(stream));
  CHECK(cudaMemcpyAsync(rows.data(), out, bytes_of(work), cudaMemcpyDeviceToHost, stream));
  CHECK(cudaStreamSynchronize(stream));
  for (size_t at = 0; at + row_bytes <= bytes_of(work); at += row_bytes) seen.insert(rows.substr(at, row_bytes));
}

// Two ranks that wake on one core would lose a time slice of milliseconds. The library's threads exist by now, and stay free.
static void pin(int rank, int ranks) {
  cpu_set_t allowed, own;
  CHECK(sched_getaffinity(0, sizeof allowed, &allowed));
  if (CPU_COUNT(&allowed) < ranks) return;
  int cpu = 0;
  for (int skip = rank; !CPU_ISSET(cpu, &allowed) || skip--;) cpu++;
  CPU_ZERO(&own);
  CPU_SET(cpu, &own);
  CHECK(sched_setaffinity(0, sizeof own, &own));
}

// Gives up after about a tenth of a second.
__global__ void hold(volatile int* released) {
  for (const long long start = clock64(); !*released && clock64() - start < 200'000'000;) {}
}

// Lets every rank's stream go at one moment, and returns that.
static double release_together(Meeting* meeting, int rank, int ranks, volatile int* released) {
  meeting->queued_at[rank] = now_micros();
  pthread_barrier_wait(&meeting->barrier);
  const double moment = *std::max_element(meeting->queued_at, meeting->queued_at + ranks) + 500;
  while (now_micros() < moment) {}
  *released = 1;
  return moment;
}

// What a rank has whatever the library.
struct Rank {
  const Options& options;
  Meeting* meeting;
  int index;
  cudaStream_t stream = nullptr;
  int *wrong = nullptr, *released = nullptr;

  void meet() const { pthread_barrier_wait(&meeting->barrier); }
};

// One library's communicator and buffers on a rank.
struct Contender {
  Library nccl;
  char *in = nullptr, *out = nullptr;
  void *comm = nullptr, *handles[2] = {};
  std::set<std::string> rows;

  Contender(const char* library, const Rank& rank, size_t capacity) : nccl(library) {
    const Options& options = rank.options;
    for (auto buffer : {&in, &out}) {
      if (options.registered) CHECK(nccl.ncclMemAlloc(buffer, capacity));
      else CHECK(cudaMalloc(buffer, capacity));
    }
    if (options.cells[0].collective == kCopy) return;
    if (rank.index == 0) CHECK(nccl.ncclGetUniqueId(&rank.meeting->id));
    rank.meet();
    double start = now_micros();
    CHECK(nccl.ncclCommInitRank(&comm, options.ranks, rank.meeting->id, rank.index));
    if (rank.index == 0) printf("init_ms %.0f\n", (now_micros() - start) / 1e3);
    if (options.registered) {
      CHECK(nccl.ncclCommRegister(comm, in, capacity, &handles[0]));
      CHECK(nccl.ncclCommRegister(comm, out, capacity, &handles[1]));
    }
    rank.meet();
  }

  ~Contender() {
    for (void* handle : handles)
      if (handle) CHECK(nccl.ncclCommDeregister(comm, handle));
    if (comm) CHECK(nccl.ncclCommDestroy(comm));
  }
};

// One contender's batches of one cell.
class Trial {
  const Rank& rank;
  Contender& own;
  const Cell& cell;
  const Options& options = rank.options;
  Work work = work_of(cell, rank.index, options.ranks);
  const size_t skew = cell.unaligned * element_size(cell.type);
  int calls = 2, op = cell.op;
  cudaGraphExec_t replay = nullptr;
  std::vector<double> times;

  void make_calls() {
    for (int i = 0; i < calls; i++)
      if (options.group && work.collective == kAllReduce) call_as_group(own.nccl, work, op, options.group, own.in + skew, own.out + skew, own.comm, rank.stream);
      else call(own.nccl, work, op, own.in + skew, own.out + skew, own.comm, rank.stream);
  }

  void capture() {
    cudaGraph_t graph;
    CHECK(cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeThreadLocal));
    make_calls();
    CHECK(cudaStreamEndCapture(rank.stream, &graph));
    CHECK(cudaGraphInstantiateWithFlags(&replay, graph, 0));
    CHECK(cudaGraphDestroy(graph));
  }

  void check_result() {
    verify<<<256, 256, 0, rank.stream>>>(work, own.out + skew, rank.wrong);
    CHECK(cudaStreamSynchronize(rank.stream));
    if (!*rank.wrong) return;
    fprintf(stderr, "rank %d: wrong result at %zu bytes of %s %s (%s)\n", rank.index, cell.bytes, kTypes[cell.type].c_str(),
            kCollectives[cell.collective].c_str(), kOperators[cell.op].c_str());
    _exit(1);
  }

 public:
  Trial(const Rank& rank, Contender& own, const Cell& cell) : rank(rank), own(own), cell(cell) {
    double scalar;
    put(cell.type, &scalar, 0, kScalar);
    if (cell.op == kPremulSum) CHECK(own.nccl.ncclRedOpCreatePreMulSum(&op, &scalar, cell.type, kScalarOnHost, own.comm));
  }

  // Batches -1 and 0 warm up and size the rest.
  void run(int batch) {
    work.round = batch + 1;
    fill<<<256, 256, 0, rank.stream>>>(work, own.in + skew, own.out + skew);
    CHECK(cudaStreamSynchronize(rank.stream));
    if (batch > 0) usleep(1000 * options.rest_ms);
    rank.meet();
    const bool holds = options.queued && batch > 0;
    if (holds) *rank.released = 0, hold<<<1, 1, 0, rank.stream>>>(rank.released);
    double start = now_micros();
    if (replay) CHECK(cudaGraphLaunch(replay, rank.stream));
    else make_calls();
    if (holds) start = release_together(rank.meeting, rank.index, options.ranks, rank.released);
    CHECK(cudaStreamSynchronize(rank.stream));
    rank.meeting->micros[rank.index] = (now_micros() - start) / calls;
    rank.meet();
    const double slowest = *std::max_element(rank.meeting->micros, rank.meeting->micros + options.ranks);
    check_result();
    if (batch > 0) times.push_back(slowest);
    if (batch == 0) calls = options.rest_ms ? 1 : std::clamp(int(1000 * options.batch_ms / slowest), 2, 200);
    if (batch == 0 && options.graph) capture();
  }

  void report() {
    if (replay) CHECK(cudaGraphExecDestroy(replay));
    if (options.row_bytes) sum_rows(own.nccl, work, options.row_bytes, own.in, own.out, own.comm, rank.stream, own.rows);
    std::sort(times.begin(), times.end());
    if (rank.index == 0) printf("bytes %zu median_us %.2f\n", bytes_of(work), times[times.size() / 2]);
    if (cell.op == kPremulSum) CHECK(own.nccl.ncclRedOpDestroy(op, own.comm));
  }
};

static void run_rank(const Options& options, Meeting* meeting, int index) {
  Rank rank = {options, meeting, index};
  CHECK(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking));
  CHECK(cudaMallocHost(&rank.wrong, sizeof *rank.wrong));
  CHECK(cudaMallocHost(&rank.released, sizeof *rank.released));
  *rank.wrong = 0, *rank.released = 1;
  // Load the kernels now: a lazy load later would wait for a peer's running collective.
  fill<<<1, 1, 0, rank.stream>>>(Work(), nullptr, nullptr);
  verify<<<1, 1, 0, rank.stream>>>(Work(), nullptr, rank.wrong);
  hold<<<1, 1, 0, rank.stream>>>(rank.released);
  CHECK(cudaGetLastError());
  CHECK(cudaStreamSynchronize(rank.stream));

  size_t capacity = 0;
  for (const Cell& cell : options.cells) capacity = std::max(capacity, bytes_of(work_of(cell, index, options.ranks)) + cell.unaligned * element_size(cell.type));
  std::list<Contender> contenders;
  for (const std::string& library : options.libraries) contenders.emplace_back(library.c_str(), rank, capacity);
  if (!options.per_host) pin(index, options.ranks);
  for (const Cell& cell : options.cells) {
    std::list<Trial> trials;
    for (Contender& contender : contenders) trials.emplace_back(rank, contender, cell);
    for (int batch = -1; batch <= options.batches; batch++)
      for (Trial& trial : trials) trial.run(batch);
    for (Trial& trial : trials) trial.report();
  }
  for (Contender& contender : contenders)
    if (index == 0 && options.row_bytes) printf("different_rows %zu\n", contender.rows.size());
  rank.meet();
}

template <class Choice> static bool parse_word(const Words& known, const std::string& word, Choice& choice) {
  auto found = std::find(known.begin(), known.end(), word);
  if (found != known.end()) choice = Choice(found - known.begin());
  return found != known.end();
}

static bool parse_size(const std::string& word, size_t& size) {
  size = strtoull(word.c_str(), nullptr, 10);
  return !word.empty() && word.find_first_not_of("0123456789") == word.npos;
}

static bool parse_option(const std::string& option, Options& options) {
  size_t equals = option.find('=');
  std::string name = option.substr(0, equals), value = equals == option.npos ? "" : option.substr(equals + 1);
  if (option == "register") return options.registered = true;
  if (option == "graph") return options.graph = true;
  if (option == "queued") return options.queued = true;
  if (name == "row") return (options.row_bytes = atoi(value.c_str())) > 0;
  if (name == "group") return (options.group = atoi(value.c_str())) > 0;
  if (name == "per-host") return (options.per_host = atoi(value.c_str())) > 0;
  if (name == "rest-ms") return (options.rest_ms = atoi(value.c_str())) > 0;
  if (name == "limit") return (options.limit = atoi(value.c_str())) > 0;
  // A bare name could match the library that is loaded already.
  if (name == "beside") return options.libraries.emplace_back(value).find('/') != value.npos;
  if (name == "batches") return (options.batches = atoi(value.c_str())) > 0;
  if (name == "batch-ms") return (options.batch_ms = atoi(value.c_str())) > 0;
  if (name == "type") return parse_word(kTypes, value, options.usual.type);
  if (name == "collective") return parse_word(kCollectives, value, options.usual.collective);
  Words words;
  std::istringstream list(value);
  for (std::string word; std::getline(list, word, ',');) words.push_back(word);
  if (name == "cell") {
    Cell& cell = options.cells.emplace_back();
    return words.size() == 5 && parse_word(kCollectives, words[0], cell.collective) && parse_word(kTypes, words[1], cell.type) &&
           parse_word(kOperators, words[2], cell.op) && parse_size(words[3], cell.bytes) && parse_word(kAlignments, words[4], cell.unaligned);
  }
  options.sizes.clear();
  auto add_size = [&](const std::string& word) { return parse_size(word, options.sizes.emplace_back()); };
  return name == "sizes" && !words.empty() && std::all_of(words.begin(), words.end(), add_size);
}

static bool parse(int argc, char** argv, Options& options) {
  if (argc < 4) return false;
  options.libraries = {argv[1]};
  options.threads = std::string(argv[2]) == "threads";
  options.ranks = atoi(argv[3]);
  if (!options.threads && std::string(argv[2]) != "processes") return false;
  for (int i = 4; i < argc; i++)
    if (!parse_option(argv[i], options)) return false;
  if (options.cells.empty())
    for (size_t bytes : options.sizes) options.cells.emplace_back(options.usual).bytes = bytes;
  return options.ranks >= 1 && options.ranks <= kMaxRanks;
}

int main(int argc, char** argv) {
  Options options;
  if (!parse(argc, argv, options)) {
    fprintf(stderr, "usage: %s LIBRARY threads|processes RANKS [collective=NAME] [type=NAME] [sizes=BYTES,...]\n"
                    "       [cell=...] [beside=PATH] [batches=N] [batch-ms=N] [register] [limit=SECONDS] [per-host=N] [rest-ms=N] [group=N] [graph] [queued] [row=BYTES]\n", argv[0]);
    return 2;
  }
  setvbuf(stdout, nullptr, _IOLBF, 0);
  auto* meeting = (Meeting*)mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(meeting == MAP_FAILED);
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&meeting->barrier, &shared, options.ranks);

  if (options.threads) {
    alarm(options.limit);
    std::vector<std::thread> threads;
    for (int rank = 0; rank < options.ranks; rank++) threads.emplace_back(run_rank, options, meeting, rank);
    for (auto& thread : threads) thread.join();
    return 0;
  }
  std::set<pid_t> running;
  for (int rank = 0; rank < options.ranks; rank++) {
    pid_t pid = fork();
    CHECK(pid < 0);
    if (pid > 0) { running.insert(pid); continue; }
    alarm(options.limit);
    if (options.per_host) setenv("NCCL_HOSTID", ("host" + std::to_string(rank / options.per_host)).c_str(), 1);
    run_rank(options, meeting, rank);
    _exit(0);
  }
  int failed = 0, status;
  for (pid_t pid; (pid = wait(&status)) > 0;) {
    running.erase(pid);
    if (status == 0 || failed++) continue;
    if (WIFSIGNALED(status)) fprintf(stderr, "a rank ended with signal %d\n", WTERMSIG(status));
    // The others would wait for it until their limit.
    for (pid_t other : running) kill(other, SIGTERM);
  }
  return failed != 0;
}
