/* A bad argument gives an error in words, touches no memory, and leaves the communicator working. */
#include "harness.h"

#define INVALID(call, words) REFUSED(call, ncclInvalidArgument, words)

static void bad_calls(Rank *me) {
    int in[4] = {1, 2, 3, 4}, out[4] = {0};
    ncclComm_t comm = me->comm, child;
    ncclRedOp_t op, destroyed;
    INVALID(ncclAllReduce(NULL, out, 1, ncclInt, ncclSum, comm, NULL), "input is null");
    INVALID(ncclAllReduce(in, NULL, 1, ncclInt, ncclSum, comm, NULL), "output is null");
    INVALID(ncclAllReduce(in, out, 1, ncclNumTypes, ncclSum, comm, NULL), "12 is not an element type");
    INVALID(ncclAllReduce(in, out, 1, (ncclDataType_t)-1, ncclSum, comm, NULL), "-1 is not an element");
    INVALID(ncclAllReduce(in, out, 1, ncclInt, ncclMaxRedOp, comm, NULL), "operator");
    INVALID(ncclAllReduce(in, out, SIZE_MAX / 4 + 2, ncclInt, ncclSum, comm, NULL), "shorter than");
    INVALID(ncclAllGather(in, out, SIZE_MAX / 2 + 2, ncclInt8, comm, NULL), "shorter than");
    INVALID(ncclAllReduce(out, out + 1, 3, ncclInt, ncclSum, comm, NULL), "overlap");
    INVALID(ncclBroadcast(in, out, 1, ncclInt, 2, comm, NULL), "root 2");
    INVALID(ncclReduce(in, out, 1, ncclInt, ncclSum, -1, comm, NULL), "root is -1");
    INVALID(ncclSend(in, 1, ncclInt, 2, comm, NULL), "peer 2");
    INVALID(ncclRecv(out, 1, ncclInt, INT_MIN, comm, NULL), "peer is -2147483648");

    INVALID(ncclRedOpCreatePreMulSum(NULL, in, ncclInt, ncclScalarDevice, comm), "op is NULL");
    INVALID(ncclRedOpCreatePreMulSum(&op, NULL, ncclInt, ncclScalarDevice, comm), "scalar is NULL");
    INVALID(ncclRedOpCreatePreMulSum(&op, in, ncclInt, (ncclScalarResidence_t)2, comm), "residence");
    OK(ncclRedOpCreatePreMulSum(&destroyed, in, ncclInt, ncclScalarHostImmediate, comm));
    OK(ncclRedOpDestroy(destroyed, comm));
    OK(ncclRedOpCreatePreMulSum(&op, in, ncclInt, ncclScalarHostImmediate, comm));
    INVALID(ncclAllReduce(in, out, 1, ncclInt, destroyed, comm, NULL), "not a live operator");
    INVALID(ncclAllReduce(in, out, 1, ncclFloat, op, comm, NULL), "made for int32, not float32");
    INVALID(ncclRedOpDestroy(ncclSum, comm), "not a live operator");
    OK(ncclCommSplit(comm, 0, 0, &child, NULL));
    INVALID(ncclAllReduce(in, out, 1, ncclInt, op, child, NULL), "not a live operator");
    OK(ncclCommDestroy(child));

    INVALID(ncclCommCount(comm, NULL), "NULL");
    INVALID(ncclCommGetAsyncError(comm, NULL), "NULL");
    INVALID(ncclCommRegister(comm, in, 4, NULL), "NULL");
    INVALID(ncclCommWindowDeregister(comm, (ncclWindow_t)in), "not a window");
    INVALID(ncclCommSplit(comm, 0, 0, NULL, NULL), "NULL");
    INVALID(ncclCommShrink(comm, NULL, 1, &child, NULL, 0), "NULL");
    INVALID(ncclCommShrink(comm, in, -1, &child, NULL, 0), "-1");
    INVALID(ncclCommShrink(comm, &in[3], 1, &child, NULL, NCCL_SHRINK_ABORT), "4");
    INVALID(ncclCommShrink(comm, &me->rank, 1, &child, NULL, NCCL_SHRINK_ABORT), "rank");
    INVALID(ncclCommShrink(comm, in, 1, &child, NULL, 2), "flags is 2");

    CHECK(!out[0] && !out[1] && !out[2] && !out[3] && total(comm, 1) == 2);
}

SCENARIO(bad_arguments_to_calls) { run_threads(2, bad_calls); }

SCENARIO(bad_arguments_to_joining) {
    ncclUniqueId id, junk;
    ncclComm_t comm;
    memset(&junk, 0, sizeof junk);
    INVALID(ncclGetVersion(NULL), "NULL");
    INVALID(ncclGetUniqueId(NULL), "NULL");
    INVALID(ncclMemAlloc(NULL, 8), "NULL");
    OK(ncclGetUniqueId(&id));
    INVALID(ncclCommInitRank(NULL, 1, id, 0), "NULL");
    INVALID(ncclCommInitRank(&comm, -1, id, 0), "-1");
    INVALID(ncclCommInitRank(&comm, 0, id, 0), "0");
    INVALID(ncclCommInitRank(&comm, 2, id, 2), "2");
    INVALID(ncclCommInitRank(&comm, 1, junk, 0), "id");
    INVALID(ncclCommInitRankScalable(&comm, 1, 0, 0, &id, NULL), "one id");
    INVALID(ncclCommInitAll(NULL, 1, NULL), "NULL");
    INVALID(ncclCommInitAll(&comm, 1, (int[]){-3}), "-3");
    CHECK(ncclCommInitAll(&comm, 1, (int[]){0}) != ncclSuccess && comm == NULL);
    for (int code = -2; code < 12; code++) CHECK(strlen(ncclGetErrorString((ncclResult_t)code)) > 0);
}

static void refuses_handle(ncclComm_t comm, const char *words) {
    int x = 7;
    ncclResult_t state = ncclNumResults;
    ncclComm_t child;
    INVALID(ncclAllReduce(&x, &x, 1, ncclInt, ncclSum, comm, NULL), words);
    INVALID(ncclCommCount(comm, &x), words);
    INVALID(ncclCommGetAsyncError(comm, &state), words);
    INVALID(ncclCommSplit(comm, 0, 0, &child, NULL), words);
    INVALID(ncclCommDeregister(comm, NULL), words);
    CHECK(x == 7 && state == ncclNumResults && strstr(ncclGetLastError(comm), words));
    if (!comm) return;
    INVALID(ncclCommFinalize(comm), words);
    INVALID(ncclCommDestroy(comm), words);
    INVALID(ncclCommAbort(comm), words);
}

SCENARIO(destroyed_and_foreign_handles) {
    ncclComm_t destroyed, aborted, live;
    OK(ncclCommInitAll(&destroyed, 1, NULL));
    OK(ncclCommDestroy(destroyed));
    OK(ncclCommInitAll(&aborted, 1, NULL));
    OK(ncclCommAbort(aborted));
    OK(ncclCommInitAll(&live, 1, NULL));
    refuses_handle(destroyed, "destroyed or aborted");
    refuses_handle(aborted, "destroyed or aborted");
    refuses_handle(NULL, "NULL");
    refuses_handle((ncclComm_t)&live, "not a communicator");
    refuses_handle((ncclComm_t)16, "not a communicator");
    refuses_handle((ncclComm_t)((uintptr_t)live + 1), "not a communicator");
    OK(ncclCommDestroy(NULL));
    OK(ncclCommAbort(NULL));
    CHECK(total(live, 4) == 4);
}

SCENARIO(versions) {
    int version;
    char words[64];
    OK(ncclGetVersion(&version));
    CHECK(version == NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH) && NCCL_VERSION(2, 8, 4) == 2804);
    OK(allfoldGetVersion(&version));
    CHECK(version == ALLFOLD_VERSION_CODE);
    OK(allfoldCheckVersion());
    snprintf(words, sizeof words, "allfold %d.%d.%d", ALLFOLD_MAJOR, ALLFOLD_MINOR, ALLFOLD_PATCH);
    CHECK(strstr(allfoldGetVersionString(), words) == allfoldGetVersionString());
    REFUSED(allfoldCheckHeaderVersion(ALLFOLD_VERSION(98, 7, 6)), ncclInvalidUsage, "allfold.h 98.7.6");
    CHECK(strstr(ncclGetLastError(NULL), words));
}
