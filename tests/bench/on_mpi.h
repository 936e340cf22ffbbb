/* What host_bench.c asks of a library, from MPI. */
#include <mpi.h>

static MPI_Datatype type;
static MPI_Op sum;

static void add_bfloat16(void *in, void *inout, int *count, MPI_Datatype *unused) {
    (void)unused;
    const uint16_t *restrict a = in;
    uint16_t *restrict b = inout;
    for (int i = 0, n = *count; i < n; i++) b[i] = narrow(widen(a[i]) + widen(b[i]));
}

/* Sets `rank` and `world`, and returns the seconds that joining took. */
static double join(void) {
    double start = now();
    MPI_Init(NULL, NULL);
    double seconds = now() - start;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world);
    type = element == sizeof(float) ? MPI_FLOAT : MPI_UINT16_T;
    sum = MPI_SUM;
    if (type != MPI_FLOAT) MPI_Op_create(add_bfloat16, 1, &sum);
    return seconds;
}

static int leave(void) {
    if (sum != MPI_SUM) MPI_Op_free(&sum);
    return MPI_Finalize();
}

static char *allocate(size_t bytes) { return page_aligned(bytes); }
static void release(char *buffer) { free(buffer); }
static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static double slowest(double seconds) {
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static void call(char *in, char *out, int n) {
    MPI_Comm all = MPI_COMM_WORLD;
    switch (collective) {
    case ALL_REDUCE: MPI_Allreduce(in, out, n, type, sum, all); break;
    case REDUCE: MPI_Reduce(in, out, n, type, sum, ROOT, all); break;
    case BROADCAST: MPI_Bcast(in, n, type, ROOT, all); break;
    case ALL_GATHER: MPI_Allgather(in, n, type, out, n, type, all); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, n, type, sum, all); break;
    case ALL_TO_ALL: MPI_Alltoall(in, n, type, out, n, type, all); break;
    default:
        MPI_Sendrecv(in, n, type, (rank + 1) % world, 0, out, n, type, (rank + world - 1) % world, 0, all,
                     MPI_STATUS_IGNORE);
    }
}
