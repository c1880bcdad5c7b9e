/* What the litmus tests and their kernels share. A writer hands data to a reader, round after round. */
#pragma once

#include <stdint.h>

#include "kernels/portable.h"

/* Each block has its own words and flags. Several blocks reach several of a GPU's L2 caches. */
enum { LITMUS_BLOCK_WORDS = 1024, LITMUS_MAX_BLOCKS = 16 };

/* A cache line apart. Each is written by one side only. */
struct litmus_flags {
    struct {
        uint64_t round, padding[15];
    } blocks[LITMUS_MAX_BLOCKS];
};

struct litmus_result {
    uint64_t stale; /* words that the reader found old or torn */
    uint64_t timeouts;
};

struct litmus {
    uint64_t *words;
    struct litmus_flags *ready; /* in the reader's memory: the latest round that is written */
    struct litmus_flags *taken; /* in the writer's memory: the latest round that is read */
    struct litmus_result *result;
    uint64_t first, last; /* rounds, which go on rising from test to test */
    uint64_t wait_limit;  /* ticks of the wall clock */
    uint32_t blocks;
    uint32_t fences; /* whether litmus_signal does */
};

/* Both halves tell the round, so a torn word is seen. */
PORTABLE uint64_t litmus_word(uint64_t round, uint32_t index)
{
    return round << 32 | (uint32_t)(round + index);
}
