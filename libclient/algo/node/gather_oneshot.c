/*
 * Gather.
 *
 *   0. Each rank but the root stages its input.
 *   1. The root copies each rank's input to its block of the output.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 1, .moved = team->size};
}

static void emit(struct builder *builder, const struct team *team)
{
    emit_barriers(builder, 0, 1);

    if (team->me != team->root) {
        emit_move(builder, MOVE_COPY, 0);
        emit_input(builder, 0, team->root, 0);
        return;
    }
    emit_gather_inputs(builder, team);
}

const struct algorithm gather_oneshot = {
    .name = "oneshot",
    .kind = OPERATION_GATHER,
    .has_ll = true,
    .cost = cost,
    .emit = emit,
};
