/*
 * Runs an unrolled collective in one block. Its headers, signals and messages are the executor's, so each
 * rank may run either. The executor also takes over a wait that is long, or that finds anything unusual.
 */
#pragma once

#include "kernels/gpu/task.cuh"
#include "kernels/gpu/unrolled.h"

enum UnrolledEnd { UNROLLED_DONE, UNROLLED_NOT_STARTED, UNROLLED_WAITING };

struct UnrolledTask {
    const struct unrolled &unrolled; /* in shared memory */
    struct channel_counters counters;
    uint64_t ticket; /* of its first message */

    template <typename T>
    __attribute__((device, always_inline)) const T &at(uint32_t offset, uint32_t index) const
    {
        return ((const T *)((const char *)&unrolled + offset))[index];
    }
};

PORTABLE uint64_t *unrolled_mailbox(const Block &block, const UnrolledTask &task, uint32_t owner,
                                    uint32_t writer)
{
    return (uint64_t *)(block.shared.arenas[owner] + arena_mailbox(&block.context.layout, FAMILY_COLLECTIVE,
                                                                   0, writer, task.counters.operations));
}

/* For the threads that serve mailboxes. */
PORTABLE uint64_t unrolled_header_word(const UnrolledTask &task, uint32_t barrier)
{
    return thread_word() == WORD_SIGNAL
               ? signal_word(task.counters.operations, barrier)
               : header_tagged(task.counters.operations, task.unrolled.header[thread_word()]);
}

/* Returns whether the task can start. No other block runs, so it takes its tickets without atomics. */
PORTABLE bool unrolled_open(Block &block, UnrolledTask &task)
{
    const struct launch_context &context = block.context;

    if (thread_index() < context.layout.ranks)
        block.shared.arenas[thread_index()] = context.arenas[thread_index()];
    predecessor_await();
    task.counters = context.channels[0];
    task.ticket = word_load(&block.port->counters->tickets);

    bool unusual = false;
    if (thread_index() == COUNTING_THREAD)
        unusual = (word_load(&context.counters->failure) | task.counters.backlog | task.counters.owed) ||
                  ll_wipe_due(task.counters.operations);
    else if (thread_index() == MESSAGE_THREAD)
        unusual = !port_holds(block.port, task.ticket + task.unrolled.message_count);
    else if (thread_index() == ENTRY_THREAD)
        block_enter(block);
    if (thread_operand() < task.unrolled.operand_count) {
        const auto &each = task.at<struct unrolled_operand>(task.unrolled.operands, thread_operand());
        const struct operand &operand = each.operand;
        block.shared.operands[thread_operand()] = {
            operand.source + shift_bytes(each.source, task.counters.parities),
            operand.target + shift_bytes(each.target, task.counters.parities),
            operand.staged + shift_bytes(each.staged, task.counters.parities),
            operand.scalar,
            operand.bytes,
            operand.flags,
            operand.member};
    }
    return !block_vote(block, unusual);
}

/* Returns where the reply comes. */
PORTABLE uint64_t *unrolled_post(const Block &block, const UnrolledTask &task, uint32_t index,
                                 uint64_t signal)
{
    const auto &message = task.at<struct unrolled_message>(task.unrolled.messages, index);
    uint32_t parities = task.counters.parities, word_shift = shift_bytes(message.word_shift, parities);
    const struct put put = {message.peer,
                            KEY_POOL,
                            KEY_POOL,
                            message.from + shift_bytes(message.from_shift, parities),
                            message.to + shift_bytes(message.to_shift, parities),
                            message.bytes,
                            message.signal + word_shift,
                            signal};

    port_write(block.port, &put, WQE_PUT, WQE_DELAY_ACK, KEY_ARENA, task.ticket + index);
    return (uint64_t *)(block.port->arena + (message.reply + word_shift));
}

/* Signals, posts the messages from `first` on, and waits. Returns false if the executor must take over. */
PORTABLE bool unrolled_exchange(Block &block, const UnrolledTask &task,
                                const struct unrolled_iteration &iteration, uint32_t first)
{
    uint32_t me = block.context.rank, index = first + thread_index() - MESSAGE_THREAD, flags = 0;
    uint64_t *reply = nullptr;

    if (iteration.signals && thread_signals(iteration.peers)) {
        if (iteration.releases || (!KERNEL_END_RELEASES && iteration.waiting.iteration == 0))
            system_fence();
        word_store(unrolled_mailbox(block, task, thread_index(), me) + WORD_SIGNAL,
                   signal_word(task.counters.operations, iteration.barrier));
    }
    if (thread_index() >= MESSAGE_THREAD && index < iteration.message_end) {
        uint64_t signal = task.counters.operations << SIGNAL_OPERATION_SHIFT | task.unrolled.signal;
        reply = unrolled_post(block, task, index, signal);
        if (index == first)
            word_store(&block.port->counters->tickets, task.ticket + iteration.message_end);
        flags = reply_poll(reply, signal, MESSAGE_POLLS);
    } else if ((uint64_t)iteration.peers >> thread_member() & 1) {
        const uint64_t *from = unrolled_mailbox(block, task, me, thread_member()) + thread_word();
        uint64_t expected = unrolled_header_word(task, iteration.barrier), word;
        uint32_t polls = WAIT_POLLS;
        do
            word = poll_load(from);
        while (header_is_missing(thread_word(), expected, word) && --polls);
        poll_acquire();
        flags = header_check(thread_word(), expected, word, false) & (POLL_UNSATISFIED | POLL_IN_PLACE);
    }
    if (block_vote(block, flags))
        return false;
    if (reply)
        word_store(reply, 0);
    return true;
}

/* Follows program_fetch(). If it ends WAITING, the launch's only queue has been left at that wait. */
PORTABLE UnrolledEnd unrolled_run(Block &block, uint32_t offset)
{
    Shared &shared = block.shared;
    UnrolledTask task = {*(const struct unrolled *)((const char *)shared.program + offset), {}, 0};
    const struct unrolled &unrolled = task.unrolled;
    uint32_t me = block.context.rank;

    if (!unrolled_open(block, task))
        return UNROLLED_NOT_STARTED;
    if (thread_member() < block.context.layout.ranks && thread_member() != me && thread_word() < HEADER_WORDS)
        word_store(unrolled_mailbox(block, task, thread_member(), me) + thread_word(),
                   unrolled_header_word(task, 0));
#pragma unroll 1
    for (uint32_t index = 0, moves = 0, messages = 0;; index++) {
        const auto &iteration = task.at<struct unrolled_iteration>(unrolled.iterations, index);
        bool is_last = index + 1 == unrolled.iteration_count;
        if (is_last)
            successor_admit();
#pragma unroll 1
        for (; moves < iteration.move_end; moves++) {
            const auto &move = task.at<struct unrolled_move>(unrolled.moves, moves);
            operands_move(block, shared.operands + move.first, move.count, move.flags,
                          routine_choose(move.reduction), reduction_scale(move.reduction), move.stages_each,
                          [&] { return move.reduction; });
        }
        block_sync();
        if (is_last)
            break;
        if (!unrolled_exchange(block, task, iteration, messages)) {
            if (thread_index() == 0)
                shared.queues[0] = {iteration.waiting, 0, 0, 0};
            block_sync();
            return UNROLLED_WAITING;
        }
        messages = iteration.message_end;
    }
    if (thread_index() == COUNTING_THREAD) {
        block.context.channels->operations = task.counters.operations + 1;
        block.context.channels->parities = task.counters.parities ^ unrolled.parities;
    }
    return UNROLLED_DONE;
}
