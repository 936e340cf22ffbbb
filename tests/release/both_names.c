/* both_names FOLDER: libnccl.so and libnccl.so.2 there are one library, opened in either order. */
#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

static void *need(void *found) {
    if (found) return found;
    fprintf(stderr, "both_names: %s\n", dlerror());
    exit(1);
}

static void *open_in(const char *folder, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return need(dlopen(path, RTLD_NOW));
}

#define CALL(library, function, ...) ((__typeof__(function) *)need(dlsym(library, #function)))(__VA_ARGS__)

int main(int argc, char **argv) {
    /* A third argument swaps them. */
    void *first = open_in(argv[1], argc > 2 ? "libnccl.so.2" : "libnccl.so");
    void *second = open_in(argv[1], argc > 2 ? "libnccl.so" : "libnccl.so.2");
    ncclUniqueId id;
    ncclComm_t comm;
    int in = 7, out = 0;
    /* Another copy of the library would refuse the handle. */
    int failed = CALL(first, ncclGetUniqueId, &id) || CALL(first, ncclCommInitRank, &comm, 1, id, 0) ||
                 CALL(second, ncclAllReduce, &in, &out, 1, ncclInt, ncclSum, comm, NULL) ||
                 CALL(first, ncclCommDestroy, comm) || out != in;
    if (failed) fputs("both_names: the two names do not work as one library\n", stderr);
    return failed;
}
