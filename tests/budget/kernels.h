/* Kernels with known uses of shared memory and stack. They take the place of the library's in this suite. */
#pragma once

#include <stdint.h>

enum { SMALL_STATIC_BYTES = 4 << 10, LARGE_STATIC_BYTES = 40 << 10, STACK_BYTES = 2048 };

/* A kernel fills all its shared memory, and then reads it back. */
struct budget_report {
    uint64_t dynamic_bytes; /* as the kernel itself finds */
    uint64_t words_read, words_wrong;
};

struct budget_launch {
    struct budget_report *report;
    uint32_t stride; /* odd, and unknown to the compiler */
};
