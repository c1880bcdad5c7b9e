/* What the HIP shim's files share. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
#pragma GCC visibility pop

#include "tests/hip_shim/hip_shim.h"

#define HIP_VERSION_OF(major, minor) ((major) * 10000000 + (minor) * 100000)

extern struct settings {
    int version;
    const char *arch;
    const char *broken; /* a call that always fails */
    const char *coarse; /* the kinds of memory for which coarse-grained memory is given */
} settings;

/* Guards `counts`, and the other files' lists. No call of AMD's is made under it. */
extern pthread_mutex_t lock;
extern struct hip_shim_counts counts;
void count_add(int *count, int change);

/* AMD's function of that name. */
void *real_function(const char *name);
#define REAL(name) ((__typeof__(name) *)real_function(#name))

/* Every call starts with BEGIN(), which may fail it, and returns through call_end(). */
hipError_t call_begin(const char *name);
hipError_t call_end(hipError_t code);

#define REQUIRE(condition, code)                                                                             \
    do {                                                                                                     \
        if (!(condition))                                                                                    \
            return call_end(code);                                                                           \
    } while (0)
#define STEP(expression)                                                                                     \
    do {                                                                                                     \
        hipError_t step_code = (expression);                                                                 \
        REQUIRE(step_code == hipSuccess, step_code);                                                         \
    } while (0)
#define BEGIN() STEP(call_begin(__func__))

/* Counts for hip_shim_calls(). */
void tally_add(const char *name);

__attribute__((noreturn, format(printf, 1, 2))) void hip_shim_abort(const char *format, ...);

/* Zeroed. */
void *allocate(size_t size);
