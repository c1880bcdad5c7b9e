/* Works out what each thread of the small-message kernel does. Little of it needs the kernel's predecessor.
 */
#pragma once

#include "kernels/gpu/team.cuh"

/* What the threads of a block have in common. */
struct LlTask {
    uint32_t family, channel, size, me;
    uint32_t first_rank; /* a peer's rank is this plus its number in the team */
    uint32_t counters;   /* their index */
    bool runs_ahead;
    uint32_t results; /* in an AllReduce of two shots: how far behind the inputs its LL words are; or 0 */
};

/* A thread's two words of each block of the caller's buffers. Where only one is left, both are that one. */
struct LlUnit {
    const char *in;
    char *out;
    uint32_t in_stride, out_stride, second;
    uint32_t readers, sources; /* a bit for each member; 0 if the thread has no unit */
    uint32_t type, op;
    bool reduces;

    /* Its place in the LL buffers that this rank writes, and in the first member's here, at parity 0. */
    uint32_t to, from;
    uint32_t pitch; /* from one buffer to the next: a member has two */
};

/* The last threads have units least often, so they serve the header, a word each. */
struct LlHeader {
    uint64_t word;       /* without its tag */
    uint64_t *to, *from; /* in the first mailbox of each ring */
    uint64_t *kept;      /* where a sender keeps its own header */
};

PORTABLE uint32_t ll_header_member()
{
    return (GPU_THREADS - 1 - thread_index()) / MAILBOX_WORDS;
}

PORTABLE LlTask ll_task_of(const Block &block, const struct work &work, const struct schedule &schedule,
                           uint32_t channel)
{
    uint32_t family = work_family(&work), is_pair = family != FAMILY_COLLECTIVE;
    uint32_t me = is_pair ? family == FAMILY_RECV : block.context.rank;

    return {family,
            channel,
            is_pair ? 2 : block.context.layout.ranks,
            me,
            is_pair ? work.signature.root - !me : 0,
            work_counters(&work, &block.context.layout, channel),
            work.wait_us != 0,
            schedule.depth == 2 ? LL_EXPANSION * work.chunk : 0};
}

template <bool GROUP>
PORTABLE LlUnit ll_unit_of(const Block &block, const LlTask &task, const struct work &work,
                           const struct schedule &schedule, uint32_t at, uint32_t end)
{
    const struct arena_layout *layout = &block.context.layout;
    uint32_t stride = (uint32_t)work.stride, pitch, first;

    if (at >= end)
        return {};
    if (GROUP) {
        pitch = layout->group_ll_bytes;
        first = arena_group_ll(layout, 0, 0) + block_index() * GPU_THREADS * LL_UNIT_BYTES * LL_EXPANSION;
    } else {
        pitch = arena_shape(layout, task.family)->ll_bytes;
        first = arena_ll(layout, task.family, task.channel, 0, 0);
    }
    first += thread_index() * LL_UNIT_BYTES * LL_EXPANSION;

    /* The last slices of two shots may be too short to have this unit. */
    uint32_t readers = (uint32_t)schedule.readers, sources = (uint32_t)schedule.sources;
    if (task.results) {
        uint32_t slices = 0;
        for (uint32_t member = task.size; member && !slices; member--)
            slices = (member - 1) * stride + at < (uint32_t)work.total ? (1u << member) - 1 : 0;
        readers &= slices;
        sources = slices >> task.me & 1 ? sources : 0;
    }
    return {work.in + at,
            work.out + at,
            schedule.input_strided ? stride : 0,
            schedule.output_strided ? stride : 0,
            at + 4 < end ? 4u : 0u,
            readers,
            sources,
            work.signature.type,
            work.signature.op,
            schedule.reduces != 0,
            first + block.context.rank * 2 * pitch,
            first + task.first_rank * 2 * pitch,
            pitch};
}

PORTABLE uint64_t *ll_mailbox_word(const Block &block, uint32_t owner, uint32_t family, uint32_t channel,
                                   uint32_t writer)
{
    uint32_t offset = arena_mailbox(&block.context.layout, family, channel, writer, 0);
    return (uint64_t *)(block.launch.ll_arenas[owner] + offset) + thread_word();
}

PORTABLE LlHeader ll_header_of(const Block &block, const LlTask &task, const struct work &work)
{
    uint32_t member = ll_header_member(), rank = block.context.rank;
    uint32_t peer = member == task.me ? rank : task.first_rank + member;
    bool sends = task.family == FAMILY_SEND;

    if (member >= task.size)
        return {};
    uint64_t *kept = ll_mailbox_word(block, rank, sends ? (uint32_t)FAMILY_SENT : task.family, task.channel,
                                     sends ? work.signature.root : rank);
    return {header_draft(&work, thread_word(), work_scalar(work)) |
                (thread_word() == WORD_GROUP ? block.launch.group : 0),
            member == task.me ? kept
                              : ll_mailbox_word(block, peer, family_of_peer(task.family), task.channel, rank),
            ll_mailbox_word(block, rank, task.family, task.channel, peer), kept};
}

/* What one thread does in the exchange. */
struct LlPart {
    LlTask task;
    LlUnit unit;
    LlHeader header;
};

PORTABLE LlPart ll_part_of(const Block &block, const struct work &work, const struct schedule &schedule,
                           uint32_t channel)
{
    const LlTask task = ll_task_of(block, work, schedule, channel);
    uint32_t begin = channel * (uint32_t)work.span;

    return {task,
            ll_unit_of<false>(block, task, work, schedule, begin + thread_index() * LL_UNIT_BYTES,
                              minifloat_min(begin + (uint32_t)work.span, (uint32_t)work.stride)),
            ll_header_of(block, task, work)};
}

/* These two are inlined for each place that the program may be in: arguments are faster to read than memory.
 */

PORTABLE LlPart ll_part_in_queues(const Block &block, const char *program)
{
    const struct launch_queue queue =
        launch_queue_at(block.launch, program, block_only_queue(block.launch, program));
    const struct work &work = ((const struct work *)program)[queue.first];

    return ll_part_of(block, work, *(const struct schedule *)(program + work.placed.offset),
                      block_index() - queue.first_block);
}

/* In a group, the units of all works lie in one row. */
PORTABLE LlPart ll_part_in_group(const Block &block, const char *program)
{
    const struct work *works = (const struct work *)program;
    const LlTask task = {
        FAMILY_COLLECTIVE, 0, block.context.layout.ranks, block.context.rank, 0, 0, false, 0};
    uint32_t unit = block_index() * GPU_THREADS + thread_index(), low = 0;

    for (uint32_t high = block.launch.work_count; high - low > 1;) {
        uint32_t middle = (low + high) / 2;
        if (works[middle].first_unit <= unit)
            low = middle;
        else
            high = middle;
    }
    const struct work &work = works[low];
    return {task,
            ll_unit_of<true>(block, task, work, *(const struct schedule *)(program + work.placed.offset),
                             (unit - work.first_unit) * LL_UNIT_BYTES, (uint32_t)work.stride),
            block_index() == 0 ? ll_header_of(block, task, works[0]) : LlHeader{}};
}

/* The fields of a lone work are at fixed places among the arguments, where reading them costs nothing. */
PORTABLE LlPart ll_part_find(const Block &block)
{
    const struct launch &launch = block.launch;
    const struct work *work = (const struct work *)launch.program;
    const struct launch_queue *queue = (const struct launch_queue *)(work + 1);

    if (launch.work_count == 1)
        return ll_part_of(block, *work, *(const struct schedule *)(queue + 1), block_index());
    return launch.is_preloaded ? ll_part_in_queues(block, (const char *)block.context.preloaded)
                               : ll_part_in_queues(block, (const char *)launch.program);
}
