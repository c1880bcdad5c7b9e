/*
 * One-shot AllReduce: one exchange, in which each rank reads all of every input.
 *
 *   0. Stage the input.
 *   1. Reduce all inputs into the output.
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

    emit_move(builder, MOVE_REDUCE, 1);
    for (uint32_t member = 0; member < team->size; member++)
        emit_operand(builder, pulled_from(BUFFER_IN, 0, member, 0), own(builder, BUFFER_OUT, 0), NOWHERE);
}

const struct algorithm all_reduce_oneshot = {
    .name = "oneshot",
    .kind = OPERATION_ALL_REDUCE,
    .has_ll = true,
    .clobbers_input = true,
    .cost = cost,
    .emit = emit,
};
