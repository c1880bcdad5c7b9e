/*
 * Two-shot AllReduce, to whose result each rank adds its own bias.
 *
 *   0. Stage a slice of the input for each peer.
 *   1. Reduce this rank's slice of all inputs, and stage that.
 *   2. Add the bias to each slice, into the output.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 2, .moved = 4.0 * team->size - 1};
}

static void emit(struct builder *builder, const struct team *team)
{
    uint32_t me = team->me;

    builder->schedule.cells = team->size;
    emit_barriers(builder, 0, 2);

    emit_move(builder, MOVE_COPY, 0);
    for (uint32_t step = 1; step < team->size; step++)
        emit_input(builder, team_after(team, step), team_after(team, step), team_after(team, step));

    emit_move(builder, MOVE_REDUCE, 1);
    for (uint32_t member = 0; member < team->size; member++)
        emit_operand(builder, pulled_from(BUFFER_IN, me, member, me), NOWHERE,
                     pulled_by(builder, BUFFER_TEMP, me, member, me));

    for (uint32_t step = 0; step < team->size; step++) {
        uint32_t member = team_after(team, step);
        struct location target = own(builder, BUFFER_OUT, member);

        emit_move(builder, MOVE_ADD, 2);
        emit_operand(builder, pulled_from(BUFFER_TEMP, member, member, member), target, NOWHERE);
        emit_operand(builder, own(builder, BUFFER_BIAS, member), target, NOWHERE);
    }
}

const struct algorithm all_reduce_bias = {
    .name = "twoshot",
    .kind = OPERATION_ALL_REDUCE_BIAS,
    .cut = BLOCKS_SLICES,
    .cost = cost,
    .emit = emit,
};
