/* Works out what each thread of the small-message kernel does, from its work's ll_plan. */
#pragma once

#include "kernels/gpu/team.cuh"

/* What the threads of a block have in common. */
struct LlTask {
    struct channel_counters *counters;
    const uint64_t *failure;
    uint32_t size, me, rank, first_rank, ring; /* these and the rest as in its ll_plan */
    bool runs_ahead;
    uint32_t results;
};

/* A thread's two words of each block of the caller's buffers. Where only one is left, both are that one. */
struct LlUnit {
    const char *in;
    char *out;
    uint32_t in_stride, out_stride, second;
    uint32_t readers, sources; /* a bit for each member; 0 if the thread has no unit */
    uint32_t type, op;
    float scale, divisor;     /* of a sum; 0 for a copy */
    uint32_t to, from, pitch; /* its place in the LL buffers, at parity 0 */
};

/* The last threads have units least often, so they serve the header, a word each. */
struct LlHeader {
    uint64_t word;       /* without its tag */
    uint64_t *to, *from; /* in the first mailbox of each ring */
    uint64_t *kept;      /* where a sender keeps its own header */
};

/* What one thread does in the exchange. */
struct LlPart {
    LlTask task;
    LlUnit unit;
    LlHeader header;
};

PORTABLE uint32_t ll_header_member()
{
    return (GPU_THREADS - 1 - thread_index()) / MAILBOX_WORDS;
}

/* The unit `at` that offset of each block, if it is before `end`. Its words are `place` into the LL buffers.
 */
PORTABLE LlUnit ll_unit_of(const struct ll_plan &plan, uint32_t at, uint32_t end, uint32_t place)
{
    uint32_t readers = at < end ? plan.readers : 0, sources = at < end ? plan.sources : 0;

    /* The last slices of two shots may be too short to have this unit. */
    if (plan.results) {
        uint32_t slices = 0;
#pragma unroll 1
        for (uint32_t member = plan.size; member && !slices; member--)
            slices = (member - 1) * plan.stride + at < plan.total ? (1u << member) - 1 : 0;
        readers &= slices;
        sources = slices >> plan.me & 1 ? sources : 0;
    }
    return {plan.in + at, plan.out + at,   plan.in_stride,    plan.out_stride, at + 4 < end ? 4u : 0u,
            readers,      sources,         plan.type,         plan.op,         plan.scale,
            plan.divisor, plan.to + place, plan.from + place, plan.pitch};
}

PORTABLE LlHeader ll_header_of(const Block &block, const struct ll_plan &plan, uint32_t channel)
{
    uint32_t member = ll_header_member(), index = thread_word(), ring = plan.ring * MAILBOX_BYTES;
    uint32_t peer = plan.first_rank + member, place = channel * plan.ranks * ring + index * 8;

    if (member >= plan.size)
        return {};
    char *own = block.launch.ll_arenas[plan.rank];
    char *kept = own + (plan.own_mailbox + place);
    char *to = member == plan.me ? kept : block.launch.ll_arenas[peer] + (plan.outbox + place);
    return {(index == WORD_COUNT ? plan.count : 0) | (index == WORD_CALL ? plan.call : 0) |
                (index == WORD_SCALAR ? plan.scalar : 0),
            (uint64_t *)to, (uint64_t *)(own + (plan.inbox + peer * ring + place)), (uint64_t *)kept};
}

PORTABLE LlPart ll_part_of(const Block &block, const struct ll_plan &plan, uint32_t channel)
{
    uint32_t begin = channel * plan.span, at = thread_index() * LL_UNIT_BYTES;

    return {{plan.counters + channel * plan.ranks, plan.failure, plan.size, plan.me, plan.rank,
             plan.first_rank, plan.ring, plan.runs_ahead != 0, plan.results},
            ll_unit_of(plan, begin + at, minifloat_min(begin + plan.span, plan.stride),
                       channel * plan.ranks * 2 * plan.pitch + at * LL_EXPANSION),
            ll_header_of(block, plan, channel)};
}

/* The host's plans are at fixed places among the arguments, where reading them costs little. */
template <uint32_t MEMBERS>
PORTABLE LlPart ll_part_from_host(const Block &block)
{
    const struct ll_plan *plans = (const struct ll_plan *)(block.launch.program + LL_PLANS_OFFSET / 8);
    bool second = MEMBERS == 2 && block_index() >= plans->channels;

    return ll_part_of(block, plans[second], block_index() - (second ? plans->channels : 0));
}

/* These two are inlined for each place that the program may be in: arguments are faster to read than memory.
 */

PORTABLE LlPart ll_part_in_queues(const Block &block, const char *program)
{
    const struct launch_queue queue =
        launch_queue_at(block.launch, program, block_only_queue(block.launch, program));
    const struct work &work = ((const struct work *)program)[queue.first];
    const struct schedule *schedule = (const struct schedule *)(program + work.placed.offset);

    return ll_part_of(block, ll_plan_make(&block.context, &work, schedule, work_scalar(work)),
                      block_index() - queue.first_block);
}

PORTABLE LlTask ll_group_task(const Block &block)
{
    const struct launch_context &context = block.context;
    return {context.channels,
            &context.counters->failure,
            context.layout.ranks,
            context.rank,
            context.rank,
            0,
            context.layout.ring,
            false,
            0};
}

/* That of a group's first work, with the offer. */
PORTABLE LlHeader ll_group_header(const Block &block, const struct work &work,
                                  const struct schedule &schedule)
{
    if (ll_header_member() >= block.context.layout.ranks)
        return {};
    LlHeader header =
        ll_header_of(block, ll_plan_make(&block.context, &work, &schedule, work_scalar(work)), 0);

    header.word |= thread_word() == WORD_GROUP ? block.launch.group : 0;
    return header;
}

/* In a group, the units of all works lie in one row. */
PORTABLE LlPart ll_part_in_group(const Block &block, const char *program)
{
    const struct arena_layout *layout = &block.context.layout;
    const struct work *works = (const struct work *)program;
    uint32_t unit = block_index() * GPU_THREADS + thread_index(), low = 0;

    for (uint32_t high = block.launch.work_count; high - low > 1;) {
        uint32_t middle = (low + high) / 2;
        if (works[middle].first_unit <= unit)
            low = middle;
        else
            high = middle;
    }
    const struct work &work = works[low];
    const struct schedule *schedule = (const struct schedule *)(program + work.placed.offset);
    struct ll_plan plan = ll_plan_make(&block.context, &work, schedule, 0);

    plan.to = arena_group_ll(layout, block.context.rank, 0);
    plan.from = arena_group_ll(layout, 0, 0);
    plan.pitch = layout->group_ll_bytes;
    plan.results = 0;
    return {ll_group_task(block),
            ll_unit_of(plan, (unit - work.first_unit) * LL_UNIT_BYTES, plan.stride,
                       unit * LL_UNIT_BYTES * LL_EXPANSION),
            block_index() == 0 ? ll_group_header(block, *works, *schedule) : LlHeader{}};
}
