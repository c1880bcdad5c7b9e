/* What the two ways through a quick task share, and how they hand it to the interpreter. */
#pragma once

#include "kernels/gpu/lifetime.cuh"
#include "kernels/gpu/quick.h"

/* One lane of a quick task. Each thread has its own, with the same values. */
struct Quick {
    Block &block;
    const struct quick_launch &launch;
    const struct quick_task &task;
    uint32_t lane;
    uint64_t operation;
    struct cursor cursor;
};

PORTABLE struct channel_state *quick_channel(const Quick &quick)
{
    return quick.task.channel + quick.lane * quick.task.ranks;
}

/*
 * Starts the loads that all else waits for. Returns whether an earlier task has failed. The kernel may have
 * started early, so before this it touches only its arguments and shared memory.
 */
PORTABLE bool quick_open(Quick &quick)
{
    predecessor_await();
    quick.operation = *global<uint64_t>(&quick_channel(quick)->operations);
    quick.cursor.signals = *global<uint64_t>(&quick_channel(quick)->signals);
    return *global<uint64_t>(&quick.block.context.counters->failure);
}

/* How many inboxes or mailboxes lie between those of the quick task and this operation's. */
PORTABLE uint32_t quick_box(const Quick &quick)
{
    return quick.lane * quick.task.ranks * 2 + ((uint32_t)quick.operation & 1);
}

/* A word of a header that lends nothing and has no scalar. */
PORTABLE uint64_t quick_header_word(const Quick &quick)
{
    uint64_t count = quick.task.count, call = quick.task.call;
    return operation_header_tag(quick.operation) << HEADER_TAG_SHIFT |
           (thread_word() == WORD_COUNT ? count : 0) | (thread_word() == WORD_CALL ? call : 0);
}

PORTABLE void quick_close(const Quick &quick)
{
    if (thread_index() == 0) {
        *global<uint64_t>(&quick_channel(quick)->operations) = quick.operation + 1;
        *global<uint64_t>(&quick_channel(quick)->signals) = quick.cursor.signals;
    }
}

/* The interpreter goes on at the wait of the cursor's iteration. Returns whether the task ended well. */
PORTABLE bool quick_hand_over(Quick &quick)
{
    Block &block = quick.block;
    Bookmark at = {quick.cursor, 0, 0, 1};

    block_sync();
    block.ballot = 0;
    block_open(block);
    task_fetch(block, quick.task.work, quick.lane);
    block_sync();
    at.cursor.step = quick.task.wait_step;
    return task_run(block, at, true) == OUTCOME_DONE;
}
