/*
 * A test double of one generation of NVIDIA's driver, with one GPU. Build it as libcuda.so.1 with
 * CUDA (such as 10020), PTX_ISA (65) and SM (75) defined.
 *
 * Of the functions that set-up and tear-down call, it exports those that its generation had, by the
 * dates in CUDA's cudaTypedefs.h. It refuses what that driver would: newer PTX, machine code and
 * attributes, and calls before cuInit or without a context. Of the kernels it runs only the probe, and lets the clock pass.
 *
 * With LOSES_PEER_WRITES defined, mappings succeed but a kernel's writes to a peer vanish. With
 * REACHES_PAGEABLE, the GPU claims to reach all memory of the process.
 */
#define _GNU_SOURCE
#include <elf.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    INVALID_PTX = 218,
    NOT_FOUND = 500,
    NOT_READY = 600,
    NOT_SUPPORTED = 801,
};

static int initialized, primary;
static __thread void *current;

#define NEEDS_INIT if (!__atomic_load_n(&initialized, __ATOMIC_ACQUIRE)) return NOT_INITIALIZED
#define NEEDS_DEVICE NEEDS_INIT; if (device != 0) return INVALID_DEVICE
#define NEEDS_CONTEXT NEEDS_INIT; if (current != &primary) return INVALID_CONTEXT
#define GIVE(to, value) return *(to) = (value), OK

/* The driver and its GPU. */

int cuInit(unsigned flags) { __atomic_store_n(&initialized, 1, __ATOMIC_RELEASE); return OK; }
int cuDriverGetVersion(int *version) { GIVE(version, CUDA); }
int cuGetErrorString(int code, const char **text) { GIVE(text, "refused by the driver double"); }
int cuDeviceGetCount(int *count) { NEEDS_INIT; GIVE(count, 1); }
int cuDeviceGet(int *out, int device) { NEEDS_DEVICE; GIVE(out, device); }
int cuDeviceGetName(char *name, int size, int device) { NEEDS_DEVICE; snprintf(name, size, "Double"); return OK; }
int cuDeviceGetPCIBusId(char *id, int size, int device) { NEEDS_DEVICE; snprintf(id, size, "0000:01:00.0"); return OK; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, PAGEABLE = 88, MPS_ENABLED = 133 };
    NEEDS_DEVICE;
    if (attribute == MULTIPROCESSORS) GIVE(value, 8);
    if (attribute == MAJOR) GIVE(value, SM / 10);
    if (attribute == MINOR) GIVE(value, SM % 10);
#ifdef REACHES_PAGEABLE
    if (attribute == PAGEABLE) GIVE(value, 1);
#endif
    if (attribute == MPS_ENABLED && CUDA >= 12030) GIVE(value, 0);
    return INVALID_VALUE;
}

/* Contexts. */

int cuDevicePrimaryCtxRetain(void **context, int device) { NEEDS_DEVICE; GIVE(context, &primary); }
int cuDevicePrimaryCtxRelease(int device) { NEEDS_DEVICE; return OK; }
int cuCtxGetCurrent(void **context) { NEEDS_INIT; GIVE(context, current); }
int cuCtxSetCurrent(void *context) { NEEDS_INIT; GIVE(&current, context); }
int cuCtxGetDevice(int *device) { NEEDS_CONTEXT; GIVE(device, 0); }

/* Modules. */

struct function { int sm, is_probe, is_clock; };
struct module { struct function other, probe, clock; size_t size; char image[]; };

static int judge_machine_code(const Elf64_Ehdr *header, int *built_for) {
    /* Releases take the newer layout from CUDA 13 and the older from CUDA 11. */
    int is_new = header->e_ident[EI_ABIVERSION] >= 8;
    int sm = (is_new ? header->e_flags >> 8 : header->e_flags) & 0xff;
    if (CUDA < (is_new ? 13000 : 11000)) return INVALID_IMAGE;
    if (sm / 10 != SM / 10 || sm > SM) return NO_BINARY_FOR_GPU;
    printf("driver double: loaded machine code for sm_%d\n", sm);
    GIVE(built_for, sm);
}

static int judge_ptx(const char *text, int *built_for) {
    const char *version = strstr(text, "\n.version "), *target = strstr(text, "\n.target ");
    int major, minor, sm;
    if (!version || sscanf(version, " .version %d.%d", &major, &minor) != 2) return INVALID_IMAGE;
    if (!target || sscanf(target, " .target sm_%d", &sm) != 1) return INVALID_IMAGE;
    if (major * 10 + minor > PTX_ISA || sm > SM) return INVALID_PTX;
    printf("driver double: loaded PTX %d.%d for sm_%d\n", major, minor, sm);
    GIVE(built_for, sm);
}

int cuModuleLoadData(struct module **module, const void *image) {
    const Elf64_Ehdr *header = image;
    int is_elf = memcmp(image, ELFMAG, SELFMAG) == 0;
    NEEDS_CONTEXT;
    int sm, refusal = is_elf ? judge_machine_code(header, &sm) : judge_ptx(image, &sm);
    if (refusal) return refusal;
    size_t size = is_elf ? header->e_shoff : strlen(image);
    if (!(*module = malloc(sizeof **module + size))) return OUT_OF_MEMORY;
    **module = (struct module){{sm, 0, 0}, {sm, 1, 0}, {sm, 0, 1}, size};
    memcpy((*module)->image, image, size);
    return OK;
}

int cuModuleGetFunction(void **function, struct module *module, const char *name) {
    NEEDS_CONTEXT;
    if (!memmem(module->image, module->size, name, strlen(name))) return NOT_FOUND;
    if (!strcmp(name, "allfold_clock")) GIVE(function, &module->clock);
    GIVE(function, strcmp(name, "allfold_probe") ? &module->other : &module->probe);
}

int cuFuncGetAttribute(int *value, int attribute, struct function *function) {
    enum { PTX_VERSION = 5 };
    NEEDS_CONTEXT;
    if (attribute != PTX_VERSION) return INVALID_VALUE;
    GIVE(value, function->sm);
}

int cuModuleUnload(struct module *module) { NEEDS_CONTEXT; free(module); return OK; }

/* As `Probe` in lib/cuda/src/layout.rs. */
struct probe { volatile uint32_t *inbox, *outbox, *verdict; };
enum { PROOF = 2 };

int cuLaunchKernel(struct function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x,
                   unsigned y, unsigned z, unsigned shared, void *stream, struct probe **arguments, void **extra) {
    NEEDS_CONTEXT;
    if (function->is_clock) return OK;
    if (!function->is_probe) return NOT_SUPPORTED;
    struct probe *probe = arguments[0];
    if (probe->verdict) GIVE(probe->verdict, probe->inbox[PROOF] && probe->outbox[PROOF]);
#ifndef LOSES_PEER_WRITES
    probe->outbox[PROOF] = 1;
#endif
    return OK;
}

/* Memory. The GPU's is the host's, and only what was allocated here counts as the driver's. */

enum { HOST = 1, DEVICE = 2, MAX_BLOCKS = 256 };
static struct block { char *start; size_t size; unsigned kind; } blocks[MAX_BLOCKS];
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static int allocate(void **start, size_t size, unsigned kind) {
    int result = OUT_OF_MEMORY;
    NEEDS_CONTEXT;
    pthread_mutex_lock(&blocks_lock);
    for (struct block *block = blocks; result && block < blocks + MAX_BLOCKS; block++) {
        if (block->start || posix_memalign(start, 4096, size)) continue;
        *block = (struct block){*start, size, kind};
        result = OK;
    }
    pthread_mutex_unlock(&blocks_lock);
    return result;
}

/* The kind of memory at an address, or 0. With `release`, its block is freed. */
static unsigned find(const char *address, int release) {
    unsigned kind = 0;
    pthread_mutex_lock(&blocks_lock);
    for (struct block *block = blocks; block < blocks + MAX_BLOCKS; block++) {
        if ((uintptr_t)address - (uintptr_t)block->start >= block->size) continue;
        kind = block->kind;
        if (release) free(block->start), *block = (struct block){0};
    }
    pthread_mutex_unlock(&blocks_lock);
    return kind;
}

int cuMemAlloc_v2(void **start, size_t size) { return allocate(start, size, DEVICE); }
int cuMemHostAlloc(void **start, size_t size, unsigned flags) { return allocate(start, size, HOST); }
int cuMemFree_v2(void *start) { NEEDS_CONTEXT; return find(start, 1) == DEVICE ? OK : INVALID_VALUE; }
int cuMemFreeHost(void *start) { NEEDS_CONTEXT; return find(start, 1) == HOST ? OK : INVALID_VALUE; }
int cuMemHostRegister_v2(void *start, size_t size, unsigned flags) { NEEDS_CONTEXT; return OK; }
int cuMemHostUnregister(void *start) { NEEDS_CONTEXT; return OK; }
int cuMemHostGetDevicePointer_v2(void **device, void *host, unsigned flags) { NEEDS_CONTEXT; GIVE(device, host); }
int cuMemsetD32Async(unsigned *to, unsigned value, size_t words, void *stream) { NEEDS_CONTEXT; while (words) to[--words] = value; return OK; }
int cuMemcpyAsync(void *to, const void *from, size_t size, void *stream) { NEEDS_CONTEXT; memmove(to, from, size); return OK; }

int cuPointerGetAttributes(unsigned count, const int *attributes, unsigned **values, void *address) {
    enum { MEMORY_TYPE = 2 };
    NEEDS_INIT;
    if (count != 1 || *attributes != MEMORY_TYPE) return INVALID_VALUE;
    GIVE(*values, find(address, 0));
}

/* Streams and events. Work is done at once, except that a host function waits until its thread asks after it. */

static __thread struct { void *stream, (*function)(void *), *argument; int queries; } queued;

int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    queued = (__typeof__(queued)){stream, function, argument, 3};
    return OK;
}

int cuStreamQuery(void *stream) {
    NEEDS_CONTEXT;
    if (!queued.queries || queued.stream != stream) return OK;
    if (--queued.queries) return NOT_READY;
    queued.function(queued.argument);
    return OK;
}

int cuStreamCreate(void **stream, unsigned flags) { NEEDS_CONTEXT; GIVE(stream, malloc(1)); }
int cuStreamDestroy_v2(void *stream) { NEEDS_CONTEXT; free(stream); return OK; }
int cuStreamSynchronize(void *stream) { NEEDS_CONTEXT; return OK; }
int cuStreamWaitEvent(void *stream, void *event, unsigned flags) { NEEDS_CONTEXT; return OK; }
int cuEventCreate(void **event, unsigned flags) { NEEDS_CONTEXT; GIVE(event, malloc(1)); }
int cuEventDestroy_v2(void *event) { NEEDS_CONTEXT; free(event); return OK; }
int cuEventRecord(void *event, void *stream) { NEEDS_CONTEXT; return OK; }
int cuEventQuery(void *event) { NEEDS_CONTEXT; return OK; }

/* What came after CUDA 8. */

#if CUDA >= 9020
int cuDeviceGetUuid(char *uuid, int device) { NEEDS_DEVICE; memset(uuid, 1, 16); return OK; }
#endif
#if CUDA >= 10010
int cuStreamGetCaptureInfo(void *stream, int *status, uint64_t *id) { NEEDS_CONTEXT; GIVE(status, 0); }
int cuThreadExchangeStreamCaptureMode(int *mode) { NEEDS_INIT; GIVE(mode, 0); }
#endif
#if CUDA >= 11000
int cuDevicePrimaryCtxRelease_v2(int device) { return cuDevicePrimaryCtxRelease(device); }
#endif
#if CUDA >= 11010
int cuEventRecordWithFlags(void *event, void *stream, unsigned flags) { NEEDS_CONTEXT; return OK; }
#endif
#if CUDA >= 11040
int cuDeviceGetUuid_v2(char *uuid, int device) { return cuDeviceGetUuid(uuid, device); }
#endif
#if CUDA >= 11070
int cuStreamWaitValue32_v2(void) { return NOT_SUPPORTED; }
#endif
#if CUDA >= 11060
int cuLaunchKernelEx(void) { return NOT_SUPPORTED; }
#endif
#if CUDA >= 12000
int cuStreamGetId(void *stream, uint64_t *id) { NEEDS_CONTEXT; GIVE(id, (uintptr_t)stream); }
#endif
