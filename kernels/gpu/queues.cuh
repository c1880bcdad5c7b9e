/* Each block serves its channels of a launch's queues round-robin, so that no queue waits for another. */
#pragma once

#include "kernels/dependency.h"
#include "kernels/gpu/task.cuh"

/* Whether a task of the ordered work `index` must wait for other works. A failure in any block ends that. */
PORTABLE bool task_is_blocked(Block &block, uint32_t index)
{
    const struct work *works = (const struct work *)block.context.preloaded;
    return block_vote(block, thread_index() == 0 && !block.shared.failure && !work_may_start(works, index));
}

/*
 * Takes a queue as far as it goes. Returns whether it has ended, or given up. A block with several channels
 * of a work takes them in rising order, so the first unfinished one is running on every rank, whatever its
 * grid.
 */
PORTABLE bool queue_advance(Block &block, uint32_t index, ResumeState &state, bool alone)
{
    const struct work &fetched = block.shared.task.work;

    for (;;) {
        const struct launch_queue queue = launch_queue_at(block.launch, index);
        const struct work &work = ((const struct work *)launch_program(block.launch))[state.work];
        if (state.work == queue.end)
            return true;
        if (!work_has_channel(&work, state.channel)) {
            bool passed = state.channel >= work.first_channel;
            state.channel =
                (uint16_t)(passed ? block_first_channel(block.launch, queue) : state.channel + queue.blocks);
            state.work += passed;
            continue;
        }
        task_fetch(block, state.work, state.channel);
        block_sync();
        if (fetched.is_ordered && state.progress.phase == TASK_NEW && task_is_blocked(block, state.work))
            return false;
        state.channel += queue.blocks;
        bool ends_launch = alone && state.work + 1 == queue.end && !work_has_channel(&fetched, state.channel);
        Outcome outcome = task_run(block, state, alone, ends_launch);
        bool ordered = fetched.is_ordered;
        if (outcome == OUTCOME_YIELDED)
            state.channel = (uint16_t)block.shared.task.channel;
        block_sync();
        if (outcome != OUTCOME_DONE)
            return outcome == OUTCOME_FAILED;
        if (ordered && thread_index() == 0)
            work_task_finish((struct work *)block.context.preloaded, state.work);
        if (ends_launch)
            return true;
        state.progress = {};
    }
}

/* One turn for each queue from `first` on that this block serves. Returns how many have more to do. */
PORTABLE uint32_t queues_visit(Block &block, uint32_t first, bool starting, bool alone)
{
    constexpr uint16_t ENDED = UINT16_MAX;
    uint32_t unfinished = 0;

    for (uint32_t index = first; index < first + block.launch.queue_count; index++) {
        const struct launch_queue queue = launch_queue_at(block.launch, index);
        uint32_t channel = block_first_channel(block.launch, queue);
        if (channel >= queue.blocks)
            continue;

        ResumeState state = {{}, 0, queue.first, (uint16_t)channel};
        if (!starting)
            state = block.shared.queues[index];
        if (state.work == ENDED)
            continue;
        if (queue_advance(block, index, state, alone))
            state.work = ENDED;
        unfinished += state.work != ENDED;
        if (thread_index() == 0)
            block.shared.queues[index] = state;
    }
    return unfinished;
}

/* `first` is 0, or 1 for the queue of a group that runs as one. */
PORTABLE void queues_run(Block &block, uint32_t first)
{
    bool alone = !block.launch.shares_blocks;

    for (bool starting = true;; starting = false) {
        uint32_t unfinished = queues_visit(block, first, starting, alone);
        if (!unfinished)
            return;
        alone = unfinished == 1;
        block_sync();
    }
}
