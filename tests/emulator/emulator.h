/*
 * Emulated MI300X GPUs beneath AMD's unmodified HIP and ROCr, as a library for LD_PRELOAD. driver/ answers
 * for the kernel driver, and gpu/ interprets machine code. docs/internals/amd.md lists the variables that
 * configure it.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { MAX_GPUS = 8, WALL_CLOCK_NANOSECONDS = 10 };

struct settings {
    int gpus;
    int compute_units;
    bool peers;          /* whether GPUs can reach each other's memory */
    bool cut;            /* whether the first two cannot, even so */
    const char *dropped; /* a mnemonic that does nothing, or "" */
    uint32_t seed;
    uint32_t stalls; /* about one in this many flag stores is very late, or none for 0 */
};

/* Read at the first call, which a process makes when it starts the runtime. */
const struct settings *settings_get(void);

/* Whether a link joins two different GPUs. */
bool gpus_are_linked(int gpu, int other);

/* Ends the process with a message and status 99. */
__attribute__((noreturn, format(printf, 1, 2))) void fatal(const char *format, ...);

/* As calloc() and reallocarray(), but failure is fatal. */
void *allocate(size_t size);
void *reallocate(void *memory, size_t count, size_t size);

uint64_t nanoseconds_now(void);

/* For the command processor's thread only. */
uint32_t random_below(uint32_t bound);
