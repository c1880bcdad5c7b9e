/*
 * ReduceScatter that only writes over links.
 *
 *   0. Push each peer's block of the input to it.
 *   1. Reduce this rank's block of all inputs into the output.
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

    emit_move(builder, MOVE_REDUCE, 1);
    for (uint32_t member = 0; member < team->size; member++)
        emit_operand(builder,
                     member == me ? own(builder, BUFFER_IN, me) : pushed_by(builder, me, member, member),
                     own(builder, BUFFER_OUT, 0), NOWHERE);
}

const struct algorithm reduce_scatter_push = {
    .name = "push",
    .kind = OPERATION_REDUCE_SCATTER,
    .cost = cost,
    .emit = emit,
};
