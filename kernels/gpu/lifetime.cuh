/* How a block begins and ends, and what it tells the host then. */
#pragma once

#include "kernels/gpu/run_task.cuh"

/* The barrier after the first fetch covers this too. */
PORTABLE void block_open(Block &block)
{
    const struct launch_context &context = block.context;
    Shared &shared = block.shared;
    uint32_t group = thread_index() / GROUP_THREADS, index = thread_index() % GROUP_THREADS;

    if (group == 3 && index < context.layout.ranks) {
        shared.arenas[index] = context.arenas[index];
    } else if (group == 4) {
        group_copy(shared.task.layout, context.layout);
    } else if (group == 5 && index == 0) {
        shared.failure = word_load(&context.counters->failure);
        shared.departed = 0;
        shared.votes[0] = shared.votes[1] = shared.votes[2] = 0;
        shared.vigil.shown = 0;
    }
}

/* On entry, so that the write to the host is over when the kernel ends. */
template <typename Launch>
PORTABLE void replay_count(const Launch &launch)
{
    const struct launch_context &context = launch.context;

    if (thread_index() == GPU_THREADS - 2 * GROUP_THREADS && block_index() == 0 && !launch.completed)
        word_store(&context.status->replayed, context.counters->replayed += launch.work_count);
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
template <typename Launch>
PORTABLE void completion_count(const Launch &launch)
{
    struct gpu_counters *counters = launch.context.counters;

    if (!launch.completed)
        return;
    if (launch.blocks > 1) {
        if (device_add(&counters->finished_blocks, 1) + 1 < launch.blocks)
            return;
        word_store(&counters->finished_blocks, 0);
    }
    /* Queues in different blocks may have copied this count to the host out of order. */
    if (launch.queue_count > 1)
        word_store(&launch.context.status->zero_copy, word_load(&counters->zero_copy));
    word_store(&launch.context.status->completed, launch.completed);
}

template <typename Launch>
PORTABLE void block_close(const Block &block, const Launch &launch, bool failed)
{
    if (thread_index() == 0 && failed)
        failure_hold(block);
    else if (thread_index() == 0)
        completion_count(launch);
}
