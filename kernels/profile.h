/*
 * Where the time of a collective goes. In a CUDA build with GPU_PROFILE=1, each rank's first block times
 * each phase, and prints them for every eighth operation. In any other build these functions do nothing.
 */
#pragma once

#include "kernels/arena.h"
#include "kernels/work.h"

enum phase {
    PHASE_ENTRY,
    PHASE_RESOLVE,
    PHASE_MOVE,
    PHASE_SECOND_MOVE,
    PHASE_THIRD_MOVE,
    PHASE_FENCE,
    PHASE_WAIT,
    PHASE_COUNT,
};

#if defined(GPU_PROFILE) && defined(__CUDACC__)

#include <stdio.h>

__shared__ uint32_t phase_cycles[PHASE_COUNT], phase_began, phase_waits;

/* The first thread that takes part in every move. */
PORTABLE bool thread_is_timed(void)
{
    return threadIdx.x == MAX_LOCAL_RANKS;
}

PORTABLE void profile_start(void)
{
    if (!thread_is_timed())
        return;
    for (uint32_t &cycles : phase_cycles)
        cycles = 0;
    phase_waits = 0;
    phase_began = clock();
}

PORTABLE void profile_note(uint32_t ended)
{
    if (!thread_is_timed())
        return;
    uint32_t now = clock();
    phase_cycles[ended] += now - phase_began;
    phase_waits += ended == PHASE_WAIT;
    phase_began = now;
}

PORTABLE void profile_print(const struct work &work, uint64_t operation, uint32_t zero_copy)
{
    const uint32_t *cycles = phase_cycles;

    if (thread_is_timed() && blockIdx.x == 0 && operation % 8 == 7)
        printf("profile kind %u type %u count %lu zero_copy %u waits %u cycles %u %u %u %u %u %u %u\n",
               work.signature.kind, work.signature.type, work.signature.count, zero_copy, phase_waits,
               cycles[0], cycles[1], cycles[2], cycles[3], cycles[4], cycles[5], cycles[6]);
    profile_start();
}

#else

#define profile_start() ((void)0)
#define profile_note(ended) ((void)0)
#define profile_print(...) ((void)0)

#endif
