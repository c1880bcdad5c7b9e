/*
 * Scatter.
 *
 *   0. The root stages each peer's block of its input.
 *   1. Each rank copies its block to the output.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 1, .moved = team->size};
}

static void emit(struct builder *builder, const struct team *team)
{
    builder->schedule.cells = team->size;
    emit_barriers(builder, 0, 1);

    emit_move(builder, MOVE_COPY, 0);
    for (uint32_t step = 1; step < team->size && team->me == team->root; step++)
        emit_input(builder, team_after(team, step), team_after(team, step), team_after(team, step));

    emit_move(builder, MOVE_COPY, 1);
    emit_operand(builder, pulled_from(BUFFER_IN, team->me, team->root, team->me), own(builder, BUFFER_OUT, 0),
                 NOWHERE);
}

const struct algorithm scatter_oneshot = {
    .name = "oneshot",
    .kind = OPERATION_SCATTER,
    .has_ll = true,
    .cost = cost,
    .emit = emit,
};
