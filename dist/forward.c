/* A wheel's libnccl.so, in place of the link that a wheel cannot hold.
 *
 * It has the symbols and SONAME of libnccl.so.2, so a program linked with it loads that library
 * instead. Where it is loaded itself, each function jumps to the one in libnccl.so.2 beside it. An
 * ELF filter would say the same, but glibc before 2.32 crashes on opening one.
 *
 * symbols.h has a line FORWARD(name) for each function. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* `allfold check` follows this. */
__attribute__((section(".allfold.forward"))) static const char TARGET[] = "libnccl.so.2";

/* A jump leaves the arguments alone, whatever they are. */
#if defined __x86_64__
#define JUMP(slot) "jmp *" slot "(%rip)"
#elif defined __aarch64__
#define JUMP(slot) "adrp x16, " slot "\nldr x16, [x16, :lo12:" slot "]\nbr x16"
#else
#error "there is no jump for this CPU"
#endif

static int system_error(void) { return 2; }

#define FORWARD(name)                                                                 \
    __attribute__((used, visibility("hidden"))) void *to_##name = (void *)system_error; \
    __asm__(".pushsection .text\n.balign 4\n.globl " #name "\n.type " #name ", %function\n" #name \
            ":\n" JUMP("to_" #name) "\n.size " #name ", . - " #name "\n.popsection");
#include "symbols.h"
#undef FORWARD

__attribute__((constructor)) static void open_target(void) {
    Dl_info own;
    char path[PATH_MAX + sizeof TARGET];
    char *name = dladdr(TARGET, &own) && realpath(own.dli_fname, path) ? strrchr(path, '/') + 1 : NULL;
    void *library = NULL, *found;
    /* Under the target's own name it would jump to itself. */
    if (name && strcmp(name, TARGET) != 0) {
        strcpy(name, TARGET);
        library = dlopen(path, RTLD_NOW);
    }
    if (!library) {
        fprintf(stderr, "allfold: libnccl.so needs %s in its own folder: reinstall the package\n", TARGET);
        return;
    }
#define FORWARD(name) \
    if ((found = dlsym(library, #name))) to_##name = found;
#include "symbols.h"
}
