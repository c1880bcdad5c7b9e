/*
 * Two-shot Broadcast: van de Geijn's algorithm among fully connected ranks, so the root sends the data once.
 *
 *   0. The root stages a slice of its input for each peer.
 *   1. Each peer copies its slice to the output, and stages that. The root copies all to its own output.
 *   2. Each peer copies the other slices from the other peers.
 */
#include "libclient/algo/algorithm.h"

static void root_emit(struct builder *builder, const struct team *team)
{
    emit_move(builder, MOVE_COPY, 0);
    for (uint32_t step = 1; step < team->size; step++) {
        uint32_t peer = team_after(team, step), slice = team_non_root_slice(team, peer);
        emit_input(builder, slice, peer, slice);
    }

    emit_move(builder, MOVE_COPY, 1);
    for (uint32_t slice = 0; slice < team->size - 1; slice++)
        emit_operand(builder, own(builder, BUFFER_IN, slice), own(builder, BUFFER_OUT, slice), NOWHERE);
}

static void peer_emit(struct builder *builder, const struct team *team)
{
    uint32_t slice = team_non_root_slice(team, team->me);

    emit_move(builder, MOVE_COPY, 1);
    emit_operand(builder, pulled_from(BUFFER_IN, slice, team->root, slice), own(builder, BUFFER_OUT, slice),
                 pulled_by(builder, BUFFER_OUT, slice, team->me, slice));

    emit_move(builder, MOVE_COPY, 2);
    for (uint32_t step = 1; step < team->size; step++) {
        uint32_t peer = team_after(team, step);
        slice = team_non_root_slice(team, peer);
        if (peer != team->root)
            emit_operand(builder, pulled_from(BUFFER_OUT, slice, peer, slice),
                         own(builder, BUFFER_OUT, slice), NOWHERE);
    }
}

static struct algorithm_cost cost(const struct team *team)
{
    return (struct algorithm_cost){.exchanges = 2, .moved = 2.0 * team->size - 2};
}

static void emit(struct builder *builder, const struct team *team)
{
    builder->schedule.cells = team->size - 1;
    emit_barriers(builder, 0, 2);
    (team->me == team->root ? root_emit : peer_emit)(builder, team);
}

const struct algorithm broadcast_twoshot = {
    .name = "twoshot",
    .kind = OPERATION_BROADCAST,
    .cut = BLOCKS_NON_ROOT_SLICES,
    .cost = cost,
    .emit = emit,
};
