/* How a block begins and ends, and what it tells the host then. */
#pragma once

#include "kernels/gpu/team.cuh"

/* The last thread that serves no header in the small-message kernel, and so the least likely to have work. */
constexpr uint32_t ENTRY_THREAD = GPU_THREADS - 1 - LL_MAX_MEMBERS * MAILBOX_WORDS;

/* It reads and writes the counters of each task, and then tells the host that the block has ended. */
constexpr uint32_t COUNTING_THREAD = 3 * GROUP_THREADS;

/* A barrier must follow. The kernel may have started early, so this reads nothing that an earlier one writes.
 */
PORTABLE void block_open(Block &block)
{
    Shared &shared = block.shared;

    if (block.launch.is_preloaded)
        predecessor_await();
    if (thread_index() == ENTRY_THREAD) {
        shared.failure = shared.departed = shared.notice.failure = 0;
        shared.votes[0] = shared.votes[1] = shared.votes[2] = shared.stops = shared.has_entered = 0;
        shared.wait.shown = 0;
    }
}

/* A block with several tasks copies the program, since arguments are slow to read at a varying address. It
 * may then vote. */
PORTABLE void program_fetch(Block &block)
{
    const struct launch &launch = block.launch;

    if (launch.has_one_task_each)
        return;

    /* Threads that read different arguments take turns, unless the compiler cannot tell them from memory. */
    const uint64_t *program = launch.blocks ? launch.program : block.context.preloaded;
    static_assert(sizeof launch.program / 8 <= GPU_THREADS, "each word has a thread");
    if (!launch.is_preloaded && thread_index() < sizeof launch.program / 8)
        block.shared.program[thread_index()] = program[thread_index()];
    block_sync();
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
    if (thread_index() != COUNTING_THREAD)
        return;
    if (RARELY(block.shared.failure))
        failure_hold(block);
    else
        completion_count(block.launch);
}

/* The same after a block's only task has ended well. This is quicker than the way out of all loops. */
PORTABLE void block_close_well(const Block &block, uint32_t counting_thread)
{
    if (thread_index() == counting_thread)
        completion_count(block.launch);
    thread_exit();
}

/* The same where no barrier has followed its last move. The host takes an eager launch's count to mean that
 * its buffers are free. */
PORTABLE void block_leave(const Block &block, uint32_t counting_thread)
{
    if (block.launch.completed)
        block_sync();
    block_close_well(block, counting_thread);
}
