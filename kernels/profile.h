/*
 * Where the time of a collective goes. In a CUDA build with GPU_PROFILE=1, each rank's first block times
 * each phase, and prints them for every eighth operation. In any other build these functions do nothing.
 */
#pragma once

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

/* Whose times are printed: the thread that steers across nodes, or one that moves data in a quick task. */
enum witness { WITNESS_STEERING, WITNESS_MOVING, WITNESS_COUNT };

#if defined(GPU_PROFILE) && defined(__CUDACC__)

#include <stdio.h>

__shared__ uint32_t phase_cycles[WITNESS_COUNT][PHASE_COUNT], phase_began[WITNESS_COUNT],
    phase_waits[WITNESS_COUNT];

/* They are the first threads of the first groups. */
PORTABLE uint32_t thread_witness(void)
{
    return threadIdx.x % MAX_LOCAL_RANKS ? WITNESS_COUNT : threadIdx.x / MAX_LOCAL_RANKS;
}

PORTABLE void profile_start(void)
{
    if (thread_witness() >= WITNESS_COUNT)
        return;
    for (uint32_t &cycles : phase_cycles[thread_witness()])
        cycles = 0;
    phase_waits[thread_witness()] = 0;
    phase_began[thread_witness()] = clock();
}

PORTABLE void profile_note(uint32_t ended)
{
    if (thread_witness() >= WITNESS_COUNT)
        return;
    uint32_t now = clock();
    phase_cycles[thread_witness()][ended] += now - phase_began[thread_witness()];
    phase_waits[thread_witness()] += ended == PHASE_WAIT;
    phase_began[thread_witness()] = now;
}

PORTABLE void profile_print(enum witness witness, const struct work &work, uint64_t operation, uint32_t lent)
{
    const uint32_t *cycles = phase_cycles[witness];

    if (thread_witness() == witness && blockIdx.x == 0 && operation % 8 == 7)
        printf("profile kind %u type %u count %lu lent %u waits %u cycles %u %u %u %u %u %u %u\n",
               work.signature.kind, work.signature.type, work.signature.count, lent, phase_waits[witness],
               cycles[0], cycles[1], cycles[2], cycles[3], cycles[4], cycles[5], cycles[6]);
    profile_start();
}

#else

#define profile_start() ((void)0)
#define profile_note(ended) ((void)0)
#define profile_print(...) ((void)0)

#endif
