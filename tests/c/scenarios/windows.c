/* Windows and one-sided calls, in host memory. */
#include "harness.h"

enum { COUNT = 100000 };

static void ring(Rank *me, int is_ours) {
    static _Thread_local int source[COUNT];
    const int right = (me->rank + 1) % me->size, left = (me->rank + me->size - 1) % me->size;
    ncclWaitSignalDesc_t awaited = {.opCnt = 2, .peer = left};
    ncclWindow_t window;
    void *own, *theirs;
    int *part = malloc(sizeof source);
    if (is_ours) free(part), OK(ncclMemAlloc((void **)&part, sizeof source));
    memset(part, 0, sizeof source);
    OK(ncclCommWindowRegister(me->comm, part, sizeof source, &window, NCCL_WIN_COLL_SYMMETRIC));
    for (int i = 0; i < COUNT; i++) source[i] = me->rank + i;

#define PUT(count, offset, signal) \
    ncclPutSignal(source, count, ncclInt, right, window, offset, signal, 0, 0, me->comm, NULL)
    REFUSED(PUT(COUNT, 4, 0), ncclInvalidArgument, "outside");
    REFUSED(PUT(1, 0, -1), ncclInvalidArgument, "-1");
    /* A wait comes first in this group, and must not hold up the rest. */
    OK(ncclGroupStart());
    OK(ncclWaitSignal(1, &awaited, me->comm, NULL));
    OK(PUT(COUNT - 1, 4, 0));
    OK(ncclSignal(right, 0, 0, 0, me->comm, NULL));
    OK(ncclGroupEnd());
    for (int i = 0; i < COUNT; i++) CHECK(part[i] == (i ? left + i - 1 : 0));

    OK(ncclGetPeerDevicePointer(window, 8, me->rank, &own));
    OK(ncclGetPeerDevicePointer(window, 8, right, &theirs));
    CHECK(own == part + 2 && total(me->comm, 1) == me->size);
    if (is_ours && !strcmp(getenv("ALLFOLD_TRANSPORT"), "shm")) CHECK(theirs);
    if (theirs) CHECK(*(int *)theirs == me->rank + 1);
    REFUSED(ncclGetPeerDevicePointer(window, sizeof source, right, &own), ncclInvalidArgument, "outside");
    meet(me);
    OK(ncclCommWindowDeregister(me->comm, window));
    REFUSED(PUT(1, 0, 0), ncclInvalidArgument, "deregistered");
    is_ours ? OK(ncclMemFree(part)) : free(part);
}

static void rings(Rank *me) { ring(me, 0), ring(me, 1); }

SCENARIO(puts_go_round_a_ring_of_windows) { run_processes(3, rings, -1); }

SCENARIO(one_thread_registers_windows_in_a_group) {
    ncclComm_t comms[2];
    ncclWindow_t windows[2];
    ncclWaitSignalDesc_t awaited = {.opCnt = 1, .peer = 0};
    int parts[2] = {0, 0}, seven = 7;
    OK(ncclCommInitAll(comms, 2, NULL));
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) OK(ncclCommWindowRegister(comms[i], &parts[i], 4, &windows[i], 0));
    OK(ncclGroupEnd());
    REFUSED(ncclPutSignal(&seven, 1, ncclInt, 1, windows[1], 0, 0, 0, 0, comms[0], NULL),
            ncclInvalidArgument, "not a window of this communicator");
    OK(ncclPutSignal(&seven, 1, ncclInt, 1, windows[0], 0, 0, 0, 0, comms[0], NULL));
    OK(ncclWaitSignal(1, &awaited, comms[1], NULL));
    CHECK(parts[0] == 0 && parts[1] == 7);
    for (int i = 0; i < 2; i++) OK(ncclCommDestroy(comms[i]));
}
