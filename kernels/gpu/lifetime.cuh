/* How a block begins and ends, and what it tells the host then. */
#pragma once

#include "kernels/gpu/team.cuh"

/* A barrier must follow. */
PORTABLE void arenas_fetch(Block &block)
{
    uint32_t index = thread_index() - 2 * GROUP_THREADS;

    if (index < block.context.layout.ranks)
        block.shared.arenas[index] = block.context.arenas[index];
}

/* A barrier must follow. The kernel may have started early, so this reads nothing that an earlier one writes.
 */
PORTABLE void block_open(Block &block)
{
    const struct launch_context &context = block.context;
    Shared &shared = block.shared;
    uint32_t index = thread_index() - 3 * GROUP_THREADS;

    if (block.launch.is_preloaded)
        predecessor_await();
    if (thread_index() == 0) {
        shared.failure = shared.departed = shared.notice.failure = 0;
        shared.votes[0] = shared.votes[1] = shared.votes[2] = shared.stops = shared.has_entered = 0;
        shared.wait.shown = 0;
    } else if (index < sizeof(context.layout) / 4) {
        ((uint32_t *)&shared.task.layout)[index] = ((const uint32_t *)&context.layout)[index];
    }
}

/* For one thread, on entry, so that the write to the host is over when the kernel ends. */
template <typename Launch>
PORTABLE void replay_count(const Launch &launch)
{
    const struct launch_context &context = launch.context;

    if (block_index() == 0 && !launch.completed)
        word_store(&context.status->replayed, context.counters->replayed += launch.work_count);
}

/* For one thread. Follows predecessor_await(), and may be repeated. */
PORTABLE void block_enter(Block &block)
{
    if (!block.shared.has_entered)
        replay_count(block.launch);
    block.shared.has_entered = true;
}

/* A failed operation must not look complete, so the kernel stays until the application knows. */
PORTABLE void failure_linger(const struct launch_context &context)
{
    const volatile struct status_page *status = context.status;

    for (uint64_t start = wall_clock(); !status->error_seen; nap()) {
        if (wall_clock() - start > context.grace) {
            word_store(&context.status->trapped, 1);
            system_fence();
            stream_fault();
        }
    }
}

PORTABLE void failure_hold(const Block &block)
{
    failure_record(block, block.shared.failure, nullptr);
    failure_linger(block.context);
}

/* For one thread. The last block to end an eager launch tells the host. */
PORTABLE void completion_count(const struct launch &launch)
{
    struct gpu_counters *counters = launch.context.counters;

    if (!launch.completed)
        return;
    if (launch.blocks > 1) {
        if (device_add(&counters->finished_blocks, 1) + 1 < launch.blocks)
            return;
        word_store(&counters->finished_blocks, 0);
    }
    /* Different blocks may have copied this count to the host out of order. */
    if (launch.work_count > 1)
        word_store(&launch.context.status->zero_copy, word_load(&counters->zero_copy));
    word_store(&launch.context.status->completed, launch.completed);
}

PORTABLE void block_close(const Block &block)
{
    predecessor_await();
    if (thread_index() == 0 && block.shared.failure)
        failure_hold(block);
    else if (thread_index() == 0)
        completion_count(block.launch);
}
