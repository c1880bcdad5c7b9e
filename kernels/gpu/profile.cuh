/*
 * Where the time of a quick task with barriers goes. In a CUDA build with GPU_PROFILE=1, a thread of rank 0
 * and lane 0 that moves data times each phase, and prints them for every eighth operation. The fence counts
 * where it outlasts that thread's moves, and as part of the wait where no move follows it.
 */
#pragma once

#include "kernels/gpu/quick.cuh"

enum Phase {
    PHASE_ENTRY,
    PHASE_RESOLVE,
    PHASE_MOVE,
    PHASE_FENCE = PHASE_MOVE + QUICK_MAX_MOVES,
    PHASE_WAIT,
    PHASE_COUNT,
};

#ifdef GPU_PROFILE

#include <stdio.h>

__shared__ uint32_t phase_cycles[PHASE_COUNT], phase_began;

PORTABLE bool thread_profiles()
{
    return thread_index() == GROUP_THREADS;
}

PORTABLE void profile_start()
{
    if (!thread_profiles())
        return;
    for (uint32_t &cycles : phase_cycles)
        cycles = 0;
    phase_began = clock();
}

PORTABLE void profile_note(uint32_t ended)
{
    if (!thread_profiles())
        return;
    uint32_t now = clock();
    phase_cycles[ended] += now - phase_began;
    phase_began = now;
}

PORTABLE void profile_print(const Quick &quick)
{
    const uint32_t *cycles = phase_cycles;

    if (thread_profiles() && quick.task.me == 0 && quick.lane == 0 && quick.operation % 8 == 7)
        printf(
            "profile ranks %u kind %u type %u count %lu lent %u iterations %u cycles %u %u %u %u %u %u %u\n",
            quick.task.ranks, quick.task.work.signature.kind, quick.task.work.signature.type,
            quick.task.work.signature.count, quick.cursor.lent, quick.cursor.iteration + 1, cycles[0],
            cycles[1], cycles[2], cycles[3], cycles[4], cycles[5], cycles[6]);
}

#else

PORTABLE void profile_start()
{
}

PORTABLE void profile_note(uint32_t)
{
}

PORTABLE void profile_print(const Quick &)
{
}

#endif
