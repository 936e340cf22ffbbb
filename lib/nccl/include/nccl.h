/*
 * NCCL's C interface, as allfold implements it. allfold.h has the additions.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * Valid as C89 and as C++. CUDA's headers are included where the compiler can find them; define
 * ALLFOLD_NO_CUDA to keep them out.
 *
 * A call on device, managed or pinned buffers is queued on its stream. A call on pageable host
 * buffers ignores the stream, and is complete when it, or the outermost ncclGroupEnd, returns.
 */
#ifndef NCCL_H_
#define NCCL_H_

/* Build scripts read these with regular expressions, so they stay literal. */
#define NCCL_MAJOR 2
#define NCCL_MINOR 27
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 22707

/* The allfold release that this header belongs to. */
#define ALLFOLD_MAJOR 0
#define ALLFOLD_MINOR 1
#define ALLFOLD_PATCH 0

/* The code of an NCCL version. It gained a digit in 2.9. */
#define NCCL_VERSION(major, minor, patch) \
    ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* A compiler too old to look for a header is taken to have CUDA's. */
#if defined(ALLFOLD_NO_CUDA)
#define ALLFOLD_WITH_CUDA_ 0
#elif !defined(__has_include)
#define ALLFOLD_WITH_CUDA_ 1
#elif __has_include(<cuda_runtime.h>)
#define ALLFOLD_WITH_CUDA_ 1
#else
#define ALLFOLD_WITH_CUDA_ 0
#endif

#if ALLFOLD_WITH_CUDA_
/* Clients test the macros that these define, to learn which element types they may use. */
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#if CUDART_VERSION >= 11000
#include <cuda_bf16.h>
#endif
#if CUDART_VERSION >= 11080 && defined(__cplusplus)
#include <cuda_fp8.h>
#endif
#elif !defined(__DRIVER_TYPES_H__)
typedef struct CUstream_st *cudaStream_t;
#endif
#undef ALLFOLD_WITH_CUDA_

#ifdef __cplusplus
extern "C" {
#endif

/* One rank's end of a group of ranks. The value is a ticket, not an address. */
typedef struct ncclComm *ncclComm_t;
#define NCCL_COMM_NULL NULL

/* ---- Results ---- */

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1, /* the CUDA driver refused something */
    ncclSystemError = 2,        /* the operating system refused something */
    ncclInternalError = 3,      /* a bug in the library */
    ncclInvalidArgument = 4,    /* nothing was done, and the communicator is still good */
    ncclInvalidUsage = 5,       /* calls out of order, or ranks that disagree about a call */
    ncclRemoteError = 6,        /* another rank died, left or timed out */
    ncclInProgress = 7,         /* non-blocking communicators only: poll ncclCommGetAsyncError */
    ncclNumResults = 8
} ncclResult_t;

/* Writes the library's NCCL_VERSION_CODE. */
ncclResult_t ncclGetVersion(int *version);

/* A few fixed words for any value. */
const char *ncclGetErrorString(ncclResult_t result);

/* The whole story of the latest error: `comm`'s if it has failed, else this thread's, else the
 * process's. `comm` may be NULL. The text lasts until this thread next calls the library. */
const char *ncclGetLastError(ncclComm_t comm);

/* ---- Making and ending communicators ---- */

/* Tells ranks where to meet, and holds the secret that lets them in. */
#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
    char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

/* Start from NCCL_CONFIG_INITIALIZER. allfold acts on `blocking`, `maxCTAs` and the two names; the
 * other fields tune parts of NVIDIA's library that have no counterpart here. */
typedef struct ncclConfig_v22700 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int blocking; /* 0: making a communicator returns ncclInProgress at once */
    int cgaClusterSize;
    int minCTAs;
    int maxCTAs; /* the most thread blocks that one kernel may use */
    const char *netName;
    int splitShare;
    int trafficClass;
    const char *commName;
    int collnetEnable;
    int CTAPolicy;
    int shrinkShare;
    int nvlsCTAs;
} ncclConfig_t;

#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_INITIALIZER                                                               \
    {                                                                                         \
        sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_CONFIG_UNDEF_INT,       \
        NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,                  \
        NCCL_CONFIG_UNDEF_PTR, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,                  \
        NCCL_CONFIG_UNDEF_PTR, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,                  \
        NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT                                          \
    }
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1

/* One process calls this and hands the id to every rank. It must live until they have joined. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *id);

/* Joins as `rank` of `size`, on the calling thread's GPU if there is one. It waits for the other
 * ranks, so one thread that makes several must do so in a group. `*comm` is written before the
 * wait, and another thread may abort it. */
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank);

/* The same with a configuration, which may be NULL. */
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config);

/* The same with several ids, of which allfold needs only the first. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int idCount,
                                      ncclUniqueId *ids, ncclConfig_t *config);

/* Makes all `size` ranks in this process. Rank i gets GPU `devices[i]`, or GPU i if `devices` is
 * NULL. On a machine with no GPU, pass NULL: the ranks then take host buffers only. */
ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices);

/* Every rank calls this. Those of one `color` form a new communicator, ordered by `key` and then
 * by old rank. NCCL_SPLIT_NOCOLOR gives NULL. A NULL `config` inherits the parent's. */
#define NCCL_SPLIT_NOCOLOR -1
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child,
                           ncclConfig_t *config);

/* The ranks that are not in `excluded` call this, and get a communicator of just themselves. It
 * works on one that has failed. NCCL_SHRINK_ABORT first stops what is still running on `comm`. */
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int excludedCount, ncclComm_t *child,
                            ncclConfig_t *config, int flags);

/* Waits for this rank's queued work, and reports its error if it had one. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);

/* Waits for this rank's queued work, then frees the communicator. NULL is accepted. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);

/* Stops whatever the communicator is doing and frees it. Any thread may call this at any time,
 * and it needs no other rank. NULL is accepted. */
ncclResult_t ncclCommAbort(ncclComm_t comm);

/* ---- Asking about a communicator ---- */

/* Writes ncclSuccess, ncclInProgress, or the error that ended the communicator. A stream on which
 * a call has failed stays blocked until the caller has been handed that error, or aborts. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state);

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size);
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank);

/* Writes -1 if the communicator has no GPU. */
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int *device);

/* ---- Memory ---- */

/* Memory on the calling thread's GPU. With no GPU, host memory that local ranks can read without
 * a copy. */
ncclResult_t ncclMemAlloc(void **memory, size_t bytes);
ncclResult_t ncclMemFree(void *memory);

/* Announces a buffer that calls will use often. This is a hint: it is local to this rank, and it
 * may succeed with a NULL handle, which deregistering accepts. */
ncclResult_t ncclCommRegister(const ncclComm_t comm, void *buffer, size_t bytes, void **handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void *handle);

/* Every rank calls this, and their buffers become the parts of a window for allfold.h's one-sided
 * calls. One thread that has several ranks does so in a group. It also registers the buffer. Empty
 * buffers on all ranks give a NULL window, which deregistering accepts. Deregistering is local. */
typedef struct ncclWindow *ncclWindow_t;
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes,
                                    ncclWindow_t *window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);

/* ---- Element types and operators ---- */

typedef enum {
    ncclInt8 = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclFloat32 = 7,
    ncclFloat64 = 8,
    ncclBfloat16 = 9,
    ncclFloat8e4m3 = 10,
    ncclFloat8e5m2 = 11,
    ncclNumTypes = 12,
    ncclChar = ncclInt8,
    ncclInt = ncclInt32,
    ncclHalf = ncclFloat16,
    ncclFloat = ncclFloat32,
    ncclDouble = ncclFloat64
} ncclDataType_t;

/* Operators made at run time have values from ncclNumOps to ncclMaxRedOp. */
typedef enum {
    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,
    ncclNumOps = 5,
    ncclMaxRedOp = 0x7fffffff
} ncclRedOp_t;

typedef enum {
    ncclScalarDevice = 0,       /* read each time that a collective runs */
    ncclScalarHostImmediate = 1 /* read once, when the operator is made */
} ncclScalarResidence_t;

/* Makes an operator, good for this `comm` and `type`, that multiplies this rank's elements by
 * `*scalar` and then sums. It may be destroyed as soon as the last call that names it returns. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Communication ----
 *
 * Every rank makes the same collective calls in the same order. `count` is in elements, and with
 * a count of 0 the buffers may be NULL. A reduction's bits depend only on the inputs and their
 * rank order. */

/* Every rank gets the reduction of all inputs. In place: input == output. */
ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);

/* Only `root` gets it; the others' output may be NULL. */
ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);

/* The input has `count` elements for each rank, and rank i gets the reduction of part i.
 * In place: output == input + rank * count. */
ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);

/* Every rank gets all inputs, in rank order. In place: input == output + rank * count. */
ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream);

/* Every rank gets `root`'s input; the others' input may be NULL. */
ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream);

/* ncclBroadcast in place. */
ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream);

/* A send pairs with `peer`'s next receive from this rank, which must have the same size, and may
 * wait for it. So put an exchange, or a send to oneself, in a group. */
ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);

/* ---- Groups ----
 *
 * A thread's calls between these two, on any communicators, start together at the outermost end.
 * If one of them is refused, none starts and ncclGroupEnd returns that error too. */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

/* Closes the group and drops its calls. `estimatedTime` becomes the microseconds that the cost model
 * gives them. */
typedef struct ncclSimInfo_v22200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    float estimatedTime;
} ncclSimInfo_t;
#define NCCL_UNDEF_FLOAT -1.0f
#define NCCL_SIM_INFO_INITIALIZER \
    { sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT }
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info);

/* ---- Profiling ----
 *
 * Each function has a second name with a p in front, so that a tool can define the first and
 * still reach the library. */
#ifdef __GNUC__
extern __typeof__(ncclGetVersion) pncclGetVersion;
extern __typeof__(ncclGetErrorString) pncclGetErrorString;
extern __typeof__(ncclGetLastError) pncclGetLastError;
extern __typeof__(ncclGetUniqueId) pncclGetUniqueId;
extern __typeof__(ncclCommInitRank) pncclCommInitRank;
extern __typeof__(ncclCommInitRankConfig) pncclCommInitRankConfig;
extern __typeof__(ncclCommInitRankScalable) pncclCommInitRankScalable;
extern __typeof__(ncclCommInitAll) pncclCommInitAll;
extern __typeof__(ncclCommSplit) pncclCommSplit;
extern __typeof__(ncclCommShrink) pncclCommShrink;
extern __typeof__(ncclCommFinalize) pncclCommFinalize;
extern __typeof__(ncclCommDestroy) pncclCommDestroy;
extern __typeof__(ncclCommAbort) pncclCommAbort;
extern __typeof__(ncclCommGetAsyncError) pncclCommGetAsyncError;
extern __typeof__(ncclCommCount) pncclCommCount;
extern __typeof__(ncclCommUserRank) pncclCommUserRank;
extern __typeof__(ncclCommCuDevice) pncclCommCuDevice;
extern __typeof__(ncclMemAlloc) pncclMemAlloc;
extern __typeof__(ncclMemFree) pncclMemFree;
extern __typeof__(ncclCommRegister) pncclCommRegister;
extern __typeof__(ncclCommDeregister) pncclCommDeregister;
extern __typeof__(ncclCommWindowRegister) pncclCommWindowRegister;
extern __typeof__(ncclCommWindowDeregister) pncclCommWindowDeregister;
extern __typeof__(ncclRedOpCreatePreMulSum) pncclRedOpCreatePreMulSum;
extern __typeof__(ncclRedOpDestroy) pncclRedOpDestroy;
extern __typeof__(ncclAllReduce) pncclAllReduce;
extern __typeof__(ncclReduce) pncclReduce;
extern __typeof__(ncclReduceScatter) pncclReduceScatter;
extern __typeof__(ncclAllGather) pncclAllGather;
extern __typeof__(ncclBroadcast) pncclBroadcast;
extern __typeof__(ncclBcast) pncclBcast;
extern __typeof__(ncclSend) pncclSend;
extern __typeof__(ncclRecv) pncclRecv;
extern __typeof__(ncclGroupStart) pncclGroupStart;
extern __typeof__(ncclGroupEnd) pncclGroupEnd;
extern __typeof__(ncclGroupSimulateEnd) pncclGroupSimulateEnd;
#endif

#ifdef __cplusplus
}
#endif

#endif /* NCCL_H_ */
