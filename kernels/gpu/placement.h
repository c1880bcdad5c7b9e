/* What is known of a task before it starts. The host works it out where it can, and otherwise the kernel. */
#pragma once

#include "kernels/gpu/launch.h"
#include "kernels/minifloat.h"
#include "kernels/operand.h"

/* A block votes on its operands' destinations for each lag. The last lags share theirs. */
enum { VOTE_LAG_SHIFT = 12, VOTED_LAGS = 8, DESTINATION_FLAGS = OPERAND_HAS_TARGET | OPERAND_STAGES };

/* The code that suits a move's aligned vectors. */
enum routine {
    ROUTINE_COPY,
    ROUTINE_FEW_F32,
    ROUTINE_FEW_BF16,
    ROUTINE_FEW_F16,
    ROUTINE_FEW_PREMULTIPLIED,
    ROUTINE_MANY,
    ROUTINE_NONE
};

struct placed_move {
    uint32_t votes; /* any of which says that it has work in an iteration */
    float scale;
    uint16_t first, count;
    uint8_t routine;
    bool stages, stages_each, stages_each_if_pushing;
};

static_assert(sizeof(struct placed_move) == 16 && sizeof(struct placed_operand) == 48,
              "device code copies them in 8-byte words");

PORTABLE uint32_t lag_votes(uint32_t lag, uint32_t flags)
{
    return (flags & DESTINATION_FLAGS) << (VOTE_LAG_SHIFT + 2 * minifloat_min(lag, VOTED_LAGS - 1));
}

PORTABLE uint32_t reduction_terms(struct reduction reduction)
{
    return reduction.population ? reduction.population : reduction.sources;
}

/* The factor of each source of an average, a sum or any other operator but the pre-multiplied sum. */
PORTABLE float reduction_scale(struct reduction reduction)
{
    if (reduction.op != REDUCE_AVG)
        return 1;
    return f32_decode(0x7f000000u - f32_encode((float)average_scale(reduction_terms(reduction))));
}

/* What the scaled sum is divided by: 1 unless it is an average of other than a power of two. */
PORTABLE float reduction_divisor(struct reduction reduction)
{
    return reduction.op == REDUCE_AVG ? (float)reduction_terms(reduction) * reduction_scale(reduction) : 1;
}

PORTABLE enum routine routine_choose(struct reduction reduction)
{
    if (!reduction.sources)
        return ROUTINE_COPY;
    if (!reduction_sums_common_floats(reduction.type, reduction.op))
        return ROUTINE_NONE;
    if (reduction_divisor(reduction) != 1 || reduction.population || reduction.conversion ||
        reduction.sources > 8)
        return ROUTINE_MANY;
    if (reduction.op == REDUCE_PREMUL_SUM)
        return reduction.sources > 1 ? ROUTINE_FEW_PREMULTIPLIED : ROUTINE_MANY;
    return reduction.type == TYPE_F32    ? ROUTINE_FEW_F32
           : reduction.type == TYPE_BF16 ? ROUTINE_FEW_BF16
                                         : ROUTINE_FEW_F16;
}

PORTABLE struct placed_move move_place(const struct task_view *view, const struct move *move)
{
    const struct reduction reduction = move_reduction(view, move);
    const struct placed_move placed = {lag_votes(move->lag, DESTINATION_FLAGS),
                                       reduction_scale(reduction),
                                       move->first,
                                       move->count,
                                       (uint8_t)routine_choose(reduction),
                                       move->stages != 0,
                                       move_stages_each(move, false),
                                       move_stages_each(move, true)};
    return placed;
}

/* No more fit in the arguments. */
#define LONE_MAX_OPERANDS                                                                                    \
    (LAUNCH_INLINE_BYTES / (sizeof(struct schedule_operand) + sizeof(struct placed_operand)))

/*
 * What the host works out for channel 0 of a lone task: see lone.cuh. It assumes that peers have mapped what
 * is registered. Its placed moves follow, and then its placed operands.
 */
struct placed_task {
    uint64_t header[MAILBOX_WORDS]; /* without tags, and with this rank's own addresses */
    struct progress first;

    /* Offsets of rings of mailboxes: in a peer's arena, for rank 0 in this rank's, and for its own copy. */
    uint32_t outbox, inbox, own_mailbox;
    uint32_t counters;   /* their index */
    uint32_t first_rank; /* a peer's rank is this plus its number in the team */
    uint8_t stages;      /* its first iteration has moves */
    uint8_t shares;      /* it has none, and its peers will probably be zero-copy */
    uint8_t awaits_readers;
};

/* What the small-message kernel needs of a work, for channel 0 and parity 0. */
struct ll_plan {
    struct channel_counters *counters;
    const uint64_t *failure;
    const char *in;
    char *out;
    uint32_t channels, ranks;
    uint32_t span, stride, total, in_stride, out_stride;
    uint32_t readers, sources; /* a bit for each member */
    uint32_t size, me, rank;
    uint32_t first_rank; /* a peer's rank is this plus its number in the team */
    uint32_t runs_ahead;

    /* The offsets of the LL buffers that this rank writes, and of the first member's here. */
    uint32_t to, from;
    uint32_t pitch;   /* from one buffer to the next: a member has two */
    uint32_t results; /* in an AllReduce of two shots: how far behind the inputs its LL words are; or 0 */

    uint32_t outbox, inbox, own_mailbox; /* as in placed_task */
    uint32_t ring;
    uint64_t count, call, scalar; /* the header's words that are not 0, without tags */
    uint32_t type, op;
    float scale, divisor; /* of a sum; 0 for a copy */
};

/* The host makes those of the first works if it can, and puts them at the end of the arguments. */
#define LL_HOST_PLANS 2
#define LL_PLANS_OFFSET (LAUNCH_INLINE_BYTES - LL_HOST_PLANS * sizeof(struct ll_plan))

PORTABLE struct ll_plan ll_plan_make(const struct launch_context *context, const struct work *work,
                                     const struct schedule *schedule, uint64_t scalar)
{
    const struct arena_layout *layout = &context->layout;
    const struct reduction sum = {work->signature.type, work->signature.op, layout->ranks, 0,
                                  CONVERT_NOTHING};
    uint32_t family = work_family(work), rank = context->rank, peer = work->signature.root;
    uint32_t is_pair = family != FAMILY_COLLECTIVE, me = is_pair ? family == FAMILY_RECV : rank;
    uint32_t first_rank = is_pair ? peer - !me : 0, stride = (uint32_t)work->stride;
    const struct ll_plan plan = {
        context->channels + work_counters(work, layout, 0),
        &context->counters->failure,
        work->in,
        work->out,
        work->channels,
        layout->ranks,
        (uint32_t)work->span,
        stride,
        (uint32_t)work->total,
        schedule->input_strided ? stride : 0,
        schedule->output_strided ? stride : 0,
        (uint32_t)schedule->readers,
        (uint32_t)schedule->sources,
        is_pair ? 2 : layout->ranks,
        me,
        rank,
        first_rank,
        work->wait_us != 0,
        arena_ll(layout, family, 0, rank, 0),
        arena_ll(layout, family, 0, first_rank, 0),
        arena_shape(layout, family)->ll_bytes,
        schedule->depth == 2 ? LL_EXPANSION * work->chunk : 0,
        arena_mailbox(layout, family_of_peer(family), 0, rank, 0),
        arena_mailbox(layout, family, 0, 0, 0),
        family == FAMILY_SEND ? arena_mailbox(layout, FAMILY_SENT, 0, peer, 0)
                              : arena_mailbox(layout, family, 0, rank, 0),
        layout->ring,
        header_draft(work, WORD_COUNT, scalar),
        header_draft(work, WORD_CALL, scalar),
        header_draft(work, WORD_SCALAR, scalar),
        sum.type,
        sum.op,
        schedule->reduces ? reduction_scale(sum) : 0,
        schedule->reduces ? reduction_divisor(sum) : 0,
    };
    return plan;
}
