/*
 * AlltoAll that only writes over links.
 *
 *   0. Push each peer's block of the input to it.
 *   1. Copy this rank's own block, and what the peers have pushed, to the output.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 1, .moved = 2.0 * team->size - 1};
}

static void emit(struct builder *builder, const struct team *team)
{
    uint32_t me = team->me;

    builder->schedule.cells = team->size;
    emit_barriers(builder, 0, 1);

    emit_push_blocks(builder, team);

    emit_move(builder, MOVE_COPY, 1);
    for (uint32_t step = 1; step < team->size; step++) {
        uint32_t peer = team_after(team, step);
        emit_operand(builder, pushed_by(builder, me, peer, peer), own(builder, BUFFER_OUT, peer), NOWHERE);
    }
    emit_operand(builder, own(builder, BUFFER_IN, me), own(builder, BUFFER_OUT, me), NOWHERE);
}

const struct algorithm all_to_all_push = {
    .name = "push",
    .kind = OPERATION_ALL_TO_ALL,
    .cost = cost,
    .emit = emit,
};
