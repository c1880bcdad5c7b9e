/*
 * Ring AllGather, in which each of n ranks writes only to the next.
 *
 *   0.           Copy the input to the output, and push it to the next rank.
 *   1 to n - 1.  Copy the block that has come to the output, and push it on unless it is the next rank's own.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = team->size - 1, .moved = team->size};
}

static void emit(struct builder *builder, const struct team *team)
{
    uint32_t last = team->size - 1, next = team_along_ring(team, 1), previous = team_along_ring(team, last);

    builder->schedule.cells = last;
    builder->schedule.neighbours = 1ull << next | 1ull << previous;
    emit_barriers(builder, 0, last);

    for (uint32_t step = 0; step <= last; step++) {
        emit_move(builder, MOVE_COPY, step);
        emit_operand(builder, step ? pushed_by(builder, 0, previous, step - 1) : own(builder, BUFFER_IN, 0),
                     own(builder, BUFFER_OUT, team_along_ring(team, team->size - step)),
                     step < last ? pushed_to(0, next, step) : NOWHERE);
    }
}

const struct algorithm all_gather_ring = {
    .name = "ring",
    .kind = OPERATION_ALL_GATHER,
    .cost = cost,
    .emit = emit,
};
