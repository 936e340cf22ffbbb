/* What NCCL added after 2.27, as clients built with its newer headers call it. */
#include "harness.h"

typedef struct {
    int size, rank, stride;
} Team;
Team ncclTeamWorld(ncclComm_t), ncclTeamRail(ncclComm_t), ncclTeamLsa(ncclComm_t);
Team ncclTeamCft(ncclComm_t, int), ncclTeamCftMultimem(ncclComm_t);
int ncclTeamRankToWorld(ncclComm_t, Team, int), ncclTeamRankToLsa(ncclComm_t, Team, int);
int ncclLLA2ACalcSlots(int, int);
ncclResult_t ncclCommQueryProperties(ncclComm_t, void *);

/* How each of NCCL's growing structs starts. */
typedef struct {
    size_t size;
    unsigned magic, version;
    int fields[];
} Head;

static Head *headed(size_t size) {
    const Head head = {size, NCCL_API_MAGIC, 23207};
    return guarded(&head, sizeof head, size);
}

static void call_configs(Rank *me) {
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    const size_t sizes[] = {64, 72, 160};
    int x = 1;
#define SUM(config) ncclAllReduceConfig(&x, &x, 1, ncclInt, ncclSum, me->comm, NULL, config)
    CHECK(sizeof config == 72);
    OK(SUM(NULL));
    for (int i = 0; i < 3; i++) {
        config.size = sizes[i];
        OK(SUM(guarded(&config, sizeof config, sizes[i])));
    }
    config.size = sizeof config;
    OK(ncclGroupStart());
    OK(SUM(&config));
    OK(ncclGroupEnd());

    config.launchCompletionEvent = (void *)&x;
    REFUSED(SUM(&config), ncclInvalidUsage, "host memory only");
    config.magic = 0;
    REFUSED(SUM(&config), ncclInvalidArgument, "NCCL_COLLCONFIG_INITIALIZER");
    CHECK(x == 32 && total(me->comm, 1) == 2);
}

SCENARIO(call_configs_of_every_size) { run_threads(2, call_configs); }

static uint64_t statistic(Rank *me, ncclCommMemStat_t which) {
    uint64_t value = 99;
    OK(ncclCommMemStats(me->comm, which, &value));
    return value;
}

static void suspend(Rank *me) {
    uint64_t x = 0;
    REFUSED(ncclCommResume(me->comm), ncclInvalidUsage, "not suspended");
    OK(ncclCommSuspend(me->comm, 0));
    for (int round = 0; round < 2; round++) {
        CHECK(total(me->comm, 1) == 2 && statistic(me, ncclStatGpuMemSuspended) == 0);
        OK(ncclCommSuspend(me->comm, NCCL_SUSPEND_MEM));
        CHECK(statistic(me, ncclStatGpuMemSuspended) == 1);
        REFUSED(ncclCommSuspend(me->comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "is suspended");
        REFUSED(ncclBcast(&x, 1, ncclUint64, 0, me->comm, NULL), ncclInvalidUsage, "ncclCommResume");
        OK(ncclCommResume(me->comm));
    }
    CHECK(statistic(me, ncclStatGpuMemSuspend) == 0 && statistic(me, ncclStatGpuMemTotal) == 0);
    REFUSED(ncclCommMemStats(me->comm, (ncclCommMemStat_t)4, &x), ncclInvalidArgument, "4 is not");
    REFUSED(ncclCommMemStats(me->comm, ncclStatGpuMemTotal, NULL), ncclInvalidArgument, "NULL");
}

SCENARIO(a_suspended_communicator_refuses_calls_until_it_resumes) { run_threads(2, suspend); }

static void *revoke_soon(void *comm) {
    usleep(50000);
    OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    return NULL;
}

/* Rank 2 never makes the call, and the others go on without it. */
static void revoke_and_shrink(Rank *me) {
    int x = 1, absent = 2;
    REFUSED(ncclCommRevoke(me->comm, 1), ncclInvalidArgument, "flags is 1");
    CHECK(total(me->comm, 1) == 3);
    meet(me);
    if (me->rank != absent) {
        pthread_t watchdog;
        ncclComm_t rest;
        CHECK(pthread_create(&watchdog, NULL, revoke_soon, me->comm) == 0);
        CHECK(ncclAllReduce(&x, &x, 1, ncclInt, ncclSum, me->comm, NULL) != ncclSuccess);
        CHECK(pthread_join(watchdog, NULL) == 0);
        OK(settle(me->comm));
        OK(ncclCommShrink(me->comm, &absent, 1, &rest, NULL, NCCL_SHRINK_ABORT));
        CHECK(total(rest, 1) == 2);
        OK(ncclCommDestroy(rest));
    }
    meet(me);
}

SCENARIO(revoking_ends_a_stuck_call_and_leaves_the_handle) {
    OK(ncclCommRevoke(NULL, NCCL_REVOKE_DEFAULT));
    run_threads(3, revoke_and_shrink);
}

static int is(Team team, int size, int rank) {
    return team.size == size && team.rank == rank && team.stride == 1;
}

static void properties_and_teams(Rank *me) {
    /* rank, nRanks, cudaDev, nvmlDev, two flags, ginType, nLsaTeams, hostRmaSupport, and then nothing on offer. */
    const int wanted[46] = {me->rank, 3, -1, -1, 0, 0, 3, 1};
    const size_t sizes[] = {40, 56, 144, 152, 200};
    for (int i = 0; i < 5; i++) {
        Head *properties = headed(sizes[i]);
        OK(ncclCommQueryProperties(me->comm, properties));
        CHECK(properties->size == sizes[i] && properties->version == 23207);
        CHECK(memcmp(properties->fields, wanted, sizes[i] - sizeof(Head)) == 0);
    }
    REFUSED(ncclCommQueryProperties(me->comm, NULL), ncclInvalidArgument, "NULL");

    const Team world = ncclTeamWorld(me->comm), own = ncclTeamLsa(me->comm);
    CHECK(is(world, 3, me->rank) && is(ncclTeamRail(me->comm), 3, me->rank) && is(own, 1, 0));
    CHECK(is(ncclTeamCft(me->comm, 0), 1, 0) && is(ncclTeamCftMultimem(me->comm), 1, 0));
    CHECK(ncclTeamRankToWorld(me->comm, own, 0) == me->rank);
    CHECK(ncclTeamRankToWorld(me->comm, world, 2) == 2);
    CHECK(ncclTeamRankToLsa(me->comm, world, me->rank) == 0);
    CHECK(ncclTeamRankToWorld(NULL, own, 0) == -1 && ncclLLA2ACalcSlots(5, 9) == 10);
}

SCENARIO(properties_and_teams_offer_no_device_api) { run_threads(3, properties_and_teams); }

static ncclResult_t encrypt_with(const char *key) {
    ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    config.mode = NCCL_ENCRYPTION_MODE_PSK, config.psk = key;
    return ncclSetEncryption(&config);
}

static void sum_up(Rank *me) { CHECK(total(me->comm, 1) == me->size); }

SCENARIO(encryption_needs_one_key_and_a_refusal_sends_nothing) {
    ncclComm_t comm, pair[2];
    ncclUniqueId id;
    int none = 0;
    OK(ncclCommInitAll(&comm, 1, NULL));
    OK(ncclGetUniqueId(&id));
    REFUSED(encrypt_with("short"), ncclInvalidArgument, "32 characters");
#define NOT_ENCRYPTED(call) REFUSED(call, ncclInvalidUsage, "ncclSetEncryption was refused")
    NOT_ENCRYPTED(ncclCommInitRank(pair, 1, id, 0));
    NOT_ENCRYPTED(ncclCommInitAll(pair, 1, NULL));
    NOT_ENCRYPTED(ncclCommSplit(comm, 0, 0, pair, NULL));
    NOT_ENCRYPTED(ncclCommShrink(comm, &none, 0, pair, NULL, NCCL_SHRINK_DEFAULT));
    NOT_ENCRYPTED(ncclCommGrow(comm, 2, &id, -1, pair, NULL));

    OK(encrypt_with("a key of thirty-two characters or more"));
    run_threads(3, sum_up);
    OK(ncclGroupStart());
    OK(ncclCommInitRank(&pair[0], 2, id, 0));
    OK(ncclSetEncryption(NULL));
    OK(ncclCommInitRank(&pair[1], 2, id, 1));
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "encryption");
}

SCENARIO(one_thread_grows_a_communicator_with_an_id_that_serves_once) {
    ncclComm_t old[2], grown[3], other;
    ncclUniqueId id;
    int values[3] = {1, 2, 4};
    OK(ncclCommInitAll(old, 2, NULL));
    OK(ncclCommGetUniqueId(old[1], &id));
    REFUSED(ncclCommGrow(old[1], 3, &id, 1, &other, NULL), ncclInvalidArgument, "gives -1");
    REFUSED(ncclCommGrow(NULL, 3, NULL, 2, &other, NULL), ncclInvalidArgument, "NULL");
    OK(ncclGroupStart());
    OK(ncclCommGrow(old[0], 3, NULL, -1, &grown[0], NULL));
    OK(ncclCommGrow(old[1], 3, &id, -1, &grown[1], NULL));
    OK(ncclCommGrow(NULL, 3, &id, 2, &grown[2], NULL));
    OK(ncclGroupEnd());
    REFUSED(ncclCommGrow(grown[1], 4, &id, -1, &other, NULL), ncclInvalidArgument, "has been used");
    OK(ncclGroupStart());
    for (int i = 0; i < 3; i++)
        OK(ncclAllReduce(&values[i], &values[i], 1, ncclInt, ncclSum, grown[i], NULL));
    OK(ncclGroupEnd());
    CHECK(values[0] == 7 && values[2] == 7 && other == NULL);
}

SCENARIO(parameters_are_the_settings) {
    ncclParamHandle_t handle;
    const char *text, **keys;
    char room[8];
    int length, count;
    int32_t number;
    uint8_t byte;
    setenv("NCCL_MAX_CTAS", "300", 1), setenv("ALLFOLD_SECRET", "private", 1);
    OK(ncclParamBind(&handle, "NCCL_MAX_CTAS"));
    OK(ncclParamGetI32(handle, &number));
    OK(ncclParamGetStr(handle, &text));
    OK(ncclParamGet(handle, room, sizeof room, &length));
    CHECK(number == 300 && strcmp(text, "300") == 0 && length == 8);
    REFUSED(ncclParamGetU8(handle, &byte), ncclInvalidArgument, "type u8");
    REFUSED(ncclParamGet(handle, room, 4, &length), ncclInvalidArgument, "8 bytes");
    OK(ncclParamBind(&handle, "NCCL_CUMEM_ENABLE"));
    OK(ncclParamGetU8(handle, &byte));
    CHECK(byte == 1);
    REFUSED(ncclParamBind(&handle, "NCCL_NOTHING"), ncclInvalidArgument, "NCCL_NOTHING");
    REFUSED(ncclParamGetStr((ncclParamHandle_t)room, &text), ncclInvalidArgument, "not a handle");
    OK(ncclParamGetAllParameterKeys(&keys, &count));
    CHECK(count > 30);
    while (count--) {
        OK(ncclParamGetParameter(keys[count], &text, &length));
        CHECK((int)strlen(text) == length && !strstr(text, "private") && !strchr(text, '`'));
    }
}

static float estimate(Rank *me, size_t count, int calls) {
    static float untouched[1 << 20];
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    OK(ncclGroupStart());
    while (calls--) OK(ncclAllReduce(untouched, untouched, count, ncclFloat, ncclSum, me->comm, NULL));
    OK(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

static void estimates(Rank *me) {
    const float small = estimate(me, 2, 1), large = estimate(me, 1 << 20, 1);
    CHECK(small > 0.1f && small < 100 && large > 100 && large < 100000);
    CHECK(estimate(me, 1 << 20, 2) > 1.99f * large && estimate(me, 1, 0) == 0);
}

SCENARIO(a_simulated_group_takes_longer_with_more_bytes) { run_threads(2, estimates); }
