/* Times and checks a collective on host memory, through MPI or through allfold's C ABI; by default an
 * out-of-place float32 sum all-reduce.
 *
 *   mpicc -O3 -march=native -DWITH_MPI host_bench.c -o host_bench
 *   mpiexec -n 2 ./host_bench [seconds-per-size [bytes ...]]
 *
 *   cc -O3 -march=native -I PREFIX/include host_bench.c -L PREFIX/lib -lnccl -o host_bench
 *   BENCH_RANKS=2 ./host_bench [seconds-per-size [bytes ...]]
 *
 *   BENCH_COLLECTIVE  all-reduce, reduce, broadcast (which MPI does in place), all-gather,
 *                     reduce-scatter, all-to-all, or send-receive (around a ring)
 *   BENCH_TYPE        float32, or bfloat16: MPI has no such type, so its sum is a user operator
 *   BENCH_NO_PIN=1    leave rank r free, where it would pin itself to the r-th allowed CPU
 *   BENCH_DIRTY=1     rewrite the input before every call, as an application would, and time that too
 *   BENCH_ALLOCATOR=1 take the buffers from allfold's allocator
 *   BENCH_INIT=1      first print "init_ms" and the slowest rank's time to join
 *
 * A size is that of the larger buffer, rounded down to whole elements per rank (at least one).
 * A sample is the mean time of a batch of back-to-back calls, on the slowest rank. Batches are sized
 * to last about 200 us (at least one call). Buffers are reused, so they are cache-warm where they
 * fit. The result is verified after each size. `allfold bench` does all this the same way.
 *
 * Output, one line per size: bytes min_us median_us samples
 */
#define _GNU_SOURCE
#include <limits.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { MIN_SAMPLES = 7, MAX_SAMPLES = 20000, WARMUP_BATCHES = 3, PERIOD = 1021, ROOT = 0, ALL = -1 };
static const double BATCH_SECONDS = 200e-6;
static const size_t DEFAULT_SIZES[] = {8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20};

enum { ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, SEND_RECEIVE };
static const char *const COLLECTIVES[] = {"all-reduce",     "reduce",     "broadcast",   "all-gather",
                                          "reduce-scatter", "all-to-all", "send-receive"};
enum { FLOAT32, BFLOAT16 };
static const char *const TYPES[] = {"float32", "bfloat16"};

static int rank, world, dirty, collective, in_blocks = 1, out_blocks = 1;
static size_t element = sizeof(float);
static char own_period[PERIOD * sizeof(float)];

static void die(const char *why) {
    fprintf(stderr, "rank %d: %s\n", rank, why);
    exit(1);
}

/* The index of the name that `variable` holds, or 0 if it is not set. */
static int choice(const char *variable, const char *const *names, size_t count) {
    const char *given = getenv(variable);
    for (size_t i = 0; i < count; i++)
        if (!given || !strcmp(given, names[i])) return (int)i;
    fprintf(stderr, "%s cannot be \"%s\"\n", variable, given);
    die("bad setting");
    return 0;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void pin(void) {
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set)) die("cannot pin");
    int cpu = 0;
    for (int skip = rank % CPU_COUNT(&set); !CPU_ISSET(cpu, &set) || skip--;) cpu++;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof set, &set)) die("cannot pin");
}

static char *page_aligned(size_t bytes) {
    void *p = NULL;
    if (posix_memalign(&p, 4096, bytes)) die("out of memory");
    return p;
}

typedef union {
    float value;
    uint32_t bits;
} Float;

static uint16_t narrow(float value) {
    uint32_t bits = (Float){.value = value}.bits;
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static float widen(uint16_t bits) { return (Float){.bits = (uint32_t)bits << 16}.value; }

/* Each of these has join, leave, allocate, release, barrier, slowest and call. */
#ifdef WITH_MPI
#include "on_mpi.h"
#else
#include "on_allfold.h"
#endif

/* One period, from element `first`, of the input of rank `source` or of the sum of ALL. The inputs
 * are integers so small that the sum is exact in any order. */
static void period(char *to, int source, size_t first) {
    int limit = element == sizeof(float) ? PERIOD : 256 / world + 1;
    for (size_t i = 0; i < PERIOD; i++) {
        float value = 0;
        for (int r = 0; r < world; r++)
            if (source == ALL || source == r) value += (float)(((first + i) % PERIOD + r) % limit);
        uint16_t half = narrow(value);
        memcpy(to + i * element, element == sizeof(float) ? (void *)&value : (void *)&half, element);
    }
}

static size_t piece(size_t start, size_t count) {
    return (count - start < PERIOD ? count - start : PERIOD) * element;
}

static void fill(char *in, size_t count) {
    for (size_t i = 0; i < count; i += PERIOD) memcpy(in + i * element, own_period, piece(i, count));
}

static void verify(const char *out, size_t count) {
    if (collective == REDUCE && rank != ROOT) return;
    for (int block = 0; block < out_blocks; block++) {
        int source = ALL;
        if (collective == ALL_GATHER || collective == ALL_TO_ALL) source = block;
        if (collective == BROADCAST) source = ROOT;
        if (collective == SEND_RECEIVE) source = (rank + world - 1) % world;
        char expected[sizeof own_period];
        period(expected, source, in_blocks > 1 ? rank * count : 0);
        for (size_t i = 0; i < count; i += PERIOD)
            if (memcmp(out + (block * count + i) * element, expected, piece(i, count))) die("wrong result");
    }
}

/* Seconds per call over one batch. Every rank gets the same value, so all
 * take the same decisions about batch size and when to stop. */
static double sample(char *in, char *out, size_t count, int calls) {
    barrier();
    double start = now();
    for (int i = 0; i < calls; i++) {
        if (dirty) fill(in, in_blocks * count);
        call(in, out, (int)count);
    }
    return slowest((now() - start) / calls);
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void bench(size_t bytes, double budget) {
    static double samples[MAX_SAMPLES];
    size_t unit = element * (in_blocks > out_blocks ? in_blocks : out_blocks);
    size_t count = bytes > unit ? bytes / unit : 1;
    if (count > INT_MAX) die("the size is more than an MPI count holds");
    char *in = allocate(in_blocks * count * element), *out = allocate(out_blocks * count * element);
    memset(out, 0xFF, out_blocks * count * element);
    fill(in, in_blocks * count);

    int calls = 1;
    for (int i = 0; i < WARMUP_BATCHES; i++) {
        int fit = 1 + (int)(BATCH_SECONDS / (sample(in, out, count, calls) + 1e-9));
        if (fit > calls) calls = fit;
    }

    int n = 0;
    for (double spent = 0; n < MAX_SAMPLES && (n < MIN_SAMPLES || spent < budget); n++) {
        samples[n] = sample(in, out, count, calls);
        spent += samples[n] * calls;
    }
    verify(collective == BROADCAST ? in : out, count);

    qsort(samples, n, sizeof *samples, ascending);
    if (rank == 0) printf("%zu %.3f %.3f %d\n", count * unit, samples[0] * 1e6, samples[n / 2] * 1e6, n);
    fflush(stdout);
    release(in);
    release(out);
}

int main(int argc, char **argv) {
    if (choice("BENCH_TYPE", TYPES, LENGTH(TYPES)) == BFLOAT16) element = sizeof(uint16_t);
    double init_seconds = slowest(join());
    if (getenv("BENCH_INIT") && rank == 0) printf("init_ms %.1f\n", init_seconds * 1e3);
    dirty = getenv("BENCH_DIRTY") != NULL;
    if (!getenv("BENCH_NO_PIN")) pin();

    collective = choice("BENCH_COLLECTIVE", COLLECTIVES, LENGTH(COLLECTIVES));
    if (collective == REDUCE_SCATTER || collective == ALL_TO_ALL) in_blocks = world;
    if (collective == ALL_GATHER || collective == ALL_TO_ALL) out_blocks = world;
    period(own_period, rank, 0);

    double budget = argc > 1 ? atof(argv[1]) : 0.3;
    if (argc > 2)
        for (int i = 2; i < argc; i++) bench(strtoull(argv[i], NULL, 10), budget);
    else
        for (size_t i = 0; i < LENGTH(DEFAULT_SIZES); i++) bench(DEFAULT_SIZES[i], budget);

    return leave();
}
