/*
 * The short way through a quick task: each thread sends and takes one unit for each member. It writes no
 * output until everything has come, so the interpreter can take over at the wait whenever that takes long.
 */
#pragma once

#include "kernels/gpu/lifetime.cuh"
#include "kernels/gpu/quick.h"

constexpr uint32_t QUICK_PATIENCE = 512; /* polls */

/* A thread's part of a quick task. Units are one or two 4-byte words here. */
struct QuickUnit {
    const struct quick_task &task;
    uint32_t lane;
    uint32_t at, words; /* in the caller's buffers */
    uint64_t operation;
};

PORTABLE Vector quick_load(const QuickUnit &unit, const char *buffer)
{
    auto from = global<uint32_t>(buffer + unit.at);
    return {{from[0], 0, unit.words > 1 ? from[1] : 0, 0}};
}

PORTABLE void quick_store(const QuickUnit &unit, char *buffer, uint32_t low, uint32_t high)
{
    auto to = global<uint32_t>(buffer + unit.at);
    to[0] = low;
    if (unit.words > 1)
        to[1] = high;
}

/* How many inboxes or mailboxes lie between those of `quick_member` and this operation's. */
PORTABLE uint32_t quick_box(const QuickUnit &unit)
{
    return unit.lane * unit.task.ranks * 2 + ((uint32_t)unit.operation & 1);
}

PORTABLE uint32_t quick_packets_offset(const QuickUnit &unit)
{
    return quick_box(unit) * unit.task.inbox_bytes + thread_index() * UNIT_BYTES * PACKET_EXPANSION;
}

template <typename Format>
PORTABLE void quick_sum(const QuickUnit &unit, const Vector *taken)
{
    const Reduction reduction = {0, unit.task.work.signature.op, unit.task.size};
    float scale = reduction_scale(reduction);
    Sums<Format> sums;

    sums_clear(sums);
#pragma unroll
    for (uint32_t member = 0; member < QUICK_MAX_MEMBERS && member < unit.task.size; member++)
        sums_add(sums, {{taken[member].words[0], taken[member].words[2], 0, 0}}, scale);
    Vector sum = sums_pack(sums, reduction_divisor(reduction));
    quick_store(unit, unit.task.members[0].taken_to, sum.words[0], sum.words[1]);
}

PORTABLE void quick_deliver(const QuickUnit &unit, const Vector *taken)
{
    const struct quick_task &task = unit.task;

    if (!task.sums) {
#pragma unroll
        for (uint32_t member = 0; member < QUICK_MAX_MEMBERS && member < task.size; member++)
            if (task.members[member].taken)
                quick_store(unit, task.members[member].taken_to, taken[member].words[0],
                            taken[member].words[2]);
    } else if (task.work.signature.type == TYPE_F32) {
        quick_sum<F32>(unit, taken);
    } else if (task.work.signature.type == TYPE_BF16) {
        quick_sum<BF16>(unit, taken);
    } else {
        quick_sum<F16>(unit, taken);
    }
}

/* Loads what this rank offers, and in its own place what it takes from itself. */
PORTABLE void quick_read(const QuickUnit &unit, Vector *units)
{
#pragma unroll
    for (uint32_t member = 0; member < QUICK_MAX_MEMBERS && member < unit.task.size; member++) {
        const struct quick_member &each = unit.task.members[member];
        const char *source = member == unit.task.me ? each.taken : each.offered;
        if (source)
            units[member] = quick_load(unit, source);
    }
}

/* Sends the packets, and then polls for the peers' in their place. Returns whether all came. */
PORTABLE bool quick_exchange_data(const QuickUnit &unit, Vector *units)
{
    const struct quick_task &task = unit.task;
    uint32_t offset = quick_packets_offset(unit), missing = 0;
    uint64_t tag = operation_packet_tag(unit.operation);

#pragma unroll
    for (uint32_t member = 0; member < QUICK_MAX_MEMBERS && member < task.size; member++) {
        if (task.members[member].offered)
            packets_store(task.members[member].offered_to + offset, tag << 32 | units[member].words[0],
                          tag << 32 | units[member].words[2]);
        if (member != task.me && task.members[member].taken)
            missing |= 1 << member;
    }
#pragma unroll 1
    for (uint32_t polls = 0; missing && polls < QUICK_PATIENCE; polls++) {
#pragma unroll
        for (uint32_t member = 0; member < QUICK_MAX_MEMBERS && member < task.size; member++)
            if (missing >> member & 1)
                units[member] = packets_load(task.members[member].taken + offset);
#pragma unroll
        for (uint32_t member = 0; member < QUICK_MAX_MEMBERS && member < task.size; member++)
            if (packets_have_tag(units[member], (uint32_t)tag))
                missing &= ~(1 << member);
    }
    return !missing;
}

/* The threads of the last group each serve one header word. Packets lend nothing and have no scalar here. */
PORTABLE bool quick_serves_header(const struct quick_task &task)
{
    uint32_t member = (GPU_THREADS - 1 - thread_index()) / MAILBOX_WORDS;
    return member < task.size && member != task.me && thread_word() < HEADER_WORDS;
}

PORTABLE const struct quick_member &quick_header_member(const struct quick_task &task)
{
    return task.members[(GPU_THREADS - 1 - thread_index()) / MAILBOX_WORDS];
}

PORTABLE uint64_t quick_header_word(const QuickUnit &unit)
{
    uint64_t value = thread_word() == WORD_COUNT  ? unit.task.work.signature.count
                     : thread_word() == WORD_CALL ? unit.task.call
                                                  : 0;
    return operation_header_tag(unit.operation) << HEADER_TAG_SHIFT | value;
}

/* Returns whether the task is done. If not, this rank's header and packets have gone out, or it has failed.
 */
PORTABLE bool quick_run(Block &block, const struct quick_launch &launch, const struct quick_task &task,
                        uint32_t lane)
{
    uint32_t begin = lane * (uint32_t)task.work.span, at = begin + thread_index() * UNIT_BYTES;
    uint32_t end = (uint32_t)least(begin + task.work.span, task.work.stride);
    struct channel_state *channel = task.channel + lane * task.ranks;
    QuickUnit unit = {task, lane, at, at < end ? (end - at) / 4 : 0, *global<uint64_t>(&channel->operations)};
    bool going = !*global<uint64_t>(&block.context.counters->failure);
    Vector units[QUICK_MAX_MEMBERS] = {};

    if (unit.words)
        quick_read(unit, units);
    if (thread_index() == 0)
        block.shared.votes[0] = block.shared.votes[1] = block.shared.votes[2] = 0;
    block_sync();

    bool heads = going && quick_serves_header(task);
    uint32_t word = quick_box(unit) * MAILBOX_WORDS + thread_word();
    if (heads)
        word_store(quick_header_member(task).mailbox_to + word, quick_header_word(unit));
    replay_count(launch);
    if (going && unit.words)
        going = quick_exchange_data(unit, units);
    for (uint32_t polls = 0;
         heads && word_load(quick_header_member(task).mailbox_from + word) != quick_header_word(unit);)
        if (++polls == QUICK_PATIENCE)
            going = heads = false;

    if (block_vote(block, !going || operation_wipe_due(unit.operation)))
        return false;
    if (unit.words)
        quick_deliver(unit, units);
    if (thread_index() == 0)
        *global<uint64_t>(&channel->operations) = unit.operation + 1;
    return true;
}

/* Hands a task that quick_run() began to the interpreter. Returns whether it ended well. */
PORTABLE bool quick_resume(Block &block, const struct quick_task &task, uint32_t lane)
{
    block_sync();
    block.ballot = 0;
    block_open(block);
    task_fetch(block, task.work, lane);
    block_sync();

    Bookmark at = {cursor_start(&block.shared.task, block.shared.signals, 0), 0, 1};
    at.cursor.step = task.wait_step;
    return task_run(block, at, true) == OUTCOME_DONE;
}
