/*
 * A small Broadcast in a tree of one level, whose root waits for nobody. On the root's node:
 *
 *   1. The root stages its input.
 *   2. Each rail copies its slice of that to its network buffer, and sends all its messages at once.
 *   3. Every rank copies the root's input to its output.
 *
 * The root does all of that in its first iteration. Other nodes do as in all_reduce.c, but send it no data.
 */
#include "libclient/algo/net/net.h"
#include "libclient/algo/net/phases.h"

static void emit(struct builder *builder, const struct team *team)
{
    struct rank_location root = team->network->rank_map->locations[team->root];
    struct phases phases = {builder, team, .goal = GOAL_FROM_ROOT, .lag = team->me != root.member};
    uint32_t me = team->me, depth = team->size > 1 ? 2 : 1;

    if (root.node != team->network->topology.node) {
        net_broadcast.emit(builder, team);
        return;
    }
    builder->schedule.cells = team->rails;
    if (team->size > 1)
        emit_barriers(builder, 0, depth);
    emit_move(builder, MOVE_COPY, 0);
    for (uint32_t rail = 0; rail < team->rails && me == root.member; rail++)
        emit_input(builder, rail, ALL_PEERS, rail);

    emit_move(builder, MOVE_COPY, phases.lag);
    if (me < team->rails) {
        emit_operand(builder, pulled_from(BUFFER_IN, me, root.member, me), phases_up_input(&phases), NOWHERE);
        phases_give(&phases);
    }
    emit_move(builder, MOVE_COPY, phases.lag);
    for (uint32_t rail = 0; rail < team->rails; rail++)
        emit_operand(builder, pulled_from(BUFFER_IN, rail, root.member, rail), own(builder, BUFFER_OUT, rail),
                     NOWHERE);
    emit_move(builder, MOVE_COPY, depth);
}

static struct algorithm_cost cost(const struct team *team)
{
    return net_broadcast.cost(team);
}

const struct algorithm net_broadcast_ahead = {
    .name = "ahead",
    .kind = OPERATION_BROADCAST,
    .cut = BLOCKS_SLICES,
    .cost = cost,
    .emit = emit,
};
