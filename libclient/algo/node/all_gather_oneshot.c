/*
 * AllGather in which each rank pulls.
 *
 *   0. Stage the input.
 *   1. Copy each rank's input to its block of the output.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 1, .moved = team->size + 1};
}

static void emit(struct builder *builder, const struct team *team)
{
    emit_barriers(builder, 0, 1);

    emit_move(builder, MOVE_COPY, 0);
    emit_input(builder, 0, ALL_PEERS, 0);

    emit_gather_inputs(builder, team);
}

const struct algorithm all_gather_oneshot = {
    .name = "oneshot",
    .kind = OPERATION_ALL_GATHER,
    .has_ll = true,
    .cost = cost,
    .emit = emit,
};
