/* What host_bench.c asks of a library, from allfold's C ABI. The program forks its own ranks. */
#include <allfold.h>
#include <sys/wait.h>
#include <unistd.h>

static ncclComm_t comm;
static ncclDataType_t type;

static void check(ncclResult_t result) {
    if (result != ncclSuccess) die(ncclGetLastError(comm));
}

/* Sets `rank` and `world`, and returns the seconds that joining took. */
static double join(void) {
    const char *ranks = getenv("BENCH_RANKS");
    if (!ranks || (world = atoi(ranks)) < 1) die("BENCH_RANKS must be the number of ranks");
    int ids[2];
    if (pipe(ids)) die("cannot make a pipe");
    for (int child = 1; child < world && rank == 0; child++) {
        pid_t pid = fork();
        if (pid < 0) die("cannot fork");
        if (pid == 0) rank = child, close(ids[1]);
    }
    double start = now();
    ncclUniqueId id;
    if (rank == 0) check(ncclGetUniqueId(&id));
    for (int child = 1; child < world && rank == 0; child++)
        if (write(ids[1], &id, sizeof id) != sizeof id) die("cannot hand on the id");
    if (rank != 0 && read(ids[0], &id, sizeof id) != sizeof id) die("no id came");
    check(ncclCommInitRank(&comm, world, id, rank));
    type = element == sizeof(float) ? ncclFloat32 : ncclBfloat16;
    return now() - start;
}

static int leave(void) {
    check(ncclCommDestroy(comm));
    int failed = 0;
    for (int status; wait(&status) > 0;) failed |= status != 0;
    return failed;
}

static char *allocate(size_t bytes) {
    if (!getenv("BENCH_ALLOCATOR")) return page_aligned(bytes);
    void *buffer;
    check(ncclMemAlloc(&buffer, bytes));
    return buffer;
}

static void release(char *buffer) {
    if (getenv("BENCH_ALLOCATOR")) check(ncclMemFree(buffer));
    else free(buffer);
}

static void barrier(void) { check(allfoldBarrier(comm)); }

static double slowest(double seconds) {
    check(ncclAllReduce(&seconds, &seconds, 1, ncclFloat64, ncclMax, comm, NULL));
    return seconds;
}

static void call(char *in, char *out, int n) {
    switch (collective) {
    case ALL_REDUCE: check(ncclAllReduce(in, out, n, type, ncclSum, comm, NULL)); break;
    case REDUCE: check(ncclReduce(in, out, n, type, ncclSum, ROOT, comm, NULL)); break;
    case BROADCAST: check(ncclBcast(in, n, type, ROOT, comm, NULL)); break;
    case ALL_GATHER: check(ncclAllGather(in, out, n, type, comm, NULL)); break;
    case REDUCE_SCATTER: check(ncclReduceScatter(in, out, n, type, ncclSum, comm, NULL)); break;
    case ALL_TO_ALL: check(ncclAlltoAll(in, out, n, type, comm, NULL)); break;
    default:
        check(ncclGroupStart());
        check(ncclSend(in, n, type, (rank + 1) % world, comm, NULL));
        check(ncclRecv(out, n, type, (rank + world - 1) % world, comm, NULL));
        check(ncclGroupEnd());
    }
}
