/*
 * One-shot Reduce, in which the other ranks need not wait for the root.
 *
 *   0. Each other rank stages its input.
 *   1. The root reduces all inputs into its output.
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
    emit_move(builder, MOVE_REDUCE, 1);
    for (uint32_t member = 0; member < team->size; member++)
        emit_operand(builder, pulled_from(BUFFER_IN, 0, member, 0), own(builder, BUFFER_OUT, 0), NOWHERE);
}

const struct algorithm reduce_oneshot = {
    .name = "oneshot",
    .kind = OPERATION_REDUCE,
    .has_ll = true,
    .cost = cost,
    .emit = emit,
};
