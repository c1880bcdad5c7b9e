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
