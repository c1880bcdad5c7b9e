/*
 * A send and its receive. It also serves as the empty collective of an AlltoAllv, with many receivers.
 *
 *   0. The sender stages its input.
 *   1. The receiver copies it to the output.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 1, .moved = team->size - 1};
}

static void emit(struct builder *builder, const struct team *team)
{
    emit_barriers(builder, 0, 1);

    emit_move(builder, MOVE_COPY, team->me != 0);
    if (team->me == 0)
        emit_input(builder, 0, 1, 0);
    else
        emit_operand(builder, pulled_from(BUFFER_IN, 0, 0, 0), own(builder, BUFFER_OUT, 0), NOWHERE);
}

const struct algorithm send_receive = {
    .name = "oneshot",
    .kind = OPERATION_SEND,
    .has_ll = true,
    .cost = cost,
    .emit = emit,
};
