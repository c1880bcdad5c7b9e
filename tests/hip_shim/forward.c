/*
 * Passes each of HIP's functions on to AMD's, unless another file defines it. On x86-64, 14 integers carry
 * the arguments of any that the library or the tests call. The build lists the names in hip_functions.h.
 */
#include <fnmatch.h>

#include "tests/hip_shim/state.h"

#define WORDS(T) T a, T b, T c, T d, T e, T f, T g, T h, T i, T j, T k, T l, T m, T n

/* What a call that succeeds adds to the process's holdings. Freeing NULL does nothing. */
static const struct {
    const char *calls;
    int *count, change;
} effects[] = {
    {"hip@(Malloc|HostMalloc|IpcOpenMemHandle)", &counts.allocations, 1},
    {"hip@(Free|HostFree|IpcCloseMemHandle)", &counts.allocations, -1},
    {"hip@(Malloc|HostMalloc|IpcOpenMemHandle|HostRegister)", &counts.mappings, 1},
    {"hip@(Free|HostFree|IpcCloseMemHandle|HostUnregister)", &counts.mappings, -1},
    {"hipStreamCreate*", &counts.streams, 1},
    {"hipStreamDestroy", &counts.streams, -1},
    {"hipEventCreate*", &counts.events, 1},
    {"hipEventDestroy", &counts.events, -1},
    {"hip@(StreamEndCapture|GraphInstantiate*)", &counts.graphs, 1},
    {"hipGraph?(Exec)Destroy", &counts.graphs, -1},
};

static hipError_t forward(const char *name, WORDS(uintptr_t))
{
    STEP(call_begin(name));
    STEP(((hipError_t (*)(WORDS(uintptr_t)))real_function(name))(WORDS()));
    for (size_t row = 0; a && row < sizeof(effects) / sizeof(*effects); row++)
        if (fnmatch(effects[row].calls, name, FNM_EXTMATCH) == 0)
            count_add(effects[row].count, effects[row].change);
    return call_end(hipSuccess);
}

/* The name in C differs from the symbol, which HIP's header has declared with its true type. */
#define FUNCTION(name)                                                                                       \
    HIP_SHIM_API __attribute__((weak)) hipError_t forward_##name(WORDS(uintptr_t)) __asm__(#name);           \
    hipError_t forward_##name(WORDS(uintptr_t))                                                              \
    {                                                                                                        \
        return forward(#name, WORDS());                                                                      \
    }
#include "hip_functions.h"
