/* Groups, and one thread that drives many ranks. */
#include <time.h>

#include "harness.h"

enum { SIZE = 4 };

/* Rank i gives i + 1. */
static void sum_in_one_thread(ncclComm_t *comms, int size, int expected) {
    int values[SIZE];
    OK(ncclGroupStart());
    for (int i = 0; i < size; i++) {
        values[i] = i + 1;
        OK(ncclAllReduce(&values[i], &values[i], 1, ncclInt, ncclSum, comms[i], NULL));
    }
    OK(ncclGroupEnd());
    for (int i = 0; i < size; i++) CHECK(values[i] == expected);
}

SCENARIO(one_thread_joins_splits_and_ends_every_rank) {
    ncclComm_t comms[SIZE], children[SIZE];
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    for (int i = 0; i < SIZE; i++) OK(ncclCommInitRank(&comms[i], SIZE, id, i));
    OK(ncclGroupEnd());
    sum_in_one_thread(comms, SIZE, 10);

    OK(ncclGroupStart());
    for (int i = 0; i < SIZE; i++)
        OK(ncclCommSplit(comms[i], i < 3 ? 5 : NCCL_SPLIT_NOCOLOR, -i, &children[i], NULL));
    OK(ncclGroupEnd());
    CHECK(children[3] == NULL);
    for (int i = 0, rank; i < 3; i++) {
        OK(ncclCommUserRank(children[i], &rank));
        CHECK(rank == 2 - i);
    }

    OK(ncclGroupStart());
    for (int i = 0; i < SIZE; i++) OK(ncclCommFinalize(comms[i]));
    for (int i = 0; i < SIZE; i++) OK(ncclCommDestroy(comms[i]));
    OK(ncclGroupEnd());
    sum_in_one_thread(children, 3, 6);
    for (int i = 0; i < SIZE; i++) OK(ncclCommDestroy(children[i]));
}

SCENARIO(nested_groups_start_at_the_outermost_end) {
    ncclComm_t comms[2], alone;
    int values[3] = {1, 2, 7}, received = 0;
    OK(ncclCommInitAll(comms, 2, NULL));
    OK(ncclCommInitAll(&alone, 1, NULL));
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) {
        OK(ncclGroupStart());
        OK(ncclAllReduce(&values[i], &values[i], 1, ncclInt, ncclSum, comms[i], NULL));
        OK(ncclGroupEnd());
    }
    OK(ncclRecv(&received, 1, ncclInt, 0, alone, NULL));
    OK(ncclSend(&values[2], 1, ncclInt, 0, alone, NULL));
    CHECK(values[0] == 1 && values[1] == 2 && received == 0);
    OK(ncclGroupEnd());
    CHECK(values[0] == 3 && values[1] == 3 && received == 7);
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no open group");
    REFUSED(ncclSend(values, 1, ncclInt, 0, alone, NULL), ncclInvalidUsage, "same group");
}

static void *use_alone(void *comm) {
    int in = 5, out = 0;
    OK(ncclAllReduce(&in, &out, 1, ncclInt, ncclSum, comm, NULL));
    CHECK(out == 5);
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no open group");
    return NULL;
}

SCENARIO(a_group_belongs_to_its_thread) {
    ncclComm_t comm;
    pthread_t other;
    OK(ncclCommInitAll(&comm, 1, NULL));
    OK(ncclGroupStart());
    CHECK(pthread_create(&other, NULL, use_alone, comm) == 0 && pthread_join(other, NULL) == 0);
    OK(ncclGroupEnd());
    /* The other thread's error is the only one so far. */
    CHECK(strstr(ncclGetLastError(NULL), "no open group"));
}

SCENARIO(a_refused_call_drops_its_whole_group) {
    ncclComm_t comms[2];
    int x = 1;
    OK(ncclCommInitAll(comms, 2, NULL));
    OK(ncclGroupStart());
    OK(ncclBcast(&x, 1, ncclInt, 1, comms[0], NULL));
    REFUSED(ncclBcast(&x, 1, ncclInt, 2, comms[1], NULL), ncclInvalidArgument, "root 2");
    REFUSED(ncclGroupEnd(), ncclInvalidArgument, "root 2");

    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    OK(ncclGroupStart());
    OK(ncclBcast(&x, 1, ncclInt, 1, comms[0], NULL));
    info.estimatedTime = -5;
    OK(ncclGroupSimulateEnd(&info));
    CHECK(info.estimatedTime > 0);
    sum_in_one_thread(comms, 2, 3);

    OK(ncclGroupStart());
    OK(ncclBcast(&x, 1, ncclInt, 1, comms[0], NULL));
    REFUSED(ncclGroupSimulateEnd(NULL), ncclInvalidArgument, "info is NULL");
    sum_in_one_thread(comms, 2, 3);
}

SCENARIO(a_group_that_cannot_finish_joining_does_not_wait) {
    ncclComm_t first, second;
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    OK(ncclCommInitRank(&first, 2, id, 0));
    REFUSED(allfoldBarrier(first), ncclInvalidUsage, "ncclGroupEnd first");
    CHECK(ncclCommInitRank(&second, 2, id, 2) == ncclInvalidArgument && second == NULL);
    CHECK(ncclGroupEnd() == ncclInvalidUsage);
    CHECK(settle(first) != ncclSuccess);
    OK(ncclCommDestroy(first));
}

static ncclComm_t used_at_exit;

static void exit_handler(void) {
    OK(ncclGroupStart());
    OK(ncclCommDestroy(used_at_exit));
    OK(ncclGroupEnd());
    REFUSED(ncclCommAbort(used_at_exit), ncclInvalidArgument, "destroyed");
}

SCENARIO(an_exit_handler_may_end_communicators) {
    OK(ncclCommInitAll(&used_at_exit, 1, NULL));
    sum_in_one_thread(&used_at_exit, 1, 1);
    atexit(exit_handler);
}

/* The processor time of one group in which two ranks exchange and add up `count` numbers. */
static clock_t time_group(ncclComm_t *comms, int count) {
    int(*numbers)[2][2] = calloc(count, sizeof *numbers), one = 1;
    clock_t start = clock();
    OK(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++)
        for (int i = 0; i < count; i++) {
            OK(ncclSend(&one, 1, ncclInt, 1 - rank, comms[rank], NULL));
            OK(ncclRecv(&numbers[i][rank][0], 1, ncclInt, 1 - rank, comms[rank], NULL));
            OK(ncclAllReduce(&one, &numbers[i][rank][1], 1, ncclInt, ncclSum, comms[rank], NULL));
        }
    OK(ncclGroupEnd());
    clock_t time = clock() - start;
    for (int i = 0; i < count; i++) CHECK(!memcmp(numbers[i], (int[]){1, 2, 1, 2}, sizeof *numbers));
    free(numbers);
    return time;
}

SCENARIO(a_groups_time_grows_in_line_with_its_calls) {
    ncclComm_t comms[2];
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) OK(ncclCommInitRank(&comms[i], 2, id, i));
    OK(ncclGroupEnd());
    clock_t few = time_group(comms, 1000);
    CHECK(time_group(comms, 16 * 1000) < 64 * few);
    for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]));
}
