/*
 * ReduceScatter in which each rank pulls.
 *
 *   0. Stage each peer's block of the input.
 *   1. Reduce this rank's block of all inputs into the output.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 1, .moved = 2.0 * team->size - 1};
}

static void emit(struct builder *builder, const struct team *team)
{
    builder->schedule.cells = team->size;
    emit_barriers(builder, 0, 1);

    emit_stage_blocks(builder, team);

    emit_move(builder, MOVE_REDUCE, 1);
    for (uint32_t member = 0; member < team->size; member++)
        emit_operand(builder, pulled_from(BUFFER_IN, team->me, member, team->me), own(builder, BUFFER_OUT, 0),
                     NOWHERE);
}

const struct algorithm reduce_scatter_oneshot = {
    .name = "oneshot",
    .kind = OPERATION_REDUCE_SCATTER,
    .has_ll = true,
    .cost = cost,
    .emit = emit,
};
