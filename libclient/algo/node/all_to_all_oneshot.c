/*
 * AlltoAll in which each rank pulls.
 *
 *   0. Stage each peer's block of the input.
 *   1. Copy this rank's block of each input to the output.
 */
#include "libclient/algo/algorithm.h"

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 1, .moved = 2.0 * team->size - 1};
}

static void emit(struct builder *builder, const struct team *team)
{
    builder->schedule.cells = team->size;
    emit_barriers(builder, 0, 1);

    emit_stage_blocks(builder, team);

    emit_move(builder, MOVE_COPY, 1);
    for (uint32_t step = 1; step <= team->size; step++) {
        uint32_t member = team_after(team, step);
        emit_operand(builder, pulled_from(BUFFER_IN, team->me, member, team->me),
                     own(builder, BUFFER_OUT, member), NOWHERE);
    }
}

const struct algorithm all_to_all_oneshot = {
    .name = "oneshot",
    .kind = OPERATION_ALL_TO_ALL,
    .has_ll = true,
    .clobbers_input = true,
    .cost = cost,
    .emit = emit,
};
