/*
 * What allfold offers beyond NCCL 2.27's interface.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef ALLFOLD_H_
#define ALLFOLD_H_

/* In quotes, so that the copy beside this file wins over any other on the include path. */
#include "nccl.h"

#if !defined(ALLFOLD_MAJOR)
#error "another library's nccl.h was included before allfold.h: put allfold's include folder first"
#elif ALLFOLD_MAJOR != 0 || ALLFOLD_MINOR != 1 || ALLFOLD_PATCH != 0
#error "nccl.h and allfold.h come from different releases of allfold"
#endif

/* Build scripts read these with regular expressions, so they stay literal. */
#define ALLFOLD_MAJOR 0
#define ALLFOLD_MINOR 1
#define ALLFOLD_PATCH 0

#define ALLFOLD_VERSION(major, minor, patch) ((major) * 1000000 + (minor) * 1000 + (patch))
#define ALLFOLD_VERSION_CODE ALLFOLD_VERSION(ALLFOLD_MAJOR, ALLFOLD_MINOR, ALLFOLD_PATCH)

#ifdef __cplusplus
extern "C" {
#endif

/* Writes the library's ALLFOLD_VERSION_CODE. */
ncclResult_t allfoldGetVersion(int *version);

/* "allfold X.Y.Z implements NCCL A.B.C". */
const char *allfoldGetVersionString(void);

/* Hands the library the version that this program was compiled with. If the library is another
 * release the result is ncclInvalidUsage, and ncclGetLastError has both numbers. */
#define allfoldCheckVersion() allfoldCheckHeaderVersion(ALLFOLD_VERSION_CODE)
ncclResult_t allfoldCheckHeaderVersion(int version);

/* Returns once every rank has called it. It is a host call: it does not wait for streams. */
ncclResult_t allfoldBarrier(ncclComm_t comm);

/* Stops `comm`, agrees with the other living ranks on who is gone, and makes the survivors'
 * communicator. Every living rank calls it, outside any group, and it always blocks. `gone` gets
 * those ranks in ascending order, and needs room for one less than all of `comm`; `count` gets
 * their number. Either may be NULL. `comm` must still be destroyed. */
ncclResult_t allfoldCommRecover(ncclComm_t comm, ncclComm_t *survivors, int *gone, int *count);

/* Lets a minority of the ranks shrink or recover `comm`, although ranks that fell silent may be
 * alive. The caller then makes sure that those do not go on too. */
ncclResult_t allfoldCommOverruleQuorum(ncclComm_t comm);

/* The collectives below behave as NCCL's do, in groups and graphs too. They take every
 * ncclDataType_t and ncclRedOp_t, and also these, which NCCL's own functions refuse. */
typedef unsigned int allfoldDataType_t;
enum {
    allfoldInt16 = 12,
    allfoldUint16 = 13,
    /* One byte, 0 or 1. A sum or maximum is "or", a product or minimum "and"; it has no average. */
    allfoldBool = 14
};

/* For integers and booleans. */
typedef unsigned int allfoldRedOp_t;
enum { allfoldBitAnd = 6, allfoldBitOr = 7, allfoldBitXor = 8 };

/* ncclAllReduce, ncclReduce and ncclReduceScatter, for all those types and operators. */
ncclResult_t allfoldAllReduce(const void *input, void *output, size_t count, allfoldDataType_t type,
                              allfoldRedOp_t op, ncclComm_t comm, cudaStream_t stream);
ncclResult_t allfoldReduce(const void *input, void *output, size_t count, allfoldDataType_t type,
                           allfoldRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t allfoldReduceScatter(const void *input, void *output, size_t count,
                                  allfoldDataType_t type, allfoldRedOp_t op, ncclComm_t comm,
                                  cudaStream_t stream);

/* Rank i gets what an all-reduce among ranks 0 to i would give. In place: input == output. */
ncclResult_t allfoldScan(const void *input, void *output, size_t count, allfoldDataType_t type,
                         allfoldRedOp_t op, ncclComm_t comm, cudaStream_t stream);

/* The same among ranks 0 to i - 1. Rank 0 needs an output, but it is not touched. */
ncclResult_t allfoldExclusiveScan(const void *input, void *output, size_t count,
                                  allfoldDataType_t type, allfoldRedOp_t op, ncclComm_t comm,
                                  cudaStream_t stream);

/* Uneven collectives. Part i of a buffer has counts[i] elements and starts at element
 * displacements[i]; with NULL for `displacements`, the parts follow each other. Both lists have an
 * entry for each rank, are in host memory, and are copied before the function returns. Where only the
 * root uses a buffer, the other ranks may pass NULL for it and its lists.
 *
 * A part must have the same count at its sender and its receiver, or the communicator fails with an
 * error that names both. No part of the output may overlap another part, except in place: this
 * rank's own part, or in an all-to-all any rank's, may be the same in input and output. */

/* Part i of every output is rank i's input. */
ncclResult_t allfoldAllGatherv(const void *input, size_t count, void *output, const size_t *counts,
                               const size_t *displacements, allfoldDataType_t type, ncclComm_t comm,
                               cudaStream_t stream);

/* Rank i's output is the reduction of part i of every input. */
ncclResult_t allfoldReduceScatterv(const void *input, const size_t *counts,
                                   const size_t *displacements, void *output, size_t count,
                                   allfoldDataType_t type, allfoldRedOp_t op, ncclComm_t comm,
                                   cudaStream_t stream);

/* Part j of rank i's input becomes part i of rank j's output. */
ncclResult_t allfoldAlltoAllv(const void *input, const size_t *inputCounts,
                              const size_t *inputDisplacements, void *output,
                              const size_t *outputCounts, const size_t *outputDisplacements,
                              allfoldDataType_t type, ncclComm_t comm, cudaStream_t stream);

/* Part i of `root`'s output is rank i's input. */
ncclResult_t allfoldGatherv(const void *input, size_t count, void *output, const size_t *counts,
                            const size_t *displacements, allfoldDataType_t type, int root,
                            ncclComm_t comm, cudaStream_t stream);

/* Rank i's output is part i of `root`'s input. */
ncclResult_t allfoldScatterv(const void *input, const size_t *counts, const size_t *displacements,
                             void *output, size_t count, allfoldDataType_t type, int root,
                             ncclComm_t comm, cudaStream_t stream);

/* NCCL added the rest after 2.27. They are not in nccl.h, because programs that see 2.27 there
 * may define the names themselves. */

/* Input and output have `count` elements for each rank. Part j of rank i's input becomes part i
 * of rank j's output. */
ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream);

/* `root` gets all inputs, in rank order. In place: input == output + root * count. */
ncclResult_t ncclGather(const void *input, void *output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream);

/* Rank i gets part i of `root`'s input. In place: output == input + root * count. */
ncclResult_t ncclScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                         int root, ncclComm_t comm, cudaStream_t stream);

/* One call's own configuration. Start from NCCL_COLLCONFIG_INITIALIZER. allfold acts on the event
 * alone; the other fields tune parts of NVIDIA's library, and change no result. */
struct ncclConfigExt;
struct CUevent_st;
typedef struct {
    size_t size;
    unsigned int magic;
    unsigned int version;
    struct ncclConfigExt *ext;
    int minCTAs;
    int maxCTAs;
    int nvlsCTAs;
    int cgaClusterSize;
    const char *algSelection;
    int forceAlgSelection;
    int CTAPolicy;
    uint64_t userProfilerTag;
    /* A cudaEvent_t, or NULL. It is recorded on the stream just ahead of the call. */
    struct CUevent_st *launchCompletionEvent;
} ncclCollConfig_t;
#define NCCL_COLLCONFIG_INITIALIZER                                                            \
    {                                                                                          \
        sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NULL,                     \
        NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,                   \
        NCCL_CONFIG_UNDEF_INT, NULL, 1, NCCL_CONFIG_UNDEF_INT, 0, NULL                         \
    }

/* Each collective again, with a configuration that may be NULL. */
ncclResult_t ncclAllReduceConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config);
ncclResult_t ncclReduceConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t *config);
ncclResult_t ncclReduceScatterConfig(const void *input, void *output, size_t count,
                                     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclAllGatherConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config);
ncclResult_t ncclBroadcastConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config);
ncclResult_t ncclAlltoAllConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t *config);
ncclResult_t ncclGatherConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                              int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t *config);
ncclResult_t ncclScatterConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream,
                               const ncclCollConfig_t *config);

/* Writes the buffer that `window` was made from. */
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **buffer);

/* Writes where this rank's kernels, or for a window in host memory this process, can read and write a
 * byte of `peer`'s part of the window. That is NULL unless `peer` is on this machine, and all the parts
 * there are from ncclMemAlloc. */
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **address);

/* Copies `count` elements to `offset` bytes into `peer`'s part of `window`, and then signals `peer`,
 * which makes no matching call. Once `peer` has waited for that signal, this put and the earlier ones
 * are there. `flags` is 0, and so are `signal` and `context` unless the communicator was made with a
 * newer header's numRmaSig or numRmaCtx. The three calls are queued on the stream, unless the
 * communicator has no GPU or only windows in pageable host memory. */
ncclResult_t ncclPutSignal(const void *source, size_t count, ncclDataType_t type, int peer,
                           ncclWindow_t window, size_t offset, int signal, int context,
                           unsigned int flags, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclSignal(int peer, int signal, int context, unsigned int flags, ncclComm_t comm,
                        cudaStream_t stream);

/* Waits for `opCnt` signals from `peer` for each of the `count` entries, and uses them up. */
typedef struct {
    int opCnt;
    int peer;
    int sigIdx;
    int ctx;
} ncclWaitSignalDesc_t;
ncclResult_t ncclWaitSignal(int count, ncclWaitSignalDesc_t *awaited, ncclComm_t comm,
                            cudaStream_t stream);

/* Stops whatever the communicator is doing, as ncclCommAbort does, but keeps the handle, which can
 * then be split, shrunk, grown or destroyed. To ranks that have not revoked, this one has left. */
#define NCCL_REVOKE_DEFAULT 0
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);

/* One rank calls this before each ncclCommGrow, and hands the id to the new ranks. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id);

/* Makes a communicator of `size` ranks. Those of `comm` keep their numbers and pass -1 for `rank`;
 * the one that made the id passes it, and the others may pass NULL. A new rank passes NULL for
 * `comm`, the id, and one of the numbers that follow. `comm` stays usable. */
ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank,
                          ncclComm_t *child, ncclConfig_t *config);

/* Waits for the queued work, gives back the GPU and pinned memory that calls go through, and refuses
 * calls until ncclCommResume. Graphs from before can be launched again after that. Every rank calls
 * both, so one thread that has several ranks does so in a group. */
#define NCCL_SUSPEND_MEM 1
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);

typedef enum {
    ncclStatGpuMemSuspend = 0,   /* the bytes that suspending frees */
    ncclStatGpuMemSuspended = 1, /* 1 while it is suspended, else 0 */
    ncclStatGpuMemPersist = 2,   /* the bytes that it keeps while suspended */
    ncclStatGpuMemTotal = 3      /* all the bytes of GPU memory that it has allocated */
} ncclCommMemStat_t;
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t statistic, uint64_t *value);

/* Makes the communicators that this process joins from now on encrypt what they send over TCP, and
 * do without RDMA. Every rank gives the same key, of at least 32 characters. NULL withdraws the
 * request. After a refusal the process makes no communicator until a call of this succeeds. */
typedef enum { NCCL_ENCRYPTION_MODE_NONE = 0, NCCL_ENCRYPTION_MODE_PSK = 1 } ncclEncryptionMode_t;
typedef struct {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int mode;
    const char *psk;
} ncclEncryptionConfig_t;
#define NCCL_ENCRYPTION_CONFIG_INITIALIZER \
    { sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_ENCRYPTION_MODE_NONE, NULL }
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config);

/* The parameters are allfold's settings, by their names. One that is not set has its default, or is
 * empty where that is no single value. Text lasts until this thread calls the same function again. */
typedef struct ncclParamHandle *ncclParamHandle_t;
ncclResult_t ncclParamBind(ncclParamHandle_t *handle, const char *key);
ncclResult_t ncclParamGetStr(ncclParamHandle_t handle, const char **value);
ncclResult_t ncclParamGetParameter(const char *key, const char **value, int *length);
ncclResult_t ncclParamGetAllParameterKeys(const char ***keys, int *count);
void ncclParamDumpAll(void);

/* These refuse a value that is no integer of their type. A switch is 0 or 1. */
ncclResult_t ncclParamGetI8(ncclParamHandle_t handle, int8_t *value);
ncclResult_t ncclParamGetI16(ncclParamHandle_t handle, int16_t *value);
ncclResult_t ncclParamGetI32(ncclParamHandle_t handle, int32_t *value);
ncclResult_t ncclParamGetI64(ncclParamHandle_t handle, int64_t *value);
ncclResult_t ncclParamGetU8(ncclParamHandle_t handle, uint8_t *value);
ncclResult_t ncclParamGetU16(ncclParamHandle_t handle, uint16_t *value);
ncclResult_t ncclParamGetU32(ncclParamHandle_t handle, uint32_t *value);
ncclResult_t ncclParamGetU64(ncclParamHandle_t handle, uint64_t *value);

/* Writes an integer as an int64_t, and any other value as text with its NUL. */
ncclResult_t ncclParamGet(ncclParamHandle_t handle, void *value, int room, int *length);

#ifdef __cplusplus
}
#endif

#endif /* ALLFOLD_H_ */
