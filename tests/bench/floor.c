/* floor: what no all-reduce over shared memory can avoid. One cache line has to reach another core,
 * and every rank has to read its input and write its output, all at the same time.
 *
 *   cc -O2 -pthread -o floor floor.c
 *   ./floor RANKS bytes ...
 *
 * Thread r runs on the r-th allowed CPU. Output, one line per size: bytes min_us median_us samples
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SAMPLES = 15, ROUND_TRIPS = 2000, BATCH_BYTES = 4 << 20, MAX_RANKS = CPU_SETSIZE };

static int ranks, size_count;
static char **sizes;
static cpu_set_t allowed;
static pthread_barrier_t barrier;
static double micros[MAX_RANKS];
static _Alignas(128) atomic_long ball[16];

static void die(const char *why) {
    fprintf(stderr, "floor: %s\n", why);
    exit(1);
}

static double now_micros(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec * 1e-3;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Half a round trip of one line between ranks 0 and 1, in the best batch. */
static double hop_micros(int rank) {
    double best = 1e9;
    for (long sample = 0, turn = rank; rank < 2 && sample < SAMPLES; sample++) {
        double start = now_micros();
        for (int i = 0; i < ROUND_TRIPS; i++, turn += 2) {
            while (atomic_load_explicit(ball, memory_order_acquire) != turn) {}
            atomic_store_explicit(ball, turn + 1, memory_order_release);
        }
        double hop = (now_micros() - start) / (2 * ROUND_TRIPS);
        if (hop < best) best = hop;
    }
    return best;
}

static void *run_rank(void *argument) {
    int rank = (int)(long)argument, cpu = 0;
    for (int skip = rank; !CPU_ISSET(cpu, &allowed) || skip--;) cpu++;
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(cpu, &own);
    if (sched_setaffinity(0, sizeof own, &own)) die("cannot pin");
    double hop = hop_micros(rank);

    for (int size = 0; size < size_count; size++) {
        size_t bytes = strtoull(sizes[size], NULL, 10), calls = BATCH_BYTES / (bytes + 64) + 1;
        void *in, *out;
        if (posix_memalign(&in, 4096, bytes) || posix_memalign(&out, 4096, bytes)) die("out of memory");
        memset(in, 1, bytes);
        memset(out, 2, bytes);
        double samples[SAMPLES] = {0};
        for (int sample = 0; sample < SAMPLES; sample++) {
            pthread_barrier_wait(&barrier);
            double start = now_micros();
            for (size_t i = 0; i < calls; i++) {
                memcpy(out, in, bytes);
                __asm__ volatile("" : : "r"(out) : "memory");
            }
            micros[rank] = (now_micros() - start) / calls;
            pthread_barrier_wait(&barrier);
            for (int r = 0; r < ranks; r++)
                if (micros[r] > samples[sample]) samples[sample] = micros[r];
        }
        qsort(samples, SAMPLES, sizeof *samples, ascending);
        if (rank == 0) printf("%zu %.3f %.3f %d\n", bytes, hop + samples[0], hop + samples[SAMPLES / 2], SAMPLES);
        free(in);
        free(out);
    }
    return NULL;
}

int main(int argc, char **argv) {
    if (sched_getaffinity(0, sizeof allowed, &allowed)) die("cannot list the CPUs");
    ranks = argc > 2 ? atoi(argv[1]) : 0;
    if (ranks < 2 || ranks > CPU_COUNT(&allowed)) die("usage: floor RANKS bytes ..., with 2 or more ranks and a CPU for each");
    sizes = argv + 2;
    size_count = argc - 2;
    pthread_barrier_init(&barrier, NULL, ranks);
    pthread_t threads[MAX_RANKS];
    for (long rank = 0; rank < ranks; rank++)
        if (pthread_create(&threads[rank], NULL, run_rank, (void *)rank)) die("cannot start a thread");
    for (int rank = 0; rank < ranks; rank++) pthread_join(threads[rank], NULL);
    return 0;
}
