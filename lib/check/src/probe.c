/* Prints the version code of an NCCL library. It includes no nccl.h, so it needs no CUDA headers. */
#include <stdio.h>

#ifdef LINKED
int ncclGetVersion(int *);
#else
#include <dlfcn.h>
#endif

int main(int argc, char **argv) {
    int code = 0, status;
#ifdef LINKED
    int (*get_version)(int *) = ncclGetVersion;
#else
    void *library = dlopen(argv[argc - 1], RTLD_NOW);
    int (*get_version)(int *) = library ? (int (*)(int *))dlsym(library, "ncclGetVersion") : 0;
    if (!library) {
        fprintf(stderr, "%s\n", dlerror());
        return 1;
    }
    if (!get_version) {
        printf("\nprobe: none\n");
        return 0;
    }
#endif
    status = get_version(&code);
    if (status != 0) {
        fprintf(stderr, "ncclGetVersion returned error %d\n", status);
        return 1;
    }
    printf("\nprobe: %d\n", code);
    return 0;
}
