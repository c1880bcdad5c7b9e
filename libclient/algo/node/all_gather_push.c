/*
 * AllGather that only writes over links.
 *
 *   0. Push the input to each peer.
 *   1. Copy it, and what the peers have pushed, to the output.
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

    emit_move(builder, MOVE_COPY, 0);
    for (uint32_t step = 1; step < team->size; step++)
        emit_operand(builder, own(builder, BUFFER_IN, 0), NOWHERE,
                     pushed_to(0, team_after(team, step), team->me));

    emit_move(builder, MOVE_COPY, 1);
    for (uint32_t step = 1; step < team->size; step++) {
        uint32_t peer = team_after(team, step);
        emit_operand(builder, pushed_by(builder, 0, peer, peer), own(builder, BUFFER_OUT, peer), NOWHERE);
    }
    emit_operand(builder, own(builder, BUFFER_IN, 0), own(builder, BUFFER_OUT, team->me), NOWHERE);
}

const struct algorithm all_gather_push = {
    .name = "push",
    .kind = OPERATION_ALL_GATHER,
    .cost = cost,
    .emit = emit,
};
