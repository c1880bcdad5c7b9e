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

/* For one thread, on entry, so that the writes to the host are over when the kernel ends. */
template <typename Launch>
PORTABLE void entry_record(const Launch &launch)
{
    struct status_page *status = launch.context.status;
    struct gpu_counters *counters = launch.context.counters;

    if (block_index() != 0)
        return;
    if (launch.completed) {
        word_store(&RECORD_AT(status, RING_EAGER, launch.record.slot)->entered, wall_clock());
        return;
    }
    uint64_t number = counters->replays++, ended = counters->replay_ended, summary[2];
    uint64_t collectives = counters->replayed_collectives += launch.record.collectives;
    uint64_t replayed = counters->replayed += launch.work_count;
    struct record *record = RECORD_AT(status, RING_REPLAYS, number);

    __builtin_memcpy(summary, &launch.record.summary, sizeof summary);
    ll_store((char *)&record->summary, summary[0], summary[1]);
    ll_store((char *)&record->entered, wall_clock(), collectives);
    word_store(&RECORD_AT(status, RING_REPLAYS, number - 1)->ended, ended);
    word_store(&status->replays, number + 1);
    word_store(&status->replayed, replayed);
}

/* For one thread of an eager launch's last block, or of each block of a replay: the last to write counts. */
template <typename Launch>
PORTABLE void end_record(const Launch &launch)
{
    const struct launch_context &context = launch.context;

    if (!launch.completed) {
        context.counters->replay_ended = wall_clock();
        return;
    }
    word_store(&RECORD_AT(context.status, RING_EAGER, launch.record.slot)->ended, wall_clock());
    word_store(&context.status->completed, launch.completed);
}

/* For one thread. Follows predecessor_await(), and may be repeated. */
PORTABLE void block_enter(Block &block)
{
    if (!block.shared.has_entered)
        entry_record(block.launch);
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

    if (launch.completed && launch.blocks > 1) {
        if (device_add(&counters->finished_blocks, 1) + 1 < launch.blocks)
            return;
        word_store(&counters->finished_blocks, 0);
    }
    /* Different blocks may have copied this count to the host out of order. */
    if (launch.completed && launch.work_count > 1)
        word_store(&launch.context.status->zero_copy, word_load(&counters->zero_copy));
    end_record(launch);
}

PORTABLE void block_close(const Block &block)
{
    predecessor_await();
    if (thread_index() == 0 && block.shared.failure)
        failure_hold(block);
    else if (thread_index() == 0)
        completion_count(block.launch);
}
