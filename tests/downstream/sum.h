/* What the C projects here run: an all-reduce of host buffers between two ranks in one thread. */
#include <nccl.h>

/* Adds one rank's `a` to the other's `b`. Gives -1 if a call fails or the ranks' results differ. */
static int sum_over_two_ranks(int a, int b) {
    int inputs[2] = {a, b}, sums[2] = {0, 0}, failed = 0;
    ncclComm_t comms[2];
    ncclUniqueId id;
    if (ncclGetUniqueId(&id) || ncclGroupStart()) return -1;
    for (int rank = 0; rank < 2; rank++) failed |= ncclCommInitRank(&comms[rank], 2, id, rank);
    if (ncclGroupEnd() || failed || ncclGroupStart()) return -1;
    for (int rank = 0; rank < 2; rank++)
        failed |= ncclAllReduce(&inputs[rank], &sums[rank], 1, ncclInt32, ncclSum, comms[rank], NULL);
    failed |= ncclGroupEnd();
    for (int rank = 0; rank < 2; rank++) failed |= ncclCommDestroy(comms[rank]);
    return failed || sums[0] != sums[1] ? -1 : sums[0];
}
