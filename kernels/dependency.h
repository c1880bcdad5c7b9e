/*
 * Orders the works of a group that depend on each other through memory.
 *
 * In such a group each collective starts after the one before it. A transfer may wait for one collective, and
 * one collective may wait for it. Every collective has a word that counts down, so that any block can wait:
 *
 *   low half    its own unfinished tasks, and those of the transfers that are its parts
 *   high half   the unfinished tasks of the transfers that it waits for
 */
#pragma once

#include "kernels/task.h"

#ifdef __cplusplus
#include "kernels/gpu/platform.cuh"
#else
#include "kernels/cpu/platform.h"
#endif

/* For one thread. Once it returns true, what the earlier works wrote is visible, to peers too. */
PORTABLE bool work_may_start(const struct work *works, uint32_t index)
{
    const struct work *work = works[index].is_part ? &works[works[index].before - 1] : &works[index];

    if (work->after && (uint32_t)word_load(&works[work->after - 1].unfinished))
        return false;
    if (word_load(&work->unfinished) >> 32)
        return false;
    system_fence();
    return true;
}

/* The collective that counts the tasks of a work, plus one; or 0. */
PORTABLE uint32_t work_counted_by(const struct work *work, uint32_t index)
{
    return work_family(work) == FAMILY_COLLECTIVE ? index + 1 : work->before;
}

/* What each task of a work adds to that count. */
PORTABLE uint64_t work_task_weight(const struct work *work)
{
    return work_family(work) == FAMILY_COLLECTIVE || work->is_part ? 1 : 1ull << 32;
}

/* For one thread, after a barrier that follows the task's last move. */
PORTABLE void work_task_finish(struct work *works, uint32_t index)
{
    uint32_t counter = work_counted_by(&works[index], index);

    if (!counter)
        return;
    system_fence();
    device_add(&works[counter - 1].unfinished, 0 - work_task_weight(&works[index]));
}
