/*
 * Two-shot Reduce, in which the root receives the data only once.
 *
 *   0. Stage a slice of the input for each rank but the root.
 *   1. Each of those reduces its slice of all inputs, and stages that.
 *   2. The root copies the slices to its output.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 2, .moved = 2.0 * team->size - 2};
}

static void emit(struct builder *builder, const struct team *team)
{
    uint32_t own_slice = team_non_root_slice(team, team->me);

    builder->schedule.cells = team->size - 1;
    emit_barriers(builder, 0, 2);

    emit_move(builder, MOVE_COPY, 0);
    for (uint32_t step = 1; step < team->size; step++) {
        uint32_t peer = team_after(team, step), slice = team_non_root_slice(team, peer);
        if (peer != team->root)
            emit_input(builder, slice, peer, slice);
    }

    emit_move(builder, MOVE_REDUCE, 1);
    for (uint32_t member = 0; member < team->size && team->me != team->root; member++)
        emit_operand(builder, pulled_from(BUFFER_IN, own_slice, member, own_slice), NOWHERE,
                     pulled_by(builder, BUFFER_TEMP, own_slice, team->root, own_slice));

    emit_move(builder, MOVE_COPY, 2);
    for (uint32_t step = 1; step < team->size && team->me == team->root; step++) {
        uint32_t peer = team_after(team, step), slice = team_non_root_slice(team, peer);
        emit_operand(builder, pulled_from(BUFFER_TEMP, slice, peer, slice), own(builder, BUFFER_OUT, slice),
                     NOWHERE);
    }
}

const struct algorithm reduce_twoshot = {
    .name = "twoshot",
    .kind = OPERATION_REDUCE,
    .cut = BLOCKS_NON_ROOT_SLICES,
    .cost = cost,
    .emit = emit,
};
