/* Shows API calls as ranges in a profiler that is attached through NVTX or ROCTX. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Set by the first range, if it finds no profiler. */
extern __attribute__((visibility("hidden"))) bool ranges_are_off;

/* Returns whether it began one. */
bool range_push(const char *name, uint64_t bytes);
void range_pop(void);

static inline void range_end(const bool *begun)
{
    if (__builtin_expect(*begun, false))
        range_pop();
}

/* A range from here to the end of the block. `bytes` is 0 for none, and is evaluated only under a profiler.
 */
#define RANGE(name, bytes)                                                                                   \
    __attribute__((cleanup(range_end), unused)) const bool range_begun =                                     \
        __builtin_expect(!__atomic_load_n(&ranges_are_off, __ATOMIC_RELAXED), false) &&                      \
        range_push(name, bytes)
