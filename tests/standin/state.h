/* What the stand-in's files share. One lock guards it all; only copies and kernels run outside it. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
#pragma GCC visibility pop

#include "tests/standin/block.h"
#include "tests/standin/standin.h"

#define HIP_VERSION_OF(major, minor) ((major) * 10000000 + (minor) * 100000)

enum { MAX_DEVICES = 16, SHARED_BYTES = BLOCK_SHARED_BYTES, WALL_CLOCK_KHZ = 1000000 };

struct machine {
    int version;
    int device_count;
    int physical[MAX_DEVICES]; /* of each ordinal */
    int multiprocessors;
    bool peers;
    const char *arch;
    const char *broken; /* a call that always fails */
    uint64_t seed;
    uint32_t late_signals;
};

struct thread {
    bool initialised; /* keeps this out of the zeroed thread storage, which blocks use as shared memory */
    int device;
    hipError_t last_error;
    hipStreamCaptureMode capture_mode;
    hipStream_t streams[MAX_DEVICES];
};

extern struct machine machine;
extern struct standin_counts counts;
extern _Thread_local struct thread self;
extern pthread_mutex_t lock;

/* calls.c. Every call of HIP's starts with BEGIN(), which takes the lock, and returns through call_end(). */

hipError_t call_begin(const char *name);
hipError_t call_end(hipError_t code);

/* Counts for standin_calls(), under the lock. `name` must last, and always have one address. */
void tally_add(const char *name);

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

/* Zeroed. */
void *allocate(size_t size);

/* A growing array of pointers. */
struct set {
    void **items;
    size_t count;
};

/* These return whether the set changed. */
bool set_add(struct set *set, void *item);
bool set_remove(struct set *set, const void *item);
bool set_has(const struct set *set, const void *item);
void set_clear(struct set *set);

/* devices.c */

bool device_exists(int ordinal);
bool device_can_reach(int ordinal, int physical);
bool device_has_enabled(int ordinal, int peer);
