/*
 * One-shot Broadcast.
 *
 *   0. The root stages its input.
 *   1. Each rank copies it to the output.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 1, .moved = team->size};
}

static void emit(struct builder *builder, const struct team *team)
{
    emit_barriers(builder, 0, 1);

    emit_move(builder, MOVE_COPY, 0);
    if (team->me == team->root)
        emit_input(builder, 0, ALL_PEERS, 0);

    emit_move(builder, MOVE_COPY, 1);
    emit_operand(builder, pulled_from(BUFFER_IN, 0, team->root, 0), own(builder, BUFFER_OUT, 0), NOWHERE);
}

const struct algorithm broadcast_oneshot = {
    .name = "oneshot",
    .kind = OPERATION_BROADCAST,
    .has_ll = true,
    .cost = cost,
    .emit = emit,
};
