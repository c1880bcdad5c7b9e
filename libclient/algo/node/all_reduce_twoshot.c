/*
 * Two-shot AllReduce: Rabenseifner's algorithm among fully connected ranks, so no rank sends or receives more
 * than it must.
 *
 *   0. Stage a slice of the input for each peer.
 *   1. Reduce this rank's slice of all inputs into the output, and stage that.
 *   2. Copy the other slices from the peers.
 *
 * If every buffer is zero-copy, a GPU writes the result of step 1 to all outputs, and leaves out step 2.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 2, .moved = 3.0 * team->size - 2};
}

static void emit(struct builder *builder, const struct team *team)
{
    uint32_t me = team->me;

    builder->schedule.cells = team->size;
    builder->schedule.pushes = team->may_push && !builder->schedule.is_ll;
    emit_barriers(builder, 0, 2);

    emit_move(builder, MOVE_COPY, 0);
    for (uint32_t step = 1; step < team->size; step++)
        emit_input(builder, team_after(team, step), team_after(team, step), team_after(team, step));

    emit_move(builder, MOVE_REDUCE, 1);
    for (uint32_t member = 0; member < team->size; member++)
        emit_operand(builder, pulled_from(BUFFER_IN, me, member, me), own(builder, BUFFER_OUT, me),
                     pulled_by(builder, BUFFER_OUT, me, member, me));

    emit_move(builder, MOVE_COPY, 2);
    for (uint32_t step = 1; step < team->size; step++) {
        uint32_t peer = team_after(team, step);
        emit_operand(builder, pulled_from(BUFFER_OUT, peer, peer, peer), own(builder, BUFFER_OUT, peer),
                     NOWHERE);
    }
}

const struct algorithm all_reduce_twoshot = {
    .name = "twoshot",
    .kind = OPERATION_ALL_REDUCE,
    .cut = BLOCKS_SLICES,
    .has_ll = true,
    .cost = cost,
    .emit = emit,
};
