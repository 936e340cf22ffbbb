/*
 * A program written for NCCL: `client RANKS` starts that many threads, which join one communicator
 * and all-reduce host buffers. It is valid C99 and C++11.
 */
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#if defined(EXPECTED_CUDA) && CUDART_VERSION != EXPECTED_CUDA
#error "nccl.h did not include the headers of this row's CUDA"
#endif

enum { MAX_RANKS = 8, COUNT = 100003 };

static ncclUniqueId id;
static int ranks;

static void must(ncclResult_t result, const char *call) {
    if (result != ncclSuccess) {
        fprintf(stderr, "%s: %s: %s\n", call, ncclGetErrorString(result), ncclGetLastError(NULL));
        exit(1);
    }
}
#define MUST(call) must(call, #call)

static void *run(void *argument) {
    int rank = *(int *)argument;
    float *data = (float *)malloc(COUNT * sizeof *data);
    ncclComm_t communicator;

    for (int i = 0; i < COUNT; i++) data[i] = (float)(i + rank);
    MUST(ncclCommInitRank(&communicator, ranks, id, rank));
    MUST(ncclAllReduce(data, data, COUNT, ncclFloat, ncclSum, communicator, NULL));
    MUST(ncclCommDestroy(communicator));
    for (int i = 0; i < COUNT; i++) {
        if (data[i] != (float)(i * ranks + ranks * (ranks - 1) / 2)) {
            fprintf(stderr, "rank %d has %f at %d\n", rank, data[i], i);
            exit(1);
        }
    }
    free(data);
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t threads[MAX_RANKS];
    int numbers[MAX_RANKS], version;

    ranks = argc == 2 ? atoi(argv[1]) : 0;
    if (ranks < 1 || ranks > MAX_RANKS) return 2;
    MUST(ncclGetVersion(&version));
    if (version != NCCL_VERSION_CODE) {
        fprintf(stderr, "the header is %d and the library %d\n", NCCL_VERSION_CODE, version);
        return 1;
    }
    MUST(ncclGetUniqueId(&id));
    for (int rank = 0; rank < ranks; rank++) {
        numbers[rank] = rank;
        if (pthread_create(&threads[rank], NULL, run, &numbers[rank])) return 2;
    }
    for (int rank = 0; rank < ranks; rank++) pthread_join(threads[rank], NULL);
    printf("all-reduce over %d ranks is right\n", ranks);
    return 0;
}
