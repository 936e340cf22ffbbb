/* Counts each thread's allocations, by standing in for the C library's allocator. */
#include "harness.h"

static __thread long allocations;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) { return allocations++, __libc_calloc(count, bytes); }
void *realloc(void *old, size_t bytes) { return allocations++, __libc_realloc(old, bytes); }

static void repeat_calls(Rank *me) {
    static __thread float in[2048], out[2048];
    ncclRedOp_t op;
    /* Joining allocates, which shows that the library's allocations are counted. */
    CHECK(allocations > 0);
    OK(ncclRedOpCreatePreMulSum(&op, in, ncclFloat, ncclScalarHostImmediate, me->comm));
    for (int round = 0; round < 20; round++) {
        if (round == 1) allocations = 0;
        OK(ncclAllReduce(in, out, 2, ncclFloat, ncclSum, me->comm, NULL));
        OK(ncclAllReduce(in, out, 2048, ncclFloat, op, me->comm, NULL));
        OK(ncclAllGather(in, out, 1024, ncclFloat, me->comm, NULL));
        OK(allfoldBarrier(me->comm));
    }
    CHECK(allocations == 0);
}

/* One rank, since a rank that has waited long enough to go to sleep may allocate for that. */
SCENARIO(a_repeated_call_allocates_nothing) { run_threads(1, repeat_calls); }
