/*
 * A call of a rank that has no peer, or a send to itself.
 *
 *   0. Copy the input to the output, or multiply it by the operator's scalar.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.moved = team->size};
}

static void move_emit(struct builder *builder, const struct team *team, enum move_kind kind)
{
    emit_move(builder, kind, 0);
    emit_operand(builder, pulled_from(BUFFER_IN, 0, team->me, 0), own(builder, BUFFER_OUT, 0), NOWHERE);
}

static void copy_emit(struct builder *builder, const struct team *team)
{
    move_emit(builder, team, MOVE_COPY);
}

static void scale_emit(struct builder *builder, const struct team *team)
{
    move_emit(builder, team, MOVE_REDUCE);
}

const struct algorithm alone_copy = {.name = "copy", .cost = cost, .emit = copy_emit};
const struct algorithm alone_scale = {.name = "scale", .cost = cost, .emit = scale_emit};
