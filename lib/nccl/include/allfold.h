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

/* NCCL 2.28 added the next three. They are not in nccl.h, because programs that see 2.27 there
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

#ifdef __cplusplus
}
#endif

#endif /* ALLFOLD_H_ */
