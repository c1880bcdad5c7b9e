/*
 * Two-shot AllReduce that only writes over links, for those on which a read pays a long round trip.
 *
 *   0. Push a slice of the input to each peer.
 *   1. Reduce this rank's slice of all inputs into the output, and push that to each peer.
 *   2. Copy the other slices to the output.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 2, .moved = 3.0 * team->size - 2};
}

static void emit(struct builder *builder, const struct team *team)
{
    uint32_t me = team->me, results = team->size;

    builder->schedule.cells = 2 * team->size;
    emit_barriers(builder, 0, 2);

    emit_move(builder, MOVE_COPY, 0);
    for (uint32_t step = 1; step < team->size; step++) {
        uint32_t peer = team_after(team, step);
        emit_operand(builder, own(builder, BUFFER_IN, peer), NOWHERE, pushed_to(peer, peer, me));
    }

    emit_move(builder, MOVE_REDUCE, 1);
    for (uint32_t member = 0; member < team->size; member++)
        emit_operand(
            builder, member == me ? own(builder, BUFFER_IN, me) : pushed_by(builder, me, member, member),
            own(builder, BUFFER_OUT, me), member == me ? NOWHERE : pushed_to(me, member, results + me));

    emit_move(builder, MOVE_COPY, 2);
    for (uint32_t step = 1; step < team->size; step++) {
        uint32_t peer = team_after(team, step);
        emit_operand(builder, pushed_by(builder, peer, peer, results + peer), own(builder, BUFFER_OUT, peer),
                     NOWHERE);
    }
}

const struct algorithm all_reduce_push = {
    .name = "push",
    .kind = OPERATION_ALL_REDUCE,
    .cut = BLOCKS_SLICES,
    .cost = cost,
    .emit = emit,
};
