/*
 * The small-message kernel: one exchange of LL words, in which each thread sends and takes one unit for each
 * member. It runs one work in each queue, a block for each channel, or a whole group of collectives
 * (group.cuh).
 *
 *   1. Read the channel's counters, and the thread's unit of the input for each reader.
 *   2. Send the header and the units.
 *   3. Poll for the peers' units and headers.
 *   4. Copy or sum the units into the output.
 *
 * Its messages are the executor's, so each rank may run either. It writes no output before step 4, and
 * sending the same words twice is harmless, so whenever a wait goes badly the executor starts the work
 * afresh.
 */
#pragma once

#include "kernels/gpu/group.cuh"

constexpr uint32_t LL_FAST_POLLS = 512;

/* A sender that finds its readers' headers in this time leaves no backlog for the next call to check. */
constexpr uint32_t LL_SENDER_POLLS = 3, LL_BACKLOG_POLLS = 32;

/* The last thread that serves no header, and so the least likely to have work. */
constexpr uint32_t LL_IDLE_THREAD = GPU_THREADS - 1 - LL_MAX_MEMBERS * MAILBOX_WORDS;

/* Votes have a bit for each member whose units are missing, and these. */
constexpr uint32_t VOTE_STOPPED = 1u << LL_MAX_MEMBERS, VOTE_READER_LATE = VOTE_STOPPED << 1;

/* A thread's two words of each block of the caller's buffers. Where only one is left, both are that one. */
struct LlUnit {
    const char *in;
    char *out;
    uint32_t in_stride, out_stride, second;
    uint32_t readers, sources; /* a bit for each member; 0 if the thread has no unit */
    uint32_t type, op;
    bool reduces;
};

/* What the threads of a block have in common. */
struct LlTask {
    uint32_t family, channel, size, me;
    uint32_t first_rank; /* a peer's rank is this plus its number in the team */
    uint32_t counters;   /* their index */
    bool runs_ahead;
    uint64_t header; /* this thread's word of the header, without its tag */
};

/* The last threads have units least often, so they serve the header, a word each. */
PORTABLE uint32_t ll_header_member()
{
    return (GPU_THREADS - 1 - thread_index()) / MAILBOX_WORDS;
}

PORTABLE LlUnit ll_unit_at(const char *program, const struct work &work, uint32_t at, uint32_t end)
{
    const struct schedule &schedule = *(const struct schedule *)(program + work.placed.offset);
    uint32_t stride = (uint32_t)work.stride, mask = at < end ? ~0u : 0;

    return {work.in + at,
            work.out + at,
            schedule.input_strided ? stride : 0,
            schedule.output_strided ? stride : 0,
            at + 4 < end ? 4u : 0u,
            (uint32_t)schedule.readers & mask,
            (uint32_t)schedule.sources & mask,
            work.signature.type,
            work.signature.op,
            schedule.reduces != 0};
}

/* In a group, the units of all works lie in one row. */
PORTABLE LlUnit ll_group_unit(const char *program, uint32_t work_count)
{
    const struct work *works = (const struct work *)program;
    uint32_t unit = block_index() * GPU_THREADS + thread_index(), low = 0;

    for (uint32_t high = work_count; high - low > 1;) {
        uint32_t middle = (low + high) / 2;
        if (works[middle].first_unit <= unit)
            low = middle;
        else
            high = middle;
    }
    return ll_unit_at(program, works[low], (unit - works[low].first_unit) * LL_UNIT_BYTES,
                      (uint32_t)works[low].stride);
}

/* It is inlined for each place that the program may be in, since arguments are faster to read than memory. */
PORTABLE void ll_describe(const Block &block, const char *program, LlTask &task, LlUnit &unit)
{
    const struct launch &launch = block.launch;
    const struct launch_queue *queue = (const struct launch_queue *)(program + launch.queues);

    while (!launch.group && block_index() >= queue->first_block + queue->blocks)
        queue++;
    const struct work &work = ((const struct work *)program)[queue->first];
    uint32_t channel = launch.group ? 0 : block_index() - queue->first_block,
             begin = channel * (uint32_t)work.span;
    uint32_t family = work_family(&work), is_pair = family != FAMILY_COLLECTIVE;
    uint32_t me = is_pair ? family == FAMILY_RECV : block.context.rank;

    unit = launch.group ? ll_group_unit(program, launch.work_count)
                        : ll_unit_at(program, work, begin + thread_index() * LL_UNIT_BYTES,
                                     minifloat_min(begin + (uint32_t)work.span, (uint32_t)work.stride));
    task = {family,
            channel,
            is_pair ? 2 : block.context.layout.ranks,
            me,
            is_pair ? work.signature.root - !me : 0,
            work_counters(&work, &block.context.layout, channel),
            work.wait_us != 0,
            0};
    predecessor_await();
    if (ll_header_member() < task.size && thread_word() != WORD_SIGNAL)
        task.header = HEADER_VALUE(header_word(&work, 0, thread_word(), 0, work_scalar(work))) |
                      (thread_word() == WORD_GROUP ? launch.group : 0);
}

/* This thread's word of the mailbox here that `member` writes. */
PORTABLE uint64_t *ll_mailbox_word(const Block &block, const LlTask &task, uint32_t member,
                                   uint64_t operation)
{
    bool keeps_sent = member == task.me && task.family == FAMILY_SEND;
    uint32_t offset = arena_mailbox(&block.context.layout, keeps_sent ? (uint32_t)FAMILY_SENT : task.family,
                                    task.channel, task.first_rank + member + keeps_sent, operation);
    return (uint64_t *)(block.shared.arenas[block.context.rank] + offset) + thread_word();
}

/* For the threads that serve the header. Returns the flags of their word. */
PORTABLE uint32_t ll_header_poll(const Block &block, const LlTask &task, uint64_t operation, uint64_t own,
                                 uint32_t polls)
{
    const uint64_t *from = ll_mailbox_word(block, task, ll_header_member(), operation);
    uint64_t word;
    uint32_t flags;

    do {
        word = poll_load(from);
        flags = header_check(thread_word(), own, word, false);
    } while (flags == POLL_MISSING && --polls);
    block.shared.mailboxes[ll_header_member() * MAILBOX_WORDS + thread_word()] = word;
    return flags;
}

PORTABLE bool ll_serves_peer(const LlTask &task)
{
    return ll_header_member() < task.size && ll_header_member() != task.me;
}

/* Whether the readers of the operation before, which ran ahead, have come. */
PORTABLE bool ll_backlog_check(Block &block, const LlTask &task, uint64_t operation)
{
    uint32_t flags = 0;

    if (ll_serves_peer(task))
        flags = ll_header_poll(block, task, operation,
                               word_load(ll_mailbox_word(block, task, task.me, operation)), LL_BACKLOG_POLLS);
    return !block_vote(block, flags & POLL_UNSATISFIED);
}

PORTABLE uint64_t ll_header_word(const LlTask &task, uint64_t operation, uint32_t barrier)
{
    return thread_word() == WORD_SIGNAL ? signal_word(operation, barrier)
                                        : header_tagged(operation, task.header);
}

PORTABLE void ll_header_send(const Block &block, const LlTask &task, uint64_t operation)
{
    const struct launch_context &context = block.context;
    uint32_t member = ll_header_member();

    if (member >= task.size || thread_word() >= HEADER_WORDS)
        return;
    if (member != task.me) {
        uint32_t offset = arena_mailbox(&context.layout, family_of_peer(task.family), task.channel,
                                        context.rank, operation);
        word_store((uint64_t *)(block.shared.arenas[task.first_rank + member] + offset) + thread_word(),
                   ll_header_word(task, operation, task.runs_ahead ? BARRIER_DONE : 0));
        return;
    }
    block.shared.mailboxes[member * MAILBOX_WORDS + thread_word()] = task.header;
    if (task.runs_ahead)
        word_store(ll_mailbox_word(block, task, member, operation), ll_header_word(task, operation, 0));
}

/* Returns this thread's vote. The other blocks of a group wait for the decision in place of the headers. */
PORTABLE uint32_t ll_headers_await(const Block &block, const LlTask &task, uint64_t operation)
{
    uint32_t stopping = POLL_UNSATISFIED | POLL_BUFFERED | (block.launch.group ? POLL_OTHER_GROUP : 0);
    bool stops = false;

    if (block.launch.group && block_index() != 0)
        stops = thread_index() == GPU_THREADS - 1 && !group_await(block);
    else if (ll_serves_peer(task))
        stops = stopping & ll_header_poll(block, task, operation, ll_header_word(task, operation, 0),
                                          task.runs_ahead ? LL_SENDER_POLLS : LL_FAST_POLLS);
    if (stops)
        *(volatile uint32_t *)&block.shared.stops = true;
    return !stops ? 0 : task.runs_ahead ? VOTE_READER_LATE : VOTE_STOPPED;
}

PORTABLE void ll_unit_store(const LlUnit &unit, char *to, uint32_t low, uint32_t high)
{
    *global<uint32_t>(to + unit.second) = high;
    *global<uint32_t>(to) = low;
}

template <typename Format, uint32_t MEMBERS>
PORTABLE void ll_sum(const Block &block, const LlUnit &unit, uint32_t size, const Vector *taken)
{
    const struct reduction reduction = {unit.type, unit.op, size, 0, CONVERT_NOTHING};
    float scale = reduction_scale(reduction);
    Sums<Format> sums;

    sums_clear(sums);
#pragma unroll
    for (uint32_t member = 0; member < MEMBERS; member++) {
        if (unit.op == REDUCE_PREMUL_SUM)
            scale = Format::decode((uint32_t)block.shared.mailboxes[member * MAILBOX_WORDS + WORD_SCALAR]);
        if (member < size)
            sums_add(sums, {{taken[member].words[0], taken[member].words[2], 0, 0}}, scale);
    }
    sums_divide(sums, reduction_divisor(reduction));
    Vector sum = sums_pack(sums);
    ll_unit_store(unit, unit.out, sum.words[0], sum.words[1]);
}

template <uint32_t MEMBERS>
PORTABLE void ll_deliver(const Block &block, const LlUnit &unit, uint32_t size, const Vector *taken)
{
    if (!unit.reduces) {
#pragma unroll
        for (uint32_t member = 0; member < MEMBERS; member++)
            if (unit.sources >> member & 1)
                ll_unit_store(unit, unit.out + member * unit.out_stride, taken[member].words[0],
                              taken[member].words[2]);
    } else if (unit.type == TYPE_F32) {
        ll_sum<F32, MEMBERS>(block, unit, size, taken);
    } else if (unit.type == TYPE_BF16) {
        ll_sum<BF16, MEMBERS>(block, unit, size, taken);
    } else {
        ll_sum<F16, MEMBERS>(block, unit, size, taken);
    }
}

/* This thread's place in the LL buffer of `writer`, in any arena. */
PORTABLE uint32_t ll_unit_offset(const Block &block, const LlTask &task,
                                 const struct channel_counters &counters, uint32_t writer)
{
    const struct arena_layout *layout = &block.context.layout;
    uint32_t at = thread_index() * LL_UNIT_BYTES * LL_EXPANSION;

    if (!block.launch.group)
        return arena_ll(layout, task.family, task.channel, writer, (uint32_t)counters.operations & 1) + at;
    return arena_group_ll(layout, writer, counters.parities >> PARITY_GROUP_SHIFT & 1) +
           block_index() * GPU_THREADS * LL_UNIT_BYTES * LL_EXPANSION + at;
}

/* Sends the units, and then polls for the peers' in their place. Returns a bit for each that has not come. */
template <uint32_t MEMBERS>
PORTABLE uint32_t ll_units_exchange(const Block &block, const LlTask &task, const LlUnit &unit,
                                    const struct channel_counters &counters, Vector *units)
{
    const char *own = block.shared.arenas[block.context.rank];
    uint32_t to = ll_unit_offset(block, task, counters, block.context.rank);
    uint32_t from = ll_unit_offset(block, task, counters, task.first_rank);
    uint32_t pitch = ll_unit_offset(block, task, counters, task.first_rank + 1) - from;
    uint32_t awaited = unit.sources & ~(1u << task.me), missing = awaited;
    uint64_t flag = ll_flag(counters.operations);

#pragma unroll
    for (uint32_t member = 0; member < MEMBERS; member++)
        if (unit.readers >> member & 1)
            ll_store(block.shared.arenas[task.first_rank + member] + to, flag << 32 | units[member].words[0],
                     flag << 32 | units[member].words[2]);
#pragma unroll 1
    for (uint32_t polls = 0; missing && polls < LL_FAST_POLLS && !*(volatile uint32_t *)&block.shared.stops;
         polls++) {
#pragma unroll
        for (uint32_t member = 0; member < MEMBERS; member++)
            if (awaited >> member & 1)
                units[member] = ll_load(own + (from + member * pitch));
        missing = 0;
#pragma unroll
        for (uint32_t member = 0; member < MEMBERS; member++)
            missing |= (uint32_t)!ll_has_flag(units[member], (uint32_t)flag) << member;
        missing &= awaited;
    }
    return missing;
}

/* Returns the block's votes. Unless some say that it cannot, it has written the output. */
template <uint32_t MEMBERS>
PORTABLE uint32_t ll_exchange_of(Block &block, const LlTask &task, const LlUnit &unit,
                                 const struct channel_counters &counters, bool going, bool agreed)
{
    bool heads = !agreed && (!block.launch.group || block_index() == 0);
    Vector units[MEMBERS] = {};

#pragma unroll
    for (uint32_t member = 0; member < MEMBERS; member++) {
        if ((unit.readers | (unit.sources & 1u << task.me)) >> member & 1) {
            units[member].words[0] = *global<uint32_t>(unit.in + member * unit.in_stride);
            units[member].words[2] = *global<uint32_t>(unit.in + member * unit.in_stride + unit.second);
        }
    }
    /* These loads overlap those above. Only one thread reads the failure, since it may be set at any time. */
    if (!agreed)
        arenas_fetch(block);
    if (!agreed && thread_index() == 0)
        block.shared.failure = word_load(&block.context.counters->failure);
    block_sync();
    going = going && !block.shared.failure;
    if (!agreed && !heads && thread_index() == GPU_THREADS - 1)
        group_arrive(block);
    if (going && counters.backlog)
        going = ll_backlog_check(block, task, counters.operations - 1);

    uint32_t votes = VOTE_STOPPED;
    if (going && heads)
        ll_header_send(block, task, counters.operations);
    if (thread_index() == LL_IDLE_THREAD)
        block_enter(block);
    if (going)
        votes = ll_units_exchange<MEMBERS>(block, task, unit, counters, units);
    if (!agreed && (going || !heads))
        votes |= ll_headers_await(block, task, counters.operations);
    votes = block_vote(block, votes);
    if (votes & ~VOTE_READER_LATE)
        return votes;
    if (heads && block.launch.group)
        group_decide(block, true);
    if (unit.sources)
        ll_deliver<MEMBERS>(block, unit, task.size, units);
    return votes;
}

PORTABLE uint32_t ll_exchange(Block &block, const LlTask &task, const LlUnit &unit,
                              const struct channel_counters &counters, bool going, bool agreed)
{
    if (task.size <= 2)
        return ll_exchange_of<2>(block, task, unit, counters, going, agreed);
    if (task.size <= 4)
        return ll_exchange_of<4>(block, task, unit, counters, going, agreed);
    if (task.size <= 8)
        return ll_exchange_of<8>(block, task, unit, counters, going, agreed);
    return ll_exchange_of<LL_MAX_MEMBERS>(block, task, unit, counters, going, agreed);
}

/* Once a group has been agreed on, only the end of a peer or of this rank can keep its units from coming. */
PORTABLE bool ll_group_has_failed(Block &block, uint32_t missing)
{
    struct status_page *status = block.context.status;
    Shared &shared = block.shared;

    if (thread_index() == 0) {
        uint64_t lost = shared.departed & missing;
        shared.failure = lost ? failure_of_departure(status, highest_bit(lost)) : word_load(&status->error);
        shared.departed = word_load(&status->departed);
        system_fence();
    }
    return block_vote(block, thread_index() == 0 && shared.failure);
}

/* After an exchange that did not end: returns whether the group still runs as one. */
PORTABLE bool ll_group_goes_on(Block &block, uint32_t votes, bool going, bool agreed)
{
    if (agreed)
        return !ll_group_has_failed(block, votes);
    if (block_index() != 0)
        return !(votes & VOTE_STOPPED);
    bool together = going && group_offer(block);
    group_decide(block, together);
    return together;
}

/* Returns whether the block is done. If not, the executor must run the launch's queues. */
PORTABLE bool ll_run(Block &block)
{
    const struct launch &launch = block.launch;
    struct channel_counters counters;
    LlTask task;
    uint32_t votes;

    for (bool agreed = false;; agreed = true) {
        LlUnit unit;
        if (launch.is_preloaded)
            ll_describe(block, (const char *)block.context.preloaded, task, unit);
        else
            ll_describe(block, (const char *)launch.program, task, unit);
        if (!agreed)
            counters = block.context.channels[task.counters];
        bool going = !ll_wipe_due(counters.operations) && counters.backlog <= !launch.group;

        votes = ll_exchange(block, task, unit, counters, going || agreed, agreed);
        if (!(votes & ~VOTE_READER_LATE))
            break;
        if (!launch.group || !ll_group_goes_on(block, votes, going, agreed))
            return false;
        if (thread_index() == 0)
            block.shared.stops = false;
    }
    if (launch.group && block_index() == 0) {
        block_sync();
        if (thread_index() == 0)
            group_count(block, counters, 1u << PARITY_GROUP_SHIFT);
    } else if (!launch.group && thread_index() == 0) {
        counters.operations++;
        counters.backlog = votes != 0;
        block.context.channels[task.counters] = counters;
    }
    return true;
}
