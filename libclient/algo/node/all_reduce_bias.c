/*
 * Two-shot AllReduce, to whose result each rank adds its own bias.
 *
 *   0. Stage a slice of the input for each peer.
 *   1. Reduce this rank's slice of all inputs, and push that to each rank.
 *   2. Add the bias to each slice, into the output.
 *
 * Step 2 takes a move for each slice, so if it pulled them, it would use one link at a time.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 2, .moved = 4.0 * team->size - 1};
}

static void emit(struct builder *builder, const struct team *team)
{
    uint32_t me = team->me, results = team->size;

    builder->schedule.cells = 2 * team->size;
    emit_barriers(builder, 0, 2);

    emit_move(builder, MOVE_COPY, 0);
    for (uint32_t step = 1; step < team->size; step++)
        emit_input(builder, team_after(team, step), team_after(team, step), team_after(team, step));

    emit_move(builder, MOVE_REDUCE, 1);
    for (uint32_t member = 0; member < team->size; member++)
        emit_operand(builder, pulled_from(BUFFER_IN, me, member, me), NOWHERE,
                     pushed_to(me, member, results + me));

    for (uint32_t member = 0; member < team->size; member++) {
        struct block_ref target = own(builder, BUFFER_OUT, member);

        emit_move(builder, MOVE_ADD, 2);
        emit_operand(builder, pushed_by(builder, member, member, results + member), target, NOWHERE);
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
