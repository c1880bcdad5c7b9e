/*
 * The small-message kernel: one exchange of LL words, in which each thread sends and takes one unit for each
 * member. It runs one work in each queue, a block for each channel, or a whole group of collectives
 * (group.cuh).
 *
 *   1. Read the channel's counters, and the thread's unit of the input for each reader.
 *   2. Send the header and the units.
 *   3. Poll for the peers' units and headers.
 *   4. Copy or sum the units into the output. An AllReduce of two shots first exchanges the sums, too.
 *
 * Its messages are the executor's, so each rank may run either. It writes no output before step 4, and
 * sending the same words twice is harmless, so whenever a wait goes badly the executor starts the work
 * afresh.
 */
#pragma once

#include "kernels/gpu/group.cuh"
#include "kernels/gpu/ll_part.cuh"

constexpr uint32_t LL_FAST_POLLS = 512;

constexpr uint32_t LL_BACKLOG_POLLS = 128, LL_SENDER_POLLS = 4;

/* Votes have a bit for each member whose units are missing, and these. */
constexpr uint32_t VOTE_STOPPED = 1u << LL_MAX_MEMBERS, VOTE_UNSENT = VOTE_STOPPED << 1,
                   VOTE_READER_LATE = VOTE_STOPPED << 2;

PORTABLE bool ll_serves_peer(const LlTask &task)
{
    return ll_header_member() < task.size && ll_header_member() != task.me;
}

PORTABLE uint32_t ll_ring_slot(const LlTask &task, uint64_t operation)
{
    return ((uint32_t)operation & (task.ring - 1)) * MAILBOX_WORDS;
}

/* For the threads that serve a peer. Returns the flags of their word. */
PORTABLE uint32_t ll_header_poll(const Block &block, const LlPart &part, uint64_t operation, uint64_t own,
                                 uint32_t polls)
{
    const uint64_t *from = part.header.from + ll_ring_slot(part.task, operation);
    uint64_t word;

    do
        word = word_load(from);
    while (header_is_missing(thread_word(), own, word) && --polls);
    block.shared.mailboxes[ll_header_member() * MAILBOX_WORDS + thread_word()] = word;
    return header_check(thread_word(), own, word, false);
}

/* Whether the readers of the operation before, which ran ahead, have come. */
PORTABLE bool ll_backlog_check(Block &block, const LlPart &part, uint64_t operation)
{
    uint32_t flags = 0;

    if (ll_serves_peer(part.task))
        flags = ll_header_poll(block, part, operation,
                               word_load(part.header.kept + ll_ring_slot(part.task, operation)),
                               LL_BACKLOG_POLLS);
    return !block_vote(block, flags & POLL_UNSATISFIED);
}

/* For the threads that serve the header. Returns their word. */
PORTABLE uint64_t ll_header_send(const Block &block, const LlPart &part, uint64_t operation)
{
    const LlTask &task = part.task;
    bool is_own = ll_header_member() == task.me, is_signal = thread_word() == WORD_SIGNAL;
    uint64_t word = is_signal ? signal_word(operation, 0) : header_tagged(operation, part.header.word);

    if (thread_word() < HEADER_WORDS && (!is_own || task.runs_ahead))
        word_store(part.header.to + ll_ring_slot(task, operation),
                   word | (is_signal && !is_own && task.runs_ahead ? BARRIER_DONE : 0));
    if (is_own)
        block.shared.mailboxes[task.me * MAILBOX_WORDS + thread_word()] = word;
    return word;
}

/* For the threads that serve a peer. Returns their votes. A sender looks only for a moment, and leaves the
 * rest to the next operation. */
template <bool GROUP>
PORTABLE uint32_t ll_headers_await(const Block &block, const LlPart &part,
                                   const struct channel_counters &counters, uint64_t own)
{
    constexpr uint32_t STOPPING = POLL_UNSATISFIED | POLL_BUFFERED | (GROUP ? POLL_OTHER_GROUP : 0);

    if (part.task.runs_ahead)
        return STOPPING & ll_header_poll(block, part, counters.operations, own, LL_SENDER_POLLS)
                   ? VOTE_READER_LATE
                   : 0;
    if (!(STOPPING & ll_header_poll(block, part, counters.operations, own, LL_FAST_POLLS)))
        return 0;
    *(volatile uint32_t *)&block.shared.stops = true;
    return VOTE_STOPPED;
}

PORTABLE void ll_unit_store(const LlUnit &unit, char *to, const Vector &words)
{
    *global<uint32_t>(to + unit.second) = words.words[2];
    *global<uint32_t>(to) = words.words[0];
}

/* Leaves the sums of a unit's elements in the first of `values`. */
template <typename Format, uint32_t MEMBERS>
PORTABLE void ll_add(const Block &block, const LlUnit &unit, uint32_t size, const Vector *taken,
                     float *values)
{
    Sums<Format> sums;

    sums_clear(sums);
#pragma unroll
    for (uint32_t member = 0; member < MEMBERS; member++) {
        float scalar = Format::decode((uint32_t)block.shared.mailboxes[member * MAILBOX_WORDS + WORD_SCALAR]);
        if (member < 2 || member < size)
            sums_add(sums, {{taken[member].words[0], taken[member].words[2], 0, 0}},
                     unit.op == REDUCE_PREMUL_SUM ? scalar : unit.scale);
    }
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        values[i] = i < sums.COUNT / 2 ? sums.values[i] : 0;
}

/* Returns the sum as the words of a unit. */
template <uint32_t MEMBERS>
PORTABLE Vector ll_sum(const Block &block, const LlUnit &unit, uint32_t size, const Vector *taken)
{
    Sums<F32> sums;
    const float *values = sums.values;

    if (unit.type == TYPE_F32)
        ll_add<F32, MEMBERS>(block, unit, size, taken, sums.values);
    else if (unit.type == TYPE_BF16)
        ll_add<BF16, MEMBERS>(block, unit, size, taken, sums.values);
    else
        ll_add<F16, MEMBERS>(block, unit, size, taken, sums.values);
    if (MEMBERS > 2)
        sums_divide(sums, unit.divisor);
    if (unit.type == TYPE_F32)
        return {{word_encode(F32(), values), 0, word_encode(F32(), values + 1), 0}};
    if (unit.type == TYPE_BF16)
        return {{word_encode(BF16(), values), 0, word_encode(BF16(), values + 2), 0}};
    return {{word_encode(F16(), values), 0, word_encode(F16(), values + 2), 0}};
}

template <uint32_t MEMBERS>
PORTABLE void ll_copy(const LlUnit &unit, const Vector *taken)
{
#pragma unroll
    for (uint32_t member = 0; member < MEMBERS; member++)
        if (unit.sources >> member & 1)
            ll_unit_store(unit, unit.out + member * unit.out_stride, taken[member]);
}

/* Sends the units, and then polls for the peers' in their place. Returns a bit for each that has not come. */
template <uint32_t MEMBERS>
PORTABLE uint32_t ll_units_exchange(const Block &block, const LlPart &part, uint64_t operation,
                                    uint32_t parity, Vector *units)
{
    const LlUnit &unit = part.unit;
    char *const *arenas = block.launch.ll_arenas;
    const char *from = arenas[part.task.rank] + (unit.from + parity * unit.pitch);
    uint32_t to = unit.to + parity * unit.pitch;
    uint32_t awaited = unit.sources & ~(1u << part.task.me), missing = awaited;
    uint64_t flag = ll_flag(operation);

#pragma unroll
    for (uint32_t member = 0; member < MEMBERS; member++)
        if (unit.readers >> member & 1)
            ll_store(arenas[MEMBERS == 2 ? part.task.first_rank + member : member] + to,
                     flag << 32 | units[member].words[0], flag << 32 | units[member].words[2]);
#pragma unroll 1
    for (uint32_t polls = 0; missing && polls < LL_FAST_POLLS && !*(volatile uint32_t *)&block.shared.stops;
         polls++) {
#pragma unroll
        for (uint32_t member = 0; member < MEMBERS; member++)
            if (awaited >> member & 1)
                units[member] = ll_load(from + member * 2 * unit.pitch);
        missing = 0;
#pragma unroll
        for (uint32_t member = 0; member < MEMBERS; member++)
            missing |= (uint32_t)!ll_has_flag(units[member], (uint32_t)flag) << member;
        missing &= awaited;
    }
    return missing;
}

/* Exchanges the sums of the slices, and writes them all to the output. Returns the block's votes. */
template <uint32_t MEMBERS>
PORTABLE uint32_t ll_second_shot(Block &block, LlPart part, uint64_t operation, const Vector &sum)
{
    LlUnit &unit = part.unit;
    uint32_t me = 1u << part.task.me, slices = unit.readers | (unit.sources & me), votes = 0;
    Vector units[MEMBERS];

#pragma unroll
    for (Vector &each : units)
        each = sum;
    unit.readers = unit.sources & ~me;
    unit.sources = slices;
    unit.to += part.task.results;
    unit.from += part.task.results;
    if (slices)
        votes = ll_units_exchange<MEMBERS>(block, part, operation, (uint32_t)operation & 1, units);
    votes = block_vote(block, votes);
    if (!votes)
        ll_copy<MEMBERS>(unit, units);
    return votes;
}

/*
 * Returns the block's votes. Unless some say that it cannot, it has written the output. The other blocks of a
 * group wait for block 0's decision in place of the headers, and once it is `agreed`, no block waits for
 * either.
 */
template <bool GROUP, uint32_t MEMBERS>
PORTABLE uint32_t ll_exchange_of(Block &block, const LlPart &part, struct channel_counters &counters,
                                 bool agreed)
{
    const LlUnit &unit = part.unit;
    bool heads = !agreed && (!GROUP || block_index() == 0), follows = !agreed && !heads;
    uint32_t inputs = unit.readers | (unit.sources & 1u << part.task.me), votes = 0;
    uint64_t failure = 0, own = 0;
    Vector units[MEMBERS] = {};

    predecessor_await();
    if (!agreed) {
        counters = *part.task.counters;
        failure = word_load(part.task.failure);
    }
    if (inputs) {
#pragma unroll
        for (uint32_t member = 0; member < MEMBERS; member++) {
            if (inputs >> member & 1) {
                units[member].words[0] = *global<uint32_t>(unit.in + member * unit.in_stride);
                units[member].words[2] = *global<uint32_t>(unit.in + member * unit.in_stride + unit.second);
            }
        }
    }
    if (!GROUP)
        block_sync(); /* that block_open() needs, while the loads are on their way */
    if (thread_index() == ENTRY_THREAD)
        block_enter(block);
    bool going = agreed || (!ll_wipe_due(counters.operations) && counters.backlog <= heads);
    if (GROUP)
        going = !block_vote(block, !going);
    if (follows && thread_index() == GPU_THREADS - 1)
        group_arrive(block);
    if (going && heads && counters.backlog)
        going = ll_backlog_check(block, part, counters.operations - 1);

    going = going && !failure;
    if (going && heads && ll_header_member() < part.task.size)
        own = ll_header_send(block, part, counters.operations);
    if (going && (unit.readers | unit.sources))
        votes = ll_units_exchange<MEMBERS>(
            block, part, counters.operations,
            (GROUP ? counters.parities >> PARITY_GROUP_SHIFT : (uint32_t)counters.operations) & 1, units);
    if (going && heads && ll_serves_peer(part.task))
        votes |= ll_headers_await<GROUP>(block, part, counters, own);
    if (follows && thread_index() == GPU_THREADS - 1 && !group_await(block))
        votes |= *(volatile uint32_t *)&block.shared.stops = VOTE_STOPPED;
    if (!going)
        votes |= follows && !failure ? VOTE_UNSENT : VOTE_STOPPED;

    votes = block_vote(block, votes);
    if (votes & ~VOTE_READER_LATE)
        return votes;
    if (GROUP && heads)
        group_decide(block, true);
    successor_admit();
    Vector sum = {};
    if (unit.sources && unit.scale != 0)
        sum = ll_sum<MEMBERS>(block, unit, part.task.size, units);
    if (!GROUP && part.task.results)
        return ll_second_shot<MEMBERS>(block, part, counters.operations, sum);
    if (unit.sources && unit.scale != 0)
        ll_unit_store(unit, unit.out, sum);
    else if (unit.sources)
        ll_copy<MEMBERS>(unit, units);
    return votes;
}

PORTABLE uint32_t ll_group_exchange(Block &block, const LlPart &part, struct channel_counters &counters,
                                    bool agreed)
{
    if (part.task.size <= 2)
        return ll_exchange_of<true, 2>(block, part, counters, agreed);
    if (part.task.size <= 4)
        return ll_exchange_of<true, 4>(block, part, counters, agreed);
    if (part.task.size <= 8)
        return ll_exchange_of<true, 8>(block, part, counters, agreed);
    return ll_exchange_of<true, LL_MAX_MEMBERS>(block, part, counters, agreed);
}

/* Once a group has been agreed on, only a failure can keep its units from coming. */
PORTABLE bool ll_group_has_failed(Block &block, uint64_t operation, uint32_t missing)
{
    struct status_page *status = block.context.status;
    Shared &shared = block.shared;

    if (thread_index() == 0) {
        uint64_t lost = shared.departed & missing;
        uint64_t failure = lost ? failure_of_departure(status, highest_bit(lost)) : word_load(&status->error);
        for (uint32_t left = missing; left && !failure; left &= left - 1) {
            uint32_t mailbox = arena_mailbox(&block.context.layout, FAMILY_COLLECTIVE, 0,
                                             highest_bit(left & -left), operation);
            failure = word_load((const uint64_t *)(block.launch.ll_arenas[block.context.rank] + mailbox) +
                                WORD_FAILURE);
        }
        shared.failure = failure;
        shared.departed = word_load(&status->departed);
        system_fence();
    }
    return block_vote(block, thread_index() == 0 && shared.failure);
}

/* After an exchange that did not end: returns whether the group still runs as one. */
PORTABLE bool ll_group_goes_on(Block &block, uint64_t operation, uint32_t votes, bool agreed)
{
    if (agreed)
        return !ll_group_has_failed(block, operation, votes & (VOTE_STOPPED - 1));
    if (block_index() != 0)
        return !(votes & VOTE_STOPPED);
    program_fetch(block);
    bool together = group_offer(block);
    group_decide(block, together);
    return together;
}

/* Returns whether the block is done. If not, the executor must run the launch's queues. */
PORTABLE bool ll_group_run(Block &block)
{
    struct channel_counters counters;

    block_sync();
    for (bool agreed = false;; agreed = true) {
        const LlPart part = block.launch.is_preloaded
                                ? ll_part_in_group(block, (const char *)block.context.preloaded)
                                : ll_part_in_group(block, (const char *)block.launch.program);
        uint32_t votes = ll_group_exchange(block, part, counters, agreed);
        if (!votes)
            break;
        if (!ll_group_goes_on(block, counters.operations, votes, agreed))
            return false;
        if (thread_index() == 0)
            block.shared.stops = false;
    }
    if (block_index() == 0) {
        block_sync();
        if (thread_index() == COUNTING_THREAD)
            group_count(block, counters, 1u << PARITY_GROUP_SHIFT);
    }
    return true;
}

/* These two return as ll_group_run() does. If the exchange is all that a block has to do, it ENDS there. */

template <bool ENDS, uint32_t MEMBERS>
PORTABLE bool ll_part_run(Block &block, const LlPart &part)
{
    struct channel_counters counters;
    uint32_t votes = ll_exchange_of<false, MEMBERS>(block, part, counters, false);

    if (RARELY(votes & ~VOTE_READER_LATE))
        return false;
    if (thread_index() == ENTRY_THREAD) {
        part.task.counters->operations = counters.operations + 1;
        part.task.counters->backlog = votes != 0;
    }
    if (ENDS)
        block_leave(block, ENTRY_THREAD);
    return true;
}

/* A launch that goes on afterwards must have been planned by the host. */
template <bool ENDS>
PORTABLE bool ll_run(Block &block)
{
    const struct launch &launch = block.launch;
    uint32_t members = launch.planned_members;

    if (members == 2)
        return ll_part_run<ENDS, 2>(block, ll_part_from_host<2>(block));
    if (members > 2 && members <= 4)
        return ll_part_run<ENDS, 4>(block, ll_part_from_host<4>(block));
    if (members > 4 && members <= 8)
        return ll_part_run<ENDS, 8>(block, ll_part_from_host<8>(block));

    const LlPart part = members || !ENDS ? ll_part_from_host<LL_MAX_MEMBERS>(block)
                        : launch.is_preloaded
                            ? ll_part_in_queues(block, (const char *)block.context.preloaded)
                            : ll_part_in_queues(block, (const char *)launch.program);
    if (ENDS && part.task.size == 2)
        return ll_part_run<ENDS, 2>(block, part);
    return ll_part_run<ENDS, LL_MAX_MEMBERS>(block, part);
}
